import asyncio
import itertools
import json
import socket
import threading

import pytest
import uvloop

from proxy.simulator.model import Script
from proxy.upstream import client
from tests.support.client import CHAT
from tests.support.processes import serving
from tests.support.waiting import until
from tests.support.wire import HANG, STOP, chunk, failing, frame, raw, whole

pytestmark = pytest.mark.usefixtures("either_transport")


async def open_request(proxy, **fields):
    """A bare socket, so that closing it is all that happens."""
    host, port = proxy.url.removeprefix("http://").split(":")
    reader, writer = await asyncio.open_connection(host, port)
    body = json.dumps(proxy.body(**fields)).encode()
    writer.write(
        f"POST {CHAT} HTTP/1.1\r\nhost: x\r\ncontent-length: {len(body)}\r\n\r\n".encode() + body
    )
    return reader, writer


@pytest.mark.parametrize(("stream", "pause_at"), [(True, 0), (True, 1), (False, 0)])
async def test_a_client_that_leaves_closes_the_upstream_request(lab, stream, pause_at):
    server, proxy = await lab.pair(script=Script(pause_at=pause_at))
    reader, writer = await open_request(proxy, stream=stream)
    await until(lambda: server.active)
    if pause_at:
        await reader.readuntil(b"Paris")
    writer.close()
    await until(lambda: not server.active)
    await proxy.until_metric("requests_total", 1, outcome="cancelled")
    assert await proxy.metric("requests_in_flight") == 0


@pytest.mark.parametrize("size", [70_000, 300_000, 2_000_000])
async def test_a_client_that_leaves_after_a_large_body_is_noticed(lab, size):
    server, proxy = await lab.pair(script=Script(pause_at=0))
    _, writer = await open_request(proxy, user="x" * size)
    await until(lambda: server.active)
    writer.close()
    await until(lambda: not server.active)
    await proxy.until_metric("requests_total", 1, outcome="cancelled")


@pytest.mark.parametrize("size", [1, 2_000_000])
async def test_a_client_that_leaves_as_soon_as_it_has_asked_keeps_no_slot(lab, size):
    server, proxy = await lab.pair(script=Script(pause_at=0))
    _, writer = await open_request(proxy, user="x" * size)
    writer.close()
    await proxy.until_metric("requests_total", 1, outcome="cancelled")
    await until(lambda: not server.active)


async def test_a_client_that_leaves_the_queue_is_never_sent(lab):
    server, proxy = await lab.pair(script=Script(pause_at=0), slots=1)
    running = asyncio.create_task(proxy.chat())
    await until(lambda: server.active)
    _, writer = await open_request(proxy)
    await proxy.until_metric("queue_depth", 1, model="sim")
    writer.close()
    await proxy.until_queued(0)
    server.gate.set()
    await running
    assert len(server.requests) == 1


async def test_a_client_that_leaves_while_its_prompt_is_counted(lab):
    server, proxy = await lab.pair(window=1000)
    server.replaced_routes["/apply-template"] = raw(HANG)
    _, writer = await open_request(proxy)
    await until(lambda: any(r.path == "/apply-template" for r in server.side_requests))
    writer.close()
    await proxy.until_metric("requests_total", 1, outcome="cancelled")
    assert not server.requests


@pytest.mark.parametrize("stream", [False, True])
async def test_a_socket_that_is_closed_as_it_is_reused_is_invisible(lab, stream, monkeypatch):
    monkeypatch.setattr(client, "_STALE_WITHIN", 60)  # however busy this machine is
    server, proxy = await lab.pair()
    await proxy.chat(stream=stream)
    server.next_replies.append(lambda scope, receive, send: server.cut_connection(scope))
    assert (await proxy.chat(stream=stream)).content == "Paris."
    assert (len(server.requests), await proxy.metric("retries_total")) == (3, 0)


async def test_a_new_socket_that_is_closed_is_a_failure_and_is_not_repeated(lab):
    server, proxy = await lab.pair()
    server.next_replies.append(lambda scope, receive, send: server.cut_connection(scope))
    assert ((await proxy.chat()).status, len(server.requests)) == (502, 1)


