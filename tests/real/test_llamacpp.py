import asyncio

import pytest
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI

from tests.support.client import assistant, tool, user, words
from tests.support.lab import config_text
from tests.support.processes import serving
from tests.support.waiting import until

QUESTION = "What is the capital of France?"


async def ask(client, stream, **fields):
    """The content and finish reason, as the official SDK reads them."""
    request = {"model": "sim", "messages": [user(QUESTION)], "temperature": 0, **fields}
    async with client.sdk() as sdk:
        if not stream:
            choice = (await sdk.chat.completions.create(**request)).choices[0]
            return choice.message.content, choice.finish_reason
        chunks = [c async for c in await sdk.chat.completions.create(**request, stream=True)]
    choices = [chunk.choices[0] for chunk in chunks]
    return "".join(choice.delta.content or "" for choice in choices), choices[-1].finish_reason


async def test_the_sdk_gets_nothing_directly_and_the_answer_through_turnout(lab, start_llama):
    engine = await start_llama()
    direct = await lab.client(engine.url)
    async with serving(lab.folder, "--backend", engine.url) as (_, url):
        through = await lab.client(url)
        for stream in (False, True):
            for limit, finish in ((80, "stop"), (20, "length")):
                assert await ask(direct, stream, max_tokens=limit) == ("", finish)
                assert "Paris" in (await ask(through, stream, max_tokens=limit))[0]
        assert await through.metric("empty_replies_total", action="follow_up") == 4


async def test_a_second_server_takes_over_when_the_file_disables_the_first(lab, start_llama):
    first, second = await start_llama(), await start_llama()
    config = {"backends": {"a": first, "b": second}, "models": {"sim": {"strategy": "ordered"}}}
    path = lab.folder / "routes.yaml"
    path.write_text(config_text(config))
    async with serving(lab.folder) as (program, url):
        client = await lab.client(url)
        await client.until_metric("backend_up", 2)
        assert (await client.chat(QUESTION, max_tokens=4)).backend == "a"
        config["backends"]["a"] = {"url": first, "enabled": False}
        path.write_text(config_text(config))
        await program.says("reloaded")
        reply = await client.chat(QUESTION, max_tokens=20, temperature=0)
        assert (reply.backend, "Paris" in reply.content) == ("b", True)


async def test_markers_switches_sockets_and_mistakes(lab, start_llama):
    proxy = await lab.proxy(
        await start_llama(), model={"reasoning": {"opened": True}, "context": {"image_tokens": 9}}
    )
    grammar = 'root ::= "France has one capital.</think>It is Paris."'
    for stream in (False, True):
        inline = await proxy.chat(QUESTION, stream=stream, grammar=grammar, reasoning_format="none")
        assert (inline.reasoning, inline.content) == ("France has one capital.", "It is Paris.")
    off = await proxy.chat(QUESTION, reasoning_effort="none", max_tokens=8, temperature=0)
    assert (off.reasoning, "Paris" in off.content) == ("", True)
    budgeted = await proxy.chat(QUESTION, reasoning={"max_tokens": 4}, max_tokens=14, temperature=0)
    assert budgeted.reasoning and budgeted.content
    retried = [user(QUESTION), assistant(""), assistant("")]
    for _ in range(10):  # it closes its socket after every stream
        assert (await proxy.chat(retried, stream=True, max_tokens=1)).finish == "length"
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    refused = await proxy.chat([user([image])], max_tokens=1)
    assert (refused.status, "cannot see images" in refused.error["message"]) == (
        400,
        True,
    )
    assert await proxy.metric("retries_total") == 0


@pytest.mark.parametrize("build", ["llama", "llama-recent"])
async def test_a_required_call_is_made_and_a_time_ends_a_thought(lab, start_llama, build):
    model = {"defaults": {"temperature": 0, "max_tokens": 60}}
    proxy = await lab.proxy(await start_llama(build=build), model=model)
    capital = tool("capital", city={"enum": ["Paris", "Rome"]})
    capital["function"]["parameters"]["required"] = ["city"]
    for stream in (False, True):
        fields = {"tools": [capital], "tool_choice": "required", "reasoning_effort": "none"}
        ((name, arguments),) = (await proxy.chat(QUESTION, stream=stream, **fields)).calls
        assert (name, arguments["city"] in ("Paris", "Rome")) == ("capital", True)
    await proxy.save(models={"sim": {"backends": "a", "reasoning": {"budget": "1ms"}, **model}})
    for stream in (False, True):
        reply = await proxy.chat(QUESTION, stream=stream)
        assert reply.reasoning and reply.content and "time to think" not in reply.response.text
    await proxy.until_metric("over_budget_total", 2)


async def test_the_count_equals_the_engines_own(lab, start_llama):
    """A refusal shows the count, so each prompt goes to a tiny cap and then to the real one."""
    models = {"sim": "a", "tiny": {"backends": "a", "context": 8}}
    proxy = await lab.proxy(await start_llama(), models=models)
    call = {
        "id": "c",
        "type": "function",
        "function": {"name": "weather", "arguments": '{"city":"北京"}'},
    }
    history = [
        user("Weather?"),
        assistant("", reasoning="Look it up.", tool_calls=[call]),
        {"role": "tool", "tool_call_id": "c", "content": "晴 ☀️"},
        assistant("<think>Say so.</think>Sunny."),
        user([{"type": "text", "text": "Thanks"}]),
    ]
    tools = [tool("weather", city={"type": "string"})]
    for prompt, fields in (
        (QUESTION, {}),
        ("山川草木，春夏秋冬。" * 5, {}),
        (QUESTION, {"tools": tools, "reasoning_effort": "none"}),
        (history, {"tools": tools}),
    ):
        refusal = (await proxy.chat(prompt, model="tiny", max_tokens=1, **fields)).error["message"]
        real = (await proxy.chat(prompt, max_tokens=1, **fields)).usage["prompt_tokens"]
        assert refusal.startswith(f"prompt is too long: {real} tokens")


