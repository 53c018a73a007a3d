"""Requests that agents really send, and that some templates and engines refuse."""

from proxy.chat.repairs.messages import said_by
from proxy.core.jsonio import Json

_RULES = said_by("system", "Be brief.")
_QUESTION = said_by("user", "What time is it?")
_ANSWER = said_by("assistant", "It is noon.")
_ZONE = {"type": "object", "properties": {"zone": {"type": "string", "pattern": "[A-Z]+"}}}
_CLOCK = {"name": "clock", "description": "Tells the time.", "parameters": _ZONE}


def _calls(*arguments: str) -> list[Json]:
    ids = [f"call_{number}" for number in range(len(arguments))]
    calls = [
        {"id": each, "type": "function", "function": {"name": "clock", "arguments": text}}
        for each, text in zip(ids, arguments, strict=True)
    ]
    results = ({**said_by("tool", "12:00"), "tool_call_id": each} for each in ids)
    return [{**said_by("assistant", ""), "tool_calls": calls}, *results]


AWKWARD: dict[str, Json] = {
    "a late system message": {"messages": [_RULES, _QUESTION, _ANSWER, _RULES, _QUESTION]},
    "the developer role": {"messages": [said_by("developer", "Be brief."), _QUESTION]},
    "turns out of order": {"messages": [_ANSWER, _QUESTION, _QUESTION]},
    "an effort level": {"messages": [_QUESTION], "reasoning_effort": "high"},
    "an empty list of tools": {"messages": [_QUESTION], "tools": []},
    "a schema's pattern and a call that was cut": {
        "messages": [_QUESTION, *_calls("{}", '{"zo')],
        "tools": [{"type": "function", "function": _CLOCK}],
    },
}
