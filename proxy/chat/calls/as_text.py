"""Earlier tool calls as text, in the way that a family of models writes them itself."""

import json
from collections.abc import Callable

from proxy.core import jsonio
from proxy.core.jsonio import Json, as_object

HERMES = "hermes"


def spaced_json(value: object) -> str:
    """Models are trained on JSON with a space after each comma and colon."""
    return json.dumps(value, ensure_ascii=False)


def _name_and_arguments(call: Json) -> Json:
    function = as_object(call.get("function"))
    if custom := as_object(call.get("custom")):
        return {"name": custom.get("name"), "arguments": {"input": custom.get("input")}}
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str) and (parsed := jsonio.object_or_none(arguments)) is not None:
        arguments = parsed
    return {"name": function.get("name"), "arguments": arguments}


def _hermes(calls: list[Json]) -> str:
    return "\n".join(f"<tool_call>\n{spaced_json(call)}\n</tool_call>" for call in calls)


def _granite(calls: list[Json]) -> str:
    return f"<|tool_call|>{spaced_json(calls)}"


def _python_call(call: Json) -> str:
    if not isinstance(arguments := call["arguments"], dict):
        return f"{call['name']}({arguments})"
    values = (spaced_json(v) if isinstance(v, str) else repr(v) for v in arguments.values())
    return f"{call['name']}({', '.join(map('{}={}'.format, arguments, values))})"


def _lfm(calls: list[Json]) -> str:
    return f"<|tool_call_start|>[{', '.join(map(_python_call, calls))}]<|tool_call_end|>"


_WRITERS: dict[str, Callable[[list[Json]], str]] = {
    HERMES: _hermes,
    "granite": _granite,
    "lfm": _lfm,
}
# These words are in the prompt when such a model's template lists tools.
_SIGNATURES = {"<|tool_call|>": "granite", "List of tools: ": "lfm"}
SYNTAXES = frozenset(_WRITERS)


def syntax_of(prompt_with_tools: str) -> str:
    return next((name for sign, name in _SIGNATURES.items() if sign in prompt_with_tools), HERMES)


def written(calls: list[Json], syntax: str = HERMES) -> str:
    return _WRITERS[syntax](list(map(_name_and_arguments, calls)))
