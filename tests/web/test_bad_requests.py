"""Requests that are wrong, too large or too slow."""

import asyncio
import contextlib
import json

import pytest

from proxy.simulator.model import Script
from tests.support.client import CHAT, user
from tests.support.waiting import until

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
HI = {"messages": [user("Hi")]}


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        (CHAT, {}, "messages"),
        (CHAT, {"messages": ["Hi"]}, "messages[0]"),
        (CHAT, {"messages": [{"content": "Hi"}]}, "messages[0].role"),
        (CHAT, {"messages": [user(7)]}, "messages[0].content"),
        (CHAT, {"messages": [user("Hi")] * 4}, "messages"),
        (CHAT, {**HI, "model": ["sim"]}, "model"),
        (CHAT, {**HI, "stream": "yes"}, "stream"),
        (CHAT, {**HI, "n": 1.5}, "n"),
        ("/v1/completions", {"prompt": 7}, "prompt"),
        ("/v1/embeddings", {"model": 7}, "model"),
        (MESSAGES, {"messages": [{"role": "tool", "content": ""}]}, "messages[0].role"),
        (MESSAGES, {"messages": [user([{"type": "text"}])]}, "messages[0].content[0].text"),
        (MESSAGES, {"messages": [user([{"type": "image"}])]}, "messages[0].content[0].source.type"),
        (MESSAGES, {**HI, "system": 7}, "system"),
        (MESSAGES, {**HI, "tools": [{"name": "a", "parameters": {}}]}, "tools[0].input_schema"),
        (MESSAGES, {**HI, "tool_choice": {"type": "tool", "name": "a"}}, "tool_choice.name"),
        (f"{MESSAGES}/count_tokens", {"messages": []}, "messages"),
        (RESPONSES, {}, "input"),
        (RESPONSES, {"input": [{"type": "function_call", "name": "a"}]}, "input[0].call_id"),
        (RESPONSES, {"input": "Hi", "text": {"format": {"type": "xml"}}}, "text.format.type"),
    ],
)
async def test_the_field_is_named_in_the_shape_of_the_api(lab, path, body, field):
    server, proxy = await lab.pair(config={"limits": {"messages": 3}})
    reply = await proxy.post(path, body)
    assert (reply.status, reply.error["param"], len(server.requests)) == (400, field, 0)
    assert f"`{field}`" in reply.error["message"]
    assert (reply.chunks[0].get("type") == "error") == path.startswith(MESSAGES)


@pytest.mark.parametrize(
    "content", [b"", b"{", b"[]", b"null", b"\xff\xfe{", b'{"a":"\xff"}', b"9" * 9999]
)
async def test_a_body_that_is_no_json_object(lab, content):
    _, proxy = await lab.pair()
    response = await proxy.http.post(CHAT, content=content)
    assert (response.status_code, "JSON" in response.text) == (400, True)


@contextlib.asynccontextmanager
async def socket_to(proxy):
    reader, writer = await asyncio.open_connection(*proxy.url.removeprefix("http://").split(":"))
    with contextlib.closing(writer):
        yield reader, writer


def request_head(*lines):
    return "\r\n".join([f"POST {CHAT} HTTP/1.1", "host: x", *lines, "", ""]).encode()


async def all_of(reader):
    """Until the proxy closes the connection."""
    data = b""
    with contextlib.suppress(ConnectionError):
        while piece := await reader.read(1 << 16):
            data += piece
    return data


@pytest.mark.parametrize(
    ("sent", "answer"),
    [
        (request_head("content-length: 2000"), b"HTTP/1.1 413"),
        (request_head("content-length: 2000", "expect: 100-continue"), b"HTTP/1.1 413"),
        (request_head("transfer-encoding: chunked") + b"fff\r\n" + b" " * 2000, b"HTTP/1.1 413"),
        (request_head("content-length: 9") + b"{", b"HTTP/1.1 408"),
        (request_head("content-length: 9", "content-encoding: gzip") + b"{", b"HTTP/1.1 415"),
        (request_head("x: " + "y" * 70_000)[:-4], b"HTTP/1.1 400"),
        (request_head()[:-2], b""),
        (b"", b""),
    ],
    ids=["declared", "expecting", "chunked", "slow body", "gzip", "long head", "slow head", "mute"],
)
async def test_it_is_refused_and_dropped_without_waiting_for_the_rest(lab, sent, answer):
    _, proxy = await lab.pair(config={"limits": {"body": "1KiB"}, "timeouts": {"upload": "300ms"}})
    async with socket_to(proxy) as (reader, writer):
        writer.write(sent)
        reading = asyncio.create_task(all_of(reader))
        if answer.endswith(b"415"):  # a sender that keeps trickling after its answer
            await until(lambda: writer.write(b" ") or reading.done())
        assert (await reading)[: len(answer) or None] == answer


async def test_a_head_that_trickles_in_does_not_renew_its_time(lab):
    _, proxy = await lab.pair(config={"timeouts": {"upload": "300ms"}})
    async with socket_to(proxy) as (reader, writer):
        writer.write(request_head("x: y")[:-4])
        reading = asyncio.create_task(all_of(reader))
        await until(lambda: reading.done() or writer.write(b"y"))
        assert await reading == b""


@pytest.mark.parametrize(
    "extra", [("expect: 100-continue",), ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c")]
)
async def test_what_curl_and_java_add_to_a_request_is_no_obstacle(lab, extra):
    _, proxy = await lab.pair()
    body = json.dumps(HI).encode()
    async with socket_to(proxy) as (reader, writer):
        for _ in range(2):
            writer.write(request_head(f"content-length: {len(body)}", *extra) + body)
            await reader.readuntil(b"Paris.")
        writer.write(b"HEAD /health HTTP/1.1\r\nhost: x\r\n\r\n")
        assert await reader.readuntil(b"HTTP/1.1 200")


async def test_a_stream_may_outlast_the_time_for_sending(lab):
    server, proxy = await lab.pair(
        script=Script(pause_at=1), config={"timeouts": {"upload": "200ms"}}
    )
    async with proxy.open_stream() as response, socket_to(proxy) as (idler, _):
        await all_of(idler)
        server.gate.set()
        assert (await response.aread()).endswith(b"[DONE]\n\n")
