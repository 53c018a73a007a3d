# Turnout's config. Save it and it applies; `turnout check` validates it.
# Every key is in docs/keys.md.
listen: 127.0.0.1:4000

backends:
  main:
    url: http://127.0.0.1:8080   # llama.cpp, vLLM, SGLang, Ollama or any OpenAI-compatible server
    enabled: true                # false takes it out; running replies finish
    # gpus: ["04:00.0"]          # its cards, by PCI address or UUID: see `turnout gpus`
  # second: {url: "http://127.0.0.1:11434"}

# Every model that a backend lists is served under its own name.
# Add an entry to rename one, spread it over several backends, or cap it.
models:
  # chat:
  #   backends: [main, second]
  #   strategy: free_vram        # or balanced (the default), or ordered
  #   aliases: [gpt-4o]
  #   context: 32K
  #   reasoning: hide
