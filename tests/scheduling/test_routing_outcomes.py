"""What users would feel, on timed engines and a clock that jumps. No real time passes."""

import asyncio
import itertools
import random
import statistics
from collections import Counter

import pytest

from proxy.chat.prefixes import Prefixes, prefixes_of
from proxy.prediction import prefix_cache
from proxy.prediction.speeds import Rates, Speeds, Work
from proxy.scheduling.claim import Need
from tests.support import virtual
from tests.support.timed_engine import TimedEngine
from tests.support.virtual import simulated
from tests.support.workloads import (
    AGENTS,
    CHATS,
    OTHERS,
    PROGRAMS,
    QUIET,
    SLOW,
    agents,
    batching,
    chats,
    message,
)


def router_over(*engines, **options):
    return virtual.Router([TimedEngine(**settings) for settings in engines], **options)


def cached_share(router):
    engines = router.engines.values()
    return sum(e.cached_tokens for e in engines) / sum(e.prompt_tokens for e in engines)


async def by_rotation(workload):
    engines, seconds = itertools.cycle(workload.make_engines()), []
    now = asyncio.get_running_loop().time

    async def ask(messages, output):
        began = now()
        await next(engines).start(messages, output).ended.wait()
        seconds.append(now() - began)

    await workload.traffic(ask)
    return statistics.mean(seconds)


async def after(workload, **options):
    router = virtual.Router(workload.make_engines(), workload.streamed, **options)
    await workload.traffic(router.ask)
    return router


@pytest.mark.parametrize("workload", [AGENTS, PROGRAMS, CHATS, *OTHERS], ids=lambda w: w.name)
@simulated
async def test_it_is_never_slower_than_rotation(workload):
    assert (await after(workload)).mean <= 1.02 * await by_rotation(workload)


@pytest.mark.parametrize(("workload", "share"), [(AGENTS, 0.85), (PROGRAMS, 0.9)])
@simulated
async def test_prompts_go_where_they_are_cached_unless_affinity_is_off(workload, share):
    assert cached_share(await after(workload)) > share
    assert cached_share(await after(workload, affinity=False)) < 0.7


@simulated
async def test_the_slow_card_is_tried_and_then_left_until_it_becomes_faster():
    router = router_over(SLOW, {})
    await chats(router.ask, count=60)
    assert 1 <= Counter(router.picks)["b0"] <= 3
    router.engines["b0"].prefill, router.engines["b0"].decode = 16_000, 800
    await chats(router.ask, count=300)
    assert Counter(router.picks[-50:])["b0"] >= 47


@simulated
async def test_a_card_that_becomes_slow_is_left():
    router = router_over({}, {"decode": 100})
    await chats(router.ask, count=40)
    router.engines["b0"].decode = 20
    await chats(router.ask, count=40)
    assert Counter(router.picks[-30:])["b1"] >= 29


@pytest.mark.parametrize("strategy", ["ordered", "free_vram"])
@simulated
async def test_other_strategies_ignore_speed(strategy):
    picks = Counter((await after(CHATS, strategy=strategy)).picks)
    assert picks == ({"b0": 30} if strategy == "ordered" else {"b0": 15, "b1": 15})


async def with_a_conversation(*engines, **options):
    """A router that knows both engines, and the history and backend of one long conversation."""
    router = router_over(*engines, **options)
    await agents(router.ask, count=2, turns=8, opening=8000)
    history = [message("user", "mine", 8000)]
    home = await router.ask(history, 20)
    return router, [*history, message("assistant", "yes", 20), message("user", "more", 20)], home


async def occupy(router, name, output, **who):
    """Fills that backend's slot, by filling both and letting the other go."""
    order = sorted(router.backends, key=lambda each: each != name)
    router.backends[order[1]].requests.take()
    router.scheduler.backends_changed(router.backends.values())
    task = asyncio.create_task(router.ask([message("user", "other", 20)], output, **who))
    await asyncio.sleep(0.001)
    router.backends[order[1]].requests.give_back()
    router.scheduler.backends_changed(router.backends.values())
    return task


@pytest.mark.parametrize("reports", [{}, QUIET], ids=["reported", "by time"])
@pytest.mark.parametrize("keeps", [3, 0])
@simulated
async def test_a_busy_backend_is_waited_for_only_if_it_keeps_prompts(reports, keeps):
    engine = {"conversations": keeps, **reports}
    router, history, home = await with_a_conversation(engine, engine)
    other = await occupy(router, home, 20)
    assert (await router.ask(history, 20) == home) == bool(keeps)
    await other


@simulated
async def test_a_wait_that_was_misjudged_ends_when_it_has_cost_what_the_miss_would():
    router, history, home = await with_a_conversation({}, {})
    other, miss = await occupy(router, home, 20_000), 8000 / 4000
    assert await router.ask(history, 20) != home
    assert miss * 1.3 < router.seconds[-1] < miss * 2.3
    await other


