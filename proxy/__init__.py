"""Turnout. Every module here is internal: the public surface is the command and its HTTP API."""
