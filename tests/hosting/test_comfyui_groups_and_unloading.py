"""To ComfyUI, to the operator, and to the others of a group."""

import asyncio
import os

import pytest

from proxy.hosting import managed_server
from proxy.scheduling import scheduler
from tests.support.cards import GIB
from tests.support.comfyui import with_comfyui
from tests.support.processes import free_port
from tests.support.waiting import until

LEFT = {"on": ["left"]}


@pytest.fixture(autouse=True)
def short_turns(monkeypatch):
    monkeypatch.setattr(managed_server, "_PAUSE_THAT_ENDS_A_TURN", 0.05)


async def admin(proxy, path, status=200, **query):
    response = await proxy.http.post(f"/admin/{path}", params=query)
    assert response.status_code == status, response.text
    return response.json()


async def reasons_in_the_queue(proxy):
    queue = (await proxy.http.get("/admin/status")).json()["queue"]
    return " ".join(why for waiter in queue for why in waiter["reasons"].values())


async def test_a_comfyui_that_comes_first_has_the_card_while_it_works(box, holder):
    backends = {"sim": box.backend("sim", 8, preload=True, **LEFT)}
    backends["kept"] = box.backend("kept", 2, preload=True, pinned=True, **LEFT)
    comfyui, proxy = await with_comfyui(
        box, holder, backends, 0, {"models": {"sim": "sim"}}, comes_first=True
    )
    paused = box.flag("sim.paused")
    running = asyncio.create_task(proxy.chat(stream=True))
    await until(lambda: proxy.backend("sim").in_flight and proxy.backend("kept").phase == "running")
    comfyui.jobs, comfyui.looks = 1, 0
    await until(lambda: comfyui.looks > 8)
    paused.unlink()
    assert (await running).content == "I am sim"
    await proxy.until_metric("backend_stops_total", 1, reason="comfyui")
    waiting = asyncio.create_task(proxy.chat())

    async def says_why():
        return "ComfyUI is working on left" in await reasons_in_the_queue(proxy)

    await until(says_why)
    assert (len(box.starts), (await proxy.chat(model="kept")).status) == (2, 200)
    comfyui.jobs = 0
    assert (await waiting).content == "I am sim"


async def test_a_request_outwaits_a_job_unless_it_has_somewhere_else_to_go(box, holder):
    spare = await box.lab.server(models=["spare"])
    backends = {"sim": box.backend("sim", 20, **LEFT), "b": spare}
    models = {"sim": {}, "spare": {}, "hasty": {"backends": "sim", "fallback": "spare"}}
    comfyui, proxy = await with_comfyui(
        box, holder, backends, 1, {"models": models}, free_after="200ms"
    )
    waiting = asyncio.create_task(proxy.chat())
    assert (await proxy.chat(model="hasty")).backend == "b"
    assert (waiting.done(), comfyui.frees) == (False, [])
    comfyui.jobs = 0
    assert ((await waiting).content, len(comfyui.frees)) == ("I am sim", 1)


async def test_a_disabled_card_is_left_and_comes_back_by_itself_across_a_restart(box):
    outsider = await box.lab.server(models=["other"])
    backends = {
        "sim": box.backend("sim", 8, pinned=True),
        "o": {"url": outsider, "gpus": "04:00.0"},
    }
    box.sysfs.hold("card3", os.getpid(), GIB)
    proxy, paused = await box.proxy(backends), box.flag("sim.paused")
    running = asyncio.create_task(proxy.chat(stream=True))
    await until(lambda: proxy.backend("sim").in_flight)
    answer = await admin(proxy, "gpus/left/disable", **{"for": "1h"})
    assert (answer["enabled"], answer["in_flight"], answer["backends"]) == (False, 1, ["sim"])
    later = asyncio.create_task(proxy.chat())
    await proxy.until_queued(1)
    paused.unlink()
    assert [(await running).content, (await later).content] == ["I am sim"] * 2
    assert (box.placements, box.used("card1")) == ([("sim", "card1"), ("sim", "card3")], 0)
    refusal = f"left is disabled until {answer['disabled_until']}"

    await proxy.stop()
    proxy = await box.proxy(
        {"o": {"url": outsider, "gpus": "left"}}, left={"disabled_until": answer["disabled_until"]}
    )
    assert refusal in (await proxy.chat(model="other")).error["message"]
    await admin(proxy, "gpus/0000:04:00.0/disable", **{"for": "1ms"})

    async def is_back():
        return (await proxy.chat(model="other")).status == 200

    await until(is_back)
    await admin(proxy, "gpus/lfet/disable", 404)
    await admin(proxy, "gpus/left/disable", 400, **{"for": "soon"})


