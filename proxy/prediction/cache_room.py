"""How many bytes of prompts one engine keeps, learned from its hits and misses."""

import math
from collections import deque
from typing import NamedTuple

_REMEMBERED = 48
_CLEAR_ERROR = 2.5  # A limit must explain about so many misses before it is believed.
_AS_GOOD = 0.1


class Lookup(NamedTuple):
    later: float  # So many bytes of other prompts had come since this one was used.
    size: float
    kept: float  # This share of it was still there.
    by_count: float  # The number of those prompts had suggested this share.


def share_kept(room: float, later: float, size: float) -> float:
    """Engines drop the end of a prompt first."""
    return min(max((room - later) / size, 0), 1)


class CacheRoom:
    def __init__(self) -> None:
        self._lookups = deque[Lookup](maxlen=_REMEMBERED)
        self.bytes: float | None = None  # It is None until the cache has been seen to overflow.
        self.tells_more_than_counts = False

    def learn(self, lookup: Lookup) -> None:
        """A hit that is far within the room says nothing new, and would crowd out what does."""
        is_news = self._lookups and lookup.later + lookup.size > (self.bytes or 0) / 2
        if lookup.kept < 1 or is_news:
            self._lookups.append(lookup)
            self._fit()

    def _error(self, room: float) -> float:
        return sum(abs(share_kept(room, e.later, e.size) - e.kept) for e in self._lookups)

    def _fit(self) -> None:
        lookups = self._lookups
        missed = self._error(math.inf)
        if self.bytes is None and missed < _CLEAR_ERROR:
            if not missed:
                lookups.clear()
            return
        # If all have missed, half of the least depth is tried, and halved again if need be.
        rooms = [0, *(each.later + each.size * each.kept for each in lookups)]
        errors = {room: self._error(room) for room in rooms}
        least = min(errors.values())
        best = [room for room, error in errors.items() if error <= least + _AS_GOOD]
        if least <= min(missed / 2, missed - _CLEAR_ERROR):
            self.bytes = (min(best) + max(best)) / 2
            self.tells_more_than_counts = least < sum(abs(e.by_count - e.kept) for e in lookups)
        # Misses become rare once the room is heeded, so only what contradicts it ends that.
        elif self.bytes and self._error(self.bytes) > missed + _CLEAR_ERROR:
            self.bytes = None
