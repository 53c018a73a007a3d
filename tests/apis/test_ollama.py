import asyncio
import base64
import json

import pytest

from proxy.simulator.model import Script
from tests.support.client import assistant, tool, user, words
from tests.support.waiting import until
from tests.support.wire import as_json, frame, raw

PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(20)).decode()
both_ways = pytest.mark.parametrize("stream", [None, False])


async def ask(proxy, route="chat", status=200, **body):
    """Its lines."""
    body = {
        "model": "sim:latest",
        **({"messages": [user("Hi")]} if route == "chat" else {}),
        **body,
    }
    response = await proxy.http.post(f"/api/{route}", json=body)
    assert response.status_code == status, response.text
    is_a_stream = response.headers["content-type"] == "application/x-ndjson"
    assert response.text.endswith("\n") == is_a_stream
    return [json.loads(line) for line in response.text.removesuffix("\n").split("\n")]


def joined(lines, field):
    return "".join(line.get("message", line).get(field, "") for line in lines)


@both_ways
@pytest.mark.parametrize("engine", ["llamacpp", "vllm", "sglang", "ollama"])
async def test_a_model_that_only_thinks_is_rescued_on_any_engine(lab, engine, stream):
    _, proxy = await lab.pair(engine, Script("Hmm, well.", "", pressed_answer="Paris."))
    lines = await ask(proxy, stream=stream)
    assert (joined(lines, "thinking"), joined(lines, "content")) == ("Hmm, well.", "Paris.")
    assert [line["done"] for line in lines] == [False] * (len(lines) - 1) + [True]
    assert (len(lines) > 1) == (stream is None)
    last = lines[-1]
    assert (last["model"], last["done_reason"]) == ("sim:latest", "stop")
    parts = [last[f"{name}_duration"] for name in ("load", "prompt_eval", "eval")]
    assert min(parts) >= 0 <= last["total_duration"] - sum(parts) < 5
    assert last["eval_count"] == await proxy.metric("completion_tokens_total") > 0
    assert last["prompt_eval_count"] == await proxy.metric("prompt_tokens_total") > 0


async def test_options_format_and_thinking_reach_the_engine(lab):
    server, proxy = await lab.pair(script=Script("Hmm.", '{"a": 1}'))
    options = {"num_ctx": 2, "num_gpu": 1, "odd": 1, "top_k": 3, "repeat_penalty": 1.1}
    lines = await ask(
        proxy, think=False, format={"type": "object"}, options=options | {"num_predict": 2}
    )
    sent = server.requests[-1].body
    assert (sent["top_k"], sent["repeat_penalty"], sent["max_tokens"]) == (3, 1.1, 2)
    assert sent.keys().isdisjoint(("options", "num_ctx", "odd", "format", "think"))
    assert sent["response_format"]["json_schema"]["schema"] == {"type": "object"}
    assert (joined(lines, "thinking"), lines[-1]["done_reason"]) == ("", "length")
    await ask(proxy, think="low", format="json", options={"num_predict": -1}, keep_alive="5m")
    sent = server.requests[-1].body
    assert (sent["reasoning_effort"], sent["response_format"]["type"]) == ("low", "json_schema")


@both_ways
async def test_calls_are_whole_and_their_arguments_are_objects(lab, stream):
    calls = [("read", {"path": "a"}), ("read", {"path": "b"})]
    _, proxy = await lab.pair(script=Script("", "", calls=calls))
    lines = await ask(proxy, stream=stream, tools=[tool("read", path={"type": "string"})])
    made = [call["function"] for line in lines for call in line["message"].get("tool_calls", ())]
    assert [(each["name"], each["arguments"]) for each in made] == calls
    assert lines[-1]["done_reason"] == "stop"


async def test_results_are_paired_by_id_then_name_then_order(lab):
    server, proxy = await lab.pair()
    calls = [{"function": {"name": name, "arguments": {"n": 1}}} for name in "abcb"]
    calls[2]["id"] = "own"
    results = [{"tool_call_id": "own"}, {"tool_name": "b"}, {}, {"tool_name": "b"}]
    history = [user("Go"), {"role": "assistant", "tool_calls": calls, "thinking": "Plan."}]
    history += [{"role": "tool", "content": "ok", **each} for each in results]
    await ask(proxy, messages=history)
    first = server.requests[-1].body["messages"]
    ids = [call["id"] for call in first[1]["tool_calls"]]
    assert [ids.index(message["tool_call_id"]) for message in first[2:]] == [2, 1, 0, 3]
    assert first[1]["reasoning_content"] == "Plan."
    await ask(proxy, messages=[*history, assistant("Done."), user("More")])
    assert server.requests[-1].body["messages"][:6] == first, "the cache would be lost"


