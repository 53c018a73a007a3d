"""Replies to a prompt that has no template, in the shape that each API wants."""

import time
from collections import defaultdict
from collections.abc import Iterator

from proxy.chat.events import Event, Finish, Text, Usage, Writer
from proxy.chat.loops import LoopWatch
from proxy.chat.stops import Stop
from proxy.core import jsonio
from proxy.core.jsonio import Json, as_object, objects_in
from proxy.engines.llamacpp import as_completion
from proxy.relay.cache_privacy import hide_cache_beyond
from proxy.relay.draft import Draft
from proxy.relay.plain_replies import PlainReply
from proxy.relay.record import Attempt, Ending
from proxy.relay.reply import Outlet, payload_of
from proxy.upstream.sse import DONE, Frame

_DEEPEST_FIELD = 8


class CompletionReply(PlainReply):
    def __init__(self, outlet: Outlet, request_id: str) -> None:
        super().__init__(outlet)
        self._request_id = request_id
        self._whole: Json = {}

    def begin_attempt(self, draft: Draft, attempt: Attempt) -> None:
        super().begin_attempt(draft, attempt)
        self._finish_reasons: dict[str, object] = {}  # by choice
        self._watches = defaultdict[str, LoopWatch](LoopWatch) if draft.terms.stops_loops else None
        self._looping: set[str] = set()

    def heartbeat(self) -> bytes:
        chunk = {
            "id": f"cmpl-{self._request_id}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": self._draft.request.model,
            "choices": [{"index": 0, "text": "", "finish_reason": None}],
        }
        return Frame(jsonio.dumps(chunk)).encode()

    def read_whole(self, data: bytes) -> None:
        self._whole = self._identified(payload_of(data))
        self._note_outputs(self._note_finishes(self._whole))
        self._attempt.add_figures(self._whole)

    def _identified(self, payload: Json) -> Json:
        """A reply that came by a detour has no id."""
        own = {"id": f"cmpl-{self._request_id}", "created": int(time.time())}
        return own | payload | {"model": self._draft.request.model}

    def read_frame(self, frame: Frame) -> bool:
        if frame.data == DONE:
            return False
        chunk = payload_of(frame.data, frame.event)
        attempt = self._attempt
        if self._watches is not None and chunk.get("choices"):
            chunk["choices"] = list(self._until_they_loop(chunk["choices"], self._watches))
        choices = self._note_finishes(chunk)
        pieces = sum(1 for choice in choices if choice.get("text"))
        if choices:
            self.delivered = True
            attempt.add_output(pieces)
        option = "include_usage" if not choices or self.may_end else "continuous_usage_stats"
        if not as_object(self._draft.terms.body.get("stream_options")).get(option):
            attempt.add_figures({"usage": chunk.pop("usage", None)})
        self._pass_on(chunk, choices)
        return pieces > 0

    def _pass_on(self, chunk: Json, choices: list[Json]) -> None:
        if choices or chunk.get("usage"):
            self.outlet.put(Frame(self._renamed(self._identified(chunk))).encode())

    def _until_they_loop(self, choices: object, watches: dict[str, LoopWatch]) -> Iterator[Json]:
        for choice in objects_in(choices):
            if (index := str(choice.get("index"))) not in self._looping:
                if watches[index].feed(str(choice.get("text") or "")):
                    choice["finish_reason"] = "length"
                    self._attempt.stopped = Stop.LOOP
                    self._looping.add(index)
                yield choice

    def _note_finishes(self, payload: Json) -> list[Json]:
        choices = objects_in(payload.get("choices"))
        self._finish_reasons |= {str(c.get("index")): c.get("finish_reason") for c in choices}
        return choices

    @property
    def may_end(self) -> bool:
        return self.delivered and all(self._finish_reasons.values())

    @property
    def is_complete(self) -> bool:
        fit = self._draft.fit_on(self._attempt.target)
        prompts = len(fit.prompt.inputs) if fit else 1
        return (
            self.may_end and len(self._finish_reasons) >= prompts * self._draft.terms.choices_asked
        )

    def finish(self, usage: Usage | None) -> Ending:
        if self._draft.request.streamed:
            self.outlet.put(Frame(DONE).encode())
        else:
            self.outlet.put(
                jsonio.dumps(self._whole | ({"usage": usage.reported} if usage else {}))
            )
        return Ending(self._finish_reason)

    @property
    def _finish_reason(self) -> str | None:
        return next((str(each) for each in self._finish_reasons.values() if each), None)


class WrittenCompletionReply(CompletionReply):
    """Its text goes to the writer as events."""

    def __init__(self, outlet: Outlet, writer: Writer) -> None:
        super().__init__(outlet, "")
        self._writer = writer
        self._held: list[Event] = []
        self._envelope: Json = {}

    def heartbeat(self) -> bytes:
        return self._writer.heartbeat()

    def read_whole(self, data: bytes) -> None:
        self._envelope = payload_of(data)
        self._attempt.add_figures(self._envelope)
        self._held = _texts(self._note_finishes(self._envelope))

    def _pass_on(self, chunk: Json, choices: list[Json]) -> None:
        self._envelope = chunk
        self._attempt.add_figures(chunk)
        self.outlet.put(self._writer.write(_texts(choices), chunk))

    def finish(self, usage: Usage | None) -> Ending:
        write = self._writer.end if self._draft.request.streamed else self._writer.whole
        self.outlet.put(write([*self._held, Finish(0, self._finish_reason)], self._envelope, usage))
        return Ending(self._finish_reason)


def _texts(choices: list[Json]) -> list[Event]:
    return [Text(0, str(choice.get("text") or "")) for choice in choices[:1]]


def _fields_at(paths: list[object], payload: Json) -> Iterator[tuple[str, object]]:
    """As llama.cpp reads `response_fields`: a slash steps inward, and stays in the name."""
    for path in map(str, paths):
        *steps, last = path.split("/", _DEEPEST_FIELD)
        holder = payload
        for step in steps:
            holder = as_object(holder.get(step))
        if last in holder:
            yield path, holder[last]


class LlamaCppReply(CompletionReply):
    """The reply of one of llama.cpp's own routes, which is passed on in its own shape."""

    def heartbeat(self) -> bytes:
        return Frame(b'{"content":"","stop":false}').encode()

    def read_whole(self, data: bytes) -> None:
        is_a_batch = data.lstrip().startswith(b"[")
        whole = payload_of(b'{"each":%b}' % data)["each"] if is_a_batch else payload_of(data)
        replies = objects_in(whole) if is_a_batch else [whole]
        for reply in replies:
            self._note(reply)
        self.outlet.put(jsonio.dumps(whole))

    def read_frame(self, frame: Frame) -> bool:
        if frame.data == DONE:
            return False
        self._note(chunk := payload_of(frame.data, frame.event))
        self.delivered = True
        self._attempt.add_output(has_text := bool(chunk.get("content")))
        self.outlet.put(Frame(jsonio.dumps(chunk)).encode())
        return has_text

    def _note(self, payload: Json) -> None:
        completion = as_completion(payload)
        self._note_finishes(completion)
        self._attempt.add_figures(completion)
        if "model" in payload:
            payload["model"] = self._draft.request.model
        if (own := self._attempt.own_cached) is not None:
            hide_cache_beyond(own, payload)
        wanted = self._draft.terms.body.get("response_fields")
        if wanted and isinstance(wanted, list) and payload.get("stop") is not False:
            kept = dict(_fields_at(wanted, payload))
            payload.clear()
            payload |= kept

    def finish(self, usage: Usage | None) -> Ending:
        return Ending(self._finish_reason)
