"""More conversations than fit in the caches, on timed engines and a clock that jumps."""

import asyncio
import random

import pytest

from proxy.prediction import crowding
from proxy.prediction.cache_room import CacheRoom, Lookup, share_kept
from proxy.scheduling import picker
from tests.support import virtual
from tests.support.timed_engine import TimedEngine
from tests.support.virtual import simulated
from tests.support.workloads import agents, batching, message

CACHE, PROMPT = 20_000, 4000


def engine(cache=CACHE, speed=1 / 4, **settings):
    return TimedEngine(**batching(speed, cache_tokens=cache, **settings))


def router(cache=CACHE, **options):
    return virtual.Router([engine(cache)], streamed=True, **options)


def crowd(ask, turns=14, count=10):
    return agents(ask, count=count, turns=turns, opening=PROMPT, output=10, pause=0.5)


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


@simulated
async def test_conversations_that_are_over_keep_nobody_waiting():
    through = virtual.Router([engine(3 * CACHE, tells_cached=True)], streamed=True)
    await agents(through.ask, count=8, turns=8, opening=10_000, output=10, pause=0.5)
    await asyncio.sleep(6)
    for number in range(3):
        await through.ask([message("user", f"new {number}", 10_000)], 10)
    assert max(through.seconds[-3:]) < 1.1 * through.seconds[-3]


@simulated
async def test_one_models_crowd_does_not_hold_up_another_model():
    async def seconds_beside(count):
        models = {"sim": {"backends": "b0"}, "other": {"backends": "b1"}}
        engines = [engine(tells_cached=True) for _ in models]
        through = virtual.Router(engines, streamed=True, models=models)

        def ask_the_other(history, output):
            return through.ask([message("system", "other", 1), *history], output, model="other")

        task = asyncio.create_task(crowd(through.ask, count=count))
        await asyncio.sleep(170)
        began = through.now()
        await crowd(ask_the_other, count=7, turns=8)
        task.cancel()
        return through.now() - began

    assert await seconds_beside(30) < 1.1 * await seconds_beside(1)


@simulated
async def test_waiting_for_room_beats_a_backend_that_is_far_slower():
    engines = [engine(tells_cached=True), engine(20 * CACHE, 1 / 200, tells_cached=True)]
    through = virtual.Router(engines, streamed=True)
    await through.ask([message("user", "first", PROMPT)], 10)
    await through.ask([message("user", "trial", PROMPT)], 10)
    through.picks.clear()
    await crowd(through.ask)
    assert set(through.picks) == {"b0"}


@simulated
async def test_clients_take_turns_at_the_room():
    task = await when_crowded(through := router(), 5)
    ahead = through.scheduler.waiting()
    await through.ask([message("user", "new", PROMPT)], 1, "new")
    assert sum(each.outcome is None for each in ahead) >= 3
    task.cancel()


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


@simulated
async def test_reading_in_a_lull_is_faster_than_stalling_the_replies(monkeypatch):
    async def mean():
        through = router()
        await agents(through.ask, count=12, turns=20, opening=PROMPT, output=(20, 60), pause=1.5)
        return through.mean

    in_lulls = await mean()
    monkeypatch.setattr(crowding, "_READINGS_FOR_A_LULL", 0)
    assert in_lulls < 0.95 * await mean()


@simulated
async def test_the_line_for_a_fast_engine_favours_long_prompts_and_a_slow_ones_short_ones():
    engines = [engine(speed=each, tells_cached=True) for each in (1 / 2, 1 / 8)]
    through = virtual.Router(engines, streamed=True)
    task = asyncio.create_task(crowd(through.ask, turns=40, count=20))
    await asyncio.sleep(200)
    picks = {3000: [], 9000: []}

    async def ask(number, tokens):
        picks[tokens].append(await through.ask([message("user", f"{number}/{tokens}", tokens)], 5))

    for number in range(6):
        await asyncio.gather(*(ask(number, tokens) for tokens in picks))
    assert not task.done()
    task.cancel()
    assert set(picks[9000]) == {"b0"} and "b1" in picks[3000]


@pytest.mark.parametrize("seed", range(20))
@simulated
async def test_equal_engines_never_fall_back_to_reading_every_prompt_whole(seed):
    engines, chance = [TimedEngine(), TimedEngine()], random.Random(seed)
    through = virtual.Router(engines)

    async def ask(*request):
        await asyncio.sleep(chance.uniform(0, 0.03))
        await through.ask(*request)

    await agents(ask, count=8, turns=6, opening=2000, output=(5, 60), pause=0.5)
    assert sum(e.cached_tokens for e in engines) > 0.25 * sum(e.prompt_tokens for e in engines)
