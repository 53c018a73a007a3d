"""Two Turnouts on a request's path do each piece of work once."""

import asyncio

import pytest

from proxy.simulator.model import Script
from tests.support.client import assistant, bearer, tool, user, words
from tests.support.waiting import until
from tests.support.wire import failing

STORY = Script("First I think it over.", "Then I tell the whole story.")
both_ways = pytest.mark.parametrize("stream", [False, True])


async def chain(lab, engine="llamacpp", script=None, at_the_back=None, front=(), **model):
    server = await lab.server(engine, script)
    back = await lab.proxy(server, model=at_the_back)
    return server, back, await lab.proxy(backends={"attic": back}, model=model, **dict(front))


async def test_it_is_recognised_with_its_models_facts(lab):
    server = await lab.server(window=4096, slots=3)
    back = await lab.proxy(server, model={"aliases": ["gpt-4o"], "capabilities": ["vision"]})
    front = await lab.proxy(back)
    assert front.backend().engine.name == "turnout"
    assert await front.models() == await back.models()
    first, second = (each.targets[0] for each in front.fleet.catalog.models.values())
    assert (first.slots, first.requests) == (3, second.requests)
    assert (await front.http.get("/admin/status")).json()["warnings"] == []


@both_ways
async def test_an_empty_reply_is_asked_for_again_only_once(lab, stream):
    alone_server, alone = await lab.pair("ollama", Script("Hm.", ""))
    server, back, front = await chain(lab, "ollama", Script("Hm.", ""))
    expected, reply = [await each.chat(stream=stream) for each in (alone, front)]
    assert (reply.content, reply.reasoning) == (expected.content, expected.reasoning)
    assert (len(server.requests), reply.usage) == (len(alone_server.requests), expected.usage)
    assert [await each.metric("follow_ups_total") for each in (back, front)] == [1, 0]
    totals = [(await each.usage())["rows"] for each in (back, front)]
    assert [[row["requests"] for row in rows] for rows in totals] == [[1], [1]]
    assert totals[0] == totals[1]


@both_ways
async def test_a_call_that_stays_invalid_gets_no_more_tries_than_with_one_turnout(lab, stream):
    script = Script(answer="", calls=[("heat", {"to": "warm"})])
    server, _, front = await chain(lab, script=script)
    reply = await front.chat(stream=stream, tools=[tool("heat", to={"type": "integer"})])
    assert (reply.calls, len(server.requests)) == (script.calls, 3)


async def test_the_machines_repairs_are_told_to_the_client_and_counted_there(lab):
    _, back, front = await chain(lab, script=Script(answer="", calls=[("heat", {"to": "20"})]))
    reply = await front.chat(tools=[tool("heat", to={"type": "integer"})])
    assert reply.calls == [("heat", {"to": 20})]
    assert reply.headers["x-turnout-repaired"] == "argument_types"
    assert [await each.metric("repairs_total") for each in (back, front)] == [1, 0]


async def test_what_the_front_switches_off_stays_off(lab):
    script = Script("Hm.", "", pressed_answer="Paris.")
    server, _, front = await chain(lab, script=script, reasoning={"on_empty": "keep"}, repair=False)
    assert ((await front.chat()).content, len(server.requests)) == ("", 1)
    server.script = Script(answer="", calls=[("heat", {"to": "20"})])
    reply = await front.chat(tools=[tool("heat", to={"type": "integer"})])
    assert reply.calls == [("heat", {"to": "20"})]


@both_ways
@pytest.mark.parametrize(("here", "there"), [(20, None), (20, 500), (500, 20), ("50ms", None)])
async def test_the_smaller_budget_holds(lab, stream, here, there):
    script = Script(words(400), "Never.", "Paris.", seconds_per_token=0.002)
    at_the_back = {"reasoning": {"budget": there}}
    server, _, front = await chain(lab, "ollama", script, at_the_back, reasoning={"budget": here})
    reply = await front.chat(stream=stream)
    assert (reply.content, len(server.requests)) == ("Paris.", 2)
    assert 0 < reply.reasoning.count("word") < 100


@both_ways
@pytest.mark.parametrize(
    ("here", "there"),
    [
        (None, "hide"),
        (None, "inline"),
        ("inline", "hide"),
        ("hide", "inline"),
        ("content", None),
        (None, "content"),
        (None, "raw"),
        ("off", None),
    ],
)
async def test_the_fronts_mode_holds_and_else_the_machines(lab, stream, here, there):
    _, alone = await lab.pair(script=STORY, model={"reasoning": here or there})
    _, _, front = await chain(lab, "llamacpp", STORY, {"reasoning": there}, reasoning=here)
    expected, reply = [await each.chat(stream=stream) for each in (alone, front)]
    assert (reply.reasoning, reply.content) == (expected.reasoning, expected.content)


