"""Which prompts each backend has seen, and how likely it is to have kept them.

Engines drop what was used longest ago, and none says how much it keeps. So each cache learns
its chance of a hit at each depth, which is the number of other prompts that came since. Once it
has overflowed, it also learns its room in bytes, and goes by whichever of the two tells more.
"""

import math
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from proxy.chat.prefixes import Prefixes, size_at
from proxy.prediction.average import Average
from proxy.prediction.cache_room import CacheRoom, share_kept

MOST_HASHES = 60_000  # This limit is for all backends together.
# The last depth of each range that shares one chance.
_DEPTHS = (*range(8), *(edge * 2**n - 1 for n in range(2, 8) for edge in (3, 4)))
_RANGE_OF = [bisect_left(_DEPTHS, depth) for depth in range(_DEPTHS[-1] + 1)]
_HASHES_PER_PROMPT = 2  # what an entry costs in memory, beside its hashes
_CHANCE_BEYOND_SLOTS = 0.8
_MOST_OF_IT = 0.9
_NOTABLE_FALL = 0.05
_OPENING, _OWN_SIZE = attrgetter("opening"), attrgetter("own_size")


@dataclass(eq=False, slots=True)
class CachedPrompt:
    """The latest prompt of one conversation on one backend."""

    cache: "PrefixCache"
    hashes: tuple[int, ...]
    last_used: float
    wanted_until: float = math.inf  # It is infinite while its request runs.
    returning: float = 1.0  # the chance that it is asked for again
    opening: int = 0  # Prompts with the same mark here share that much room.
    priority: int = 0
    own_size: int = field(init=False)  # These bytes follow its opening.

    def __post_init__(self) -> None:
        self.own_size = max(self.size - size_at(self.opening), 0)

    @property
    def size(self) -> int:
        return size_at(self.hashes[-1]) if self.hashes else 0


class PrefixMatch(NamedTuple):
    """A part of a new prompt that an entry holds. It begins where the one before it ends."""

    end: int  # in bytes
    entry: CachedPrompt
    depth: int
    later: int = 0  # These are the bytes of the prompts above that depth.


class PrefixCache:
    def __init__(self) -> None:
        self.entries: list[CachedPrompt] = []  # the latest first
        self.chances = [Average(1.0, 8) for _ in _DEPTHS]
        self.room = CacheRoom()
        self.next_turnover = 0.0  # Until then, a prompt that does not fit waits for room.

    def forget_its_room(self) -> None:
        self.room = CacheRoom()
        self.next_turnover = 0.0

    def bytes_since(self, depth: int) -> int:
        """Counts the later prompts, but not the opening that they share with the one so deep."""
        later = self.entries[:depth]
        openings = {*map(_OPENING, later)} - {self.entries[depth].opening}
        return sum(map(_OWN_SIZE, later)) + sum(map(size_at, openings))

    def match(self, end: int, entry: CachedPrompt) -> PrefixMatch:
        depth = self.entries.index(entry)
        return PrefixMatch(end, entry, depth, self.bytes_since(depth) if depth else 0)

    def contents(self) -> Iterator[tuple[CachedPrompt, float]]:
        """Gives the entries that its room holds, each with its bytes."""
        left = self.room.bytes or math.inf
        openings = set()
        for entry in self.entries:
            size = entry.own_size if entry.opening in openings else entry.size
            openings.add(entry.opening)
            yield entry, min(size, left)
            if (left := left - size) <= 0:
                break

    def presume(self, slots: int) -> None:
        """Until it has shown otherwise, it keeps a prompt in each slot, and perhaps more."""
        if not any(chance.count for chance in self.chances):
            for depth, chance in zip(_DEPTHS, self.chances, strict=True):
                chance.value = 1.0 if depth < slots else _CHANCE_BEYOND_SLOTS

    def chance_at(self, depth: int) -> float:
        return self.chances[_RANGE_OF[depth]].value

    def share_held(self, depth: int) -> float:
        """How much of the entry at that depth it is expected to hold."""
        entry = self.entries[depth]
        size = max(entry.size, 1)
        return self.expected_bytes((self.match(size, entry),)) / size

    def expected_bytes(self, matched: tuple[PrefixMatch, ...]) -> float:
        expected = 0.0
        start = 0
        for end, _, depth, later in matched:
            if self.room.bytes and self.room.tells_more_than_counts:
                share = share_kept(self.room.bytes, later + start, end - start)
            else:
                share = self.chances[_RANGE_OF[depth]].value
            expected += (end - start) * share
            start = end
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
        """What one more entry would push out that is still wanted: how many, and their bytes."""
        count = size = 0.0
        if self.chances[0].value - self.chances[-1].value > _NOTABLE_FALL:
            for depth, here, beyond in zip(_DEPTHS, self.chances, self.chances[1:], strict=False):
                if depth >= len(self.entries):
                    break
                if (entry := self.entries[depth]).wanted_until > now:
                    loss = (here.value - beyond.value) * entry.returning
                    count += loss
                    size += loss * entry.size
        return count, size


