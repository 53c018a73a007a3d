"""The parts of a request that take up room in a window, and the room that they leave."""

import math
from functools import cached_property
from typing import NamedTuple

from proxy.chat.history import REASONING_FIELDS, reasoning_in, texts_of
from proxy.chat.parts import ATTACHMENTS, AUDIO
from proxy.config.model_settings import ContextSettings
from proxy.config.values import LIMIT_FIELDS
from proxy.context.inputs import Input, byte_size, inputs_in
from proxy.core import jsonio
from proxy.core.jsonio import Json, as_object, objects_in

_ROOMY_OUTPUT = 4096
_SHARE_OF_ROOM_TO_USE = 0.9
# The most that a template is taken to add: to a prompt, to a list of tools, to each message.
TEMPLATE_ALLOWANCE = 256
MESSAGE_ALLOWANCE = 16
# Besides the messages, these change what the template writes.
_TEMPLATE_INPUTS = (
    *("tools", "functions", "tool_choice", "chat_template_kwargs", "chat_template", "suffix"),
    *("reasoning_effort", "response_format", "continue_final_message", "add_generation_prompt"),
    *("documents", "input_ids", "input_prefix", "input_suffix", "input_extra"),
)
# Some of those are sure to be in the prompt, and a template may write others there.
_BESIDE_MESSAGES = frozenset(("tools", "functions", "documents"))
_FOR_THE_TEMPLATE = frozenset(("chat_template_kwargs", "chat_template", "response_format"))
_READ_AS_TEXT = frozenset(("role", "content", "name", "tool_calls", *REASONING_FIELDS))


def requested_limit(body: Json) -> int | None:
    """A negative limit means none."""
    for name in LIMIT_FIELDS:
        limit = body.get(name)
        if limit is not None and isinstance(limit, (int, float)) and 0 <= limit < math.inf:
            return int(limit)
    return None


def with_limit(body: Json, limit: int | None, field: str | None) -> Json:
    """The body with one spelling of the limit: `field`, or else the client's own."""
    uses_new_name = body.get("max_completion_tokens") is not None
    limited = body.copy()
    for name in LIMIT_FIELDS:
        limited.pop(name, None)
    if limit is not None:
        limited[field or ("max_completion_tokens" if uses_new_name else "max_tokens")] = limit
    return limited


class TokenCount(NamedTuple):
    """A prompt's size. It is refused by `low`, and its reply is limited by `high`."""

    low: int
    tokens: int
    high: int
    estimated: bool = False

    @classmethod
    def exactly(cls, tokens: int) -> "TokenCount":
        return cls(tokens, tokens, tokens)

    @classmethod
    def between(cls, low: int, high: int) -> "TokenCount":
        return cls(max(low, 0), high, high)

    @property
    def is_exact(self) -> bool:
        return self.low == self.high and not self.estimated


