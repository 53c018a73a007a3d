"""The simulator must word each recorded exchange as the real engine did."""

import itertools
import json
import re

import pytest

from proxy.engines.failures import failure_from_response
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
VLLM_AND_SGLANG = [
    f"{engine}/{name}"
    for engine in ("vllm", "sglang")
    for name in (
        *(name for name in BOTH if not name.startswith("chat")),
        *("chat_n2", "chat_stream_running_usage", "thinking_off_stream", "prefill_stream"),
    )
]
PYTHON = [f"llamacpp-python/chat{n}" for n in ("", "_stream", "_length", "_length_stream")]
# What single engines add beside a message, and Turnout passes on unread.
EXTRAS = {
    *("logprobs", "stop_reason", "matched_stop", "token_ids", "routed_experts", "weight_versions"),
    *("service_tier", "prompt_logprobs", "prompt_token_ids", "prompt_text", "metadata", "metrics"),
    *("kv_transfer_params", "ec_transfer_params", "system_fingerprint"),
}


def shape(value):
    """Keys and types, with the values that a client branches on."""
    if isinstance(value, dict):
        literal = ("finish_reason", "role", "object", "type", "index", "code")
        return {
            key: item if key in literal else "..." if key == "timings" else shape(item)
            for key, item in value.items()
            if key not in EXTRAS and (key, item) not in [("usage", None), ("role", None)]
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
    "name",
    [
        *(f"llamacpp/{n}" for n in BOTH + LLAMACPP),
        *(f"ollama/{n}" for n in BOTH),
        *VLLM_AND_SGLANG,
        *PYTHON,
    ],
)
async def test_chat(lab, name):
    recording = Recording(name)
    real, body = Reply(recording.response()), recording.body
    script = script_for(real, "reasoning" if real.text("reasoning") else "reasoning_content")
    server = await lab.server(recording.engine, script, models=[body["model"]], window=1 << 20)
    if real.finish != "length":  # its tokens are smaller than the real ones
        body["max_tokens"] = len(tokenize(json.dumps(real.chunks)))
    simulated = await (await lab.client(server.url)).post(recording.path, body)
    assert outline(simulated) == outline(real)
    for field in ("content", "reasoning", "reasoning_content"):
        assert simulated.text(field)[:8].rstrip() == real.text(field)[:8].rstrip()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llamacpp/overflow", {"window": 1024}),
        ("llamacpp/overflow_stream", {"window": 1024}),
        ("llamacpp/loading_chat", {"loading": True}),
        ("llamacpp/error_unauthorized", {"api_key": "k"}),
        ("ollama/error_unknown_model", {}),
        ("vllm/unknown_model", {}),
        ("sglang/limit_past_the_window", {"window": 512}),
        *(
            (f"{engine}/{name}", {"window": 512})
            for engine in ("vllm", "sglang")
            for name in ("overflow", "overflow_stream", "limit_over_the_window")
        ),
        ("llamacpp-python/overflow", {"window": 512}),
        ("llamacpp-python/error_json_schema", {}),
    ],
)
async def test_errors(lab, name, settings):
    recording = Recording(name)
    server = await lab.server(recording.engine, **settings)
    simulated = await (await lab.client(server.url)).post(recording.path, recording.body)
    assert outline(simulated) == outline(Reply(recording.response()))
    read = [
        failure_from_response(reply.status_code, reply.content)
        for reply in (simulated.response, recording.response())
    ]
    assert len({(each.cause, each.window, each.prompt_tokens is None) for each in read}) == 1


@pytest.mark.parametrize("name", ["vllm/limit_past_the_window", "sglang/unknown_model"])
async def test_what_one_takes_and_the_other_refuses(lab, name):
    recording = Recording(name)
    server = await lab.server(recording.engine, window=512)
    simulated = await (await lab.client(server.url)).post(recording.path, recording.body)
    assert simulated.status == recording.status == 200


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
async def test_the_load_metrics_are_real_ones(lab, engine):
    server = await lab.server(engine)
    page = (await (await lab.client(server.url)).http.get("/metrics")).text
    simulated, real = (
        set(re.findall(r"^[\w:]+", text, re.MULTILINE))
        for text in (page, Recording(f"{engine}/metrics").content.decode())
    )
    assert simulated and simulated <= real


def is_part_of(part, real):
    if isinstance(part, dict):
        return all(key in real and is_part_of(item, real[key]) for key, item in part.items())
    if isinstance(part, list):
        return not part or is_part_of(part[0], real[0])
    return type(part) is type(real)


@pytest.mark.parametrize(
    "name",
    [
        *(f"llamacpp/{n}" for n in ("models", "props", "health", "tokenize", "apply_template")),
        *(f"ollama/{n}" for n in ("models", "api_ps", "api_show", "api_version")),
        "ollama/api_chat_overflow_no_truncate",
        *("vllm/models", "vllm/tokenize", "sglang/models", "sglang/tokenize", "sglang/loads"),
        "llamacpp-python/models",
        *(f"router/{n}" for n in ("models_unloaded", "props", "props_of_unloaded_model")),
        *(f"router/{n}" for n in ("props_of_model", "metrics", "tokenize")),
    ],
)
async def test_side_routes_say_nothing_that_the_real_ones_do_not(lab, name):
    recording = Recording(name)
    settings = {
        "is_router": name.startswith("router"),
        "unloaded": {"sim"} if "unloaded" in name else set(),
    }
    server = await lab.server(recording.engine, window=512, **settings)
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
