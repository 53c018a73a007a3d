"""The order in which a request prefers its model's targets, under each strategy."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import ne

from proxy.config.model_settings import Strategy
from proxy.prediction.load_snapshot import TieBreak

_TIE_SECONDS = 0.02
_TIE_SHARE = 0.05

_FIRST = ("it is full", "its model is not loaded")
_CRITERIA: dict[Strategy, tuple[str, ...]] = {
    "ordered": (*_FIRST, "it is listed later"),
    "free_vram": (*_FIRST, "it has less free VRAM", "it is busier", "it is not its turn"),
    "balanced": (*_FIRST, "it is busier", "it has less free VRAM", "it is not its turn"),
}


def _as_good_as(seconds: float) -> float:
    return seconds + max(_TIE_SECONDS, _TIE_SHARE * seconds)


def is_a_tie(sooner: float, later: float) -> bool:
    return later <= _as_good_as(sooner)


@dataclass(slots=True)
class Ranking:
    """Iterating gives positions among the targets, the best first."""

    strategy: Strategy
    tie_breaks: Sequence[TieBreak]
    costs: Sequence[float]  # All are 0 where nothing is predicted.
    home: int | None = None  # It holds this conversation.
    trial: int | None = None  # It goes first, so that its speed is learned.

    def __iter__(self) -> Iterator[int]:
        if self.trial is not None:
            yield self.trial
        cost_of = self.costs.__getitem__
        keys = self._keys()
        by_cost = sorted(range(len(self.costs)), key=cost_of)
        start = 0
        while start < len(by_cost):
            end = bisect_right(by_cost, _as_good_as(cost_of(by_cost[start])), start, key=cost_of)
            equals = sorted(sorted(by_cost[start:end]), key=keys.__getitem__)
            start = end
            if self.home in equals and self._draws_it_home(equals[0]):
                equals.insert(0, equals.pop(equals.index(self.home)))
            if self.trial in equals:
                equals.remove(self.trial)
            yield from equals

    def why_after(self, position: int, pick: int) -> str:
        if pick == self.trial:
            return "another is being tried, to learn its speed"
        if not is_a_tie(self.costs[pick], self.costs[position]):
            return f"it would take {self.costs[position] - self.costs[pick]:.2f} s longer"
        keys = self._keys()
        criteria = _CRITERIA[self.strategy]
        lost_on = list(map(ne, keys[position], keys[pick]))[: len(criteria)]
        if pick == self.home and not any(lost_on[: len(_FIRST)]):
            return "another holds this conversation"
        return criteria[lost_on.index(True) if any(lost_on) else -1]

    def _keys(self) -> Sequence[tuple[float, ...]]:
        """Less is better, in the order of `_CRITERIA`."""
        if self.strategy == "ordered":
            return [(s.is_full, s.is_unloaded, n) for n, s in enumerate(self.tie_breaks)]
        if self.strategy == "free_vram":
            return [
                (s.is_full, s.is_unloaded, s.lack_of_vram, s.load, s.last_picked)
                for s in self.tie_breaks
            ]
        return self.tie_breaks

    def _draws_it_home(self, rival: int) -> bool:
        """A server with no slot limit is never full, so its cache must not attract without end."""
        assert self.home is not None
        home = self.tie_breaks[self.home]
        other = self.tie_breaks[rival]
        return home.is_unloaded <= other.is_unloaded and home.load - other.load <= 1
