"""Turnout. Every module here is internal: the public surface is the command and its HTTP API."""

import sys

# httpx would load its own command line, and with it 7 MB of rich and pygments. It does without.
sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
