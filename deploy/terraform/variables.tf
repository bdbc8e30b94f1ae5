variable "name" {
  description = "Names every resource. At most 24 characters."
  type        = string
  default     = "postern"
}

variable "image" {
  description = "The image of deploy/Dockerfile, as pushed to a registry."
  type        = string
}

variable "cpu_architecture" {
  description = "That of the image: X86_64 or ARM64."
  type        = string
  default     = "X86_64"
}

variable "vpc_id" {
  description = "The VPC of the sandboxes."
  type        = string
}

variable "subnet_ids" {
  description = "Private subnets in at least two zones, with a route out. No sandbox may be in them."
  type        = list(string)
}

variable "sandbox_cidrs" {
  description = "Who may reach the proxy listener."
  type        = list(string)
}

variable "admin_cidrs" {
  description = "Who may reach the admin listener."
  type        = list(string)
}

variable "metrics_cidrs" {
  description = "Who may scrape the tasks' metrics."
  type        = list(string)
  default     = []
}

variable "proxy_host" {
  description = "The name by which sandboxes reach the load balancer. It must be on tls_cert."
  type        = string
}

variable "admin_certificate_arn" {
  description = "An ACM certificate, with which the load balancer serves the admin API."
  type        = string
}

variable "fleet_secret_arn" {
  description = "A Secrets Manager secret: JSON with ca_cert, ca_key, tls_cert, tls_key, token_key, admin_token and database_password."
  type        = string
}

variable "database_ca_pem" {
  description = "The region's RDS certificate bundle."
  type        = string
}

variable "policy" {
  description = "TOML with services, profiles and tests. A task definition holds at most 64 KiB in all."
  type        = string
}

variable "config" {
  description = "More of the main config: top-level keys such as deny, then tables such as [upstream]."
  type        = string
  default     = ""
}

variable "secret_arns" {
  description = "The secrets that the policy names as aws: references."
  type        = list(string)
  default     = []
}

variable "min_tasks" {
  description = "The fewest tasks."
  type        = number
  default     = 2
}

variable "max_tasks" {
  description = "The most tasks."
  type        = number
  default     = 20
}

variable "cpu" {
  description = "Each task's CPU, in 1024ths of a core."
  type        = number
  default     = 2048
}

variable "memory" {
  description = "Each task's memory, in MiB."
  type        = number
  default     = 4096
}

variable "database_class" {
  description = "The RDS instance class."
  type        = string
  default     = "db.m7g.large"
}

variable "log_retention_days" {
  description = "How long CloudWatch keeps the audit log."
  type        = number
  default     = 90
}
