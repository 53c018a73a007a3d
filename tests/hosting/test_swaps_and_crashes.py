"""Contention, crashes and reloads while servers are being started and swapped."""

import asyncio
import contextlib
import os
import signal
import time
from functools import partial
from types import SimpleNamespace

import pytest

from proxy.config.schema import GpuSettings
from proxy.fleet.prober import Prober
from proxy.gpus.cards import Card
from proxy.hosting import managed_server, process
from proxy.hosting.vram_ledger import NamedCard, VramLedger
from proxy.scheduling.queue import Claim, Need
from tests.support.cards import GIB
from tests.support.waiting import until

LEFT = {"on": ["left"]}


@pytest.fixture
def short_turns(monkeypatch):
    monkeypatch.setattr(managed_server, "SHORTEST_TURN", 0.5)
    monkeypatch.setattr(managed_server, "_TURN_PER_LOAD", 0)


@contextlib.asynccontextmanager
async def always_busy(proxy, models, priority=0):
    """Each of these models has a request running, until the block ends. Repeats overlap."""
    scheduler, ended = proxy.scheduler, False

    def claim_on(model, since, catalog):
        renewed = partial(claim_on, model, since)
        return Claim(catalog.models[model], lambda _: Need(), renewed, "agent", priority, since)

    async def agent(position, model):
        await asyncio.sleep(0.2 * position)
        while not ended:
            claim = claim_on(model, time.monotonic(), proxy.fleet.catalog)
            waiter, granted = scheduler.submit(claim), asyncio.Event()
            waiter.on_settled = granted.set
            if not waiter.is_settled:
                await granted.wait()
            await asyncio.sleep(0.2 * len(models))
            scheduler.release(waiter.lease)

    agents = asyncio.gather(*(agent(*pair) for pair in enumerate(models)))
    await until(lambda: all(proxy.backend(m).in_flight == models.count(m) for m in models))
    yield
    ended = True
    await agents


async def test_a_third_model_gets_a_turn_between_two_busy_cards(box, short_turns):
    proxy = await box.proxy({name: box.backend(name, 20) for name in "abc"})
    async with always_busy(proxy, "abab"):
        assert (await proxy.chat(model="c")).content == "I am c"


async def test_a_card_that_was_cleared_goes_to_whom_it_was_cleared_for(box, short_turns):
    proxy = await box.proxy({name: box.backend(name, 20, **LEFT) for name in "ab"})
    async with always_busy(proxy, "a", priority=1):
        await proxy.chat(model="b")
    assert [name for name, _ in box.placements][:2] == ["a", "b"]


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


async def test_a_preload_that_fails_tries_the_other_card(box):
    proxy = await box.proxy({"sim": box.backend("sim", 8, "--fail-on", "card1", preload=True)})
    await proxy.until_metric("backend_up", 1)
    assert box.placements == [("sim", "card1"), ("sim", "card3")]


async def test_giving_a_cards_name_to_another_card_moves_the_server(box):
    proxy = await box.proxy({"sim": box.backend("sim", 8, **LEFT)})
    await proxy.chat()
    await proxy.save(gpus={"left": {"pci": "07:00.0"}})
    await proxy.chat()
    assert box.placements == [("sim", "card1"), ("sim", "card3")]


async def test_queued_requests_outlast_a_crash(box):
    proxy = await box.proxy({"sim": box.backend("sim", 8, slots=1)})
    paused = box.flag("sim.paused")
    first = asyncio.create_task(proxy.chat(stream=True))
    await proxy.until_metric("completion_tokens_total", 1)
    queued = [asyncio.create_task(proxy.chat()) for _ in range(3)]
    await proxy.until_queued(3)
    os.kill(box.starts[0]["pid"], signal.SIGKILL)
    paused.unlink()
    await first
    assert [reply.status for reply in await asyncio.gather(*queued)] == [200, 200, 200]


async def test_a_killed_keeper_does_not_wedge_its_backend(box):
    proxy = await box.proxy({"sim": box.backend("sim", 0, "--detach", on=[])})
    await proxy.chat()
    (started,) = proxy.turnout._host._launchers.values()
    try:
        os.kill(started.process._keeper.pid, signal.SIGKILL)
        await proxy.until_metric("backend_stops_total", 1, reason="exited")
        assert (await proxy.chat()).status == 200
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(box.starts[0]["detached"], signal.SIGKILL)


async def test_faults_in_turnout_itself_do_not_end_the_hosting(box, monkeypatch, caplog):
    def failing_once(owner, name, error):
        real = getattr(owner, name)

        def fail(*arguments):
            monkeypatch.setattr(owner, name, real)
            raise error

        monkeypatch.setattr(owner, name, fail)

    failing_once(process, "_free_port", OSError(24, "Too many open files"))
    failing_once(Prober, "_inspect", KeyError("unforeseen"))
    proxy = await box.proxy({"sim": box.backend("sim", 8)})
    assert (await proxy.chat()).status == 200
    assert sum(bool(record.exc_info) for record in caplog.records) == 2
    caplog.clear()


async def test_an_exporter_sample_from_mid_load_leaves_the_rest_reserved():
    def card(free):
        return Card("nvidia", "GPU-1", free=free * GIB, exporter="http://127.0.0.1:1")

    latest = [card(13)]
    gpus = SimpleNamespace(refresh=lambda: asyncio.sleep(0), find=lambda _: latest[0])
    ledger, before = VramLedger(gpus, None), NamedCard("x", GpuSettings(pci="04:00.0"), card(24))
    waiting = asyncio.create_task(ledger.until_taken("load", [before], 20 * GIB))
    await until(lambda: ledger.room(before, may_reclaim=False).promised == 9 * GIB)
    latest[0] = card(4)
    await waiting
    assert not ledger.is_loading(before)
