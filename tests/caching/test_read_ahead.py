import asyncio
import random

import pytest

from proxy.caching.unread_text import common_length, end_of_step
from proxy.simulator.model import Script
from tests.support.client import assistant, bearer, tool, user, words
from tests.support.templates import template_from
from tests.support.waiting import until
from tests.support.wire import HANG, as_json, failing, raw

pytestmark = pytest.mark.reads_ahead
TEMPLATE = """{% for m in messages %}{{ m.role }}:
{%- if m.reasoning_content and (KEEPS or 'user' not in messages[loop.index:]|map(attribute='role'))
%}{{ m.reasoning_content }}{% endif %}{{ m.content or '' }}
{% endfor %}assistant:"""
DROPS, KEEPS = (template_from(TEMPLATE.replace("KEEPS", each)) for each in ("false", "true"))
ANSWER = words(400).strip()
THINKS = Script("I think.", ANSWER)
QUESTION = [user(words(300))]


def pair(lab, engine="llamacpp", script=THINKS, template=DROPS, **settings):
    return lab.pair(engine, script, template=template, keeps_last_prompt=True, **settings)


def steps(server):
    return [each.body["prompt"] for each in server.side_requests if each.path == "/completion"]


def next_turn(history, **fields):
    return [*history, assistant(ANSWER, **fields), user("And then?")]


def unread(reply):
    return reply.usage["prompt_tokens"] - reply.usage["prompt_tokens_details"]["cached_tokens"]


def hold_the_steps(server):
    server.replaced_routes["/completion"] = raw(
        gate := asyncio.Event(), b'{"timings": {"cache_n": 999}}', content_type="application/json"
    )
    return gate


@pytest.mark.parametrize("stream", [False, True])
async def test_the_next_turn_reads_only_its_new_words(lab, stream):
    server, proxy = await pair(lab)
    await proxy.chat(QUESTION, stream=stream)
    await proxy.until_read_ahead()
    reply = await proxy.chat(next_turn(QUESTION, reasoning_content="I think."), stream=stream)
    assert unread(reply) < 10
    assert "tokens had been read ahead" in await proxy.timeline_of(reply)
    assert await proxy.metric("read_ahead_tokens_total") >= 400
    assert len(server.requests) == 2


@pytest.mark.parametrize("engine", ["vllm", "sglang", "ollama"])
async def test_other_engines_get_one_request_for_one_token(lab, engine):
    server, proxy = await pair(lab, engine)
    await proxy.chat(QUESTION, stream=True, max_tokens=999)
    await proxy.until_read_ahead()
    _, ahead = (each.body for each in server.requests)
    assert (ahead["max_tokens"], ahead["stream"]) == (1, False)
    assert [each["content"] for each in ahead["messages"][:2]] == [QUESTION[0]["content"], ANSWER]


@pytest.mark.parametrize(
    ("settings", "fields"),
    [
        ({"model": {"read_ahead": False}}, {}),
        ({"template": KEEPS}, {}),
        ({"script": Script(answer=ANSWER)}, {}),
        ({"script": Script("I think.", "", calls=[("look", {})])}, {"tools": [tool("look")]}),
        ({}, {"cache_prompt": False}),
        ({}, {"keep_alive": 0}),
        ({"engine": "llamacpp-python"}, {}),
    ],
)
async def test_nothing_is_read_where_it_would_not_help(lab, settings, fields):
    server, proxy = await pair(lab, **settings)
    assert (await proxy.chat(QUESTION, **fields)).status == 200
    await proxy.until_read_ahead()
    assert (steps(server), len(server.requests)) == ([], 1)


@pytest.mark.parametrize("thought", ["I think. ", " I think.", "I think.\n"])
async def test_a_template_that_only_trims_the_thought_has_changed_it(lab, thought):
    server, proxy = await pair(lab, script=Script(thought, ANSWER), template=KEEPS)
    await proxy.chat(QUESTION)
    await proxy.until_read_ahead()
    assert f"I think.{ANSWER}" in steps(server)[-1]


async def test_a_rescued_reply_is_read_though_the_template_keeps_thoughts(lab):
    script = Script("I think.", "", pressed_answer=ANSWER)
    server, proxy = await pair(lab, script=script, template=KEEPS)
    assert (await proxy.chat(QUESTION)).content == ANSWER
    await proxy.until_read_ahead()
    assert f"I think.{ANSWER}" in steps(server)[-1]


@pytest.mark.parametrize("thought", [{}, {"reasoning_content": "I think."}])
async def test_a_tool_loop_shows_before_the_first_turn_whether_thoughts_come_back(lab, thought):
    server, proxy = await pair(
        lab, script=Script("I think.", "", calls=[("look", {})]), template=KEEPS
    )
    tools = [tool("look")]
    calls = (await proxy.chat(QUESTION, tools=tools)).messages()[0]["tool_calls"]
    server.script = THINKS
    result = {"role": "tool", "tool_call_id": calls[0]["id"], "content": "Nothing."}
    history = [*QUESTION, assistant("", tool_calls=calls, **thought), result]
    await proxy.chat(history, tools=tools)
    await proxy.until_read_ahead()
    assert bool(steps(server)) == (not thought)


async def test_it_learns_that_a_client_sends_no_thoughts_back(lab):
    _, proxy = await pair(lab, template=KEEPS)
    await proxy.chat(QUESTION)
    await proxy.chat(history := next_turn(QUESTION))
    await proxy.until_read_ahead()
    assert unread(await proxy.chat(next_turn(history))) < 10


