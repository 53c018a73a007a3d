"""The cards on which a given size fits best, and the fewest servers that must go for that."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, islice

from proxy.config.schema import DEFAULT_MARGIN

_MOST_COMBINATIONS = 500
_MUCH_THE_SAME = 2 << 30


@dataclass(frozen=True, slots=True)
class CardBudget:
    """What one card has for a load, in bytes."""

    key: str
    free: int | None
    reserve: int = 0
    promised: int = 0  # Loads that are under way will take this much.
    has_comfyui: bool = False
    reclaimable: int = 0  # An idle ComfyUI could give this much back.
    family: str = ""  # A model spans only cards of one vendor in one machine.
    margin: int = DEFAULT_MARGIN

    @property
    def available(self) -> int | None:
        return None if self.free is None else self.free - self.reserve - self.promised


@dataclass(frozen=True, eq=False, slots=True)
class Occupant:
    """A server that Turnout may stop or put to sleep."""

    name: str
    uses: dict[str, int]  # by card
    last_used: float
    idle: bool
    is_replying: bool = False
    is_dormant: bool = False  # It has let go of its model.


@dataclass(frozen=True, slots=True)
class EvictionPlan:
    budgets: tuple[CardBudget, ...]
    evict: tuple[Occupant, ...] = ()
    reclaim: tuple[CardBudget, ...] = ()

    @property
    def is_ready(self) -> bool:
        return not self.evict and not self.reclaim

    @property
    def must_wait(self) -> bool:
        return not all(occupant.idle for occupant in self.evict)


def _gain(source: Occupant | CardBudget, budget: CardBudget) -> int:
    if isinstance(source, Occupant):
        return source.uses.get(budget.key, 0)
    return source.reclaimable if source is budget else 0


def _plan_on(
    budgets: tuple[CardBudget, ...], need: int, occupants: Sequence[Occupant]
) -> EvictionPlan | None:
    if any(budget.free is None and budget.promised for budget in budgets):
        return None  # With no reading, loads at least go one at a time.

    def suffices(sources: list[Occupant | CardBudget]) -> bool:
        return all(
            budget.available is None
            or budget.available + sum(_gain(source, budget) for source in sources)
            >= need + budget.margin
            for budget in budgets
        )

    by_age = sorted(occupants, key=lambda occupant: occupant.last_used)
    offers: list[Occupant | CardBudget] = [
        *(occupant for occupant in by_age if occupant.idle),
        *(budget for budget in budgets if budget.reclaimable),
        *(occupant for occupant in by_age if not occupant.idle),
    ]
    taken = next((offers[:n] for n in range(len(offers) + 1) if suffices(offers[:n])), None)
    if taken is None:
        return None
    for source in reversed(taken.copy()):  # A later, larger one can make an earlier one needless.
        if suffices(rest := [other for other in taken if other is not source]):
            taken = rest
    evict = tuple(source for source in taken if isinstance(source, Occupant))
    return EvictionPlan(
        budgets, evict, tuple(source for source in taken if isinstance(source, CardBudget))
    )


def _cost(plan: EvictionPlan) -> tuple[float, ...]:
    return (
        any(budget.free is None for budget in plan.budgets),
        plan.must_wait,
        not plan.is_ready,
        any(budget.has_comfyui for budget in plan.budgets),
        max((occupant.last_used for occupant in plan.evict), default=0),
        -min(budget.available or 0 for budget in plan.budgets),
    )


def plan_load(
    need: int, count: int, budgets: Sequence[CardBudget], occupants: Sequence[Occupant]
) -> EvictionPlan | None:
    """The best way to have `need` bytes on each of `count` cards, or None if there is none."""
    plans = (_plan_on(group, need, occupants) for group in _groups(budgets, count))
    return min(filter(None, plans), key=_cost, default=None)


def plan_clearing(
    count: int, budgets: Sequence[CardBudget], occupants: Sequence[Occupant]
) -> EvictionPlan | None:
    """The way to the most room that there can be, for a load that may need all of it."""

    def cleared(group: tuple[CardBudget, ...]) -> EvictionPlan:
        read = [
            budget for budget in group if budget.free is not None
        ]  # Nothing would be learned on any other card.
        evict = tuple(each for each in occupants if any(budget.key in each.uses for budget in read))
        return EvictionPlan(group, evict, tuple(budget for budget in group if budget.reclaimable))

    def room_after(plan: EvictionPlan) -> int:
        sources: list[Occupant | CardBudget] = [*plan.evict, *plan.reclaim]
        return sum((r.available or 0) + sum(_gain(s, r) for s in sources) for r in plan.budgets)

    plans = list(map(cleared, _groups(budgets, count)))
    most = max(map(room_after, plans), default=0)
    return min(
        (p for p in plans if room_after(p) >= most - _MUCH_THE_SAME), key=_cost, default=None
    )


def _groups(budgets: Sequence[CardBudget], count: int) -> Iterator[tuple[CardBudget, ...]]:
    roomiest_first = sorted(budgets, key=lambda budget: -(budget.available or 0))
    groups = (g for g in combinations(roomiest_first, count) if len({r.family for r in g}) == 1)
    return islice(groups, _MOST_COMBINATIONS)
