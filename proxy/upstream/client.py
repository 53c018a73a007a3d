"""The HTTP/1.1 client behind every request to a backend. httptools does the parsing.

httpx's own costs several times as much as all the rest of a request. Its pool also slows down
as it grows, and cannot tell a stale socket from a failing server.
"""

import asyncio
import os
import ssl
import time
import zlib
from collections import defaultdict
from collections.abc import Callable
from copy import copy
from functools import cache
from socket import SOCK_STREAM
from typing import NamedTuple, cast

import httptools
from aiohappyeyeballs import start_connection

from proxy.config.values import format_size
from proxy.core.descriptors import SHORTAGE, is_shortage
from proxy.core.tasks import timeout_unless_busy

_IDLE_SECONDS = 3.0  # llama.cpp, vLLM and SGLang close an idle socket after 5 s.
# A socket that was closed before it was reused fails within a round trip. After longer than
# this, the server may have begun the work.
_STALE_WITHIN = 0.25
_MOST_BUFFERED = 1 << 18
_LONGEST_HEAD = 1 << 17
_LARGEST_PIECE = 1 << 15  # After this much of a body, other requests get the event loop.
_GZIP_OR_DEFLATE = zlib.MAX_WBITS | 32
_REFUSED = "connection refused"


class UpstreamError(Exception):
    """The connection broke."""


class Unreachable(UpstreamError):
    """Nothing was sent."""

    @property
    def was_refused(self) -> bool:
        return self.args == (_REFUSED,)


class Untrusted(Unreachable):
    """Something answers there, but TLS with it failed."""


class OutOfDescriptors(UpstreamError):
    """Turnout's own trouble, which says nothing about the server."""


class Unreadable(UpstreamError):
    """The body is too large, or cannot be unpacked."""


class _Unanswered(UpstreamError):
    """It broke before any of a reply came."""


class Origin(NamedTuple):
    host: str
    port: int
    uses_tls: bool
    address: str | None = None  # It is used in place of the host's own addresses.


@cache
def _tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()


class Connection(asyncio.Protocol):
    """It carries one request at a time. Leaving `with` hands it back to its pool, or closes it."""

    tap: Callable[[bytes], None] | None = None  # It is given each piece of this body.

    def __init__(self, idle: list["Connection"]) -> None:
        self._idle = idle
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpResponseParser(self)
        self._waiter: asyncio.Future[None] | None = None
        self._error: UpstreamError | None = None
        self._arrived = bytearray()
        self._ended = self._has_begun = True
        self.status = self._since_body = 0
        self.headers: dict[bytes, bytes] = {}
        self.idle_until = 0.0

    async def ask(self, head: bytes, content: bytes) -> "Connection":
        """Returns once the reply's status and headers are in."""
        self.status = 0
        self.headers = {}
        self._since_body = 0
        self._ended = self._has_begun = self._has_more = False
        try:
            if self.socket.is_closing():
                raise _Unanswered("the connection broke")
            self.socket.writelines((head, content))
            while not self.status:
                await self._news()
            encoding = self.headers.get(b"content-encoding", b"identity").lower()
            if encoding not in (b"identity", b"gzip", b"x-gzip", b"deflate"):
                name = encoding.decode("latin-1")
                raise Unreadable(f"it used the encoding {name}, though asked for none")
        except BaseException:
            self.socket.abort()
            raise
        self._inflater = None if encoding == b"identity" else zlib.decompressobj(_GZIP_OR_DEFLATE)
        return self

    async def read(self) -> bytes:
        """The next piece of the body, or nothing at its end."""
        if self._has_more:
            await asyncio.sleep(0)
        while True:
            while not (self._arrived or self._ended):
                await self._news()
            was_full = len(self._arrived) > _MOST_BUFFERED
            piece = self._next_piece()
            if was_full and len(self._arrived) <= _MOST_BUFFERED and not self._wire.is_closing():
                self._wire.resume_reading()
            self._has_more = len(piece) == _LARGEST_PIECE
            if piece:
                if self.tap:
                    self.tap(piece)
                return piece
            if self._ended and not self._arrived:
                if self._inflater and not self._inflater.eof:
                    raise Unreadable("its gzip ends too soon")
                return piece

    async def read_all(self, limit: int) -> bytes:
        parts = []
        size = 0
        while piece := await self.read():
            parts.append(piece)
            if (size := size + len(piece)) > limit:
                raise Unreadable(f"its reply is over {format_size(limit)}")
        return b"".join(parts)

    def __enter__(self) -> "Connection":
        return self

    def __exit__(self, *error: object) -> None:
        self.tap = None
        if self._ended and not self._arrived and not self.socket.is_closing():
            self.idle_until = time.monotonic() + _IDLE_SECONDS
            self._idle.append(self)
        else:
            self.socket.abort()

    def _next_piece(self) -> bytes:
        piece = bytes(self._arrived[:_LARGEST_PIECE])
        used = len(piece)
        if self._inflater and piece:
            if self._inflater.eof:  # Gzip may come in several parts.
                self._inflater = zlib.decompressobj(_GZIP_OR_DEFLATE)
            try:
                piece = self._inflater.decompress(piece, _LARGEST_PIECE)
            except zlib.error:
                raise Unreadable("it sent gzip that cannot be unpacked") from None
            used -= len(self._inflater.unused_data or self._inflater.unconsumed_tail)
        del self._arrived[:used]
        return piece

    def _news(self) -> asyncio.Future[None]:
        if self._error:
            # The error is copied, since its traceback would refer back to this object.
            raise copy(self._error)
        self._waiter = self._loop.create_future()
        return self._waiter

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _fail(self, problem: str) -> None:
        self._error = self._error or UpstreamError(problem)
        self.socket.abort()

    # What the event loop calls

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        # Reading pauses beneath any TLS, which drops what it holds if the server closes meanwhile.
        self.socket = self._wire = transport

    def data_received(self, data: bytes) -> None:
        self._has_begun = True
        self._since_body += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._fail("its answer is not HTTP")
        if self._since_body > _LONGEST_HEAD:
            self._fail("its headers have no end")
        elif len(self._arrived) > _MOST_BUFFERED and not self._wire.is_closing():
            self._wire.pause_reading()  # A slow reader holds the server back.
        self._wake()

    def connection_lost(self, error: Exception | None) -> None:
        is_framed = b"content-length" in self.headers or b"transfer-encoding" in self.headers
        if self.status and not is_framed and error is None and self._error is None:
            self._ended = True
        kind = UpstreamError if self._has_begun else _Unanswered
        self._error = self._error or kind("the connection broke")
        self._parser = None  # type: ignore[assignment]  # it refers back to this object
        self._wake()

    # What the parser calls

    def on_message_begin(self) -> None:
        if self._ended:
            raise ValueError("nothing was asked")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # Otherwise this is a trailer.
            self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        self.status, self.headers = (status, self.headers) if status >= 200 else (0, {})

    def on_body(self, data: bytes) -> None:
        self._arrived += data
        self._since_body = 0

    def on_message_complete(self) -> None:
        self._ended = self.status != 0
        # A server that answered before it had the whole request would take the rest for a new one.
        is_reusable = self._parser.should_keep_alive() and not self.socket.get_write_buffer_size()
        if self._ended and not is_reusable:
            self.socket.abort()


