"""Backends that break the rules, down to the bytes on the socket, over HTTP and HTTPS."""

import asyncio
import contextlib
import gzip
import itertools
import json
import socket
import ssl

import pytest

from proxy.simulator.server import SimulatedServer
from proxy.upstream import client
from proxy.web.server import HttpServer, bind
from tests.support.certificates import make_certificate
from tests.support.client import CHAT
from tests.support.wire import HANG, STOP, chunk, cut

pytestmark = pytest.mark.usefixtures("either_transport")

TEXT = "雨 😀 \u2028 \x85 \x00 \r\n data: [DONE]\n\n"
REPLY = json.dumps({"choices": [{"message": {"content": TEXT}, "finish_reason": "stop"}]}).encode()
STREAM = b": hello\n\n" + chunk(content=TEXT) + STOP
LIMITS = {"limits": {"event": "1MiB", "reply": "4MiB"}, "timeouts": {"idle": "300ms"}}


def head(status="200 OK", kind="application/json", **fields):
    lines = [f"HTTP/1.1 {status}", f"content-type: {kind}", "connection: close"]
    lines += [f"{name.replace('_', '-')}: {value}" for name, value in fields.items()]
    return "\r\n".join([*lines, "", ""]).encode()


EVENTS = head(kind="text/event-stream")


def endless(*pieces):
    return itertools.chain(pieces[:-1], itertools.repeat(pieces[-1]))


@contextlib.asynccontextmanager
async def backend_that_sends(lab, pieces, **config):
    """A proxy over a bare socket that answers a chat with these pieces, and then closes."""

    async def answer(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            request = (await reader.readuntil(b"\r\n\r\n")).lower()
            if not request.startswith(b"post"):
                writer.write(head() + b'{"data": [{"id": "sim"}]}')
                return
            await reader.readexactly(int(request.partition(b"content-length:")[2].split()[0]))
            for piece in pieces:
                if piece is HANG:
                    await reader.read()
                    return
                writer.write(piece)
                await writer.drain()
                await asyncio.sleep(0)

    async with await asyncio.start_server(answer, "127.0.0.1", ssl=lab.tls) as server:
        url = f"{'https' if lab.tls else 'http'}://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        yield await lab.proxy(backends={"odd": url}, poll="1h", **config)


def chunked(data):
    return b"%x\r\n%b\r\n0\r\nx-trailer: 1\r\n\r\n" % (len(data), data)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "framing", ["close", "length", "chunked", "gzip", "parts", "continue", "bytewise"]
)
async def test_every_way_to_frame_a_reply_gives_the_same_text(lab, stream, framing):
    body, kind = (STREAM, "text/event-stream") if stream else (REPLY, "application/json")
    packed = gzip.compress(body)
    plain = head(kind=kind, content_length=len(body)) + body
    pieces = {
        "close": [head(kind=kind), body],
        "length": [plain],
        "chunked": [head(kind=kind, transfer_encoding="chunked"), chunked(body)],
        "gzip": [head(kind=kind, content_encoding="gzip", content_length=len(packed)), packed],
        "parts": [
            head(kind=kind, content_encoding="gzip"),
            b"".join(map(gzip.compress, cut(body, [9, 40]))),
        ],
        "continue": [b"HTTP/1.1 100 Continue\r\n\r\n", plain],
        "bytewise": [bytes([byte]) for byte in plain],
    }[framing]
    async with backend_that_sends(lab, pieces) as proxy:
        reply = await proxy.chat(stream=stream)
    assert (reply.content, reply.finish) == (TEXT, "stop")
    assert "content-encoding" not in reply.headers
    # Some clients cut a stream into lines wherever Unicode allows one to end.
    assert not stream or reply.response.text.splitlines() == reply.response.text.split("\n")[:-1]


async def test_a_very_long_event(lab):
    text = "山" * 1_000_000
    async with backend_that_sends(lab, [EVENTS, chunk(content=text), STOP]) as proxy:
        assert (await proxy.chat(stream=True)).content == text


