import json

import anthropic
import pytest
from anthropic.types import Message, ModelInfo, RawMessageStreamEvent
from pydantic import TypeAdapter

from proxy.simulator.model import Script
from tests.support.client import assistant, events_in, user, words
from tests.support.wire import DONE, STOP, as_json, chunk, failing, frame, raw, whole

PATH = "/v1/messages"
THINKING = {"type": "enabled", "budget_tokens": 2000}
WEATHER = {
    "name": "weather",
    "input_schema": {"type": "object", "properties": {"city": {"type": "string"}}},
}
PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
PICTURE_AS_CHAT = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
both_ways = pytest.mark.parametrize("stream", [False, True])


async def ask(proxy, stream, messages="Hello", **fields):
    messages = [user(messages)] if isinstance(messages, str) else messages
    request = {"model": "sim", "max_tokens": 500, "messages": messages, **fields}
    async with proxy.anthropic() as sdk:
        if not stream:
            return Message.model_validate((await sdk.messages.create(**request)).to_dict())
        async with sdk.messages.stream(**request) as events:
            return await events.get_final_message()


def shown(message):
    fields = {"text": "text", "thinking": "thinking", "tool_use": "input"}
    return [(block.type, getattr(block, fields[block.type])) for block in message.content]


async def sent_for(lab, **request):
    server, proxy = await lab.pair()
    reply = await proxy.post(PATH, {"max_tokens": 99, "messages": [user("Hi")], **request})
    assert reply.status == 200, reply.error
    return server.requests[0].body, reply


@both_ways
@pytest.mark.parametrize("engine", ["llamacpp", "ollama", "vllm"])
async def test_a_round_trip_with_parallel_calls_and_thinking_both_ways(lab, engine, stream):
    calls = [("weather", {"city": "Oslo"}), ("weather", {"city": "北京"})]

    def script(body):
        return (
            Script("", "Cold.")
            if len(body["messages"]) > 1
            else Script("Two.", "Wait.", calls=calls)
        )

    server, proxy = await lab.pair(engine, script)
    first = await ask(proxy, stream, tools=[WEATHER], thinking=THINKING)
    assert shown(first) == [
        ("thinking", "Two."),
        ("text", "Wait."),
        *(("tool_use", c[1]) for c in calls),
    ]
    assert first.stop_reason == "tool_use"
    ids = [block.id for block in first.content[2:]]
    results = [{"type": "tool_result", "tool_use_id": each, "content": "-5"} for each in ids]
    history = [user("Hello"), assistant(first.content), user(results)]
    second = await ask(proxy, stream, history, tools=[WEATHER], thinking=THINKING)
    assert (shown(second), second.stop_reason) == ([("text", "Cold.")], "end_turn")
    _, turn, *answers = server.requests[-1].body["messages"]
    assert turn["reasoning_content" if engine == "llamacpp" else "reasoning"] == "Two."
    assert (
        [call["id"] for call in turn["tool_calls"]] == [a["tool_call_id"] for a in answers] == ids
    )


@both_ways
@pytest.mark.parametrize(
    ("fields", "blocks", "requests"),
    [
        ({"thinking": {"type": "adaptive"}}, [("thinking", "It is 4."), ("text", "Four.")], 2),
        ({}, [("text", "Four.")], 2),
        ({"thinking": {"type": "disabled"}}, [("text", "Four.")], 1),
        ({"extra_headers": {"x-turnout-reasoning": "raw"}}, [("thinking", "It is 4.")], 1),
    ],
)
async def test_a_model_that_only_thinks_is_rescued(lab, stream, fields, blocks, requests):
    server, proxy = await lab.pair(script=Script("It is 4.", "", pressed_answer="Four."))
    assert (shown(await ask(proxy, stream, **fields)), len(server.requests)) == (blocks, requests)


@both_ways
async def test_stop_reasons_and_cached_tokens(lab, stream):
    server, proxy = await lab.pair("vllm", Script(answer=words(9)))
    assert (await ask(proxy, stream, max_tokens=3)).stop_reason == "max_tokens"
    part = {"delta" if stream else "message": {"content": "1 2"}}
    usage = {
        "prompt_tokens": 50,
        "completion_tokens": 4,
        "prompt_tokens_details": {"cached_tokens": 40},
    }
    reply = {"choices": [{**part, "finish_reason": "stop", "stop_reason": "3"}], "usage": usage}
    server.next_replies.append(raw(frame(reply), DONE) if stream else as_json(reply))
    message = await ask(proxy, stream, stop_sequences=["3"])
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "3")
    assert server.requests[-1].body["stop"] == ["3"]
    counts = message.usage
    assert (counts.input_tokens, counts.cache_read_input_tokens, counts.output_tokens) == (
        10,
        40,
        4,
    )


@both_ways
@pytest.mark.parametrize("engine", ["llamacpp", "vllm"])
async def test_a_prefill_is_continued_and_not_repeated(lab, stream, engine):
    _, proxy = await lab.pair(engine, Script(answer="It is Paris."))
    assert shown(await ask(proxy, stream, [user("Hi"), assistant("It is")])) == [
        ("text", " Paris.")
    ]


