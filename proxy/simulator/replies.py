"""A generation as a reply on the wire."""

from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass

from proxy.core import jsonio
from proxy.core.jsonio import Json, as_object
from proxy.simulator.dialects import Dialect, Vllm
from proxy.simulator.model import Generation


def _frame(value: Json) -> bytes:
    return b"data: " + jsonio.dumps(value) + b"\n\n"


@dataclass
class Reply:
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

    def _totals(self, choices: int, *, usage: bool = True) -> Json:
        counts = (self.prompt_tokens, len(self.generation.tokens) * choices)
        told = self.dialect.usage(*counts, self.cached_tokens) if usage else {}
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
        dialect, options = self.dialect, as_object(self.body.get("stream_options"))
        running = isinstance(dialect, Vllm) and options.get("continuous_usage_stats")
        if self._is_chat and (first := dialect.first_delta()):
            for index in self._choices:
                yield _frame(self._chunk(index, first))
        for position, delta in enumerate(dialect.deltas(self.generation)):
            await self.before_token(position)
            so_far = dialect.usage(self.prompt_tokens, position + 1) if running else {}
            for index in self._choices if delta else ():
                yield _frame(self._chunk(index, delta) | so_far)
        wants_usage, each_alone = options.get("include_usage"), dialect.owner == "llamacpp"
        for index in self._choices:
            last = self._chunk(index, dialect.last_delta(), self.generation.finish)
            yield _frame(last if wants_usage else last | self._totals(1, usage=False))
            if wants_usage and each_alone:
                yield _frame(self._chunk(index, None) | self._totals(1))
        if wants_usage and not each_alone:
            yield _frame(self._chunk(0, None) | self._totals(len(self._choices)))
        yield b"data: [DONE]\n\n"
