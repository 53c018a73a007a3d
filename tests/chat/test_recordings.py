"""Every recorded chat reply, through the proxy, in every mode, into the official SDK."""

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from proxy.config.model_settings import MODES
from tests.support.client import Reply
from tests.support.wire import STOP, chat_recordings, chunk, raw

RECORDINGS = chat_recordings()
BROKEN = ("midstream_error_stream", "midstream_runner_died_stream")
REFUSALS = {
    **dict.fromkeys(("error_bad_json", "error_image_unsupported", "error_json_schema"), 400),
    **dict.fromkeys(("shared_context_exhausted", "loading_chat"), 502),
    "error_lone_surrogate": 400,
}
OVERFLOWS = {
    "llamacpp": "1531 tokens > 1024",
    "llamacpp-python": "1054 tokens > 512",
    "sglang": "1037 tokens > 506",
    "vllm": "513 tokens > 512",  # it stops counting there
}
LIMITS = [r for r in RECORDINGS if r.status != 200 and "/limit_" in r.name]


async def ask(sdk, mode, stream):
    request = {"model": "sim", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9}
    request["extra_headers"] = {"x-turnout-reasoning": mode}
    if not stream:
        return await sdk.chat.completions.create(**request)
    state = ChatCompletionStreamState()
    async for event in await sdk.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    ):
        state.handle_chunk(event)
    return state.current_completion_snapshot


def expected_content(name, mode, thought, answer):
    if "inline_think" in name and mode != "raw":
        thought, answer = "France has one capital.", "It is Paris."
    if thought and mode != "raw":
        thought, answer = thought.strip(), answer.lstrip()
    if thought and mode == "inline":
        return f"<think>{thought}</think>{answer}"
    if thought and mode == "content":
        return "\n\n".join(filter(None, (thought, answer)))
    return answer


@pytest.mark.parametrize(
    "recording", [r for r in RECORDINGS if r.status == 200], ids=lambda r: r.name
)
async def test_replies(lab, recording):
    name, real = recording.name, Reply(recording.response())
    reasoning = {"on_empty": "keep", "opened": "inline_think" in name}
    server, proxy = await lab.pair(recording.engine, model={"reasoning": reasoning})
    async with proxy.sdk() as sdk:
        for mode in MODES:
            server.next_replies.append(recording.app())
            if name.endswith(BROKEN):
                proxy.backend().health.request_succeeded()
                with pytest.raises(openai.APIError, match="backend a failed"):
                    await ask(sdk, mode, True)
                continue
            completion = await ask(sdk, mode, recording.body.get("stream"))
            assert len(completion.choices) == (2 if real.choices(1) else 1)
            for choice in completion.choices:
                message, n = choice.message, choice.index
                thought = real.text("reasoning_content", n) + real.text("reasoning", n)
                expected = expected_content(name, mode, thought, real.text("content", n))
                assert (message.role, message.content or "") == ("assistant", expected)
                assert choice.finish_reason == real.choices(n)[-1]["finish_reason"]
                calls = [f for m in real.messages(n) for f in m.get("tool_calls") or ()]
                arguments = "".join(call.function.arguments for call in message.tool_calls or ())
                assert arguments == "".join(call["function"].get("arguments", "") for call in calls)
                if mode == "raw" and recording.engine == "ollama" and thought:
                    assert message.model_extra == {"reasoning": thought}
            usages = [c["usage"]["completion_tokens"] for c in real.chunks if c.get("usage")]
            if name.endswith("running_usage"):
                del usages[:-1]
            if recording.engine == "llamacpp" and name.endswith(
                "chat_n2"
            ):  # Its server reports only the first choice.
                assert completion.usage.completion_tokens > sum(usages)
                continue
            assert (completion.usage.completion_tokens if completion.usage else 0) == sum(usages)


@pytest.mark.parametrize(
    "recording",
    [r for r in RECORDINGS if r.status != 200 and r not in LIMITS],
    ids=lambda r: r.name,
)
async def test_errors(lab, recording):
    server, proxy = await lab.pair(recording.engine)
    server.next_replies.extend([recording.app()] * 6)
    reply, name = await proxy.chat(), recording.name.partition("/")[2]
    said = recording.response().json()
    real = said.get("error", said)["message"]
    assert reply.status == REFUSALS.get(name, recording.status)
    if name.startswith("overflow"):
        assert reply.error["message"].startswith(
            f"prompt is too long: {OVERFLOWS[recording.engine]} maximum."
        )
    else:
        assert real.replace("Context size", "window size") in reply.error["message"]


@pytest.mark.parametrize("recording", LIMITS, ids=lambda r: r.name)
async def test_a_refused_limit_is_left_out(lab, recording):
    server, proxy = await lab.pair(recording.engine, model={"context": {"min_output": 16}})
    server.next_replies.append(recording.app())
    assert (await proxy.chat(max_tokens=200)).content == "Paris."
    assert [request.body.get("max_tokens") for request in server.requests] == [200, None]


async def test_sloppy_tool_call_deltas_are_made_fit_for_the_accumulator(lab):
    server, proxy = await lab.pair("openai")

    def call(identity, arguments, **index):
        function = {"name": "f", "arguments": arguments}
        return chunk(
            role="assistant",
            tool_calls=[{"id": identity, "type": "function", "function": function, **index}],
        )

    pieces = [
        call("a", "{", index=1),
        call("a", "}", index=1),
        call("b", "[]", index=1),
        call("c", "1"),
    ]
    server.next_replies.append(raw(*pieces, STOP))
    async with proxy.sdk() as sdk:
        calls = (await ask(sdk, "separate", True)).choices[0].message.tool_calls
    assert [(c.id, c.function.name, c.function.arguments) for c in calls] == [
        ("a", "f", "{}"),
        ("b", "f", "[]"),
        ("c", "f", "1"),
    ]
