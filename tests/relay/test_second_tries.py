"""A call that the agent could not use is put right, or asked for again."""

import asyncio
import json

import pytest

from tests.support.client import events_in, tool, user
from tests.support.waiting import until
from tests.support.wire import DONE, chunk, failing, raw, whole

HEAT = tool("heat", room={"type": "string"}, to={"type": "integer", "maximum": 30})
HEAT["function"]["parameters"]["required"] = ["room", "to"]
TOOLS = [HEAT, tool("clock")]
HALL, LOFT = {"room": "hall", "to": 20}, {"room": "loft", "to": 18}
TOO_HOT = {"room": "hall", "to": 99}
both_ways = pytest.mark.parametrize("stream", [False, True])


def as_text(arguments, name="heat"):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>\n"


def constrained(*arguments):
    calls = [{"name": "heat", "arguments": each} for each in arguments]
    return json.dumps(calls[0] if len(calls) == 1 else calls)


def says(stream, *calls, content="", thought="", finish=None):
    """A stream gives its texts and arguments three characters at a time."""
    finish = finish or ("tool_calls" if calls else "stop")
    texts = [each if isinstance(each, str) else json.dumps(each) for each in calls]
    heads = [{"id": f"c{n}", "type": "function", "index": n} for n in range(len(calls))]
    if not stream:
        functions = ({"function": {"name": "heat", "arguments": text}} for text in texts)
        listed = list(map(dict.__or__, heads, functions))
        return whole(finish, content=content, reasoning_content=thought, tool_calls=listed)

    def pieces(text):
        return (text[at : at + 3] for at in range(0, len(text), 3))

    frames = [chunk(reasoning_content=piece) for piece in pieces(thought)]
    frames += (chunk(content=piece) for piece in pieces(content))
    for head, text in zip(heads, texts, strict=True):
        frames.append(chunk(tool_calls=[head | {"function": {"name": "heat"}}]))
        more = ({"index": head["index"], "function": {"arguments": p}} for p in pieces(text))
        frames += (chunk(tool_calls=[each]) for each in more)
    return raw(*frames, chunk(finish), DONE)


async def ask(lab, stream, *replies, engine="llamacpp", model=None, **fields):
    server, proxy = await lab.pair(engine, model=model)
    server.next_replies.extend(replies)
    reply = await proxy.chat(stream=stream, **{"tools": TOOLS} | fields)
    assert (reply.status, reply.error, len(server.next_replies)) == (200, None, 0)
    assert len(server.requests) == len(replies)
    reply.proxy, reply.sent = proxy, [each.body for each in server.requests]
    return reply


def heats(*arguments):
    return [("heat", each) for each in arguments]


@both_ways
async def test_a_valid_call_passes_letter_for_letter_with_one_request(lab, stream):
    text = '{ "to":20.0,\n"room": "h\\u0061ll%s"}' % ("!" * 20_000 * (not stream))
    reply = await ask(lab, stream, says(stream, text))
    fragments = [each for m in reply.messages() for each in m.get("tool_calls") or ()]
    assert "".join(each["function"]["arguments"] for each in fragments) == text
    assert (fragments[0]["id"], reply.finish) == ("c0", "tool_calls")
    assert await reply.proxy.metric("repairs_total") == 0


@both_ways
@pytest.mark.parametrize("is_text", [False, True])
async def test_values_in_quotes_get_their_types_with_one_request(lab, stream, is_text):
    quoted = {"room": "7", "to": "20"}
    first = says(stream, content=as_text(quoted)) if is_text else says(stream, quoted)
    reply = await ask(lab, stream, first)
    assert reply.calls == heats({"room": "7", "to": 20})
    assert await reply.proxy.metric("repairs_total", kind="argument_types") == 1


