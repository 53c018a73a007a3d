"""What an engine is sent: the thinking switch, and earlier reasoning."""

import pytest

from proxy.chat.rescue import CLOSING_OF_A_BUDGET
from proxy.simulator.model import Script
from tests.support.client import assistant, user
from tests.support.wire import as_json

THINKER = Script("Hm.", "Yes.")
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}


@pytest.mark.parametrize("engine", ["llamacpp", "ollama", "vllm", "sglang", "openai"])
async def test_every_way_to_switch_thinking_off_works_on_every_engine(lab, engine):
    server, proxy = await lab.pair(engine, THINKER)
    assert (await proxy.chat()).reasoning == "Hm."
    for fields in (
        {"headers": {"x-turnout-reasoning": "off"}},
        {"reasoning_effort": "none"},
        {"reasoning": {"effort": "none"}},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"chat_template_kwargs": {"enable_thinking": "false"}},
        {"thinking": {"type": "disabled"}},
        {"think": False},
        {"thinking_budget_tokens": 0},
        {"reasoning_budget_tokens": 0},
    ):
        (message,) = (await proxy.chat(**fields)).messages()
        assert {key: value for key, value in message.items() if value} == assistant("Yes."), fields
        if engine in ("vllm", "sglang"):
            assert "reasoning_effort" not in server.requests[-1].body


async def test_off_in_the_config_beats_the_request_and_on_in_the_header_lifts_it(lab):
    _, proxy = await lab.pair(script=THINKER, model={"reasoning": "off"})
    assert not (await proxy.chat(chat_template_kwargs={"enable_thinking": True})).reasoning
    assert (await proxy.chat(headers={"x-turnout-reasoning": "on"})).reasoning


@pytest.mark.parametrize(
    ("engine", "sent"),
    [
        (
            "llamacpp",
            {"thinking_budget_tokens": 100, "reasoning_budget_message": CLOSING_OF_A_BUDGET},
        ),
        ("vllm", {"thinking_token_budget": 100}),
        ("sglang", {"custom_params": {"thinking_budget": 100}}),
        ("ollama", {}),
    ],
)
async def test_budget(lab, engine, sent):
    server, proxy = await lab.pair(engine, model={"reasoning": {"budget": 100}})
    await proxy.chat(max_tokens=9)
    assert server.requests[-1].body == proxy.body(max_tokens=9, **sent)


@pytest.mark.parametrize(("asked", "sent"), [(5000, 100), (-1, 100), (50, 50)])
async def test_neither_spelling_lets_a_client_exceed_the_budget_on_llamacpp(lab, asked, sent):
    server, proxy = await lab.pair(model={"reasoning": {"budget": 100}})
    await proxy.chat(reasoning_budget_tokens=asked)
    body = server.requests[-1].body
    assert body["reasoning_budget_tokens"] == body["thinking_budget_tokens"] == sent


@pytest.mark.parametrize(
    ("engine", "model", "effort", "sent"),
    [
        ("ollama", "sim", "minimal", {"reasoning_effort": "low"}),
        ("ollama", "sim", "xhigh", {"reasoning_effort": "xhigh"}),
        ("ollama", "plain", "low", {}),
        ("vllm", "sim", "high", {"reasoning_effort": "high"}),
        ("llamacpp", "sim", "high", {"reasoning_effort": "high"}),
    ],
)
async def test_an_effort_is_made_acceptable_and_never_switches_thinking_on(
    lab, engine, model, effort, sent
):
    server, proxy = await lab.pair(engine, models=[model])
    await proxy.chat(model=model, reasoning_effort=effort, max_tokens=9)
    assert server.requests[-1].body == proxy.body(model=model, max_tokens=9, **sent)


async def test_llamacpp_gets_an_effort_through_a_gpt_oss_template(lab):
    server = await lab.server()
    server.replaced_routes["/props"] = as_json({"chat_template": "{{reasoning_effort}}<|channel|>"})
    await (await lab.proxy(server)).chat(reasoning_effort="minimal")
    assert server.requests[-1].body["chat_template_kwargs"] == {"reasoning_effort": "low"}


async def history_sent(lab, engine, message, **reasoning):
    server, proxy = await lab.pair(engine, model={"reasoning": reasoning})
    untouched = [user("<think>mine</think>"), {"role": "tool", "content": "<think>log</think>"}]
    await proxy.chat([untouched[0], message, untouched[1]])
    first, sent, last = server.requests[-1].body["messages"]
    assert [first, last] == untouched
    return sent


@pytest.mark.parametrize("given", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize(
    ("engine", "field"),
    [
        ("llamacpp", "reasoning_content"),
        ("ollama", "reasoning"),
        ("vllm", "reasoning"),
        ("openai", None),
    ],
)
async def test_earlier_reasoning_reaches_the_field_that_the_engine_reads(lab, given, engine, field):
    sent = await history_sent(lab, engine, assistant(None, tool_calls=[CALL], **{given: "R"}))
    assert sent == assistant(None, tool_calls=[CALL], **{field or given: "R"})


@pytest.mark.parametrize(
    ("message", "settings", "sent"),
    [
        (assistant("A", reasoning="R"), {"history": "drop"}, assistant("A")),
        (
            assistant("A", reasoning="R"),
            {"history": "inline"},
            assistant("<think>\nR\n</think>\n\nA"),
        ),
        (assistant("<think>R</think>A"), {}, assistant("A", reasoning_content="R")),
        (
            assistant("<think>R</think>A"),
            {"mode": "inline", "markers": "mistral", "history": "inline"},
            assistant("[THINK]\nR\n[/THINK]\n\nA"),
        ),
        (
            assistant([{"type": "text", "text": "<think>R</think>A"}]),
            {"history": "drop"},
            assistant([{"type": "text", "text": "A"}]),
        ),
        (assistant("<think>R</think>R"), {}, assistant("R")),
        (assistant("<|channel|>final<|message|>Hi"), {}, assistant("Hi")),
        (assistant("Use <think>x</think>."), {}, assistant("Use <think>x</think>.")),
        (assistant("<think>R</think>A"), {"mode": "raw"}, assistant("<think>R</think>A")),
    ],
)
async def test_history_settings_and_undoing_tags(lab, message, settings, sent):
    assert await history_sent(lab, "llamacpp", message, **settings) == sent


async def test_trailing_empty_assistant_messages_do_not_make_the_engine_refuse(lab):
    server, proxy = await lab.pair()
    messages = [user("Hi"), assistant("", reasoning_content="Hm"), assistant(None), assistant(" ")]
    assert (await (await lab.client(server.url)).chat(messages)).status == 400
    assert (await proxy.chat(messages)).content == "Paris."
    assert server.requests[-1].body["messages"] == [user("Hi")]