async def test_of_a_group_only_one_runs_and_waiting_for_its_load_is_not_queueing(box):
    backends = {name: box.backend(name, 0, on=(), group="desk") for name in "ab"}
    proxy, loading = await box.proxy(backends, timeouts={"queue": "2s"}), box.flag("a.loading")
    first = asyncio.create_task(proxy.chat(model="a"))
    await until(lambda: box.starts)
    second = asyncio.create_task(proxy.chat(model="b"))
    await until(
        lambda: any(w.seconds_starting > 2.2 and w.number > 1 for w in proxy.scheduler.waiting())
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


async def test_waiting_for_a_load_on_the_same_card_is_not_queueing(box):
    backends = {name: box.backend(name, 20, **LEFT) for name in "ab"}
    proxy, loading = await box.proxy(backends, timeouts={"queue": "2s"}), box.flag("a.loading")
    first = asyncio.create_task(proxy.chat(model="a"))
    await until(lambda: box.starts)
    second = asyncio.create_task(proxy.chat(model="b"))
    await until(
        lambda: any(w.seconds_starting > 2.2 and w.number > 1 for w in proxy.scheduler.waiting())
    )
    loading.unlink()
    assert [(await first).content, (await second).content] == ["I am a", "I am b"]


async def test_a_preload_that_did_not_fit_starts_when_there_is_room(box, caplog):
    box.sysfs.hold("card1", os.getpid(), 10 * GIB)
    proxy = await box.proxy({"sim": box.backend("sim", 20, preload=True, **LEFT)})
    await until(lambda: "was not preloaded yet" in caplog.text)
    box.sysfs.hold("card1", os.getpid(), -10 * GIB)
    await proxy.until_metric("backend_up", 1, backend="sim")
    assert caplog.text.count("was not preloaded") == 1


async def ordered_beside_another_model(box):
    backends = {name: box.backend(name, 20, **LEFT) for name in ("first", "other")}
    backends["second"] = box.backend("second", 20, on=["right"])
    return await box.proxy(
        backends, models={"sim": {"backends": ["first", "second"], "strategy": "ordered"}}
    )


async def test_ordered_does_not_go_back_at_the_cost_of_another_model(box, monkeypatch):
    monkeypatch.setattr(scheduler, "_SHORTEST_PAUSE", 0)
    proxy = await ordered_beside_another_model(box)
    await asyncio.gather(admin(proxy, "models/other/load"), admin(proxy, "models/second/load"))
    assert ((await proxy.chat()).backend, len(box.starts)) == ("second", 2)


async def test_ordered_does_not_wait_for_another_models_load_to_go_back(box, monkeypatch):
    monkeypatch.setattr(scheduler, "_LONGEST_PAUSE", 0)
    proxy = await ordered_beside_another_model(box)
    await admin(proxy, "models/second/load")
    loading, other = box.flag("other.loading"), asyncio.create_task(proxy.chat(model="other"))
    await until(lambda: len(box.starts) == 2)
    assert (await proxy.chat()).backend == "second"
    loading.unlink()
    await other


@pytest.mark.parametrize("steps", [["unload"], ["gpus/left/disable", "gpus/left/enable"]])
async def test_a_load_that_is_called_off_is_no_failure(box, steps):
    loading = box.flag("sim.loading")
    proxy = await box.proxy({"sim": box.backend("sim", 8, preload=True, **LEFT)})
    await until(lambda: box.starts)
    await admin(proxy, steps[0])
    await until(lambda: proxy.backend("sim").phase == "stopped")
    loading.unlink()
    for step in steps[1:]:
        await admin(proxy, step)
        await until(lambda: proxy.backend("sim").phase == "running")
    assert (await proxy.chat()).content == "I am sim"
    assert await proxy.metric("backend_starts_total", result="failed") == 0


@pytest.mark.parametrize("enabled", [True, False])
async def test_a_member_that_is_away_does_not_hold_its_group(box, enabled):
    away = {"url": f"127.0.0.1:{free_port()}", "sleep": True, "group": "g", "enabled": enabled}
    proxy = await box.proxy({"away": away, "sim": box.backend("sim", 1, on=(), group="g")})
    assert (await proxy.chat()).content == "I am sim"


async def test_a_preload_stays_away_between_two_jobs(box, holder):
    backends = {"sim": box.backend("sim", 8, preload=True, **LEFT)}
    comfyui, proxy = await with_comfyui(box, holder, backends, comes_first=True)
    await until(lambda: proxy.backend("sim").phase == "running")
    comfyui.jobs = 1
    await until(lambda: proxy.backend("sim").phase == "stopped")
    comfyui.jobs = comfyui.looks = 0
    await until(lambda: comfyui.looks > 15)
    assert (proxy.backend("sim").phase, (await proxy.chat()).status) == ("stopped", 200)


async def test_unload_lets_a_reply_finish_and_the_log_outlives_the_server(box):
    server = await box.lab.server("ollama", models=["lazy"], unloaded={"lazy"})
    backends = {"sim": box.backend("sim", 8, pinned=True, preload=True, **LEFT), "o": server}
    proxy, paused = await box.proxy(backends), box.flag("sim.paused")
    assert (await admin(proxy, "models/sim/load"))["gpus"] == ["left"]
    running = asyncio.create_task(proxy.chat(stream=True))
    await until(lambda: proxy.backend("sim").in_flight)
    unloading = asyncio.create_task(admin(proxy, "models/sim/unload"))
    await until(lambda: proxy.backend("sim").closed_since < 0)
    paused.unlink()
    assert ((await running).content, await unloading) == ("I am sim", {"unloaded": ["sim"]})
    assert (box.used("card1"), await admin(proxy, "unload")) == (0, {"unloaded": []})
    log = (await proxy.http.get("/admin/backends/sim/log")).json()
    assert log == {"backend": "sim", "lines": ["sim is loading"], "next": 1}
    assert (await proxy.http.get("/admin/backends/sim/log?after=1")).json()["lines"] == []
    await admin(proxy, "models/lazy/load")
    assert server.unloaded == set()
    await admin(proxy, "models/lazy/unload", 409)
    await admin(proxy, "models/nothing/load", 404)
