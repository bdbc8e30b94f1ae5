locals {
  proxy_url = "https://${var.proxy_host}:3128"
  ports     = { proxy = 3128, admin = 15000 }
}

resource "aws_security_group" "balancer" {
  name   = "${var.name}-balancer"
  vpc_id = var.vpc_id

  ingress {
    protocol    = "tcp"
    from_port   = 3128
    to_port     = 3128
    cidr_blocks = var.sandbox_cidrs
  }

  ingress {
    protocol    = "tcp"
    from_port   = 443
    to_port     = 443
    cidr_blocks = var.admin_cidrs
  }

  egress {
    protocol    = "tcp"
    from_port   = 0
    to_port     = 65535
    cidr_blocks = data.aws_subnet.this[*].cidr_block
  }
}

# Only the load balancer reaches the listeners.
resource "aws_security_group" "tasks" {
  name   = "${var.name}-tasks"
  vpc_id = var.vpc_id

  dynamic "ingress" {
    for_each = local.ports

    content {
      protocol        = "tcp"
      from_port       = ingress.value
      to_port         = ingress.value
      security_groups = [aws_security_group.balancer.id]
    }
  }

  ingress {
    protocol        = "tcp"
    from_port       = 9464
    to_port         = 9464
    security_groups = [aws_security_group.balancer.id]
    cidr_blocks     = var.metrics_cidrs
  }

  egress {
    protocol    = "tcp"
    from_port   = 0
    to_port     = 65535
    cidr_blocks = ["0.0.0.0/0"]
  }
}

resource "aws_security_group" "database" {
  name   = "${var.name}-database"
  vpc_id = var.vpc_id

  ingress {
    protocol        = "tcp"
    from_port       = 5432
    to_port         = 5432
    security_groups = [aws_security_group.tasks.id]
  }
}

resource "aws_lb" "this" {
  name                             = var.name
  load_balancer_type               = "network"
  internal                         = true
  subnets                          = var.subnet_ids
  security_groups                  = [aws_security_group.balancer.id]
  enable_cross_zone_load_balancing = true
}

resource "aws_lb_target_group" "this" {
  for_each = local.ports

  name        = "${var.name}-${each.key == "admin" ? "api" : each.key}"
  vpc_id      = var.vpc_id
  target_type = "ip"
  protocol    = each.key == "admin" ? "TLS" : "TCP"
  port        = each.value

  # So that a session can be tied to its source. The PROXY protocol would also be sent to the
  # health check, which does not read it.
  preserve_client_ip = each.key == "proxy"

  # ECS waits this long for open streams before it sends SIGTERM.
  deregistration_delay = 300

  health_check {
    protocol            = "HTTP"
    port                = "9464"
    path                = "/readyz"
    interval            = 10
    healthy_threshold   = 2
    unhealthy_threshold = 2
  }

  # A group cannot be deleted while a listener uses it.
  lifecycle {
    create_before_destroy = true
  }
}

# Postern ends TLS itself, because the idle timeout of a TLS listener cannot be raised.
resource "aws_lb_listener" "proxy" {
  load_balancer_arn = aws_lb.this.arn
  protocol          = "TCP"
  port              = 3128

  # A model may think in silence for longer than the default of 350 seconds.
  tcp_idle_timeout_seconds = 3600

  default_action {
    type             = "forward"
    target_group_arn = aws_lb_target_group.this["proxy"].arn
  }
}

resource "aws_lb_listener" "admin" {
  load_balancer_arn = aws_lb.this.arn
  protocol          = "TLS"
  port              = 443
  certificate_arn   = var.admin_certificate_arn
  ssl_policy        = "ELBSecurityPolicy-TLS13-1-2-2021-06"

  default_action {
    type             = "forward"
    target_group_arn = aws_lb_target_group.this["admin"].arn
  }
}