@both_ways
@pytest.mark.parametrize("engine", ["llamacpp", "vllm", "sglang", "ollama"])
async def test_an_invalid_call_is_constrained_after_the_same_prompt(lab, stream, engine):
    second = says(stream, content=constrained(HALL))
    reply = await ask(lab, stream, says(stream, TOO_HOT), second, engine=engine)
    assert (reply.calls, reply.content, reply.finish) == (heats(HALL), "", "tool_calls")
    first, again = reply.sent
    schema = again.pop("response_format")["json_schema"]["schema"]
    assert schema["properties"]["arguments"]["properties"] == {
        "room": {"enum": ["hall"]},
        "to": {"type": "integer", "maximum": 30},
    }
    assert (again["tools"], again["messages"][:1]) == (first["tools"], first["messages"])
    assert "maximum of 30" in again["messages"][2]["content"]


async def test_the_constraint_keeps_the_optional_arguments_that_were_right(lab):
    tools = [tool("heat", room={"type": "string"}, to={"maximum": 30}, fan={"type": "boolean"})]
    reply = await ask(lab, False, says(False, TOO_HOT), says(False, HALL), tools=tools)
    schema = reply.sent[1]["response_format"]["json_schema"]["schema"]
    assert schema["properties"]["arguments"]["required"] == ["room"]


@both_ways
async def test_an_engine_with_no_constraints_tells_the_model_what_was_wrong(lab, stream):
    replies = says(stream, TOO_HOT), says(stream, {"to": 20}), says(stream, HALL)
    reply = await ask(lab, stream, *replies, engine="llamacpp-python")
    assert reply.calls == heats(HALL)
    first, second, third = (each["messages"] for each in reply.sent)
    assert (second[:1], third[:3]) == (first, second)
    assert [each["role"] for each in third] == ["user", *["assistant", "tool"] * 2]
    assert "`to`: 99 is greater than the maximum of 30" in third[2]["content"]
    assert '"room" is a required property' in third[4]["content"]
    assert not any("response_format" in each for each in reply.sent)


@both_ways
async def test_after_two_more_tries_the_agent_gets_the_first_as_it_was(lab, stream):
    first = {"room": 5, "to": 99}
    reply = await ask(lab, stream, *(says(stream, each) for each in (first, {}, {"to": 1})))
    assert (reply.calls, reply.finish) == (heats(first), "tool_calls")
    assert await reply.proxy.metric("repairs_total") == 0
    assert await reply.proxy.metric("follow_ups_total", reason="invalid_call") == 2


@both_ways
@pytest.mark.parametrize("status", [400, 500])
async def test_a_refused_constraint_leads_to_telling_and_harms_no_backend(lab, stream, status):
    refusal = failing(status, "failed to parse grammar")
    reply = await ask(lab, stream, says(stream, TOO_HOT), refusal, says(stream, HALL))
    assert (reply.calls, "response_format" in reply.sent[2]) == (heats(HALL), False)
    assert not reply.proxy.backend().quirks
    assert await reply.proxy.metric("backend_up") == 1


@both_ways
async def test_a_second_try_that_breaks_leaves_the_first(lab, stream):
    reply = await ask(lab, stream, says(stream, TOO_HOT), raw(chunk(content='{"na')))
    assert (reply.calls, reply.content) == (heats(TOO_HOT), "")


@both_ways
@pytest.mark.parametrize("offered", [(HALL,), (LOFT, HALL), ({"room": "loft", "to": 19}, HALL)])
async def test_the_right_calls_of_a_run_are_kept_in_their_places(lab, stream, offered):
    reply = await ask(lab, stream, says(stream, TOO_HOT, LOFT), says(stream, *offered))
    assert reply.calls == heats(HALL, LOFT)
    assert [each["role"] for each in reply.sent[1]["messages"][1:]] == ["assistant", "tool", "tool"]


@both_ways
async def test_a_second_try_that_loses_a_call_does_not_count(lab, stream):
    too_hot = TOO_HOT, {"room": "loft", "to": 98}
    replies = says(stream, *too_hot), says(stream, content=constrained(LOFT)), says(stream, HALL)
    assert (await ask(lab, stream, *replies)).calls == heats(HALL, LOFT)


