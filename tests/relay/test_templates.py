"""Finding out what a template does, and making up for it."""

import asyncio
import json

import pytest

from proxy.fleet import templates
from proxy.simulator.model import Script
from tests.support.client import assistant, tool, user
from tests.support.histories import calling, lost_from, result, system
from tests.support.templates import chat_template, template_from
from tests.support.waiting import until
from tests.support.wire import HANG, failing, raw

ENGINES = ["llamacpp", "vllm", "sglang", "ollama"]
TOOLS = [tool("read_file", path={"type": "string", "description": "w9"})]
HISTORY = [
    *(system("w1"), user("w2"), calling("a", "b", arguments='{"path":"w3"}', text="w4")),
    *(result("b", "w6"), result("a", "w5")),
]
CALL = '<tool_call>\n{"name": "read_file", "arguments": {"path": "w3"}}\n</tool_call>'
both_ways = pytest.mark.parametrize("stream", [False, True])


def renderings(server):
    return [each for each in server.side_requests if "messages" in each.body]


def last_prompt(server):
    return server.template(server.requests[-1].body)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    "lacks", [["tools"], ["calls"], ["results"], ["tools", "calls", "results"]]
)
async def test_what_the_template_leaves_out_reaches_the_model_at_the_first_request(
    lab, engine, lacks
):
    template = chat_template(**dict.fromkeys(lacks, False))
    server, proxy = await lab.pair(engine, template=template)
    reply = await proxy.chat(HISTORY, tools=TOOLS)
    assert (reply.status, len(server.requests)) == (200, 1)
    assert not lost_from(last_prompt(server), [HISTORY, TOOLS])
    repair = "tools_in_prompt" if "tools" in lacks else "tools_as_text"
    assert reply.headers["x-turnout-repaired"] == repair
    assert "x-turnout-repaired" not in (await proxy.chat(HISTORY[:2])).headers


@pytest.mark.parametrize("engine", ENGINES)
async def test_a_whole_request_is_left_alone_and_the_template_is_examined_once(lab, engine):
    server, proxy = await lab.pair(engine, template=chat_template())
    await asyncio.gather(*(proxy.chat(HISTORY, tools=TOOLS, max_tokens=9) for _ in range(3)))
    examined = [json.dumps(each.body) for each in renderings(server)]
    once = [each for each in examined if '"role": "function"' in each]
    await proxy.chat(HISTORY, tools=TOOLS, max_tokens=9)
    assert (len(once), len(renderings(server))) == (1, len(examined))
    assert [each.body["messages"] for each in server.requests] == [HISTORY] * 4


async def test_calls_are_written_as_the_model_writes_them_with_results_in_their_order(lab):
    server, proxy = await lab.pair(template=chat_template(calls=False))
    await proxy.chat(HISTORY, tools=TOOLS)
    sent = server.requests[0].body
    assert sent["messages"][2:] == [assistant(f"w4\n\n{CALL}\n{CALL}"), HISTORY[4], HISTORY[3]]
    assert sent["tools"] == TOOLS


async def test_results_get_tags_where_they_would_pass_for_a_users_words(lab):
    text = (
        "{% for m in messages %}{{ m.role | replace('tool', 'user') }}: {{ m.content }}{% endfor %}"
    )
    server, proxy = await lab.pair(template=template_from("{{ tools }}" + text))
    await proxy.chat([user("Hi"), calling("a"), result("a", "4711")], tools=TOOLS)
    named = '{"name": "read_file", "content": "4711"}'
    assert server.requests[0].body["messages"][2] == user(
        f"<tool_response>\n{named}\n</tool_response>"
    )


@pytest.mark.parametrize(
    ("listing", "written"),
    [
        (
            "Respond with <|tool_call|>.",
            '<|tool_call|>[{"name": "read_file", "arguments": {"path": "a"}}]',
        ),
        ("List of tools: ", '<|tool_call_start|>[read_file(path="a")]<|tool_call_end|>'),
    ],
)
async def test_other_families_get_their_own_syntax(lab, listing, written):
    text = "{% if tools %}" + listing + "{{ tools }}{% endif %}"
    text += "{% for m in messages %}{{ m.role }}: {{ m.content or '' }}{% endfor %}"
    server, proxy = await lab.pair(template=template_from(text))
    await proxy.chat([user("Hi"), calling("a"), result("a", "A")], tools=TOOLS)
    assert server.requests[0].body["messages"][1] == assistant(written)


