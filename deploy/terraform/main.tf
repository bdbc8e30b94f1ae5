# Postern on ECS Fargate, behind an internal network load balancer, with PostgreSQL on RDS.

terraform {
  required_version = ">= 1.11"

  required_providers {
    aws = {
      source  = "hashicorp/aws"
      version = "~> 6.0"
    }
  }
}

data "aws_region" "this" {}

data "aws_subnet" "this" {
  count = length(var.subnet_ids)
  id    = var.subnet_ids[count.index]
}

output "proxy_url" {
  description = "What sandboxes use as their proxy or gateway."
  value       = local.proxy_url
}

output "load_balancer_name" {
  description = "Point proxy_host and the name on the admin certificate here. The admin API is on port 443."
  value       = aws_lb.this.dns_name
}

output "load_balancer_security_group_id" {
  description = "Port 3128 of this group is the only egress that a sandbox needs."
  value       = aws_security_group.balancer.id
}

output "task_role_name" {
  description = "Attach to it what the s3 and bedrock services may do."
  value       = aws_iam_role.task.name
}
