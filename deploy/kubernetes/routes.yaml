listen: 0.0.0.0:4000
cluster: valkey://:${VALKEY_PASSWORD}@turnout-valkey:6379

# `vllm` is a headless Service, and each of its pods becomes a backend.
# The slots are those of one pod. The replicas of Turnout share them.
backends:
  vllm: {url: "http://vllm:8000", replicas: true, slots: 8}

# These files come from the Secret, so a changed key applies with no restart.
clients:
  team:
    api_key: ${file:/keys/TURNOUT_KEY}
admin_key: ${file:/keys/TURNOUT_ADMIN_KEY}

# A scraper that goes by the pods' annotations sends no key. The metrics name your clients,
# so keep /metrics out of any Ingress, or remove this line and give the scraper a `viewer_key`.
public_metrics: true
log: {format: json}
