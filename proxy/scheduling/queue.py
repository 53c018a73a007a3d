"""The order in which waiting requests get each backend's slots."""

import bisect
import contextlib
import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import count, islice
from typing import NamedTuple

from proxy.fleet.backend import Backend
from proxy.fleet.catalog import Target
from proxy.prediction.crowding import Line
from proxy.scheduling.waiter import Waiter


class QueueEstimate(NamedTuple):
    """What those who expect one backend's next slots mean for one more request."""

    seconds_ahead: float
    held_up: float  # Those behind it lose this many seconds for each second that it takes.


_Lane = tuple[int, str, str]  # priority, client and model
_Rank = tuple[int, int, float, int]
_SAMPLED = 16


class BackendQueue:
    """Who waits for one backend: by priority, then the client served longest ago, then by age.

    The waiters of one priority, client and model form a lane, and a heap orders the lanes.
    """

    def __init__(self, last_served: dict[str, int]) -> None:
        self._last_served = last_served
        self._lanes: dict[_Lane, list[Waiter]] = {}
        # A lane that falls back has its entry corrected when that comes to the top.
        self._heap: list[tuple[_Rank, _Lane]] = []
        self._handicaps: dict[Waiter, float] = {}  # Each stays as it was when the waiter joined.
        # Those who expect to be served here and not elsewhere, with the seconds that each takes.
        self.expecting: dict[Waiter, float] = {}

    def add(self, waiter: Waiter, handicap: float = 0) -> None:
        self._handicaps[waiter] = handicap
        lane = _lane_of(waiter)
        if lane not in self._lanes:
            self._lanes[lane] = []
            heapq.heappush(self._heap, (self._rank(waiter), lane))
        elif self._lanes[lane] and self._age(waiter) < self._age(self._lanes[lane][0]):
            self._heap = [(self._rank(waiter) if e[1] == lane else e[0], e[1]) for e in self._heap]
            heapq.heapify(self._heap)
        bisect.insort(self._lanes[lane], waiter, key=self._age)

    def remove(self, waiter: Waiter) -> None:
        lane = self._lanes[_lane_of(waiter)]
        del lane[bisect.bisect_left(lane, self._age(waiter), key=self._age)]
        del self._handicaps[waiter]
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

    def front(self) -> list[Waiter]:
        """Returns the first few, in order."""
        firsts = (waiter for lane in self._lanes.values() for waiter in lane[:_SAMPLED])
        return heapq.nsmallest(_SAMPLED, firsts, key=self._rank)

    def seen_by(self, waiter: Waiter, handicap: float) -> Line:
        first = self.first(lambda _: True) or waiter
        is_next = first is waiter or self._rank(waiter, handicap) <= self._rank(first)
        return Line(0 if is_next else len(self._handicaps), first.claim.priority)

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

    def _age(self, waiter: Waiter, if_absent: float = 0) -> tuple[float, int]:
        return waiter.claim.since + self._handicaps.get(waiter, if_absent), waiter.number

    def _rank(self, waiter: Waiter, if_absent: float = 0) -> _Rank:
        claim = waiter.claim
        return (
            -claim.priority,
            self._last_served.get(claim.client, 0),
            *self._age(waiter, if_absent),
        )


def _lane_of(waiter: Waiter) -> _Lane:
    return waiter.claim.priority, waiter.claim.client, waiter.claim.model.name


class Queue:
    """Owns who is waiting, and where. It decides nothing, and only the scheduler changes it.

    A waiter stands in the queue of every backend that could serve it, and takes the first slot
    that comes free at any of them. Where it is crowded out of a cache, it stands in that cache's
    line instead.
    """

    def __init__(self) -> None:
        self.waiters: dict[int, Waiter] = {}  # They are kept by number, in order of arrival.
        self.by_backend: dict[Backend, BackendQueue] = {}
        self.holding_out: dict[Waiter, None] = {}
        self._for_room: dict[Target, BackendQueue] = {}
        self._turns = count(1)
        self._last_served: dict[Backend, dict[str, int]] = defaultdict(dict)

    def join(self, waiter: Waiter) -> None:
        self.waiters[waiter.number] = waiter
        for backend in waiter.backends:
            self._add(waiter, backend)

    def leave(self, waiter: Waiter) -> None:
        if self.waiters.pop(waiter.number, None):
            self.holding_out.pop(waiter, None)
            for target in waiter.crowded_out:
                self._for_room[target].remove(waiter)
            for backend in waiter.backends:
                self.by_backend[backend].remove(waiter)

    @contextlib.contextmanager
    def changing(self, waiter: Waiter) -> Iterator[None]:
        """After the block, the waiter stands at the backends that it would now take."""
        before = waiter.backends
        was_crowded_out = waiter.crowded_out
        yield
        for target in was_crowded_out.keys() - waiter.crowded_out:
            self._for_room[target].remove(waiter)
        for target in waiter.crowded_out.keys() - was_crowded_out:
            if target not in self._for_room:
                self._for_room[target] = BackendQueue(self._last_served[target.backend])
            self._for_room[target].add(waiter, waiter.crowded_out[target])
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
        self._for_room = {}
        for backend in [backend for backend in self._last_served if backend.removed]:
            del self._last_served[backend]
        return waiters

    def note_served(self, client: str, backend: Backend) -> None:
        self._last_served[backend][client] = next(self._turns)

    def expect(self, waiter: Waiter, seconds: float) -> None:
        """It would take so long at the backend that it awaits."""
        if waiter.awaited in waiter.backends:
            self.by_backend[waiter.awaited].expecting[waiter] = seconds

    def stop_expecting(self, waiter: Waiter) -> None:
        if waiter.awaited in self.by_backend:
            self.by_backend[waiter.awaited].expecting.pop(waiter, None)

    def line_for_room(self, waiter: Waiter, target: Target, handicap: float) -> Line:
        line = self._for_room.get(target)
        return line.seen_by(waiter, handicap) if line else Line(0, waiter.claim.priority)

    def first_for_room(self) -> list[Waiter]:
        """Returns the first few of every cache's line."""
        return list(dict.fromkeys(w for line in self._for_room.values() for w in line.front()))

    def first_at(self, backend: Backend) -> Waiter | None:
        queue = self.by_backend.get(backend)
        return queue.first(lambda _: True) if queue else None

    def _add(self, waiter: Waiter, backend: Backend) -> None:
        if backend not in self.by_backend:
            self.by_backend[backend] = BackendQueue(self._last_served[backend])
        self.by_backend[backend].add(waiter)
        waiter.claim.wait.watch_start_of(backend)
