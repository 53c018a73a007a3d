"""Asking again for calls: the schema that constrains them, the words, and reading what comes."""

from collections.abc import Iterable

from proxy.chat.calls.held import HeldCall, HeldCalls, absorb
from proxy.chat.calls.normalize import as_an_object, new_call_id
from proxy.chat.events import Event, ToolCall
from proxy.chat.json_answer import only_json
from proxy.chat.repairs.messages import Messages, said_by
from proxy.chat.repairs.schemas import schema_bounds, schema_patterns
from proxy.core import jsonio
from proxy.core.jsonio import Json, as_object, objects_in

THOUGHT = "I will write the call again, and correct it.\n"
_MOST_CALLS_AFTER_A_CUT = 8
_LONGEST_FIXED_VALUE = 200
_MUST_CALL = "This turn needs a tool call, and not an answer in words. Make the call now."
_IS_CORRECT = "This call is correct, and will be run later. Do not repeat it."
_AGAIN = "Correct this, and write only that call again."
_THE_REST = "Write that call again, and any that were to follow. Do not repeat the earlier ones."


def _schema_of_a_call(held: HeldCalls, name: str, written: HeldCall | None = None) -> Json:
    """What was right in the `written` call is fixed.

    Otherwise a small model drops optional arguments, or writes another call of its run again.
    """
    arguments: Json = {"type": "object", **(held.checker.schema_of(name) or {})}
    properties = arguments.get("properties", {})
    at_fault = {problem.parameter for problem in written.problems} if written else set()
    values = written.values if written else {}
    if right := [key for key in properties if key in values and key not in at_fault]:
        fixed = {key: {"enum": [values[key]]} for key in right if _is_short(values[key])}
        arguments["properties"] = properties | fixed
        arguments["required"] = list(dict.fromkeys([*arguments.get("required", ()), *right]))
    return {
        "type": "object",
        "properties": {"name": {"type": "string", "enum": [name]}, "arguments": arguments},
        "required": ["name", "arguments"],
        "additionalProperties": False,
    }


def _is_short(value: object) -> bool:
    return not isinstance(value, dict | list) and len(str(value)) <= _LONGEST_FIXED_VALUE


def _schema_of_the_reply(held: HeldCalls, tools: Iterable[str]) -> Json:
    if held.is_cut or not held.calls:
        calls = [_schema_of_a_call(held, name) for name in tools]
        any_call = calls[0] if len(calls) == 1 else {"anyOf": calls}
        several = {"type": "array", "minItems": 1, "maxItems": _MOST_CALLS_AFTER_A_CUT}
        return several | {"items": any_call} if held.is_cut else any_call
    # Only its place tells a call that could not be read from the others to the same tool.
    unread = {call.name for call in held.faulty if not call.values}
    wanted = [call for call in held.calls if call.problems or call.name in unread]
    calls = [_schema_of_a_call(held, call.name, call) for call in wanted]
    count = {"minItems": len(calls), "maxItems": len(calls)}
    return calls[0] if len(calls) == 1 else {"type": "array", "prefixItems": calls, **count}


def format_for(held: HeldCalls, tools: Iterable[str]) -> Json:
    """The `response_format` of the calls that are faulty, or of one call to any tool."""
    schema = _schema_of_the_reply(held, tools)
    wanted = {"type": "json_schema", "json_schema": {"name": "tool_call", "schema": schema}}
    return as_object(schema_bounds(schema_patterns({"response_format": wanted}))["response_format"])


def _error(call: HeldCall) -> str:
    which = f"the call to {call.name}" if call.name else "the last call"
    return f"Error in {which}: {'; '.join(each.text for each in call.problems)}."


def telling(held: HeldCalls, answer: str, thought: str) -> Messages:
    """The model's own turn, and then what was wrong with it."""
    turn = said_by("assistant", answer) | ({"reasoning_content": thought} if thought else {})
    if not held.calls:
        return [turn | {"content": answer or "…"}, said_by("user", _MUST_CALL)]
    if held.markup:
        words = [*map(_error, held.faulty), _THE_REST if held.is_cut else _AGAIN]
        return [turn, said_by("user", "\n".join(words))]
    # After a user's message, many templates would drop earlier thoughts, and so lose the cache.
    calls = []
    results = []
    for call in held.calls:
        function = {"name": call.name, "arguments": as_an_object(call.arguments.text)}
        identity = new_call_id()
        calls.append({"id": identity, "type": "function", "function": function})
        words = [_error(call), _AGAIN] if call.problems else [_IS_CORRECT]
        results.append(said_by("tool", "\n".join(words)) | {"tool_call_id": identity})
    return [turn | {"tool_calls": calls}, *results]


def calls_from(events: list[Event], answer: str) -> list[HeldCall]:
    """An engine gives them as calls, or as the JSON that it was constrained to."""
    calls: dict[int, HeldCall] = {}
    for event in events:
        if type(event) is ToolCall:
            absorb(calls, event.position, event.fragment)
    if calls or (text := only_json(answer)) is None:
        return list(calls.values())
    value = jsonio.loads(text)
    return [
        HeldCall.of(str(each.get("name")), each["arguments"])
        for each in objects_in(value if isinstance(value, list) else [value])
        if isinstance(each.get("arguments"), dict)
    ]
