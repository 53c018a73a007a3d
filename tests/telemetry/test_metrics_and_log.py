import asyncio
import json
import logging

import pytest

from proxy.core import log
from proxy.simulator.model import Script
from tests.support.waiting import until
from tests.support.wire import Recording, failing

DESIGNED = """requests_total prompt_tokens_total cached_tokens_total completion_tokens_total
reasoning_tokens_total empty_replies_total context_actions_total retries_total config_reloads_total
request_duration_seconds queue_wait_seconds time_to_first_token_seconds time_to_first_answer_seconds
time_per_output_token_seconds context_used_ratio requests_in_flight queue_depth backend_up
backend_enabled gpu_memory_free_bytes gpu_memory_total_bytes config_valid"""


def request_lines(caplog):
    return [record.fields for record in caplog.records if record.msg == "request"]


async def test_every_metric_is_declared_at_start_up(lab):
    _, proxy = await lab.pair()
    page = (await proxy.http.get("/metrics")).text
    assert [name for name in DESIGNED.split() if f"# TYPE turnout_{name} " not in page] == []
    assert 'turnout_completion_tokens_total{backend="a",client="anonymous",model="sim"} 0' in page


@pytest.mark.parametrize("engine", ["llamacpp", "ollama", "vllm", "sglang", "openai"])
async def test_tokens_are_counted_when_the_client_asks_for_no_usage(lab, engine):
    _, proxy = await lab.pair(engine, Script("one two three", "four five"))
    reply = await proxy.chat(stream=True, stream_options=None)
    assert not any("usage" in chunk or not chunk["choices"] for chunk in reply.chunks)
    counts = [
        await proxy.metric(f"{kind}_tokens_total") for kind in ("prompt", "completion", "reasoning")
    ]
    assert counts == [6, 5, 3]
    for name in ("time_to_first_token", "time_to_first_answer", "time_per_output_token"):
        assert await proxy.metric(f"{name}_seconds_count", model="sim", backend="a") == 1


async def test_the_engines_own_count_corrects_the_count_of_chunks(lab):
    server, proxy = await lab.pair()
    server.next_replies.append(Recording("llamacpp/reasoning_answer_stream").app())
    await proxy.chat(stream=True, stream_options=None)
    counts = [
        await proxy.metric(f"{kind}_tokens_total") for kind in ("prompt", "cached", "completion")
    ]
    assert counts == [20, 19, 15]


async def test_tokens_advance_while_a_stream_runs(lab):
    server, proxy = await lab.pair(script=Script(answer=" word" * 30, pause_at=20))
    async with proxy.open_stream() as response:
        await proxy.until_metric("completion_tokens_total", 20)
        assert await proxy.metric("requests_in_flight", backend="a") == 1
        server.gate.set()
        await response.aread()
    assert await proxy.metric("completion_tokens_total") == 30


async def test_unknown_names_add_no_series(lab):
    _, proxy = await lab.pair()
    await proxy.chat(model="typo")
    before = len(await proxy.samples())
    for n in range(50):
        await proxy.chat(model=f"typo-{n}")
        await proxy.post(f"/nope/{n}", {})
        await proxy.post(f"/v1/audio/{n}", {"model": "typo"})
    assert len(await proxy.samples()) == before
    assert await proxy.metric("requests_total", model="unknown", outcome="rejected") == 101


async def test_one_line_a_request_with_no_prompt_or_key_even_if_the_backend_quotes_them(
    lab, caplog
):
    server = await lab.server()
    backends = {"a": {"url": server, "api_key": "upstream-key"}}
    proxy = await lab.proxy(backends=backends, clients={"me": "client-key"})
    prompt, headers = "my diagnosis is private", {"authorization": "Bearer client-key"}
    await proxy.chat(prompt, headers)
    server.next_replies.append(failing(400, f"cannot parse '{prompt}' for upstream-key"))
    refused = await proxy.chat(prompt, headers)

    ok, bad = request_lines(caplog)
    assert (ok["outcome"], ok["model"], ok["backend"], ok["client"]) == ("ok", "sim", "a", "me")
    assert bad["error"] == "backend a refused the request: cannot parse '[…]' for [key]"
    assert "upstream-key" not in refused.response.text
    assert "client-key" not in str([ok, bad])


