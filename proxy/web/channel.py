"""One request's connection to its client. The status is held until there is something to send."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from urllib.parse import quote

from starlette.types import Message, Receive, Scope, Send

from proxy.config.schema import Config
from proxy.config.values import format_size
from proxy.core.errors import CANCELLED, CANCELLED_CODE, ApiError
from proxy.core.jsonio import JSON
from proxy.core.tasks import spawn
from proxy.upstream.sse import EVENT_STREAM, data_frame
from proxy.web.connection import BODY_IS_IN, DEPARTURE, Departure

_STREAM_HEADERS = ((b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no"))
_ErrorWriter = Callable[[ApiError], bytes]


def client_left() -> ApiError:
    return ApiError(CANCELLED, "client_left", "the client went away")


def _header_value(text: str) -> bytes:
    plain = text.isascii() and text.isprintable()
    return (text if plain else quote(text, safe=' ;=,/:"', errors="replace")).encode()


async def receive_body(
    receive: Receive, headers: Mapping[str, str], limit: int, timeout: float | None
) -> bytes:
    if headers.get("content-encoding", "identity").lower() != "identity":
        raise ApiError(415, "unsupported_encoding", "send the body without Content-Encoding")
    if timeout is not None:
        try:
            async with asyncio.timeout(timeout):
                return await receive_body(receive, headers, limit, None)
        except TimeoutError:
            problem = f"the body did not arrive within {timeout:g} s (timeouts.upload)"
            raise ApiError(408, "request_timeout", problem) from None
    parts = []
    size = 0
    is_too_large = int(headers.get("content-length", 0)) > limit
    while not is_too_large:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise client_left()
        parts.append(message.get("body", b""))
        size += len(parts[-1])
        is_too_large = size > limit
        if not (is_too_large or message.get("more_body")):
            return b"".join(parts)
    problem = f"the body is over {format_size(limit)} (limits.body)"
    raise ApiError(413, "request_too_large", problem)


class Channel:
    """Owns what one client is sent: the status, the headers, the body and the heartbeats.

    It also watches for the client to leave, and then cancels the task that handles the request.
    """

    stream_type = EVENT_STREAM

    def __init__(self, scope: Scope, receive: Receive, send: Send, request_id: str) -> None:
        """The task that handles the request must be the one that makes this."""
        handler = asyncio.current_task()
        assert handler is not None
        self.handler: asyncio.Task[object] = handler
        self._receive = receive
        self._send = send
        self._has_body = BODY_IS_IN in scope
        self._departure: Departure = scope[DEPARTURE]
        self._parts: list[bytes] = []
        self._beating: asyncio.Task[None] | asyncio.TimerHandle | None = None
        self._interval = 0.0  # Heartbeats come this far apart, or never if it is 0.
        self._last_sent = 0.0
        self._heartbeat: Callable[[], bytes] | None = None
        self._status = 200
        self._started = self._is_padded = False
        self.headers: dict[str, str] = {"content-type": JSON, "x-request-id": request_id}
        # It is set where a stream has its own kind of error frame.
        self.error_frame: _ErrorWriter | None = None
        self.sending = False
        self.interruption: ApiError | None = None  # why the handler was cancelled
        self.tap: Callable[[bytes], None] | None = None  # It is given all that is sent.

    def interrupt(self, why: ApiError) -> None:
        if self.interruption is None:
            self.interruption = why
            self.handler.cancel()

    def body(self, headers: Mapping[str, str], config: Config) -> Awaitable[bytes]:
        # Most bodies come with their headers, and need no timer.
        timeout = None if self._has_body else config.timeouts.upload
        return receive_body(self._receive, headers, config.limits.body, timeout)

    def stream_events(self, heartbeat: Callable[[], bytes]) -> None:
        """The reply is a stream, and from now on its silences are filled."""
        self.headers["content-type"] = self.stream_type
        if self._heartbeat is None:
            self._count_silence_from(time.monotonic())
        self._heartbeat = heartbeat

    def fill_with_spaces(self) -> None:
        """Pads a whole reply.

        The first space comes a beat late, so that more failures keep their status.
        """
        self._heartbeat = lambda: b" "
        self._count_silence_from(time.monotonic() + self._interval)
        self._is_padded = True

    def put(self, data: bytes) -> None:
        if data:
            self._parts.append(data)

    async def flush(self, *, last: bool = False) -> None:
        """Waits while the client is slow to read, which in turn slows the backend."""
        if not self._parts and not last:
            return
        self.sending = True
        # The heartbeat sends too. The server lets waiting senders go on in order.
        if not self._started:
            self._started = True
            await self._send(self._head(complete=last))
        body = b"".join(self._parts)
        self._parts = []
        if self.tap:
            self.tap(body)
        await self._send({"type": "http.response.body", "body": body, "more_body": not last})
        self._last_sent = time.monotonic()
        self.sending = False

    async def end(self, error: ApiError | None, error_body: _ErrorWriter) -> None:
        if error and not self._started:
            self._status = error.status
            self._parts = [error_body(error)]
            self.headers["content-type"] = JSON
            self.headers.pop("content-disposition", None)
            if error.retry_after:
                self.headers["retry-after"] = str(error.retry_after)
            if error.status in (408, 413):  # The rest of the body is still on its way.
                self.headers["connection"] = "close"
        elif error and self.headers["content-type"] == self.stream_type:
            self.put(self.error_frame(error) if self.error_frame else data_frame(error_body(error)))
        elif error and self._is_padded:
            self._parts = [error_body(error)]
        elif error:
            # This kind of reply cannot tell of an error, and the server cuts one that is left
            # unfinished.
            return
        if not error or error.status != CANCELLED or error.code == CANCELLED_CODE:
            await self.flush(last=True)

    def _head(self, *, complete: bool) -> Message:
        headers = [(name.encode(), _header_value(value)) for name, value in self.headers.items()]
        if self.headers["content-type"] == self.stream_type:
            headers += _STREAM_HEADERS
        elif complete:
            headers.append((b"content-length", b"%d" % sum(map(len, self._parts))))
        return {"type": "http.response.start", "status": self._status, "headers": headers}

    def start_watching(self, heartbeat: float) -> None:
        """From now on the handler is cancelled if the client leaves, and heartbeats may begin."""
        if self._departure.has_happened:
            raise client_left()
        self._departure.listener = self._note_departure
        self._interval = heartbeat

    def stop_watching(self) -> None:
        if self._beating:
            self._beating.cancel()
        # These refer back to the reply, which would then wait for the collector.
        self._departure.listener = self._beating = self._heartbeat = None

    def _note_departure(self) -> None:
        self.interrupt(client_left())

    def _count_silence_from(self, moment: float) -> None:
        self._last_sent = moment
        if self._interval:  # A reply that is over before its first beat needs no task.
            self._beating = self.handler.get_loop().call_later(self._interval, self._start_beating)

    def _start_beating(self) -> None:
        self._beating = spawn("sending heartbeats", self._beat())

    async def _beat(self) -> None:
        while self._heartbeat:
            due = self._last_sent + self._interval - time.monotonic()
            if due <= 0 and not self.sending:
                self.put(self._heartbeat())
                await self.flush()
            else:
                await asyncio.sleep(due if due > 0 else self._interval)
