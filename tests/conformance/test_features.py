"""One suite for every engine. Each test's docstring names its row in docs/engines.md."""

import asyncio
import json
import re

import pytest

from proxy.engines.base import CannotSleep
from proxy.engines.detection import ENGINES
from tests.conformance.questions import COUNT, QUESTION, THOUGHT_OUT, TOOLS, shown, tool_history
from tests.conformance.subjects import WINDOW
from tests.support.client import assistant, user, words
from tests.support.histories import AWKWARD, calling, result
from tests.support.waiting import until
from tests.support.wire import raw

OFF = {"reasoning_effort": "none"}
CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}
both_ways = pytest.mark.parametrize("stream", [False, True])


def needs(ability):
    if not ability:
        pytest.skip("None")


def facts(subject):
    return ENGINES[subject.engine]


async def test_detection(proxy, subject):
    """Detection"""
    assert (proxy.backend().engine.name, proxy.backend().state) == (subject.engine, "up")


async def test_window(proxy, subject):
    """Reports its window"""
    needs(subject.engine != "llamacpp-python")
    assert (await proxy.models())["sim"]["context_length"] == WINDOW


async def test_counts(lab, engine, proxy, subject):
    """Exact counts"""
    needs(facts(subject).counts_tokens)
    tiny = await lab.proxy(engine, model={"context": 8})
    history = [user("Read 北京"), calling("c1", reasoning="Hm."), result("c1", "晴 ☀️")]
    for prompt, fields in (
        (QUESTION, {}),
        ("山川草木，春夏秋冬。" * 5, OFF),
        (QUESTION, {"tools": TOOLS}),
        (QUESTION, {"tools": TOOLS, "tool_choice": "none"}),
        (QUESTION, {"reasoning_effort": "low"}),
        ([user([{"type": "text", "text": QUESTION}] * 2)], {}),
        ([user(QUESTION), assistant("It is")], CONTINUE | OFF),
        ([*history, assistant("<think>So.</think>Sun."), user("Thanks")], {"tools": TOOLS}),
    ):
        refusal = (await tiny.chat(prompt, max_tokens=1, **fields)).error["message"]
        real = (await proxy.chat(prompt, max_tokens=1, **fields)).usage["prompt_tokens"]
        assert refusal.partition(" >")[0] == f"prompt is too long: {real} tokens", (prompt, fields)


@both_ways
async def test_limit(proxy, stream):
    """One token over the limit"""
    template = (await proxy.chat(words(1), max_tokens=1)).usage["prompt_tokens"] - 1
    statuses = {}
    for size in (WINDOW - 8, WINDOW - 2, WINDOW - 1, WINDOW, WINDOW + 1):
        reply = await proxy.chat(words(size - template), max_tokens=1, stream=stream)
        statuses[size] = reply.status
        if reply.error:
            assert reply.error["code"] == "context_length_exceeded", reply.error
        elif not stream:
            assert reply.usage["prompt_tokens"] == size
    assert (statuses[WINDOW - 8], statuses[WINDOW + 1]) == (200, 400)
    roomy = await proxy.chat(
        words(WINDOW - 200), max_tokens=65536, stream=stream, stop=["e", "."], **OFF
    )
    assert (roomy.status, roomy.error) == (200, None)


@both_ways
async def test_reasoning(lab, engine, subject, stream):
    """Reasoning apart from the answer"""
    history = "inline" if subject.engine == "llamacpp-python" else "keep"
    proxy = await lab.proxy(engine, model={"reasoning": {"history": history, "on_empty": "keep"}})
    turn = assistant("It is Paris.", reasoning_content=THOUGHT_OUT)
    reply = await proxy.chat(shown(turn), stream=stream, temperature=0, max_tokens=40)
    assert (reply.reasoning.strip(), reply.content) == (THOUGHT_OUT, "It is Paris.")


@both_ways
async def test_thinking_off(proxy, subject, stream):
    """Thinking off"""
    needs(subject.engine != "llamacpp-python")
    assert (await proxy.chat(QUESTION, stream=stream, max_tokens=4)).reasoning
    reply = await proxy.chat(QUESTION, stream=stream, max_tokens=12, **OFF)
    assert (reply.reasoning, "Paris" in reply.content) == ("", True)


@both_ways
@pytest.mark.parametrize("prompt", [QUESTION, COUNT])
async def test_rescue(direct, proxy, subject, stream, prompt):
    """The rescue"""
    needs(subject.engine != "llamacpp-python")
    fields = {"stream": stream, "temperature": 0, "max_tokens": 20, "stop": ["."]}
    unaided = await direct.chat(prompt, **fields)
    assert (unaided.status, unaided.content.strip()) == (200, "")
    reply = await proxy.chat(prompt, **fields)
    assert reply.reasoning and re.search(r"Paris|\d", reply.content)
    assert "think>" not in reply.content
    assert await proxy.metric("empty_replies_total", action="follow_up") == 1