@pytest.mark.parametrize("config", [{"limits": {"max_queued": 0}}, {"timeouts": {"queue": 0.2}}])
@simulated
async def test_waiting_by_choice_never_runs_into_the_queues_limits(config):
    router, history, home = await with_a_conversation({}, {}, config=config)
    other, began = await occupy(router, home, 20_000), router.now()
    asking = asyncio.create_task(router.ask(history, 20))
    await asyncio.sleep(0.001 if "limits" in config else 0.15)
    assert (router.scheduler.queued, router.now() - began < 0.2) == (0, True)
    await asyncio.gather(asking, other)


@simulated
async def test_one_who_waits_by_choice_leaves_the_free_slot_to_others():
    router, history, home = await with_a_conversation({}, {})
    other = await occupy(router, home, 200)
    waiting = asyncio.create_task(router.ask(history, 20, priority=5))
    await asyncio.sleep(0.001)
    assert await router.ask([message("user", "hello", 20)], 20) != home
    assert router.seconds[-1] < 0.15
    await asyncio.gather(waiting, other)


@pytest.mark.parametrize("priority", [0, 1])
@simulated
async def test_cached_agents_do_not_starve_another_client(priority):
    router = router_over({}, {})
    flood = asyncio.create_task(agents(router.ask, count=6, turns=60))
    await asyncio.sleep(8)
    began = router.now()
    await router.ask([message("user", "hello", 400)], 20, "guest", priority)
    assert router.now() - began < 0.5
    assert not flood.done()
    await flood


@simulated
async def test_what_is_remembered_of_prompts_is_bounded(monkeypatch):
    monkeypatch.setattr(prefix_cache, "MOST_HASHES", 500)
    router = router_over({}, {})
    for number in range(300):
        await router.ask([message("user", number, 2000)], 1)
    assert 300 < len(router.forecaster.index._holders) <= 500


def test_prefix_hashes_are_the_same_in_every_process():
    body = {"messages": [message("system", "rules", 100), message("user", "hello", 100)]}
    assert prefixes_of(body, {}).hashes == (1750779333687, 2199182841962, 3490188598476)


@simulated
async def test_a_lower_priority_does_not_take_the_last_slot_for_long():
    router, history, home = await with_a_conversation({}, {})
    other = await occupy(router, home, 20_000)
    boss = asyncio.create_task(router.ask(history, 20, priority=5))
    await asyncio.sleep(0.001)
    long = asyncio.create_task(router.ask([message("user", "long", 40_000)], 20))
    await boss
    assert router.seconds[-1] < 2.3
    await asyncio.gather(other, long)


@simulated
async def test_a_backend_that_suits_no_request_does_not_keep_the_others_from_their_trials():
    router = router_over({}, SLOW, {})
    router.need_on = lambda target: Need("too small" if target.backend.name == "b2" else None)
    await chats(router.ask, count=60)
    router.engines["b1"].prefill, router.engines["b1"].decode = 16_000, 800
    await chats(router.ask, count=600)
    assert Counter(router.picks[-50:])["b1"] >= 47


@simulated
async def test_without_affinity_no_cache_is_protected():
    router = await after(PROGRAMS, affinity=False)
    model = router.catalog.models["sim"]
    for stats in router.forecaster.forecast(model, Prefixes(), None, router.now()).target_stats:
        assert stats.cache.at_stake(router.now())[1] > 0
    view, _ = router.scheduler.preview(router.claim())
    assert [view.on(position).to_others for position in (0, 1)] == [0, 0]


def test_a_prompt_speed_that_was_once_fitted_absurdly_is_learned_again():
    speeds, chance = Speeds(Rates(per_prompt_token=1e-8, per_foreign_token=1e-8)), random.Random(1)
    for _ in range(60):
        work = Work(uncached=chance.randint(100, 5000), output=200)
        speeds.learn(work, 5 + work.uncached / 20_000, 5)
    assert 1 / speeds.rates.per_prompt_token == pytest.approx(20_000, rel=0.2)


@pytest.mark.parametrize(("slots", "queued"), [(1, 7), (32, 0)])
@simulated
async def test_only_requests_that_are_never_overtaken_count_as_a_hidden_queue(slots, queued):
    router = router_over(batching(1, slots=slots))
    outputs = [*[100] * 7, 5]
    await asyncio.gather(*(router.ask([message("user", n, 9)], o) for n, o in enumerate(outputs)))
    (known,) = router.forecaster.backends.values()
    (workload,) = known.workloads.values()
    assert workload.queued_among(7) == pytest.approx(queued, abs=1)


def test_a_flood_of_replies_is_sampled_and_a_change_of_speed_is_still_noticed():
    speeds, chance, sampled = Speeds(), random.Random(1), 0
    for millisecond in range(10_000):
        if speeds.takes_a_sample(millisecond / 1000):
            work = Work(uncached=chance.randint(100, 5000), output=chance.randint(50, 200))
            decoding = work.output / (50 if millisecond < 8000 else 200)
            speeds.learn(work, decoding + work.uncached / 20_000, decoding)
            sampled += 1
    assert sampled < 300
    assert 1 / speeds.rates.per_output_token == pytest.approx(200, rel=0.2)
