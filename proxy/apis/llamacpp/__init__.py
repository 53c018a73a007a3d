"""The routes that only llama.cpp has."""
