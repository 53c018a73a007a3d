apiVersion: 1
providers:
  - name: Turnout
    orgId: 1
    folder: ""
    type: file
    options: {path: /etc/grafana/dashboards}