async def test_the_machine_counts_the_prompt_and_the_front_keeps_a_lower_cap(lab):
    server = await lab.server(window=1000)
    back = await lab.proxy(server)
    models = {"sim": "a", "short": {"backends": "a", "context": 500}}
    front = await lab.proxy(back, models=models)
    long_words = " " + " ".join(["Donaudampfschiff"] * 300)  # The estimate makes too much of these.
    assert (await front.chat(long_words)).content == "Paris."
    expected, reply = [await each.chat(words(990)) for each in (back, front)]
    assert (reply.status, reply.error["message"]) == (400, expected.error["message"])
    assert (await front.chat(words(600), model="short")).error["code"] == "context_length_exceeded"
    expected, reply = [await each.chat(words(700), max_tokens=900) for each in (back, front)]
    assert reply.headers["x-turnout-context"] == expected.headers["x-turnout-context"]


@pytest.mark.parametrize(("engine", "at"), [("llamacpp", 3), ("llamacpp", 8), ("vllm", 8)])
async def test_a_stream_goes_on_from_the_same_word_when_a_machine_is_killed(lab, engine, at):
    first = await lab.server(script=Script(STORY.reasoning, STORY.answer, pause_at=at))
    machines = [await lab.proxy(first), await lab.proxy(await lab.server(engine, STORY))]
    await machines[1].chat()  # Its template is examined.
    front = await lab.proxy(*machines, model={"strategy": "ordered"})
    asking = asyncio.create_task(front.chat(stream=True))
    await front.until_metric("completion_tokens_total", at)
    machines[0].turnout.server.abort()
    reply = await asking
    assert (reply.reasoning, reply.content, reply.finish) == (STORY.reasoning, STORY.answer, "stop")
    assert reply.usage["completion_tokens"] == 13


@both_ways
async def test_an_answer_that_the_machine_has_passed_is_not_judged_again(lab, stream):
    script = Script("It may be so\n", "Wait, let me think again. Hmm, the user wants Paris.")
    _, back, front = await chain(lab, script=script)
    assert [(await each.chat(stream=stream)).content for each in (back, front)] == [
        script.answer
    ] * 2


async def killed_in_mid_thought(lab, second, at_the_back=None, **fields):
    first = await lab.server(script=Script(STORY.reasoning, STORY.answer, pause_at=3))
    machine = await lab.proxy(first, model=at_the_back)
    front = await lab.proxy(machine, second, model={"strategy": "ordered"})
    await front.fleet.catalog.models["sim"].targets[1].examined()
    asking = asyncio.create_task(front.chat(stream=True, **fields))
    await front.until_metric("completion_tokens_total", 3)
    machine.turnout.server.abort()
    return await asking


async def test_the_front_takes_over_the_mending_when_an_engine_of_its_own_goes_on(lab):
    silent = await lab.server(script=Script(STORY.reasoning, "", "Paris."))
    assert (await killed_in_mid_thought(lab, silent)).content == "Paris."
    calling = await lab.server(script=Script(STORY.reasoning, "", calls=[("heat", {"to": "20"})]))
    reply = await killed_in_mid_thought(lab, calling, tools=[tool("heat", to={"type": "integer"})])
    assert reply.calls == [("heat", {"to": 20})]


async def test_a_thought_that_a_machine_shows_inline_is_resumed_as_a_thought(lab):
    reply = await killed_in_mid_thought(
        lab, await lab.server(script=STORY), {"reasoning": "inline"}
    )
    assert reply.content == f"<think>{STORY.reasoning}</think>{STORY.answer}"


async def test_a_machine_may_cut_a_prompt_that_is_far_too_long(lab):
    back = await lab.proxy(
        await lab.server(window=1000), model={"context": {"overflow": "truncate"}}
    )
    history = [each(words(200)) for _ in range(10) for each in (user, assistant)] + [user("And?")]
    reply = await (await lab.proxy(back)).chat(history)
    assert (reply.content, "dropped_messages" in reply.headers["x-turnout-context"]) == (
        "Paris.",
        True,
    )


