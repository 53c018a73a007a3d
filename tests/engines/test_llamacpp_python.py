import asyncio

import pytest

from proxy.simulator.model import Script
from tests.support.client import words
from tests.support.waiting import until

ENGINE = "llamacpp-python"


async def test_its_models_are_not_asked_for_while_it_writes(lab):
    server, proxy = await lab.pair(ENGINE, Script(pause_at=0))
    asked = asyncio.create_task(proxy.chat(stream=True))
    await until(lambda: server.active)
    probes = len(server.side_requests)
    await until(lambda: len(server.side_requests) > probes + 3)
    server.gate.set()
    assert ((await asked).content, server.misuses) == ("Paris.", [])


async def test_another_server_on_its_port_is_recognised(lab):
    server, proxy = await lab.pair(ENGINE)
    server.engine, server.dialect = "vllm", (await lab.server("vllm")).dialect
    await until(lambda: proxy.backend().engine.name == "vllm")
    assert (await proxy.chat()).content == "Paris."


@pytest.mark.parametrize("stream", [False, True])
async def test_an_overflow_is_told_as_one_and_harms_nobody(lab, stream):
    _, proxy = await lab.pair(ENGINE, window=100)
    for _ in range(4):
        reply = await proxy.chat(words(200), stream=stream, max_tokens=5)
        assert (reply.status, reply.error["code"]) == (400, "context_length_exceeded")
    assert (proxy.backend().state, (await proxy.chat(stream=stream)).content) == ("up", "Paris.")


async def test_a_schema_is_sent_in_the_spelling_that_it_knows(lab):
    server, proxy = await lab.pair(ENGINE, Script("", "{}"))
    schema = {"type": "object"}
    wanted = {"type": "json_schema", "json_schema": {"name": "any", "schema": schema}}
    reply = await proxy.chat(response_format=wanted)
    assert (reply.content, reply.headers["x-turnout-repaired"]) == ("{}", "json_format")
    assert server.requests[-1].body["response_format"] == {"type": "json_object", "schema": schema}
