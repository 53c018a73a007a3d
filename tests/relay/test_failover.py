import asyncio
import json

import openai
import pytest

from proxy.relay.steps import MAX_FAILURES
from proxy.simulator.model import Script
from tests.support.client import tool
from tests.support.waiting import until
from tests.support.wire import DONE, Recording, chunk, failing, frame, raw

ORDERED = {"strategy": "ordered"}
STORY = Script("First I think it over.", "Then I tell the whole story.")


async def two(lab, first=STORY, second=STORY, engine="llamacpp", model=(), **config):
    a, b = await lab.server(script=first), await lab.server(engine, second)
    return a, b, await lab.proxy(a, b, model=ORDERED | dict(model), **config)


def dying(at, script=STORY):
    return Script(script.reasoning, script.answer, calls=script.calls, die_at=at)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("fault", ["dead", "500", "busy", "reset", "error frame", "loading"])
async def test_a_failure_before_any_output_goes_to_the_next_backend(lab, stream, fault):
    a, _, proxy = await two(lab, poll="1h")
    replies = {
        "500": failing(500, "CUDA out of memory"),
        "busy": failing(429, "slow down"),
        "reset": raw(chunk(role="assistant"), content_type="application/json", cut_by=a),
        "error frame": raw(frame({"error": {"message": "boom"}})),
        "loading": Recording("llamacpp/loading_chat").app(),
    }
    if fault == "dead":
        await a.stop()
    else:
        a.next_replies.append(replies[fault])
    reply = await proxy.chat(stream=stream)
    assert (reply.backend, reply.content) == ("b", STORY.answer)
    assert await proxy.metric("retries_total", backend="a") == 1


async def test_failover_stays_possible_after_heartbeats_and_hidden_thinking(lab):
    first = Script(STORY.reasoning, "never", pause_at=3, die_at=3)
    a, b, proxy = await two(
        lab, first, engine="openai", model={"reasoning": "hide"}, heartbeat="20ms"
    )
    async with proxy.open_stream() as response:
        a.gate.set()
        text = (await response.aread()).decode()
    assert "story" in text
    assert len(b.requests[0].body["messages"]) == 1


async def test_fallback_models_come_last_with_their_own_settings(lab):
    a, b, spare = await lab.server(), await lab.server(), await lab.server(models=["small"])
    models = {
        "sim": {"backends": ["a", "b"], "fallback": "small"},
        "small": {"backends": "c", "defaults": {"seed": 7}},
    }
    proxy = await lab.proxy(a, b, spare, models=models)
    for server in (a, b):
        server.next_replies.append(failing(500, "boom"))
    reply = await proxy.chat()
    assert (reply.backend, reply.chunks[0]["model"]) == ("c", "sim")
    assert (spare.requests[0].body["model"], spare.requests[0].body["seed"]) == ("small", 7)


async def test_attempts_are_bounded_and_the_last_message_reaches_the_client(lab):
    servers = [await lab.server() for _ in range(MAX_FAILURES + 2)]
    for server in servers:
        server.next_replies.append(failing(500, "the KV cache hit its context size"))
    reply = await (await lab.proxy(*servers)).chat()
    assert reply.status == 502
    assert "the KV cache hit its window size" in reply.error["message"]  # no overflow words
    assert sum(len(server.requests) for server in servers) == MAX_FAILURES


@pytest.mark.parametrize("framing", [b"data: %s\n\n", b"error: %s\n\n", b"%s"])
async def test_an_error_at_the_start_of_a_200_stream_is_a_real_status(lab, framing):
    a, b, proxy = await two(lab)
    error = {"code": 400, "message": "bad sampler"}
    payload = error if framing.startswith(b"error") else {"error": error}
    a.next_replies.append(raw(framing % json.dumps(payload).encode()))
    reply = await proxy.chat(stream=True)
    assert (reply.status, len(b.requests)) == (400, 0)
    assert "bad sampler" in reply.error["message"]