async def test_cancelled_requests_use_up_nothing_and_many_streams_all_arrive(lab):
    server, proxy = await lab.pair("openai", Script(pause_at=1))
    for n in range(60):
        _, writer = await open_request(proxy, stream=True)
        for _ in range(n):
            await asyncio.sleep(0)
        writer.close()
    await until(lambda: not server.active and not proxy.backend().in_flight)
    streams = [await open_request(proxy, stream=True) for _ in range(130)]
    await until(lambda: server.active == 130)
    server.gate.set()
    for reader, writer in streams:
        assert b"Paris" in await reader.readuntil(b"[DONE]")
        writer.close()


async def test_proxy_variables_are_ignored(lab, monkeypatch):
    trap = await lab.serve(failing(502, "went through the proxy"))
    for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY"):
        monkeypatch.setenv(name, trap.url)
    _, proxy = await lab.pair()
    assert (await proxy.chat()).content == "Paris."


async def test_a_long_prompt_gets_heartbeats_and_never_trips_the_idle_timeout(lab):
    config = {"heartbeat": "50ms", "timeouts": {"idle": "500ms"}}
    server, proxy = await lab.pair(script=Script(pause_at=0), config=config)
    async with proxy.open_stream() as response:
        lines = (line async for line in response.aiter_lines() if line)
        beats = [json.loads((await anext(lines))[6:]) for _ in range(20)]
        server.gate.set()
        rest = "".join([line async for line in lines])
    assert [beat["choices"][0]["delta"] for beat in beats] == [{"role": "assistant"}] + [{}] * 19
    assert "Paris" in rest
    assert rest.endswith("[DONE]")
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("timeout", "pieces", "stream", "status", "words"),
    [
        ("first_token", [chunk(role="assistant"), HANG], True, 504, "no first token came"),
        ("whole_reply", [HANG], False, 504, "no reply came"),
        ("idle", [chunk(content="Hi"), HANG], True, 200, "no further output came"),
    ],
)
async def test_each_timeout_is_its_own(lab, timeout, pieces, stream, status, words):
    server = await lab.server()
    proxy = await lab.proxy(backends={"a": {"url": server, "timeouts": {timeout: "200ms"}}})
    server.next_replies.append(raw(*pieces, content_type="application/json"))
    reply = await proxy.chat(stream=stream)
    assert (reply.status, reply.error["code"]) == (status, "backend_timeout")
    assert words in reply.error["message"]
    await until(lambda: not server.active)


async def test_a_backend_that_stays_open_after_done_does_not_hold_the_reply(lab):
    server, proxy = await lab.pair()
    server.next_replies.append(raw(chunk(content="Hi"), STOP, HANG))
    assert (await proxy.chat(stream=True)).frames[-1] == "[DONE]"


async def test_a_reader_that_stalls_holds_the_backend_back_and_is_dropped(lab, caplog):
    server, proxy = await lab.pair(model={"loops": "keep"}, config={"timeouts": {"idle": "500ms"}})
    sent = 0

    async def endless(scope, receive, send):
        nonlocal sent
        await send({"type": "http.response.start", "status": 200})
        while True:
            sent += 1
            await send(
                {
                    "type": "http.response.body",
                    "body": chunk(content="x" * 50_000),
                    "more_body": True,
                }
            )
            await asyncio.sleep(0)

    server.next_replies.append(endless)
    _, writer = await open_request(proxy, stream=True)
    await proxy.until_metric("requests_total", 1, outcome="cancelled")
    assert sent * 50_000 < 64 << 20
    assert await proxy.metric("backend_up") == 1
    await until(lambda: not server.active)
    writer.close()


async def test_a_client_that_never_reads_a_whole_reply_is_dropped(lab):
    server, proxy = await lab.pair(config={"timeouts": {"idle": "300ms"}})
    server.next_replies.append(whole(content="x" * (32 << 20)))
    _, writer = await open_request(proxy)
    await until(lambda: server.requests)
    await until(lambda: not proxy.turnout.server.server_state.connections)
    writer.close()


async def test_a_reused_socket_that_fails_late_is_a_failure_and_is_not_repeated(lab, monkeypatch):
    monkeypatch.setattr(client, "_STALE_WITHIN", 0)
    server, proxy = await lab.pair()
    await proxy.chat()
    server.next_replies.append(lambda scope, receive, send: server.cut_connection(scope))
    assert ((await proxy.chat()).status, len(server.requests)) == (502, 2)


