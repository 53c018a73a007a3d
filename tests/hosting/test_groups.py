import asyncio

import pytest

from tests.support.processes import free_port
from tests.support.waiting import until

LEFT = {"on": ["left"]}


async def test_of_a_group_only_one_runs_and_waiting_for_its_load_is_not_queueing(box):
    backends = {name: box.backend(name, 0, on=(), group="desk") for name in "ab"}
    proxy, loading = await box.proxy(backends, timeouts={"queue": "2s"}), box.flag("a.loading")
    first = asyncio.create_task(proxy.chat(model="a"))
    await until(lambda: box.starts)
    second = asyncio.create_task(proxy.chat(model="b"))
    await until(
        lambda: any(w.claim.wait.starting > 2.2 and w.number > 1 for w in proxy.scheduler.waiting())
    )
    assert len(box.starts) == 1
    loading.unlink()
    assert [(await first).content, (await second).content] == ["I am a", "I am b"]
    assert proxy.backend("a").phase == "stopped"
    await proxy.save(backends=backends | {"b": backends["b"] | {"pinned": True}})
    assert (
        "`desk` runs at a time, and b runs and is pinned"
        in (await proxy.chat(model="a")).error["message"]
    )


@pytest.mark.parametrize("enabled", [True, False])
async def test_a_member_that_is_away_does_not_hold_its_group(box, enabled):
    away = {"url": f"127.0.0.1:{free_port()}", "sleep": True, "group": "g", "enabled": enabled}
    proxy = await box.proxy({"away": away, "sim": box.backend("sim", 1, on=(), group="g")})
    assert (await proxy.chat()).content == "I am sim"
