"""What a real llama-server refuses or gets wrong, directly and then through Turnout."""

import pytest

from tests.support.client import tool, user
from tests.support.histories import AWKWARD, lost_from
from tests.support.templates import TEMPLATES

NO_THINKING = {"reasoning_effort": "none", "temperature": 0}


@pytest.mark.parametrize("family", TEMPLATES)
async def test_every_awkward_history_reaches_the_model(lab, start_llama, family):
    (template := lab.folder / "strict.jinja").write_text(TEMPLATES[family])
    engine = await start_llama("--chat-template-file", template, "-c", "2048", "-lv", "10")
    direct, proxy = await lab.client(engine.url), await lab.proxy(engine)
    refused = []
    for name, messages in AWKWARD.items():
        if (await direct.chat(messages, max_tokens=1)).status != 200:
            refused.append(name)
        reply = await proxy.chat(messages, max_tokens=1, verbose=True)
        assert reply.status == 200, (name, reply.error)
        assert not lost_from(reply.chunks[0]["__verbose"]["prompt"], messages), name
    assert {"cut arguments", "empty arguments", "an old image"} < set(refused)


async def test_schemas_and_a_named_tool(lab, start_llama):
    engine = await start_llama()
    direct, proxy = await lab.client(engine.url), await lab.proxy(engine)
    for schema, repair in (
        ({"type": "string", "pattern": "[0-9]+"}, "schema_patterns"),
        ({"type": "integer", "maximum": 2**63 - 1}, "schema_bounds"),
        ({"$ref": "#/gone"}, "schema_shapes"),
    ):
        fields = {"tools": [tool("find", ids={"type": "array", "items": schema})], "max_tokens": 1}
        assert (await direct.chat(**fields)).status == 400
        assert (await proxy.chat(**fields)).headers["x-turnout-repaired"] == repair

    choice = {"type": "function", "function": {"name": "read_file"}}
    fields = {"tools": [tool("clock"), tool("read_file")], "tool_choice": choice, "max_tokens": 60}
    question = [user("What time is it?")]
    assert (await direct.chat(question, **fields, **NO_THINKING)).calls == []
    assert (await proxy.chat(question, **fields, **NO_THINKING)).calls[0][0] == "read_file"


async def test_a_loop_frees_the_slot(lab, start_llama):
    engine = await start_llama("-c", "2048", "-np", "1", "-t", "2")
    proxy = await lab.proxy(engine)
    reply = await proxy.chat(stream=True, logit_bias=[[" responsibilities", 100]], **NO_THINKING)
    assert (reply.finish, reply.usage["completion_tokens"] < 1000) == ("length", True)
    assert (await proxy.chat(max_tokens=1)).status == 200
