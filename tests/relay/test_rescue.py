import json

import pytest

from proxy.chat.rescue import CLOSING
from proxy.simulator.model import Script
from tests.support.client import assistant, tool, user, words
from tests.support.wire import DONE, STOP, as_json, chunk, failing, frame, raw, whole

ENGINES = ["llamacpp", "ollama", "vllm", "sglang", "openai"]
THOUGHT = "The gate code is 4."
SILENT = Script(THOUGHT, "", pressed_answer="Four.")
both_ways = pytest.mark.parametrize("stream", [False, True])


async def rescued(proxy):
    samples = await proxy.samples()
    return {s.labels["action"]: s.value for s in samples if "empty_replies" in s.name and s.value}


@both_ways
@pytest.mark.parametrize("engine", ENGINES)
async def test_one_follow_up_gets_the_answer_and_the_client_sees_one_reply(
    lab, engine, stream, caplog
):
    server, proxy = await lab.pair(engine, SILENT)
    reply = await proxy.chat(stream=stream)
    assert (reply.reasoning, reply.content, reply.finish) == (THOUGHT, "Four.", "stop")
    assert (reply.usage["prompt_tokens"], reply.usage["completion_tokens"]) == (6, 7 + 2)
    assert len({chunk["id"] for chunk in reply.chunks}) == 1
    _, follow_up = (request.body for request in server.requests)
    assert follow_up["messages"] == [user("Hello")]
    assert await rescued(proxy) == {"follow_up": 1}
    assert caplog.records[-1].fields["empty_reply"] == "follow_up"


@both_ways
async def test_thinking_that_used_up_the_limit_gets_the_limit_once_more(lab, stream):
    server, proxy = await lab.pair(script=Script(words(99), "", pressed_answer="Four."))
    reply = await proxy.chat(stream=stream, max_tokens=20)
    assert (reply.content, reply.finish, reply.usage["completion_tokens"]) == ("Four.", "stop", 22)
    assert server.requests[1].body["max_tokens"] == 20


@both_ways
@pytest.mark.parametrize(
    ("on_empty", "finish", "requests", "promoted"),
    [
        ("auto", "stop", 2, True),
        ("auto", "length", 3, False),
        ("promote", "stop", 1, True),
        ("promote", "length", 1, True),
        ("keep", "stop", 1, False),
    ],
)
async def test_policies_when_the_model_has_nothing_more(
    lab, stream, on_empty, finish, requests, promoted
):
    script = Script(words(20 if finish == "stop" else 99), "")
    server, proxy = await lab.pair(script=script, model={"reasoning": {"on_empty": on_empty}})
    reply = await proxy.chat(stream=stream, max_tokens=20)
    assert (reply.content, reply.finish) == (words(20).strip() if promoted else "", finish)
    assert bool(reply.reasoning) == (stream or not promoted)
    assert len(server.requests) == requests
    assert await rescued(proxy) == {"promote" if promoted else "keep": 1}


@both_ways
@pytest.mark.parametrize(
    ("mode", "reasoning", "content", "requests"),
    [
        ("separate", THOUGHT, "Four.", 2),
        ("hide", "", "Four.", 2),
        ("inline", "", f"<think>{THOUGHT}</think>Four.", 2),
        ("content", "", THOUGHT, 1),
        ("raw", THOUGHT, "", 1),
    ],
)
async def test_modes(lab, stream, mode, reasoning, content, requests):
    server, proxy = await lab.pair(script=SILENT)
    reply = await proxy.chat(headers={"x-turnout-reasoning": mode}, stream=stream)
    assert (reply.reasoning, reply.content, len(server.requests)) == (reasoning, content, requests)


async def test_each_key_comes_from_the_header_else_the_client_else_the_model(lab):
    clients = {"anonymous": {}, "h": {"api_key": "h", "reasoning": "inline"}}
    model = {"reasoning": {"mode": "hide", "field": "reasoning"}}
    _, proxy = await lab.pair(script=Script("R", "A"), model=model, config={"clients": clients})
    by_model = await proxy.chat()
    by_client = await proxy.chat(headers={"x-api-key": "h"})
    by_header = await proxy.chat(headers={"x-api-key": "h", "x-turnout-reasoning": "Separate"})
    assert [r.messages()[0] for r in (by_model, by_client, by_header)] == [
        assistant("A"),
        assistant("<think>R</think>A"),
        assistant("A", reasoning="R"),
    ]
    refused = await proxy.chat(headers={"x-turnout-reasoning": "loud"})
    assert (refused.status, "separate, hide" in refused.error["message"]) == (400, True)


