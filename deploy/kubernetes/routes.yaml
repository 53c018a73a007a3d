listen: 0.0.0.0:4000

# Give each engine a Service of its own, so that Turnout knows which one holds a conversation.
# Slots are counted by each replica: these engines take 8 requests, shared by 2 replicas.
backends:
  vllm-a: {url: "http://vllm-a:8000", slots: 4}
  vllm-b: {url: "http://vllm-b:8000", slots: 4}

clients:
  team:
    api_key: ${TURNOUT_KEY}
admin_key: ${TURNOUT_ADMIN_KEY}
log: {format: json}
