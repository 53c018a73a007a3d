"""Contention, crashes and reloads while servers are being started and swapped."""

import asyncio
import contextlib
import os
import signal
from functools import partial

from proxy.fleet.prober import Prober
from proxy.gpus.procfs import parent_of
from proxy.hosting import server_process, supervisor
from proxy.scheduling.claim import Claim, Need
from proxy.scheduling.wait import Wait
from tests.support.cards import GIB
from tests.support.waiting import until

LEFT = {"on": ["left"]}


@contextlib.asynccontextmanager
async def always_busy(proxy, models, priority=0):
    """Each of these models has a request running, until the block ends. Repeats overlap."""
    scheduler, ended = proxy.scheduler, False

    def claim_on(model, wait, since, catalog):
        renewed, model = partial(claim_on, model, wait, since), catalog.models[model]
        return Claim(catalog, model, lambda _: Need(), renewed, wait, since, "agent", priority)

    async def agent(position, model):
        await asyncio.sleep(0.2 * position)
        while not ended:
            now = scheduler.now()
            lease = await scheduler.acquire(claim_on(model, Wait(now), now, proxy.fleet.catalog))
            await asyncio.sleep(0.2 * len(models))
            scheduler.release(lease)

    agents = asyncio.gather(*(agent(*pair) for pair in enumerate(models)))
    await until(lambda: all(proxy.backend(m).in_flight == models.count(m) for m in models))
    yield
    ended = True
    await agents


async def test_a_third_model_gets_a_turn_between_two_busy_cards(box):
    proxy = await box.proxy({name: box.backend(name, 20) for name in "abc"})
    async with always_busy(proxy, "abab"):
        assert (await proxy.chat(model="c")).content == "I am c"


async def test_a_card_that_was_cleared_goes_to_whom_it_was_cleared_for(box):
    proxy = await box.proxy({name: box.backend(name, 20, **LEFT) for name in "ab"})
    async with always_busy(proxy, "a", priority=1):
        await proxy.chat(model="b")
    assert [name for name, _ in box.placements][:2] == ["a", "b"]


async def test_a_server_that_got_a_request_since_the_snapshot_is_not_evicted(box, monkeypatch):
    proxy = await box.proxy({name: box.backend(name, 20, **LEFT) for name in "ab"})
    await proxy.chat(model="a")
    slots, decide = proxy.backend("a").requests, supervisor.decide

    def decide_too_late(*arguments):
        decision = decide(*arguments)
        if getattr(decision.action, "evict", ()):
            monkeypatch.setattr(supervisor, "decide", decide)
            slots.take()
        return decision

    monkeypatch.setattr(supervisor, "decide", decide_too_late)
    waiting = asyncio.create_task(proxy.chat(model="b"))
    await until(lambda: slots.taken)
    await box.pass_time(5)
    assert proxy.backend("a").phase == "running"
    slots.give_back()
    assert (await waiting).content == "I am b"


async def test_simultaneous_requests_start_only_one_of_a_models_backends(box):
    backends = {name: box.backend(name, 14) for name in "ab"}
    proxy = await box.proxy(backends, models={"sim": {"backends": ["a", "b"]}})
    await asyncio.gather(proxy.chat(), proxy.chat())
    assert (proxy.backend("a").phase, proxy.backend("b").phase) == ("running", "stopped")


async def test_a_server_that_filled_its_card_can_start_there_again(box):
    proxy = await box.proxy({"sim": box.backend("sim", 23.2, vram="22GiB", idle_stop="300ms")})
    await proxy.chat()
    await until(lambda: proxy.backend("sim").phase == "stopped")
    assert (await proxy.chat()).status == 200


async def test_what_another_program_took_during_a_load_is_not_learnt(box):
    loading = box.flag("sim.loading")
    proxy = await box.proxy({"sim": box.backend("sim", 0, vram="8GiB", idle_stop="300ms", **LEFT)})
    first = asyncio.create_task(proxy.chat())
    await until(lambda: box.starts)
    box.sysfs.hold("card1", os.getpid(), 8 * GIB)  # as a container, which is no child, would
    box.sysfs.hold("card1", os.getppid(), 10 * GIB)
    loading.unlink()
    await first
    await until(lambda: proxy.backend("sim").phase == "stopped")
    box.sysfs.hold("card1", os.getpid(), -8 * GIB)
    assert (await proxy.chat()).status == 200


async def test_a_draining_server_is_not_evicted_with_its_namesake(box):
    a, b = box.backend("a", 6, **LEFT), box.backend("b", 10, **LEFT)
    proxy = await box.proxy({"a": a, "b": b})
    paused = box.flag("a.paused")
    reply = asyncio.create_task(proxy.chat(model="a", stream=True))
    await proxy.until_metric("completion_tokens_total", 1)
    await proxy.save(backends={"b": b})
    await proxy.save(backends={"a": box.backend("a2", 10, **LEFT), "b": b})
    await proxy.chat(model="a")
    other = asyncio.create_task(proxy.chat(model="b"))
    await until(lambda: other.done() or proxy.scheduler.queued)
    paused.unlink()
    assert ((await reply).content, (await other).content) == ("I am a", "I am b")


async def test_giving_a_cards_name_to_another_card_moves_the_server(box):
    proxy = await box.proxy({"sim": box.backend("sim", 8, **LEFT)})
    await proxy.chat()
    await proxy.save(gpus={"left": {"pci": "07:00.0"}})
    await proxy.chat()
    assert box.placements == [("sim", "card1"), ("sim", "card3")]


async def test_queued_requests_outlast_a_crash(real_box):
    proxy = await real_box.proxy({"sim": real_box.backend("sim", 8, slots=1)})
    paused = real_box.flag("sim.paused")
    first = asyncio.create_task(proxy.chat(stream=True))
    await proxy.until_metric("completion_tokens_total", 1)
    queued = [asyncio.create_task(proxy.chat()) for _ in range(3)]
    await proxy.until_queued(3)
    os.kill(real_box.starts[0]["pid"], signal.SIGKILL)
    paused.unlink()
    await first
    assert [reply.status for reply in await asyncio.gather(*queued)] == [200, 200, 200]


async def test_a_killed_reaper_does_not_wedge_its_backend(real_box):
    proxy = await real_box.proxy({"sim": real_box.backend("sim", 0, "--detach", on=[])})
    await proxy.chat()
    try:
        os.kill(parent_of(real_box.starts[0]["pid"]), signal.SIGKILL)
        await proxy.until_metric("backend_stops_total", 1, reason="exited")
        assert (await proxy.chat()).status == 200
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(real_box.starts[0]["detached"], signal.SIGKILL)


async def test_faults_in_turnout_itself_do_not_end_the_hosting(box, monkeypatch, caplog):
    def failing_once(owner, name, error):
        real = getattr(owner, name)

        def fail(*arguments):
            monkeypatch.setattr(owner, name, real)
            raise error

        monkeypatch.setattr(owner, name, fail)

    failing_once(server_process, "_free_port", OSError(24, "Too many open files"))
    failing_once(Prober, "_inspect", KeyError("unforeseen"))
    proxy = await box.proxy({"sim": box.backend("sim", 8)})
    assert (await proxy.chat()).status == 200
    assert sum(bool(record.exc_info) for record in caplog.records) == 2
    caplog.clear()
