"""What both builds of llama-server read again, with real templates."""

import asyncio

import pytest

from tests.support.client import assistant, tool, user
from tests.support.engines import RECENT, installed
from tests.support.gguf_files import write_working_projector
from tests.support.histories import PIXEL
from tests.support.waiting import until

pytestmark = pytest.mark.reads_ahead
BUILDS = pytest.mark.parametrize("build", ["llama", RECENT])
SHORT = {"max_tokens": 16, "temperature": 0}
THOUGHT = "The note is in the folder, so I will read it."
CALL = {"id": "a", "type": "function", "function": {"name": "read", "arguments": "{}"}}


def text(subject, count=30):
    return f"The {subject} runs by the old stone bridge. " * count


def unread(reply):
    assert reply.status == 200, reply.error
    return reply.usage["prompt_tokens"] - reply.usage["prompt_tokens_details"]["cached_tokens"]


def qwen(start_llama, build, *flags):
    """Its template drops the thinking of a turn once another follows."""
    template = installed(f"{RECENT}/templates/Qwen3.5-4B.jinja")
    return start_llama("-c", 4096, "--chat-template-file", template, *flags, build=build)


def tool_loop(result):
    calling = assistant("", reasoning_content=THOUGHT, tool_calls=[CALL])
    return [user("Read it."), calling, {"role": "tool", "tool_call_id": "a", "content": result}]


async def ask(proxy, history):
    return await proxy.chat(history, tools=[tool("read")], tool_choice="none", **SHORT)


@pytest.mark.parametrize(
    ("build", "has_an_image"), [("llama", True), (RECENT, True), (RECENT, False)]
)
async def test_a_new_turn_reads_only_its_new_words(lab, start_llama, build, has_an_image):
    write_working_projector(projector := lab.folder / "mmproj.gguf")
    engine = await qwen(start_llama, build, *["--mmproj", projector] * has_an_image)
    proxy = await lab.proxy(engine, model={"reasoning": "off"})
    image = [{"type": "image_url", "image_url": {"url": PIXEL}}] * has_an_image
    history = tool_loop([{"type": "text", "text": text("river")}, *image])
    history.append(assistant((await ask(proxy, history)).content))
    await proxy.until_read_ahead(60)
    assert await proxy.metric("read_ahead_tokens_total") > 250
    assert unread(await ask(proxy, [*history, user("And then?")])) < 30


async def test_a_turn_that_comes_early_profits_from_what_was_read(lab, start_llama):
    proxy = await lab.proxy(await qwen(start_llama, RECENT), model={"reasoning": "off"})
    history = tool_loop(text("river", 90))
    history.append(assistant((await ask(proxy, history)).content))
    await until(lambda: proxy.metric("read_ahead_tokens_total"), 60)
    reply = await ask(proxy, [*history, user("And then?")])
    ahead = await proxy.metric("read_ahead_tokens_total")
    assert reply.usage["prompt_tokens"] - unread(reply) > ahead > 0


@BUILDS
async def test_an_image_in_a_result_keeps_the_loops_thinking(lab, start_llama, build):
    write_working_projector(projector := lab.folder / "mmproj.gguf")
    engine = await qwen(start_llama, build, "--mmproj", projector)
    proxy = await lab.proxy(engine, model={"read_ahead": False})
    image = {"type": "image", "source": {"type": "url", "url": PIXEL}}
    history, usages = [user("Read it.")], []
    for number, content in enumerate((text("river"), [image])):
        thought = {"type": "thinking", "thinking": THOUGHT, "signature": ""}
        use = {"type": "tool_use", "id": f"call{number}", "name": "read", "input": {}}
        result = {"type": "tool_result", "tool_use_id": use["id"], "content": content}
        history += [assistant([thought, use]), user([result])]
        body = {"model": "sim", "max_tokens": 1, "messages": history}
        usages.append((await proxy.post("/v1/messages", body)).usage)
    assert usages[1]["cache_read_input_tokens"] > usages[0]["input_tokens"] - 10


@BUILDS
async def test_every_conversation_of_a_folders_server_survives_a_swap(lab, build):
    (folder := lab.folder / "models").mkdir()
    for name in ("one", "two"):
        (folder / f"{name}.gguf").symlink_to(installed("smollm2.gguf"))
    command = [str(installed(f"{build}/bin/llama-server")), "-t", "1", "--offline"]
    proxy = await lab.proxy(
        folders={"path": str(folder), "command": command, "context": "1K"}, state="state"
    )
    histories = [
        [user(text(each, count))] for each, count in (("river", 30), ("road", 30), ("dog", 38))
    ]
    for turn in range(3):
        for history in histories:
            reply = await proxy.chat(history, model="one", **SHORT)
            assert unread(reply) < 60 if turn else unread(reply) > 250
            history += [assistant(reply.content), user("And then?")]
        assert (await proxy.chat(model="two", **SHORT)).status == 200


async def test_the_progress_of_a_long_prompt_is_shown(lab, start_llama):
    proxy = await lab.proxy(await start_llama("-c", 4096, "-b", 256, build=RECENT))
    prompt = "understanding " * 600
    asking = asyncio.create_task(proxy.chat(prompt, stream=True, max_tokens=1))

    async def progress():
        listed = (await proxy.http.get("/admin/requests")).json()["requests"]
        return listed and listed[0].get("prompt_progress", {}).get("read")

    assert await until(progress, 60) >= 256
    assert "prompt_progress" not in (await asking).response.text
