name: turnout

services:
  turnout:
    build: {context: .., dockerfile: deploy/Dockerfile}
    image: turnout
    restart: unless-stopped
    # The owner of ./config, so that toggles can edit the file.
    user: ${TURNOUT_USER:-1000:1000}
    environment:
      TURNOUT_KEY: ${TURNOUT_KEY:?set the key that clients will send}
      TURNOUT_ADMIN_KEY: ${TURNOUT_ADMIN_KEY:?set the key for the status page}
      TURNOUT_VIEWER_KEY: ${TURNOUT_VIEWER_KEY:?set the key that Prometheus will send}
    ports: ["${TURNOUT_BIND:-127.0.0.1}:4000:4000"]
    volumes: [./config:/config, state:/state]
    extra_hosts: [host.docker.internal:host-gateway]
    cap_drop: [ALL]
    stop_grace_period: 130s  # more than timeouts.drain

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    secrets: [viewer_key]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../grafana/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    environment:
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/turnout.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ../grafana/provisioning:/etc/grafana/provisioning:ro
      - ../grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana

secrets:
  viewer_key: {environment: TURNOUT_VIEWER_KEY}

volumes:
  prometheus:
  grafana:
  state:
