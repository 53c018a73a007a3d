import itertools

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from proxy.simulator.model import Script
from tests.support.client import events_in, user, words

PATH = "/v1/responses"
WEATHER = {"type": "function", "name": "weather", "parameters": {"type": "object"}}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: PATCH"}
TOOLS = [
    WEATHER,
    {"type": "custom", "name": "patch", "format": GRAMMAR},
    {"type": "namespace", "name": "crm", "description": "", "tools": [WEATHER]},
    {"type": "web_search"},
]
CALLS = [("weather", {"city": "Oslo"}), ("patch", {"input": "+ a\n"}), ("crm__weather", {})]
both_ways = pytest.mark.parametrize("stream", [False, True])


async def ask(proxy, stream, **fields):
    request = {"model": "sim", "input": "Hello", **fields}
    async with proxy.sdk() as sdk:
        if not stream:
            return Response.model_validate((await sdk.responses.create(**request)).to_dict())
        async with sdk.responses.stream(**request) as events:
            return await events.get_final_response()


async def streamed(proxy, **fields):
    return events_in(
        (await proxy.post(PATH, {"input": "Hi", "stream": True, **fields})).response.text
    )


@both_ways
async def test_a_round_trip_with_every_kind_of_tool_and_reasoning_both_ways(lab, stream):
    def script(body):
        return (
            Script("", "Cold.") if len(body["messages"]) > 2 else Script("Three.", "", calls=CALLS)
        )

    server, proxy = await lab.pair(script=script)
    first = await ask(proxy, stream, tools=TOOLS)
    thought, plain, custom, nested = first.output
    assert (thought.content[0].text, plain.name, plain.arguments) == (
        "Three.",
        "weather",
        '{"city":"Oslo"}',
    )
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", "+ a\n")
    assert (nested.namespace, nested.name) == ("crm", "weather")
    declared = [tool["function"] for tool in server.requests[0].body["tools"]]
    assert [tool["name"] for tool in declared] == [name for name, _ in CALLS]
    assert "start: PATCH" in declared[1]["description"]

    results = [
        {"type": f"{c.type}_output", "call_id": c.call_id, "output": "ok"} for c in first.output[1:]
    ]
    second = await ask(proxy, stream, tools=TOOLS, input=[user("Hello"), *first.output, *results])
    assert (second.output_text, second.status) == ("Cold.", "completed")
    note, _, turn, *answers = server.requests[-1].body["messages"]
    assert "not available here: web_search" in note["content"]
    assert turn["reasoning_content"] == "Three."
    assert [call["function"]["name"] for call in turn["tool_calls"]] == [name for name, _ in CALLS]
    assert turn["tool_calls"][1]["function"]["arguments"] == '{"input":"+ a\\n"}'
    assert [a["tool_call_id"] for a in answers] == [call["id"] for call in turn["tool_calls"]]


async def test_the_events_are_valid_numbered_and_in_order(lab):
    _, proxy = await lab.pair(script=Script("Let me see.", "One moment.", calls=CALLS[:2]))
    events = await streamed(proxy, tools=TOOLS)
    for event in events:
        TypeAdapter(ResponseStreamEvent).validate_python(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))

    def item(*inside):
        return ["output_item.added", *inside, "output_item.done"]

    def text(kind):
        return item("content_part.added", f"{kind}.delta", f"{kind}.done", "content_part.done")

    assert [
        kind for kind, _ in itertools.groupby(e["type"].removeprefix("response.") for e in events)
    ] == [
        *("created", "in_progress", *text("reasoning_text"), *text("output_text")),
        *item("function_call_arguments.delta", "function_call_arguments.done"),
        *item("custom_tool_call_input.delta", "custom_tool_call_input.done"),
        "completed",
    ]
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]


@both_ways
async def test_a_model_that_only_thinks_is_rescued(lab, stream):
    _, proxy = await lab.pair(script=Script("It is 4.", "", pressed_answer="Four."))
    response = await ask(proxy, stream)
    assert (response.output_text, response.usage.output_tokens) == ("Four.", 7)
    off = await ask(proxy, stream, reasoning={"effort": "none"})
    assert [item.type for item in off.output] == ["message"]


