"""A reply as events. Any engine's chat completion is read into them, and every API writes them."""

from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any, Protocol

from proxy.chat.history import REASONING_FIELDS, reasoning_in
from proxy.chat.json_answer import ObjectScan
from proxy.core.errors import ApiError
from proxy.core.jsonio import Json, as_object, objects_in

_IMPOSSIBLE_COUNT = 1 << 53


@dataclass(slots=True)
class Reasoning:
    choice: int
    text: str


@dataclass(slots=True)
class Text:
    choice: int
    text: str


@dataclass(slots=True)
class ToolCall:
    """A call or a fragment of one, shaped as in a chat completion. Positions count from 0."""

    choice: int
    position: int
    fragment: Json

    @property
    def says_nothing(self) -> bool:
        function = as_object(self.fragment.get("function"))
        return not any(function.values()) and not any(map(self.fragment.get, ("id", "custom")))


@dataclass(slots=True)
class Promotion:
    """The text that follows is this choice's reasoning again, now as its answer."""

    choice: int


@dataclass(slots=True)
class Extra:
    """Fields that Turnout only carries: of the choice (logprobs), and of its message."""

    choice: int
    of_choice: Json
    of_message: Json

    @property
    def says_nothing(self) -> bool:
        return all(value is None for value in (*self.of_choice.values(), *self.of_message.values()))


@dataclass(slots=True)
class Finish:
    choice: int
    reason: str | None
    extra: Json = field(default_factory=dict)


Event = Reasoning | Text | ToolCall | Promotion | Extra | Finish


def joined(earlier: Any, later: Any) -> Any:
    """Adds a later piece of a field to the earlier ones, which it may change in place."""
    if isinstance(earlier, dict) and isinstance(later, dict):
        earlier |= {key: joined(earlier.get(key), value) for key, value in later.items()}
    elif type(later) is type(earlier) in (str, list):
        earlier += later
    elif later is not None:
        return later
    return earlier


def _count(value: object) -> int:
    return value if type(value) is int and 0 < value < _IMPOSSIBLE_COUNT else 0


@dataclass(slots=True)
class Usage:
    prompt: int = 0
    cached: int = 0
    completion: int = 0
    reasoning: int = 0
    reported: Json = field(default_factory=dict)

    @classmethod
    def of(cls, prompt: int, output: int) -> "Usage":
        return cls.read({"prompt_tokens": prompt}).plus_output(output)

    @classmethod
    def read(cls, usage: Json) -> "Usage":
        completion = _count(usage.get("completion_tokens") or usage.get("output_tokens"))
        prompt = _count(usage.get("prompt_tokens") or usage.get("input_tokens"))
        cached = reasoning = 0
        if details := usage.get("prompt_tokens_details"):
            cached = _count(as_object(details).get("cached_tokens"))
        if details := usage.get("completion_tokens_details"):
            reasoning = _count(as_object(details).get("reasoning_tokens"))
        if not reasoning and "reasoning_tokens" in usage:
            reasoning = _count(usage["reasoning_tokens"])
        prompt = prompt or max(_count(usage.get("total_tokens")) - completion, 0)
        return cls(prompt, cached, completion, reasoning, usage)

    def at_least(self, prompt: int, completion: int) -> "Usage":
        reported = {**self.reported, "prompt_tokens": max(self.prompt, prompt)}
        return Usage.read(reported).plus_output(max(completion - self.completion, 0))

    def plus_output(self, completion: int, reasoning: int = 0) -> "Usage":
        """This usage with more output: the prompt is still counted once."""
        completion += self.completion
        reported = {
            **self.reported,
            "completion_tokens": completion,
            "total_tokens": self.prompt + completion,
        }
        details = as_object(reported.get("completion_tokens_details"))
        if "reasoning_tokens" in details:
            total = self.reasoning + reasoning
            reported["completion_tokens_details"] = {**details, "reasoning_tokens": total}
        return Usage.read(reported)


class Writer(Protocol):
    """Presents events in one client API. `envelope` holds the backend's top-level fields."""

    def write(self, events: list[Event], envelope: Json) -> bytes:
        """The next part of a streamed reply."""

    def heartbeat(self) -> bytes:
        """Something that resets a client's stall timer and adds nothing to the reply."""

    def end(self, events: list[Event], envelope: Json, usage: Usage | None) -> bytes:
        """The last part of a streamed reply."""

    def whole(self, events: list[Event], envelope: Json, usage: Usage | None) -> bytes:
        """A whole reply, from all of its events."""

    def fail(self, error: ApiError) -> bytes:
        """The last part of a streamed reply that ends in an error."""


class _CallNumbering:
    """Clients need calls numbered from 0, and join any id or name that is sent twice."""

    def __init__(self, tools: Container[object]) -> None:
        self._tools = tools
        self._positions: dict[str, int] = {}
        self._calls: list[tuple[dict[str, object], ObjectScan]] = []

    def event(self, choice: int, fragment: Json) -> ToolCall:
        index = str(fragment.get("index"))
        function = as_object(fragment.get("function"))
        position = self._positions.get(index)
        if position is None or self._begins_another(position, fragment.get("id"), function):
            position = self._positions[index] = len(self._calls)
            self._calls.append(({"arguments": function.get("arguments")}, ObjectScan()))
        seen, scan = self._calls[position]
        arguments = function.get("arguments")
        scan.feed("{}" if isinstance(arguments, dict) else str(arguments or ""))

        def news(fields: Json, once: tuple[str, ...]) -> Json:
            fresh = {k: v for k, v in fields.items() if k not in once or (v and seen.get(k) != v)}
            seen.update({key: fresh[key] for key in once if key in fresh})
            return fresh

        fresh = news(fragment, ("id", "type"))
        if function:
            fresh["function"] = news(function, ("name",))
        return ToolCall(choice, position, fresh)

    def _begins_another(self, position: int, identity: object, function: Json) -> bool:
        """Some engines give every call the same index, and no id."""
        seen, scan = self._calls[position]
        if identity and seen.get("id", identity) != identity:
            return True
        if not (name := function.get("name")) or "name" not in seen:
            return False
        if not scan.is_closed:  # It may be more of the same name.
            names = {str(name), str(seen["name"])}
            return len(names) == 2 and all(each in self._tools for each in names)
        arguments = function.get("arguments")
        is_a_repeat = identity and arguments == seen.get("arguments")
        return name != seen["name"] or bool(arguments and not is_a_repeat)


class ChatReader:
    """Reads a whole reply or a chunk. With `raw`, reasoning fields keep their own names too."""

    def __init__(
        self, *, raw: bool, tools: Container[object] = (), as_choice: int | None = None
    ) -> None:
        self._tools = tools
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
        content = message.pop("content", None)
        reasoning = ""
        calls = None
        if message:
            message.pop("role", None)
            calls = message.pop("tool_calls", None)
            reasoning = reasoning_in(message)
            for name in () if self._raw else REASONING_FIELDS:
                message.pop(name, None)
        if (whole and not content) or type(content) is list:
            message["content"] = content
        at_finish = choice
        # Fields such as `matched_stop` go with the finish, while logprobs stay with their text.
        if reason or whole:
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
            numbering = self._numberings.setdefault(index, _CallNumbering(self._tools))
            events += [numbering.event(index, fragment) for fragment in objects_in(calls)]
        if reason or whole:
            events.append(Finish(index, None if reason is None else str(reason), at_finish))
