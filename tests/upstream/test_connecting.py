import asyncio
import socket
import time

import pytest

from proxy.upstream.client import Origin, Pool, Unreachable

HEAD = b"GET / HTTP/1.1\r\nhost: x\r\n\r\n"


async def test_a_server_is_not_blamed_for_the_slowness_of_our_own_loop():
    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 204 No Content\r\nconnection: close\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        pool, origin = Pool(), Origin(*server.sockets[0].getsockname(), False)
        asking = asyncio.create_task(pool.send(origin, HEAD, b"", 0.02))
        while not asking.done():
            time.sleep(0.03)
            await asyncio.sleep(0)
        pool.close()
        assert asking.result().status == 204


async def test_a_server_that_accepts_nothing_is_given_up_on():
    with (
        socket.create_server(("127.0.0.1", 0), backlog=0) as full,
        socket.create_connection(full.getsockname()),
    ):
        pool = Pool()
        with pytest.raises(Unreachable, match="does not accept connections"):
            await pool.send(Origin(*full.getsockname(), False), HEAD, b"", 0.1)
        pool.close()
