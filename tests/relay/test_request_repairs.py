"""A server refuses an ordinary request, and the client gets an answer all the same."""

import threading

import pytest

from proxy.chat.repairs.table import mended
from proxy.relay import draft
from tests.support.client import tool, user
from tests.support.histories import AWKWARD, lost_from, with_image
from tests.support.templates import TEMPLATES, StrictServer
from tests.support.wire import failing

LATE = AWKWARD["a late system message"]
NOT_FIRST = "System message must be at the beginning."
both_ways = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture
def strict(lab):
    return lambda engine="vllm": lab.enter(StrictServer(engine).running())


@pytest.mark.parametrize("engine", ["llamacpp", "vllm"])
@pytest.mark.parametrize("family", TEMPLATES)
async def test_every_awkward_history_is_answered(lab, strict, family, engine):
    server = await strict(engine)
    server.family, proxy = family, await lab.proxy(server)
    for number, (name, messages) in enumerate(AWKWARD.items()):
        reply = await proxy.chat(messages, stream=number % 2 == 1)
        assert (reply.content, lost_from(server.prompt, messages)) == ("Paris.", set()), name
    assert await proxy.metric("backend_up") == 1


@both_ways
async def test_a_repair_is_learned_once_and_shown_everywhere(lab, strict, stream, caplog):
    proxy = await lab.proxy(server := await strict())
    for requests in (2, 3):
        reply = await proxy.chat(LATE, stream=stream)
        assert (reply.headers["x-turnout-repaired"], len(server.requests)) == (
            "late_system",
            requests,
        )
        assert caplog.records[-1].fields["repaired"] == "late_system"
    assert server.requests[-1].body["messages"][:3] == LATE[:3]
    assert caplog.text.count("model sim on backend a needs the repair late_system") == 1
    assert await proxy.metric("repairs_total", model="sim", kind="late_system") == 2
    assert "x-turnout-repaired" not in (await proxy.chat(stream=stream)).headers


async def test_a_backend_that_takes_the_request_gets_it_unchanged(lab, strict):
    picky, easy = await strict(), await lab.server("vllm")
    proxy = await lab.proxy(picky, easy, model={"affinity": False})
    replies = [await proxy.chat(LATE) for _ in range(4)]
    assert {reply.backend for reply in replies} == {"a", "b"}
    assert all(request.body["messages"] == LATE for request in easy.requests)


async def test_what_was_learned_outlives_a_restart(lab, strict):
    server = await strict()
    for requests in (2, 3):
        proxy = await lab.proxy(server, state="state")
        assert ((await proxy.chat(LATE)).status, len(server.requests)) == (200, requests)
        await proxy.stop()


async def test_a_server_that_comes_back_may_have_another_template(lab, strict):
    proxy = await lab.proxy(server := await strict())
    await proxy.chat(LATE)
    await server.stop()
    await proxy.until_metric("backend_up", 0)
    server.family = "llama"
    await server.start()
    await proxy.until_metric("backend_up", 1)
    await proxy.chat(LATE)
    assert server.requests[-1].body["messages"] == LATE


@pytest.mark.parametrize(
    ("setting", "status"), [(False, 400), (["alternation"], 400), (["late_system"], 200)]
)
async def test_the_config_chooses_the_repairs(lab, strict, setting, status):
    proxy = await lab.proxy(await strict(), model={"repair": setting})
    reply = await proxy.chat(LATE)
    assert (reply.status, NOT_FIRST in reply.response.text) == (status, status == 400)


async def test_what_cannot_be_mended_gets_the_engines_words_and_teaches_nothing(lab, strict):
    proxy = await lab.proxy(server := await strict())
    reply = await proxy.chat([*LATE, with_image("See?")])
    assert (reply.status, "image input is not supported" in reply.error["message"]) == (400, True)
    server.next_replies.extend([failing(400, "temperature is too high")])
    assert "too high" in (await proxy.chat(LATE)).error["message"]
    assert (proxy.backend().quirks, await proxy.metric("repairs_total")) == ({}, 0)


@pytest.mark.parametrize(
    ("engine", "refusal", "fields", "sent"),
    [
        (
            "sglang",
            "Unexpected reasoning effort high. Supported types are xhigh (default), and low.",
            {"reasoning_effort": "high"},
            {"reasoning_effort": "xhigh", "chat_template_kwargs": None},
        ),
        (
            "vllm",
            "`tools` must not be an empty array.",
            {"tools": [], "tool_choice": "auto"},
            {"tools": None, "tool_choice": None},
        ),
    ],
)
async def test_refused_fields(lab, engine, refusal, fields, sent):
    server, proxy = await lab.pair(engine)
    server.next_replies.append(failing(400, refusal))
    for _ in range(2):
        assert (await proxy.chat(**fields)).content == "Paris."
        assert {name: server.requests[-1].body.get(name) for name in sent} == sent


@pytest.mark.parametrize(("engine", "ignores_it"), [("llamacpp", True), ("vllm", False)])
async def test_a_named_tool_is_made_the_only_one_where_the_name_is_ignored(lab, engine, ignores_it):
    server, proxy = await lab.pair(engine)
    tools = [tool("clock"), tool("read_file")]
    choice = {"type": "function", "function": {"name": "read_file"}}
    await proxy.chat(tools=tools, tool_choice=choice)
    body = server.requests[0].body
    expected = (tools[1:], "required") if ignores_it else (tools, choice)
    assert (body["tools"], body["tool_choice"]) == expected


async def test_the_other_apis_are_mended_too(lab, strict):
    server = await strict()
    server.family, proxy = "gemma", await lab.proxy(server)
    message = await proxy.anthropic().messages.create(
        model="sim", max_tokens=99, system="Be brief.", messages=[user("Hi")]
    )
    response = await proxy.sdk().responses.create(model="sim", instructions="Be brief.", input="Hi")
    assert message.content[0].text == response.output_text == "Paris."


async def test_a_long_history_is_mended_off_the_event_loop(lab, strict, monkeypatch):
    proxy, threads = await lab.proxy(await strict()), []

    def spy(*arguments):
        threads.append(threading.current_thread())
        return mended(*arguments)

    monkeypatch.setattr(draft, "mended", spy)
    assert [(await proxy.chat(LATE * 100)).status for _ in range(2)] == [200, 200]
    assert (len(threads), threading.current_thread() in threads) == (2, False)
