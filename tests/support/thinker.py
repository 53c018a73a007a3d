"""Judging what the real thinker writes, by rules that share nothing with Turnout's own."""

import re

_POLLUTION = re.compile(
    r"\A\s*(user|assistant|system)\b|</?think|<\|\w+|time to think is up"
    r"|\A\s*(Okay|Alright)\b|\bHmm\b|\bWait,|\b[Tt]he user\b"
)


def is_polluted(answer):
    """By a role's name, a marker, Turnout's words or a monologue."""
    return bool(_POLLUTION.search(answer))
