"""What follows a thought that a limit, a budget, a loop or a break has cut."""

import pytest

from proxy.chat.rescue import CLOSING, CLOSING_WITH_TOOLS
from proxy.simulator.model import Script
from tests.support.client import tool
from tests.support.templates import chat_template, template_from
from tests.support.wire import DONE, HANG, chunk, raw, whole

THOUGHT = "\nOkay, so I need to convert 5 miles.\n\nOne mile is "
ANSWER = "Five miles is 8.05 km."
DERAILED = [
    "user\nI need to convert 5 miles to kilometers.",
    "\nassistant\n<think>\nOkay, let's see. One mile is 1.6 km.",
    "\n\nOkay, let's see. One mile is 1.6 km, so",
    "The user is asking about miles. I should multiply.",
]
ABOUT_MARKERS = [
    '```python\nanswer = text.split("</think>")[-1]\n```',
    "Like this:\n```\n<think>\nHm.\n</think>\n```\nThat is all of it.",
    '{"open": "<think>", "close": "</think>"}',
]
both_ways = pytest.mark.parametrize("stream", [False, True])


def reply_of(stream, finish, reasoning="", content=""):
    if not stream:
        return whole(finish, reasoning_content=reasoning, content=content)
    letters = (chunk(content=letter) for letter in content)
    return raw(chunk(reasoning_content=reasoning), *letters, chunk(finish), DONE)


async def cut_thinker(lab, stream, *later, **settings):
    server, proxy = await lab.pair(script=Script("", ANSWER), **settings)
    server.next_replies.extend([reply_of(stream, "length", THOUGHT), *later])
    return server, proxy


def continued_in(server):
    return server.requests[1].body["messages"][-1].get("reasoning_content")


@both_ways
@pytest.mark.parametrize(("tools", "closing"), [(None, CLOSING), ([tool("f")], CLOSING_WITH_TOOLS)])
async def test_the_thought_goes_back_exactly_and_the_client_never_sees_our_words(
    lab, stream, tools, closing
):
    server, proxy = await cut_thinker(lab, stream)
    reply = await proxy.chat(stream=stream, tools=tools)
    assert continued_in(server) == THOUGHT + closing
    assert (reply.reasoning, reply.content, reply.finish) == (THOUGHT.strip(), ANSWER, "stop")


async def test_the_continued_prompt_begins_with_all_that_the_engine_has_cached(lab):
    """This template's opening line break is in the prompt, and the engine would leave it out."""
    server, proxy = await lab.pair(template=chat_template(opens=True))
    server.next_replies.append(whole("length", reasoning_content="One mile is"))
    await proxy.chat()
    first, second = (server.template(each.body) for each in server.requests)
    assert second == f"{first}One mile is{CLOSING}</think>"


async def test_a_thought_that_the_engine_would_drop_is_not_continued(lab):
    def forgetful(body):
        return chat_template()(body).replace("<think>zq2x</think>", "")

    server, proxy = await cut_thinker(lab, False, template=forgetful)
    assert ((await proxy.chat()).content, continued_in(server)) == (ANSWER, None)


@both_ways
@pytest.mark.parametrize(
    "text",
    [
        *DERAILED,
        "It is 8 km. Wait, is it?",
        "<think>Again",
        "I will now write the answer as a short paragraph.",
        "user\n8",
        "user\n",
        "8.\nuser\nAnd 6?",
    ],
)
async def test_a_continuation_that_derails_is_asked_for_afresh(lab, stream, text):
    server, proxy = await cut_thinker(lab, stream, reply_of(stream, "length", content=text))
    reply = await proxy.chat(stream=stream)
    assert (reply.reasoning, reply.content, reply.finish) == (THOUGHT.strip(), ANSWER, "stop")
    assert server.requests[2].body["chat_template_kwargs"]["enable_thinking"] is False


@both_ways
@pytest.mark.parametrize("text", DERAILED[1:])
async def test_a_model_that_only_ever_muses_gives_no_content(lab, stream, text):
    server, proxy = await cut_thinker(lab, stream, *[reply_of(stream, "length", content=text)] * 2)
    reply = await proxy.chat(stream=stream)
    assert (reply.content, reply.finish, len(server.requests)) == ("", "length", 3)


@both_ways
@pytest.mark.parametrize(
    ("text", "content"),
    [
        (f"1.6 km. So I multiply.\n</think>\n\n{ANSWER}", ANSWER),
        (f"{ANSWER}\n<think>\nWas that right?", ANSWER),
        (ANSWER * 60 + "\n<think>Hm.</think>Yes.", ANSWER * 60 + "\nYes."),
        ("Write `<think>` and `</think>` around it.", None),
        *((each, None) for each in ABOUT_MARKERS),
        ("assistant", None),
        ("Okay, let's break this down step by step.", None),
        ("Wait ten minutes. Then drain it.", None),
    ],
)
async def test_what_is_kept_of_a_continuation(lab, stream, text, content):
    server, proxy = await cut_thinker(lab, stream, reply_of(stream, "stop", content=text))
    reply = await proxy.chat(stream=stream)
    assert (reply.content.strip(), len(server.requests)) == (content or text, 2)


