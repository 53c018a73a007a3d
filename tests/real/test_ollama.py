import json
import time
from itertools import product

import pytest

from tests.support.client import assistant, tool, user, words
from tests.support.waiting import until

QUESTION = "What is the capital of France?"


async def test_a_reply_that_only_thinks_is_rescued_and_thinking_can_be_switched_off(lab, ollama):
    direct, proxy = await lab.client(ollama.url), await lab.proxy(ollama)
    assert proxy.backend().engine.name == "ollama"
    for stream in (False, True):
        for fields, finish in (
            ({"stop": ["."], "max_tokens": 40}, "stop"),
            ({"max_tokens": 16}, "length"),
        ):
            request = {"stream": stream, "temperature": 0, **fields}
            empty = await direct.chat(QUESTION, **request)
            assert (empty.content, empty.finish) == ("", finish)
            reply = await proxy.chat(QUESTION, **request)
            assert ("Paris" in reply.content, bool(reply.reasoning)) == (True, True)
    assert await proxy.metric("empty_replies_total", action="follow_up") == 4
    off = await proxy.chat(
        QUESTION, chat_template_kwargs={"enable_thinking": False}, max_completion_tokens=3
    )
    assert (off.reasoning, off.usage["completion_tokens"]) == ("", 3)
    assert (await proxy.chat(QUESTION, reasoning_effort="minimal", max_tokens=1)).status == 200


async def test_a_budget_holds_and_a_required_call_is_made_though_it_has_neither(lab, ollama):
    proxy = await lab.proxy(ollama, model={"defaults": {"temperature": 0, "max_tokens": 60}})
    capital = tool("capital", city={"enum": ["Paris", "Rome"]})
    capital["function"]["parameters"]["required"] = ["city"]
    for stream in (False, True):
        reply = await proxy.chat(QUESTION, stream=stream, thinking_budget_tokens=4)
        assert (reply.reasoning, "Paris" in reply.content) == ("The capital of France", True)
        fields = {"tools": [capital], "tool_choice": "required", "reasoning_effort": "none"}
        ((name, arguments),) = (await proxy.chat(QUESTION, stream=stream, **fields)).calls
        assert (name, arguments["city"] in ("Paris", "Rome")) == ("capital", True)
    await proxy.until_metric("repairs_total", 2, kind="required_call")


async def test_a_prompt_that_it_would_cut_is_refused_even_before_the_model_is_loaded(lab, ollama):
    direct, proxy = await lab.client(ollama.url), await lab.proxy(ollama)
    history = [user("山川草木" * 80), assistant("Yes", reasoning_content="Hm"), user("And?")]
    assert "> 512 maximum" in (await proxy.chat(history, max_tokens=1)).error["message"]
    assert (await direct.chat(history, max_tokens=1)).usage["prompt_tokens"] < 100  # cut silently
    assert (await proxy.models())["sim:latest"]["context_length"] == 512
    assert (await proxy.chat(words(480), max_tokens=1)).usage["prompt_tokens"] > 480


async def test_its_own_api_gives_through_turnout_what_it_gives_directly(lab, ollama):
    direct, proxy = await lab.client(ollama.url), await lab.proxy(ollama)
    options = {"temperature": 2, "top_k": 1, "num_predict": 6}
    requests = {
        "chat": {"messages": [user("Tell a story")], "think": False, "options": options},
        "generate": {"prompt": "The capital of France is", "raw": True, "options": options},
    }

    async def said(client, route, stream):
        body = {"model": "sim", "stream": stream, **requests[route]}
        text = (await client.http.post(f"/api/{route}", json=body)).text
        lines = list(map(json.loads, text.splitlines()))
        pieces = (
            each["message"]["content"] if route == "chat" else each["response"] for each in lines
        )
        return "".join(pieces), lines[-1]["done_reason"], lines[-1]["eval_count"]

    for route, stream in product(requests, (False, True)):
        assert await said(proxy, route, stream) == await said(direct, route, stream)
    (listed,) = (await proxy.http.get("/api/tags")).json()["models"]
    assert (listed["details"]["family"], listed["details"]["quantization_level"]) == (
        "llama",
        "Q8_0",
    )


async def test_keep_alive_holds_for_later_requests_too(lab, ollama):
    direct, proxy = await lab.client(ollama.url), await lab.proxy(ollama)

    async def years_kept():
        models = (await direct.http.get("/api/ps")).json()["models"]
        return [int(each["expires_at"][:4]) - time.gmtime().tm_year for each in models]

    asked = {"model": "sim", "messages": [user("Hi")], "options": {"num_predict": 1}}
    await proxy.http.post("/api/chat", json=asked | {"keep_alive": -1})
    await proxy.chat(max_tokens=1)
    assert (await years_kept())[0] > 100
    await proxy.http.post("/api/chat", json=asked | {"keep_alive": 0})

    async def is_unloaded():
        return not await years_kept()

    await until(is_unloaded)


@pytest.mark.reads_ahead
async def test_reading_ahead_neither_loads_the_model_nor_changes_its_keep_alive(lab, ollama):
    proxy, direct = await lab.proxy(ollama), await lab.client(ollama.url)

    history = []

    async def loaded_after(**fields):
        history.append(user("Name a river."))
        reply = await proxy.chat(history, max_tokens=20, temperature=0, **fields)
        assert reply.reasoning
        history.append(assistant(reply.content))
        await proxy.until_read_ahead(60)
        return (await direct.http.get("/api/ps")).json()["models"]

    await loaded_after(keep_alive=-1)
    (model,) = await loaded_after()  # By now it is known that this client sends no thoughts back.
    assert model["expires_at"] > "2100"
    assert await proxy.metric("read_ahead_tokens_total") > 0
    before = await proxy.metric("read_ahead_tokens_total")
    await loaded_after(keep_alive=0)
    assert await proxy.metric("read_ahead_tokens_total") == before
