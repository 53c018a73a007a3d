import asyncio

from proxy.config.schema import GpuSettings
from proxy.gpus.cards import Card
from proxy.hosting.snapshot import NamedCard
from proxy.hosting.vram_ledger import VramLedger
from tests.support.cards import GIB
from tests.support.virtual import simulated


class Exporter:
    def __init__(self):
        self.free = 24
        self.card = NamedCard("x", GpuSettings(pci="04:00.0"), self.find(None))
        self.ledger = VramLedger(self, asyncio.get_running_loop().time)

    def find(self, settings):
        return Card("nvidia", "GPU-1", free=self.free * GIB, exporter="http://127.0.0.1:1")

    async def refresh(self):
        pass

    def load(self, gib):
        promise = self.ledger.promise([self.card], gib * GIB)
        return promise, asyncio.create_task(self.ledger.release_when_seen(promise, gib * GIB))

    async def promised_after(self, seconds):
        await asyncio.sleep(seconds)
        return self.ledger.promised_on(self.card) / GIB


@simulated
async def test_a_sample_from_the_middle_of_a_load_leaves_the_rest_promised():
    exporter = Exporter()
    _, following = exporter.load(20)
    exporter.free = 13
    assert await exporter.promised_after(1) == 9
    exporter.free = 4
    assert (await exporter.promised_after(1), following.done()) == (0, True)


@simulated
async def test_a_promise_that_no_sample_shows_ends_with_the_exporters_lag():
    exporter = Exporter()
    exporter.load(20)
    assert [await exporter.promised_after(seconds) for seconds in (39, 2)] == [20, 0]


@simulated
async def test_one_start_cannot_change_or_release_the_promise_of_the_next():
    exporter = Exporter()
    first, following = exporter.load(20)
    await asyncio.sleep(1)
    exporter.ledger.release(first)
    exporter.ledger.promise([exporter.card], 18 * GIB)
    assert (await exporter.promised_after(60), following.done()) == (18, True)


@simulated
async def test_memory_that_was_never_seen_taken_is_awaited_for_the_whole_lag():
    exporter = Exporter()
    ledger, (promise, _) = exporter.ledger, exporter.load(20)
    ledger.expect_back(exporter.card, 20 * GIB, 24 * GIB, promise)
    ledger.release(promise)
    await asyncio.sleep(39)
    assert ledger.awaits_memory(exporter.card)
    await asyncio.sleep(2)
    assert not ledger.awaits_memory(exporter.card)