@pytest.mark.parametrize("ending", [b"", DONE, b'data: {"choi', "reset"])
async def test_a_stream_without_a_finish_reason_ends_in_an_error_event(lab, ending):
    server, proxy = await lab.pair()
    start = chunk(content="The three ste")
    server.next_replies.append(
        raw(start, cut_by=server) if ending == "reset" else raw(start, ending)
    )
    reply = await proxy.chat(stream=True)
    assert (reply.content, reply.finish, reply.error["code"]) == (
        "The three ste",
        None,
        "backend_failed",
    )
    assert "[DONE]" not in reply.frames
    assert await proxy.metric("requests_total", outcome="error") == 1


async def test_the_sdk_raises_on_a_broken_stream(lab):
    _, proxy = await lab.pair(script=dying(8))
    async with proxy.sdk() as sdk:
        with pytest.raises(openai.APIError, match="backend a failed"):
            async for _ in await sdk.chat.completions.create(**proxy.body(stream=True)):
                pass


@pytest.mark.parametrize("reset", [False, True])
async def test_a_finished_stream_without_done_gets_exactly_one(lab, reset):
    server, proxy = await lab.pair()
    server.next_replies.append(raw(chunk("stop", content="Yes"), cut_by=server if reset else None))
    reply = await proxy.chat(stream=True)
    assert (reply.content, reply.finish, reply.frames.count("[DONE]")) == ("Yes", "stop", 1)


@pytest.mark.parametrize("at", [1, 4, 6, 7, 12])
@pytest.mark.parametrize("mode", ["separate", "inline"])
async def test_a_reply_resumes_with_nothing_repeated_or_lost(lab, at, mode):
    _, b, proxy = await two(lab, dying(at), model={"reasoning": mode})
    reply = await proxy.chat(stream=True, max_tokens=100)
    expected = (STORY.reasoning, STORY.answer)
    if mode == "inline":
        expected = ("", f"<think>{STORY.reasoning}</think>{STORY.answer}")
    assert (reply.reasoning, reply.content) == expected
    assert (reply.finish, len({chunk["id"] for chunk in reply.chunks})) == ("stop", 1)
    assert reply.usage == {"prompt_tokens": 6, "completion_tokens": 13, "total_tokens": 19}
    assert b.requests[0].body["max_tokens"] == 100 - at


async def test_a_resumed_reply_keeps_the_output_limit(lab):
    _, _, proxy = await two(lab, dying(8))
    reply = await proxy.chat(stream=True, max_tokens=10)
    assert (reply.content, reply.finish) == ("Then I tell the", "length")


async def test_a_reply_survives_two_deaths(lab):
    servers = [await lab.server(script=script) for script in (dying(3), dying(5), STORY)]
    reply = await (await lab.proxy(*servers, model=ORDERED)).chat(stream=True)
    assert (reply.reasoning, reply.content) == (STORY.reasoning, STORY.answer)


async def test_a_follow_up_that_dies_in_its_answer_is_resumed(lab):
    silent = Script("Hm.", "", pressed_answer="It is Paris, of course.")
    _, _, proxy = await two(lab, Script(**{**vars(silent), "die_at": 3}), silent)
    reply = await proxy.chat(stream=True)
    assert (reply.reasoning, reply.content, reply.finish) == ("Hm.", silent.pressed_answer, "stop")


@pytest.mark.parametrize(
    ("engine", "resume", "at", "resumed"),
    [
        ("llamacpp", False, 8, False),
        ("vllm", False, 8, False),
        ("vllm", None, 8, True),
        ("sglang", None, 8, True),
        ("vllm", True, 3, False),  # it cannot go on in mid-thought
        ("ollama", True, 8, False),
    ],
)
async def test_resuming_is_on_wherever_an_engine_can(lab, engine, resume, at, resumed):
    _, b, proxy = await two(lab, dying(at), engine=engine, model={"resume": resume})
    reply = await proxy.chat(stream=True)
    assert (reply.content == STORY.answer, reply.error is None, bool(b.requests)) == (resumed,) * 3


