"""Earlier tool calls and their results, as compaction, interruption or another model left them."""

import hashlib
import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

from proxy.chat.calls.forming import object_text
from proxy.chat.history import REASONING_FIELDS, reasoning_in
from proxy.chat.repairs.messages import (
    Messages,
    as_tagged_turn,
    calls_of,
    content_from,
    joined,
    parts_of,
    said_by,
)
from proxy.chat.repairs.roles import alternation
from proxy.core import jsonio
from proxy.core.jsonio import Json, as_object

_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")
_NO_RESULT = "[There is no result: the call was interrupted.]"


class _Turn(NamedTuple):
    message: Json
    calls: list[Json]
    results: dict[int, Json]  # by the position of the call, in the order in which they came


def _turns(messages: Messages) -> list[_Turn]:
    """Every message, but with each result moved to the latest call that it can answer."""
    turns: list[_Turn] = []
    waiting: dict[str, deque[tuple[_Turn, int]]] = {}
    for before, message in pairwise([said_by("", ""), *messages]):
        if message["role"] == "assistant" and before["role"] != "assistant":
            waiting = {}  # the model has gone on without them, and its cache holds that
        # A result with no id answers the first open call of the latest turn that has any.
        places = waiting.get(str(message.get("tool_call_id") or ""))
        while message["role"] == "tool" and places and places[0][1] in places[0][0].results:
            places.popleft()
        if message["role"] == "tool" and places:
            turn, position = places.popleft()
            turn.results[position] = message
            continue
        turns.append(turn := _Turn(message, calls_of(message), {}))
        fresh = defaultdict[str, deque[tuple[_Turn, int]]](deque)
        for position, call in enumerate(turn.calls):
            for identity in {"", str(call.get("id") or "")}:
                fresh[identity].append((turn, position))
        waiting |= fresh
    return turns


def _rewritten(messages: Messages, write: Callable[[_Turn], Iterator[Json]]) -> Messages:
    return [message for turn in _turns(messages) for message in write(turn)]


def orphan_results(messages: Messages) -> Messages:
    def write(turn: _Turn) -> Iterator[Json]:
        is_orphan = turn.message["role"] == "tool"
        yield as_tagged_turn("tool_response", turn.message) if is_orphan else turn.message
        yield from turn.results.values()

    return _rewritten(messages, write)


def missing_results(messages: Messages) -> Messages:
    def write(turn: _Turn) -> Iterator[Json]:
        yield from (turn.message, *turn.results.values())
        for position, call in enumerate(turn.calls):
            if position not in turn.results:
                yield {"role": "tool", "tool_call_id": call.get("id"), "content": _NO_RESULT}

    return _rewritten(messages, write)


def _with_ids(messages: Messages, is_usable: Callable[[str], object]) -> Messages:
    """A new id depends only on what came before it, so it is the same in every turn."""
    uses: Counter[str] = Counter()

    def write(turn: _Turn) -> Iterator[Json]:
        ids: dict[str, Json] = {}
        for call in turn.calls:
            uses[identity := str(call.get("id") or "")] += 1
            if identity in ids or identity != call.get("id") or not is_usable(identity):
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
            call, function = {"id": call.get("id")}, {**custom, "arguments": arguments}
            function.pop("input", None)
        filled = {"name": function.get("name") or "unknown"}
        filled |= {"arguments": "{}"} if function.get("arguments") is None else {}
        return {**call, "type": "function", "function": function | filled}

    return _with_ids(_with_calls(messages, complete), bool)


def broken_arguments(messages: Messages) -> Messages:
    """What the model wrote is kept, so that it can see why its call failed."""

    def sound(call: Json, function: Json) -> Json:
        written = function.get("arguments")
        text = written if isinstance(written, str) else jsonio.dumps(written).decode()
        if jsonio.object_or_none(text) is None and jsonio.object_or_none(object_text(text)) is None:
            text = jsonio.dumps({"invalid_json": text}).decode()
        return {**call, "function": {**function, "arguments": object_text(text)}}

    return _with_calls(messages, sound)


def parallel_calls(messages: Messages) -> Messages:
    def write(turn: _Turn) -> Iterator[Json]:
        if not turn.calls:
            yield turn.message
        for position, call in enumerate(turn.calls):
            yield {**(said_by("assistant", "") if position else turn.message), "tool_calls": [call]}
            if position in turn.results:
                yield turn.results[position]

    return _rewritten(messages, write)


def text_beside_thinking(messages: Messages) -> Messages:
    def as_thought(message: Json) -> Json:
        thought = content_from(parts_of(said_by("", reasoning_in(message))) + parts_of(message))
        return message | {"content": ""} | {n: thought for n in REASONING_FIELDS if message.get(n)}

    return [as_thought(m) if calls_of(m) and reasoning_in(m) else m for m in messages]


def text_beside_calls(messages: Messages) -> Messages:
    """Those words were the model's, and the template has no place for them."""
    return [{**m, "content": None} if calls_of(m) and m.get("content") else m for m in messages]


def tools_as_text(messages: Messages) -> Messages:
    """For a template that knows only users and assistants. This form is recovered from replies."""

    def written(call: Json) -> Json:
        function = as_object(call.get("function"))
        arguments = function.get("arguments")
        if (parsed := jsonio.object_or_none(str(arguments))) is not None:
            arguments = parsed
        text = jsonio.dumps({"name": function.get("name"), "arguments": arguments}).decode()
        return said_by("assistant", f"<tool_call>\n{text}\n</tool_call>")

    def write(turn: _Turn) -> Iterator[Json]:
        words = {key: value for key, value in turn.message.items() if key != "tool_calls"}
        yield joined([words, *map(written, turn.calls)]) if turn.calls else turn.message
        yield from (as_tagged_turn("tool_response", each) for each in turn.results.values())

    if not any(calls_of(message) or message["role"] == "tool" for message in messages):
        return messages
    return alternation(_rewritten(orphan_results(messages), write))
