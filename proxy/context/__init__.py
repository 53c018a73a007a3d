"""Counting prompts and fitting them into a window."""
