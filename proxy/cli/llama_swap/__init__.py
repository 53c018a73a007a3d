"""Converting the config of llama-swap."""