@both_ways
async def test_generate_is_templated_unless_it_is_raw(lab, stream):
    server, proxy = await lab.pair(script=Script("Hmm.", " \n"))
    lines = await ask(proxy, "generate", prompt="x =", raw=True, stream=stream)
    assert (server.requests[-1].body["prompt"], joined(lines, "response")) == ("x =", " \n")
    assert (lines[-1]["done"], lines[-1]["eval_count"]) == (True, 1)
    server.script = Script("Hmm.", "A cat.")
    lines = await ask(proxy, "generate", prompt="What?", system="Be.", images=[PNG], stream=stream)
    system, asked = server.requests[-1].body["messages"]
    assert asked["content"][0]["image_url"]["url"] == f"data:image/png;base64,{PNG}"
    assert (system["content"], joined(lines, "thinking"), joined(lines, "response")) == (
        *("Be.", "Hmm.", "A cat."),
    )


async def test_a_suffix_goes_to_the_route_that_the_engine_has_for_it(lab):
    server, proxy = await lab.pair()
    end = {"content": "", "stop": True, "tokens_predicted": 1, "tokens_evaluated": 9}
    server.replaced_routes["/infill"] = raw(frame({"content": "b", "stop": False}), frame(end))
    lines = await ask(proxy, "generate", prompt="a", suffix="c")
    (sent,) = (each.body for each in server.side_requests if each.path == "/infill")
    assert (sent["input_prefix"], sent["input_suffix"], "prompt" in sent) == ("a", "c", False)
    assert (joined(lines, "response"), lines[-1]["prompt_eval_count"]) == ("b", 9)
    unable, able = await lab.server("vllm"), await lab.server("ollama")
    able.replaced_routes["/api/show"] = as_json({"capabilities": ["completion", "insert"]})
    proxy = await lab.proxy(unable, able, model={"strategy": "ordered"})
    await ask(proxy, "generate", prompt="a", suffix="c")
    assert able.requests[-1].body["suffix"] == "c"


async def test_embeddings_in_both_forms(lab):
    server, proxy = await lab.pair()
    assert await ask(proxy, "embeddings", prompt="a") == [{"embedding": [0.25, -0.5]}]
    rows = [{"index": 1, "embedding": [0, 2, 1]}, {"index": 0, "embedding": [3, 4, 5]}]
    server.next_replies.append(as_json({"data": rows, "usage": {"prompt_tokens": 7}}))
    (reply,) = await ask(proxy, "embed", input=["a", "b"], dimensions=2)
    assert (reply["embeddings"], reply["prompt_eval_count"]) == ([[0.6, 0.8], [0, 1]], 7)
    assert (await ask(proxy, "embed", input=[]))[0]["embeddings"] == []


async def test_no_character_can_be_taken_for_the_end_of_a_line(lab):
    _, proxy = await lab.pair(script=Script(answer="a\u2028b\x85c"))
    response = await proxy.http.post("/api/generate", json={"prompt": "Hi"})
    assert joined(map(json.loads, response.text.splitlines()), "response") == "a\u2028b\x85c"


@both_ways
async def test_an_ollama_gets_its_own_api_only_where_v1_would_lose_something(lab, stream):
    server = await lab.server("ollama")
    shown = {"capabilities": ["completion"], "parameters": "temperature    0.3\nstop x"}
    call = {"id": "c1", "function": {"index": 0, "name": "read", "arguments": {"path": "a"}}}
    line = {"message": {"content": "", "thinking": "Hm.", "tool_calls": [call]}, "done": True}
    server.replaced_routes["/api/show"] = as_json(shown)
    server.replaced_routes["/api/chat"] = raw(
        json.dumps(line | {"eval_count": 4}).encode() + b"\n", content_type="application/x-ndjson"
    )
    proxy = await lab.proxy(server)
    await ask(proxy, stream=stream)
    assert server.requests[-1].body["temperature"] == 0.3
    lines = await ask(proxy, stream=stream, options={"top_k": 1}, tools=[tool("read")])
    assert [c for each in lines for c in each["message"].get("tool_calls", ())] == [call]
    assert (joined(lines, "thinking"), lines[-1]["eval_count"], len(server.requests)) == (
        "Hm.",
        4,
        1,
    )


