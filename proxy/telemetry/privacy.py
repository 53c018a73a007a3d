"""Engines repeat parts of the prompt in their errors, and the log must not."""

import re

from proxy.core.jsonio import Json

_QUOTE_LENGTH = 12
_LONGEST_MESSAGE = 400
_LONGEST_SEARCHED_TEXT = 1 << 19


def private_text(body: Json) -> str:
    texts = []
    pending = [value for key, value in body.items() if key != "model"]
    while pending:
        value = pending.pop()
        if isinstance(value, str) and not (value.startswith("data:") and ";base64," in value[:99]):
            texts.append(value)
        elif isinstance(value, list | dict):
            pending.extend(value.values() if isinstance(value, dict) else value)
    return "\n".join(texts)


def without_quotes_from(source: str, message: str) -> str:
    message = message[:_LONGEST_MESSAGE]
    if len(source) > _LONGEST_SEARCHED_TEXT:  # Searching it would hold up other requests.
        message = re.sub(r"(?s)[\"'`{\[].*", "[…]", message)
        source = source[:_LONGEST_SEARCHED_TEXT]
    quoted = [False] * len(message)
    for start in range(len(message) - _QUOTE_LENGTH + 1):
        if message[start : start + _QUOTE_LENGTH] in source:
            quoted[start : start + _QUOTE_LENGTH] = [True] * _QUOTE_LENGTH
    return "".join(
        character if not quoted[at] else "" if at and quoted[at - 1] else "[…]"
        for at, character in enumerate(message)
    )
