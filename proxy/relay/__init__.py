"""Attempts against backends, and what each one means for the client."""
