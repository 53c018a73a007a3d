"""Earlier tool calls and their results, as compaction, interruption or another model left them."""

import hashlib
import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

from proxy.chat.calls.as_text import HERMES, spaced_json, written
from proxy.chat.calls.normalize import as_an_object, object_text
from proxy.chat.history import REASONING_FIELDS, reasoning_in
from proxy.chat.repairs.messages import (
    Messages,
    as_tagged_turn,
    calls_of,
    content_from,
    has_text,
    is_text,
    joined,
    parts_of,
    said_by,
)
from proxy.chat.repairs.roles import alternation
from proxy.core import jsonio
from proxy.core.jsonio import Json, as_object

_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")
_NO_RESULT = "[There is no result: the call was interrupted.]"


class _CallingTurn(NamedTuple):
    message: Json
    calls: list[Json]
    results: dict[int, Json]  # by the position of the call, in the order in which they came


def _turns(messages: Messages) -> list[_CallingTurn]:
    """Every message, but with each result moved to the latest call that it can answer."""
    turns: list[_CallingTurn] = []
    waiting: dict[str, deque[tuple[_CallingTurn, int]]] = {}
    for before, message in pairwise([said_by("", ""), *messages]):
        if message["role"] == "assistant" and before["role"] != "assistant":
            waiting = {}  # The model has gone on without them, and its cache holds that.
        # A result with no id answers the first open call of the latest turn that has any.
        places = waiting.get(str(message.get("tool_call_id") or ""))
        while message["role"] == "tool" and places and places[0][1] in places[0][0].results:
            places.popleft()
        if message["role"] == "tool" and places:
            turn, position = places.popleft()
            turn.results[position] = message
            continue
        turns.append(turn := _CallingTurn(message, calls_of(message), {}))
        fresh = defaultdict[str, deque[tuple[_CallingTurn, int]]](deque)
        for position, call in enumerate(turn.calls):
            for identity in {"", str(call.get("id") or "")}:
                fresh[identity].append((turn, position))
        waiting |= fresh
    return turns


def _rewritten(messages: Messages, write: Callable[[_CallingTurn], Iterator[Json]]) -> Messages:
    return [message for turn in _turns(messages) for message in write(turn)]


def _no_result(call: Json) -> Json:
    return {"role": "tool", "tool_call_id": call.get("id"), "content": _NO_RESULT}


def _results_in_order(turn: _CallingTurn) -> Messages:
    """Gives one result for each call, since in plain text only the order tells which is whose."""
    return [turn.results.get(n) or _no_result(call) for n, call in enumerate(turn.calls)]


def has_orphan_results(messages: Messages) -> bool:
    """A result that another message parts from its call counts too."""
    return orphan_results(messages) != messages


def has_unanswered_calls(messages: Messages) -> bool:
    return any(len(turn.results) < len(turn.calls) for turn in _turns(messages))


def orphan_results(messages: Messages) -> Messages:
    def write(turn: _CallingTurn) -> Iterator[Json]:
        is_orphan = turn.message["role"] == "tool"
        yield as_tagged_turn("tool_response", turn.message) if is_orphan else turn.message
        yield from turn.results.values()

    return _rewritten(messages, write)


def missing_results(messages: Messages) -> Messages:
    def write(turn: _CallingTurn) -> Iterator[Json]:
        yield from (turn.message, *turn.results.values())
        for position, call in enumerate(turn.calls):
            if position not in turn.results:
                yield _no_result(call)

    return _rewritten(messages, write)


def _with_ids(messages: Messages, is_usable: Callable[[str], object]) -> Messages:
    """A new id depends only on what came before it, so it is the same in every turn."""
    uses: Counter[str] = Counter()

    def write(turn: _CallingTurn) -> Iterator[Json]:
        ids: dict[str, Json] = {}
        for call in turn.calls:
            uses[identity := str(call.get("id") or "")] += 1
            if uses[identity] > 1 or identity != call.get("id") or not is_usable(identity):
                seed = f"{identity} {uses[identity]}".encode(errors="replace")
                identity = hashlib.sha256(seed).hexdigest()[:9]
            ids[identity] = {**call, "id": identity}
        calls = list(ids.values())
        yield {**turn.message, "tool_calls": calls} if calls else turn.message
        yield from ({**r, "tool_call_id": calls[n]["id"]} for n, r in turn.results.items())

    return _rewritten(messages, write)