def continues(prefixes: Prefixes, match: PrefixMatch) -> bool:
    """Whether the prompt is that entry's next turn, and does not only open as it does."""
    size = match.entry.size
    is_own_text = match.end > size_at(prefixes.opening)
    return match.end == size or (is_own_text and match.end >= _MOST_OF_IT * size)


def goes_on_from(prefixes: Prefixes, match: PrefixMatch) -> bool:
    return match.end < prefixes.size and continues(prefixes, match)


class PrefixIndex:
    def __init__(self) -> None:
        self._holders: dict[
            int, dict[PrefixCache, CachedPrompt]
        ] = {}  # For each hash, this has the latest prompt of each cache that holds it.
        self._entries: OrderedDict[CachedPrompt, None] = OrderedDict()  # the oldest first
        self._weight = 0

    def find(self, prefixes: Prefixes) -> dict[PrefixCache, tuple[PrefixMatch, ...]]:
        """The longest match in each cache, after the opening if a later entry has that."""
        found: dict[PrefixCache, tuple[PrefixMatch, ...]] = {}
        openers = self._holders.get(prefixes.opening, {})
        opening = size_at(prefixes.opening)
        for prefix_hash in filter(self._holders.__contains__, reversed(prefixes.hashes)):
            holders = self._holders[prefix_hash]
            end = size_at(prefix_hash)
            if len(holders) <= len(found):
                continue
            for cache, entry in holders.items():
                if cache not in found:
                    found[cache] = (cache.match(end, entry),)
                    if (opener := openers.get(cache, entry)) is not entry and opening < end:
                        found[cache] = (cache.match(opening, opener), *found[cache])
        return found

    def add(self, entry: CachedPrompt) -> None:
        cache = entry.cache
        cache.entries.insert(0, entry)
        self._entries[entry] = None
        self._weight += len(entry.hashes) + _HASHES_PER_PROMPT
        for prefix_hash in entry.hashes:
            self._holders.setdefault(prefix_hash, {})[cache] = entry
        if len(cache.entries) > len(_RANGE_OF):
            self.remove(cache.entries[-1])
        while self._weight > MOST_HASHES:
            self.remove(next(iter(self._entries)))

    def remove(self, entry: CachedPrompt) -> None:
        if entry not in self._entries:
            return
        del self._entries[entry]
        siblings = entry.cache.entries
        # It is mostly the oldest that goes.
        del siblings[-1 if siblings[-1] is entry else siblings.index(entry)]
        self._weight -= len(entry.hashes) + _HASHES_PER_PROMPT
        for prefix_hash in entry.hashes:
            if (holders := self._holders.get(prefix_hash)) and holders.get(entry.cache) is entry:
                del holders[entry.cache]
                if not holders:
                    del self._holders[prefix_hash]

    def keep_latest(self, cache: PrefixCache, count: int) -> None:
        for entry in cache.entries[count:]:
            self.remove(entry)
