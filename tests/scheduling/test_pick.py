import pytest

from proxy.fleet.health import State
from proxy.prediction.load_snapshot import TieBreak
from proxy.scheduling.pick import Candidate, pick_target
from proxy.scheduling.ranking import Ranking

BUSY = {"slots": 1, "in_flight": 1}


def pick(*descriptions, **options):
    candidates = [Candidate(**fields) for fields in descriptions]
    return pick_target(range(len(candidates)), candidates.__getitem__, **options)


@pytest.mark.parametrize(
    ("preferred", "reason"),
    [
        ({"enabled": False}, "disabled"),
        ({"state": State.DOWN, "state_reason": "x"}, "down (x)"),
        ({"state": State.LOADING}, "it is loading its model"),
        ({"slots": 2, "in_flight": 2}, "all 2 of its slots are busy"),
        ({"roomy": False}, "it leaves less room for the reply"),
    ],
)
def test_the_preferred_one_is_passed_over_with_a_reason(preferred, reason):
    decision = pick(preferred, {})
    assert (decision.position, decision.reasons) == (1, {0: reason})


def test_more_room_for_the_reply_is_not_worth_a_load():
    assert pick({"roomy": False}, {"loaded": False}).position == 0


@pytest.mark.parametrize(
    ("strategy", "loser", "winner", "reason"),
    [
        ("ordered", {"is_unloaded": True}, {"load": 3}, "its model is not loaded"),
        ("free_vram", {"lack_of_vram": -1}, {"lack_of_vram": -2, "load": 3}, "less free VRAM"),
        ("free_vram", {}, {"lack_of_vram": 0}, "less free VRAM"),
        ("balanced", {"load": 0.5, "lack_of_vram": -9}, {"load": 0.25}, "it is busier"),
        ("balanced", {"lack_of_vram": -1}, {"lack_of_vram": -2, "last_picked": 9}, "free VRAM"),
        ("balanced", {"last_picked": 2}, {"last_picked": 1}, "it is not its turn"),
    ],
)
def test_between_equal_predictions_the_second_wins(strategy, loser, winner, reason):
    ranking = Ranking(strategy, [TieBreak(**loser), TieBreak(**winner)], [0, 0])
    assert list(ranking) == [1, 0]
    assert reason in ranking.why_after(0, 1)


@pytest.mark.parametrize(
    ("costs", "home_load", "first", "reason"),
    [
        ((0.100, 0.115), 0.75, 1, "another holds this conversation"),
        ((10.0, 10.4), 0.75, 1, "another holds this conversation"),
        ((0.10, 0.13), 0, 0, "it would take 0.03 s longer"),
        ((10.0, 10.6), 0, 0, "it would take 0.60 s longer"),
        ((1, 1), 2.25, 0, "it is busier"),
    ],
)
def test_a_conversation_stays_within_20_ms_or_5_percent(costs, home_load, first, reason):
    ranking = Ranking("balanced", [TieBreak(), TieBreak(load=home_load)], costs, home=1)
    assert next(iter(ranking)) == first
    assert ranking.why_after(1 - first, first) == reason


def test_waiting_is_only_for_what_can_change():
    assert not pick({"enabled": False}, {"unsuitable": "too small"}).can_wait
    assert pick({"enabled": False}, BUSY).can_wait


@pytest.mark.parametrize(
    ("held_out", "picked", "hold_out"), [(0, None, 4), (3, None, 1), (4, 1, 0)]
)
def test_a_wait_may_cost_as_much_as_the_miss_would(held_out, picked, hold_out):
    decision = pick({**BUSY, "cost": 2, "wait": 1}, {"cost": 5}, held_out=held_out)
    assert (decision.position, decision.hold_out) == (picked, hold_out)
