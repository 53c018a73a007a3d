"""What a request's tools say about a name or a value that a model wrote."""

import re
from itertools import islice
from typing import Any

from proxy.chat.schema_walk import referenced
from proxy.core import jsonio
from proxy.core.jsonio import Json, as_object, objects_in

Tools = dict[str, Json]  # the schema of each one's parameters

_MOST_ALTERNATIVES = 100
_BEFORE_A_MARKER = re.compile(r"\s*(?:\[TOOL_CALLS\])?([^\s<\[]*)")
_CALL_NUMBER = re.compile(r":\d+$")


def declared_name(written: str, tools: Tools) -> str | None:
    """The tool that is meant, whatever markers and prefixes came with its name."""
    if written in tools:
        return written
    bare = match[1] if (match := _BEFORE_A_MARKER.match(written)) else ""
    names = (bare, _CALL_NUMBER.sub("", bare.removeprefix("functions.")))
    return next((name for name in names if name in tools), None)


def _types_of(schema: Json, root: Json) -> list[Any]:
    types: list[Any] = []
    pending = [schema]
    for option in islice(pending, _MOST_ALTERNATIVES):  # References can go round in a circle.
        declared = option.get("type")
        choices = option.get("enum")
        types += declared if isinstance(declared, list) else [declared]
        if isinstance(choices, list) and any(isinstance(choice, str) for choice in choices):
            types.append("string")
        pending += objects_in(option.get("anyOf") or option.get("oneOf") or option.get("allOf"))
        if target := as_object(referenced(option.get("$ref"), root)):
            pending.append(target)
    return types


def typed(text: str, key: str, parameters: Json) -> Any:
    """Some formats write every value as bare text, so only the schema tells `7` from `"7"`."""
    types = _types_of(as_object(as_object(parameters.get("properties")).get(key)), parameters)
    word = text.strip()
    if "null" in types and word in ("null", "None"):
        return None
    if "string" in types:
        return text
    if "boolean" in types and word.lower() in ("true", "false"):
        return word.lower() == "true"
    try:
        return jsonio.loads(word)
    except ValueError:
        return text