class Budget:
    def __init__(self, cap: int, wanted: int | None, min_output: int, shared: bool = False) -> None:
        self.cap = cap
        self._min_output = min_output
        self.wanted = wanted  # the output limit, before the window has its say
        self.shared = shared  # The count also decides admission to a shared pool.
        self.least_room = max(min(min_output, cap // 4, cap if wanted is None else wanted), 1)
        # What a backend should leave for the reply to be preferred.
        self.good_room = _ROOMY_OUTPUT if wanted is None else min(wanted, _ROOMY_OUTPUT)
        # What to set aside for a reply whose length is not known yet.
        self.likely_output = max(min(self.good_room, cap // 4), self.least_room)

    def with_cap(self, cap: int) -> "Budget":
        return Budget(cap, self.wanted, self._min_output, self.shared)

    def may_fit(self, count: TokenCount) -> bool:
        return count.low + self.least_room <= self.cap

    def surely_fits(self, count: TokenCount) -> bool:
        return count.high + self.least_room <= self.cap

    def is_roomy(self, count: TokenCount) -> bool:
        return count.tokens + self.good_room <= self.cap

    def is_settled_by(self, count: TokenCount) -> bool:
        """Whether a better count could change nothing that matters."""
        room = self.cap - count.high
        if room < self.least_room:
            return count.is_exact or not self.may_fit(count)
        if self.wanted is not None and self.wanted <= room and not self.shared:
            return True
        return room >= _SHARE_OF_ROOM_TO_USE * (self.cap - count.low)

    def is_ample_for(self, count: TokenCount) -> bool:
        return count.high + self.least_room <= self.cap and self.is_settled_by(count)

    def output_limit(self, count: TokenCount) -> int:
        room = max(self.cap - count.high, self.least_room)
        return room if self.wanted is None else min(self.wanted, room)

    def refusal_numbers(self, tokens: int) -> tuple[int, int]:
        """N and L for "N tokens > L maximum", which must stay true when only room is missing."""
        limit = self.cap if tokens > self.cap else self.cap - self.least_room
        return max(tokens, limit + 1), limit


def lower_limit(one: int | None, other: int | None) -> int | None:
    return one if other is None else other if one is None else min(one, other)


def budget_for(cap: int, requested: int | None, settings: ContextSettings, shared: bool) -> Budget:
    return Budget(cap, lower_limit(requested, settings.max_output), settings.min_output, shared)


class Prompt:
    """A chat or completion body, in one engine's dialect, with the counts made of it so far."""

    def __init__(self, body: Json, settings: ContextSettings, *, is_chat: bool) -> None:
        self.body = body
        self.settings = settings
        self.is_chat = is_chat
        self.requested_limit = requested_limit(body)
        self.counts: dict[object, TokenCount] = {}
        self.failed_counts: set[object] = set()
        self.was_looked_up = False  # Its count was looked for among the remembered ones.
        # These are a completion's prompts. The largest stands for all.
        self.inputs: list[Input] = []
        self.messages: list[Json] = body.get("messages", [])
        self.preamble = ""  # the text outside the messages, such as tools
        self.given_tokens = 0  # These were given as ids, or are otherwise no text.
        if not is_chat:
            self._read_completion()
        elif not _BESIDE_MESSAGES.isdisjoint(body):
            extras = (body[name] for name in sorted(_BESIDE_MESSAGES) if body.get(name))
            self.preamble = "".join(jsonio.dumps(each).decode() for each in extras)
        if ids := body.get("input_ids"):  # SGLang takes these in place of the rest.
            self.given_tokens += inputs_in(ids, 0)[0].tokens
        self.bounds = self._bounds()

    def _read_completion(self) -> None:
        self.inputs = inputs_in(self.body.get("prompt"), self.settings.image_tokens)
        if suffix := self.body.get("suffix"):
            self.inputs = [each._replace(text=f"{each.text}{suffix}") for each in self.inputs]
        self.messages = [{"role": "user", "content": self.inputs[0].text}]
        self.given_tokens = self.inputs[0].tokens

    def _bounds(self) -> TokenCount:
        if self.given_tokens and self.inputs and not any(each.text for each in self.inputs):
            return TokenCount.exactly(self.given_tokens)
        return TokenCount.between(self.given_tokens, self.upper_bound())

    def best_count(self, vocabulary: object) -> TokenCount:
        return self.counts.get(vocabulary, self.bounds)

    def text(self, start: int = 0) -> str:
        texts = [text for message in self.messages[start:] for text in texts_of(message) if text]
        return "\n".join([self.preamble, *texts] if self.preamble and not start else texts)

    def media_tokens(self, start: int = 0) -> int:
        """It includes any tokens given as ids, which an engine does not count either."""
        tokens = 0 if start else self.given_tokens
        for message in self.messages[start:]:
            for part in objects_in(message.get("content")):
                if part.get("type") in AUDIO:
                    tokens += self.settings.audio_tokens
                elif part.get("type") in ATTACHMENTS:
                    tokens += self.settings.image_tokens
        return tokens

    def upper_bound(self, start: int = 0) -> int:
        """The most that the messages from `start` on can cost."""
        bound = 0
        has_parts = bool(self.given_tokens)
        for message in self.messages[start:]:
            content = message.get("content")
            # Most messages are of this kind, and a long prompt has many.
            if type(content) is str and len(message) == 2 and content.isascii():
                bound += MESSAGE_ALLOWANCE + len(content)
            else:
                bound += MESSAGE_ALLOWANCE + sum(map(byte_size, texts_of(message)))
                bound += _size_of_the_rest(message)
                has_parts = has_parts or type(content) is list
        bound += self.media_tokens(start) if has_parts else 0
        if start == 0:
            tools = byte_size(self.preamble) + TEMPLATE_ALLOWANCE if self.preamble else 0
            bound += TEMPLATE_ALLOWANCE + tools
            for name in _FOR_THE_TEMPLATE.intersection(self.body):
                bound += len(jsonio.dumps(self.body[name]))
        return bound

    def forgettable(self, end: int) -> int:
        """Many templates drop earlier reasoning once a new user turn begins: at most this much."""
        if not any(message.get("role") == "user" for message in self.messages[end:]):
            return 0
        return sum(byte_size(reasoning_in(message)) for message in self.messages[:end])

    def countable_body(self) -> Json:
        """The chat without its media, which an engine's counting routes do not size."""
        return {**self.body, "messages": [_without_media(message) for message in self.messages]}

    @cached_property
    def prefix_hashes(self) -> list[int]:
        """One for each run of opening messages: entry n covers messages 0 to n."""
        beside = [self.is_chat, self.body.get("prompt"), *map(self.body.get, _TEMPLATE_INPUTS)]
        running = hash(jsonio.dumps(beside))
        hashes = []
        for message in self.messages:
            running = hash((running, jsonio.dumps(message)))
            hashes.append(running)
        return hashes


def _size_of_the_rest(message: Json) -> int:
    """Sizes what `texts_of` leaves out and some templates write, such as the ids of calls."""
    size = sum(len(str(message[name] or "")) for name in message.keys() - _READ_AS_TEXT)
    for call in objects_in(message.get("tool_calls")):
        size += len(str(call.get("id") or ""))
    for part in objects_in(message.get("content")):
        if "text" not in part and part.get("type") not in ATTACHMENTS:
            size += len(jsonio.dumps(part))
    return size


def _without_media(message: Json) -> Json:
    content = message.get("content")
    if not isinstance(content, list):
        return message
    kept = [p for p in content if as_object(p).get("type") not in ATTACHMENTS]
    return {**message, "content": kept or ""}
