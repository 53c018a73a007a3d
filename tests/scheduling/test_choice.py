import pytest

from proxy.fleet.health import State
from proxy.scheduling.choice import Candidate, choose


def pick(strategy, *descriptions):
    return choose([Candidate(**fields) for fields in descriptions], strategy)


@pytest.mark.parametrize(
    ("strategy", "loser", "winner", "reason"),
    [
        ("ordered", {"enabled": False}, {}, "disabled"),
        ("ordered", {"state": State.DOWN, "state_reason": "x"}, {}, "down (x)"),
        ("ordered", {"state": State.LOADING}, {}, "it is loading its model"),
        ("ordered", {"slots": 2, "in_flight": 2}, {}, "all 2 of its slots are busy"),
        ("ordered", {"loaded": False}, {"roomy": False}, "its model is not loaded"),
        ("ordered", {"roomy": False}, {}, "it leaves less room for the reply"),
        ("free_vram", {"free_vram": 1}, {"free_vram": 2, "in_flight": 3}, "it has less free VRAM"),
        ("free_vram", {"free_vram": None}, {"free_vram": 0}, "it has less free VRAM"),
        ("balanced", {}, {"holds_prefix": True, "in_flight": 3}, "another holds this conversation"),
        ("balanced", {"holds_prefix": True, "in_flight": 9}, {}, "it is busier"),
        ("balanced", {"in_flight": 1, "slots": 2}, {"in_flight": 2, "slots": 8}, "it is busier"),
        ("balanced", {"others_requests": 2, "free_vram": 9}, {"in_flight": 1}, "it is busier"),
        ("balanced", {"kv_used": 0.9}, {"in_flight": 1}, "it is busier"),
        ("balanced", {"free_vram": 1}, {"free_vram": 2, "last_picked": 9}, "it has less free VRAM"),
        ("balanced", {"last_picked": 2}, {"last_picked": 1}, "it is not its turn"),
    ],
)
def test_the_second_wins_and_the_first_has_a_reason(strategy, loser, winner, reason):
    decision = pick(strategy, loser, winner)
    assert (decision.pick, decision.reasons) == (1, {0: reason})


def test_waiting_is_only_for_what_can_change():
    assert not pick("balanced", {"enabled": False}, {"unsuitable": "too small"}).can_wait
    assert pick("balanced", {"enabled": False}, {"slots": 1, "in_flight": 1}).can_wait
