"""Records what real servers say, in tests/data/wire. The arguments are their names."""

import asyncio
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

import httpx

from tests.conformance.questions import COUNT, QUESTION, THOUGHT_OUT, TOOLS, shown, tool_history
from tests.conformance.subjects import SUBJECTS, WINDOW
from tests.support.client import CHAT, assistant, user, words
from tests.support.engines import ROOT
from tests.support.histories import with_image
from tests.support.isolation import enter_loopback_only
from tests.support.wire import WIRE

OFF = {"chat_template_kwargs": {"enable_thinking": False}}
USAGE = {"stream": True, "stream_options": {"include_usage": True}}
RUNNING_USAGE = {"include_usage": True, "continuous_usage_stats": True}


def chat(prompt=QUESTION, **fields):
    messages = [user(prompt)] if isinstance(prompt, str) else prompt
    body = {"model": "sim", "messages": messages, "max_tokens": 40, "temperature": 0}
    return CHAT, body | fields


def both_ways(**exchanges):
    streamed = {f"{name}_stream": (path, body | USAGE) for name, (path, body) in exchanges.items()}
    return exchanges | streamed


def get(*paths):
    return {path.rpartition("/")[2]: (path, None) for path in paths}


def _vllm_or_sglang(reasoning_field):
    begun = [user(QUESTION), assistant("The capital of France")]
    return {
        **get("/v1/models"),
        **both_ways(
            thinking_off=chat(stop=["."], **OFF),
            reasoning_answer=chat(
                shown(assistant("It is Paris.", **{reasoning_field: THOUGHT_OUT}))
            ),
            reasoning_only=chat(stop=["."]),
            reasoning_only_length=chat(COUNT, max_tokens=5),
            tool_call=chat(tool_history(reasoning_field), tools=TOOLS, max_tokens=60),
            prefill=chat(
                begun, continue_final_message=True, add_generation_prompt=False, stop=["."], **OFF
            ),
            overflow=chat(words(2 * WINDOW)),
        ),
        "chat_stream_running_usage": chat(
            COUNT, max_tokens=3, stream=True, stream_options=RUNNING_USAGE, **OFF
        ),
        "chat_n2": chat(stop=["."], n=2, temperature=0.1, **OFF),
        "limit_past_the_window": chat(words(WINDOW - 100), max_tokens=200),
        "limit_over_the_window": chat(max_tokens=65536),
        "tokenize": ("/tokenize", {"model": "sim", "messages": [user(QUESTION)]}),
        "unknown_model": chat(model="missing", max_tokens=1, **OFF),
        "error_lone_surrogate": chat("Half of \ud83d", max_tokens=1),
        "error_image_unsupported": chat([with_image(QUESTION)], max_tokens=1),
        **get("/metrics"),  # SGLang has no gauges of load before its first request
    }


EXCHANGES = {
    "vllm": _vllm_or_sglang("reasoning"),
    "sglang": _vllm_or_sglang("reasoning_content") | {"loads": ("/v1/loads?include=core", None)},
    "llamacpp-python": {
        **get("/v1/models"),
        **both_ways(
            chat=chat(shown(assistant("It is Paris."))),
            chat_length=chat(COUNT, max_tokens=5),
        ),
        "overflow": chat(words(2 * WINDOW)),  # for a stream, it closes the connection
        "error_json_schema": chat(response_format={"type": "json_schema", "json_schema": {}}),
        "error_lone_surrogate": chat("Half of \ud83d"),
    },
    "router": {
        "models_unloaded": ("/v1/models", None),
        "props": ("/props", None),
        "props_of_unloaded_model": ("/props?model=sim&autoload=false", None),
        "unknown_model": ("/tokenize", {"model": "missing", "content": QUESTION}),
        "tokenize": ("/tokenize", {"model": "sim", "content": QUESTION}),  # which loads it
        "models": ("/v1/models", None),
        "props_of_model": ("/props?model=sim&autoload=false", None),
        "metrics": ("/metrics", None),
        "metrics_of_model": ("/metrics?model=sim&autoload=false", None),
    },
}


def _as_http(response):
    lines = [f"HTTP/1.1 {response.status_code} {response.reason_phrase}"]
    lines += (
        f"{name}: {value}" for name, value in response.headers.items() if name == "content-type"
    )
    text = response.text
    if response.url.path == "/metrics" and response.is_success:  # the page has 50 kB
        text = "".join(re.findall(r"^\w+:(?:num_|requests_|\w+_usage).*\n", text, re.MULTILINE))
    return "\r\n".join([*lines, "", text])


async def record(name, scratch):
    subject, folder = SUBJECTS[name], WIRE / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    async with subject.start(scratch) as engine, httpx.AsyncClient(trust_env=False) as http:
        for exchange, (path, body) in EXCHANGES[name].items():
            method = "POST" if body else "GET"
            response = await http.request(
                method,
                engine.url + path,
                content=body and json.dumps(body),
                headers={"content-type": "application/json"},
                timeout=100,
            )
            request = {"server": subject.title, "method": method, "path": path, "body": body}
            (folder / f"{exchange}.request.json").write_text(json.dumps(request) + "\n")
            text = _as_http(response)
            for place in ((ROOT / ".cache").resolve(), ROOT / ".cache", ROOT, scratch):
                text = text.replace(f"{place}/", "")
            (folder / f"{exchange}.response.http").write_bytes(text.encode())


enter_loopback_only()
for each in filter(EXCHANGES.get, sys.argv[1:]):
    with tempfile.TemporaryDirectory() as made:
        asyncio.run(record(each, Path(made)))
