"""Filter, rank, pick: which backend gets a request, and why each other one does not."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter, ne

from proxy.config.schema import Strategy
from proxy.config.values import format_size
from proxy.fleet.health import State

# Stands in for the slots of a server that reports none, only to compare loads.
_NOMINAL_SLOTS = 4


@dataclass(slots=True)
class Candidate:
    """A snapshot of one target, as it looks to one request."""

    enabled: bool = True
    state: State = State.UP
    state_reason: str = ""
    unsuitable: str | None = None  # why this request cannot go there, whatever its state
    roomy: bool = True
    loaded: bool = True
    slots: int | None = None
    in_flight: int = 0
    tokens_fit: bool = True
    has_turn: bool = True
    needs_room: bool = False
    closed: bool = False
    others_requests: int = 0
    kv_used: float = 0.0
    free_vram: int | None = None
    min_free_vram: int | None = None
    holds_prefix: bool = False
    last_picked: int = 0
    load: float = field(init=False)

    def __post_init__(self) -> None:
        self.load = (self.in_flight + self.others_requests) / (self.slots or _NOMINAL_SLOTS)
        if self.kv_used:
            self.load = max(self.load, round(self.kv_used, 1))


@dataclass(slots=True)
class Decision:
    pick: int | None  # a position among the candidates
    can_wait: bool
    reasons: dict[int, str]  # for every position but the pick


def why_excluded(candidate: Candidate) -> str | None:
    """Why waiting for this candidate would be of no use."""
    if candidate.unsuitable:
        return candidate.unsuitable
    if not candidate.enabled:
        return "disabled"
    if candidate.state is State.DOWN:
        return f"down ({candidate.state_reason})"
    free, floor = candidate.free_vram, candidate.min_free_vram
    if floor and free is not None and free < floor:
        return (
            f"{format_size(free)} of VRAM is free, under its min_free_vram of {format_size(floor)}"
        )
    return None


def _why_not_yet(candidate: Candidate) -> str | None:
    if candidate.state is State.UNPROBED:
        return "it has not answered a probe yet"
    if candidate.state is State.LOADING:
        return "it is loading its model"
    if candidate.needs_room:
        return (
            "it has yet to be started" if candidate.state is State.STOPPED else "it has yet to load"
        )
    if candidate.closed:
        return "it is finishing its requests before it stops"
    if candidate.slots is not None and candidate.in_flight >= candidate.slots:
        return f"all {candidate.slots} of its slots are busy"
    if not candidate.tokens_fit:
        return "its shared pool of tokens is too full"
    return None if candidate.has_turn else "other requests are waiting for it"


_LOAD = attrgetter("load")
_Rank = tuple[float, ...]
_FIRST_CRITERIA = ("its model is not loaded", "it leaves less room for the reply")
_CRITERIA: dict[Strategy, tuple[str, ...]] = {
    "ordered": (*_FIRST_CRITERIA, "it is listed later"),
    "free_vram": (*_FIRST_CRITERIA, "it has less free VRAM", "it is busier", "it is not its turn"),
    "balanced": (
        *_FIRST_CRITERIA,
        *("another holds this conversation", "it is busier"),
        *("it has less free VRAM", "it is not its turn"),
    ),
}


def _rank(c: Candidate, position: int, strategy: Strategy, lightest_load: float) -> _Rank:
    """Lower is better, in the order of `_CRITERIA`."""
    first = (not c.loaded, not c.roomy)
    if strategy == "ordered":
        return (*first, position)
    vram = 1 if c.free_vram is None else -c.free_vram  # unknown ranks after every reading
    if strategy == "free_vram":
        return (*first, vram, c.load, c.last_picked)
    # A server with no slot limit is never full, so its warm cache must not attract without end.
    warm = c.holds_prefix and c.load - lightest_load <= 1
    return (*first, not warm, c.load, vram, c.last_picked)


def choose(candidates: Sequence[Candidate], strategy: Strategy) -> Decision:
    reasons: dict[int, str] = {}
    free: dict[int, Candidate] = {}
    can_wait = False
    for position, candidate in enumerate(candidates):
        if reason := why_excluded(candidate):
            reasons[position] = reason
        elif reason := _why_not_yet(candidate):
            reasons[position], can_wait = reason, True
        else:
            free[position] = candidate
    if len(free) < 2:
        return Decision(next(iter(free), None), can_wait, reasons)
    lightest = min(map(_LOAD, free.values()))
    ranks = [(_rank(c, position, strategy, lightest), position) for position, c in free.items()]
    best, pick = min(ranks)
    criteria = _CRITERIA[strategy]
    for rank, position in ranks:
        if position != pick:
            lost_on = list(map(ne, rank, best))
            reasons[position] = criteria[lost_on.index(True) if rank != best else -1]
    return Decision(pick, can_wait, reasons)
