import asyncio
import itertools
import os

import pytest
from starlette.responses import JSONResponse

from proxy.simulator.model import Script
from tests.support.cards import GIB
from tests.support.comfyui import with_comfyui
from tests.support.processes import turnout
from tests.support.waiting import until

LEFT = {"on": ["left"]}


async def test_the_model_goes_to_the_card_beside_comfyui_and_its_real_size_is_learnt(
    real_box, holder, caplog
):
    backends = {
        "coder": real_box.backend("coder", 21.6, vram="16.7GB"),
        "other": real_box.backend("other", 20),
    }
    comfyui, proxy = await with_comfyui(real_box, holder, backends)

    assert (await proxy.chat(model="coder")).content == "I am coder"
    await until(lambda: "uses 21.6 GiB on right, more than the 16.7 GiB planned" in caplog.text)

    # With ComfyUI at 4 GiB the configured size would fit beside it, but the real one does not.
    real_box.sysfs.hold("card1", holder.pid, int(-2.7 * GIB))
    for model in ("other", "coder"):
        assert (await proxy.chat(model=model)).content == f"I am {model}"
    assert real_box.placements == [("coder", "card3"), ("other", "card3"), ("coder", "card3")]
    assert (comfyui.frees, holder.poll()) == ([], None)


@pytest.mark.parametrize(
    ("jobs", "section", "activity"),
    [(0, {}, "idle"), (0, {"free_after": "1h"}, "idle"), (1, {"free_after": "1ms"}, "working")],
)
async def test_when_nothing_fits_the_503_names_who_holds_the_card(
    box, holder, jobs, section, activity
):
    backends, config = {"sim": box.backend("sim", 16.7, **LEFT)}, {"timeouts": {"queue": "600ms"}}
    comfyui, proxy = await with_comfyui(box, holder, backends, jobs, config, **section)
    reply = await proxy.chat(stream=True)
    assert reply.status == 503
    assert (
        "it needs 16.7 GiB and a margin of 1.0 GiB on a card, but left has 17.3 GiB free "
        f"[held by sleep (pid {holder.pid}, 6.7 GiB), ComfyUI is {activity} with 6.7 GiB]"
    ) in reply.error["message"]
    assert (comfyui.frees, box.starts) == ([], [])


async def test_gpus_shows_the_same_holders_beside_every_name(box, holder):
    box.sysfs.hold("card3", holder.pid, 7 * GIB)
    row = turnout("gpus", cwd=box.lab.folder).stdout.splitlines()[-1]
    assert " ".join(row.split()) == (
        "- amd GPU-8accafcdfee6fc4f 0000:07:00.0 card3 1 17.0 GiB 24.0 GiB "
        f"sleep (pid {holder.pid}, 7.0 GiB)"
    )


async def test_a_reserve_stays_free(box):
    proxy = await box.proxy({"sim": box.backend("sim", 20, **LEFT)}, left={"reserve": "4GiB"})
    assert "24.0 GiB free [4.0 GiB reserved]" in (await proxy.chat()).error["message"]


async def test_two_loads_at_once_do_not_pick_the_same_card(box):
    proxy = await box.proxy({name: box.backend(name, 14) for name in "ab"})
    replies = await asyncio.gather(*(proxy.chat(model=name) for name in "ab"))
    assert [reply.content for reply in replies] == ["I am a", "I am b"]
    assert sorted(card for _, card in box.placements) == ["card1", "card3"]


async def test_only_the_least_recently_used_unpinned_backend_is_stopped(box):
    backends = {name: box.backend(name, 7, pinned=name == "p", **LEFT) for name in "pabc"}
    proxy = await box.proxy(backends)
    for name in "pabac":
        assert (await proxy.chat(model=name)).content == f"I am {name}"
    assert [await proxy.metric("backend_up", backend=name) for name in "pabc"] == [1, 1, 0, 1]
    assert await proxy.metric("backend_evictions_total") == 1