@both_ways
async def test_a_broken_call_before_a_good_one_that_is_much_like_it(lab, stream):
    alike = LOFT | {"to": 20}
    first = says(stream, content=as_text(HALL).replace("}}", "}") + as_text(alike))
    for second in (says(stream, HALL), says(stream, content=constrained(HALL, alike))):
        reply = await ask(lab, stream, first, second)
        assert (reply.content, reply.calls) == ("", heats(HALL, alike))
    schema = reply.sent[1]["response_format"]["json_schema"]["schema"]
    rooms = [s["properties"]["arguments"]["properties"]["room"] for s in schema["prefixItems"]]
    assert rooms == [{"type": "string"}, {"enum": ["loft"]}]


@both_ways
async def test_a_call_that_was_put_right_counts_even_if_another_never_is(lab, stream):
    hopeless = {"room": "loft", "to": 98}
    replies = (says(stream, *each) for each in ((TOO_HOT, hopeless), (HALL, hopeless), (hopeless,)))
    assert (await ask(lab, stream, *replies)).calls == heats(HALL, hopeless)


async def test_a_reply_that_a_filter_ended_is_not_pressed_for_a_call(lab):
    reply = await ask(
        lab, False, says(False, content="I", finish="content_filter"), tool_choice="required"
    )
    assert (reply.content, reply.finish) == ("I", "content_filter")


@both_ways
async def test_a_second_try_neither_adds_calls_nor_changes_the_tool(lab, stream):
    other = says(stream, content=as_text({}, "clock"))
    reply = await ask(lab, stream, says(stream, TOO_HOT), other, says(stream, LOFT, HALL))
    assert reply.calls == heats(HALL)


@both_ways
async def test_a_call_from_text_is_asked_for_as_one_from_the_engine_is(lab, stream):
    written = says(stream, content=as_text(TOO_HOT))
    _, told = (await ask(lab, stream, written, says(stream, HALL))).sent
    assert json.dumps(told["messages"][1]).count("hall") == 1


async def test_a_second_try_does_not_think_beyond_a_budget(lab):
    model = {"reasoning": {"budget": "9s"}}
    reply = await ask(
        lab, True, says(True, TOO_HOT), says(True, HALL), engine="ollama", model=model
    )
    assert reply.sent[1]["reasoning_effort"] == "none"


@both_ways
async def test_the_model_goes_on_from_its_thought_which_the_client_gets_once(lab, stream):
    second = says(stream, thought="Again.", content=constrained(HALL))
    reply = await ask(lab, stream, says(stream, TOO_HOT, thought="It is cold.\n"), second)
    assert (reply.reasoning, reply.calls) == ("It is cold.", heats(HALL))
    assert reply.sent[1]["messages"][1]["reasoning_content"] == "It is cold.\n"
    assert reply.sent[1]["continue_final_message"] == "content"  # So it cannot think again.


async def test_where_no_engine_goes_on_from_a_thought_it_is_shown_and_not_repeated(lab):
    replies = says(False, TOO_HOT, thought="It is cold."), says(False, HALL)
    again = (await ask(lab, False, *replies, engine="vllm")).sent[1]
    assert again["messages"][1]["reasoning"] == "It is cold."
    assert again["chat_template_kwargs"]["enable_thinking"] is False


@both_ways
@pytest.mark.parametrize(
    "written",
    [
        as_text(HALL).replace("}}", "}"),
        as_text(HALL).replace("20", "4*5"),
        as_text(HALL).replace('"', "'"),
        as_text(HALL).replace("}\n</tool_call>\n", ""),
        as_text(HALL).replace("}}", "}}}"),
        str({"name": "heat", "arguments": HALL}),
        '<tool_call>heat(room="hall", to=20)</tool_call>',
        '<tool_call>{"name": "heat", "room": "hall", "to": 20}</tool_call>',
        "<tool_call><function=heat><parameter=room>hall</function></tool_call>",
        '[TOOL_CALLS]heat[ARGS]{"room": hall, "to": 20}',
    ],
)
async def test_a_call_that_cannot_be_read_is_asked_for_again(lab, stream, written):
    first = says(stream, content=written)
    reply = await ask(lab, stream, first, says(stream, content=constrained(HALL)))
    assert (reply.calls, reply.content, reply.finish) == (heats(HALL), "", "tool_calls")


