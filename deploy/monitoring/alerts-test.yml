# For `promtool test rules`. In each case `a` must fire, and `b` must not.
rule_files:
  - alerts.yml

tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="postern",instance="a"}', values: 0x20 }
      - { series: 'up{job="postern",instance="b"}', values: 1x20 }
    alert_rule_test:
      - alertname: PosternDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: { job: postern, instance: a, severity: critical }
            exp_annotations:
              summary: a does not respond, so its sandboxes may reach nothing.

  - interval: 1m
    input_series:
      - { series: 'postern_store_up{instance="a"}', values: 0x20 }
      - { series: 'postern_store_up{instance="b"}', values: 1x20 }
    alert_rule_test:
      - alertname: PosternStoreDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: { instance: a, severity: critical }
            exp_annotations:
              summary: a cannot write to its store, and refuses model calls and new sessions.

  - interval: 1m
    input_series:
      - { series: 'postern_audit_up{instance="a"}', values: 0x20 }
      - { series: 'postern_audit_up{instance="b"}', values: 1x20 }
    alert_rule_test:
      - alertname: PosternAuditBlocked
        eval_time: 15m
        exp_alerts:
          - exp_labels: { instance: a, severity: critical }
            exp_annotations:
              summary: a cannot write its audit log, and refuses requests.

  - interval: 1m
    input_series:
      - { series: 'postern_secrets{instance="a",state="unavailable"}', values: 1x20 }
      - { series: 'postern_secrets{instance="b",state="unavailable"}', values: 0x20 }
      - { series: 'postern_secrets{instance="b",state="fresh"}', values: 3x20 }
    alert_rule_test:
      - alertname: PosternSecretUnavailable
        eval_time: 15m
        exp_alerts:
          - exp_labels: { instance: a, state: unavailable, severity: critical }
            exp_annotations:
              summary: a cannot read a secret, and refuses the calls that need it.

  - interval: 1m
    input_series:
      - { series: 'postern_secrets{instance="a",state="stale"}', values: 1x20 }
      - { series: 'postern_secrets{instance="b",state="stale"}', values: 0x20 }
    alert_rule_test:
      - alertname: PosternSecretStale
        eval_time: 15m
        exp_alerts:
          - exp_labels: { instance: a, state: stale, severity: warning }
            exp_annotations:
              summary: a serves a cached secret while its vault fails.

  - interval: 1m
    input_series:
      - { series: 'postern_config_last_reload_successful{instance="a"}', values: 0x20 }
      - { series: 'postern_config_last_reload_successful{instance="b"}', values: 1x20 }
    alert_rule_test:
      - alertname: PosternReloadFailed
        eval_time: 15m
        exp_alerts:
          - exp_labels: { instance: a, severity: warning }
            exp_annotations:
              summary: a refused its new config, and enforces an older policy.

  - interval: 1m
    input_series:
      - { series: 'postern_ca_expiry_timestamp_seconds{instance="a"}', values: 2500000x20 }
      - { series: 'postern_ca_expiry_timestamp_seconds{instance="b"}', values: 2700000x20 }
    alert_rule_test:
      - alertname: PosternCaExpiring
        eval_time: 15m
        exp_alerts:
          - exp_labels: { instance: a, severity: warning }
            exp_annotations:
              summary: The CA of a expires within 30 days.

  - interval: 1m
    input_series:
      - { series: 'postern_descriptors_used{job="postern",instance="a"}', values: 71x20 }
      - { series: 'postern_descriptors_limit{job="postern",instance="a"}', values: 100x20 }
      - { series: 'postern_descriptors_used{job="postern",instance="b"}', values: 69x20 }
      - { series: 'postern_descriptors_limit{job="postern",instance="b"}', values: 100x20 }
    alert_rule_test:
      - alertname: PosternDescriptorsLow
        eval_time: 15m
        exp_alerts:
          - exp_labels: { job: postern, instance: a, severity: warning }
            exp_annotations:
              summary: Sessions hold over 70% of the descriptors that a has for them.

  - interval: 1m
    input_series:
      - { series: 'postern_memory_used_bytes{job="postern",instance="a"}', values: 71x20 }
      - { series: 'postern_memory_limit_bytes{job="postern",instance="a"}', values: 100x20 }
      - { series: 'postern_memory_used_bytes{job="postern",instance="b"}', values: 69x20 }
      - { series: 'postern_memory_limit_bytes{job="postern",instance="b"}', values: 100x20 }
    alert_rule_test:
      - alertname: PosternMemoryLow
        eval_time: 15m
        exp_alerts:
          - exp_labels: { job: postern, instance: a, severity: warning }
            exp_annotations:
              summary: Sessions hold over 70% of the memory that a has for them.

  - interval: 1m
    input_series:
      - { series: 'postern_refusals_total{instance="a",code="overloaded"}', values: 0+120x20 }
      - { series: 'postern_refusals_total{instance="b",code="overloaded"}', values: 0+30x20 }
      - { series: 'postern_refusals_total{instance="b",code="denied"}', values: 0+900x20 }
    alert_rule_test:
      - alertname: PosternOverloaded
        eval_time: 15m
        exp_alerts:
          - exp_labels: { instance: a, severity: warning }
            exp_annotations:
              summary: a is turning requests away for lack of capacity.

  - interval: 1m
    input_series:
      - { series: 'postern_refusals_total{instance="a",code="upstream_timeout"}', values: 0+11x20 }
      - { series: 'postern_requests_total{instance="a"}', values: 0+100x20 }
      - { series: 'postern_refusals_total{instance="b",code="upstream_timeout"}', values: 0+9x20 }
      - { series: 'postern_requests_total{instance="b"}', values: 0+100x20 }
    alert_rule_test:
      - alertname: PosternUpstreamsFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: { instance: a, severity: warning }
            exp_annotations:
              summary: Over a tenth of the requests on a cannot reach their upstream.

  - interval: 1m
    input_series:
      - { series: 'postern_upstream_responses_total{service="a",class="2xx"}', values: 0+80x20 }
      - { series: 'postern_upstream_responses_total{service="a",class="5xx"}', values: 0+20x20 }
      - { series: 'postern_upstream_responses_total{service="b",class="2xx"}', values: 0+99x20 }
      - { series: 'postern_upstream_responses_total{service="b",class="5xx"}', values: 0+1x20 }
      - { series: 'postern_upstream_responses_total{service="",class="5xx"}', values: 0+9x20 }
    alert_rule_test:
      - alertname: PosternUpstreamErrors
        eval_time: 15m
        exp_alerts:
          - exp_labels: { service: a, severity: warning }
            exp_annotations:
              summary: Over a tenth of the responses from a are server errors.

  - interval: 1m
    input_series:
      - { series: 'postern_refusals_total{instance="a",code="foreign_credential"}', values: 0x12 1x7 }
      - { series: 'postern_refusals_total{instance="b",code="foreign_credential"}', values: 4x20 }
    alert_rule_test:
      - alertname: PosternForeignCredential
        eval_time: 15m
        exp_alerts:
          - exp_labels: { instance: a, severity: warning }
            exp_annotations:
              summary: A sandbox on a sent a key that it was not given.

  - interval: 1m
    input_series:
      - { series: 'postern_pool_remaining_usd{pool="a"}', values: 9x20 }
      - { series: 'postern_pool_budget_usd{pool="a"}', values: 100x20 }
      - { series: 'postern_pool_remaining_usd{pool="b"}', values: 11x20 }
      - { series: 'postern_pool_budget_usd{pool="b"}', values: 100x20 }
    alert_rule_test:
      - alertname: PosternPoolNearlySpent
        eval_time: 15m
        exp_alerts:
          - exp_labels: { pool: a, severity: info }
            exp_annotations:
              summary: The pool a has under a tenth of its budget left.

  - interval: 1m
    input_series:
      - { series: 'postern_price_table_age_seconds{instance="a"}', values: 2600000x20 }
      - { series: 'postern_price_table_age_seconds{instance="b"}', values: 90000x20 }
    alert_rule_test:
      - alertname: PosternPricesOld
        eval_time: 15m
        exp_alerts:
          - exp_labels: { instance: a, severity: warning }
            exp_annotations:
              summary: The prices on a are over 30 days old, so caps may be wrong.

  - interval: 1m
    input_series:
      - { series: 'postern_firewall_up{instance="a"}', values: 0x20 }
      - { series: 'postern_firewall_up{instance="b"}', values: 1x20 }
    alert_rule_test:
      - alertname: PosternFirewallDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: { instance: a, severity: critical }
            exp_annotations:
              summary: The firewall of a is not loaded or not watched, so sandboxes may get out.

  - interval: 1m
    input_series:
      - { series: 'postern_pod_watch_up{instance="a", watched="agents"}', values: 0x20 }
      - { series: 'postern_pod_watch_up{instance="b", watched="agents"}', values: 1x20 }
    alert_rule_test:
      - alertname: PosternPodWatchDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: { instance: a, watched: agents, severity: critical }
            exp_annotations:
              summary: a cannot watch the pods of agents, so it refuses them.

  - interval: 1m
    input_series:
      - { series: 'postern_firewall_restores_total{instance="a"}', values: 0x10 1x10 }
      - { series: 'postern_firewall_restores_total{instance="b"}', values: 3x20 }
    alert_rule_test:
      - alertname: PosternFirewallRestored
        eval_time: 15m
        exp_alerts:
          - exp_labels: { instance: a, severity: warning }
            exp_annotations:
              summary: Another program changed the firewall of a, and the rules were put back.

  - interval: 1m
    input_series:
      - { series: 'postern_webhook_lag_seconds{instance="a",webhook="billing"}', values: 0+60x20 }
      - { series: 'postern_webhook_lag_seconds{instance="b",webhook="billing"}', values: 0+60x20 }
      - { series: 'postern_webhook_lag_seconds{instance="a",webhook="chat"}', values: 2x20 }
    alert_rule_test:
      - alertname: PosternWebhookBehind
        eval_time: 15m
        exp_alerts:
          - exp_labels: { webhook: billing, severity: warning }
            exp_annotations:
              summary: Events have waited over five minutes for the webhook billing.
