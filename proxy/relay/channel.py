"""The way back to the client. The status is held until there is something to send."""

import asyncio
import time
from collections.abc import Callable
from urllib.parse import quote

from starlette.types import Message, Receive, Send

from proxy.alarms import Alarms, Deadline

EVENT_STREAM = "text/event-stream"
JSON = "application/json"
# A reply that is over by then has no need of a task to watch it.
_UNWATCHED_SECONDS = 0.1
_STREAM_HEADERS = ((b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no"))


def _header_value(text: str) -> bytes:
    plain = text.isascii() and text.isprintable()
    return (text if plain else quote(text, safe=' ;=,/:"', errors="replace")).encode()


class Channel:
    def __init__(self, receive: Receive, send: Send, alarms: Alarms) -> None:
        """Made by the task that handles the request."""
        handler = asyncio.current_task()
        assert handler is not None
        self.handler: asyncio.Task[object] = handler
        self.deadline = Deadline(alarms, handler)
        self.receive = receive
        self._alarms = alarms
        self._send = send
        self._parts: list[bytes] = []
        self._watcher: asyncio.Task[None] | None = None
        self._pulse = 0.0
        self._last_sent = 0.0
        self._heartbeat: Callable[[], bytes] | None = None
        self.status = 200
        self.headers: dict[str, str] = {"content-type": JSON}
        self.started = False
        self.sending = False
        self.client_left = False

    @property
    def is_event_stream(self) -> bool:
        return self.headers["content-type"] == EVENT_STREAM

    def stream_events(self, heartbeat: Callable[[], bytes]) -> None:
        """The reply is a stream, and from now on its silences are filled."""
        self.headers["content-type"] = EVENT_STREAM
        if self._heartbeat is None:
            self._last_sent = time.monotonic()
        self._heartbeat = heartbeat

    def put(self, data: bytes) -> None:
        if data:
            self._parts.append(data)

    def replace(self, status: int, body: bytes) -> None:
        """Answer with this JSON instead. Only for a reply that has not started."""
        self.status, self._parts = status, [body]
        self.headers["content-type"] = JSON
        self.headers.pop("content-disposition", None)

    async def flush(self, *, last: bool = False) -> None:
        """Waits while the client is slow to read, which in turn slows the backend."""
        if not self._parts and not last:
            return
        self.sending = True
        # The heartbeat sends too. The server lets waiting senders go on in order.
        if not self.started:
            self.started = True
            await self._send(self._head(complete=last))
        body, self._parts = b"".join(self._parts), []
        await self._send({"type": "http.response.body", "body": body, "more_body": not last})
        self._last_sent = time.monotonic()
        self.sending = False

    def _head(self, *, complete: bool) -> Message:
        headers = [(name.encode(), _header_value(value)) for name, value in self.headers.items()]
        if self.is_event_stream:
            headers += _STREAM_HEADERS
        elif complete:
            headers.append((b"content-length", b"%d" % sum(map(len, self._parts))))
        return {"type": "http.response.start", "status": self.status, "headers": headers}

    def start_watching(self, heartbeat: float) -> None:
        """Cancel the handler when the client leaves, and send the heartbeats."""
        self._pulse = heartbeat
        self._alarms.set(self._start_watcher, _UNWATCHED_SECONDS)

    def stop_watching(self) -> None:
        if self._watcher:
            self._watcher.cancel()
            self._watcher = None
        else:
            self._alarms.due.pop(self._start_watcher, None)
        self._heartbeat = None  # it refers back to the job, which would then wait for the collector

    def _start_watcher(self) -> None:
        self._watcher = asyncio.create_task(self._watch(self._pulse))

    async def _watch(self, heartbeat: float) -> None:
        while True:
            due = self._last_sent + heartbeat - time.monotonic() if self._heartbeat else heartbeat
            if due <= 0 < heartbeat and self._heartbeat and not self.sending:
                self.put(self._heartbeat())
                await self.flush()
                continue
            try:
                async with asyncio.timeout((due if due > 0 else heartbeat) if heartbeat else None):
                    message = await self.receive()
            except TimeoutError:
                continue
            if message["type"] == "http.disconnect":
                self.client_left = True
                self.handler.cancel()
                return
