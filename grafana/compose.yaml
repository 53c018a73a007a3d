# Prometheus and Grafana for a Turnout that runs on this machine:
#   docker compose -f grafana/compose.yaml up -d
# They share the host's network, so they reach Turnout on loopback, where it needs no key.
name: turnout-grafana

services:
  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    network_mode: host
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=127.0.0.1:9090
    configs: [{source: scraping, target: /etc/prometheus/prometheus.yml}]
    volumes:
      - ./alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    network_mode: host
    extra_hosts: ["prometheus:127.0.0.1"]  # The data source has this name for it.
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
      GF_SERVER_HTTP_PORT: ${GRAFANA_PORT:-3000}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/turnout.json
    volumes:
      - ./provisioning:/etc/grafana/provisioning:ro
      - ./dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana

configs:
  scraping:
    content: |
      global:
        scrape_interval: 5s
      rule_files: [alerts.yaml]
      scrape_configs:
        - job_name: turnout
          static_configs:
            - targets: ["${TURNOUT_ADDRESS:-127.0.0.1:4000}"]

volumes:
  prometheus:
  grafana:
