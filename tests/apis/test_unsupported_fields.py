"""What a client sends is translated, passed to the model as text, or refused with its name."""

import base64
import json
from array import array

import pytest

from proxy.simulator.model import Script
from tests.apis.test_messages import WEATHER as ANTHROPIC_WEATHER
from tests.apis.test_responses import WEATHER
from tests.support.client import CHAT, assistant, events_in, tool, user, words
from tests.support.wire import as_json

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
HELLO = {
    MESSAGES: {"messages": [user("Hi")], "max_tokens": 99},
    RESPONSES: {"input": "Hi"},
    CHAT: {"messages": [user("Hi")]},
    "/v1/completions": {"prompt": "Hi"},
    "/api/generate": {"prompt": "Hi"},
}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
TEXT_FILE = "data:text/plain;base64,T3Nsbw=="
both_ways = pytest.mark.parametrize("stream", [False, True])


async def sent_for(lab, path, engine="llamacpp", **fields):
    server, proxy = await lab.pair(engine)
    reply = await proxy.post(path, HELLO[path] | fields)
    assert reply.status == 200, reply.error
    return server.requests[-1].body


def names_of_tools(body):
    return [tool["function"]["name"] for tool in body.get("tools", ())]


async def output_for(proxy, stream, **fields):
    reply = await proxy.post(RESPONSES, {"stream": stream, **fields})
    assert reply.status == 200, reply.error
    if not stream:
        return reply.chunks[0]["output"]
    assert reply.frames[-1] == "[DONE]"
    events = events_in(reply.response.text)
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    return done


@pytest.mark.parametrize(
    ("path", "fields", "name"),
    [
        (MESSAGES, {"tools": [SEARCH]}, "web_search_20250305"),
        (MESSAGES, {"tools": [SEARCH], "stream": True}, "web_search_20250305"),
        (
            MESSAGES,
            {
                "tools": [SEARCH, ANTHROPIC_WEATHER],
                "tool_choice": {"type": "tool", "name": "web_search"},
            },
            "web_search_20250305",
        ),
        (MESSAGES, {"mcp_servers": [{"type": "url", "name": "crm"}]}, "mcp_servers"),
        (MESSAGES, {"compaction": {"type": "summarize"}}, "compaction"),
        (RESPONSES, {"tools": [{"type": "file_search"}]}, "file_search"),
        (RESPONSES, {"top_logprobs": 2}, "top_logprobs"),
        (RESPONSES, {"moderation": {"model": "x"}}, "moderation"),
        (RESPONSES, {"messages": [user("Hi")]}, "messages"),
        (RESPONSES, {"input": [assistant("Hm.", tool_calls=[{}])]}, "tool_calls"),
        (CHAT, {"tools": [{"type": "web_search"}]}, "no tool of the type web_search"),
        (CHAT, {"web_search_options": {}}, "web_search_options"),
        (CHAT, {"functions": [{"name": "f"}]}, "functions"),
        (CHAT, {"guided_choice": ["a", "b"]}, "guided_choice"),
        ("/v1/completions", {"echo": True}, "echo"),
        ("/api/generate", {"context": [1, 2]}, "context"),
        ("/api/generate", {"template": "{{ .Prompt }}", "raw": True}, "template"),
    ],
)
async def test_what_cannot_be_honoured_is_refused_with_its_name(lab, path, fields, name):
    server, proxy = await lab.pair()
    reply = await proxy.post(path, HELLO[path] | fields)
    assert (reply.status, name in reply.response.text, len(server.requests)) == (400, True, 0)


async def test_a_field_goes_to_the_engine_that_obeys_it_unless_it_is_overridden(lab):
    ignoring, obeying = await lab.server(), await lab.server("vllm")
    models = {"sim": {}, "plain": {"backends": "a", "overrides": {"guided_regex": None}}}
    proxy = await lab.proxy(ignoring, obeying, models=models)
    assert {(await proxy.chat(guided_regex="a+")).backend for _ in range(3)} == {"b"}
    for fields in ({"guided_regex": "a+"}, {"guided_json": {"a": 1}, "json_schema": {"a": 1}}):
        assert (await proxy.chat(model="plain", **fields)).status == 200


@pytest.mark.parametrize(
    ("engine", "asked", "sent"),
    [
        ("llamacpp", {"repeat_last_n": -1}, {"repeat_last_n": 32768}),
        ("sglang", {"top_k": 0}, {"top_k": -1}),
        ("vllm", {"repeat_penalty": 1.2}, {"repetition_penalty": 1.2}),
    ],
)
async def test_ollamas_options_are_spelled_as_the_engine_needs(lab, engine, asked, sent):
    assert sent.items() <= (await sent_for(lab, "/api/generate", engine, options=asked)).items()