@pytest.mark.parametrize("fields", [{"ignore_eos": True}, {"max_tokens": 15}])
async def test_probes_and_benchmarks_get_no_follow_up(lab, fields):
    server, proxy = await lab.pair(script=SILENT)
    assert ((await proxy.chat(**fields)).content, len(server.requests)) == (THOUGHT, 1)


@pytest.mark.parametrize(
    ("fields", "window"),
    [
        ({"tools": [tool("clock")], "tool_choice": "required"}, 9000),
        ({"grammar": "root ::= .*"}, 9000),
        ({}, 400),
    ],
)
async def test_it_asks_again_where_continuing_would_not_work(lab, fields, window):
    server, proxy = await lab.pair(script=Script(words(999), "", "Four."), window=window)
    assert (await proxy.chat(**fields)).content == "Four."
    again = server.requests[1].body
    assert (again["messages"], again["chat_template_kwargs"]["enable_thinking"]) == (
        [user("Hello")],
        False,
    )


@both_ways
@pytest.mark.parametrize("status", [400, 500])
async def test_a_follow_up_that_fails_never_costs_the_reply(lab, stream, status):
    server, proxy = await lab.pair(script=SILENT)
    first = (
        raw(chunk(reasoning_content=THOUGHT), STOP) if stream else whole(reasoning_content=THOUGHT)
    )
    server.next_replies.extend([first, failing(status, "no prefill")])
    reply = await proxy.chat(stream=stream)
    assert (reply.content, reply.finish, reply.error) == (THOUGHT, "stop", None)


@pytest.mark.parametrize("status", [400, 500])
async def test_a_cut_thought_is_continued_or_else_asked_again(lab, status):
    refusal = failing(status, "Assistant response prefill is incompatible with enable_thinking.")
    server, proxy = await lab.pair(script=SILENT)
    server.next_replies.extend([whole("length", reasoning_content=THOUGHT), refusal])
    assert (await proxy.chat()).content == "Four."
    _, continued, again = (request.body["messages"] for request in server.requests)
    assert (continued, again) == (
        [*again, assistant("", reasoning_content=THOUGHT + CLOSING)],
        [user("Hello")],
    )
    server.next_replies.append(whole("length", reasoning_content=THOUGHT))
    assert (await proxy.chat()).content == "Four."
    assert [each.body["messages"] for each in server.requests][3:] == [
        again,
        again,
    ]  # it is remembered


@both_ways
@pytest.mark.parametrize(
    ("reasoning", "content", "requests"),
    [('{"a": 1}', '{"a": 1}', 1), ('So: {"a": 1}.', '{"a": 1}', 2), ("No idea.", "", 2)],
)
async def test_prose_is_never_promoted_into_a_json_reply(lab, stream, reasoning, content, requests):
    server, proxy = await lab.pair(script=Script(reasoning, ""), model={"reasoning": "inline"})
    reply = await proxy.chat(stream=stream, response_format={"type": "json_object"})
    assert (reply.content, len(server.requests)) == (content, requests)


@both_ways
@pytest.mark.parametrize("engine", ["llamacpp", "vllm"])
async def test_empty_content_beside_a_tool_call_is_normal(lab, stream, engine):
    server, proxy = await lab.pair(engine, Script(THOUGHT, "", calls=[("clock", {"tz": "UTC"})]))
    reply = await proxy.chat(stream=stream, tools=[tool("clock")])
    assert (reply.content, reply.calls, reply.finish) == (
        "",
        [("clock", {"tz": "UTC"})],
        "tool_calls",
    )
    assert (len(server.requests), await rescued(proxy)) == (1, {})
    if not stream:
        assert reply.messages()[0]["content"] == {"llamacpp": "", "vllm": None}[engine]


