"""Serving an ASGI app on a socket, with signals left to the caller."""

import asyncio
import contextlib
import math
import socket
import ssl
from collections.abc import AsyncIterator, Generator
from functools import partial
from typing import cast

import uvicorn
from starlette.types import ASGIApp

from proxy.core.addresses import base_url
from proxy.web.connection import ClientConnection, ClientTimeouts

# This is longer than clients keep idle sockets, so that they never reuse one as it closes.
_KEEP_ALIVE_SECONDS = 120


def bind(host: str, port: int) -> socket.socket:
    """Listen at once, so that a taken port fails before anything else starts."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=2048)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class HttpServer(uvicorn.Server):
    def __init__(
        self, app: ASGIApp, listener: socket.socket, tls: ssl.SSLContext | None = None
    ) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                interface="asgi3",
                http="httptools",
                ws="none",
                lifespan="off",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
                timeout_graceful_shutdown=1,
            )
        )
        self._listener = listener
        self.config.load()
        self.config.ssl = tls
        self.timeouts = ClientTimeouts()
        connection = partial(ClientConnection, self.timeouts)
        self.config.http_protocol_class = cast(type[asyncio.Protocol], connection)
        host, port = listener.getsockname()[:2]
        self.url = base_url(host, port, "https" if tls else "http")

    def set_drain_time(self, seconds: float) -> None:
        self.config.timeout_graceful_shutdown = math.ceil(seconds)

    def leave_the_socket_to_a_successor(self) -> None:
        """A request that is on its way when this stops is answered, and not cut off."""
        self.config.timeout_lame_duck = 1

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Otherwise a connection could be accepted just as the rest are closed.
        for server in self.servers:
            server.close()
        await super().shutdown(sockets)

    def abort(self) -> None:
        """Stop at once, as a crash would."""
        self.should_exit = self.force_exit = True
        for server in getattr(self, "servers", ()):
            server.close()
        for connection in list(self.server_state.connections):
            connection.transport.abort()

    def abort_connection(self, client: tuple[str, int]) -> None:
        for connection in list(self.server_state.connections):
            if getattr(connection, "client", None) == client:
                connection.transport.close()

    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        yield

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Serve inside the block. Leaving it stops taking work and lets replies finish."""
        serving = asyncio.create_task(self.serve([self._listener]))
        try:
            while not self.started and not serving.done():
                await asyncio.sleep(0)
            yield
        finally:
            self.should_exit = True
            await serving
            # Requests that outlasted the drain were cancelled; let them say so to their clients.
            if self.server_state.tasks:
                await asyncio.wait(self.server_state.tasks, timeout=1)