async def test_a_template_with_its_own_calls_is_shown_one_as_the_example(lab):
    call = "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments }}"
    text = "{% for m in messages %}{{ m.content or '' }}{% for c in m.tool_calls or [] %}"
    server, proxy = await lab.pair(
        template=template_from(text + call + "{% endfor %}\n{% endfor %}")
    )
    await proxy.chat(HISTORY, tools=TOOLS)
    sent = server.requests[0].body
    assert sent["messages"][0]["content"].endswith('[TOOL_CALLS]look_up[ARGS]{"query": "…"}')
    assert (sent["messages"][1:], sent["tools"]) == (HISTORY[1:], TOOLS)


@both_ways
async def test_a_call_is_read_back_where_the_tools_were_described(lab, stream):
    server, proxy = await lab.pair(script=Script(answer=CALL), template=chat_template(tools=False))
    choice = {"type": "function", "function": {"name": "read_file"}}
    reply = await proxy.chat(tools=[tool("clock"), *TOOLS], tool_choice=choice, stream=stream)
    assert (reply.calls, reply.content, reply.finish) == (
        [("read_file", {"path": "w3"})],
        "",
        "tool_calls",
    )
    prompt = last_prompt(server)
    assert ("You must call" in prompt, "clock" in prompt) == (True, False)
    assert {"tools", "tool_choice"}.isdisjoint(server.requests[0].body)


async def test_described_tools_count_against_the_window(lab):
    _, proxy = await lab.pair(template=chat_template(tools=False), window=600)
    large = [tool("read_file", path={"description": "word " * 700})]
    for _ in range(2):
        assert (await proxy.chat(tools=large)).error["code"] == "context_length_exceeded"


async def test_counting_includes_the_described_tools(lab):
    _, proxy = await lab.pair(template=chat_template(tools=False))
    body = proxy.body(tools=[{"name": "read_file", "input_schema": {}}])
    counted = (await proxy.post("/v1/messages/count_tokens", body)).response.json()
    reply = (await proxy.post("/v1/messages", body | {"max_tokens": 9})).response.json()
    assert counted["input_tokens"] == reply["usage"]["input_tokens"] > 50


async def test_a_server_that_refuses_tools_gets_them_in_the_prompt(lab):
    server, proxy = await lab.pair("openai", Script(answer=CALL))
    server.next_replies.append(failing(400, "library/tiny:latest does not support tools"))
    assert (await proxy.chat(tools=TOOLS)).calls == [("read_file", {"path": "w3"})]
    assert "tools" not in server.requests[1].body and "w9" in last_prompt(server)


async def test_repairs_can_be_ruled_out(lab):
    server, proxy = await lab.pair(template=chat_template(calls=False), model={"repair": False})
    await proxy.chat(HISTORY, tools=TOOLS)
    assert server.requests[0].body["messages"] == HISTORY


@pytest.mark.parametrize("engine", ["llamacpp", "ollama"])
async def test_nothing_is_woken_for_it(lab, engine):
    server, proxy = await lab.pair(engine, asleep=True)
    await proxy.post("/v1/messages/count_tokens", proxy.body())
    (backend,) = (await proxy.http.get("/admin/models/sim")).json()["backends"]
    probes = len(server.side_requests)
    await until(lambda: len(server.side_requests) > probes + 6)
    assert (server.asleep, renderings(server), backend["template"]) == (True, [], None)


