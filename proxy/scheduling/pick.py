"""Which target gets a request, which one it would rather wait for, and why not the others."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from proxy.config.values import format_size
from proxy.fleet.health import State
from proxy.scheduling.ranking import is_a_tie

_NO_TIME = 0.001
_FAR_SLOWER = 2


@dataclass(slots=True)
class Candidate:
    """A snapshot of one target, as it looks to one request."""

    enabled: bool = True
    state: State = State.UP
    state_reason: str = ""
    unsuitable: str | None = None  # This says why the request cannot go there, whatever its state.
    obstacle: str = ""  # This says why its machine is passed over.
    roomy: bool = True
    loaded: bool = True
    slots: int | None = None
    in_flight: int = 0
    tokens_fit: bool = True
    has_turn: bool = True
    needs_room: bool = False
    is_outgrown: bool = False
    closed: bool = False
    is_crowded: bool = False
    free_vram: int | None = None
    min_free_vram: int | None = None
    cost: float = 0.0  # It would take this many seconds, as predicted.
    wait: float = 0.0  # This part of the cost would pass in the queue.


@dataclass(slots=True)
class Pick:
    position: int | None = None  # This is the one among the targets that it takes now.
    can_wait: bool = False
    awaited: int | None = None  # This is the best target, if that is busy.
    # It may turn a free target down for this much longer, to wait for that one.
    hold_out: float = 0.0
    # These are for the targets that it could not take.
    reasons: dict[int, str] = field(default_factory=dict)


def why_excluded(candidate: Candidate) -> str | None:
    """Why waiting for this candidate would be of no use."""
    if candidate.unsuitable:
        return candidate.unsuitable
    if not candidate.enabled:
        return "disabled"
    if candidate.state is State.DOWN:
        return f"down ({candidate.state_reason})"
    if candidate.obstacle:
        return candidate.obstacle
    free = candidate.free_vram
    floor = candidate.min_free_vram
    if floor and free is not None and free < floor:
        return (
            f"{format_size(free)} of VRAM is free, under its min_free_vram of {format_size(floor)}"
        )
    return None


def why_not_yet(candidate: Candidate) -> str | None:
    if candidate.state is State.UNPROBED:
        return "it has not answered a probe yet"
    if candidate.state is State.LOADING:
        return "it is loading its model"
    if candidate.state is State.ASLEEP:
        return "it has yet to be woken"
    if candidate.needs_room:
        return (
            "it has yet to be started" if candidate.state is State.STOPPED else "it has yet to load"
        )
    if candidate.is_outgrown:
        return "it is being given a longer window"
    if candidate.closed:
        return "it is finishing its requests before it stops"
    if candidate.is_crowded:
        return "its cache is full of conversations that are going on"
    if candidate.slots is not None and candidate.in_flight >= candidate.slots:
        return f"all {candidate.slots} of its slots are busy"
    if not candidate.tokens_fit:
        return "its shared pool of tokens is too full"
    return None if candidate.has_turn else "other requests are waiting for it"


def pick_target(
    ranked: Iterable[int],
    look_at: Callable[[int], Candidate],
    *,
    some_are_roomy: bool = True,
    held_out: float = math.inf,
) -> Pick:
    """Looks only as far down the ranking as it must.

    `held_out` is for how long the request has turned free slots down already.
    """
    pick = Pick()
    busy: list[tuple[int, Candidate]] = []
    crowded: list[tuple[int, Candidate]] = []
    free: Candidate | None = None
    for position in ranked:
        candidate = look_at(position)
        if reason := why_excluded(candidate):
            pick.reasons[position] = reason
        elif reason := why_not_yet(candidate):
            pick.reasons[position] = reason
            pick.can_wait = True
            if not (candidate.closed or candidate.is_outgrown) and candidate.cost < math.inf:
                (crowded if candidate.is_crowded else busy).append((position, candidate))
        elif free is None or (candidate.roomy and candidate.loaded >= free.loaded):
            if pick.position is not None:
                pick.reasons[pick.position] = "it leaves less room for the reply"
            pick.position = position
            free = candidate
            if free.roomy or not some_are_roomy:
                break
    if free:  # Room in a cache is worth a wait only beside a target that is far slower.
        busy += [(n, each) for n, each in crowded if _FAR_SLOWER * each.cost < free.cost]
    for position, best in busy:
        if free is None:
            pick.awaited = position
            break
        if (
            best.roomy >= free.roomy
            and best.cost < free.cost
            and not is_a_tie(best.cost, free.cost)
        ):
            # A prediction can be wrong, so the wait may cost no more than it would save.
            if (hold_out := free.cost - (best.cost - best.wait) - held_out) > _NO_TIME:
                pick.position = None
                pick.awaited = position
                pick.hold_out = hold_out
            break
    return pick
