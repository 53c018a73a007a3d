"""However an engine garbles a tool call, it leaves Turnout well formed."""

import asyncio
import json

import pytest

from proxy.simulator.model import Script
from tests.support.client import tool, user
from tests.support.waiting import until
from tests.support.wire import DONE, HANG, STOP, chunk, failing, frame, raw, whole

TOOLS = [tool("read_file", path={"type": "string"}), tool("clock")]
PATH = '{"path": "a"}'
QWEN = "<tool_call><function=read_file><parameter=path>7</parameter></function></tool_call>"
UNPARSED = "Failed to parse input at pos 12: </tool_call>"
both_ways = pytest.mark.parametrize("stream", [False, True])


def call(name="read_file", arguments=PATH, **fields):
    return {"function": {"name": name, "arguments": arguments}, **fields}


def sound(**changes):
    return call(**{"id": "c1", "type": "function", **changes})


def calling(stream, calls, finish):
    if not stream:
        return whole(finish, content="", tool_calls=calls)
    return raw(*(chunk(tool_calls=[each]) for each in calls), chunk(finish), DONE)


async def as_the_sdk_reads_it(proxy, stream):
    request = {"model": "sim", "messages": [user("Go")], "extra_body": {"tools": TOOLS}}
    if not stream:
        return (await proxy.sdk().chat.completions.create(**request)).choices[0]
    async with proxy.sdk().chat.completions.stream(**request) as events:
        return (await events.get_final_completion()).choices[0]


@both_ways
@pytest.mark.parametrize(
    ("calls", "finish", "expected", "repair"),
    [
        (
            [sound(), sound(arguments="{}")],
            "tool_calls",
            [("read_file", PATH), ("read_file", "{}")],
            "call_id",
        ),
        ([sound()], "stop", [("read_file", PATH)], "finish_reason"),
        ([call(), call("clock", "{}")], "tool_calls", None, "call_id"),
        (
            [sound(index=0), sound(index=1, name="clock", arguments="{}")],
            "tool_calls",
            None,
            "call_id",
        ),
        (
            [sound(name="read_file<|channel|>commentary")],
            "tool_calls",
            [("read_file", PATH)],
            "call_name",
        ),
        ([sound(name="functions.read_file")], "tool_calls", [("read_file", PATH)], "call_name"),
        ([sound(name="clock", arguments="")], "tool_calls", [("clock", "{}")], "call_arguments"),
        ([sound(name="clock", arguments=None)], "tool_calls", [("clock", "{}")], "call_arguments"),
        (
            [sound(arguments={"path": "a"})],
            "tool_calls",
            [("read_file", '{"path":"a"}')],
            "call_arguments",
        ),
        (
            [sound(arguments=json.dumps(PATH))],
            "tool_calls",
            [("read_file", PATH)],
            "call_arguments",
        ),
        ([sound(name="wipe")], "tool_calls", [("wipe", PATH)], None),
    ],
)
async def test_calls_are_made_well_formed(lab, stream, calls, finish, expected, repair):
    server, proxy = await lab.pair("vllm")
    server.next_replies.append(calling(stream, calls, finish))
    choice = await as_the_sdk_reads_it(proxy, stream)
    found, expected = choice.message.tool_calls, expected or [("read_file", PATH), ("clock", "{}")]
    assert [(each.function.name, each.function.arguments) for each in found] == expected
    assert len({each.id for each in found if each.id and each.type == "function"}) == len(found)
    assert choice.finish_reason == "tool_calls"
    await proxy.until_metric("requests_total", 1)
    counted = {s.labels["kind"] for s in await proxy.samples() if s.name == "turnout_repairs_total"}
    assert counted == {repair} - {None}


async def test_a_call_with_no_arguments_is_not_joined_to_the_next(lab):
    server, proxy = await lab.pair("ollama")
    server.next_replies.append(calling(True, [call("clock", "", index=0), call(index=0)], "stop"))
    calls = (await as_the_sdk_reads_it(proxy, stream=True)).message.tool_calls
    found = [(each.function.name, each.function.arguments) for each in calls]
    assert found == [("clock", "{}"), ("read_file", PATH)]


async def test_a_name_that_comes_in_pieces_is_cleaned_too(lab):
    server, proxy = await lab.pair("vllm")
    pieces = [{"name": "read"}, {"name": "_file<|chan"}, {"name": "nel|>x"}, {"arguments": PATH}]
    server.next_replies.append(calling(True, [{"index": 0, "function": f} for f in pieces], "stop"))
    assert (await proxy.chat(stream=True, tools=TOOLS)).calls == [("read_file", {"path": "a"})]


@both_ways
@pytest.mark.parametrize("finish", ["tool_calls", "stop", "length"])
async def test_a_call_that_was_cut_says_so_and_is_not_completed(lab, stream, finish):
    server, proxy = await lab.pair("vllm")
    server.next_replies.append(calling(stream, [sound(arguments='{"path": "d/d/')], finish))
    reply = await proxy.chat(stream=stream, tools=TOOLS, max_tokens=32)
    fragments = [each for message in reply.messages() for each in message.get("tool_calls", ())]
    assert "".join(each["function"]["arguments"] for each in fragments) == '{"path": "d/d/'
    assert reply.finish == "length"