@both_ways
@pytest.mark.parametrize(
    ("text", "content"),
    [
        ("The user asked for a refund, and the agent granted it. " * 4, None),
        ("Let's see, 12 times 6 is 72.", None),
        ("user\nadmin\nroot", None),
        ("assistant\n\n**Answer:** 72", "**Answer:** 72"),
    ],
)
@pytest.mark.parametrize("way", ["afresh", "no switch", "no follow-up"])
async def test_a_finished_answer_is_never_thrown_away_at_the_last_chance(
    lab, stream, text, content, way
):
    model = {"reasoning": {"on_empty": "keep" if way == "no follow-up" else "auto"}}
    engine, template = "vllm" if way == "afresh" else "llamacpp", chat_template(switch=False)
    server, proxy = await lab.pair(engine, template=template, model=model)
    cut, answer = reply_of(stream, "length", THOUGHT), reply_of(stream, "stop", THOUGHT, text)
    server.next_replies.extend([answer] if way == "no follow-up" else [cut, answer])
    reply = await proxy.chat(stream=stream)
    assert (reply.content, reply.finish) == (content or text, "stop")


@both_ways
@pytest.mark.parametrize("text", [*ABOUT_MARKERS, ANSWER * 20 + "\n<think> is a tag."])
async def test_a_budget_changes_no_sound_answer(lab, stream, text):
    server, proxy = await lab.pair(model={"reasoning": {"budget": 10}})
    server.next_replies.append(reply_of(stream, "stop", THOUGHT, text))
    assert ((await proxy.chat(stream=stream)).content, len(server.requests)) == (text, 1)


async def test_an_echo_of_our_words_is_removed_at_the_last_chance(lab):
    echo = reply_of(False, "stop", content=CLOSING + ANSWER)
    _, proxy = await cut_thinker(lab, False, echo, template=chat_template(switch=False))
    assert (await proxy.chat()).content.strip() == ANSWER


async def test_a_long_monologue_is_stopped_and_is_no_failure_of_the_backend(lab):
    endless = raw(chunk(content=DERAILED[2] * 40), HANG)
    _, proxy = await cut_thinker(lab, True, endless)
    reply = await proxy.chat(stream=True)
    assert (reply.content, await proxy.metric("retries_total")) == (ANSWER, 0)
    story = (await proxy.http.get(f"/admin/requests/{reply.headers['x-request-id']}")).json()
    assert [each["stopped"] for each in story["attempts"]] == [None, "derailed", None]


@both_ways
@pytest.mark.parametrize("text", [*DERAILED, "1.6 km, so 8.\n</think>\n8 km"])
@pytest.mark.parametrize("budget", [10, None])
async def test_what_follows_the_engines_budget_is_checked_too(lab, stream, text, budget):
    """The budget may be a flag of the server's, of which Turnout knows nothing."""
    model = {"reasoning": {"mode": "hide", "budget": budget}}
    server, proxy = await lab.pair(script=Script("", ANSWER), model=model)
    server.next_replies.append(reply_of(stream, "stop", THOUGHT, text))
    reply = await proxy.chat(stream=stream)
    assert (reply.content, reply.finish, continued_in(server)) == (
        ANSWER,
        "stop",
        THOUGHT + CLOSING,
    )


@both_ways
@pytest.mark.parametrize("text", [DERAILED[0], "Hmm, the tag </think> closes it."])
async def test_the_answer_after_a_finished_thought_is_the_models_own(lab, stream, text):
    server, proxy = await lab.pair()
    server.next_replies.append(reply_of(stream, "stop", "They want a transcript.\n", text))
    assert ((await proxy.chat(stream=stream)).content, len(server.requests)) == (text, 1)


async def test_an_ordinary_answer_is_not_held_back(lab):
    server, proxy = await lab.pair()
    server.next_replies.append(raw(chunk(reasoning_content="Easy."), chunk(content="Five"), HANG))
    async with proxy.open_stream() as response:
        assert await anext(line async for line in response.aiter_lines() if "Five" in line)


CHANGING = "{{ enable_thinking is false }}{% for m in messages %}{{ m }}{% endfor %}"


@pytest.mark.parametrize(
    ("template", "is_continued"),
    [
        (chat_template(), False),
        (chat_template(switch=False), True),
        (template_from(CHANGING), True),
    ],
)
async def test_a_finished_thought_is_continued_where_asking_again_is_no_good(
    lab, template, is_continued
):
    server, proxy = await lab.pair(template=template)
    server.next_replies.append(whole(reasoning_content=THOUGHT))
    assert ((await proxy.chat()).content, bool(continued_in(server))) == ("Paris.", is_continued)


async def test_a_loop_is_cut_from_the_thought_where_thinking_cannot_be_switched_off(lab):
    server, proxy = await lab.pair(template=chat_template(switch=False))
    loop = chunk(reasoning_content="Let me check.\n") * 1200
    server.next_replies.append(raw(chunk(reasoning_content=THOUGHT), loop, HANG))
    assert (await proxy.chat(stream=True)).content == "Paris."
    assert continued_in(server).startswith(THOUGHT) and len(continued_in(server)) < 500


async def test_a_second_thought_that_is_cut_is_not_the_answer(lab):
    template = chat_template(opens=True, switch=False)
    _, proxy = await lab.pair("vllm", Script("", "and so on " * 50), template=template)
    reply = await proxy.chat(max_tokens=20)
    assert (bool(reply.reasoning), reply.content, reply.finish) == (True, "", "length")


async def test_a_stream_that_breaks_in_the_thought_goes_on_from_the_same_character(lab):
    dying, other = await lab.server(), await lab.server(script=Script(THOUGHT + "1.6 km.", ANSWER))
    dying.next_replies.append(raw(chunk(reasoning_content=THOUGHT), cut_by=dying))
    proxy = await lab.proxy(dying, other, model={"strategy": "ordered"})
    reply = await proxy.chat(stream=True)
    assert (reply.reasoning, reply.content) == (THOUGHT.lstrip() + "1.6 km.", ANSWER)
    assert other.requests[0].body["messages"][-1]["reasoning_content"] == THOUGHT
