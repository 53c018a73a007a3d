"""Spoilt requests, replies and configs. The `lab` fixture fails any test that logs a traceback."""

import contextlib
import json
import re
from itertools import product
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from proxy.config.loader import parse_config
from proxy.config.problems import ConfigError
from tests.support.client import CHAT, assistant, tool, user
from tests.support.mutation import ROUNDS, chance_for, mutated
from tests.support.wire import DONE, as_json, raw

SCHEMA = {
    "type": "object",
    "properties": {"a": {"anyOf": [{"$ref": "#/$defs/A"}]}},
    "$defs": {"A": {"enum": ["1"]}},
}
CALL = {"index": 0, "id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
TEXT = {"type": "text", "text": "Hi"}
COMMON = {"model": "sim", "stream": True, "prompt_cache_key": "k"}
REQUESTS = {
    CHAT: {
        "messages": [
            {"role": "system", "content": "word " * 400},
            user([TEXT, {"type": "image_url", "image_url": {"url": "data:,"}}]),
            assistant("<think>a</think>b", reasoning="r", tool_calls=[CALL], name="n"),
            {"role": "tool", "tool_call_id": "c", "content": "ok"},
            *(assistant([TEXT]), user("More"), assistant("")),
        ],
        "tools": [tool("f", **SCHEMA["properties"])],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "max_tokens": 5000,
        "n_predict": 99,
        "n": 1,
        "reasoning_effort": "low",
        "reasoning": {"effort": "low", "max_tokens": 9},
        "response_format": {"type": "json_object"},
        "stream_options": {"include_usage": True},
        "chat_template_kwargs": {"enable_thinking": True},
    },
    "/v1/completions": {"prompt": ["a", [1, 2]], "max_tokens": 5, "suffix": "s", "n": 2},
    "/v1/embeddings": {"input": ["a"], "messages": [user("Hi")]},
    "/v1/messages": {
        "system": [TEXT],
        "messages": [
            user(
                [{"type": "image", "source": {"type": "base64", "media_type": "a/b", "data": ""}}]
            ),
            {"role": "system", "content": "Note"},
            assistant(
                [
                    {"type": "thinking", "thinking": "t"},
                    {"type": "tool_use", "id": "c", "name": "f", "input": {}},
                ]
            ),
            user(
                [{"type": "tool_result", "tool_use_id": "c", "content": [TEXT], "is_error": True}]
            ),
            user(
                [
                    {
                        "type": "document",
                        "title": "T",
                        "source": {"type": "content", "content": [TEXT]},
                    }
                ]
            ),
        ],
        "tools": [{"name": "f", "input_schema": SCHEMA}, {"type": "web_search"}],
        "tool_choice": {"type": "tool", "name": "f"},
        "thinking": {"type": "enabled", "budget_tokens": 99},
        "output_config": {"effort": "max", "format": {"schema": {}}},
        "max_tokens": 99,
        "stop_sequences": ["x"],
        "n_predict": 9,
    },
    "/v1/responses": {
        "input": [
            {"role": "developer", "content": [{"type": "input_text", "text": "Hi"}]},
            user([{"type": "input_image", "image_url": "data:,"}]),
            {"type": "reasoning", "summary": [TEXT], "content": [TEXT]},
            {
                "type": "function_call",
                "call_id": "c",
                "name": "f",
                "namespace": "n",
                "arguments": "{}",
            },
            {"type": "custom_tool_call", "call_id": "d", "name": "g", "input": "x"},
            {"type": "function_call_output", "call_id": "c", "output": [TEXT]},
        ],
        "tools": [
            {
                "type": "namespace",
                "name": "n",
                "tools": [{"type": "function", "name": "f", "parameters": SCHEMA}],
            },
            {"type": "custom", "name": "g", "format": {"definition": "x"}},
        ],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "g"}]},
        "text": {"format": {"type": "json_schema", "schema": {}}},
        "instructions": "Be brief.",
        "max_output_tokens": 99,
        "reasoning": {"effort": "low"},
    },
}
IN_OLLAMA = {"options": {"num_predict": 9, "stop": ["x"]}, "think": "low", "keep_alive": "5m"}
OTHER_REQUESTS = {
    "/api/chat": {
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Hi", "images": ["R0lGODlh"]},
            assistant("", thinking="t", tool_calls=[{"function": {"name": "f", "arguments": {}}}]),
            {"role": "tool", "content": "ok", "tool_name": "f"},
        ],
        "tools": [tool("f", **SCHEMA["properties"])],
        "format": SCHEMA,
        **IN_OLLAMA,
    },
    "/api/generate": {"prompt": "a", "suffix": "b", "system": "s", "format": "json", **IN_OLLAMA},
    "/api/embed": {"input": ["a"], "dimensions": 1},
    "/api/show": {"name": "sim"},
    "/completion": {"prompt": ["a", [1, 2]], "n_predict": 5},
    "/infill": {"input_prefix": "a", "input_extra": [{"text": "b"}], "prompt": "c", "n": 1},
}
REQUESTS["/v1/messages/count_tokens"] = REQUESTS["/v1/messages"]

