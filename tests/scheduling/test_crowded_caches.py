"""More conversations than fit in the caches, on timed engines and a clock that jumps."""

import asyncio

import pytest

from proxy.prediction.cache_room import CacheRoom, Lookup, share_kept
from proxy.scheduling import picker
from tests.support import virtual
from tests.support.timed_engine import TimedEngine
from tests.support.virtual import simulated
from tests.support.workloads import agents, batching, message

CACHE, PROMPT = 20_000, 4000


def router(cache=CACHE, **options):
    engine = TimedEngine(**batching(1 / 4, cache_tokens=cache))
    return virtual.Router([engine], streamed=True, **options)


def crowd(ask, turns=14):
    return agents(ask, count=10, turns=turns, opening=PROMPT, output=10, pause=0.5)


async def when_crowded(through, waiting=3):
    """Returns the task of the agents, which are still at work."""
    task = asyncio.create_task(crowd(through.ask))
    while through.scheduler.queued < waiting:
        assert not task.done()
        await asyncio.sleep(0.5)
    return task


@simulated
async def test_taking_turns_in_the_cache_is_faster_than_pushing_each_other_out(monkeypatch):
    await crowd((ours := router()).ask)
    monkeypatch.setattr(picker, "must_wait", lambda *_, **__: False)
    await crowd((plain := router()).ask)
    assert ours.mean < 0.7 * plain.mean
    assert max(ours.seconds) < 3 * max(plain.seconds)


@pytest.mark.parametrize("options", [{"cache": 10 * CACHE}, {"affinity": False}])
@simulated
async def test_nobody_waits_where_all_fit_or_caches_are_ignored(options):
    through, queued = router(**options), []

    async def ask(*request):
        queued.append(through.scheduler.queued)
        await through.ask(*request)

    await crowd(ask, turns=8)
    assert not any(queued)


@pytest.mark.parametrize(
    ("tokens", "priority", "waits"), [(PROMPT, 0, True), (PROMPT, 1, False), (300, 0, False)]
)
@simulated
async def test_a_higher_priority_and_a_short_prompt_do_not_wait(tokens, priority, waits):
    task = await when_crowded(through := router())
    asking = asyncio.create_task(through.ask([message("user", "new", tokens)], 1, "new", priority))
    await asyncio.sleep(0.001)
    assert any(each.claim.client == "new" for each in through.scheduler.waiting()) is waits
    await asyncio.gather(asking, task)


@simulated
async def test_waiting_for_room_never_uses_up_the_queues_timeout():
    through = router(config={"timeouts": {"queue": 8}})
    await (await when_crowded(through, 1))
    assert len(through.seconds) == 140


@simulated
async def test_waiters_that_leave_hold_up_nobody():
    task = await when_crowded(through := router())
    task.cancel()
    await asyncio.sleep(60)
    began = through.now()
    await through.ask([message("user", "new", PROMPT)], 1)
    assert (through.scheduler.queued, through.now() - began < 3) == (0, True)


def test_the_room_is_kept_while_nothing_misses_and_follows_a_cache_that_grew():
    room = CacheRoom()

    def learn(true_room, depths):
        for later in list(depths) * 12:
            room.learn(Lookup(later, 100, share_kept(true_room, later, 100), 1))
        return room.bytes

    assert learn(5000, range(0, 1000, 150)) is None
    assert learn(500, range(0, 1000, 150)) == 500
    assert learn(500, range(0, 400, 50)) == pytest.approx(500, rel=0.2)
    assert learn(5000, range(0, 1000, 150)) is None
