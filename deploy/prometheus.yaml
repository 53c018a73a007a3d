global:
  scrape_interval: 5s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: turnout
    static_configs:
      - targets: [turnout:4000]
