"""Replies that are passed on with only the model's name changed, unless an API has a writer."""

from proxy.chat.events import Writer
from proxy.core import jsonio, vectors
from proxy.core.errors import bad_request
from proxy.core.jsonio import Json, objects_in, positive_int
from proxy.engines.failures import Failed, broken, failure_from_payload
from proxy.relay.reply import Outlet, Reply, is_error, payload_of
from proxy.upstream.sse import Frame


class PlainReply(Reply):
    """The reply to a request for embeddings, a rerank, audio or images."""

    def read_whole(self, data: bytes) -> None:
        is_list = data.lstrip().startswith(b"[")  # SGLang answers a rerank with a list.
        self.outlet.put(data if is_list else self._renamed(payload_of(data)))

    def read_frame(self, frame: Frame) -> bool:
        self.outlet.stream_events(self.heartbeat)
        payload = jsonio.object_or_none(frame.data)
        if payload and is_error(payload, frame.event):
            raise Failed(failure_from_payload(payload))
        self.delivered = True
        self._attempt.add_output(0)
        self.outlet.put((Frame(self._renamed(payload), frame.event) if payload else frame).encode())
        return True

    def read_bytes(self, data: bytes, headers: dict[bytes, bytes]) -> None:
        if not self.delivered:
            self.delivered = True
            self._attempt.add_output(0)
            self.outlet.headers["content-type"] = "application/octet-stream"
            for name in ("content-type", "content-disposition"):
                if value := headers.get(name.encode()):
                    self.outlet.headers[name] = value.decode(errors="replace")
        self.outlet.put(data)

    def _renamed(self, payload: Json) -> bytes:
        self._attempt.add_figures(payload)
        if "model" in payload:
            payload["model"] = self._draft.request.model
        return jsonio.dumps(payload)


class EmbeddingsReply(PlainReply):
    """Some engines ignore `dimensions`, and some `encoding_format`."""

    def read_whole(self, data: bytes) -> None:
        payload = payload_of(data)
        asked = self._draft.terms.body
        dimensions = positive_int(asked.get("dimensions"))
        is_base64 = asked.get("encoding_format") == "base64"
        # vLLM has other widths for its base64, and does all that is asked.
        rows = [] if "embed_dtype" in asked else objects_in(payload.get("data"))
        for row in rows:
            if dimensions or (is_base64 and not isinstance(row.get("embedding"), str)):
                row["embedding"] = _as_asked(row.get("embedding"), dimensions, is_base64)
        self.outlet.put(self._renamed(payload))


def _as_asked(vector: object, dimensions: int | None, is_base64: bool) -> object:
    try:
        numbers = vectors.shortened(vectors.numbers_of(vector), dimensions)
        if dimensions and len(numbers) < dimensions:
            problem = f"`dimensions` is {dimensions}, but this model has only {len(numbers)}"
            raise bad_request(problem, "dimensions")
        return vectors.as_base64(numbers) if is_base64 else numbers
    except (ValueError, TypeError, OverflowError):
        raise broken("its embedding is not made of numbers") from None


class WrittenReply(PlainReply):
    """A whole reply, which the writer gets as its envelope."""

    def __init__(self, outlet: Outlet, writer: Writer) -> None:
        super().__init__(outlet)
        self._writer = writer

    def read_whole(self, data: bytes) -> None:
        self._attempt.add_figures(payload := payload_of(data))
        self.outlet.put(self._writer.whole([], payload, self._attempt.usage))
