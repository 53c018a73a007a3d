import asyncio

import pytest

from proxy.simulator.model import Script
from tests.support.client import bearer
from tests.support.waiting import until

EXPLAIN = "/admin/explain?model=sim"


async def test_once_there_is_a_client_a_key_is_required(lab):
    server, proxy = await lab.pair(config={"clients": {"me": "k1"}})
    assert [(await proxy.chat(headers=h)).status for h in (None, bearer("k2"))] == [401, 401]
    assert (await proxy.http.get("/v1/models")).status_code == 401
    assert not server.requests
    for headers in (bearer("k1"), {"x-api-key": "k1"}):
        assert (await proxy.chat(headers=headers)).status == 200
    assert "k1" not in str(server.requests[-1].headers.values())
    assert await proxy.metric("requests_total", client="me", outcome="ok") == 2


async def test_anonymous_takes_any_other_key_and_sees_only_its_models(lab):
    clients = {"me": "k1", "anonymous": {"models": "pub*"}}
    _, proxy = await lab.pair("vllm", models=["sim", "public"], config={"clients": clients})
    assert (await proxy.chat(headers=bearer("none"))).status == 403
    assert (await proxy.chat(model="public")).status == 200
    assert list(await proxy.models()) == ["public"]
    assert "sim" not in (await proxy.chat(model="x")).error["message"]
    assert list(await proxy.models(**bearer("k1"))) == ["sim", "public"]


async def test_max_concurrent(lab):
    clients = {"anonymous": {"max_concurrent": 1}}
    server, proxy = await lab.pair(script=Script(pause_at=0), config={"clients": clients})
    first = asyncio.create_task(proxy.chat())
    await until(lambda: server.active)
    second = await proxy.chat()
    assert (second.status, second.headers["retry-after"]) == (429, "1")
    server.gate.set()
    assert ((await first).status, (await proxy.chat()).status) == (200, 200)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"host": "localhost:4000", "origin": "http://localhost:4000"}, 200),
        ({"origin": "http://example.org"}, 403),
        ({"origin": "http://127.0.0.1:1"}, 403),
        ({"origin": "null"}, 403),
        ({"host": "rebound.example.org"}, 403),
        ({"x-forwarded-for": "203.0.113.9"}, 403),
    ],
)
async def test_without_an_admin_key_only_direct_local_callers_are_admins(lab, headers, status):
    _, proxy = await lab.pair()
    assert (await proxy.http.get(EXPLAIN, headers=headers)).status_code == status


async def test_with_an_admin_key_nothing_else_will_do(lab):
    _, proxy = await lab.pair(config={"admin_key": "root", "clients": {"me": "k1"}})
    statuses = [
        (await proxy.http.get(EXPLAIN, headers=headers)).status_code
        for headers in ({}, bearer("k1"), bearer("root"))
    ]
    assert statuses == [401, 401, 200]
