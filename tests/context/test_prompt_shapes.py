"""Every route, every shape of prompt and every choice is capped and counted."""

import asyncio

import pytest

from proxy.simulator.model import Script
from tests.support.client import CHAT, user, words
from tests.support.waiting import until
from tests.support.wire import HANG, as_json, failing, raw

CAPPED = {"context": {"limit": 1024}}
LONG, IDS = words(2000), [7] * 2000
COMPLETIONS = ("/v1/completions", "/completion")
PROMPTS = [
    ["Hi", LONG],
    IDS,
    [[7], IDS],
    [7, LONG],
    ["Hi", [7, LONG]],
    [words(600), *[7] * 600],
    [{"prompt_string": LONG}],
    [{"prompt_string": "Hi"}, {"prompt_string": LONG}],
    [" extraordinarily" * 500, "1" * 2000],  # The shorter has more tokens.
]


def work_of(server):
    return [*server.requests, *(r for r in server.side_requests if r.path in COMPLETIONS)]


@pytest.mark.parametrize("path", COMPLETIONS)
async def test_no_shape_of_prompt_gets_past_the_cap(lab, path):
    server, proxy = await lab.pair(model=CAPPED)
    for number, prompt in enumerate(PROMPTS):
        reply = await proxy.post(path, {"prompt": prompt})
        assert (reply.status, "too long" in reply.response.text) == (400, True), number
    assert work_of(server) == []


@pytest.mark.parametrize(
    ("engine", "path", "body"),
    [
        ("llamacpp", "/v1/completions", {"prompt": "Hi", "suffix": LONG}),
        ("sglang", CHAT, {"messages": [user("Hi")], "input_ids": IDS}),
        ("openai", CHAT, {"messages": [user("Hi")], "documents": [{"text": LONG}]}),
        ("llamacpp", "/v1/embeddings", {"input": ["Hi", LONG]}),
        ("vllm", "/v1/embeddings", {"input": IDS}),
        ("llamacpp", "/v1/rerank", {"query": words(600), "documents": ["Hi", words(600)]}),
    ],
)
async def test_nor_does_text_beside_the_prompt_or_on_another_route(lab, engine, path, body):
    server, proxy = await lab.pair(engine, model=CAPPED)
    reply = await proxy.post(path, body)
    assert (reply.status, reply.error["code"]) == (400, "context_length_exceeded")
    assert work_of(server) == []


async def test_what_is_around_the_cursor_is_cut_to_the_cap(lab):
    server, proxy = await lab.pair(model=CAPPED)
    server.replaced_routes["/infill"] = as_json({"content": "a", "stop": True})
    around = {"input_prefix": f"{words(9000)} nearest", "input_suffix": f" next{words(9000)}"}
    extra = [{"filename": "a.py", "text": LONG}]
    reply = await proxy.post("/infill", {**around, "input_extra": extra, "n_predict": 64})
    (sent,) = [each.body for each in server.side_requests if each.path == "/infill"]
    before, after = sent["input_prefix"], sent["input_suffix"]
    assert 900 < len(before) + len(after) + sent["max_tokens"] <= 1024
    # The simulator's id of a token is its length.
    assert (before[-1], after[0], sent["input_extra"]) == (len(" nearest"), len(" next"), [])
    assert "infill_tokens=" in reply.headers["x-turnout-context"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/infill", {"input_prefix": LONG}),
        ("/infill", {"input_extra": [{"text": LONG}], "stream": True}),
        ("/completion", {"prompt": [words(1000), words(1000)]}),
        ("/v1/embeddings", {"input": LONG}),
    ],
)
async def test_work_that_is_cancelled_is_not_free(lab, path, body):
    server, proxy = await lab.pair()
    server.replaced_routes[path] = raw(HANG, content_type="application/json")
    asking = asyncio.create_task(proxy.post(path, body))
    await until(lambda: any(r.path == path for r in (*server.requests, *server.side_requests)))
    asking.cancel()
    await proxy.until_metric("requests_total", 1, outcome="cancelled")
    assert 1500 < (await proxy.usage())["rows"][0]["prompt_tokens"] < 3000


async def test_a_whole_reply_that_is_abandoned_counts_what_was_probably_written(lab):
    server, proxy = await lab.pair(script=Script(answer=words(500), seconds_per_token=0.005))
    await proxy.chat(max_tokens=40)
    server.script = Script(answer=words(500), seconds_per_token=0.005, pause_at=100)
    asking = asyncio.create_task(proxy.chat(max_tokens=400))

    async def has_run_for_a_while():
        running = (await proxy.http.get("/admin/requests?outcome=running")).json()["requests"]
        return running and running[0]["seconds"] > 1

    await until(has_run_for_a_while)
    asking.cancel()
    await proxy.until_metric("requests_total", 1, outcome="cancelled")
    assert 40 < (await proxy.usage())["rows"][0]["completion_tokens"] <= 440


async def test_llamacpp_reports_one_of_a_batch_and_all_are_counted(lab):
    server, proxy = await lab.pair()
    choices = [{"index": n, "text": words(5), "finish_reason": "stop"} for n in range(4)]
    usage = {"prompt_tokens": 100, "completion_tokens": 5, "total_tokens": 105}
    server.next_replies.append(as_json({"choices": choices, "usage": usage}))
    reply = await proxy.post("/v1/completions", {"prompt": [words(100), words(300)], "n": 2})
    assert (reply.usage["prompt_tokens"], reply.usage["completion_tokens"]) == (400, 20)
    assert (await proxy.usage())["rows"][0]["completion_tokens"] == 20


async def test_an_input_is_cut_to_the_batch_that_the_refusal_names(lab):
    server, proxy = await lab.pair()
    refusal = "input (2000 tokens) is too large to process. increase the physical batch size "
    server.next_replies.append(failing(500, f"{refusal}(current batch size: 512)"))
    assert (await proxy.post("/api/embed", {"model": "sim", "input": LONG})).status == 200
    assert len(server.requests[-1].body["input"][0]) == 511