@pytest.mark.parametrize(
    ("path", "fields", "text"),
    [
        (MESSAGES, {"tools": [ANTHROPIC_WEATHER | {"input_examples": [{"city": "Oslo"}]}]}, "Oslo"),
        (RESPONSES, {"text": {"verbosity": "low"}}, "Keep your answers short."),
        (RESPONSES, {"input": [user([{"type": "input_file", "file_data": TEXT_FILE}])]}, "Oslo"),
    ],
)
async def test_what_has_no_field_of_its_own_reaches_the_model_as_text(lab, path, fields, text):
    assert text in str(await sent_for(lab, path, **fields))


@pytest.mark.parametrize(("path", "own"), [(MESSAGES, ANTHROPIC_WEATHER), (CHAT, tool("weather"))])
async def test_a_hosted_tool_beside_others_fails_no_turn_and_the_model_is_told(lab, path, own):
    sent = await sent_for(lab, path, tools=[SEARCH, own])
    assert names_of_tools(sent) == ["weather"]
    assert "not available here: web_search_20250305" in sent["messages"][0]["content"]


async def test_a_thread_is_refused_in_the_words_that_make_claude_code_send_everything(lab):
    assert "thread" not in await sent_for(lab, MESSAGES, thread={"type": "create"})
    _, proxy = await lab.pair()
    reply = await proxy.post(MESSAGES, HELLO[MESSAGES] | {"thread": {"type": "continue"}})
    assert reply.error["details"] == {"error_code": "thread_unsupported_request"}


async def test_anthropics_summaries_and_changes_of_tools_reach_the_model(lab):
    added = {"type": "tool_addition", "tool": {"definition": ANTHROPIC_WEATHER | {"name": "new"}}}
    removed = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "weather"}}
    summary = {"type": "compaction", "content": "We chose Oslo."}
    messages = [assistant([summary]), user([added, removed, {"type": "text", "text": "Go on."}])]
    tools = [ANTHROPIC_WEATHER, {"type": "bash_20250124", "name": "bash"}]
    sent = await sent_for(lab, MESSAGES, messages=messages, tools=tools)
    assert names_of_tools(sent) == ["bash", "new"]
    assert "We chose Oslo." in json.dumps(sent["messages"])


CIPHERTEXT = "gAAAAAB" + "x" * 50


@pytest.mark.parametrize(
    ("item", "texts"),
    [
        ({"type": "function_call_output", "name": "beat", "output": "Wake."}, ["beat", "Wake."]),
        (
            {
                "type": "agent_message",
                "content": [
                    {"type": "input_text", "text": "Your task:"},
                    {"type": "encrypted_content", "encrypted_content": "Count sheep."},
                    {"type": "encrypted_content", "encrypted_content": CIPHERTEXT},
                ],
            },
            ["Your task:", "Count sheep.", "left out"],
        ),
        ({"type": "web_search_call", "action": {"query": "fjords"}}, ["web_search_call", "fjords"]),
        (
            {"type": "of_next_year", "note": "Hm.", "encrypted_x": CIPHERTEXT},
            ["of_next_year", "Hm."],
        ),
        ({"type": "compaction", "encrypted_content": CIPHERTEXT}, ["compaction", "left out"]),
        ({"type": "additional_tools", "tools": [WEATHER]}, ["Continue."]),
    ],
)
async def test_every_item_reaches_the_model_and_no_old_answer_is_continued(lab, item, texts):
    sent = await sent_for(lab, RESPONSES, input=[user("Hi"), assistant("Hello."), item])
    last = sent["messages"][-1]
    assert (last["role"], [text for text in texts if text not in str(last)]) == ("user", [])
    assert CIPHERTEXT not in str(sent)


async def test_an_update_in_the_history_changes_the_tools(lab):
    changes = {"remove": [{"type": "function", "name": "weather"}]}
    changes["add"] = [{"definition": WEATHER | {"name": "tides"}}]
    history = [{"type": "configuration_update", "tools": changes}, user("Hi")]
    assert names_of_tools(await sent_for(lab, RESPONSES, input=history, tools=[WEATHER])) == [
        "tides"
    ]


