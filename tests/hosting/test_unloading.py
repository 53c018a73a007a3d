import asyncio
import errno
from unittest.mock import AsyncMock

import pytest
from starlette.responses import Response

from proxy.hosting.started_server import StartedServer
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


async def test_unloading_by_name_also_calls_off_a_start_that_is_still_to_come(box):
    proxy = await box.proxy({name: box.backend(name, 20, **LEFT) for name in "ab"})
    paused = box.flag("a.paused")
    running = asyncio.create_task(proxy.chat(model="a", stream=True))
    await until(lambda: proxy.backend("a").in_flight)
    waiting = asyncio.create_task(proxy.chat(model="b"))
    await proxy.until_queued(1)
    await proxy.admin("models/b/unload")
    paused.unlink()
    assert [(await running).status, (await waiting).status, len(box.starts)] == [200, 503, 1]
    assert (await proxy.chat(model="b")).content == "I am b"


async def test_a_server_that_others_keep_busy_is_not_unloaded_and_goes_on_serving(box):
    server = await box.lab.server("vllm", others_waiting=1)
    proxy = await box.proxy({"sim": {"url": server, "sleep": True}})
    assert "could not be put to sleep" in (await proxy.admin("unload", 409))["error"]["message"]
    assert (await proxy.chat()).status == 200


async def test_an_unload_ends_when_its_backend_is_removed_meanwhile(box):
    sleeper, other = await box.lab.server("vllm", asleep=True), await box.lab.server("vllm")
    may_wake = asyncio.Event()

    async def wake(scope, receive, send):
        await may_wake.wait()
        await Response()(scope, receive, send)

    sleeper.replaced_routes["/wake_up"] = wake
    proxy = await box.proxy_with(backends={"a": {"url": sleeper, "sleep": True}})
    chat = asyncio.create_task(proxy.chat())
    await until(lambda: proxy.backend("a").phase == "waking")
    unloading = asyncio.create_task(proxy.admin("unload"))
    await until(lambda: proxy.backend("a").lifecycle.is_unloading)
    await proxy.save(backends={"b": {"url": other}})
    await until(unloading.done)
    may_wake.set()
    assert (unloading.result(), (await chat).status) == ({"unloaded": ["a"]}, 200)


async def test_a_stop_command_that_cannot_be_started_is_left_to_the_reaper(real_box, monkeypatch):
    stopped = real_box.lab.folder / "stopped"
    backend = real_box.backend("sim", 8, stop_command=["touch", str(stopped)], **LEFT)
    proxy = await real_box.proxy({"sim": backend})
    assert (await proxy.chat()).status == 200
    with monkeypatch.context() as patch:
        short = AsyncMock(side_effect=OSError(errno.EMFILE, "Too many open files"))
        patch.setattr(asyncio, "create_subprocess_exec", short)
        assert await proxy.admin("unload") == {"unloaded": ["sim"]}
    assert stopped.exists()
    assert (await proxy.chat()).status == 200


@pytest.mark.parametrize("method", ["_look_at_its_files", "_report_stop"])
async def test_a_fault_in_turnout_leaves_no_server_between_two_phases(
    box, monkeypatch, caplog, method
):
    proxy = await box.proxy({"sim": box.backend("sim", 20, **LEFT)})
    with monkeypatch.context() as patch:
        patch.setattr(StartedServer, method, AsyncMock(side_effect=RuntimeError("a fault")))
        assert (await proxy.chat()).status == (200 if method == "_report_stop" else 503)
        await proxy.admin("unload")
    assert "met a fault in Turnout" in caplog.text
    caplog.clear()
    await box.pass_time(10)
    assert (proxy.backend("sim").phase, box.used("card1")) == ("stopped", 0)
    assert (await proxy.chat()).status == 200
