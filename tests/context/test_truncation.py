import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.config.model_settings import ContextSettings
from proxy.context.truncation import cuts, shortened
from tests.support.client import assistant, user, words

SYSTEM = {"role": "system", "content": "Be brief."}
TRUNCATE = {"context": {"overflow": "truncate"}}


def step(n, size=300):
    call = {"id": f"c{n}", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    return [
        assistant(None, tool_calls=[call]),
        {"role": "tool", "tool_call_id": f"c{n}", "content": words(size)},
    ]


@given(
    st.lists(
        st.tuples(st.sampled_from(["user", "step", "answer", "system"]), st.integers(0, 400)),
        max_size=30,
    )
)
def test_every_cut_keeps_what_must_stay_and_parts_no_call_from_its_result(plan):
    messages = [SYSTEM, user("Start")]
    for n, (kind, size) in enumerate(plan):
        messages += {
            "user": [user(words(size))],
            "step": step(n, size),
            "answer": [assistant(words(size))],
            "system": [SYSTEM],
        }[kind]
    latest = max(n for n, message in enumerate(messages) if message["role"] == "user")
    previous = set(map(id, messages))
    for dropped in cuts(messages, 2000, ContextSettings()):
        kept = shortened(messages, dropped)
        assert len(kept) == len(messages) - dropped
        assert set(map(id, kept)) < previous
        previous = set(map(id, kept))
        assert {id(messages[latest]), id(messages[-1])} <= previous
        assert kept.count(SYSTEM) == messages.count(SYSTEM)
        assert next(m for m in kept if m != SYSTEM)["role"] == "user"
        calls = [call["id"] for message in kept for call in message.get("tool_calls", ())]
        assert calls == [message["tool_call_id"] for message in kept if message["role"] == "tool"]


@pytest.mark.parametrize("engine", ["llamacpp", "ollama"])
@pytest.mark.parametrize("agent", [False, True])
async def test_cuts_come_in_steps_so_that_most_turns_keep_their_prefix(lab, engine, agent):
    server, proxy = await lab.pair(engine, window=8000, model=TRUNCATE)
    history, previous, cache_misses = [SYSTEM, user("Task")], [], 0
    for n in range(50):
        history += step(n) if agent else [assistant(f"Answer {n}"), user(words(300))]
        reply = await proxy.chat(history, max_tokens=1000)
        sent = server.requests[-1].body
        assert reply.usage["prompt_tokens"] <= 8000 - 256
        cache_misses += sent["messages"][: len(previous)] != previous
        previous = sent["messages"]
    assert 3 <= cache_misses <= 6
    assert reply.usage["prompt_tokens"] > 4000
    assert (previous[0], previous[-1], previous[1] == user("Task")) == (SYSTEM, history[-1], agent)
    assert f"dropped_messages={len(history) - len(previous)}" in reply.headers["x-turnout-context"]


async def test_a_cut_leaves_room_for_the_reply(lab):
    server, proxy = await lab.pair(window=8000, model=TRUNCATE)
    history = [m for n in range(30) for m in (user(words(300)), assistant("Yes"))] + [user("Now?")]
    await proxy.chat(history, max_tokens=2000)
    assert server.requests[-1].body["max_tokens"] == 2000
    assert await proxy.metric("context_actions_total", action="truncate") == 1


async def test_it_cuts_further_when_the_engine_refuses_what_the_estimate_allowed(lab):
    server, proxy = await lab.pair("ollama", window=2000, model=TRUNCATE)
    history = [m for n in range(12) for m in (user("!" * 500), assistant("Yes"))] + [user("Now?")]
    reply = await proxy.chat(history)
    assert (reply.status, reply.usage["prompt_tokens"] < 2000, len(server.requests)) == (
        200,
        True,
        1,
    )


async def test_it_refuses_when_nothing_more_can_go(lab):
    server, proxy = await lab.pair(window=1000, model=TRUNCATE)
    reply = await proxy.chat([SYSTEM, user("Hi"), assistant("Yes"), user(words(2000))])
    assert (reply.error["code"], len(server.requests)) == ("context_length_exceeded", 0)


async def test_nothing_is_cut_while_a_backend_that_would_hold_it_is_away(lab):
    short, long = await lab.server(window=1000), await lab.server(window=30000)
    proxy = await lab.proxy(short, long, model=TRUNCATE)
    await long.stop()
    await proxy.until_metric("backend_up", 0, backend="b")
    reply = await proxy.chat([user(words(900)), assistant("ok"), user(words(300))])
    assert (reply.status, len(short.requests)) == (503, 0)
