"""A model that never stops."""

import pytest

from proxy.simulator.model import Script
from tests.support.client import tool
from tests.support.waiting import until
from tests.support.wire import HANG, chunk, raw

LINE = "Let me check.\n"
LOOP = LINE * 1200  # of 6,000 tokens


def endless(**delta):
    return raw(*[chunk(**delta) * 100] * 12, HANG)


async def test_a_loop_in_the_answer_is_cut_and_the_backend_is_freed(lab, caplog):
    server, proxy = await lab.pair("ollama", Script(answer=LOOP + "x", pause_at=5999))
    reply = await proxy.chat(stream=True)
    assert (reply.finish, reply.error, LOOP.startswith(reply.content)) == ("length", None, True)
    assert 2000 < reply.usage["completion_tokens"] < 4000
    await until(lambda: not server.active)
    assert await proxy.metric("loops_total", model="sim") == await proxy.metric("backend_up") == 1
    assert caplog.records[-1].fields["looped"]


@pytest.mark.parametrize("engine", ["llamacpp", "vllm"])
async def test_a_loop_in_the_thinking_is_rescued_without_the_loop(lab, engine):
    server, proxy = await lab.pair(engine)
    server.next_replies.append(endless(reasoning_content=LINE))
    reply = await proxy.chat(stream=True)
    assert (reply.content, reply.finish) == ("Paris.", "stop")
    assert "check" not in str(server.requests[1].body)


async def test_a_call_that_loops_is_not_run(lab):
    server, proxy = await lab.pair()
    opening = {"index": 0, "id": "c", "function": {"name": "f", "arguments": '{"text": "'}}
    more = chunk(tool_calls=[{"index": 0, "function": {"arguments": "Let me check. "}}])
    server.next_replies.append(raw(chunk(tool_calls=[opening]), more * 1200, HANG))
    assert (await proxy.chat(stream=True, tools=[tool("f")])).finish == "length"


async def test_a_plain_completion_is_cut_too(lab):
    _, proxy = await lab.pair(script=Script(answer=LOOP))
    reply = await proxy.post("/v1/completions", {"model": "sim", "prompt": "Go", "stream": True})
    assert (reply.finish, reply.frames[-1]) == ("length", "[DONE]")
    assert await proxy.metric("loops_total") == 1


@pytest.mark.parametrize(
    ("model", "fields"),
    [
        ({"loops": "keep"}, {}),
        ({"reasoning": "raw"}, {}),
        ({}, {"ignore_eos": True}),
        ({}, {"stream": False}),
    ],
)
async def test_repeats_that_are_wanted_pass(lab, model, fields):
    _, proxy = await lab.pair(script=Script(answer=LINE * 800), model=model)
    reply = await proxy.chat(**{"stream": True, **fields})
    assert (reply.content, reply.finish) == (LINE * 800, "stop")
