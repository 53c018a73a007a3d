"""Events as Ollama's lines of JSON."""

import math
import time
from collections.abc import Set
from datetime import UTC, datetime

from proxy.apis.blocks import Block, BlockWriter, arguments_as_object
from proxy.apis.fields import given
from proxy.chat.events import Event, Usage
from proxy.core import jsonio, vectors
from proxy.core.errors import ApiError
from proxy.core.jsonio import Json, as_object, objects_in, positive_int
from proxy.engines.failures import broken
from proxy.upstream.sse import as_one_line

_NANOSECONDS = 10**9


def error_body(error: ApiError) -> bytes:
    # Its command line leaves a session at any error but one with these words.
    opening = "model not found: " * (error.code == "model_not_found")
    body = {"error": opening + error.public_message, "request_id": error.request_id}
    return as_one_line(jsonio.dumps(body))


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def _call(block: Block, index: int) -> Json:
    function = {"index": index, "name": block.name, "arguments": arguments_as_object(block.text)}
    return {"id": block.call_id, "function": function}


def _seconds(timings: Json, name: str) -> float | None:
    value = timings.get(name)
    return value / 1000 if isinstance(value, int | float) and 0 <= value < 1e12 else None


class OllamaChatWriter(BlockWriter):
    def __init__(self, model: str, earlier_call_ids: Set[str] = frozenset()) -> None:
        super().__init__(model, earlier_call_ids)
        self._began = time.monotonic()
        self._first_output = 0.0
        self._timings: Json = {}
        self._calls_sent = 0

    def end(self, events: list[Event], envelope: Json, usage: Usage | None) -> bytes:
        self._timings = as_object(envelope.get("timings"))
        return super().end(events, envelope, usage)

    def whole(self, events: list[Event], envelope: Json, usage: Usage | None) -> bytes:
        self._timings = as_object(envelope.get("timings"))
        return super().whole(events, envelope, usage)

    def _output(self, text: str, thinking: str, calls: list[Json]) -> Json:
        more = given(thinking=thinking or None, tool_calls=calls or None)
        return {"message": {"role": "assistant", "content": text, **more}}

    def _chunk(self, text: str = "", thinking: str = "", calls: list[Json] | None = None) -> Json:
        head = {"model": self._model, "created_at": timestamp(time.time())}
        return {**head, **self._output(text, thinking, calls or []), "done": False}

    def _line(self, chunk: Json) -> None:
        self._frames.append(as_one_line(jsonio.dumps(chunk)) + b"\n")

    def _begin(self) -> None:
        return

    def _keep_alive(self) -> None:
        self._line(self._chunk())

    def _open(self, block: Block) -> None:
        self._first_output = self._first_output or time.monotonic()

    def _extend(self, block: Block, text: str) -> None:
        if block.kind != "call":
            self._line(self._chunk(text) if block.kind == "text" else self._chunk(thinking=text))

    def _close(self, block: Block) -> None:
        if block.kind == "call":
            self._line(self._chunk(calls=[_call(block, self._calls_sent)]))
            self._calls_sent += 1

    def _conclude(self, usage: Usage) -> None:
        self._line(self._chunk() | self._ending(usage))

    def _report(self, error: ApiError) -> None:
        self._frames.append(error_body(error) + b"\n")

    def _as_whole(self, usage: Usage) -> Json:
        text, thinking = (
            "".join(block.text for block in self._blocks if block.kind == kind)
            for kind in ("text", "reasoning")
        )
        calls = [_call(block, n) for n, block in enumerate(self._calls.values())]
        return self._chunk(text, thinking, calls) | self._ending(usage)

    def _ending(self, usage: Usage) -> Json:
        """It uses the engine's own times if there are any, and otherwise those that Turnout saw."""
        now = time.monotonic()
        timings = self._timings
        reason = self._finish.reason
        total = now - self._began
        writing = now - (self._first_output or self._began)
        if (told := _seconds(timings, "predicted_ms")) is not None:
            # The timings cover one attempt, while the count of tokens covers all of them.
            tokens = positive_int(timings.get("predicted_n")) or 1
            writing = min(told * max(usage.completion / tokens, 1), total)
        reading = min(_seconds(timings, "prompt_ms") or math.inf, total - writing)
        return {
            "done": True,
            "done_reason": reason if reason in ("length", "load", "unload") else "stop",
            "total_duration": int(total * _NANOSECONDS),
            "load_duration": int((total - writing - reading) * _NANOSECONDS),
            "prompt_eval_count": usage.prompt,
            "prompt_eval_duration": int(reading * _NANOSECONDS),
            "eval_count": usage.completion,
            "eval_duration": int(writing * _NANOSECONDS),
        }


class GenerateWriter(OllamaChatWriter):
    def _output(self, text: str, thinking: str, calls: list[Json]) -> Json:
        return given(response=text, thinking=thinking or None)


class TextWriter(GenerateWriter):
    """Writes for a raw prompt or the middle of a file, where white space can be the answer."""

    def _add_text(self, kind: object, text: str) -> None:
        self._blocks = self._blocks or [Block("text")]
        self._blocks[0].pieces += [text] if text else []


class EmbedWriter(OllamaChatWriter):
    def __init__(self, model: str, dimensions: int | None, *, is_old_form: bool) -> None:
        super().__init__(model)
        self._dimensions = dimensions
        self._is_old_form = is_old_form

    def whole(self, events: list[Event], envelope: Json, usage: Usage | None) -> bytes:
        rows = objects_in(envelope.get("data"))
        rows.sort(key=lambda row: positive_int(row.get("index")) or 0)
        found = [self._shortened(row.get("embedding")) for row in rows]
        if self._is_old_form:
            return jsonio.dumps({"embedding": found[0] if found else []})
        ending = self._ending(usage or Usage())
        figures = {n: ending[n] for n in ("total_duration", "load_duration", "prompt_eval_count")}
        return jsonio.dumps({"model": self._model, "embeddings": found, **figures})

    def _shortened(self, vector: object) -> list[float]:
        """Some engines ignore `dimensions`, and others refuse it."""
        if not isinstance(vector, list):
            raise broken("its reply has no embedding")
        try:
            return vectors.shortened(vector, self._dimensions)
        except (TypeError, OverflowError):
            raise broken("its embedding is not made of numbers") from None