@both_ways
async def test_words_before_it_stay_and_so_does_all_of_it_if_nothing_helps(lab, stream):
    written = "I will do that.\n" + as_text(LOFT) + as_text(HALL).replace("}}", "}") + as_text({})
    first = says(stream, content=written.replace(as_text({}), as_text({}, "clock")))
    reply = await ask(lab, stream, first, says(stream, HALL))
    assert (reply.content, reply.calls) == ("I will do that.", [*heats(LOFT, HALL), ("clock", {})])
    written = "I will do that.\n" + as_text(HALL).replace("}}", "}")
    reply = await ask(lab, stream, *[says(stream, content=written)] * 3)
    assert (reply.content, reply.calls, reply.finish) == (written, [], "stop")


@both_ways
async def test_arguments_that_lack_their_end_are_asked_for_again_unless_the_limit_cut_them(
    lab, stream
):
    unfinished = '{"room": "hall", "to": 20'
    reply = await ask(lab, stream, says(stream, unfinished), says(stream, HALL))
    assert (reply.calls, reply.finish) == (heats(HALL), "tool_calls")
    assert (await ask(lab, stream, says(stream, unfinished, finish="length"))).finish == "length"
    text = as_text(HALL)[:45]
    reply = await ask(lab, stream, says(stream, content=text, finish="length"))
    assert (reply.content, reply.finish) == (text, "length")


@both_ways
@pytest.mark.parametrize("length", [11, 24, 45])
async def test_a_run_that_the_limit_cut_keeps_its_whole_calls_and_gets_the_rest(
    lab, stream, length
):
    cut = says(stream, content=as_text(LOFT) + as_text(HALL)[:length], finish="length")
    reply = await ask(lab, stream, cut, says(stream, content=constrained(HALL, LOFT | {"to": 1})))
    assert reply.calls == heats(LOFT, HALL, LOFT | {"to": 1})
    assert (reply.content, reply.finish) == ("", "tool_calls")
    looped = (as_text(LOFT) + as_text(HALL)) * 3 + as_text(LOFT)[:45]
    reply = await ask(lab, stream, says(stream, content=looped, finish="length"))
    assert (reply.content, reply.calls) == ("", heats(LOFT, HALL))


@both_ways
async def test_a_call_inside_the_argument_of_one_that_was_cut_is_never_made(lab, stream):
    inner = "<tool_call><function=clock></function></tool_call>"
    text = f"<tool_call><function=heat><parameter=room>\n{inner}\n<tool_call><fun"
    reply = await ask(lab, stream, says(stream, content=text, finish="length"))
    assert (reply.content, reply.calls) == (text, [])


BROKEN = as_text(HALL).replace("}}", "}")


@both_ways
@pytest.mark.parametrize(
    "answer",
    [
        "It is warm enough.",
        "I would use <tool_call> to call heat, but it is warm.",
        f"A broken call looks so:\n```\n{BROKEN}```",
        f"{BROKEN}That is how a call looks.",
        f"{as_text(HALL)}That is how a call looks.",
        'I could send <tool_call>{"name": "heat", "arguments": {...}} but you said no (twice)',
        "<function=heat> and then the room. But it is warm, so I will not.",
        f"[TOOL_CALLS]heat[ARGS]{json.dumps(HALL)}\nThat is how a call looks (roughly)",
        as_text(HALL).replace("</tool_call>", "") + "Shall I run this?",
        "For example:\n" + str({"name": "heat", "arguments": HALL}),
        str({"name": "heat", "description": "It heats."}),
        json.dumps({"name": "heat", "parameters": {"type": "object"}}),
        BROKEN.replace("heat", "cool"),
    ],
)
async def test_a_model_that_chose_to_answer_is_never_pressed(lab, stream, answer):
    reply = await ask(lab, stream, says(stream, content=answer))
    assert (reply.content, reply.calls) == (answer, [])