class Pool:
    """Keeps idle connections, and sets no limit on busy ones: limits belong to the queue."""

    def __init__(self) -> None:
        self._idle: dict[Origin, list[Connection]] = defaultdict(list)
        self._sweeper: asyncio.TimerHandle | None = None

    async def send(self, origin: Origin, head: bytes, content: bytes, timeout: float) -> Connection:
        """`timeout` is for connecting. Raises UpstreamError."""
        idle = self._idle[origin]
        if idle and idle[-1].idle_until > (began := time.monotonic()):
            try:
                return await idle.pop().ask(head, content)
            except _Unanswered:
                if content and time.monotonic() - began > _STALE_WITHIN:
                    raise
        if self._sweeper is None:
            self._sweep()
        return await (await _connect(origin, idle, timeout)).ask(head, content)

    def close(self) -> None:
        if self._sweeper:
            self._sweeper.cancel()
        self._close_idle(float("inf"))

    def _sweep(self) -> None:
        self._sweeper = asyncio.get_running_loop().call_later(_IDLE_SECONDS / 3, self._sweep)
        self._close_idle(time.monotonic())

    def _close_idle(self, expired_by: float) -> None:
        for idle in self._idle.values():
            while idle and idle[0].idle_until <= expired_by:
                idle.pop(0).socket.abort()


async def _connect(origin: Origin, idle: list[Connection], timeout: float) -> Connection:
    loop = asyncio.get_running_loop()
    (host, port, uses_tls, address) = origin
    try:
        async with timeout_unless_busy(timeout):
            addresses = await loop.getaddrinfo(address or host, port, type=SOCK_STREAM)
            # A name's first address may be dead, as a stale IPv6 one is.
            opened = await start_connection(addresses, happy_eyeballs_delay=0.25)
            wire, connection = await loop.create_connection(lambda: Connection(idle), sock=opened)
            if uses_tls:
                tls = await loop.start_tls(wire, connection, _tls_context(), server_hostname=host)
                connection.socket = cast(asyncio.Transport, tls)
    except TimeoutError:
        raise Unreachable("it does not accept connections") from None
    except OSError as error:
        if is_shortage(error):
            raise OutOfDescriptors(SHORTAGE) from None
        is_refused = isinstance(error, ConnectionRefusedError) or "Connection refused" in str(error)
        reason = _REFUSED if is_refused else error.strerror or str(error)
        if type(error) is OSError and error.errno:  # asyncio's own words name no cause.
            reason = os.strerror(error.errno).lower()
        kind = Untrusted if isinstance(error, ssl.SSLError) else Unreachable
        raise kind(reason.rstrip(".") or "the connection broke") from None
    return connection