async def test_a_call_that_was_cut_before_its_arguments_gets_none(lab):
    server, proxy = await lab.pair("vllm")
    usage = frame({"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 32}})
    opening = chunk(tool_calls=[sound(arguments="")])
    server.next_replies.append(raw(opening, chunk("tool_calls"), usage, DONE))
    reply = await proxy.chat(stream=True, tools=TOOLS, max_tokens=32)
    assert (reply.finish, "{}" in str(reply.messages()[:-1])) == ("length", False)


@both_ways
@pytest.mark.parametrize("model", [{"reasoning": "raw"}, {"repair": False}])
async def test_raw_and_no_repair_leave_the_reply_alone(lab, stream, model):
    server, proxy = await lab.pair("vllm", Script(answer=QWEN), model=model)
    server.next_replies.append(calling(stream, [sound(name="read_file<|channel|>")], "stop"))
    reply = await proxy.chat(stream=stream, tools=TOOLS)
    assert (reply.calls, reply.finish) == ([("read_file<|channel|>", {"path": "a"})], "stop")
    assert (await proxy.chat(stream=stream, tools=TOOLS)).content == QWEN


@both_ways
async def test_a_call_left_in_the_answer_becomes_real_unless_calls_are_forbidden(lab, stream):
    _, proxy = await lab.pair(script=Script(answer=f"Let me look.\n{QWEN}"))
    reply = await proxy.chat(stream=stream, tools=TOOLS)
    assert (reply.content, reply.finish) == ("Let me look.", "tool_calls")
    assert reply.calls == [("read_file", {"path": "7"})]
    assert stream or reply.headers["x-turnout-repaired"] == "call_in_text"
    reply = await proxy.chat(stream=stream, tools=TOOLS, tool_choice="none")
    assert (reply.content, reply.finish) == (f"Let me look.\n{QWEN}", "stop")


@pytest.mark.parametrize("is_text", [False, True])
async def test_the_other_apis_get_the_same_call(lab, is_text):
    server, proxy = await lab.pair("ollama", Script(answer=QWEN))
    garbled = calling(True, [call("read_file<|channel|>x", {"path": "7"})], "stop")
    server.next_replies.extend([] if is_text else [garbled] * 2)
    schema = TOOLS[0]["function"]["parameters"]
    async with proxy.anthropic().messages.stream(
        model="sim",
        max_tokens=99,
        messages=[user("Go")],
        tools=[{"name": "read_file", "input_schema": schema}],
    ) as events:
        message = await events.get_final_message()
    (use,) = message.content
    assert (use.name, use.input, message.stop_reason) == ("read_file", {"path": "7"}, "tool_use")
    tools = [{"type": "function", "name": "read_file", "parameters": schema}]
    async with proxy.sdk().responses.stream(model="sim", input="Go", tools=tools) as events:
        (item,) = (await events.get_final_response()).output
    assert (item.name, json.loads(item.arguments)) == ("read_file", {"path": "7"})
    assert use.id
    assert item.call_id


@both_ways
@pytest.mark.parametrize(("failures", "status", "requests"), [(1, 200, 2), (9, 502, 3)])
async def test_output_that_did_not_parse_is_asked_for_again(
    lab, stream, failures, status, requests
):
    server, proxy = await lab.pair()
    server.next_replies.extend([failing(500, UNPARSED)] * failures)
    reply = await proxy.chat(stream=stream, tools=TOOLS)
    assert (reply.status, len(server.requests)) == (status, requests)
    assert ("Paris" if status == 200 else UNPARSED) in reply.response.text
    assert await proxy.metric("backend_up") == 1


async def test_it_is_not_asked_for_again_once_the_client_has_a_call(lab):
    server, proxy = await lab.pair(model={"repair": "unparsed_output"})
    error = frame({"error": {"message": UNPARSED, "code": 500}})
    server.next_replies.append(raw(chunk(tool_calls=[sound(arguments='{"pa')]), error))
    reply = await proxy.chat(stream=True, tools=TOOLS)
    assert (UNPARSED in reply.error["message"], len(server.requests)) == (True, 1)


async def test_silence_while_a_call_is_written_outlasts_the_idle_limit(lab):
    server, proxy = await lab.pair("ollama", config={"timeouts": {"idle": "100ms"}})
    written, opening = asyncio.Event(), chunk(content="Writing it.")
    server.next_replies.append(raw(opening, written, chunk(tool_calls=[sound()]), STOP))
    with_tools = asyncio.create_task(proxy.chat(stream=True, tools=TOOLS))
    await until(lambda: server.requests)
    server.next_replies.append(raw(opening, HANG))
    assert "no further output" in (await proxy.chat(stream=True)).error["message"]
    written.set()
    assert (await with_tools).calls == [("read_file", {"path": "a"})]
