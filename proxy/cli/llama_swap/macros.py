"""Filling in llama-swap's `${macros}`."""

import re
from typing import Any

from proxy.config.commands import without_comments
from proxy.core.jsonio import Json

_MACRO = re.compile(r"\$\{(env\.)?([\w-]+)\}")
_DEEPEST = 20
_LONGEST = 1 << 20


def expanded(value: Any, macros: Json, depth: int = 0) -> Any:
    """A variable becomes Turnout's `${NAME}`. Raises ValueError for a macro that is unknown."""
    if depth > _DEEPEST:
        raise ValueError("a macro or an anchor refers to itself")
    if isinstance(value, dict):
        return {
            str(expanded(key, macros, depth + 1)): expanded(each, macros, depth + 1)
            for key, each in value.items()
        }
    if isinstance(value, list):
        return [expanded(each, macros, depth + 1) for each in value]
    if not isinstance(value, str):
        return value

    def meaning(found: re.Match[str]) -> Any:
        if found[1]:
            return f"${{{found[2]}}}"
        if found[2] not in macros:
            raise ValueError(f"Turnout has nothing to put for ${{{found[2]}}}")
        text = macros[found[2]]
        text = without_comments(text).strip() if isinstance(text, str) else text
        return expanded(text, macros, depth + 1)

    def as_text(found: re.Match[str]) -> str:
        text = meaning(found)
        return str(text).lower() if isinstance(text, bool) else str(text)

    if whole := _MACRO.fullmatch(value):  # A number stays one.
        return meaning(whole)
    lines = value.split("\n")
    text = "\n".join(n if n.lstrip().startswith("#") else _MACRO.sub(as_text, n) for n in lines)
    if len(text) > _LONGEST:
        raise ValueError("its macros grow without end")
    return text
