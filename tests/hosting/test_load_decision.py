from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.config.schema import GpuSettings
from proxy.fleet.lifecycle import Phase
from proxy.gpus.cards import Card
from proxy.hosting.eviction import Occupant
from proxy.hosting.load_decision import decide
from proxy.hosting.load_job import (
    Begin,
    LoadJob,
    LoadKind,
    LoadRequest,
    NothingFits,
    Prepare,
    ServerTask,
    VramNeed,
)
from proxy.hosting.snapshot import CardSnapshot, ComfyUiSnapshot, ServerSnapshot, Snapshot
from tests.support.cards import GIB

SETTINGS = GpuSettings(pci="04:00.0")
OWN = 0


def card(free, name="x", **fields):
    reading = Card("amd", name, total=24 * GIB, free=int(free * GIB))
    return CardSnapshot(name, SETTINGS, reading, **fields)


X = card(0).key


def server(number, gib, phase=Phase.RUNNING, replying=False, **fields):
    occupant = Occupant(f"s{number}", {X: gib * GIB}, number, not replying, replying)
    fields.setdefault("can_make_way", phase is Phase.RUNNING)
    return ServerSnapshot(number, phase, frozenset([X]), occupant, **fields)


def job(gib, *, firm=True, kind=LoadKind.START, number=OWN, cards=("x",), **fields):
    return LoadJob(kind, number, cards, len(cards[:1]), VramNeed(gib * GIB, firm), **fields)


def snapshot(cards, *servers, **fields):
    return Snapshot({each.name: each for each in cards}, servers, **fields)


def action(one, seen, **request):
    decision = decide(LoadRequest((one,), **request), seen)
    return decision.shortages[one] if isinstance(decision, NothingFits) else decision.action


def test_a_job_that_fits_is_better_than_an_earlier_one_that_evicts():
    first, second = job(10), job(10, number=9, cards=("y",))
    seen = snapshot([card(4), card(24, "y")], server(1, 20))
    assert decide(LoadRequest((first, second)), seen) == (second, Begin((seen.cards["y"],)))


def test_the_oldest_idle_server_goes_and_the_card_is_reserved():
    seen = snapshot([card(4)], server(2, 10), server(1, 10))
    assert action(job(10), seen) == Prepare(evict=(1,), reserves_cards={X})
    assert not action(job(10), seen, may_evict=False).may_pass
    assert action(job(10), seen, may_evict_only=frozenset([2])).evict == (2,)


@pytest.mark.parametrize(("turn_is_over", "drain"), [(False, ()), (True, (1,))])
def test_a_server_that_replies_is_drained_once_its_turn_is_over(turn_is_over, drain):
    seen = snapshot([card(4)], server(1, 20, replying=True, turn_is_over=turn_is_over))
    assert action(job(10), seen) == Prepare(drain=drain, reserves_cards={X})


@pytest.mark.parametrize(
    "seen",
    [
        snapshot([card(4, awaits_memory=True)], server(1, 10)),
        snapshot([card(4, promised=GIB)], server(1, 10)),
        snapshot([card(4)], server(1, 10), server(2, 10, Phase.STOPPING)),
        snapshot([card(4)], server(1, 10), reserved_cards={X: 7}),
    ],
)
def test_nothing_is_evicted_while_the_card_may_change_by_itself(seen):
    assert action(job(10), seen) == Prepare(reserves_cards={X})


def test_a_reserved_card_is_only_for_the_server_that_reserved_it():
    seen = snapshot([card(24)], reserved_cards={X: OWN})
    assert [type(action(job(10, number=n), seen)) for n in (OWN, 9)] == [Begin, Prepare]


def test_only_an_estimate_is_squeezed_in():
    seen = snapshot([card(8)])
    assert action(job(10, firm=False), seen).is_crowded
    assert action(job(10), seen).margin == GIB


def test_an_idle_comfyui_is_asked_before_anything_is_stopped():
    seen = snapshot([card(2, comfyui=ComfyUiSnapshot(12 * GIB, has_rested=True))], server(1, 10))
    assert action(job(20), seen) == Prepare(reclaim=(seen.cards["x"],), reserves_cards={X})


@pytest.mark.parametrize(
    ("held", "fields", "may_pass"),
    [
        (20, {}, True),
        (2, {}, False),
        (2, {"awaits_memory": True}, True),
        (2, {"promised": 1}, True),
    ],
)
def test_a_job_of_comfyuis_is_waited_for_unless_its_end_surely_makes_no_room(
    held, fields, may_pass
):
    comfyui = ComfyUiSnapshot(held * GIB, comes_first=True, is_working=True, may_let_go=True)
    assert action(job(20), snapshot([card(4, comfyui=comfyui, **fields)])).may_pass == may_pass


def test_one_of_a_group_runs_at_a_time():
    one, rival = job(0, cards=(), group="g"), server(1, 0, group="g")
    pinned, starting = replace(rival, can_make_way=False), replace(rival, phase=Phase.STARTING)
    assert action(one, snapshot([], rival)) == Prepare(evict=(1,), reserves_group=True)
    assert action(one, snapshot([], starting)) == Prepare(behind=(1,), reserves_group=True)
    assert action(one, snapshot([], pinned)).rival is pinned
    assert action(one, snapshot([], reserved_groups={"g": 9})) == Prepare(reserves_group=True)


def test_a_start_backs_off_when_the_cards_that_are_left_have_no_room():
    failed = job(10, cards=("x", "y"), failed_on=frozenset([X]))
    assert action(failed, snapshot([card(24), card(4, "y")])) is ServerTask.BACK_OFF
    assert [each.name for each in action(failed, snapshot([card(24), card(20, "y")])).cards] == [
        "y"
    ]


def test_a_server_is_drained_and_then_stopped_for_a_longer_window():
    restart = job(0, kind=LoadKind.RESTART, cards=())
    assert action(replace(restart, can_begin=False), snapshot([])) == Prepare(drain=(OWN,))
    assert action(restart, snapshot([])) is ServerTask.STOP_FOR_WINDOW


@given(
    need=st.integers(1, 24),
    promised=st.sampled_from([0, 0, 5]),
    others=st.lists(st.tuples(st.integers(1, 6), st.booleans(), st.booleans()), max_size=4),
    may_evict=st.booleans(),
)
def test_it_never_overcommits_or_stops_what_is_pinned_or_replying(
    need, promised, others, may_evict
):
    servers = [
        server(number, gib, replying=replying, can_make_way=movable)
        for number, (gib, replying, movable) in enumerate(others, 1)
    ]
    free = 24 - sum(gib for gib, _, _ in others)
    seen = snapshot([card(free, promised=promised * GIB)], *servers)
    found = action(job(need), seen, may_evict=may_evict)
    assert isinstance(found, Begin) == (need + 1 <= free - promised)
    if victims := [each for each in servers if each.id in getattr(found, "evict", ())]:
        assert may_evict and all(each.can_make_way and each.occupant.idle for each in victims)
        assert (need + 1) * GIB <= free * GIB + sum(each.occupant.uses[X] for each in victims)
