global:
  scrape_interval: 5s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: turnout
    authorization: {credentials_file: /run/secrets/viewer_key}
    static_configs:
      - targets: [turnout:4000]
