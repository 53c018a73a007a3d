"""Web pages, second spellings of the model, and clients that take more than their share."""

import asyncio
import json
import re

import pytest

from proxy.simulator.model import Script
from tests.support.client import CHAT
from tests.support.waiting import until
from tests.support.wire import failing

PAGE = "http://page.example"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": PAGE, "content-type": "text/plain"}, 403),
        ({"origin": "HTTPS://page.example"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://rebound.example:4000", "host": "rebound.example:4000"}, 403),
        ({"origin": "http://localhost.page.example"}, 403),
        ({"origin": "http://127.0.0.1.page.example"}, 403),
        ({"origin": "http://192.0.2.7", "host": "192.0.2.8:4000"}, 403),
        ({"origin": "http://[", "host": "["}, 403),
        ({"origin": PAGE, "authorization": "Bearer any"}, 403),
        ({"origin": PAGE, "authorization": "Bearer admin-key"}, 200),
        ({"origin": "https://listed.example"}, 200),
        ({"origin": "http://localhost:3000"}, 200),
        ({"origin": "http://[::1]:3000"}, 200),
        ({"origin": "http://tauri.localhost"}, 200),
        ({"origin": "http://192.0.2.7:3000", "host": "192.0.2.7:4000"}, 200),
        ({"origin": "chrome-extension://abcdef", "host": "box.lan"}, 200),
        ({"origin": "app://obsidian.md"}, 200),
        ({"host": "box.lan"}, 200),
    ],
)
async def test_a_web_page_needs_a_key_or_a_trusted_origin(lab, headers, status):
    config = {"cors_origins": "https://listed.example", "admin_key": "admin-key"}
    server, proxy = await lab.pair(config=config)
    assert (await proxy.chat(headers=headers)).status == status
    assert (await proxy.http.get("/v1/models", headers=headers)).status_code == status
    assert len(server.requests) == (status == 200)


async def test_a_page_with_a_clients_key_gets_in_and_is_never_anonymous(lab):
    _, proxy = await lab.pair(config={"clients": {"me": "my-key", "anonymous": {}}})
    replies = [await proxy.chat(headers={"origin": PAGE, "x-api-key": k}) for k in ("my-key", "k")]
    assert [reply.status for reply in replies] == [200, 403]
    assert "cors_origins" in replies[1].error["message"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": [{"role": "user", "content": "Hi"}]}),
        ("/v1/messages", {"messages": [{"role": "user", "content": "Hi"}]}),
        ("/v1/responses", {"input": "Hi"}),
        ("/v1/completions", {"prompt": "Hi"}),
        ("/v1/embeddings", {"input": "Hi"}),
        ("/v1/audio/speech", {"input": "Hi"}),
    ],
)
async def test_what_was_checked_or_overridden_is_sent_in_one_spelling(lab, path, body):
    server, proxy = await lab.pair(model={"overrides": {"seed": 1}})
    others = {"Model": "private", "MODEL": "private", "Max_Tokens": 9, "\u017feed": 2, "Mine": 3}
    assert (await proxy.post(path, {"model": "sim", **body, **others})).status == 200
    sent = server.requests[-1].body
    assert (sent["model"], sent.keys() & others.keys()) == ("sim", {"Mine"})


def form(*dispositions):
    parts = [f"--b\r\nContent-Disposition: form-data; {d}\r\n\r\n{v}\r\n" for d, v in dispositions]
    content = "".join(parts) + "--b--\r\n"
    return {"content": content, "headers": {"content-type": "multipart/form-data; boundary=b"}}


@pytest.mark.parametrize(
    ("disposition", "status"),
    [
        ('name="model"', 200),
        ('name="Model"', 200),
        ("name=model", 200),
        ('name="model"; filename="x"', 200),
        ('name="model[]"', 200),
        ('name="model"; name="other"', 400),
        ("name=other; name*=utf-8''model", 400),
        ('name="other"\r\nContent-Disposition: form-data; name="model"', 400),
    ],
)
async def test_a_form_goes_upstream_with_one_model(lab, disposition, status):
    server, proxy = await lab.pair("openai")
    upload = form((disposition, "private"), ('name="model"', "sim"))
    assert (await proxy.http.post("/v1/audio/transcriptions", **upload)).status_code == status
    models = [re.findall(rb"private|sim", request.content) for request in server.requests]
    assert models == ([[b"sim"]] if status == 200 else [])