@both_ways
async def test_nor_is_one_that_answers_once_it_is_told(lab, stream):
    replies = says(stream, TOO_HOT), says(stream, content="That is too hot. How warm?")
    reply = await ask(lab, stream, *replies, engine="llamacpp-python")
    assert (reply.content, reply.calls) == ("", heats(TOO_HOT))


@both_ways
@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("required", ["heat", "clock"]),
        ({"type": "function", "function": {"name": "heat"}}, ["heat"]),
    ],
)
async def test_a_required_call_takes_the_place_of_prose(lab, stream, choice, names):
    replies = says(stream, content="It is warm."), says(stream, content=constrained(HALL))
    reply = await ask(lab, stream, *replies, tool_choice=choice)
    assert (reply.content, reply.calls, reply.finish) == ("", heats(HALL), "tool_calls")
    first, again = reply.sent
    assert (again["tools"], again["messages"]) == (first["tools"], first["messages"])
    schema = again["response_format"]["json_schema"]["schema"]
    assert [s["properties"]["name"]["enum"][0] for s in schema.get("anyOf", [schema])] == names
    assert await reply.proxy.metric("repairs_total", kind="required_call") == 1


@both_ways
async def test_prose_stays_beside_a_required_call_or_if_none_comes(lab, stream):
    reply = await ask(lab, stream, says(stream, HALL, content="At once."), tool_choice="required")
    assert (reply.content, reply.calls) == ("At once.", heats(HALL))
    replies = (says(stream, content=text, thought="Hm.\n") for text in ("It is warm.", "No", "No"))
    model = {"reasoning": "inline"}
    reply = await ask(lab, stream, *replies, model=model, tool_choice="required")
    assert (reply.content, reply.finish) == ("<think>Hm.</think>It is warm.", "stop")


@pytest.mark.parametrize(
    ("model", "fields"),
    [
        ({"repair": False}, {}),
        ({"repair": "argument_types"}, {}),
        ({"reasoning": "raw"}, {}),
        (None, {"max_tokens": 15}),
        (None, {"tools": [tool("clock")]}),
        (None, {"tools": [tool("heat", to={"$ref": "https://example.com/to.json"})]}),
    ],
)
async def test_where_it_is_not_asked_for_again(lab, model, fields):
    reply = await ask(lab, False, says(False, TOO_HOT), model=model, **fields)
    assert reply.calls == heats(TOO_HOT)


@pytest.mark.parametrize(
    ("repair", "is_held"), [(True, True), ({"argument_types": False, "invalid_call": "off"}, False)]
)
async def test_a_stream_holds_a_call_with_heartbeats_unless_those_repairs_are_off(
    lab, repair, is_held
):
    server, proxy = await lab.pair(model={"repair": repair}, config={"heartbeat": "20ms"})
    function = {"name": "heat", "arguments": '{"room": "hall", '}
    begun = chunk(tool_calls=[{"index": 0, "id": "c", "type": "function", "function": function}])
    rest = chunk(tool_calls=[{"index": 0, "function": {"arguments": '"to": 20}'}}])
    server.next_replies.append(raw(begun, go := asyncio.Event(), rest, chunk("tool_calls"), DONE))
    async with proxy.open_stream(tools=TOOLS) as response:
        lines = (line async for line in response.aiter_lines() if line)
        await until(lambda: server.active)
        early = [await anext(lines) for _ in range(8)]
        go.set()
        late = [line async for line in lines]
    assert ("hall" in "".join(early), "hall" in "".join(late)) == (not is_held, is_held)