@pytest.mark.parametrize(
    "answer", [failing(404, "No."), failing(500, "No."), raw(b"[]"), raw(HANG)]
)
async def test_a_failure_to_find_out_costs_nothing_else(lab, answer, monkeypatch):
    monkeypatch.setattr(templates, "_RENDER_TIMEOUT", 0.05)
    monkeypatch.setattr(templates, "_FIRST_PAUSE", 600)
    server, proxy = await lab.pair()
    server.replaced_routes["/apply-template"] = answer
    for _ in range(3):
        assert (await proxy.chat(HISTORY, tools=TOOLS, max_tokens=9)).content == "Paris."
    assert (len(renderings(server)) <= 2, await proxy.metric("backend_up")) == (True, 1)


async def test_it_is_tried_again_after_a_passing_failure(lab, monkeypatch):
    monkeypatch.setattr(templates, "_FIRST_PAUSE", 0)
    server, proxy = await lab.pair(template=chat_template(tools=False))
    server.replaced_routes["/apply-template"] = failing(503, "Busy.")
    await proxy.chat(max_tokens=9)
    server.replaced_routes.clear()

    async def is_repaired():
        return "x-turnout-repaired" in (await proxy.chat(tools=TOOLS)).headers

    await until(is_repaired)


async def test_errors_in_the_middle_are_not_taken_for_facts(lab):
    server, proxy = await lab.pair()

    def fails_after_one(body):
        server.replaced_routes["/apply-template"] = failing(500, "Out of memory.")
        return chat_template()(body)

    server.template = fails_after_one
    assert (await proxy.chat(max_tokens=9)).status == 200
    assert (await proxy.http.get("/admin/models/sim")).json()["backends"][0]["template"] is None


async def test_a_server_that_comes_back_with_another_template_is_examined_again(lab):
    server, proxy = await lab.pair(template=chat_template(tools=False))
    assert "x-turnout-repaired" in (await proxy.chat(tools=TOOLS)).headers
    await server.stop()
    await proxy.until_metric("backend_up", 0)
    server.template = chat_template()
    await server.start()
    await proxy.until_metric("backend_up", 1)
    assert "x-turnout-repaired" not in (await proxy.chat(tools=TOOLS)).headers


@both_ways
@pytest.mark.parametrize("engine", ENGINES)
async def test_an_opened_thought_needs_no_setting(lab, engine, stream):
    script = Script("", "count the legs</think>Eight.", pressed_answer="Eight.")
    server, proxy = await lab.pair(engine, script, template=chat_template(opens=True))
    reply = await proxy.chat(stream=stream)
    assert (reply.reasoning, reply.content) == ("count the legs", "Eight.")
    reply = await proxy.chat(stream=stream, reasoning_effort="none")
    assert (reply.reasoning, reply.content, len(server.requests)) == ("", "Eight.", 2)


@pytest.mark.parametrize(
    ("model", "fields"),
    [
        ({"reasoning": {"opened": False}}, {}),
        ({}, {"grammar": "root ::= .*"}),
        ({}, {"include_reasoning": False}),
        ({}, {"prompt": "Legs? /no_think"}),
    ],
)
async def test_an_answer_is_not_taken_for_an_opened_thought(lab, model, fields):
    template = chat_template(opens=True)
    server, proxy = await lab.pair(script=Script("", "Eight."), template=template, model=model)
    reply = await proxy.chat(**fields)
    assert (reply.reasoning, reply.content, len(server.requests)) == ("", "Eight.", 1)


async def test_a_server_that_splits_may_send_an_answer_with_no_thought(lab):
    server, proxy = await lab.pair(
        script=Script("Hm.", "Eight."), template=chat_template(opens=True)
    )
    await proxy.chat()
    server.script = Script("", "Eight.")
    assert ((await proxy.chat()).content, len(server.requests)) == ("Eight.", 2)


async def test_a_server_that_shows_no_template_teaches_it_by_a_reply(lab):
    server, proxy = await lab.pair("openai", Script("", "Count them.\n</think>\n\nEight."))
    await proxy.chat()
    reply = await proxy.chat(stream=True)
    assert (reply.reasoning, reply.content) == ("Count them.", "Eight.")
    server.script = Script("", "Six.")
    assert [(await proxy.chat()).content for _ in range(2)] == ["Six."] * 2
    assert len(server.requests) == 2 + 2 + 1  # Only the first of them needed a follow-up.