def short_call_ids(messages: Messages) -> Messages:
    return _with_ids(orphan_results(messages), _SHORT_ID.fullmatch)


def _with_calls(messages: Messages, mend: Callable[[Json, Json], Json]) -> Messages:
    return [
        {**message, "tool_calls": [mend(call, as_object(call.get("function"))) for call in calls]}
        if (calls := calls_of(message))
        else message
        for message in messages
    ]


def incomplete_calls(messages: Messages) -> Messages:
    def complete(call: Json, function: Json) -> Json:
        if custom := as_object(call.get("custom")):
            arguments = jsonio.dumps({"input": custom.get("input")}).decode()
            call = {"id": call.get("id")}
            function = {**custom, "arguments": arguments}
            function.pop("input", None)
        filled = {"name": function.get("name") or "unknown"}
        filled |= {"arguments": "{}"} if function.get("arguments") is None else {}
        return {**call, "type": "function", "function": function | filled}

    return _with_ids(_with_calls(messages, complete), bool)


def broken_arguments(messages: Messages) -> Messages:
    def sound(call: Json, function: Json) -> Json:
        given = function.get("arguments")
        text = given if isinstance(given, str) else jsonio.dumps(given).decode()
        return {**call, "function": {**function, "arguments": as_an_object(object_text(text))}}

    return _with_calls(messages, sound)


def parallel_calls(messages: Messages) -> Messages:
    def write(turn: _CallingTurn) -> Iterator[Json]:
        if not turn.calls:
            yield turn.message
        for position, result in enumerate(_results_in_order(turn)):
            message = said_by("assistant", "") if position else turn.message
            yield from ({**message, "tool_calls": [turn.calls[position]]}, result)

    return _rewritten(messages, write)


def text_beside_thinking(messages: Messages) -> Messages:
    def as_thought(message: Json) -> Json:
        thought = content_from(parts_of(said_by("", reasoning_in(message))) + parts_of(message))
        return message | {"content": ""} | {n: thought for n in REASONING_FIELDS if message.get(n)}

    return [as_thought(m) if calls_of(m) and reasoning_in(m) else m for m in messages]


def text_beside_calls(messages: Messages) -> Messages:
    """The model's words are quoted in the first result.

    As a turn of their own, they would teach it to announce a call and then stop.
    """

    def write(turn: _CallingTurn) -> Iterator[Json]:
        if not (turn.calls and turn.message.get("content")):
            yield from (turn.message, *turn.results.values())
            return
        first, *others = turn.results.values() or _results_in_order(turn)
        if has_text(turn.message):
            words = content_from(list(filter(is_text, parts_of(turn.message))))
            first = joined([{**first, "content": f"[With this call you wrote: {words}]"}, first])
        yield from ({**turn.message, "content": None}, first, *others)

    if not any(calls_of(message) and message.get("content") for message in messages):
        return messages
    return _rewritten(messages, write)


def _with_calls_as_text(turn: _CallingTurn, syntax: str) -> Json:
    if not turn.calls:
        return turn.message
    words = {key: value for key, value in turn.message.items() if key != "tool_calls"}
    return joined([words, said_by("assistant", written(turn.calls, syntax))])


def _result_as_text(call: Json, result: Json) -> Json:
    """In the form that models are trained on. Nothing is escaped, since only the model reads it."""
    content = content_from(parts_of(result))
    if isinstance(content, str):
        name = as_object(call.get("function") or call.get("custom")).get("name")
        value = content if content.startswith(("{", "[")) else f'"{content}"'
        result = {**result, "content": f'{{"name": {spaced_json(name)}, "content": {value}}}'}
    return as_tagged_turn("tool_response", result)


def calls_as_text(messages: Messages, syntax: str) -> Messages:
    """This repair is for a template that shows results, but not the calls that they answer."""

    def write(turn: _CallingTurn) -> Iterator[Json]:
        yield from (_with_calls_as_text(turn, syntax), *_results_in_order(turn))

    return _rewritten(messages, write)


def tools_as_text(messages: Messages) -> Messages:
    """For a template that knows only users and assistants. This form is recovered from replies."""

    def write(turn: _CallingTurn) -> Iterator[Json]:
        yield _with_calls_as_text(turn, HERMES)
        yield from map(_result_as_text, turn.calls, _results_in_order(turn))

    if not any(calls_of(message) or message["role"] == "tool" for message in messages):
        return messages
    return alternation(_rewritten(orphan_results(messages), write))