async def test_it_counts_against_no_limit_and_is_no_use_of_the_server(lab):
    clients = {"ann": {"api_key": "KEY", "limits": {"requests": "2/day"}}}
    server, proxy = await pair(lab, config={"clients": clients})
    first = await proxy.chat(QUESTION, bearer("KEY"))
    last_used = proxy.backend().last_used
    await proxy.until_read_ahead()
    assert steps(server)
    assert proxy.backend().last_used == last_used
    assert await proxy.metric("prompt_tokens_total") == first.usage["prompt_tokens"]
    assert (await proxy.chat(next_turn(QUESTION), bearer("KEY"))).status == 200


@pytest.mark.parametrize("how", ["llamacpp", "router", "ollama"])
async def test_a_model_that_was_unloaded_meanwhile_is_not_woken(lab, how):
    engine, is_router = ("llamacpp", True) if how == "router" else (how, False)
    server, proxy = await pair(lab, engine, is_router=is_router, config={"poll": "1h"})
    await proxy.chat(QUESTION)
    server.asleep, server.unloaded = not is_router, {"sim"} if is_router else set()
    await proxy.until_read_ahead()
    assert server.asleep or server.unloaded


async def test_its_own_next_turn_waits_for_the_step_and_no_other_follows(lab):
    server, proxy = await pair(lab)
    gate = hold_the_steps(server)
    await proxy.chat(QUESTION)
    await until(lambda: steps(server))
    asking = asyncio.create_task(proxy.chat(next_turn(QUESTION), max_tokens=1))
    await until(lambda: proxy.backend().in_flight)
    assert len(server.requests) == 1
    server.script = Script(answer="")
    gate.set()
    assert (await asking).status == 200
    await proxy.until_read_ahead()
    assert len(steps(server)) == 1


async def test_a_step_that_hangs_does_not_hold_up_another_conversation(lab):
    server, proxy = await pair(lab)
    hold_the_steps(server)
    await proxy.chat(QUESTION, session := {"x-session-id": "one"})
    await until(lambda: steps(server))
    assert (await proxy.chat("Something else", session)).status == 200


async def test_an_image_that_is_only_a_link_is_not_fetched_again(lab):
    server, proxy = await pair(lab, "vllm", template=lambda body: str(body["messages"]))
    image = {"type": "image_url", "image_url": {"url": f"{server.url}/river.png"}}
    await proxy.chat([user([image, {"type": "text", "text": "What?"}])])
    await proxy.until_read_ahead()
    assert len(server.requests) == 1


async def test_it_stops_on_a_server_that_keeps_nothing(lab):
    server, proxy = await pair(lab)
    server.replaced_routes["/completion"] = as_json({"timings": {"cache_n": 0, "prompt_n": 999}})
    for history in ([user("Hi")], next_turn([user("Hi")])):
        await proxy.chat(history)
        await proxy.until_read_ahead()
        assert len(steps(server)) == 2


async def test_it_is_not_taken_for_another_caller_and_ends_when_the_server_leaves(lab):
    server, proxy = await pair(lab, "vllm")
    await proxy.chat(QUESTION)
    server.next_replies.append(raw(HANG))
    await until(lambda: server.active)
    await proxy.fleet.probe_afresh(proxy.backend())
    assert proxy.backend().others_load.running == 0
    server.loading = True
    await until(lambda: not server.active)


async def test_a_request_closes_the_reading_of_an_engine_that_can_be_interrupted(lab):
    server, proxy = await pair(lab, "vllm")
    await proxy.chat(QUESTION)
    server.next_replies.append(raw(HANG))
    await until(lambda: server.active)
    server.script = Script(answer="")
    assert (await proxy.chat(next_turn(QUESTION))).status == 200
    await until(lambda: not server.active)


@pytest.mark.parametrize(("slots", "goes_on"), [(1, False), (2, True)])
async def test_after_a_side_request_it_goes_on_only_if_that_pushes_nobody_out(lab, slots, goes_on):
    server, proxy = await pair(lab, slots=slots)
    server.script = lambda body: Script(answer="A title.") if "title" in str(body) else THINKS
    gate = hold_the_steps(server)
    await proxy.chat("Hi")
    await until(lambda: steps(server))
    asking = asyncio.create_task(proxy.chat("Give this a title."))
    await until(lambda: proxy.backend().in_flight)
    gate.set()
    await asking
    await proxy.until_read_ahead()
    assert steps(server)[-1].endswith("user:") is goes_on


async def test_it_stops_for_a_caller_that_never_comes_back_until_it_does(lab):
    server, proxy = await pair(lab)

    async def is_read_ahead(history, program="batch"):
        server.side_requests.clear()
        await proxy.chat(history, {"user-agent": program})
        await proxy.until_read_ahead()
        return bool(steps(server))

    questions = [[user(f"{n}{words(300)}")] for n in range(6)]
    assert [await is_read_ahead(each) for each in questions] == [True] * 5 + [False]
    assert await is_read_ahead(QUESTION, "another program")
    assert await is_read_ahead(next_turn(questions[-1]))


@pytest.mark.parametrize("answer", [failing(500, "No."), as_json([]), as_json({"timings": 7})])
async def test_a_failure_costs_nothing(lab, answer):
    server, proxy = await pair(lab)
    server.replaced_routes["/completion"] = answer
    await proxy.chat(QUESTION)
    await proxy.until_read_ahead()
    assert steps(server)
    assert (await proxy.chat(next_turn(QUESTION))).status == 200


def test_steps_always_advance_and_end_between_words():
    chance = random.Random(1)
    for _ in range(200):
        text = "".join(chance.choices(["word ", "字", "\n", "12 "], k=chance.randrange(1, 300)))
        start = chance.randrange(len(text))
        assert start < end_of_step(text, start, 16) <= len(text)
        assert common_length(text, text[:start] + "!") == start
    assert end_of_step("word " * 99, 0, 12) == 14