async def test_calls_that_arrive_in_turns_or_with_bad_ids_come_out_whole(lab):
    def piece(index, **function):
        return chunk(tool_calls=[{"index": index, "id": "same.id", "function": function}])

    server, proxy = await lab.pair()
    pieces = [
        *(piece(0, name="weather"), piece(1, name="weather", arguments='{"city":')),
        *(chunk(content="\n"), piece(0, arguments='{"city":"A"}'), piece(2, name="clock")),
        piece(1, arguments='"B"}'),
    ]
    server.next_replies.append(raw(*pieces, STOP))
    message = await ask(proxy, True)
    assert [value for _, value in shown(message)] == [{"city": "A"}, {"city": "B"}, {}]
    assert (len({block.id for block in message.content}), message.stop_reason) == (3, "tool_use")


async def test_every_event_is_valid_and_silence_is_filled_with_pings(lab):
    script = Script("Hm.", "Yes.", calls=[("weather", {})], pause_at=1)
    server, proxy = await lab.pair(script=script, config={"heartbeat": "20ms"})
    body = {"messages": [user("Hi")], "stream": True, "thinking": THINKING}
    text = ""
    async with proxy.http.stream("POST", PATH, json=body) as response:
        async for piece in response.aiter_text():
            text += piece
            if "event: ping" in text:
                server.gate.set()
    events = [event for event in events_in(text) if event["type"] != "ping"]
    for event in events:
        TypeAdapter(RawMessageStreamEvent).validate_python(event)
    edges = [
        e["type"].removeprefix("content_block_") for e in events if "block_delta" not in e["type"]
    ]
    assert edges == ["message_start", *["start", "stop"] * 3, "message_delta", "message_stop"]


async def test_system_entries_never_move_and_never_change_earlier_turns(lab):
    def note(text):
        return {"role": "system", "content": text}

    call = {"type": "tool_use", "id": "t1", "name": "weather", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "t1", "content": "rain"}
    turns = [
        [note("Lead."), user("Hi"), note("Plan mode.")],
        [assistant([call]), user([result]), note("Ten left.")],
        [assistant("Done."), note("New day."), user("More")],
    ]
    server, proxy = await lab.pair()
    for count in (1, 2, 3):
        billing = {"type": "text", "text": f"x-anthropic-billing-header: cc_version={count};"}
        system = [billing, {"type": "text", "text": "Be brief.", "cache_control": {}}]
        await proxy.post(
            PATH, {"system": system, "messages": [m for t in turns[:count] for m in t]}
        )
    first, second, third = (request.body["messages"] for request in server.requests)
    assert (third[: len(first)], third[: len(second)]) == (first, second)
    assert [m["role"] for m in third] == [
        "system",
        "user",
        "assistant",
        "tool",
        "assistant",
        "user",
    ]
    assert third[0]["content"] == "Be brief.\n\nLead."
    assert all(text in json.dumps(third) for text in ("Plan mode.", "Ten left.", "New day."))


@pytest.mark.parametrize("engine", ["llamacpp", "vllm"])
async def test_an_image_stays_in_its_result_where_the_engine_takes_it_there(lab, engine):
    calls = [{"type": "tool_use", "id": each, "name": "look", "input": {}} for each in "ab"]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": [PICTURE]},
        {"type": "tool_result", "tool_use_id": "b", "content": "no file", "is_error": True},
        {"type": "text", "text": "Go on."},
    ]
    server, proxy = await lab.pair(engine)
    messages = [user([PICTURE]), assistant(calls), user(results)]
    await proxy.post("/v1/messages", {"model": "sim", "max_tokens": 99, "messages": messages})
    picture, words = [PICTURE_AS_CHAT], "Go on."
    if engine == "vllm":
        picture, words = "[The image follows.]", [PICTURE_AS_CHAT, {"type": "text", "text": words}]
    assert [(m["role"], m["content"]) for m in server.requests[-1].body["messages"]] == [
        ("user", [PICTURE_AS_CHAT]),
        ("assistant", ""),
        ("tool", picture),
        ("tool", "The tool failed.\n\nno file"),
        ("user", words),
    ]


@pytest.mark.parametrize(
    ("request_fields", "expected"),
    [
        (
            {"tool_choice": {"type": "any"}},
            {"tool_choice": "required", "parallel_tool_calls": True},
        ),
        (
            {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}},
            {"parallel_tool_calls": False},
        ),
        ({"thinking": THINKING}, {"thinking_budget_tokens": 2000, "thinking": None}),
        ({"top_k": 5, "min_p": 0.1, "metadata": {}}, {"top_k": 5, "min_p": 0.1, "metadata": None}),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": {"type": "object"}}}},
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "output", "schema": {"type": "object"}},
                }
            },
        ),
    ],
)
async def test_parameters(lab, request_fields, expected):
    sent, _ = await sent_for(lab, tools=[WEATHER], **request_fields)
    assert {key: sent.get(key) for key in expected} == expected


