import asyncio

import pytest

from tests.support.waiting import until

LEFT = {"on": ["left"]}


@pytest.mark.parametrize("steps", [["unload"], ["gpus/left/disable", "gpus/left/enable"]])
async def test_a_load_that_is_called_off_is_no_failure(box, steps):
    loading = box.flag("sim.loading")
    proxy = await box.proxy({"sim": box.backend("sim", 8, preload=True, **LEFT)})
    await until(lambda: box.starts)
    await proxy.admin(steps[0])
    await until(lambda: proxy.backend("sim").phase == "stopped")
    loading.unlink()
    for step in steps[1:]:
        await proxy.admin(step)
        await until(lambda: proxy.backend("sim").phase == "running")
    assert (await proxy.chat()).content == "I am sim"
    assert await proxy.metric("backend_starts_total", result="failed") == 0


async def test_unload_lets_a_reply_finish_and_the_log_outlives_the_server(box):
    server = await box.lab.server("ollama", models=["lazy"], unloaded={"lazy"})
    backends = {"sim": box.backend("sim", 8, pinned=True, preload=True, **LEFT), "o": server}
    proxy, paused = await box.proxy(backends), box.flag("sim.paused")
    assert (await proxy.admin("models/sim/load"))["gpus"] == ["left"]
    running = asyncio.create_task(proxy.chat(stream=True))
    await until(lambda: proxy.backend("sim").in_flight)
    unloading = asyncio.create_task(proxy.admin("models/sim/unload"))
    await until(lambda: proxy.backend("sim").lifecycle.is_unloading)
    paused.unlink()
    assert ((await running).content, await unloading) == ("I am sim", {"unloaded": ["sim"]})
    assert (box.used("card1"), await proxy.admin("unload")) == (0, {"unloaded": []})
    log = (await proxy.http.get("/admin/backends/sim/log")).json()
    assert log == {"backend": "sim", "lines": ["sim is loading"], "next": 1}
    assert (await proxy.http.get("/admin/backends/sim/log?after=1")).json()["lines"] == []
    await proxy.admin("models/lazy/load")
    assert server.unloaded == set()
    await proxy.admin("models/lazy/unload", 409)
    await proxy.admin("models/nothing/load", 404)


@pytest.mark.parametrize("route", ["models/sim/unload", "unload"])
async def test_those_who_wait_for_a_load_do_not_start_it_again_once_it_is_unloaded(box, route):
    backends = {name: box.backend(name, 8) for name in "ab"}
    proxy = await box.proxy(backends, models={"sim": {"backends": ["a", "b"]}})
    loading = box.flag("a.loading")
    waiting = asyncio.gather(proxy.admin("models/sim/load", 503), proxy.chat(stream=True))
    await until(lambda: box.starts and proxy.scheduler.queued == 2)
    assert await proxy.admin(route) == {"unloaded": ["a"]}
    loading.unlink()
    load, chat = await waiting
    for error in (load["error"], chat.error):
        assert "a: it was unloaded while it was loading" in error["message"]
    await box.pass_time(5)
    assert (len(box.starts), box.used("card1") + box.used("card3")) == (1, 0)
    assert (await proxy.chat()).status == 200


async def test_those_in_its_queue_are_served_before_it_goes(box):
    proxy, paused = await box.proxy({"sim": box.backend("sim", 8, slots=1)}), box.flag("sim.paused")
    chats = asyncio.gather(*(proxy.chat(stream=True) for _ in range(3)))
    await until(lambda: proxy.backend("sim").in_flight and proxy.scheduler.queued == 2)
    unloading = asyncio.create_task(proxy.admin("unload"))
    await until(lambda: proxy.backend("sim").lifecycle.is_unloading)
    paused.unlink()
    assert [reply.content for reply in await chats] == ["I am sim"] * 3
    await unloading
    await box.pass_time(5)
    assert (proxy.backend("sim").phase, len(box.starts)) == ("stopped", 1)


async def test_unloading_everything_makes_room_for_a_request_that_waits(box):
    proxy = await box.proxy({name: box.backend(name, 20, **LEFT) for name in "ab"})
    paused = box.flag("a.paused")
    running = asyncio.create_task(proxy.chat(model="a", stream=True))
    await until(lambda: proxy.backend("a").in_flight)
    waiting = asyncio.create_task(proxy.chat(model="b"))
    await proxy.until_queued(1)
    unloading = asyncio.create_task(proxy.admin("unload"))
    await until(lambda: proxy.backend("a").lifecycle.is_unloading)
    paused.unlink()
    assert [(await running).content, (await waiting).content] == ["I am a", "I am b"]
    assert await unloading == {"unloaded": ["a"]}
