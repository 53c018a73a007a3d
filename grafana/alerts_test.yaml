# promtool test rules grafana/alerts_test.yaml
# Each alert has series that must fire it, beside similar ones that must not.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="turnout", instance="gone"}', values: 0x20}
      - {series: 'up{job="turnout", instance="blinking"}', values: 1x19 0}
      - {series: 'turnout_backend_up{backend="dead"}', values: 0x20}
      - {series: 'turnout_backend_enabled{backend="dead"}', values: 1x20}
      - {series: 'turnout_backend_on_demand{backend="dead"}', values: 0x20}
      - {series: 'turnout_backend_up{backend="disabled"}', values: 0x20}
      - {series: 'turnout_backend_enabled{backend="disabled"}', values: 0x20}
      - {series: 'turnout_backend_on_demand{backend="disabled"}', values: 0x20}
      - {series: 'turnout_backend_up{backend="stopped"}', values: 0x20}
      - {series: 'turnout_backend_enabled{backend="stopped"}', values: 1x20}
      - {series: 'turnout_backend_on_demand{backend="stopped"}', values: 1x20}
      - {series: 'turnout_backend_starts_total{backend="broken", result="failed"}', values: 0+1x20}
      - {series: 'turnout_backend_starts_total{backend="swapped", result="ok"}', values: 0+1x20}
      - {series: 'turnout_config_valid{instance="typo"}', values: 0x20}
      - {series: 'turnout_config_valid{instance="fine"}', values: 1x20}
      - {series: 'turnout_requests_total{model="bad", outcome="ok"}', values: 0+8x20}
      - {series: 'turnout_requests_total{model="bad", outcome="timeout"}', values: 0+2x20}
      - {series: 'turnout_requests_total{model="good", outcome="cancelled"}', values: 0+50x20}
      - {series: 'turnout_requests_total{model="good", outcome="error"}', values: 0+1x20}
      - {series: 'turnout_queue_depth{model="full"}', values: 3x20}
      - {series: 'turnout_queue_depth{model="bursty"}', values: 3x9 0 3x9}
      - {series: 'turnout_empty_replies_total{model="mute", action="keep"}', values: 0+1x20}
      - {series: 'turnout_empty_replies_total{model="rescued", action="follow_up"}', values: 0+9x20}
    alert_rule_test:
      - alertname: TurnoutDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, job: turnout, instance: gone}
            exp_annotations:
              summary: "Turnout does not answer."
      - alertname: TurnoutBackendDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, backend: dead}
            exp_annotations:
              summary: "Backend dead is enabled but not serving."
      - alertname: TurnoutStartsFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, backend: broken}
            exp_annotations:
              summary: "Backend broken keeps failing to start."
      - alertname: TurnoutConfigRejected
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: typo}
            exp_annotations:
              summary: "The saved config was rejected. A restart would fail; see turnout status."
      - alertname: TurnoutRequestsFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, model: bad}
            exp_annotations:
              summary: "Over a tenth of the requests for bad fail."
      - alertname: TurnoutQueueStanding
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, model: full}
            exp_annotations:
              summary: "Requests for full have been queueing for 15 minutes."
      - alertname: TurnoutRepliesEmpty
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, model: mute}
            exp_annotations:
              summary: "Replies of mute stay empty. Raise the output limit or set a thinking budget."
  - interval: 1m
    input_series:
      - {series: 'up{job="other"}', values: 1x20}
    alert_rule_test:
      - alertname: TurnoutDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, job: turnout}
            exp_annotations:
              summary: "Turnout does not answer."
  - interval: 1m
    input_series:
      - {series: 'turnout_cluster_connected{instance="a"}', values: 1x20}
      - {series: 'turnout_cluster_connected{instance="b"}', values: 0x20}
    alert_rule_test:
      - alertname: TurnoutReplicaAlone
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: b}
            exp_annotations:
              summary: "A replica cannot use Valkey, so it counts slots and limits by itself."