@both_ways
async def test_a_call_trapped_in_the_reasoning_is_freed(lab, stream):
    script = Script("need time<tool_call><function=clock></function></tool_call>", "")
    server, proxy = await lab.pair(script=script, model={"reasoning": {"on_empty": "promote"}})
    reply = await proxy.chat(stream=stream, tools=[tool("clock")])
    assert (reply.reasoning, reply.content) == ("need time", "")
    assert (reply.calls, reply.finish, len(server.requests)) == ([("clock", {})], "tool_calls", 1)
    assert await rescued(proxy) == {"tool_call": 1}


@both_ways
async def test_each_empty_choice_gets_its_own_follow_up(lab, stream):
    server, proxy = await lab.pair(script=SILENT)
    reply = await proxy.chat(stream=stream, n=2)
    assert [reply.text("content", index) for index in (0, 1)] == ["Four."] * 2
    assert [request.body.get("n") for request in server.requests] == [2, None, None]
    assert reply.usage["completion_tokens"] == 2 * (7 + 2)


@both_ways
async def test_logprobs_arrive_once_each_and_in_order(lab, stream):
    server, proxy = await lab.pair()

    def part(text, finish=None):
        output = {"delta" if stream else "message": {"content": text}, "finish_reason": finish}
        return {"choices": [{"index": 0, **output, "logprobs": {"content": [{"token": text}]}}]}

    if stream:
        first = raw(frame(part("<th")), frame(part("ink>Hm", "stop")), DONE)
        server.next_replies.extend([first, raw(frame(part("Four.", "stop")), DONE)])
    else:
        server.next_replies.extend(as_json(part(text, "stop")) for text in ("<think>Hm", "Four."))
    reply = await proxy.chat(stream=stream, logprobs=True)
    tokens = [e["token"] for c in reply.choices() for e in c.get("logprobs", {}).get("content", ())]
    assert ("".join(tokens), reply.content) == ("<think>HmFour.", "Four.")


async def test_promoted_text_is_sent_in_small_deltas(lab):
    _, proxy = await lab.pair(script=Script(words(400), ""), model={"reasoning": "hide"})
    reply = await proxy.chat(stream=True)
    assert reply.content == words(400).strip()
    assert max(len(message.get("content", "")) for message in reply.messages()) <= 256


async def test_empty_deltas_flow_while_thinking_is_hidden(lab):
    script = Script(words(100_000), "", seconds_per_token=0.002)
    _, proxy = await lab.pair(
        script=script, model={"reasoning": "hide"}, config={"heartbeat": "50ms"}
    )
    async with proxy.open_stream() as response:
        lines = (line async for line in response.aiter_lines() if line)
        deltas = [json.loads((await anext(lines))[6:])["choices"][0]["delta"] for _ in range(3)]
    assert deltas == [{"role": "assistant"}, {}, {}]


async def test_both_field_names_and_mixed_chunks(lab):
    server, proxy = await lab.pair()
    both = chunk(reasoning="try 5", reasoning_content="try 5")
    server.next_replies.append(raw(both, chunk("stop", reasoning=", done.", content="Mar"), DONE))
    reply = await proxy.chat(stream=True)
    assert [(c["delta"], c["finish_reason"]) for c in reply.choices()] == [
        ({"role": "assistant", "reasoning_content": "try 5"}, None),
        ({"reasoning_content": ", done."}, None),
        ({"content": "Mar"}, None),
        ({}, "stop"),
    ]


async def test_a_stray_closing_marker_logs_one_hint(lab, caplog):
    _, proxy = await lab.pair(script=Script(answer="count the legs</think>Eight."))
    for _ in range(2):
        assert (await proxy.chat(stream=True)).content == "count the legs</think>Eight."
    assert caplog.text.count("set `reasoning: {opened: true}`") == 1