async def test_a_stream_that_breaks_inside_a_held_call_is_simply_sent_again(lab):
    one, other = await lab.server(), await lab.server()
    proxy = await lab.proxy(one, other, model={"strategy": "ordered"})
    call = {"index": 0, "id": "c", "function": {"name": "heat", "arguments": '{"room": "lo'}}
    one.next_replies.append(raw(chunk(tool_calls=[call])))
    other.next_replies.append(says(True, HALL))
    assert (await proxy.chat(stream=True, tools=TOOLS)).calls == heats(HALL)


async def test_it_keeps_its_slot_while_others_wait(lab):
    server, proxy = await lab.pair(slots=1)
    message = {"content": as_text(TOO_HOT)}
    first = json.dumps({"choices": [{"message": message, "finish_reason": "stop"}]}).encode()
    held = raw(go := asyncio.Event(), first, content_type="application/json")
    server.next_replies.extend([held, says(False, HALL)])
    asking = asyncio.create_task(proxy.chat(tools=TOOLS))
    await until(lambda: server.active)
    waiting = asyncio.create_task(proxy.chat())
    await proxy.until_queued(1)
    go.set()
    assert ((await asking).calls, (await waiting).content) == (heats(HALL), "Paris.")


async def test_each_choice_has_its_own_tries(lab):
    server, proxy = await lab.pair()
    frames = (
        chunk("stop", content=as_text(each)).replace(b'"index": 0', b'"index": %d' % index)
        for index, each in enumerate((LOFT, TOO_HOT))
    )
    server.next_replies.extend([raw(*frames, DONE), says(True, HALL)])
    reply = await proxy.chat(stream=True, tools=TOOLS, n=2)
    calls = [[m["tool_calls"] for m in reply.messages(n) if "tool_calls" in m] for n in (0, 1)]
    assert [json.loads(call["function"]["arguments"]) for ((call,),) in calls] == [LOFT, HALL]


async def test_the_other_apis_see_only_the_call_that_counts(lab):
    server, proxy = await lab.pair()
    schema = HEAT["function"]["parameters"]
    requests = {
        "/v1/messages": {"max_tokens": 99, "tools": [{"name": "heat", "input_schema": schema}]},
        "/v1/responses": {"input": "Go", "tools": [{"type": "function", **HEAT["function"]}]},
        "/api/chat": {"tools": TOOLS},
    }
    for path, fields in requests.items():
        server.next_replies.extend([says(True, TOO_HOT | {"room": "sauna"}), says(True, HALL)])
        messages = {} if "input" in fields else {"messages": [user("Go")]}
        reply = await proxy.post(path, {"model": "sim", "stream": True, **messages, **fields})
        assert "hall" in reply.response.text and "sauna" not in reply.response.text
        assert path == "/api/chat" or events_in(reply.response.text)


async def test_the_log_the_timeline_and_the_metrics_say_what_it_cost(lab):
    def counted(text, tokens):
        choice = {"message": {"content": text}, "finish_reason": "stop"}
        usage = {"prompt_tokens": 50, "completion_tokens": tokens}
        reply = json.dumps({"choices": [choice], "usage": usage}).encode()
        return raw(reply, content_type="application/json")

    reply = await ask(lab, False, counted(as_text(TOO_HOT), 30), counted(constrained(HALL), 21))
    assert (reply.usage["prompt_tokens"], reply.usage["completion_tokens"]) == (50, 51)
    assert reply.headers["x-turnout-repaired"] == "call_in_text, invalid_call"
    proxy = reply.proxy
    await proxy.until_metric("follow_up_tokens_total", 21, reason="invalid_call")
    assert await proxy.metric("follow_up_seconds_total") > 0
    assert await proxy.metric("empty_replies_total") == 0
    story = (await proxy.http.get(f"/admin/requests/{reply.headers['x-request-id']}")).json()
    assert (story["follow_ups"], story["follow_up_tokens"]) == ("invalid_call", 21)
    assert "Asking again for a valid call" in story["timeline"][-1]["text"]
    notes = " ".join(story["notes"])
    assert "the client got the new call" in notes and "1 more request, 21 output tokens" in notes
