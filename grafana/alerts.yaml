groups:
  - name: turnout
    rules:
      - alert: TurnoutDown
        expr: up{job="turnout"} == 0 or absent(up{job="turnout"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Turnout does not answer."
      - alert: TurnoutBackendDown
        expr: >
          turnout_backend_up == 0 and turnout_backend_enabled == 1
          and turnout_backend_on_demand == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Backend {{ $labels.backend }} is enabled but not serving."
      - alert: TurnoutStartsFailing
        expr: sum by (backend) (increase(turnout_backend_starts_total{result="failed"}[15m])) > 2
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Backend {{ $labels.backend }} keeps failing to start."
      - alert: TurnoutConfigRejected
        expr: turnout_config_valid == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The saved config was rejected. A restart would fail; see turnout status."
      - alert: TurnoutRequestsFailing
        expr: >
          sum by (model) (rate(turnout_requests_total{outcome=~"error|timeout|unavailable"}[5m]))
          / sum by (model) (rate(turnout_requests_total[5m])) > 0.1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over a tenth of the requests for {{ $labels.model }} fail."
      - alert: TurnoutQueueStanding
        expr: sum by (model) (turnout_queue_depth) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Requests for {{ $labels.model }} have been queueing for 15 minutes."
      - alert: TurnoutRepliesEmpty
        expr: sum by (model) (increase(turnout_empty_replies_total{action="keep"}[30m])) > 5
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Replies of {{ $labels.model }} stay empty. Raise the output limit or set a thinking budget."
      - alert: TurnoutReplicaAlone
        expr: turnout_cluster_connected == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "A replica cannot use Valkey, so it counts slots and limits by itself."
