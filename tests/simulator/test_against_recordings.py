"""The simulator must word each recorded exchange as the real engine did."""

import itertools
import json

import pytest

from proxy.simulator.model import Script, tokenize
from tests.support.client import Reply
from tests.support.wire import Recording

BOTH = [
    *("chat", "chat_stream", "chat_stream_usage", "chat_n2", "thinking_off", "prefill"),
    *("reasoning_answer", "reasoning_answer_stream", "reasoning_only", "reasoning_only_stream"),
    *("reasoning_only_length", "reasoning_only_length_stream", "tool_call", "tool_call_stream"),
]
LLAMACPP = [
    *("chat_length", "thinking_off_stream", "reasoning_tool_call_stream", "prefill_stream"),
    *("prefill_after_reasoning", "prefill_after_reasoning_stream", "chat_unknown_model"),
    *("prefill_inside_reasoning", "prefill_inside_reasoning_stream"),
]


def shape(value):
    """Keys and types, with the values that a client branches on."""
    if isinstance(value, dict):
        literal = ("finish_reason", "role", "object", "type", "index", "code")
        return {
            key: item if key in literal else "..." if key == "timings" else shape(item)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [shape(item) for item in value]
    return value if value in (None, "") else type(value).__name__


def outline(reply):
    """The shapes of a reply's chunks, with runs of equal ones folded."""
    chunks = [found for found, _ in itertools.groupby(map(shape, reply.chunks))]
    return (
        reply.status,
        reply.headers["content-type"].split(";")[0],
        chunks,
        reply.frames[-1] == "[DONE]",
    )


def script_for(real, field):
    """One that writes what the real model wrote, and would go on if the real one was cut."""
    more = " more" * 100 if real.finish == "length" else ""
    if real.content:
        return Script(real.text(field), real.content + more, calls=real.calls)
    return Script(real.text(field) + more, "", calls=real.calls)


@pytest.mark.parametrize(
    "name", [f"llamacpp/{n}" for n in BOTH + LLAMACPP] + [f"ollama/{n}" for n in BOTH]
)
async def test_chat(lab, name):
    recording = Recording(name)
    real, body = Reply(recording.response()), recording.body
    script = script_for(real, "reasoning" if recording.engine == "ollama" else "reasoning_content")
    server = await lab.server(recording.engine, script, models=[body["model"]])
    if real.finish != "length":  # its tokens are smaller than the real ones
        body["max_tokens"] = len(tokenize(json.dumps(real.chunks)))
    simulated = await (await lab.client(server.url)).post(recording.path, body)
    assert outline(simulated) == outline(real)
    for field in ("content", "reasoning", "reasoning_content"):
        assert simulated.text(field)[:8] == real.text(field)[:8]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llamacpp/overflow", {"window": 1024}),
        ("llamacpp/overflow_stream", {"window": 1024}),
        ("llamacpp/loading_chat", {"loading": True}),
        ("llamacpp/error_unauthorized", {"api_key": "k"}),
        ("ollama/error_unknown_model", {}),
    ],
)
async def test_errors(lab, name, settings):
    recording = Recording(name)
    server = await lab.server(recording.engine, **settings)
    simulated = await (await lab.client(server.url)).post(recording.path, recording.body)
    assert outline(simulated) == outline(Reply(recording.response()))


def is_part_of(part, real):
    if isinstance(part, dict):
        return all(key in real and is_part_of(item, real[key]) for key, item in part.items())
    if isinstance(part, list):
        return is_part_of(part[0], real[0])
    return type(part) is type(real)


@pytest.mark.parametrize(
    "name",
    [
        *(f"llamacpp/{n}" for n in ("models", "props", "health", "tokenize", "apply_template")),
        *(f"ollama/{n}" for n in ("models", "api_ps", "api_show", "api_version")),
        "ollama/api_chat_overflow_no_truncate",
    ],
)
async def test_side_routes_say_nothing_that_the_real_ones_do_not(lab, name):
    recording = Recording(name)
    server = await lab.server(recording.engine, window=512)
    http = (await lab.client(server.url)).http
    response = await http.request(
        "POST" if recording.body else "GET", recording.path, json=recording.body
    )
    assert response.status_code == recording.status
    assert is_part_of(response.json(), recording.response().json())


async def test_ollama_cuts_a_long_prompt_without_a_word(lab):
    recording = Recording("ollama/overflow")
    server = await lab.server("ollama", models=["smollm2"], window=512)
    simulated = await (await lab.client(server.url)).post(recording.path, recording.body)
    real = Reply(recording.response())
    assert (simulated.status, simulated.usage["prompt_tokens"]) == (
        200,
        real.usage["prompt_tokens"],
    )