@both_ways
async def test_codex_searches_for_a_tool_and_then_calls_it(lab, stream):
    def script(body):
        name = names_of_tools(body)[-1]
        return Script(answer="", calls=[(name, {"query": "rain"})])

    server, proxy = await lab.pair(script=script)
    tools = [{"type": "tool_search", "execution": "client"}]
    (search,) = await output_for(proxy, stream, input="Hi", tools=tools)
    assert (search["type"], search["execution"]) == ("tool_search_call", "client")
    assert search["arguments"] == {"query": "rain"}
    found = [{"type": "namespace", "name": "met", "tools": [WEATHER]}]
    result = {"type": "tool_search_output", "call_id": search["call_id"], "tools": found}
    (call,) = await output_for(proxy, stream, input=[user("Hi"), search, result], tools=tools)
    assert (call["type"], call["namespace"], call["name"]) == ("function_call", "met", "weather")
    assert "met__weather" in server.requests[-1].body["messages"][-1]["content"]


@both_ways
async def test_a_trigger_gives_one_compaction_even_of_what_no_longer_fits(lab, stream):
    server, proxy = await lab.pair(script=Script("Let me see.", "We chose Oslo."), window=3000)
    history = [user(words(300)), assistant(words(300))] * 8
    trigger = {"type": "compaction_trigger"}
    (item,) = await output_for(proxy, stream, input=[*history, trigger], tools=[WEATHER])
    assert item["type"] == "compaction"
    await output_for(proxy, stream, input=[item, user("Go on.")])
    assert "We chose Oslo." in server.requests[-1].body["messages"][0]["content"]


async def test_the_sdk_compacts_and_a_missing_summary_is_an_error(lab):
    server, proxy = await lab.pair(script=Script(answer="We chose Oslo."))
    history = [user("Where?"), assistant("Oslo.")]
    compacted = await proxy.sdk().responses.compact(model="sim", input=history)
    assert [item.type for item in compacted.output] == ["message", "compaction"]
    await output_for(
        proxy, False, input=[item.to_dict(warnings=False) for item in compacted.output]
    )
    assert "We chose Oslo." in str(server.requests[-1].body["messages"])
    server.script = Script(answer="")
    assert (await proxy.post(f"{RESPONSES}/compact", {"input": history})).status == 502


@pytest.mark.parametrize("encoding", ["float", "base64"])
@pytest.mark.parametrize("engines_encoding", ["float", "base64"])
async def test_dimensions_shorten_a_vector_and_scale_it(lab, encoding, engines_encoding):
    server, proxy = await lab.pair()
    vector = [3.0, -4.0, 12.0]
    if engines_encoding == "base64":
        vector = base64.b64encode(array("f", vector)).decode()
    server.replaced_routes["/v1/embeddings"] = as_json({"data": [{"embedding": vector}]})
    asked = {"input": "a", "encoding_format": encoding}
    given = (await proxy.post("/v1/embeddings", asked | {"dimensions": 2})).chunks[0]["data"][0]
    numbers = given["embedding"]
    if encoding == "base64":
        numbers = array("f", base64.b64decode(numbers)).tolist()
    assert numbers == pytest.approx([0.6, -0.8])
    for wrong in (0, 4):
        refusal = (await proxy.post("/v1/embeddings", asked | {"dimensions": wrong})).error
        assert refusal["param"] == "dimensions"


async def test_a_capability_that_is_unknown_is_not_published_as_absent(lab):
    models = {"sim": "a", "blind": {"backends": "a", "capabilities": ["tools"]}}
    _, proxy = await lab.pair("vllm", config={"models": models}, window=9000)
    listed = {each["name"]: each for each in (await proxy.http.get("/api/tags")).json()["models"]}
    shown = (await proxy.http.post("/api/show", json={"model": "sim"})).json()["capabilities"]
    assert {"tools", "vision"} <= set(shown)
    assert listed["sim:latest"]["capabilities"] == shown
    assert listed["sim:latest"]["details"]["context_length"] == 9000
    assert listed["blind:latest"]["capabilities"] == ["completion", "tools"]


async def test_a_chat_with_a_link_stays_on_the_route_of_ollamas_that_can_refuse_it(lab):
    link = {"type": "image_url", "image_url": {"url": "https://pictures.invalid/a.png"}}
    server, proxy = await lab.pair("ollama", model={"capabilities": ["vision"]})
    await proxy.chat([user([link])], top_k=5)
    assert server.requests[-1].body["messages"] == [user([link])]


async def test_namespaces_that_stand_for_too_much_are_refused(lab):
    _, proxy = await lab.pair()
    members = [WEATHER | {"name": f"f{n}"} for n in range(1000)]
    space, mention = {"type": "namespace", "name": "n", "tools": members}, {"name": "n"}
    update = {"type": "configuration_update", "tools": {"remove": [mention] * 1000}}
    for fields in (
        {"tools": [space | {"description": "x" * 100_000}]},
        {"tools": [space], "input": [update, user("Hi")]},
    ):
        refusal = (await proxy.post(RESPONSES, HELLO[RESPONSES] | fields)).error
        assert "too many tools" in refusal["message"]
