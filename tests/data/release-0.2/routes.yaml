poll: 100ms
backends:
  main: {url: "http://127.0.0.1:18080"}
folders:
  - {path: models, context: 8K}
clients:
  ann: {api_key: key-of-ann, limits: {requests: 4/day, tokens: 1M/month}}
  bo: {api_key: key-of-bo}
public_metrics: true
