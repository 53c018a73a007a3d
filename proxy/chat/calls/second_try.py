"""Asking again for calls: the schema that constrains them, the words, and reading what comes."""

from collections.abc import Iterable

from proxy.chat.calls.held import HeldCall, HeldCalls, absorb
from proxy.chat.calls.normalize import new_call_id
from proxy.chat.events import Event, ToolCall
from proxy.chat.json_answer import only_json
from proxy.chat.repairs.messages import Messages, said_by
from proxy.chat.repairs.schemas import schema_bounds, schema_patterns
from proxy.core import jsonio
from proxy.core.jsonio import Json, as_object, objects_in

THOUGHT = "I will write the call again, and correct it.\n"
_MOST_CALLS_AFTER_A_CUT = 8
_MUST_CALL = "This turn needs a tool call, and not an answer in words. Make the call now."
_IS_CORRECT = "This call is correct, and will be run later. Do not repeat it."
_AGAIN = "Correct this, and write only that call again."
_THE_REST = "Write that call again, and any that were to follow. Do not repeat the earlier ones."


def _arguments_for(held: HeldCalls, name: str) -> Json:
    """A small model would drop optional arguments that it had right, so those are required."""
    schema: Json = {"type": "object", **(held.checker.schema_of(name) or {})}
    calls = [call for call in held.faulty if call.name == name]
    at_fault = {problem.parameter for call in calls for problem in call.problems}
    right = [
        key
        for key in schema.get("properties", ())
        if calls and key not in at_fault and all(key in call.values for call in calls)
    ]
    return (
        schema | {"required": list(dict.fromkeys([*schema.get("required", ()), *right]))}
        if right and not held.is_cut
        else schema
    )


def format_for(held: HeldCalls, tools: Iterable[str]) -> Json:
    """The `response_format` of only the calls that are faulty, or of one call to any tool."""
    names = [call.name for call in held.faulty]
    calls = [
        {
            "type": "object",
            "properties": {
                "name": {"type": "string", "enum": [name]},
                "arguments": _arguments_for(held, name),
            },
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for name in (tools if held.is_cut or not names else dict.fromkeys(names))
    ]
    schema: Json = calls[0] if len(calls) == 1 else {"anyOf": calls}
    if (most := len(names) + _MOST_CALLS_AFTER_A_CUT * held.is_cut) > 1:
        schema = {"type": "array", "items": schema, "minItems": len(names), "maxItems": most}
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
        text = call.arguments.text
        if jsonio.object_or_none(text) is None:  # Engines refuse such a history.
            text = jsonio.dumps({"invalid_json": text}).decode()
        function = {"name": call.name, "arguments": text}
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
