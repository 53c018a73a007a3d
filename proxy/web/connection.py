"""uvicorn's HTTP connection, with the limits that it lacks and one write less for each reply."""

import asyncio
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

LONGEST_HEAD = 1 << 16
BODY_IS_IN = "turnout.body_is_in"  # The scope has this key once the whole request has been read.
DEPARTURE = "turnout.departure"  # The scope has its connection's Departure under this key.
# Java's HTTP client offers this with every request, and the parser would then drop the body.
_OFFER_OF_HTTP2 = re.compile(rb"\A((?:[^\r]+\r\n)+?)upgrade: *h2c\r\n", re.IGNORECASE)


@dataclass
class ClientTimeouts:
    """How long a client may take, in seconds."""

    upload: float = 120  # This is for sending a request, or for taking the last bytes of a reply.
    idle: float = 120  # This is for taking any part of a reply that is backed up.


@dataclass(slots=True)
class Departure:
    """Tells the running request that its client has left. ASGI would need a task to listen."""

    has_happened: bool = False
    listener: Callable[[], None] | None = None


class _JoiningTransport:
    """A socket that sends a whole reply's head together with its body."""

    def __init__(self, socket: asyncio.Transport, close_later: Callable[[], None]) -> None:
        self._socket = socket
        self.close_later = close_later
        self.is_closing = socket.is_closing
        self.expects_head = True
        self.held = b""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._socket, name)

    def write(self, data: bytes) -> None:
        if self.expects_head:
            self.expects_head = data.startswith(b"HTTP/1.1 100")
            if b"\ncontent-length:" in data:
                self.held = data
                return
        if self.held:
            data = self.held + data
            self.held = b""
        self._socket.write(data)

    def close(self) -> None:
        if not self.is_closing():
            if self.held:
                self.write(b"")
            self._socket.close()
            # The socket would otherwise wait for the client for ever.
            if self._socket.get_write_buffer_size():
                self.close_later()


class ClientConnection(HttpToolsProtocol):
    def __init__(self, timeouts: ClientTimeouts, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._timeouts = timeouts
        self._departure = Departure()
        self._timer: asyncio.TimerHandle | None = None
        self._stall_timer: asyncio.TimerHandle | None = None
        self._since_body = 0  # bytes of a head, or of trailers

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._socket = transport
        self._joining = _JoiningTransport(transport, self._close_later)
        self.transport = cast(asyncio.Transport, self._joining)
        self._close_later()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._departure.has_happened = True
        if self._departure.listener:
            self._departure.listener()
        self._unset_keepalive_if_required()
        self._stay_open()
        if self._stall_timer:
            self._stall_timer.cancel()
        # Both refer back to this object, which would then wait for a full collection.
        self.cycle = self._joining.close_later = None  # type: ignore[assignment]

    def pause_writing(self) -> None:
        super().pause_writing()
        self._drop_unless_reading(None)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._stall_timer:
            self._stall_timer.cancel()

    def _drop_unless_reading(self, unsent_before: int | None) -> None:
        unsent = self._socket.get_write_buffer_size()
        if unsent_before is not None and unsent >= unsent_before:
            self._socket.abort()
        else:
            seconds = self._timeouts.idle
            self._stall_timer = self.loop.call_later(seconds, self._drop_unless_reading, unsent)

    def data_received(self, data: bytes) -> None:
        is_idle = self.cycle is None or self.cycle.response_complete
        if is_idle and data.find(b"h2c\r\n", 0, 2048) > 0:
            data = _OFFER_OF_HTTP2.sub(rb"\1", data)
        self._since_body += len(data)
        super().data_received(data)
        if self._since_body > LONGEST_HEAD and not self._socket.is_closing():
            self.send_400_response("")
        if self.cycle is None or self.cycle.response_complete:
            self._close_later()

    def on_headers_complete(self) -> None:
        if self._since_body > LONGEST_HEAD:  # That figure may count some of the body.
            fields = sum(len(name) + len(value) + len(": \r\n") for name, value in self.headers)
            if len(self.url) + fields > LONGEST_HEAD:
                raise ValueError  # This stops the parser.
        self._since_body = 0
        if self._timer:
            self._stay_open()
        self.scope[DEPARTURE] = self._departure  # type: ignore[literal-required]
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._since_body = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self.scope[BODY_IS_IN] = True  # type: ignore[literal-required]
        super().on_message_complete()
        if not self.pipeline:  # A large body pauses reading, which would hide a departure.
            self.flow.resume_reading()

    def send_400_response(self, msg: str) -> None:
        too_long = f"The request's headers are over {LONGEST_HEAD} bytes."
        super().send_400_response(too_long if self._since_body > LONGEST_HEAD else msg)

    def on_response_complete(self) -> None:
        if self._joining.held:  # The reply to HEAD has no body to go with.
            self._joining.write(b"")
        self._joining.expects_head = True
        super().on_response_complete()

    def _close_later(self) -> None:
        self._timer = self._timer or self.loop.call_later(self._timeouts.upload, self._socket.abort)

    def _stay_open(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