@pytest.mark.parametrize(
    ("path", "first", "filler"),
    [
        (CHAT, chunk(content="Hi"), b": ping\n\n"),
        (CHAT, chunk(content="Hi"), chunk(content="")),
        (CHAT, chunk(content="Hi"), chunk(tool_calls=[{"function": {"arguments": ""}}])),
        ("/v1/completions", frame({"choices": [{"text": "Hi"}]}), frame({"choices": [{}]})),
        ("/v1/completions", frame({"choices": [{}]}), frame({"choices": [{}]})),
    ],
)
async def test_a_stream_of_nothing_but_signs_of_life_is_given_up(lab, path, first, filler):
    server, proxy = await lab.pair(config={"timeouts": {"first_token": "300ms"}})

    async def endless(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        for piece in itertools.chain([first], itertools.repeat(filler)):
            await send({"type": "http.response.body", "body": piece, "more_body": True})
            await asyncio.sleep(0.02)

    server.next_replies.append(endless)
    reply = await proxy.post(path, proxy.body(stream=True) | {"prompt": "Hi"})
    assert "came within 0.3 s" in reply.error["message"]
    await until(lambda: not server.active)


async def test_the_real_command_relays_large_replies_and_reuses_its_socket(lab, certificate):
    """It runs on uvloop, whose sockets and TLS are its own."""
    server, text = await lab.server(), "x" * 3_000_000
    trust = {"SSL_CERT_FILE": str(certificate[0])}
    async with serving(lab.folder, "--backend", server.url, env=trust) as (_, url):
        proxy, sockets = await lab.client(url), set()

        def noting(app):
            return lambda scope, *rest: sockets.add(scope["client"]) or app(scope, *rest)

        closing = raw(chunk(content=text), STOP, headers=[("connection", "close")])
        server.next_replies += map(noting, (whole(content=text), closing))
        assert (await proxy.chat()).content == (await proxy.chat(stream=True)).content == text
        assert ((await proxy.chat()).content, len(sockets)) == ("Paris.", 1)


def test_a_reply_that_is_read_late_keeps_its_end(either_transport, lab):
    """Under uvloop, as in the real command, and with the server long gone."""
    is_paused = threading.Event()

    def answer(listener):
        accepted = listener.accept()[0]
        with lab.tls.wrap_socket(accepted, server_side=True) if lab.tls else accepted as wire:
            wire.recv(999)
            wire.sendall(b"HTTP/1.1 200 OK\r\n\r\n" + b"x" * 270_000)
            is_paused.wait(15)
            wire.sendall(b"x" * 30_000)

    async def read_late(listener):
        answering, pool = asyncio.create_task(asyncio.to_thread(answer, listener)), client.Pool()
        origin = client.Origin(*listener.getsockname(), bool(lab.tls))
        with await pool.send(origin, b"GET / HTTP/1.1\r\n\r\n", b"", 15) as connection:
            await until(lambda: len(connection._arrived) > client._MOST_BUFFERED)
            is_paused.set()
            await answering
            for _ in range(50):  # turns of the loop, in which the close can be noticed
                await asyncio.sleep(0)
            pool.close()
            return len(await connection.read_all(1 << 20))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert uvloop.run(read_late(listener)) == 300_000


@pytest.mark.parametrize("dies", [False, True])
async def test_a_whole_reply_can_be_filled_with_white_space(lab, dies):
    config = {"heartbeat": "20ms", "heartbeat_whole": True}
    script = Script(pause_at=0, die_at=1 if dies else None)
    server, proxy = await lab.pair(script=script, config=config)
    async with proxy.http.stream("POST", "/v1/chat/completions", json=proxy.body()) as response:
        pieces = response.aiter_raw()
        spaces = b"".join([await anext(pieces) for _ in range(3)])
        server.gate.set()
        reply = json.loads(spaces + b"".join([piece async for piece in pieces]))
    assert (response.status_code, spaces.strip()) == (200, b"")
    assert "error" in reply if dies else reply["choices"][0]["message"]["content"] == "Paris."


async def test_an_early_failure_keeps_its_status_though_whole_replies_are_filled(lab):
    server, proxy = await lab.pair(config={"heartbeat_whole": True})
    server.next_replies.append(failing(400, "temperature is too high"))
    assert (await proxy.chat()).status == 400
