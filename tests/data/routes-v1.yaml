# Every key of version 1 of the format. It must load unchanged in every later release.
listen: 127.0.0.1:4000
x-shared: &shared {slots: 2}
gpus:
  Left: {pci: 04:00.0, reserve: 4GiB, comfyui: {url: "http://127.0.0.1:8188", free_after: 10m}}
  Far:
    uuid: GPU-11111111-2222-3333-4444-555555555555
    exporter: http://127.0.0.1:9400/metrics
    unified: false
backends:
  Attic:
    <<: *shared
    url: http://127.0.0.1:8011/v1
    enabled: yes
    engine: vllm
    api_key: ${UNSET_IN_TESTS:-upstream-key}
    gpus: [Far]
    min_free_vram: 512MiB
    context: 128K
    shared_context: true
    discover: false
    timeouts: {connect: 2s, first_token: 30m, idle: 1m, whole_reply: 2h, start: 10m}
  Coder:
    command: llama-server -m coder.gguf --port {port}
    stop_command: [docker, stop, coder]
    env: {LLAMA_ARG_THREADS: "4"}
    place_on: [Left]
    gpu_count: 1
    vram: 18GiB
    preload: true
    pinned: false
    idle_stop: 15m
model_defaults: {affinity: true, context: 64K}
models:
  Qwen:
    backends: [Coder, {backend: Attic, model: qwen3.6-27b, context: 96K, vram: 20GiB}]
    strategy: ordered
    aliases: [gpt-4o, "claude-*"]
    fallback: Small
    resume: true
    defaults: {"temperature": 0.7}
    overrides: {"seed": null}
    context:
      limit: 128K
      overflow: truncate
      max_output: 16K
      min_output: 512
      tokenizer: ./tokenizer.json
      image_tokens: 800
      audio_tokens: 600
    reasoning:
      mode: hide
      field: reasoning
      on_empty: promote
      thinking: auto
      budget: 2000
      markers: ["<<", ">>"]
      opened: true
      history: drop
  Small: Coder
discover: true
clients:
  Ann: {api_key: ann-key, models: Qwen, priority: 1, max_concurrent: 2, reasoning: inline}
admin_key: admin-key
public_metrics: false
cors_origins: [http://localhost:3000]
tls: {cert: cert.pem, key: key.pem}
heartbeat: 10s
poll: 1s
timeouts: {queue: 1m, upload: 1m, drain: 30s}
limits: {body: 32MiB, messages: 1000, event: 8MiB, reply: 64MiB, max_queued: 10}
log: {level: warning, format: json}