USAGE = {
    "prompt_tokens": 9,
    "completion_tokens": 9,
    "prompt_tokens_details": {"cached_tokens": 1},
    "completion_tokens_details": {"reasoning_tokens": 1},
}
TRAPPED = "<function=f><parameter=a>1</parameter></function>"
DELTAS = [{"role": "assistant", "reasoning": TRAPPED}, {"content": "{}"}, {"tool_calls": [CALL]}]
LOGPROBS = {"content": [{"token": "a"}]}


def reply_of(stream, deltas):
    """A list of chunks, or of one whole reply."""
    end = {"index": 0, "finish_reason": "stop", "logprobs": LOGPROBS, "text": "t"}
    if not stream:
        message = {key: value for delta in deltas for key, value in delta.items()}
        return [{"id": "1", "choices": [{**end, "message": message}], "usage": USAGE}]
    chunks = [{"choices": [{"index": 0, "delta": delta}], "usage": USAGE} for delta in deltas]
    return [*chunks, {"choices": [{**end, "delta": {}}]}, {"choices": [], "usage": USAGE}]


def sending(stream, chunks):
    frames = (b"data: %b\n\n" % json.dumps(each).encode() for each in chunks)
    return raw(b"".join(frames) + DONE) if stream else as_json(chunks[0] if chunks else None)


NATIVE = {
    "content": "a",
    "stop": True,
    "index": 0,
    "tokens_predicted": 1,
    "timings": {"cache_n": 1},
}


def native_app(server, spoil):
    async def app(scope, receive, send):
        stream = server.side_requests[-1].body.get("stream") is True
        await sending(stream, spoil([NATIVE]))(scope, receive, send)

    return app


async def scripted(lab, engine, answer, spoil=lambda chunks: chunks):
    """A proxy whose backends answer any work with `answer(stream)`, and count anything."""
    servers = [await lab.server(engine, window=2500) for _ in range(2)]
    for server in servers:

        async def app(scope, receive, send, server=server):
            await answer(server.requests[-1].body.get("stream") is True)(scope, receive, send)

        counted = as_json({"prompt": "", "tokens": [1], "count": 1, "prompt_eval_count": 1})
        server.replaced_routes |= dict.fromkeys(REQUESTS, app)
        server.replaced_routes |= dict.fromkeys(
            ("/completion", "/infill"), native_app(server, spoil)
        )
        server.replaced_routes |= dict.fromkeys(
            ("/apply-template", "/tokenize", "/api/chat", "/api/generate"), counted
        )
    model = {"context": {"overflow": "truncate"}, "defaults": {"seed": 1}}
    return await lab.proxy(*servers, model=model, poll="1h", log="error")