@pytest.mark.parametrize(
    "fields",
    [
        {"n": 2},
        {"grammar": "root ::= .*"},
        {"response_format": {"type": "json_object"}},
        {"tools": [tool("clock")]},
    ],
)
async def test_no_resume_where_it_is_unsound(lab, fields):
    calls = [("clock", {"zone": "UTC"})] if "tools" in fields else []
    _, b, proxy = await two(
        lab, dying(8, Script(STORY.reasoning, "" if calls else "a b c d", calls=calls))
    )
    reply = await proxy.chat(stream=True, **fields)
    assert (reply.error["code"], len(b.requests)) == ("backend_failed", 0)


async def test_a_resume_waits_for_a_slot_and_never_changes_model(lab):
    a = await lab.server(script=dying(8))
    b = await lab.server(script=Script(**{**vars(STORY), "pause_at": 0}), slots=1)
    spare = await lab.server(models=["small"])
    models = {
        "sim": {"backends": ["a", "b"], "fallback": "small", **ORDERED},
        "small": "c",
        "only-b": "b",
    }
    proxy = await lab.proxy(a, b, spare, models=models)
    blocker = asyncio.create_task(proxy.chat(model="only-b"))
    await until(lambda: b.active)
    resumed = asyncio.create_task(proxy.chat(stream=True))
    await proxy.until_queued(1)
    b.gate.set()
    await blocker
    assert ((await resumed).content, len(spare.requests)) == (STORY.answer, 0)


async def test_a_death_between_two_choices_is_not_a_success(lab):
    server, proxy = await lab.pair()
    server.next_replies.append(raw(chunk(content="one"), chunk("stop"), cut_by=server))
    assert (await proxy.chat(stream=True, n=2)).error
    first = frame({"choices": [{"index": 0, "text": "one", "finish_reason": "stop"}]})
    server.next_replies.append(raw(first, cut_by=server))
    assert (await proxy.post("/v1/completions", {"prompt": ["a", "b"], "stream": True})).error


async def test_an_error_after_the_finish_adds_nothing(lab):
    a, b, proxy = await two(lab)
    a.next_replies.append(raw(chunk("stop", content="Done."), frame({"error": {"message": "x"}})))
    reply = await proxy.chat(stream=True)
    assert (reply.content, reply.error, len(b.requests)) == ("Done.", None, 0)


async def test_a_resumed_reply_counts_its_real_prompt(lab):
    _, _, proxy = await two(lab, dying(8))
    reply = await proxy.chat("山川草木 internationalization" * 50, stream=True)
    assert await proxy.metric("prompt_tokens_total") == reply.usage["prompt_tokens"]


async def test_a_retry_after_a_broken_follow_up_is_the_first_request_again(lab):
    a, b, proxy = await two(lab, second=Script("hm", "{}"), model={"reasoning": "hide"})
    a.next_replies.append(raw(chunk("stop", reasoning_content="thinking"), DONE))
    a.next_replies.append(raw(chunk(content="[1.5" + ", 2" * 200), cut_by=a))
    await proxy.chat(stream=True, response_format={"type": "json_object"})
    assert b.requests[0].body == a.requests[0].body


async def test_a_call_in_reasoning_that_breaks_off_is_not_handed_over(lab):
    server, proxy = await lab.pair(model={"reasoning": "inline"})
    thought = 'maybe <tool_call>{"name":"rm","arguments":{}}</tool_call>'
    server.next_replies.append(raw(chunk(reasoning_content=thought), cut_by=server))
    reply = await proxy.chat(stream=True, tools=[tool("rm")])
    assert (reply.content, reply.calls, bool(reply.error)) == ("<think>maybe</think>", [], True)
