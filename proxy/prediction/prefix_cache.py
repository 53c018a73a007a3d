"""Which prompts each backend has seen, and how likely it is to have kept them.

Engines drop what was used longest ago, and none says how much it keeps. So each cache learns
its chance of a hit at each depth, which is the number of other prompts that came since.
"""

import math
from bisect import bisect_left
from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

from proxy.chat.prefixes import Prefixes, size_at
from proxy.prediction.average import Average

MOST_MARKS = 60_000  # over all backends
# The last depth of each range that shares one chance.
_DEPTHS = (*range(8), *(edge * 2**n - 1 for n in range(2, 8) for edge in (3, 4)))
_RANGE_OF = [bisect_left(_DEPTHS, depth) for depth in range(_DEPTHS[-1] + 1)]
_MARKS_PER_STRAND = 2  # what a strand costs in memory, beside its marks
_CHANCE_BEYOND_SLOTS = 0.8
_MOST_OF_IT = 0.9
_NOTABLE_FALL = 0.05


@dataclass(eq=False, slots=True)
class Strand:
    """The latest prompt of one conversation on one backend."""

    cache: "Cache"
    marks: tuple[int, ...]
    last_used: float
    wanted_until: float = math.inf  # it is infinite while its request runs
    returning: float = 1.0  # the chance that it is asked for again

    @property
    def size(self) -> int:
        return size_at(self.marks[-1]) if self.marks else 0


class Stretch(NamedTuple):
    """A part of a new prompt that a strand holds. It begins where the one before it ends."""

    end: int  # in bytes
    strand: Strand
    depth: int


class Cache:
    def __init__(self) -> None:
        self.strands: list[Strand] = []  # the latest first
        self.chances = [Average(1.0, 8) for _ in _DEPTHS]

    def presume(self, slots: int) -> None:
        """Until it has shown otherwise, it keeps a prompt in each slot, and perhaps more."""
        if not any(chance.count for chance in self.chances):
            for depth, chance in zip(_DEPTHS, self.chances, strict=True):
                chance.value = 1.0 if depth < slots else _CHANCE_BEYOND_SLOTS

    def chance_at(self, depth: int) -> float:
        return self.chances[_RANGE_OF[depth]].value

    def expected_bytes(self, stretches: tuple[Stretch, ...]) -> float:
        expected, start = 0.0, 0
        for end, _, depth in stretches:
            expected, start = expected + (end - start) * self.chances[_RANGE_OF[depth]].value, end
        return expected

    def learn(self, depth: int, share_kept: float) -> None:
        """A hit speaks for every lesser depth too, and a miss for every greater one."""
        position = _RANGE_OF[depth]
        self.chances[position].add(share_kept)
        chance = self.chances[position].value
        for other, each in enumerate(self.chances):
            if each.value < chance if other < position else each.value > chance:
                each.value = chance

    def at_stake(self, now: float) -> tuple[float, float]:
        """What one more strand would push out that is still wanted: how many, and their bytes."""
        count = size = 0.0
        if self.chances[0].value - self.chances[-1].value > _NOTABLE_FALL:
            for depth, here, beyond in zip(_DEPTHS, self.chances, self.chances[1:], strict=False):
                if depth >= len(self.strands):
                    break
                if (strand := self.strands[depth]).wanted_until > now:
                    loss = (here.value - beyond.value) * strand.returning
                    count, size = count + loss, size + loss * strand.size
        return count, size


def continues(prefixes: Prefixes, stretch: Stretch) -> bool:
    """Whether the prompt is that strand's next turn, and does not only open as it does."""
    size, is_own_text = stretch.strand.size, stretch.end > size_at(prefixes.opening)
    return stretch.end == size or (is_own_text and stretch.end >= _MOST_OF_IT * size)


def goes_on_from(prefixes: Prefixes, stretch: Stretch) -> bool:
    return stretch.end < prefixes.size and continues(prefixes, stretch)


class PrefixIndex:
    def __init__(self) -> None:
        self._holders: dict[int, dict[Cache, Strand]] = {}  # by mark, each cache's latest
        self._strands: OrderedDict[Strand, None] = OrderedDict()  # the oldest first
        self._weight = 0

    def find(self, prefixes: Prefixes) -> dict[Cache, tuple[Stretch, ...]]:
        """The longest match in each cache, after the opening if a later strand has that."""
        found: dict[Cache, tuple[Stretch, ...]] = {}
        openers, opening = self._holders.get(prefixes.opening, {}), size_at(prefixes.opening)
        for mark in filter(self._holders.__contains__, reversed(prefixes.marks)):
            holders, end = self._holders[mark], size_at(mark)
            if len(holders) <= len(found):
                continue
            for cache, strand in holders.items():
                if cache not in found:
                    found[cache] = (Stretch(end, strand, cache.strands.index(strand)),)
                    if (opener := openers.get(cache, strand)) is not strand and opening < end:
                        depth = cache.strands.index(opener)
                        found[cache] = (Stretch(opening, opener, depth), *found[cache])
        return found

    def add(self, strand: Strand) -> None:
        cache = strand.cache
        cache.strands.insert(0, strand)
        self._strands[strand] = None
        self._weight += len(strand.marks) + _MARKS_PER_STRAND
        for mark in strand.marks:
            self._holders.setdefault(mark, {})[cache] = strand
        self.keep_latest(cache, len(_RANGE_OF))
        while self._weight > MOST_MARKS:
            self.remove(next(iter(self._strands)))

    def remove(self, strand: Strand) -> None:
        if strand not in self._strands:
            return
        del self._strands[strand]
        siblings = strand.cache.strands
        del siblings[-1 if siblings[-1] is strand else siblings.index(strand)]  # mostly the oldest
        self._weight -= len(strand.marks) + _MARKS_PER_STRAND
        for mark in strand.marks:
            if (holders := self._holders.get(mark)) and holders.get(strand.cache) is strand:
                del holders[strand.cache]
                if not holders:
                    del self._holders[mark]

    def keep_latest(self, cache: Cache, count: int) -> None:
        for strand in cache.strands[count:]:
            self.remove(strand)
