"""OpenAI's own routes, which engines speak too, so a body is checked but not translated."""