@pytest.mark.parametrize("style", ["text", "json"])
def test_text_from_outside_cannot_forge_a_line(style, capfd, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.root, "level", logging.root.level)
    log.configure("info", style)
    log.logger.info("backend %s", "a\nb\x1b[2J", extra={"fields": {"model": 'x" y\n\u2028'}})
    log.output.flush()
    (line,) = capfd.readouterr().err.splitlines()
    assert "\x1b" not in line
    if style == "json":
        assert json.loads(line)["model"] == 'x" y\n\u2028'


async def test_a_quote_from_a_very_large_request_is_not_logged_either(lab, caplog):
    server, proxy = await lab.pair("openai")
    server.next_replies.append(failing(400, "cannot parse 'the private part'"))
    await proxy.chat([{"role": "user", "content": "the private part" + " x" * 400_000}])
    assert caplog.records[-1].fields["error"].endswith("cannot parse […]")


async def test_a_clients_series_all_appear_at_its_first_request(lab):
    clients = {"me": {"api_key": "my-key", "models": ["x", "y"]}, "you": "your-key"}
    _, proxy = await lab.pair(config={"clients": clients, "models": dict.fromkeys("xyz", "a")})
    page = (await proxy.http.get("/metrics")).text
    assert [name for name in DESIGNED.split() if f"# TYPE turnout_{name} " not in page] == []
    assert 'turnout_request_duration_seconds_count{backend="a",model="z"} 0' in page
    assert "turnout_requests_total{" not in page
    await proxy.chat(model="x", headers={"x-api-key": "my-key"})
    tokens = [s for s in await proxy.samples() if s.name == "turnout_cached_tokens_total"]
    assert sorted((s.labels["client"], s.labels["model"]) for s in tokens) == [
        ("me", "x"),
        ("me", "y"),
    ]


async def test_series_go_with_their_model_backend_or_client(lab):
    server = await lab.server()
    started = {"command": "never-run {port}"}
    proxy = await lab.proxy(
        backends={"old": server, "older": started}, models={"oldest": "old"}, clients={"olden": "k"}
    )
    server.next_replies.append(failing(400, "no"))
    for _ in range(2):
        await proxy.chat(model="oldest", headers={"x-api-key": "k"})
    assert await proxy.metric("requests_total") == 2
    await proxy.save(backends={"new": server}, models={"newest": "new"}, clients={})
    assert [sample for sample in await proxy.samples() if "old" in str(sample.labels)] == []


async def recent(proxy):
    return (await proxy.http.get("/admin/status")).json()["recent"][0]


async def test_the_record_has_each_attempt_and_the_engines_own_timings(lab):
    a, b = await lab.server(), await lab.server()
    proxy = await lab.proxy(a, b, model={"strategy": "ordered"})
    a.next_replies.append(failing(500, "it broke"))
    b.next_replies.append(Recording("llamacpp/reasoning_answer_stream").app())
    await proxy.chat(stream=True)
    request = await recent(proxy)
    first, second = request["attempts"]
    assert [(each["backend"], each["outcome"]) for each in (first, second)] == [
        ("a", "error"),
        ("b", "ok"),
    ]
    assert first["ended"] <= second["began"] <= second["first_token"] <= second["ended"]
    assert (request["finish_reason"], second["timings"]["predicted_n"]) == ("stop", 15)


@pytest.mark.parametrize(("stream", "output"), [(True, 20), (False, 0)])
async def test_a_reply_that_the_client_abandons_keeps_its_tokens(lab, stream, output):
    server, proxy = await lab.pair(script=Script(answer=" word" * 30, pause_at=20))
    asking = asyncio.create_task(proxy.chat(stream=stream))
    await until(lambda: server.active)
    await proxy.until_metric("completion_tokens_total", output)
    asking.cancel()
    await proxy.until_metric("requests_total", 1, outcome="cancelled")
    (attempt,) = (request := await recent(proxy))["attempts"]
    assert (attempt["outcome"], attempt["completion_tokens"]) == ("cancelled", output)
    assert request["prompt_tokens"] == await proxy.metric("prompt_tokens_total") > 0
