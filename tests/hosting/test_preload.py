import os

import pytest

from tests.support.cards import GIB
from tests.support.comfyui import with_comfyui
from tests.support.waiting import until

LEFT = {"on": ["left"]}


async def test_a_preload_that_did_not_fit_starts_when_there_is_room(box, caplog):
    box.sysfs.hold("card1", os.getpid(), 10 * GIB)
    proxy = await box.proxy({"sim": box.backend("sim", 20, preload=True, **LEFT)})
    await until(lambda: "was not preloaded yet" in caplog.text)
    box.sysfs.hold("card1", os.getpid(), -10 * GIB)
    await proxy.until_metric("backend_up", 1, backend="sim")
    assert caplog.text.count("was not preloaded") == 1


async def test_a_preload_stays_away_between_two_jobs(box, holder):
    backends = {"sim": box.backend("sim", 8, preload=True, **LEFT)}
    comfyui, proxy = await with_comfyui(box, holder, backends, comes_first=True)
    await until(lambda: proxy.backend("sim").phase == "running")
    comfyui.jobs = 1
    await until(lambda: proxy.backend("sim").phase == "stopped")
    comfyui.jobs = comfyui.looks = 0
    await until(lambda: comfyui.looks > 15)
    assert (proxy.backend("sim").phase, (await proxy.chat()).status) == ("stopped", 200)


async def test_a_preload_that_fails_tries_the_other_card(box):
    proxy = await box.proxy({"sim": box.backend("sim", 8, "--fail-on", "card1", preload=True)})
    await proxy.until_metric("backend_up", 1)
    assert box.placements == [("sim", "card1"), ("sim", "card3")]


@pytest.mark.parametrize("sleeps", [False, True])
async def test_each_profile_preloads_a_backend_that_has_run_before(box, sleeps):
    sim = box.backend("sim", 18, "--engine", "vllm", sleep=sleeps, **LEFT)
    backends = {"sim": sim, "other": box.backend("other", 18, **LEFT)}
    profiles = {name: {"backends": {"sim": {"preload": True}}} for name in ("day", "night")}
    proxy = await box.proxy(backends, profiles=profiles)
    await proxy.chat()
    for profile in profiles:
        await proxy.chat(model="other")
        await proxy.admin("models/other/unload")
        await box.pass_time(3)
        assert proxy.backend("sim").phase == ("asleep" if sleeps else "stopped")
        await proxy.admin(f"profiles/{profile}")
        await until(lambda: proxy.backend("sim").phase == "running")


async def test_a_preload_that_finds_it_running_does_not_undo_its_idle_stop(box):
    sim = box.backend("sim", 8, idle_stop="5s")
    proxy = await box.proxy({"sim": sim})
    await proxy.chat()
    await proxy.save(backends={"sim": sim | {"preload": True}})
    await box.pass_time(10)
    assert (proxy.backend("sim").phase, len(box.starts)) == ("stopped", 1)