FAULTS = {
    "html": (False, lambda: [head(kind="text/html"), b"<html>Sign in</html>"], "an HTML page"),
    "html as json": (False, lambda: [head(), b"<!doctype html>"], "an HTML page"),
    "html error": (True, lambda: [head("502 Bad", "text/html"), b"<html>"], "an HTML page"),
    "whole": (True, lambda: [head(), REPLY], "a whole reply in place of a stream"),
    "stream": (False, lambda: [EVENTS, STREAM], "a stream in place of a whole reply"),
    "empty": (False, lambda: [head()], "something unreadable"),
    "no choices": (False, lambda: [head(), b"{}"], "has no choices"),
    "bad gzip": (False, lambda: [head(content_encoding="gzip"), REPLY], "cannot be unpacked"),
    "cut gzip": (
        False,
        lambda: [head(content_encoding="gzip"), gzip.compress(REPLY)[:-4]],
        "too soon",
    ),
    "brotli": (False, lambda: [head(content_encoding="br"), REPLY], "the encoding br"),
    "redirect": (True, lambda: [head("307 Moved", location="/elsewhere")], "it redirects"),
    "not http": (False, lambda: [b"SSH-2.0-OpenSSH\r\n\r\n"], "connection broke|not HTTP"),
    "silence": (False, list, "connection broke"),
    "short": (False, lambda: [head(content_length=999), REPLY], "connection broke"),
    "cut frame": (True, lambda: [EVENTS, chunk(content="a"), b'data: {"cho'], "ended before"),
    "bad frame": (True, lambda: [EVENTS, chunk(content="a"), b"data: {]\n\n"], "unreadable"),
    "stall": (True, lambda: [EVENTS, chunk(content="a"), HANG], "no further output came"),
    "endless head": (
        False,
        lambda: endless(b"HTTP/1.1 200 OK\r\n", b"x: y\r\n" * 999),
        "broke|no end",
    ),
    "endless trailer": (
        False,
        lambda: endless(head(transfer_encoding="chunked"), b"0\r\nx: ", b"y" * 9999),
        "broke",
    ),
    "endless body": (False, lambda: endless(head(), b" " * 65536), "over 4 MiB"),
    "endless event": (True, lambda: endless(EVENTS, b"data: " * 9999), "event of over 1 MiB"),
    "endless stream": (
        True,
        lambda: endless(EVENTS, chunk(content=str([*range(9999)]))),
        "over 4 MiB",
    ),
    "gzip bomb": (
        False,
        lambda: [head(content_encoding="gzip"), gzip.compress(b" " * (9 << 20))],
        "over 4 MiB",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
async def test_a_fault_is_a_clear_error_that_names_the_backend(lab, fault):
    stream, pieces, words = FAULTS[fault]
    async with backend_that_sends(lab, pieces(), **LIMITS) as proxy:
        reply = await proxy.chat(stream=stream)
    assert reply.status == (200 if reply.content else 502)
    assert reply.error["message"].startswith("backend odd ")
    assert any(each in reply.error["message"] for each in words.split("|")), reply.error


async def test_a_probe_that_gets_endless_output_marks_the_backend_down(lab):
    async def flood(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        for _ in range(200):
            await send({"type": "http.response.body", "body": b" " * (1 << 20), "more_body": True})
        await send({"type": "http.response.body", "body": b'{"data": []}'})

    proxy = await lab.proxy(await lab.serve(flood), poll="1h")
    assert proxy.backend().state == "down"


@pytest.mark.parametrize("trusted", [True, False])
async def test_a_backend_over_https(lab, monkeypatch, trusted):
    cert, key = make_certificate(lab.folder)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(cert, key)
    trust = ssl.create_default_context(cafile=cert if trusted else None)
    monkeypatch.setattr(client, "_tls_context", lambda: trust)
    server = HttpServer(SimulatedServer(), bind("127.0.0.1", 0), context)
    async with server.running():
        proxy = await lab.proxy(server, model={}, poll="1h")
        reply = await proxy.post(CHAT, proxy.body(stream=True))
        server.abort()
    assert reply.content == "Paris." if trusted else "CERTIFICATE" in reply.error["message"]


async def test_a_name_whose_first_address_is_silent_is_reached_by_its_second(lab, monkeypatch):
    server = await lab.server()
    with socket.create_server(("127.0.0.2", server.port), backlog=0) as deaf:
        addresses = [deaf.getsockname(), ("127.0.0.1", server.port)]
        found = [(socket.AF_INET, socket.SOCK_STREAM, 6, "", address) for address in addresses]
        with socket.create_connection(addresses[0]):  # which fills its backlog
            monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)
            proxy = await lab.proxy(server.url.replace("127.0.0.1", "box.invalid"), poll="1h")
            assert proxy.backend().state == "up"
