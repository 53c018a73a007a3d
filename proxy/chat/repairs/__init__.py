"""Rewriting a request that an engine or a template refuses."""
