import asyncio

import pytest

from proxy.simulator.model import Script
from tests.caching.test_read_ahead import ANSWER, DROPS, THINKS
from tests.support.client import assistant, bearer, tool, user, words
from tests.support.waiting import until
from tests.support.wire import chunk, frame, raw


def system(day="Monday"):
    return {"role": "system", "content": f"Be kind.\nToday is {day}.\n{words(300)}"}


FIRST = [system(), user(words(200))]
SECOND = [*FIRST, assistant("Paris."), user("And?")]


def pair(lab, **settings):
    return lab.pair(keeps_last_prompt=True, model={"read_ahead": False}, **settings)


async def test_a_prompt_that_was_cached_needs_no_explanation(lab):
    _, proxy = await pair(lab)
    for history in (FIRST, SECOND, SECOND, [system(), user("Another question")]):
        assert "read again" not in await proxy.timeline_of(await proxy.chat(history))


@pytest.mark.parametrize("capture", ["off", "errors", "all"])
async def test_a_changed_line_is_named_and_quoted_only_under_capture(lab, capture):
    _, proxy = await pair(lab, config={"capture": capture, "state": "state"})
    await proxy.chat(FIRST)
    notes = await proxy.timeline_of(await proxy.chat([system("Tuesday"), *SECOND[1:]]))
    assert "Line 2 of message 1 (system) is not as it was in the last turn." in notes
    assert "steady_prompt: true" in notes
    assert ("Today is Tuesday." in notes) is (capture == "all")
    assert 450 < await proxy.metric("reread_tokens_total", reason="changed") < 550
    await proxy.stop()
    stored = b"".join(each.read_bytes() for each in lab.folder.glob("state/usage.sqlite*"))
    assert (b"reread_details" in stored, b"Tuesday" in stored) == (True, False)


async def test_a_quote_is_only_for_the_admin_and_hides_keys(lab):
    keys = {"clients": {"ann": "ANNS-SECRET"}, "viewer_key": "VIEWERS-SECRET"}
    _, proxy = await pair(lab, config={"capture": "all", **keys})
    for day in ("Monday", "token ANNS-SECRET"):
        reply = await proxy.chat([system(day), user("Hi")], bearer("ANNS-SECRET"))
    assert "Today is token [key]." in await proxy.timeline_of(reply)
    path = f"/admin/requests/{reply.headers['x-request-id']}"
    seen = (await proxy.http.get(path, headers=bearer("VIEWERS-SECRET"))).text
    assert ("Line 2" in seen, "Today is" in seen) == (True, False)


async def test_a_new_conversation_is_compared_with_the_agents_last(lab):
    _, proxy = await pair(lab)
    await proxy.chat(FIRST)
    notes = await proxy.timeline_of(await proxy.chat([system("Tuesday"), user("Hi")]))
    assert "Line 2 of message 1 (system) is not as it was in this client's last" in notes


async def test_a_changed_tool_is_named(lab):
    _, proxy = await pair(lab)
    await proxy.chat(FIRST, tools=[tool("a"), tool("b")])
    reply = await proxy.chat(SECOND, tools=[tool("a"), tool("c")])
    assert "Tool 2 in the list of tools" in await proxy.timeline_of(reply)


async def test_a_prompt_that_the_engine_dropped(lab):
    _, proxy = await pair(lab)
    for history in (FIRST, SECOND, "Something else"):
        await proxy.chat(history)
    notes = await proxy.timeline_of(await proxy.chat([*SECOND, assistant("Paris."), user("So?")]))
    assert "The engine had dropped it from its cache. A larger `--cache-ram`" in notes


async def test_a_turn_that_the_template_writes_anew(lab):
    _, proxy = await pair(lab, script=THINKS, template=DROPS)
    await proxy.chat(FIRST, stream=True)
    reply = await proxy.chat([*FIRST, assistant(ANSWER), user("And?")])
    assert "With `read_ahead: true`" in await proxy.timeline_of(reply)


async def test_an_engine_that_reports_no_cache_is_not_blamed(lab):
    _, proxy = await lab.pair("ollama", Script())
    await proxy.chat(FIRST)
    assert "read again" not in await proxy.timeline_of(await proxy.chat(SECOND))


@pytest.mark.parametrize("is_asked_for", [False, True])
async def test_progress_is_shown_to_the_operator_and_to_a_client_that_asks(lab, is_asked_for):
    server, proxy = await lab.pair()
    progress = frame({"choices": [], "prompt_progress": {"total": 3000, "processed": 2048}})
    server.next_replies.append(raw(progress, gate := asyncio.Event(), chunk("stop", content="Hi")))
    fields = {"return_progress": True} if is_asked_for else {}
    asking = asyncio.create_task(proxy.chat(words(3000), stream=True, **fields))

    async def shown():
        listed = (await proxy.http.get("/admin/requests")).json()["requests"]
        return listed and listed[0].get("prompt_progress")

    assert await until(shown) == {"read": 2048, "total": 3000}
    gate.set()
    assert ("prompt_progress" in (await asking).response.text) is is_asked_for
    assert server.requests[-1].body["return_progress"] is True
