"""One plain HTTP/1.1 connection as an httpx transport. httptools does the parsing.

It exists because httpx's own costs several times as much as all the rest of a request.
"""

import asyncio
from collections.abc import Awaitable
from socket import SOCK_STREAM
from typing import cast

import httptools
import httpx
from aiohappyeyeballs import start_connection

_MOST_BUFFERED = 1 << 18
_LONGEST_HEAD = 1 << 17
_FRAMING = (b"content-length", b"transfer-encoding")


class PlainConnection(asyncio.Protocol, httpx.AsyncBaseTransport):
    """It carries one request at a time."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._socket: asyncio.Transport | None = None
        self._parser = httptools.HttpResponseParser(self)
        self._waiter: asyncio.Future[None] | None = None
        self._error: httpx.TransportError | None = None
        self._arrived = bytearray()
        self._headers: list[tuple[bytes, bytes]] = []
        self._status = self._unread = self._since_body = 0
        self._ended = True

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        socket = self._socket or await self._connect(request)
        if socket.is_closing():
            raise httpx.WriteError("the server has closed this connection")
        self._headers, self._status, self._unread, self._ended = [], 0, 0, False
        self._since_body = 0
        fields = b"".join([b"%b: %b\r\n" % pair for pair in request.headers.raw])
        head = b"%b %b HTTP/1.1\r\n%b\r\n" % (request.method.encode(), request.url.raw_path, fields)
        socket.writelines([head, *cast(httpx.SyncByteStream, request.stream)])
        while not self._status:
            await self._news()
        return httpx.Response(self._status, headers=self._headers, stream=_Body(self))

    async def _connect(self, request: httpx.Request) -> asyncio.Transport:
        host, port = request.url.raw_host.decode(), request.url.port or 80
        try:
            async with asyncio.timeout(request.extensions.get("timeout", {}).get("connect")):
                addresses = await self._loop.getaddrinfo(host, port, type=SOCK_STREAM)
                # A name's first address may be dead, as a stale IPv6 one is.
                connected = await start_connection(addresses, happy_eyeballs_delay=0.25)
                self._socket, _ = await self._loop.create_connection(lambda: self, sock=connected)
        except TimeoutError as error:
            raise httpx.ConnectTimeout("it does not accept connections") from error
        except OSError as error:
            raise httpx.ConnectError(error.strerror or str(error)) from error
        return self._socket

    async def read(self) -> bytes:
        """All of the body that has arrived since the last call."""
        while not self._arrived:
            if self._ended:
                raise StopAsyncIteration
            await self._news()
        if self._unread > _MOST_BUFFERED and self._socket and not self._socket.is_closing():
            self._socket.resume_reading()
        data, self._arrived, self._unread = bytes(self._arrived), bytearray(), 0
        return data

    async def aclose(self) -> None:
        if self._socket:
            self._socket.abort()

    def _news(self) -> asyncio.Future[None]:
        if self._error:
            raise self._error
        self._waiter = self._loop.create_future()
        return self._waiter

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _fail(self, problem: str) -> None:
        self._error = self._error or httpx.ProtocolError(problem)
        if self._socket:
            self._socket.abort()

    # What the event loop calls

    def data_received(self, data: bytes) -> None:
        self._unread += len(data)
        self._since_body += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._fail("its answer is not HTTP")
        if self._since_body > _LONGEST_HEAD:
            self._fail("its headers have no end")
        elif self._unread > _MOST_BUFFERED and not self._ended and self._arrived and self._socket:
            self._socket.pause_reading()  # a slow reader holds the server back
        self._wake()

    def connection_lost(self, error: Exception | None) -> None:
        framed = any(name.lower() in _FRAMING for name, _ in self._headers)
        if self._status and not framed and error is None and self._error is None:
            self._ended = True
        # Only this kind of error tells the pool that the request may safely be sent again.
        kind = httpx.ProtocolError if self._status or self._unread else httpx.ReadError
        self._error = self._error or kind("the connection broke")
        self._parser = None  # type: ignore[assignment]  # it refers back to this object
        self._wake()

    # What the parser calls

    def on_message_begin(self) -> None:
        if self._ended:
            raise ValueError("nothing was asked")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._status:  # else a trailer
            self._headers.append((name, value))

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        self._status, self._headers = (status, self._headers) if status >= 200 else (0, [])

    def on_body(self, data: bytes) -> None:
        self._arrived += data
        self._since_body = 0

    def on_message_complete(self) -> None:
        self._ended = self._status != 0
        # A server that answered before it had the whole request would take the rest for a new one.
        socket = self._socket
        if (
            self._ended
            and socket
            and (not self._parser.should_keep_alive() or socket.get_write_buffer_size())
        ):
            socket.abort()


class _Body(httpx.AsyncByteStream):
    def __init__(self, connection: PlainConnection) -> None:
        self._connection = connection

    def __aiter__(self) -> "_Body":
        return self

    def __anext__(self) -> Awaitable[bytes]:
        return self._connection.read()
