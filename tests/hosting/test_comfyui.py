import asyncio

import pytest

from proxy.gpus import procfs
from tests.support.comfyui import StandInComfyUi, with_comfyui
from tests.support.waiting import until

LEFT = {"on": ["left"]}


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


async def test_an_idle_comfyui_is_asked_to_free_only_when_that_makes_the_difference(box, holder):
    backends = {
        name: box.backend(name, gib, **LEFT) for name, gib in (("s", 4), ("m", 17), ("xl", 30))
    }
    comfyui, proxy = await with_comfyui(box, holder, backends, free_after="1ms")
    assert [(await proxy.chat(model=model)).status for model in ("s", "xl")] == [200, 503]
    assert comfyui.frees == []
    assert (await proxy.chat(model="m")).content == "I am m"
    assert comfyui.frees == [{"unload_models": True, "free_memory": True}]
    assert await proxy.metric("backend_evictions_total") == 0


@pytest.mark.parametrize(
    "process", ["python3 ComfyUI/main.py", "python main.py", "unknown process"]
)
async def test_a_comfyui_whose_memory_torch_does_not_see_is_asked_too(
    box, holder, monkeypatch, process
):
    monkeypatch.setattr(procfs, "process_name", lambda pid: process)
    comfyui, proxy = await with_comfyui(
        box, holder, {"sim": box.backend("sim", 20, **LEFT)}, free_after="1ms"
    )
    comfyui.hidden_by, comfyui.looks = 75, 0
    await until(lambda: comfyui.looks > 1)
    assert ((await proxy.chat()).content, len(comfyui.frees)) == ("I am sim", 1)


async def test_memory_that_was_not_comfyuis_is_asked_for_once_and_evicts_nothing(
    box, holder, monkeypatch
):
    monkeypatch.setattr(procfs, "process_name", lambda pid: "unknown process")
    backends = {"small": box.backend("small", 4, **LEFT), "big": box.backend("big", 20, **LEFT)}
    comfyui, proxy = await with_comfyui(box, holder, backends, free_after="1ms")
    comfyui.held = 0
    assert [(await proxy.chat(model=name)).status for name in ("small", "big", "big")] == [
        200,
        503,
        503,
    ]
    assert (len(comfyui.frees), await proxy.metric("backend_evictions_total")) == (1, 0)


@pytest.mark.parametrize("delay", [0, 0.3, 5, 27, 33])
async def test_a_chat_waits_while_comfyui_takes_a_card_whose_exporter_lags(box, holder, delay):
    box.exporter_lag = 30
    comfyui = StandInComfyUi(box, "card1", holder.pid, 0)
    section = {"url": await box.lab.serve(comfyui), "comes_first": True}
    left = {"exporter": "http://127.0.0.1:1/metrics", "comfyui": section}
    backends = {"sim": box.backend("sim", 20, **LEFT)}
    proxy = await box.proxy(backends, left=left, poll="2s", timeouts={"queue": "5m"})
    await proxy.chat()
    comfyui.jobs = 1
    await until(lambda: proxy.backend("sim").phase != "running")
    await box.pass_time(delay)
    waiting = asyncio.create_task(proxy.chat())
    await box.pass_time(5)
    assert not waiting.done(), waiting.result().error
    comfyui.jobs = 0
    assert (await waiting).content == "I am sim"