async def test_a_backend_that_is_serving_is_never_stopped(box):
    proxy = await box.proxy({name: box.backend(name, 20, **LEFT) for name in "ab"})
    paused = box.flag("a.paused")
    first = asyncio.create_task(proxy.chat(model="a", stream=True))
    await until(lambda: proxy.backend("a").in_flight)
    rival = asyncio.create_task(proxy.chat(model="b"))
    await until(lambda: proxy.backend("a").lifecycle.closed_since < float("inf"))
    late = asyncio.create_task(proxy.chat(model="a"))
    await proxy.until_queued(2)
    assert box.placements == [("a", "card1")]
    paused.unlink()
    assert [r.content[-1] for r in await asyncio.gather(first, rival, late)] == ["a", "b", "a"]
    assert [name for name, _ in box.placements] == ["a", "b", "a"]


async def test_two_busy_models_take_turns_in_batches_and_neither_starves(box):
    proxy = await box.proxy({name: box.backend(name, 20, **LEFT) for name in "ab"})
    served = []

    async def agent(name):
        while len(box.starts) < 4:
            served.append((await proxy.chat(model=name)).content[-1])
            await box.pass_time(0.5)

    await asyncio.gather(agent("a"), agent("b"))
    batches = [(name, len(list(run))) for name, run in itertools.groupby(served)]
    assert len(batches) >= 4
    assert all(size >= 3 for _, size in batches[:3])


async def test_nothing_is_evicted_for_a_request_that_a_loaded_backend_could_serve(box):
    backends = {name: box.backend(name, 20, slots=1, **LEFT) for name in "ab"}
    proxy = await box.proxy(backends, models={"sim": {"backends": ["a", "b"]}})
    replies = await asyncio.gather(*(proxy.chat() for _ in range(6)))
    assert ({reply.backend for reply in replies}, len(box.starts)) == ({"a"}, 1)


@pytest.mark.parametrize(("own_gib", "status"), [(0, 503), (12, 200)])
async def test_vram_is_checked_before_ollama_loads_counting_what_it_evicts(box, own_gib, status):
    box.sysfs.hold("card1", os.getpid(), 16 * GIB)
    ollama = await box.lab.server(
        "ollama", models=["sim", "old"], unloaded={"sim"}, vram=own_gib * GIB
    )
    models = {"sim": {"backends": [{"backend": "a", "vram": "10GiB"}]}}
    proxy = await box.proxy({"a": {"url": ollama, "gpus": "left"}}, models=models)
    assert (await proxy.chat()).status == status
    assert ("sim" in ollama.unloaded) == (status == 503)
    assert (await proxy.chat(model="old")).status == 200


async def test_of_two_sleeping_servers_that_do_not_both_fit_only_one_is_woken(box):
    servers = {
        name: await box.lab.server(asleep=True, script=Script(pause_at=0), models=[name])
        for name in "ab"
    }
    proxy = await box.proxy(
        {n: {"url": s, "gpus": "left", "vram": "14GiB"} for n, s in servers.items()}
    )
    servers["a"].replaced_routes["/props"] = JSONResponse({"is_sleeping": True})  # still loading
    first = asyncio.create_task(proxy.chat(model="a"))
    await until(lambda: servers["a"].active)
    second = asyncio.create_task(proxy.chat(model="b"))
    await proxy.until_queued(1)
    box.sysfs.hold("card1", os.getpid(), 14 * GIB)
    servers["a"].replaced_routes.clear()
    assert ((await second).status, servers["b"].asleep) == (503, True)
    servers["a"].gate.set()
    assert (await first).status == 200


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
    answer = await proxy.admin("gpus/left/disable", **{"for": "1h"})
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
    await proxy.admin("gpus/0000:04:00.0/disable", **{"for": "1ms"})

    async def is_back():
        return (await proxy.chat(model="other")).status == 200

    await until(is_back)
    await proxy.admin("gpus/lfet/disable", 404)
    await proxy.admin("gpus/left/disable", 400, **{"for": "soon"})


async def test_waiting_for_a_load_on_the_same_card_is_not_queueing(box):
    backends = {name: box.backend(name, 20, **LEFT) for name in "ab"}
    proxy, loading = await box.proxy(backends, timeouts={"queue": "2s"}), box.flag("a.loading")
    first = asyncio.create_task(proxy.chat(model="a"))
    await until(lambda: box.starts)
    second = asyncio.create_task(proxy.chat(model="b"))
    await until(
        lambda: any(w.claim.wait.starting > 2.2 and w.number > 1 for w in proxy.scheduler.waiting())
    )
    loading.unlink()
    assert [(await first).content, (await second).content] == ["I am a", "I am b"]