async def test_a_forced_tool_is_the_only_one_and_what_cannot_be_sent_is_named(lab):
    pdf = {"type": "document", "source": {"type": "base64", "data": "JVBE"}}
    note = {"type": "document", "title": "Note", "source": {"type": "text", "data": "Buy milk."}}
    tools = [
        {**WEATHER, "name": "clock"},
        WEATHER,
        {"type": "web_search_20250305", "name": "web_search"},
    ]
    choice = {"type": "tool", "name": "weather"}
    sent, reply = await sent_for(lab, messages=[user([note, pdf])], tools=tools, tool_choice=choice)
    assert ([t["function"]["name"] for t in sent["tools"]], sent["tool_choice"]) == (
        ["weather"],
        "required",
    )
    assert sent["messages"][1]["content"].startswith("Note\nBuy milk.\n\n[A part of type document")
    assert reply.headers["x-turnout-omitted"] == "web_search_20250305, document"


async def test_the_count_is_the_one_that_the_reply_reports_and_takes_no_slot(lab):
    server, proxy = await lab.pair(model={"aliases": "claude-*"})
    request = {"model": "claude-opus-9", "system": "Be brief.", "tools": [WEATHER]}
    async with proxy.anthropic() as sdk:
        count = await sdk.messages.count_tokens(**request, messages=[user("Hello")])
    assert not server.requests
    message = await ask(proxy, False, **request)
    assert (message.usage.input_tokens, message.model) == (count.input_tokens, "claude-opus-9")


@both_ways
async def test_errors_have_anthropics_shape(lab, stream):
    server, proxy = await lab.pair(window=1000)
    with pytest.raises(
        anthropic.BadRequestError, match="prompt is too long: 2005 tokens > 1000 max"
    ) as caught:
        await ask(proxy, stream, words(2000))
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == (
        "error",
        "invalid_request_error",
    )
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        await ask(proxy, stream, model="nope")
    server.next_replies.append(failing(500, "CUDA error"))
    with pytest.raises(anthropic.InternalServerError, match="backend a failed: CUDA error"):
        await ask(proxy, stream)


async def test_a_stream_that_dies_is_resumed_or_ends_in_an_error(lab):
    story = Script("First I think.", "Then I tell the story.")
    dying = await lab.server(script=Script(story.reasoning, story.answer, die_at=6))
    proxy = await lab.proxy(dying, await lab.server(script=story), model={"strategy": "ordered"})
    message = await ask(proxy, True, thinking=THINKING)
    assert shown(message) == [("thinking", story.reasoning), ("text", story.answer)]
    with pytest.raises(anthropic.APIStatusError, match="backend a failed"):
        await ask(await lab.proxy(dying), True)


@pytest.mark.parametrize("arguments", ['{"city": Oslo}', '{"city":"Os', "[1]"])
async def test_broken_arguments_never_pass_for_a_valid_call(lab, arguments):
    server, proxy = await lab.pair()
    call = {"index": 0, "id": "a", "function": {"name": "weather", "arguments": arguments}}
    server.next_replies.append(raw(chunk("tool_calls", tool_calls=[call]), DONE))
    assert shown(await ask(proxy, True)) == [("tool_use", {"invalid_json": arguments})]


async def test_a_continuation_that_begins_like_its_prefill_is_left_whole(lab):
    server, proxy = await lab.pair("vllm")
    server.next_replies.append(whole(content="[1],[2]]"))
    assert shown(await ask(proxy, False, [user("Hi"), assistant("[")])) == [("text", "[1],[2]]")]


async def test_counting_is_outside_a_clients_limit(lab):
    config = {"clients": {"anonymous": {"max_concurrent": 1}}}
    _, proxy = await lab.pair(script=Script(pause_at=1), config=config)
    async with proxy.open_stream():
        assert (await proxy.post(f"{PATH}/count_tokens", {"messages": [user("Hi")]})).status == 200


async def test_a_streamed_thought_is_signed_as_a_whole_one_is(lab):
    _, proxy = await lab.pair(script=Script("Hm.", "Yes."))
    whole, streamed = [await ask(proxy, stream, thinking=THINKING) for stream in (False, True)]
    assert whole.content[0].signature == streamed.content[0].signature != ""


@pytest.mark.parametrize("effort", ["high", "xhigh", "max"])
async def test_the_clients_effort_is_kept(lab, effort):
    sent, _ = await sent_for(lab, thinking={"type": "adaptive"}, output_config={"effort": effort})
    assert sent["reasoning_effort"] == effort


async def test_the_model_list_is_whole_by_anthropics_own_types(lab):
    _, proxy = await lab.pair(models=["one", "two"])
    page = await proxy.anthropic().models.list()
    assert (page.first_id, page.last_id, page.has_more) == ("one", "two", False)
    assert ModelInfo.model_validate(page.data[0].to_dict()).max_input_tokens == 32768
