"""How bytes reach a backend: the one httpx transport behind every upstream request."""

import asyncio
import ssl
import time
import zlib
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from functools import cache
from typing import cast

import httpx

from proxy.config.values import format_size
from proxy.core.descriptors import SHORTAGE, is_shortage
from proxy.core.tasks import supervise
from proxy.upstream.plain_http import PlainConnection

# llama.cpp, vLLM and SGLang close an idle socket after 5 s.
_IDLE_SECONDS = 3.0
# A socket that was closed before it was reused fails within a round trip. After longer than
# this, the server may have begun the work.
_STALE_WITHIN = 0.25
_LARGEST_PIECE = 1 << 16
_STALE_SOCKET = (httpx.RemoteProtocolError, httpx.ReadError, httpx.WriteError)

_Origin = tuple[str, bytes]
Connection = httpx.AsyncBaseTransport


class OutOfDescriptors(httpx.TransportError):
    """Turnout's own trouble, which says nothing about the server."""


def describe_connection_error(error: BaseException) -> str:
    """The operating system's reason, which httpx buries under its own."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, ConnectionRefusedError):
            return "connection refused"
        if isinstance(cause, BaseExceptionGroup):
            return describe_connection_error(cause.exceptions[0])
        cause = cause.__cause__ or cause.__context__
    if "Connection refused" in str(error):  # of several addresses
        return "connection refused"
    return str(error).rstrip(".") or "the connection broke"


@cache
def _tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()


def httpx_connection(url: httpx.URL) -> Connection:
    verify = _tls_context() if url.scheme == "https" else False
    limits = httpx.Limits(max_connections=1, keepalive_expiry=None)
    return httpx.AsyncHTTPTransport(verify=verify, trust_env=False, limits=limits)


def connection_for(url: httpx.URL) -> Connection:
    return PlainConnection() if url.scheme == "http" else httpx_connection(url)


class Pool(httpx.AsyncBaseTransport):
    """Keeps idle connections, and sets no limit on busy ones: limits belong to the queue.

    httpx's own pool slows down as it grows, leaks places when requests are cancelled, and
    cannot tell a stale socket from a failing server. So each connection is a transport of
    its own, and is either handed back after a complete reply or closed.
    """

    def __init__(self, connect: Callable[[httpx.URL], Connection] = connection_for) -> None:
        self._connect = connect
        self._idle: dict[_Origin, list[tuple[float, Connection]]] = defaultdict(list)
        self._sweeper: asyncio.Task[None] | None = None

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        url = request.url
        idle = self._idle[url.scheme, url.netloc]
        if idle and idle[-1][0] > (began := time.monotonic()):
            try:
                return await self._send(idle.pop()[1], request, idle)
            except _STALE_SOCKET:
                if request.method != "GET" and time.monotonic() - began > _STALE_WITHIN:
                    raise
        try:
            return await self._send(self._connect(url), request, idle)
        except httpx.ConnectError as error:
            raise (OutOfDescriptors(SHORTAGE) if is_shortage(error) else error) from error.__cause__

    async def _send(
        self, connection: Connection, request: httpx.Request, idle: list[tuple[float, Connection]]
    ) -> httpx.Response:
        try:
            response = await connection.handle_async_request(request)
        except BaseException:
            await connection.aclose()
            raise

        def keep() -> None:
            idle.append((time.monotonic() + _IDLE_SECONDS, connection))
            if self._sweeper is None:
                self._sweeper = supervise("closing idle connections", self._sweep)

        assert isinstance(response.stream, httpx.AsyncByteStream)
        response.stream = _Body(response.stream, connection, keep)
        return response

    async def _sweep(self) -> None:
        while any(self._idle.values()):
            await asyncio.sleep(_IDLE_SECONDS / 3)
            await self._close_idle(time.monotonic())
        self._sweeper = None

    async def _close_idle(self, expired_by: float) -> None:
        for idle in list(self._idle.values()):
            while idle and idle[0][0] <= expired_by:
                await idle.pop(0)[1].aclose()

    async def aclose(self) -> None:
        if self._sweeper:
            self._sweeper.cancel()
        await self._close_idle(float("inf"))


class _Body(httpx.AsyncByteStream):
    def __init__(
        self, stream: httpx.AsyncByteStream, connection: Connection, keep: Callable[[], None]
    ) -> None:
        self._stream = stream
        self._next_piece = aiter(stream).__anext__
        self._connection = connection
        self._keep = keep
        self._complete = False

    def __aiter__(self) -> "_Body":
        return self

    async def __anext__(self) -> bytes:
        try:
            return await self._next_piece()
        except StopAsyncIteration:
            self._complete = True
            raise

    async def aclose(self) -> None:
        try:
            await self._stream.aclose()
        finally:
            if self._complete:
                self._keep()
            else:
                await self._connection.aclose()


def body_of(response: httpx.Response, encoding: bytes | None) -> AsyncIterator[bytes]:
    """Unpacked in small pieces, where httpx would let one read grow a thousandfold."""
    body = aiter(cast(httpx.AsyncByteStream, response.stream))
    name = (encoding or b"identity").lower().decode("latin-1")
    return body if name == "identity" else _inflated(body, name)


async def _inflated(body: AsyncIterator[bytes], encoding: str) -> AsyncIterator[bytes]:
    if encoding not in ("gzip", "x-gzip", "deflate"):
        raise httpx.DecodingError(f"it used the encoding {encoding}, though asked for none")
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
    async for data in body:
        try:
            while piece := inflater.decompress(data, _LARGEST_PIECE):
                yield piece
                data = inflater.unconsumed_tail
                await asyncio.sleep(0)
        except zlib.error:
            raise httpx.DecodingError("it sent gzip that cannot be unpacked") from None


async def collect(body: AsyncIterator[bytes], limit: int) -> bytes:
    parts, size = [], 0
    async for data in body:
        parts.append(data)
        size += len(data)
        if size > limit:
            raise httpx.DecodingError(f"its reply is over {format_size(limit)}")
    return b"".join(parts)
