"""A generation as a reply on the wire."""

from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import product

from proxy.core import jsonio
from proxy.core.jsonio import Json, as_object
from proxy.simulator.dialects import Dialect
from proxy.simulator.model import Generation


def _frame(value: Json) -> bytes:
    return b"data: " + jsonio.dumps(value) + b"\n\n"


@dataclass
class SimulatedReply:
    dialect: Dialect
    body: Json
    model: str
    prompt_tokens: int
    cached_tokens: int
    generation: Generation
    prefill: Json
    before_token: Callable[[int], Awaitable[None]]

    @property
    def _is_chat(self) -> bool:
        return "messages" in self.body

    @property
    def _choices(self) -> range:
        return range((self.body.get("n") or 1) if self.dialect.many_choices else 1)

    @cached_property
    def _thought(self) -> int:
        return sum(token.kind == "reasoning" for token in self.generation.tokens)

    def _totals(self, choices: int, *, usage: bool = True) -> Json:
        counts = (self.prompt_tokens, len(self.generation.tokens) * choices)
        thought = self._thought * choices
        told = self.dialect.usage(*counts, self.cached_tokens, thought) if usage else {}
        return told | self.dialect.closing_fields(*counts)

    async def whole(self) -> Json:
        for position in range(len(self.generation.tokens)):
            await self.before_token(position)
        if self._is_chat:
            output: Json = {"message": self.dialect.message(self.generation, self.prefill)}
            envelope = self.dialect.envelope("chat.completion", self.model)
        else:
            output = {"text": self.generation.text("content")}
            envelope = self.dialect.envelope("text_completion", self.model)
        finish = self.generation.finish
        choices = [{"index": n, **output, "finish_reason": finish} for n in self._choices]
        return {**envelope, "choices": choices, **self._totals(len(choices))}

    def _chunk(self, index: int, delta: Json | None, finish: str | None = None) -> Json:
        kind = "chat.completion.chunk" if self._is_chat else "text_completion"
        output = {"delta": delta} if self._is_chat else {"text": (delta or {}).get("content") or ""}
        choices = [] if delta is None else [{"index": index, **output, "finish_reason": finish}]
        return {**self.dialect.envelope(kind, self.model), "choices": choices}

    async def stream(self) -> AsyncIterator[bytes]:
        dialect = self.dialect
        options = as_object(self.body.get("stream_options"))
        running = dialect.reports_running_usage and options.get("continuous_usage_stats")
        finish = self.generation.finish
        length = len(self.generation.tokens)
        ends_at = length if dialect.finishes_with_last_token and finish == "length" else 0
        if self._is_chat and (first := dialect.first_delta()):
            at_once = running and dialect.reports_usage_at_once
            so_far = dialect.usage(self.prompt_tokens, 0, 0, 0) if at_once else {}
            for index in self._choices:
                yield _frame(self._chunk(index, first) | so_far)
        for written, delta in enumerate(dialect.deltas(self.generation), 1):
            await self.before_token(written - 1)
            counts = (self.prompt_tokens, written, 0, min(written, self._thought))
            so_far = dialect.usage(*counts) if running else {}
            reason = finish if written == ends_at else None
            for piece, index in product(dialect.chunks_of(delta) if delta else (), self._choices):
                yield _frame(self._chunk(index, piece, reason) | so_far)
        wants_usage = options.get("include_usage") and dialect.reports_usage_in_streams
        each_alone = dialect.owner == "llamacpp"
        for index in () if ends_at else self._choices:
            last = self._chunk(index, dialect.last_delta(), finish)
            yield _frame(last if wants_usage else last | self._totals(1, usage=False))
            if wants_usage and each_alone:
                yield _frame(self._chunk(index, None) | self._totals(1))
        if wants_usage and not each_alone:
            yield _frame(self._chunk(0, None) | self._totals(len(self._choices)))
        yield b"data: [DONE]\n\n"
