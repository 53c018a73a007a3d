"""Routes whose replies are passed on with only the model's name changed."""

import time

import httpx

from proxy import jsonio
from proxy.context.prompt import Prompt
from proxy.engines.failures import failure_from_payload, is_error
from proxy.fleet.catalog import Target
from proxy.jsonio import Json, as_object, objects_in
from proxy.relay.job import Failed, Job, payload_of
from proxy.relay.sse import DONE, Frame


class PlainJob(Job):
    """Embeddings and rerank."""

    def read_whole(self, data: bytes) -> None:
        is_list = data.lstrip().startswith(b"[")  # as SGLang answers a rerank
        self.channel.put(data if is_list else self._renamed(payload_of(data)))

    def read_frame(self, frame: Frame) -> None:
        payload = jsonio.object_or_none(frame.data)
        if payload and (frame.event == b"error" or is_error(payload)):
            raise Failed(failure_from_payload(payload))
        self.has_output = True
        self.channel.put(
            Frame(self._renamed(payload), frame.event).encode() if payload else frame.encode()
        )

    def _renamed(self, payload: Json) -> bytes:
        self.note_usage(payload.get("usage"))
        if "model" in payload:
            payload["model"] = self.call.model
        return jsonio.dumps(payload)


class MediaJob(PlainJob):
    """Audio and images, whose replies may be sound, text or events."""

    accepts_any_body = True

    def begin_attempt(self, target: Target) -> None:
        self.streamed = False  # `stream: true` may mean raw audio: the reply's type decides
        super().begin_attempt(target)

    def read_frame(self, frame: Frame) -> None:
        self.channel.stream_events(self.heartbeat)
        super().read_frame(frame)

    def read_bytes(self, data: bytes, headers: httpx.Headers) -> None:
        if not self.has_output:
            self.has_output = True
            self.channel.headers["content-type"] = "application/octet-stream"
            for name in ("content-type", "content-disposition"):
                if name in headers:
                    self.channel.headers[name] = headers[name]
        self.channel.put(data)


class CompletionJob(PlainJob):
    def begin_attempt(self, target: Target) -> None:
        super().begin_attempt(target)
        self._finished: dict[str, bool] = {}
        self._options = as_object(self.body.get("stream_options"))

    def body_for(self, target: Target) -> Json:
        body = super().body_for(target)
        if self.streamed:
            body["stream_options"] = self.stream_options_for(target)
        return body

    def _make_prompt(self, target: Target) -> Prompt:
        return Prompt(self.body_for(target), self.route.settings.context, is_chat=False)

    def heartbeat(self) -> bytes:
        chunk = {
            "id": f"cmpl-{self.meter.request_id}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": self.call.model,
            "choices": [{"index": 0, "text": "", "finish_reason": None}],
        }
        return Frame(jsonio.dumps(chunk)).encode()

    def read_frame(self, frame: Frame) -> None:
        if frame.data == DONE:
            return
        chunk = payload_of(frame.data, is_error_frame=frame.event == b"error")
        choices = objects_in(chunk.get("choices"))
        for choice in choices:
            self.has_output = True
            if choice.get("text"):
                self.meter.delta(1, reasoning=False)
            self._finished[str(choice.get("index"))] = bool(choice.get("finish_reason"))
        is_last = not choices or self.may_end
        if not self._options.get("include_usage" if is_last else "continuous_usage_stats"):
            self.note_usage(chunk.pop("usage", None))
        if choices or chunk.get("usage"):
            self.channel.put(Frame(self._renamed(chunk)).encode())

    @property
    def is_complete(self) -> bool:
        prompt = self.body.get("prompt")
        is_batch = isinstance(prompt, list) and not all(type(item) is int for item in prompt)
        prompts = len(prompt) if isinstance(prompt, list) and is_batch else 1
        return self.may_end and len(self._finished) >= prompts * self.choices_asked

    @property
    def may_end(self) -> bool:
        return self.has_output and all(self._finished.values())

    def finish(self) -> None:
        if self.streamed:
            self.channel.put(Frame(DONE).encode())
