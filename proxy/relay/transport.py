"""How bytes reach a backend: the one httpx transport behind every upstream request."""

import asyncio
import ssl
import time
from collections import defaultdict
from collections.abc import Callable
from functools import cache

import httpx

from proxy.relay.plain_http import PlainConnection

# llama.cpp, vLLM and SGLang close an idle socket after 5 s.
_IDLE_SECONDS = 3.0
_STALE_SOCKET = (httpx.RemoteProtocolError, httpx.ReadError, httpx.WriteError)

_Origin = tuple[str, bytes]
Connection = httpx.AsyncBaseTransport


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
        if idle and idle[-1][0] > time.monotonic():
            try:
                return await self._send(idle.pop()[1], request, idle)
            except _STALE_SOCKET:
                pass  # it was closed as we wrote to it, and no reply had begun
        return await self._send(self._connect(url), request, idle)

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
                self._sweeper = asyncio.create_task(self._sweep())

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
