"""GGUF files: finding them, reading their headers, and what they need in memory."""
