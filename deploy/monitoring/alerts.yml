# What to do about each alert is in docs/operations.md.
groups:
  - name: postern
    rules:
      - alert: PosternDown
        expr: up{job="postern"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: >-
            {{ $labels.instance }} does not respond, so its sandboxes may reach nothing.

      - alert: PosternFirewallDown
        expr: postern_firewall_up == 0
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: >-
            The firewall of {{ $labels.instance }} is not loaded or not watched, so sandboxes may get out.

      - alert: PosternFirewallRestored
        expr: increase(postern_firewall_restores_total[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: >-
            Another program changed the firewall of {{ $labels.instance }}, and the rules were put back.

      - alert: PosternPodWatchDown
        expr: postern_pod_watch_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: >-
            {{ $labels.instance }} cannot watch the pods of {{ $labels.watched }}, so it refuses them.

      - alert: PosternStoreDown
        expr: postern_store_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: >-
            {{ $labels.instance }} cannot write to its store, and refuses model calls and new sessions.

      - alert: PosternAuditBlocked
        expr: postern_audit_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: >-
            {{ $labels.instance }} cannot write its audit log, and refuses requests.

      - alert: PosternSecretUnavailable
        expr: postern_secrets{state="unavailable"} > 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: >-
            {{ $labels.instance }} cannot read a secret, and refuses the calls that need it.

      - alert: PosternSecretStale
        expr: postern_secrets{state="stale"} > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: >-
            {{ $labels.instance }} serves a cached secret while its vault fails.

      - alert: PosternReloadFailed
        expr: postern_config_last_reload_successful == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: >-
            {{ $labels.instance }} refused its new config, and enforces an older policy.

      - alert: PosternCaExpiring
        expr: postern_ca_expiry_timestamp_seconds - time() < 30 * 86400
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: >-
            The CA of {{ $labels.instance }} expires within 30 days.

      - alert: PosternDescriptorsLow
        expr: postern_descriptors_used / postern_descriptors_limit > 0.7
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: >-
            Sessions hold over 70% of the descriptors that {{ $labels.instance }} has for them.

      - alert: PosternMemoryLow
        expr: postern_memory_used_bytes / postern_memory_limit_bytes > 0.7
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: >-
            Sessions hold over 70% of the memory that {{ $labels.instance }} has for them.

      - alert: PosternOverloaded
        expr: >-
          sum by (instance) (rate(postern_refusals_total{code="overloaded"}[5m])) > 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: >-
            {{ $labels.instance }} is turning requests away for lack of capacity.

      - alert: PosternUpstreamsFailing
        expr: >-
          sum by (instance) (rate(postern_refusals_total{code=~"upstream_.*"}[5m]))
          / sum by (instance) (rate(postern_requests_total[5m])) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: >-
            Over a tenth of the requests on {{ $labels.instance }} cannot reach their upstream.

      - alert: PosternUpstreamErrors
        expr: >-
          sum by (service) (rate(postern_upstream_responses_total{service!="",class="5xx"}[5m]))
          / sum by (service) (rate(postern_upstream_responses_total[5m])) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Over a tenth of the responses from {{ $labels.service }} are server errors.

      - alert: PosternForeignCredential
        expr: >-
          sum by (instance) (increase(postern_refusals_total{code="foreign_credential"}[10m])) > 0
        labels: { severity: warning }
        annotations:
          summary: >-
            A sandbox on {{ $labels.instance }} sent a key that it was not given.

      - alert: PosternPoolNearlySpent
        expr: >-
          min by (pool) (postern_pool_remaining_usd / postern_pool_budget_usd) < 0.1
        for: 5m
        labels: { severity: info }
        annotations:
          summary: >-
            The pool {{ $labels.pool }} has under a tenth of its budget left.

      - alert: PosternWebhookBehind
        expr: max by (webhook) (postern_webhook_lag_seconds) > 300
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: >-
            Events have waited over five minutes for the webhook {{ $labels.webhook }}.

      - alert: PosternPricesOld
        expr: postern_price_table_age_seconds > 30 * 86400
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: >-
            The prices on {{ $labels.instance }} are over 30 days old, so caps may be wrong.
