"""Ollama's `keep_alive`, which its clients also send on OpenAI's routes."""

import math
import re

from proxy.core.errors import bad_request

_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "": 1}
_TERM = r"(\d++(?:\.\d*+)?|\.\d++)(ns|us|µs|ms|s|m|h|$)"
_LONGEST = 50


def keep_alive_in(value: object) -> float | None:
    """Returns seconds. A negative time means for ever."""
    if value is None or value == "":
        return None
    text = f"{value:f}" if isinstance(value, float) else str(value)
    if len(text) > _LONGEST or not re.fullmatch(f"[-+]?(?:{_TERM})+", text):
        raise bad_request("`keep_alive` must be seconds, or a time such as `5m`", "keep_alive")
    seconds = sum(float(amount) * _SECONDS[unit] for amount, unit in re.findall(_TERM, text))
    return math.inf if seconds and text.startswith("-") else seconds
