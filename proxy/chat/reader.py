"""Any engine's chat completion, whole or a chunk of a stream, as events."""

from proxy.chat.events import Event, Extra, Finish, Reasoning, Text, ToolCall
from proxy.chat.history import REASONING_FIELDS, reasoning_in
from proxy.core.jsonio import Json, as_object, objects_in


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
        """It takes `choices` apart. Whatever is left of one is carried along as it is."""
        events: list[Event] = []
        for position, choice in enumerate(choices):
            index = choice.pop("index", None)
            if self._as_choice is not None:
                index = self._as_choice
            self._read_choice(index if type(index) is int else position, choice, whole, events)
        return events

    def _read_choice(self, index: int, choice: Json, whole: bool, events: list[Event]) -> None:
        message = as_object(choice.pop("message" if whole else "delta", None))
        choice.pop("delta" if whole else "message", None)
        reason = choice.pop("finish_reason", None) or None
        content, reasoning, calls = message.pop("content", None), "", None
        if message:
            message.pop("role", None)
            calls, reasoning = message.pop("tool_calls", None), reasoning_in(message)
            for name in () if self._raw else REASONING_FIELDS:
                message.pop(name, None)
        if (whole and not content) or type(content) is list:
            message["content"] = content
        at_finish = choice
        if reason or whole:  # such as `matched_stop`; logprobs stay with their text
            choice = {"logprobs": at_finish.pop("logprobs")} if "logprobs" in at_finish else {}
        if choice or message:
            events.append(Extra(index, choice, message))
        if reasoning:
            events.append(Reasoning(index, reasoning))
        if content and type(content) is str:
            events.append(Text(index, content))
        if calls and whole:
            events += [ToolCall(index, n, call) for n, call in enumerate(objects_in(calls))]
        elif calls:
            numbering = self._numberings.setdefault(index, _CallNumbering())
            events += [numbering.event(index, fragment) for fragment in objects_in(calls)]
        if reason or whole:
            events.append(Finish(index, None if reason is None else str(reason), at_finish))
