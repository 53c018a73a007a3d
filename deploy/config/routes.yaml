# Inside the container, servers on the host are at host.docker.internal.
# They must listen on the Docker bridge, not only on 127.0.0.1.
backends:
  main:
    url: http://host.docker.internal:8080
    enabled: true

clients:
  team:
    api_key: ${TURNOUT_KEY}
admin_key: ${TURNOUT_ADMIN_KEY}
viewer_key: ${TURNOUT_VIEWER_KEY}  # Prometheus reads /metrics with this.
