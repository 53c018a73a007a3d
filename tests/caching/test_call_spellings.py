import json

import pytest

from proxy.simulator.model import Script
from tests.support.client import assistant, bearer, tool, user

WRITTEN = {"path": "a", "edit": {"old": 1, "new": "é"}}
SORTED = json.dumps(WRITTEN, sort_keys=True)
TOOLS = [tool("edit")]


@pytest.mark.parametrize("repair", [True, False])
@pytest.mark.parametrize(
    ("key", "sent_back", "is_respelt"),
    [
        ("ANN", SORTED, True),
        ("BOB", SORTED, False),
        ("ANN", SORTED.replace("1", "true"), False),
        ("ANN", json.dumps({"all": False, **WRITTEN}), False),
    ],
)
async def test_only_a_reordered_call_is_respelt(lab, repair, key, sent_back, is_respelt):
    server, proxy = await lab.pair(
        script=Script(answer="", calls=[("edit", WRITTEN)]),
        model={"repair": repair},
        config={"clients": {"ann": "ANN", "bob": "BOB"}},
    )
    (call,) = (await proxy.chat("Hi", bearer("ANN"), tools=TOOLS)).messages()[0]["tool_calls"]
    written, call["function"]["arguments"] = call["function"]["arguments"], sent_back
    server.script = Script()
    result = {"role": "tool", "tool_call_id": call["id"], "content": "Done."}
    for _ in range(2):
        history = [user("Hi"), assistant("", tool_calls=[call]), result]
        await proxy.chat(history, bearer(key), tools=TOOLS)
        (given,) = server.requests[-1].body["messages"][1]["tool_calls"]
        assert given["function"]["arguments"] == (written if is_respelt else sent_back)


async def test_it_holds_through_another_api(lab):
    server, proxy = await lab.pair(script=Script(answer="", calls=[("edit", WRITTEN)]))
    body = {"model": "sim", "max_tokens": 99, "tools": [{"name": "edit", "input_schema": {}}]}
    (use,) = (await proxy.post("/v1/messages", body | {"messages": [user("Hi")]})).chunks[0][
        "content"
    ]
    result = user([{"type": "tool_result", "tool_use_id": use["id"], "content": "Done."}])
    history = [user("Hi"), assistant([use | {"input": json.loads(SORTED)}]), result]
    await proxy.post("/v1/messages", body | {"messages": history})
    (given,) = server.requests[-1].body["messages"][1]["tool_calls"]
    assert list(json.loads(given["function"]["arguments"])) == ["path", "edit"]
