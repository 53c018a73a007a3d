"""What a request asks of the scheduler, its place in line, and what it gets."""

import bisect
import heapq
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from proxy.chat.request import Conversation
from proxy.config.schema import ANONYMOUS
from proxy.fleet.backend import Backend
from proxy.fleet.catalog import Catalog, Model, Target


class Need(NamedTuple):
    """What a request would need on one target."""

    unsuitable: str | None = None  # why it cannot go there
    roomy: bool = True
    tokens: int = 0
    too_small: bool = False


class Claim(NamedTuple):
    model: Model
    need_on: Callable[[Target], Need]
    renewed: Callable[[Catalog], "Claim | None"]  # None if the request must look afresh
    client: str = ANONYMOUS
    priority: int = 0
    since: float = 0.0  # when its request came, so that it keeps its place through every claim
    conversation: Conversation | None = None
    refused: tuple["Waiter", ...] = ()  # for a fallback, the claims on the models before it


class Lease(NamedTuple):
    """The right to use a target: one slot, and these tokens of its pool."""

    target: Target
    tokens: int


@dataclass(eq=False, slots=True)
class Waiter:
    """A claim in the scheduler's hands. It is settled with a lease, or without if none can come."""

    claim: Claim
    number: int  # in order of arrival
    arrived: float = field(default_factory=time.monotonic)
    needs: dict[Target, Need] = field(default_factory=dict)
    no_room: dict[object, Need] = field(default_factory=dict)  # by each target's key
    room_was_made: bool = False  # a server was stopped for it
    starting_before: dict[Backend, float] = field(default_factory=dict)
    on_settled: Callable[[], None] | None = None
    is_settled: bool = False
    must_look_afresh: bool = False
    lease: Lease | None = None
    reasons: dict[str, str] = field(default_factory=dict)  # for each backend that it did not get

    @property
    def backends(self) -> set[Backend]:
        return {target.backend for target, need in self.needs.items() if not need.unsuitable}

    @property
    def seconds_starting(self) -> float:
        """How much of its wait went on starting a server."""
        spans = (backend.seconds_starting - then for backend, then in self.starting_before.items())
        return max(spans, default=0.0)


_Lane = tuple[int, str, str]  # priority, client and model
_Rank = tuple[int, int, float, int]
_AGE = attrgetter("claim.since", "number")


class Line:
    """Who waits for one backend: by priority, then the client served longest ago, then by age."""

    def __init__(self, last_served: dict[str, int]) -> None:
        self._last_served = last_served
        self._lanes: dict[_Lane, list[Waiter]] = {}
        # A lane that falls back has its entry corrected when that comes to the top.
        self._heap: list[tuple[_Rank, _Lane]] = []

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

    def first(self, could_start: Callable[[Waiter], bool]) -> Waiter | None:
        heap, passed_over, found = self._heap, [], None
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
