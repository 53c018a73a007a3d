"""Values that orjson refuses or changes must cross the proxy as they were, in both directions."""

import json

import pytest

from proxy.core.jsonio import MAX_DEPTH
from tests.support.client import CHAT
from tests.support.wire import DONE, raw

ODD_VALUES = [
    *("18446744073709551617", "-9223372036854775809", "1" + "0" * 40, "18446744073709551615"),
    *("NaN", "-Infinity", "1e400", "0.00012345678901234567", '"cut \\ud83d"', '"\\u0000"'),
    "[" * 200 + "]" * 200,
]


def request_with(value, stream=False):
    messages = '[{"role":"user","content":"x"}]'
    return f'{{"messages":{messages},"stream":{json.dumps(stream)},"odd":{value}}}'


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("value", ODD_VALUES, ids=lambda value: value[:24])
async def test_an_odd_value_is_passed_on_as_written(lab, value, stream):
    server, proxy = await lab.pair("openai")
    part = "delta" if stream else "message"
    reply = f'{{"choices":[{{"{part}":{{"content":"y"}},"finish_reason":"stop"}}],"odd":{value}}}'
    pieces = (f"data: {reply}\n\n".encode(), DONE) if stream else (reply.encode(),)
    kind = "text/event-stream" if stream else "application/json"
    server.next_replies.append(raw(*pieces, content_type=kind))
    response = await proxy.http.post(CHAT, content=request_with(value, stream))
    assert f'"odd":{value}' in server.requests[0].content.decode()
    assert f'"odd":{value}' in response.text


async def test_a_strict_engine_gets_a_replacement_for_half_a_surrogate_pair(lab):
    server, proxy = await lab.pair("llamacpp")
    await proxy.chat("cut \ud83d but 😀")
    assert server.requests[0].body["messages"][0]["content"] == "cut \ufffd but 😀"


@pytest.mark.parametrize("beside", ["1", "NaN"])
@pytest.mark.parametrize("depth", [MAX_DEPTH, MAX_DEPTH + 1, 1000, 100_000])
async def test_nesting_is_limited(lab, depth, beside):
    _, proxy = await lab.pair()
    nested = "[" * (depth - 1) + beside + "]" * (depth - 1)
    response = await proxy.http.post(CHAT, content=request_with(nested))
    assert response.status_code == (200 if depth == MAX_DEPTH else 400)
    assert depth == MAX_DEPTH or "nested more than 250 levels" in response.text
