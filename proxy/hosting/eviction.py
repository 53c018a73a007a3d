"""Where a model can load, and what has to go first. A pure function of a snapshot."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, islice

from proxy.config.schema import DEFAULT_MARGIN

_MOST_COMBINATIONS = 500
_MUCH_THE_SAME = 2 << 30


@dataclass(frozen=True, slots=True)
class CardBudget:
    """One card."""

    key: str
    free: int | None
    reserve: int = 0
    promised: int = 0  # to loads in progress
    has_comfyui: bool = False
    reclaimable: int = 0  # from an idle ComfyUI
    family: str = ""  # a model spans only cards of one vendor in one machine
    margin: int = DEFAULT_MARGIN

    @property
    def available(self) -> int | None:
        return None if self.free is None else self.free - self.reserve - self.promised


@dataclass(frozen=True, eq=False, slots=True)
class Occupant:
    """A server that Turnout started and may stop."""

    name: str
    uses: dict[str, int]  # by card
    last_used: float
    idle: bool
    is_replying: bool = False
    is_dormant: bool = False  # it has let go of its model


@dataclass(frozen=True, slots=True)
class EvictionPlan:
    rooms: tuple[CardBudget, ...]
    evict: tuple[Occupant, ...] = ()
    reclaim: tuple[CardBudget, ...] = ()

    @property
    def is_ready(self) -> bool:
        return not self.evict and not self.reclaim

    @property
    def must_wait(self) -> bool:
        return not all(tenant.idle for tenant in self.evict)


def _gain(source: Occupant | CardBudget, room: CardBudget) -> int:
    if isinstance(source, Occupant):
        return source.uses.get(room.key, 0)
    return source.reclaimable if source is room else 0


def _plan_on(
    rooms: tuple[CardBudget, ...], need: int, tenants: Sequence[Occupant]
) -> EvictionPlan | None:
    if any(room.free is None and room.promised for room in rooms):
        return None  # with no reading, at least load one at a time

    def suffices(sources: list[Occupant | CardBudget]) -> bool:
        return all(
            room.available is None
            or room.available + sum(_gain(source, room) for source in sources) >= need + room.margin
            for room in rooms
        )

    by_age = sorted(tenants, key=lambda tenant: tenant.last_used)
    offers: list[Occupant | CardBudget] = [
        *(tenant for tenant in by_age if tenant.idle),
        *(room for room in rooms if room.reclaimable),
        *(tenant for tenant in by_age if not tenant.idle),
    ]
    taken = next((offers[:n] for n in range(len(offers) + 1) if suffices(offers[:n])), None)
    if taken is None:
        return None
    for source in reversed(taken.copy()):  # a later, larger one can make an earlier one needless
        if suffices(rest := [other for other in taken if other is not source]):
            taken = rest
    evict = tuple(source for source in taken if isinstance(source, Occupant))
    return EvictionPlan(
        rooms, evict, tuple(source for source in taken if isinstance(source, CardBudget))
    )


def _cost(plan: EvictionPlan) -> tuple[float, ...]:
    return (
        any(room.free is None for room in plan.rooms),
        plan.must_wait,
        not plan.is_ready,
        any(room.has_comfyui for room in plan.rooms),
        max((tenant.last_used for tenant in plan.evict), default=0),
        -min(room.available or 0 for room in plan.rooms),
    )


def plan_load(
    need: int, count: int, rooms: Sequence[CardBudget], tenants: Sequence[Occupant]
) -> EvictionPlan | None:
    """The best way to have `need` bytes on each of `count` cards, or None if there is none."""
    plans = (_plan_on(group, need, tenants) for group in _groups(rooms, count))
    return min(filter(None, plans), key=_cost, default=None)


def plan_clearing(
    count: int, rooms: Sequence[CardBudget], tenants: Sequence[Occupant]
) -> EvictionPlan | None:
    """The way to the most room that there can be, for a load that may need all of it."""

    def cleared(group: tuple[CardBudget, ...]) -> EvictionPlan:
        read = [room for room in group if room.free is not None]  # elsewhere nothing is learned
        evict = tuple(each for each in tenants if any(room.key in each.uses for room in read))
        return EvictionPlan(group, evict, tuple(room for room in group if room.reclaimable))

    def room_after(plan: EvictionPlan) -> int:
        sources: list[Occupant | CardBudget] = [*plan.evict, *plan.reclaim]
        return sum((r.available or 0) + sum(_gain(s, r) for s in sources) for r in plan.rooms)

    plans = list(map(cleared, _groups(rooms, count)))
    most = max(map(room_after, plans), default=0)
    return min(
        (p for p in plans if room_after(p) >= most - _MUCH_THE_SAME), key=_cost, default=None
    )


def _groups(rooms: Sequence[CardBudget], count: int) -> Iterator[tuple[CardBudget, ...]]:
    roomiest_first = sorted(rooms, key=lambda room: -(room.available or 0))
    groups = (g for g in combinations(roomiest_first, count) if len({r.family for r in g}) == 1)
    return islice(groups, _MOST_COMBINATIONS)
