"""The order in which waiting requests get each backend's slots."""

import bisect
import contextlib
import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import count, islice
from operator import attrgetter
from typing import NamedTuple

from proxy.fleet.backend import Backend
from proxy.scheduling.waiter import Waiter


class QueueEstimate(NamedTuple):
    """What those who expect one backend's next slots mean for one more request."""

    seconds_ahead: float
    held_up: float  # Those behind it lose this many seconds for each second that it takes.


_Lane = tuple[int, str, str]  # priority, client and model
_Rank = tuple[int, int, float, int]
_SAMPLED = 16
_AGE = attrgetter("claim.since", "number")


class BackendQueue:
    """Who waits for one backend: by priority, then the client served longest ago, then by age.

    The waiters of one priority, client and model form a lane, and a heap orders the lanes.
    """

    def __init__(self, last_served: dict[str, int]) -> None:
        self._last_served = last_served
        self._lanes: dict[_Lane, list[Waiter]] = {}
        # A lane that falls back has its entry corrected when that comes to the top.
        self._heap: list[tuple[_Rank, _Lane]] = []
        # Those who expect to be served here and not elsewhere, with the seconds that each takes.
        self.expecting: dict[Waiter, float] = {}

    def add(self, waiter: Waiter) -> None:
        lane = _lane_of(waiter)
        if lane not in self._lanes:
            self._lanes[lane] = []
            heapq.heappush(self._heap, (self._rank(waiter), lane))
        elif self._lanes[lane] and _AGE(waiter) < _AGE(self._lanes[lane][0]):
            self._heap = [(self._rank(waiter) if e[1] == lane else e[0], e[1]) for e in self._heap]
            heapq.heapify(self._heap)
        bisect.insort(self._lanes[lane], waiter, key=_AGE)

    def remove(self, waiter: Waiter) -> None:
        lane = self._lanes[_lane_of(waiter)]
        del lane[bisect.bisect_left(lane, _AGE(waiter), key=_AGE)]
        self.expecting.pop(waiter, None)

    def estimate_for(self, waiter: Waiter, slots: int) -> QueueEstimate:
        """It goes by the first few, so that it takes no longer for a long queue."""
        rank = self._rank(waiter)
        ahead = 0.0
        behind = 0
        for other, seconds in islice(self.expecting.items(), _SAMPLED):
            if self._rank(other) < rank:
                ahead += seconds
            elif other is not waiter:
                behind += 1
        scale = max(len(self.expecting) / _SAMPLED, 1) / slots
        # A prompt stalls a whole batch, and so all in line, and as many who come before that
        # clears.
        stalled = 2 * len(self.expecting) * (1 - 1 / slots)
        return QueueEstimate(ahead * scale, behind * scale + stalled)

    def heads(self) -> list[Waiter]:
        """Returns the next waiter of each of the first few lanes."""
        lanes = (self._lanes[lane] for _, lane in self._heap)
        return list(islice((lane[0] for lane in lanes if lane), _SAMPLED))

    def first(self, could_start: Callable[[Waiter], bool]) -> Waiter | None:
        heap = self._heap
        passed_over = []
        found = None
        while heap and not found:
            rank, lane = heap[0]
            if (head := next(iter(self._lanes[lane]), None)) is None:
                del self._lanes[heapq.heappop(heap)[1]]
            elif self._rank(head) != rank:
                heapq.heapreplace(heap, (self._rank(head), lane))
            elif could_start(head):
                found = head
            else:
                passed_over.append(heapq.heappop(heap))
        for entry in passed_over:
            heapq.heappush(heap, entry)
        return found

    def _rank(self, waiter: Waiter) -> _Rank:
        claim = waiter.claim
        return -claim.priority, self._last_served.get(claim.client, 0), claim.since, waiter.number


def _lane_of(waiter: Waiter) -> _Lane:
    return waiter.claim.priority, waiter.claim.client, waiter.claim.model.name


def _seniority(waiter: Waiter) -> tuple[int, float, int]:
    return -waiter.claim.priority, waiter.claim.since, waiter.number


class Queue:
    """Owns who is waiting, and where. It decides nothing, and only the scheduler changes it.

    A waiter stands in the queue of every backend that could serve it, and takes the first slot
    that comes free at any of them.
    """

    def __init__(self) -> None:
        self.waiters: dict[int, Waiter] = {}  # They are kept by number, in order of arrival.
        self.by_backend: dict[Backend, BackendQueue] = {}
        self.holding_out: dict[Waiter, None] = {}
        self.crowded_out: list[Waiter] = []  # These are in order of priority, and then of age.
        self._turns = count(1)
        self._last_served: dict[Backend, dict[str, int]] = defaultdict(dict)

    def join(self, waiter: Waiter) -> None:
        self.waiters[waiter.number] = waiter
        for backend in waiter.backends:
            self._add(waiter, backend)

    def leave(self, waiter: Waiter) -> None:
        if self.waiters.pop(waiter.number, None):
            self.holding_out.pop(waiter, None)
            if waiter.crowded_out:
                self.crowded_out.remove(waiter)
            for backend in waiter.backends:
                self.by_backend[backend].remove(waiter)

    @contextlib.contextmanager
    def changing(self, waiter: Waiter) -> Iterator[None]:
        """After the block, the waiter stands at the backends that it would now take."""
        before = waiter.backends
        was_crowded_out = bool(waiter.crowded_out)
        yield
        if waiter.crowded_out and not was_crowded_out:
            bisect.insort(self.crowded_out, waiter, key=_seniority)
        elif was_crowded_out and not waiter.crowded_out:
            self.crowded_out.remove(waiter)
        after = waiter.backends
        for backend in before - after:
            self.by_backend[backend].remove(waiter)
        for backend in after - before:
            self._add(waiter, backend)
        self.holding_out.pop(waiter, None)
        if waiter.turned_down:
            self.holding_out[waiter] = None

    def take_all(self) -> list[Waiter]:
        waiters = list(self.waiters.values())
        self.waiters = {}
        self.by_backend = {}
        self.holding_out = {}
        self.crowded_out = []
        for backend in [backend for backend in self._last_served if backend.removed]:
            del self._last_served[backend]
        return waiters

    def note_served(self, client: str, backend: Backend) -> None:
        self._last_served[backend][client] = next(self._turns)

    def is_next_for_room(self, waiter: Waiter, backend: Backend) -> bool:
        first = next((each for each in self.crowded_out if backend in each.crowded_out), waiter)
        return _seniority(waiter) <= _seniority(first)

    def first_at(self, backend: Backend) -> Waiter | None:
        queue = self.by_backend.get(backend)
        return queue.first(lambda _: True) if queue else None

    def _add(self, waiter: Waiter, backend: Backend) -> None:
        if backend not in self.by_backend:
            self.by_backend[backend] = BackendQueue(self._last_served[backend])
        self.by_backend[backend].add(waiter)
        waiter.claim.wait.watch_start_of(backend)