async def test_one_token_under_the_slots_window_is_served_and_one_over_is_refused(lab, start_llama):
    proxy = await lab.proxy(await start_llama("-c", "1024", "-np", "4"))
    assert (await proxy.models())["sim"]["context_length"] == 256
    template = (await proxy.chat(words(1), max_tokens=1)).usage["prompt_tokens"] - 1
    under = await proxy.chat(words(255 - template), max_tokens=1)
    assert under.usage["prompt_tokens"] == 255
    over = await proxy.chat(words(257 - template), max_tokens=1)
    assert over.error["message"].startswith("prompt is too long: 257 tokens > 256 maximum.")
    completion = await proxy.post("/v1/completions", {"model": "sim", "prompt": words(257)})
    assert "257 tokens > 256" in completion.error["message"]
    assert await proxy.metric("retries_total") == 0  # Turnout refused them, not the engine

    chat = ChatOpenAI(model="sim", base_url=f"{proxy.url}/v1", api_key="unused", max_retries=0)
    with pytest.raises(ContextOverflowError):
        await asyncio.to_thread(chat.invoke, words(300))


@pytest.mark.parametrize("thinking", [True, False])
async def test_killing_the_active_server_in_mid_stream_gives_one_complete_reply(
    lab, start_llama, thinking
):
    first, second = await start_llama(), await start_llama()
    proxy = await lab.proxy(
        first, second, model={"strategy": "ordered", "reasoning": {"on_empty": "keep"}}
    )
    request = {
        "model": "sim",
        "messages": [user("Count from 1 to 40: 1, 2, 3, 4,")],
        "temperature": 0,
        "max_tokens": 60,
        "stream": True,
        "stream_options": {"include_usage": True},
        "extra_body": {"ignore_eos": True, "chat_template_kwargs": {"enable_thinking": thinking}},
    }

    async def read(kill_at=None):
        chunks = []
        async with proxy.sdk() as sdk:
            async for chunk in await sdk.chat.completions.create(**request):
                chunks.append(chunk)
                if len(chunks) == kill_at:
                    first.program.kill()
        deltas = [chunk.choices[0].delta for chunk in chunks if chunk.choices]
        field = "reasoning_content" if thinking else "content"
        assert (len({c.id for c in chunks}), chunks[-2].choices[0].finish_reason) == (1, "length")
        usage = chunks[-1].usage
        return (
            "".join(getattr(d, field, None) or "" for d in deltas),
            usage.prompt_tokens,
            usage.completion_tokens,
        )

    assert await read() == await read(kill_at=25)
    assert await proxy.metric("retries_total", backend="a", reason="broken") == 1


async def test_two_long_prompts_in_one_pool_both_succeed(lab, start_llama, caplog):
    proxy = await lab.proxy(await start_llama("-c", "512", "-np", "2", "--kv-unified"))
    fields = {"max_tokens": 12, "ignore_eos": True}
    replies = await asyncio.gather(
        *(proxy.chat(f" {word}" * 340, **fields) for word in ("item", "word"))
    )
    assert [reply.status for reply in replies] == [200, 200]
    assert "shared_context: true" in caplog.text


async def test_it_falls_asleep_while_probed_and_wakes_for_a_request(lab, start_llama):
    proxy = await lab.proxy(
        await start_llama("-c", "512", "--metrics", "--sleep-idle-seconds", "1")
    )
    await until(lambda: not proxy.backend().facts_of("sim").loaded)
    assert (await proxy.chat(QUESTION, max_tokens=2)).status == 200


async def test_the_messages_and_responses_apis_get_an_answer_too(lab, start_llama):
    proxy = await lab.proxy(await start_llama(), model={"defaults": {"temperature": 0}})
    request = {
        "model": "sim",
        "messages": [user(QUESTION)],
    }
    async with proxy.anthropic() as sdk:
        count = await sdk.messages.count_tokens(**request)
        async with sdk.messages.stream(
            **request, max_tokens=60, thinking={"type": "adaptive"}
        ) as stream:
            message = await stream.get_final_message()
        assert [block.type for block in message.content] == ["thinking", "text"]
        assert (
            message.usage.input_tokens + message.usage.cache_read_input_tokens == count.input_tokens
        )
        plain = await sdk.messages.create(**request, max_tokens=60, thinking={"type": "disabled"})
        assert "Paris" in plain.content[0].text
        request["messages"].append(assistant("The capital of France is"))
        async with sdk.messages.stream(**request, max_tokens=4) as stream:
            assert (await stream.get_final_text()).strip().startswith("Paris")
        assert (
            (await sdk.messages.create(**request, max_tokens=4))
            .content[0]
            .text.strip()
            .startswith("Paris")
        )
    async with proxy.sdk().responses.stream(
        model="sim", input=QUESTION, max_output_tokens=200
    ) as stream:
        events = [event async for event in stream]
    assert [item.type for item in events[-1].response.output] == ["reasoning", "message"]
    assert "Paris" in events[-1].response.output[1].content[0].text