async def test_silence_is_filled_and_a_break_is_the_last_line(lab):
    script = Script(answer="One two three", pause_at=0, die_at=2)
    server, proxy = await lab.pair(script=script, config={"heartbeat": "20ms"})
    body = {"model": "sim", "messages": [user("Hi")]}
    async with proxy.http.stream("POST", "/api/chat", json=body) as response:
        lines = []
        async for line in response.aiter_lines():
            lines.append(json.loads(line))
            server.gate.set()
    assert (lines[0]["message"], lines[0]["done"]) == ({"role": "assistant", "content": ""}, False)
    assert (joined(lines[:-1], "content"), list(lines[-1])) == ("One two", ["error", "request_id"])


@pytest.mark.parametrize(
    ("route", "body", "status", "text"),
    [
        ("chat", {"model": "other"}, 404, "the models are: sim"),
        ("chat", {"messages": [user(words(900))]}, 400, "prompt is too long"),
        ("chat", {"messages": [{"content": "Hi"}]}, 400, "`messages[0].role` is required"),
        ("chat", {"format": "xml"}, 400, "`format` must be"),
        ("chat", {"options": []}, 400, "`options` must be an object"),
        ("generate", {"prompt": "a", "images": ["/tmp/a.png"]}, 400, "`images[0]` must be a PNG"),
        ("embed", {"input": [1]}, 400, "`input` must be a string"),
        ("show", {"model": 5}, 400, "`model` must be a string"),
        ("pull", {"model": "llama3"}, 404, "OWNER/NAME"),
        ("create", {}, 501, "does not change models"),
        ("nothing", {}, 404, "of Ollama's API"),
    ],
)
async def test_errors_are_strings(lab, route, body, status, text):
    _, proxy = await lab.pair(window=500)
    (reply,) = await ask(proxy, route, status, **body)
    assert text in reply["error"]


async def test_a_client_sees_only_its_own_models(lab):
    server = await lab.server("sglang", models=["sim", "big:8b", "secret"], window=4096)
    clients = {"ann": {"api_key": "ann-key", "models": ["sim", "big*"]}}
    models = {"sim": {"capabilities": ["infill", "tools"]}}
    proxy = await lab.proxy(server, clients=clients, models=models)
    assert (await proxy.http.get("/")).text == "Ollama is running"
    for route in ("tags", "ps", "version"):
        assert "API key" in (await proxy.http.get(f"/api/{route}")).json()["error"]
    proxy.http.headers["authorization"] = "Bearer ann-key"
    for route in ("/api/tags", "/v1/api/ps/"):
        listed = (await proxy.http.get(route)).json()["models"]
        assert [each["model"] for each in listed] == ["sim:latest", "big:8b"]
    (shown,) = await ask(proxy, "show", model=None, name="sim:latest")
    info = shown["model_info"]
    assert info[f"{info['general.architecture']}.context_length"] == 4096
    assert (shown["capabilities"], shown["parameters"], ".Suffix" in shown["template"]) == (
        *(["completion", "tools", "insert"], "num_ctx 4096", True),
    )
    for route in ("show", "chat", "generate"):
        await ask(proxy, route, 403, model="secret")
    assert (await proxy.chat(model="sim:latest")).status == 200


async def test_turnout_behind_turnout_is_not_taken_for_ollama(lab):
    _, inner = await lab.pair(model={"capabilities": "vision"})
    outer = await lab.proxy(inner.url)
    assert outer.backend().engine.name == "turnout"
    assert (await outer.models())["sim"]["capabilities"] == ["vision"]
    assert (await inner.http.get("/", headers={"accept": "text/html"})).headers["location"] == "ui"


async def test_an_agent_that_guesses_the_kind_of_server_does_not_take_it_for_ollama(lab):
    _, proxy = await lab.pair()
    steps = [("v1/models", "agent"), ("tags", "other"), ("tags", "agent"), ("tags", "agent")]
    answers = [await proxy.http.get(f"/api/{p}", headers={"user-agent": who}) for p, who in steps]
    assert [each.status_code for each in answers] == [404, 200, 404, 200]


async def test_a_client_that_leaves_frees_its_slot(lab):
    server, proxy = await lab.pair(script=Script(pause_at=1))
    asking = asyncio.create_task(ask(proxy))
    await until(lambda: server.active)
    asking.cancel()
    await until(lambda: not server.active and not proxy.backend().in_flight)
    await proxy.until_metric("requests_total", 1)