async def test_a_cut_reply_is_incomplete(lab):
    _, proxy = await lab.pair(script=Script(answer=words(9)))
    whole = await ask(proxy, False, max_output_tokens=3)
    assert (whole.status, whole.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    last = (await streamed(proxy, max_output_tokens=3))[-1]
    assert (last["type"], last["response"]["output"][0]["status"]) == (
        "response.incomplete",
        "incomplete",
    )


async def test_structured_output(lab):
    class Capital(BaseModel):
        city: str

    server, proxy = await lab.pair(script=Script("Hm.", '```json\n{"city": "Paris"}\n```'))
    response = await proxy.sdk().responses.parse(model="sim", input="France?", text_format=Capital)
    assert response.output_parsed == Capital(city="Paris")
    assert server.requests[0].body["response_format"]["json_schema"]["schema"]["required"] == [
        "city"
    ]


async def test_instructions_developer_messages_images_and_hosted_tools(lab):
    server, proxy = await lab.pair()
    picture = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
    items = [
        {"role": "developer", "content": [{"type": "input_text", "text": "Two."}]},
        user([picture]),
        {"type": "web_search_call", "id": "ws_1"},
        {"type": "function_call", "call_id": "c", "name": "weather", "arguments": '{"cut'},
        {"type": "function_call_output", "call_id": "c", "output": "bad call"},
        {"role": "developer", "content": "Later."},
    ]
    choice = {"type": "function", "name": "weather", "namespace": "crm"}
    request = {
        "instructions": "One.",
        "input": items,
        "tools": TOOLS,
        "tool_choice": choice,
        "store": False,
    }
    reply = await proxy.post(PATH, request)
    sent = server.requests[0].body
    system, asked, called, result = sent["messages"]
    assert system["content"].startswith("One.\n\nTwo.\n\nThese tools are not available here: web_s")
    assert asked["content"][0]["image_url"]["url"] == picture["image_url"]
    assert "invalid_json" in called["tool_calls"][0]["function"]["arguments"]
    assert "Later." in result["content"]
    assert ([t["function"]["name"] for t in sent["tools"]], "store" in sent) == (
        ["crm__weather"],
        False,
    )
    assert reply.headers["x-turnout-omitted"] == "web_search"


@both_ways
async def test_conversations_and_overflow_are_refused_as_clients_expect(lab, stream):
    _, proxy = await lab.pair(window=1000)
    with pytest.raises(openai.BadRequestError, match="`conversation` is not supported"):
        await ask(proxy, stream, conversation="conv_1")
    with pytest.raises(openai.BadRequestError) as caught:
        await ask(proxy, stream, input=words(2000))
    assert caught.value.code == "context_length_exceeded"


async def test_a_broken_stream_fails_for_the_sdk_and_for_codex(lab):
    _, proxy = await lab.pair(script=Script(answer=words(9), die_at=3))
    with pytest.raises(openai.APIError, match="backend a failed"):
        await ask(proxy, True)
    last = (await streamed(proxy))[-1]
    assert (last["type"], last["response"]["error"]["code"]) == (
        "response.failed",
        "backend_failed",
    )


async def test_every_response_has_what_open_responses_requires(lab):
    _, proxy = await lab.pair()
    created, *_, completed = await streamed(proxy, top_p=0.5, user="ann")
    nullable = ("completed_at", "max_tool_calls", "safety_identifier", "prompt_cache_key")
    assert [created["response"][name] for name in nullable] == [None] * 4
    response = completed["response"]
    assert response["completed_at"] >= response["created_at"]
    assert (
        response.items()
        >= {
            "temperature": 1,
            "top_p": 0.5,
            "presence_penalty": 0,
            "frequency_penalty": 0,
            "top_logprobs": 0,
            "truncation": "disabled",
            "background": False,
            "user": "ann",
            "service_tier": "default",
        }.items()
    )
