# A config of llama-swap, with most of what people put into one.
healthCheckTimeout: "400"
globalTTL: 600
logRequests: true
apiKeys: ["${env.SWAP_KEY}"]

macros:
  server: >
    llama-server --port ${PORT}
    --jinja
  folder: models
  window: 8192

models:
  big:
    cmd: |
      ${server} \
      # a comment that names ${nothing}, and that's all
      -m ${folder}/${MODEL_ID}.gguf
      -c ${window}
    macros: {window: 16384}
    env: ["EXTRA=a=b"]
    aliases: [gpt-4o]
    ttl: 0
    filters:
      stripParams: "top_k, top_p"
      setParamsByID:
        "${MODEL_ID}:terse": {chat_template_kwargs.enable_thinking: false}
  "small:q4":
    cmd: ${server} -m ${folder}/small.gguf -c ${window}
    proxy: http://127.0.0.1:${PORT}
    concurrencyLimit: 2
    unlisted: true
  helper:
    cmd: ${server} -m ${folder}/helper.gguf -c ${window}
    cmdStop: kill ${PID}
    useModelName: sim
  broken:
    cmd: ${sever} -m broken.gguf

groups:
  always: {members: [helper], swap: false, exclusive: false, persistent: true}

hooks:
  on_startup: {preload: [helper]}

peers:
  attic: {proxy: "http://127.0.0.1:9", models: [far]}
