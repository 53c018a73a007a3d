"""A reply as events. Every backend's dialect is read into these, and every API writes from them."""

from dataclasses import dataclass, field
from typing import Protocol

from proxy.core.errors import ApiError
from proxy.core.jsonio import Json, as_object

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
