"""A thought ends at its budget on every engine, and an answer follows."""

import asyncio
import json

import pytest

from proxy.chat.rescue import CLOSING, CLOSING_OF_A_BUDGET
from proxy.config.model_settings import ReasoningSettings
from proxy.simulator.model import Script, render
from tests.support.client import tool, user, words
from tests.support.waiting import until
from tests.support.wire import DONE, HANG, STOP, chunk, failing, frame, raw, whole

ENDLESS = Script(words(2000), "Thought through.", "Four.")
both_ways = pytest.mark.parametrize("stream", [False, True])


def budget(value, **more):
    return {"reasoning": {"budget": value, **more}}


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        *((each, (2048, None)) for each in (2048, "2K", "2k", "2,048")),
        *((each, (None, 120)) for each in ("120s", "2m", "2 min", "1m60s")),
        ("2M", (2 << 20, None)),
        *((each, (0, None)) for each in (0, "0s")),
    ],
)
def test_a_budget_is_tokens_or_a_time(written, meant):
    assert ReasoningSettings(budget=written).budget == meant


@pytest.mark.parametrize("written", ["soon", "-5", "20 tokens", "", "1.5"])
def test_anything_else_is_told_both_spellings(written):
    with pytest.raises(ValueError, match="tokens like 2000 or 2K, or a time like 20s"):
        ReasoningSettings(budget=written)


@both_ways
@pytest.mark.parametrize("engine", ["llamacpp", "vllm", "sglang", "ollama"])
async def test_it_holds_where_the_engine_has_none_or_ignores_it(lab, engine, stream):
    server, proxy = await lab.pair(engine, ENDLESS, model=budget(100))
    reply = await proxy.chat(stream=stream)
    thought = len(reply.reasoning.split())
    assert (reply.content, reply.finish, len(server.requests)) == ("Four.", "stop", 2)
    assert thought == (100 if engine == "ollama" else 122)
    assert reply.usage["completion_tokens"] == thought + 2
    assert reply.reasoning in json.dumps(server.requests[1].body["messages"][1])
    assert "time to think" not in reply.response.text
    assert ("message" in reply.choices()[0]) == (not stream)
    await proxy.until_metric("over_budget_total", 1)
    assert await proxy.metric("follow_ups_total", reason="budget") == 1
    assert await proxy.metric("empty_replies_total") == 0