async def test_a_mistake_that_is_told_in_a_stream_is_not_tried_elsewhere(lab):
    first, second = await lab.server(), await lab.server()

    async def refuse_late(*call):
        await first.gate.wait()
        await failing(400, "`top_k` is wrong")(*call)

    first.next_replies.append(refuse_late)
    machines = [await lab.proxy(each, heartbeat="10ms") for each in (first, second)]
    front = await lab.proxy(*machines, model={"strategy": "ordered"})
    asking = asyncio.create_task(front.chat(stream=True))
    await until(lambda: front.backend().health.signs_of_life)
    first.gate.set()
    assert ((await asking).status, len(second.requests)) == (400, 0)


async def test_one_clients_prompt_does_not_reshape_anothers_behind_the_front(lab):
    clients = {name: f"key-of-{name}" for name in ("ann", "bob")}
    server, _, front = await chain(
        lab, at_the_back={"steady_prompt": True}, front={"clients": clients}
    )
    rules = "".join(f"Rule number {n} is to be kept at all times.\n" for n in range(60))
    for name, secret in (("ann", "apple"), ("bob", "pear"), ("bob", "plum")):
        system = {"role": "system", "content": f"The secret is {secret}.\n{rules}"}
        await front.chat([system, user(secret)], headers=bearer(clients[name]))
    moved = ["secret" not in each.body["messages"][0]["content"] for each in server.requests]
    assert moved == [False, False, True]


async def test_one_failing_model_does_not_take_the_machine_down(lab):
    good, bad = await lab.server(), await lab.server(models=["bad"])
    front = await lab.proxy(await lab.proxy(good, bad), poll="1h")
    for _ in range(2):
        bad.next_replies.append(failing(500, "it failed while loading weights"))
        assert "loading weights" in (await front.chat(model="bad")).error["message"]
    await bad.stop()
    assert [(await front.chat(model="bad")).status for _ in range(2)] == [503, 503]
    assert ((await front.chat()).content, front.backend().state) == ("Paris.", "up")


async def test_a_field_that_one_machines_engine_would_ignore_goes_to_another(lab):
    machines = [await lab.proxy(await lab.server(each)) for each in ("ollama", "vllm")]
    front = await lab.proxy(*machines, model={"strategy": "ordered"})
    assert (await front.chat(logit_bias={"1": 5})).backend == "b"
    assert (await front.chat(functions=[{"name": "f"}])).error["code"] == "unsupported_parameter"


async def test_the_fronts_clients_do_not_share_a_cache_behind_it(lab):
    clients = {name: f"key-of-{name}" for name in ("ann", "bob")}
    server, _, front = await chain(lab, "vllm", front={"clients": clients})
    for name in ("ann", "bob", "ann"):
        await front.chat(headers=bearer(clients[name]))
    ann, bob, again = (each.body["cache_salt"] for each in server.requests)
    assert ann == again != bob


async def test_one_id_leads_to_both_timelines(lab):
    server = await lab.server(script=Script("Hm.", "", "Paris."))
    back = await lab.proxy(server, admin_key="the-admin-key", clients={"front": "the-key"})
    attic = {"url": back.url, "api_key": "the-key"}
    front = await lab.proxy(backends={"attic": attic})
    reply = await front.chat()
    identity = reply.headers["x-request-id"]
    there = await back.http.get(f"/admin/requests/{identity}", headers=bearer("the-admin-key"))
    assert there.json()["client"] == "front"
    assert f"`turnout requests {identity}`" in await front.timeline_of(reply)
    await front.save(backends={"attic": attic | {"admin_key": "the-admin-key"}})
    assert "On attic: The model wrote only reasoning" in await front.timeline_of(reply)


async def test_a_wait_at_the_machine_is_shown_as_one(lab):
    server = await lab.server(script=Script(pause_at=0), slots=1)
    back = await lab.proxy(server)
    front = await lab.proxy(backends={"attic": back})
    own = asyncio.create_task(back.chat())
    await until(lambda: server.active)
    asking = asyncio.create_task(front.chat(stream=True))
    await until(lambda: any(each.claim.wait.queued > 0.05 for each in back.scheduler.waiting()))
    server.gate.set()
    reply, _ = await asyncio.gather(asking, own)
    found = (await front.http.get(f"/admin/requests/{reply.headers['x-request-id']}")).json()
    assert "attic has it wait its turn" in [each["text"] for each in found["timeline"]]


async def test_a_wish_that_is_not_one_is_refused(lab):
    _, proxy = await lab.pair()
    for header in ("soon", '{"on_empty": "auto"}', '{"budget_seconds": -1}'):
        assert (await proxy.chat(headers={"x-turnout-wishes": header})).status == 400
    reply = await proxy.chat(headers={"x-turnout-wishes": '{"resumes": true, "later": 1}'})
    assert reply.content == "Paris."