@both_ways
async def test_tool_calls(proxy, subject, stream):
    """Tool calls"""
    needs(subject.engine != "llamacpp-python")
    reply = await proxy.chat(tool_history(), tools=TOOLS, stream=stream, max_tokens=60)
    assert (reply.calls, reply.finish) == ([("read_file", {"path": "a"})], "tool_calls")
    assert not reply.content.strip()
    assert not await proxy.metric("repairs_total", kind="call_in_text")


@both_ways
async def test_json_schema(proxy, stream):
    """JSON schema"""
    schema = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
    wanted = {"type": "json_schema", "json_schema": {"name": "capital", "schema": schema}}
    history = shown(assistant('{"city": "Paris"}'))
    reply = await proxy.chat(history, response_format=wanted, stream=stream, **OFF)
    assert reply.status == 200, reply.error
    assert json.loads(reply.content) == {"city": "Paris"}


async def test_template(proxy, subject):
    """Its template is examined"""
    needs(facts(subject).renders_prompts)
    (backend,) = (await proxy.http.get("/admin/models/sim")).json()["backends"]
    assert backend["template"]["has_thinking_switch"]
    assert {"tools", "calls", "results"}.isdisjoint(
        e["part"] for e in backend["template"]["leaves_out"]
    )


async def test_repairs(proxy):
    """The repairs"""
    requests = {name: {"prompt": messages} for name, messages in AWKWARD.items()} | {
        "no tools": {"tools": [], "tool_choice": "auto"},
        "stream options with no stream": {"stream_options": {"include_usage": True}},
        "a rare effort": {"reasoning_effort": "xhigh"},
    }
    replies = {name: await proxy.chat(**each, max_tokens=1) for name, each in requests.items()}
    assert {name: reply.error for name, reply in replies.items() if reply.status != 200} == {}


@both_ways
async def test_continuing(proxy, subject, stream):
    """Continuing a message"""
    needs(subject.engine != "llamacpp-python")
    begun = [user(QUESTION), assistant("The capital of France")]
    assert (await proxy.chat(begun, stream=stream, **CONTINUE, **OFF)).content.startswith(
        " is Paris"
    )


async def test_resuming(lab, engine, proxy, subject):
    """Resuming a broken stream"""
    needs(facts(subject).continues_answers)
    fields = {"stream": True, "temperature": 0, "max_tokens": 30, **OFF}
    whole = await proxy.chat(COUNT, **fields)
    dying = await lab.server(subject.engine, window=WINDOW)
    frames = whole.response.content.split(b"\n\n")[:6]
    dying.next_replies.append(raw(*(frame + b"\n\n" for frame in frames), cut_by=dying))
    both = await lab.proxy(dying, engine, model={"strategy": "ordered"})
    reply = await both.chat(COUNT, **fields)
    assert (reply.backend, reply.error, reply.reasoning) == ("a", None, "")
    assert reply.content[:20] == whole.content[:20]


async def test_lone_surrogates(proxy):
    """Lone surrogates"""
    for prompt in ("Half of \ud83d", words(WINDOW - 200) + "\ude00"):  # the second must be counted
        reply = await proxy.chat(prompt, max_tokens=1)
        assert reply.status == 200, reply.error


async def test_load(direct, proxy, subject):
    """Load metrics"""
    needs(facts(subject).load_metrics and not subject.simulated.get("is_router"))

    async def keep_busy(client):
        while True:
            assert (await client.chat(COUNT, max_tokens=100, temperature=0)).status == 200

    traffic = [asyncio.create_task(keep_busy(client)) for client in (direct, proxy)]
    try:
        await until(lambda: proxy.backend().others_load.running == 1, 20)
    finally:
        for task in traffic:
            task.cancel()


async def test_cancelling(engine, real, proxy, subject):
    """Cancelling"""
    before = len(real.program.output) if real else 0
    async with proxy.open_stream(COUNT, max_tokens=400, **OFF) as response:
        await anext(response.aiter_bytes())
    await proxy.until_metric("requests_in_flight", 0)
    assert (await proxy.chat(max_tokens=1)).status == 200
    if real:
        await until(lambda: re.search(subject.says_cancelled, real.program.output[before:]))
    else:
        await until(lambda: not engine.active)


async def test_probes(direct, proxy):
    """Probes leave replies whole"""
    for client in (proxy, direct):
        reply = await client.chat(COUNT, stream=True, max_tokens=60, temperature=0, **OFF)
        assert reply.finish in ("stop", "length"), reply.response.text


async def test_sleeping(real, proxy, subject):
    """Sleeping"""
    engine, peer = facts(subject), proxy.backend().peer
    needs(engine.sleep_flags)
    if real and subject.engine == "sglang":
        with pytest.raises(CannotSleep, match="start it with --enable-memory-saver"):
            await engine.prepare_to_sleep(peer)
        pytest.skip("Simulator")  # those flags need a GPU
    assert not await engine.is_asleep(peer, None)
    mark = await engine.prepare_to_sleep(peer)
    await engine.sleep(peer)
    assert await engine.is_asleep(peer, mark)
    await engine.wake(peer)
    assert not await engine.is_asleep(peer, None)
    assert (await proxy.chat(max_tokens=1)).status == 200