@both_ways
async def test_a_time_runs_from_the_first_thought_and_the_server_is_let_go(lab, stream):
    server, proxy = await lab.pair(script=ENDLESS, model=budget("50ms"))

    async def slowly(scope, receive, send):
        await asyncio.sleep(0.1)  # Reading the prompt takes longer than the budget.
        headers = [(b"content-type", b"text/event-stream")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        while True:
            piece = chunk(reasoning_content=" more")
            await send({"type": "http.response.body", "body": piece, "more_body": True})
            await asyncio.sleep(0.01)

    server.next_replies.append(slowly)
    reply = await proxy.chat(stream=stream)
    assert (reply.reasoning[:9], reply.content) == ("more more", "Four.")
    assert "thinking_budget_tokens" not in server.requests[0].body
    await until(lambda: not server.active)


@both_ways
@pytest.mark.parametrize("mode", ["separate", "inline", "content"])
@pytest.mark.parametrize("as_tags", [False, True])
async def test_the_closing_sentence_that_an_engine_writes_reaches_nobody(
    lab, stream, mode, as_tags
):
    server, proxy = await lab.pair(model=budget(20, mode=mode))
    thought = f"My time is short. It is{CLOSING_OF_A_BUDGET}"
    text = f"<think>{thought}</think>" if as_tags else thought
    field = "content" if as_tags else "reasoning_content"
    pieces = (chunk(**{field: text[at : at + 4]}) for at in range(0, len(text), 4))
    server.next_replies.append(raw(*pieces, chunk(content="Four."), STOP))
    reply = await proxy.chat(stream=stream)
    shown = reply.reasoning + reply.content.replace("<think>", "").replace("</think>", "")
    assert (shown.replace("\n", ""), len(server.requests)) == ("My time is short. It isFour.", 1)
    await proxy.until_metric("over_budget_total", 1)


@pytest.mark.parametrize(("finish", "answer"), [("length", "Four."), ("stop", "")])
async def test_half_a_thought_is_no_answer_when_the_model_then_only_signs_off(lab, finish, answer):
    server, proxy = await lab.pair(script=ENDLESS, model=budget(20))
    cut = chunk(reasoning_content=f"It is{CLOSING_OF_A_BUDGET}"), chunk(finish)
    server.next_replies += raw(*cut, DONE), raw(chunk("stop", content="I hope this helps."), DONE)
    reply = await proxy.chat(stream=True)
    assert (reply.reasoning, reply.content) == ("It is", answer)


@pytest.mark.parametrize("written", [CLOSING_OF_A_BUDGET, CLOSING_OF_A_BUDGET[:30]])
async def test_nor_does_one_in_which_the_limit_falls(lab, written):
    server, proxy = await lab.pair(script=ENDLESS, model=budget(20))
    server.next_replies.append(raw(chunk("length", reasoning_content=f"It is{written}"), DONE))
    reply = await proxy.chat(stream=True)
    assert (reply.reasoning, reply.content) == ("It is", "Four.")
    again = server.requests[1].body
    assert again["messages"][1]["reasoning_content"] == f"It is{CLOSING}"
    assert "thinking_budget_tokens" not in again  # The engine would close the thought again.


async def test_a_thought_that_ends_as_that_sentence_begins_keeps_its_end(lab):
    _, proxy = await lab.pair(script=Script("It is 5 PM", "Five."), model=budget(99, mode="inline"))
    assert (await proxy.chat(stream=True)).content == "<think>It is 5 PM</think>Five."


async def test_raw_gets_no_words_of_ours_and_is_left_to_the_engine(lab):
    server, proxy = await lab.pair(script=ENDLESS, model=budget(20, mode="raw"))
    assert (await proxy.chat()).content == "Thought through."
    assert server.requests[0].body["reasoning_budget_message"] == "\n"


@both_ways
async def test_a_thought_in_tags_on_an_unknown_server_is_handed_back(lab, stream):
    server = await lab.server("sglang", ENDLESS)
    proxy = await lab.proxy(backends={"a": {"url": server, "engine": "openai"}}, model=budget(10))
    server.next_replies.append(raw(chunk(content="<think>"), *[chunk(content=" a")] * 50, HANG))
    reply = await proxy.chat(stream=stream)
    assert (reply.reasoning, reply.content) == (" ".join("a" * 10), "Four.")
    again = server.requests[1].body
    assert [each["role"] for each in again["messages"]] == ["user", "assistant", "user"]
    assert (again["messages"][1]["content"], again["reasoning_effort"]) == (reply.reasoning, "none")


async def test_a_server_that_sends_many_tokens_at_once_is_held_to_it_too(lab):
    server, proxy = await lab.pair("ollama", ENDLESS, model=budget(100))
    server.next_replies.append(raw(*[chunk(reasoning_content=words(20))] * 20, HANG))
    assert 60 <= len((await proxy.chat()).reasoning.split()) <= 120


@pytest.mark.parametrize(
    "settings", [{"on_empty": "keep"}, {"on_empty": "promote"}, {"mode": "content"}]
)
async def test_the_settings_for_empty_replies_do_not_take_the_answer_away(lab, settings):
    _, proxy = await lab.pair("ollama", ENDLESS, model=budget(10, **settings))
    assert (await proxy.chat()).content.endswith("Four.")


async def test_a_thought_that_no_longer_fits_is_left_out(lab):
    server, proxy = await lab.pair("vllm", ENDLESS, model=budget(300), window=500)
    assert (await proxy.chat(words(20))).content == "Four."
    assert len(server.requests[-1].body["messages"]) == 1


async def test_a_budget_that_vllm_refuses_is_kept_by_turnout(lab):
    server, proxy = await lab.pair("vllm", ENDLESS, model=budget(50))
    refusal = "thinking_token_budget is set but reasoning_config is not configured."
    server.next_replies.append(failing(400, refusal))
    for _ in range(2):
        reply = await proxy.chat()
        assert (len(reply.reasoning.split()), reply.content) == (50, "Four.")
    assert ["thinking_token_budget" in each.body for each in server.requests] == [True] + [
        False
    ] * 4


async def test_a_whole_reply_within_its_budget_is_as_it_would_be_without_one(lab):
    script = Script("It is easy.", "Reading.", calls=[("read", {"path": "a b"}), ("clock", {})])
    server = await lab.server(script=script)
    models = {"sim": "a", "brief": {"backends": [{"backend": "a", "model": "sim"}], **budget(99)}}
    proxy = await lab.proxy(server, models=models)
    tools = [tool("read", path={"type": "string"}), tool("clock")]
    plain, brief = [await proxy.chat(model=name, tools=tools) for name in models]
    assert [each.body.get("stream") for each in server.requests] == [None, True]
    for reply in (plain, brief):
        assert (reply.reasoning, reply.content, reply.calls) == (
            "It is easy.",
            "Reading.",
            script.calls,
        )
    assert (brief.usage, brief.finish) == (plain.usage, plain.finish)
    assert (brief.chunks[0].keys(), brief.chunks[0]["object"]) == (
        plain.chunks[0].keys(),
        "chat.completion",
    )


async def test_such_a_reply_has_all_its_logprobs_and_only_the_timeout_of_a_whole_one(lab):
    config = {"timeouts": {"idle": "10ms", "first_token": "10ms"}}
    server, proxy = await lab.pair("vllm", model=budget(99), config=config)

    def piece(text):
        return frame({"choices": [{"delta": {"content": text}, "logprobs": {"content": [text]}}]})

    server.next_replies.append(raw(piece("a"), go := asyncio.Event(), piece("b"), STOP))
    asyncio.get_running_loop().call_later(0.1, go.set)
    assert (await proxy.chat(logprobs=True)).choices()[0]["logprobs"] == {"content": ["a", "b"]}


async def test_a_server_that_will_not_stream_keeps_its_answer(lab):
    server, proxy = await lab.pair("ollama", model=budget(10))
    server.next_replies.append(whole(reasoning=words(99), content="Four."))
    assert ((await proxy.chat()).content, len(server.requests)) == ("Four.", 1)


async def test_so_does_one_that_refuses_to(lab):
    server, proxy = await lab.pair(model=budget(10))
    server.next_replies.append(failing(500, "Cannot use tools with stream"))
    assert (await proxy.chat(tools=[tool("clock")])).content == "Paris."
    assert [each.body.get("stream") for each in server.requests] == [True, None]


async def test_a_field_that_every_chunk_repeats_comes_once(lab):
    server, proxy = await lab.pair(model=budget(10))
    server.next_replies.append(raw(*[chunk(content="a", name="bot")] * 3, STOP))
    assert (await proxy.chat()).messages() == [
        {"role": "assistant", "content": "aaa", "name": "bot"}
    ]


EFFORTS = {"reasoning": {"efforts": {"minimal": 0, "low": 10, "high": 30}}}


@pytest.mark.parametrize(
    ("effort", "tokens"),
    [("minimal", 0), ("low", 10), ("medium", 30), ("high", 30), ("max", 2000), (None, 2000)],
)
async def test_an_effort_becomes_the_budget_that_the_entry_gives_it(lab, effort, tokens):
    _, proxy = await lab.pair("ollama", ENDLESS, model=EFFORTS)
    assert len((await proxy.chat(reasoning_effort=effort)).reasoning.split()) == tokens


async def test_it_does_not_where_the_template_reads_the_level(lab):
    def template(body):
        return f"Effort: {body.get('reasoning_effort')}\n{render(body)}"

    _, proxy = await lab.pair("vllm", ENDLESS, model=EFFORTS, template=template)
    assert (await proxy.chat(reasoning_effort="low")).content == "Thought through."


async def test_the_other_apis_have_their_budgets_and_efforts_kept(lab):
    _, proxy = await lab.pair("ollama", ENDLESS, model=EFFORTS)
    asked = {"model": "sim", "messages": [user("Go")]}
    thinking = {"type": "enabled", "budget_tokens": 1024}
    message = await proxy.anthropic().messages.create(**asked, max_tokens=4000, thinking=thinking)
    assert (len(message.content[0].thinking.split()), message.content[1].text) == (1024, "Four.")
    response = await proxy.sdk().responses.create(
        model="sim", input="Go", reasoning={"effort": "low"}
    )
    assert (response.output_text, response.status) == ("Four.", "completed")
    reply = await proxy.post("/api/chat", asked | {"think": "low", "stream": False})
    assert reply.chunks[0]["message"]["content"] == "Four."