@both_ways
@pytest.mark.parametrize(
    ("script", "fields"),
    [
        (Script(answer="count the legs</think>Eight."), {}),
        (Script(answer="Eight."), {"reasoning_effort": "none"}),
        (Script("count the legs", "Eight."), {}),
        (Script(answer="Eight."), {"prompt": [user("Legs?"), assistant("It is ")]}),
    ],
)
async def test_opened_applies_only_where_the_block_can_be_open(lab, stream, script, fields):
    server, proxy = await lab.pair(script=script, model={"reasoning": {"opened": True}})
    reply = await proxy.chat(stream=stream, **fields)
    assert (reply.content.removeprefix("It is "), len(server.requests)) == ("Eight.", 1)
    assert await rescued(proxy) == {}


@both_ways
@pytest.mark.parametrize(
    ("follow_up", "content"),
    [
        ("</think>\nFour.", "Four."),
        ("Four.\n</think>", "Four."),
        ("<think>Again.</think>Four.", "Four."),
        ("</think>", THOUGHT),
        ("Four.\n<think", "Four."),
        ("I hope this helps! Let me know if you have any other questions.", THOUGHT),
        ("I hope this helps: it is four. Use it at the gate.", None),
        ("4", None),
        ("Thanksgiving is the code.", None),
        ("Thanks to the note, four.", None),
        ("Thank you for asking!", THOUGHT),
    ],
)
async def test_markers_and_sign_offs_are_no_answer(lab, stream, follow_up, content):
    _, proxy = await lab.pair(script=Script(THOUGHT, "", pressed_answer=follow_up))
    assert (await proxy.chat(stream=stream)).content.strip() == (content or follow_up)


async def test_a_sign_off_is_the_right_answer_to_thanks(lab):
    _, proxy = await lab.pair(script=Script("They thank me.", "", "You're welcome!"))
    assert (await proxy.chat("Thank you!")).content == "You're welcome!"


@both_ways
async def test_a_reply_with_nothing_at_all_is_empty_too(lab, stream):
    _, proxy = await lab.pair(script=Script("", "", pressed_answer="Four."))
    assert (await proxy.chat(stream=stream)).content == "Four."
    assert await rescued(proxy) == {"follow_up": 1}


@both_ways
async def test_a_backend_that_dies_in_the_follow_up_is_failed_over(lab, stream):
    dying, other = await lab.server(script=SILENT), await lab.server(script=SILENT)
    first = (
        raw(chunk(reasoning_content=THOUGHT), STOP) if stream else whole(reasoning_content=THOUGHT)
    )
    dying.next_replies.extend([first, raw(b": ping\n\n", cut_by=dying)])
    proxy = await lab.proxy(dying, other, model={"strategy": "ordered"})
    reply = await proxy.chat(stream=stream)
    assert (reply.reasoning, reply.content, reply.finish) == (THOUGHT, "Four.", "stop")
    assert (len(other.requests), await rescued(proxy)) == (1, {"follow_up": 1})


@pytest.mark.parametrize("second", ["more thought</think>Eight.", "Eight."])
async def test_a_follow_up_is_clean_whether_or_not_the_template_can_stop_thinking(lab, second):
    server, proxy = await lab.pair(model={"reasoning": {"opened": True}})
    server.next_replies.append(raw(chunk("length", content="long thought"), DONE))
    server.next_replies.append(raw(*(chunk(content=letter) for letter in second), STOP))
    reply = await proxy.chat(stream=True)
    assert (reply.reasoning, reply.content) == ("long thought", "Eight.")


async def test_markers_around_a_reasoning_field_are_not_promoted(lab):
    script = Script(f"<think>\n{THOUGHT}</think>", "")
    _, proxy = await lab.pair(script=script, model={"reasoning": {"on_empty": "promote"}})
    assert (await proxy.chat()).content == THOUGHT


async def test_a_trapped_call_is_typed_through_references(lab):
    markup = "<function=open><parameter=code>7</parameter></function>"
    declared = tool("open", code={"$ref": "#/$defs/Code"})
    loop = {"anyOf": [{"$ref": "#/$defs/Code"}, {"type": "string"}]}
    declared["function"]["parameters"]["$defs"] = {"Code": loop}
    _, proxy = await lab.pair(script=Script(markup, ""))
    assert (await proxy.chat(tools=[declared])).calls == [("open", {"code": "7"})]