@pytest.mark.parametrize(
    ("path", "engine"),
    [*product(REQUESTS, ["llamacpp", "ollama"]), *product(OTHER_REQUESTS, ["llamacpp"])],
)
async def test_a_spoilt_request_is_served_or_gets_a_4xx(lab, path, engine):
    chance = chance_for(path + engine)
    proxy = await scripted(
        lab, engine, lambda stream: sending(stream, reply_of(stream, DELTAS[:1]))
    )
    statuses = set()
    for _ in range(ROUNDS):
        body = mutated({**COMMON, **(REQUESTS | OTHER_REQUESTS)[path]}, chance)
        reply = await proxy.post(path, body)
        assert reply.status in (200, 400, 404), (body, reply.response.text)
        statuses.add(reply.status)
    assert {200, 400} <= statuses


@pytest.mark.parametrize("path", [CHAT, "/v1/completions", "/v1/messages", "/v1/responses"])
async def test_a_spoilt_reply_is_passed_on_or_blamed_on_the_backend(lab, path):
    chance = chance_for(path)

    def answer(stream):
        return sending(stream, mutated(reply_of(stream, DELTAS[: chance.randint(1, 3)]), chance))

    proxy, statuses = await scripted(lab, "llamacpp", answer), set()
    plain = {
        "messages": None if path == "/v1/responses" else [user("Hi")],
        "input": "Hi",
        "prompt": "Hi" if "/completions" in path else None,
    }
    for _ in range(ROUNDS):
        for backend in proxy.fleet.backends.values():
            backend.health.probe_succeeded()
        body = plain | {"stream": chance.random() < 0.5, "tools": REQUESTS[path].get("tools")}
        mode = chance.choice(("separate", "hide", "inline", "raw"))
        reply = await proxy.post(path, body, {"x-turnout-reasoning": mode})
        assert reply.status in (200, 502), reply.response.text
        statuses.add(reply.status)
    assert 200 in statuses
    assert await proxy.metric("requests_total") == ROUNDS


@pytest.mark.parametrize("path", [each for each in OTHER_REQUESTS if each != "/api/show"])
async def test_so_is_one_for_ollamas_and_llamacpps_routes(lab, path):
    chance = chance_for(path)
    vectors = {"data": [{"index": 0, "embedding": [3, 4]}], "usage": USAGE}

    def answer(stream):
        chunks = [vectors] if "embed" in path else reply_of(stream, DELTAS)
        chunks[-1]["timings"] = {"predicted_ms": 1.5, "predicted_n": 2, "prompt_ms": 1}
        return sending(stream, mutated(chunks, chance))

    proxy = await scripted(lab, "llamacpp", answer, lambda chunks: mutated(chunks, chance))
    statuses = set()
    for _ in range(ROUNDS):
        for backend in proxy.fleet.backends.values():
            backend.health.probe_succeeded()
        reply = await proxy.post(path, OTHER_REQUESTS[path] | {"stream": chance.random() < 0.5})
        assert reply.status in (200, 502), reply.response.text
        statuses.add(reply.status)
    assert 200 in statuses


def test_a_spoilt_config_is_accepted_or_explained():
    pages = "".join(
        page.read_text() for page in sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
    )
    examples = [e for e in re.findall(r"```yaml\n(.*?)```", pages, re.S) if "\nbackends:" in e]
    chance, accepted = chance_for("config"), 0
    for _ in range(ROUNDS):
        text = re.sub(r"\$\{(\w+)\}", r"\1", chance.choice(examples))
        at = chance.randrange(len(text))
        typed = text[:at] + chance.choice([*":-[]{}&*!|>'\"%@`#\t\n ", ""]) + text[at + 1 :]
        for spoilt in (typed, text[:at], json.dumps(mutated(YAML(typ="safe").load(text), chance))):
            with contextlib.suppress(ConfigError):
                accepted += bool(parse_config(spoilt.encode(), "routes.yaml").backends)
    assert 0 < accepted < 3 * ROUNDS