async def test_no_configured_key_comes_back_from_a_backend(lab, caplog):
    server, other = await lab.server(), await lab.server()
    backends = {"a": server, "b": f"http://me:pass%40word@127.0.0.1:{other.port}"}
    keys = {"admin_key": "admin-key", "clients": {"me": "my-key", "you": 'your"key'}}
    proxy = await lab.proxy(backends=backends, models={"sim": "a"}, **keys)
    login = other.side_requests[-1].headers["authorization"].split()[1]
    secrets = ["admin-key", "my-key", 'your"key', 'your\\"key', "pass@word", login]
    server.next_replies.append(failing(400, " ".join(secrets) + " " * 1945 + "admin-key"))
    headers = {"x-api-key": "my-key", "x-request-id": "my-key"}
    errors = [(await proxy.chat(headers=headers, model=m)).error for m in ("sim", "admin-key")]
    status = await proxy.http.get("/admin/status", headers={"x-api-key": "admin-key"})
    assert errors[0]["message"].count("[key]") == len(secrets) + 1
    everything = f"{errors} {status.text} {[vars(record) for record in caplog.records]}"
    assert [secret for secret in [*secrets, "admin-"] if secret in everything] == []


async def connect(proxy, data):
    reader, writer = await asyncio.open_connection(*proxy.url.removeprefix("http://").split(":"))
    writer.write(data.encode())
    return reader, writer


@pytest.mark.parametrize(
    ("target", "fields", "status"),
    [
        ("/health", f"x: {'y' * 60_000}\r\n", b"200"),
        ("/health", f"x: {'y' * 66_000}\r\n", b"400"),
        ("/health", "x: y\r\n" * 17_000, b"400"),
        (f"/health?{'y' * 40_000}", f"x: {'y' * 40_000}\r\n", b"400"),
    ],
    ids=["under", "one long", "many short", "with the URL"],
)
async def test_the_limit_on_headers_holds_when_they_come_at_once(lab, target, fields, status):
    _, proxy = await lab.pair()
    reader, writer = await connect(proxy, f"GET {target} HTTP/1.1\r\n{fields}\r\n")
    answer = await reader.read(1000)
    assert (answer[9:12], b"over 65536 bytes" in answer) == (status, status == b"400")
    writer.close()


async def test_endless_trailers_are_cut_off(lab):
    _, proxy = await lab.pair()
    head = f"POST {CHAT} HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n"
    _, writer = await connect(proxy, head + "0\r\n" + "x: y\r\n" * 100_000)
    await proxy.until_metric("requests_total", 1, outcome="cancelled")
    writer.close()


async def test_uploads_count_toward_max_concurrent(lab):
    _, proxy = await lab.pair(config={"clients": {"me": {"api_key": "k", "max_concurrent": 1}}})
    head = f"POST {CHAT} HTTP/1.1\r\nx-api-key: k\r\ncontent-length: 9000000\r\n"
    reader, writer = await connect(proxy, head + "expect: 100-continue\r\n\r\n")
    await reader.readuntil(b"100 Continue")
    assert (await proxy.chat("x" * 2_000_000, {"x-api-key": "k"})).status == 429
    writer.close()
    await proxy.until_metric("requests_total", 1, outcome="cancelled")
    assert (await proxy.chat(headers={"x-api-key": "k"})).status == 200


async def test_counts_are_read_one_at_a_time_beside_a_running_request(lab):
    clients = {"me": {"api_key": "k", "max_concurrent": 1}}
    server, proxy = await lab.pair(script=Script(pause_at=0), config={"clients": clients})
    running = asyncio.create_task(proxy.chat(headers={"x-api-key": "k"}))
    await until(lambda: server.active)
    body = json.dumps(proxy.body())
    head = "POST /v1/messages/count_tokens HTTP/1.1\r\nx-api-key: k\r\n"
    head += f"content-length: {len(body)}\r\n"
    first, stalled = await connect(proxy, head + "expect: 100-continue\r\n\r\n")
    await first.readuntil(b"100 Continue")
    second, writer = await connect(proxy, f"{head}x-request-id: second\r\n\r\n{body}")
    answer = asyncio.create_task(second.readuntil(b"input_tokens"))
    await proxy.chat(headers={"x-api-key": "k"})
    assert not any(request.path == "/tokenize" for request in server.side_requests)
    stalled.close()
    assert b"200 OK" in await answer
    writer.close()
    server.gate.set()
    await running


@pytest.mark.parametrize("item", ["{}", "[]", "0"])
async def test_a_body_of_countless_values_is_refused_before_it_is_parsed(lab, item):
    _, proxy = await lab.pair()
    unparsable = '{"messages": [' + f"{item}," * 2_600_000
    reply = await proxy.http.post(CHAT, content=unparsable)
    assert (reply.status_code, "raise limits.messages" in reply.text) == (400, True)


async def test_brackets_inside_a_prompt_are_not_values(lab):
    _, proxy = await lab.pair("openai")
    reply = await proxy.post("/v1/embeddings", {"input": '{"\\",[' * 600_000})
    assert reply.status == 200
