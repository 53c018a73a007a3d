"""Any engine's chat completion, whole or a chunk of a stream, as events."""

from proxy.events import Event, Extra, Finish, Reasoning, Text, ToolCall
from proxy.jsonio import Json, as_object, objects_in
from proxy.reasoning.history import REASONING_FIELDS, reasoning_in

_CHOICE_KEYS = frozenset(("index", "delta", "message", "finish_reason"))
_MESSAGE_KEYS = frozenset(("role", "content", "tool_calls", *REASONING_FIELDS))


class _CallNumbering:
    """Clients need calls numbered from 0, and join any id or name that is sent twice."""

    def __init__(self) -> None:
        self._positions: dict[str, int] = {}
        self._calls: list[dict[str, object]] = []

    def event(self, choice: int, fragment: Json) -> ToolCall:
        index, identity = str(fragment.get("index")), fragment.get("id")
        position = self._positions.get(index)
        if position is None or (identity and self._calls[position].get("id", identity) != identity):
            position = self._positions[index] = len(self._calls)
            self._calls.append({})
        seen = self._calls[position]

        def news(fields: Json, once: tuple[str, ...]) -> Json:
            fresh = {k: v for k, v in fields.items() if k not in once or (v and seen.get(k) != v)}
            seen.update({key: fresh[key] for key in once if key in fresh})
            return fresh

        fresh = news(fragment, ("id", "type"))
        if isinstance(fresh.get("function"), dict):
            fresh["function"] = news(fresh["function"], ("name",))
        return ToolCall(choice, position, fresh)


class ChatReader:
    """With `raw`, reasoning fields are carried along under the names that they came with."""

    def __init__(self, *, raw: bool, as_choice: int | None = None) -> None:
        self._raw = raw
        self._as_choice = as_choice
        self._numberings: dict[int, _CallNumbering] = {}

    def read(self, choices: list[Json], *, whole: bool) -> list[Event]:
        events: list[Event] = []
        for position, choice in enumerate(choices):
            index = choice.get("index") if self._as_choice is None else self._as_choice
            self._read_choice(index if type(index) is int else position, choice, whole, events)
        return events

    def _read_choice(self, index: int, choice: Json, whole: bool, events: list[Event]) -> None:
        message = as_object(choice.get("message" if whole else "delta"))
        content, calls = message.get("content"), objects_in(message.get("tool_calls"))
        reason = choice.get("finish_reason") or None
        of_choice = {key: choice[key] for key in choice.keys() - _CHOICE_KEYS}
        of_message = {key: message[key] for key in message.keys() - _MESSAGE_KEYS}
        if self._raw:
            of_message |= {name: message[name] for name in REASONING_FIELDS if name in message}
        if (whole and not content) or isinstance(content, list):
            of_message["content"] = content
        at_finish: Json = {}
        if reason or whole:  # such as `matched_stop`; logprobs stay with their text
            at_finish = {key: of_choice.pop(key) for key in list(of_choice) if key != "logprobs"}
        if of_choice or of_message:
            events.append(Extra(index, of_choice, of_message))
        if reasoning := reasoning_in(message):
            events.append(Reasoning(index, reasoning))
        if content and isinstance(content, str):
            events.append(Text(index, content))
        if whole:
            events.extend(ToolCall(index, position, call) for position, call in enumerate(calls))
        elif calls:
            numbering = self._numberings.setdefault(index, _CallNumbering())
            events.extend(numbering.event(index, fragment) for fragment in calls)
        if reason or whole:
            events.append(Finish(index, None if reason is None else str(reason), at_finish))
