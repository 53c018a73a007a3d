"""What a request asks of the scheduler, its place in line, and what it gets."""

import bisect
import heapq
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

from proxy.chat.prefixes import Prefixes
from proxy.config.capabilities import Capability
from proxy.config.schema import ANONYMOUS
from proxy.fleet.backend import Backend
from proxy.fleet.catalog import Catalog, Model, Target
from proxy.prediction.target_stats import Sample

_BYTES_A_TOKEN, _USUAL_REPLY = 3, 2048


class Need(NamedTuple):
    """What a request would need on one target."""

    unsuitable: str | None = None  # why it cannot go there
    roomy: bool = True
    tokens: int = 0
    too_small: bool = False
    lack: Capability | None = None  # if that is why it is unsuitable
    ignored: str = ""  # likewise, a field of the request


class Claim(NamedTuple):
    model: Model
    need_on: Callable[[Target], Need]
    renewed: Callable[[Catalog], "Claim | None"]  # None if the request must look afresh
    client: str = ANONYMOUS
    priority: int = 0
    since: float = 0.0  # when its request came, so that it keeps its place through every claim
    prefixes: Prefixes = Prefixes()
    limit: int | None = None  # of its output
    refused: tuple["Waiter", ...] = ()  # for a fallback, the claims on the models before it
    may_fall_back: bool = True


class Lease(NamedTuple):
    """The right to use a target: one slot, and these tokens of its pool."""

    target: Target
    tokens: int
    sample: Sample


@dataclass(eq=False, slots=True)
class Waiter:
    """A claim in the scheduler's hands. It is settled with a lease, or without if none can come."""

    claim: Claim
    number: int  # in order of arrival
    arrived: float
    needs: dict[Target, Need] = field(default_factory=dict)
    no_room: dict[object, Need] = field(default_factory=dict)  # by each target's key
    room_was_made: bool = False  # a server was stopped for it
    starting_before: dict[Backend, float] = field(default_factory=dict)
    others_starting_before: dict[Backend, float] | None = None  # those that it has waited behind
    obstacles: dict[Target, str] | None = None  # what keeps each from being loaded now
    last_obstacle: str = ""
    obstructed_until: float = 0.0
    is_kept_off: bool = False  # by ComfyUI, so that it may never be loaded
    returning_to: Backend | None = None  # under `ordered`, though a later one is loaded
    # It may turn free slots down, to wait for a backend where it would finish sooner.
    awaited: Backend | None = None
    turned_down: set[Backend] = field(default_factory=set)
    holds_out_since: float | None = None
    holds_out_until: float = math.inf  # then its request must have it reconsidered
    on_holding_out: Callable[[], None] | None = None
    on_settled: Callable[[], None] | None = None
    is_settled: bool = False
    must_look_afresh: bool = False
    lease: Lease | None = None
    reasons: dict[str, str] = field(default_factory=dict)  # for each backend that it did not get

    @property
    def backends(self) -> set[Backend]:
        """Those in whose lines it stands."""
        suitable = {target.backend for target, need in self.needs.items() if not need.unsuitable}
        return suitable - self.turned_down

    @property
    def seconds_starting(self) -> float:
        """How much of its wait went on starting a server."""
        own, others = self.starting_before, self.others_starting_before or {}
        longest = max((each.seconds_starting - then for each, then in own.items()), default=0.0)
        return longest + sum(each.seconds_starting - then for each, then in others.items())

    def seconds_queued(self, now: float) -> float:
        """A start has its own timeout, so this clock stands still for it."""
        return max(now - self.arrived - self.seconds_starting, 0)

    def wait_behind(self, other: Backend, now: float) -> None:
        """Which is loading on a card that this one needs."""
        if other not in self.starting_before:
            so_far = now - max(self.arrived, other.phase_began)
            self.others_starting_before = before = self.others_starting_before or {}
            before.setdefault(other, other.seconds_starting - so_far)

    def note_obstacles(self, obstacles: dict[Target, str], now: float) -> None:
        if obstacles or self.obstacles:
            self.obstructed_until = now
        self.obstacles = obstacles
        self.last_obstacle = next(iter(obstacles.values()), self.last_obstacle)

    def tokens_on(self, target: Target) -> int:
        """Roughly. The need of a prompt that surely fits is only an upper bound."""
        likely = self.claim.prefixes.size // _BYTES_A_TOKEN + _USUAL_REPLY
        return min(self.needs[target].tokens, likely)


class QueueEstimate(NamedTuple):
    """Those who expect one backend's next slots, as they concern one more request."""

    seconds_ahead: float
    held_up: float  # how many seconds those behind it lose, for each second that it takes


_Lane = tuple[int, str, str]  # priority, client and model
_Rank = tuple[int, int, float, int]
_SAMPLED = 16
_AGE = attrgetter("claim.since", "number")


class BackendQueue:
    """Who waits for one backend: by priority, then the client served longest ago, then by age."""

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

    def queue_for(self, waiter: Waiter, slots: int) -> QueueEstimate:
        """Judged by the first few, so that it takes no longer for a long line."""
        rank, ahead, behind = self._rank(waiter), 0.0, 0
        for other, seconds in islice(self.expecting.items(), _SAMPLED):
            if self._rank(other) < rank:
                ahead += seconds
            elif other is not waiter:
                behind += 1
        scale = max(len(self.expecting) / _SAMPLED, 1) / slots
        # A prompt stalls a whole batch: so all in line, and as many who come before that clears.
        stalled = 2 * len(self.expecting) * (1 - 1 / slots)
        return QueueEstimate(ahead * scale, behind * scale + stalled)

    def heads(self) -> list[Waiter]:
        """The next of each of the first few lanes."""
        lanes = (self._lanes[lane] for _, lane in self._heap)
        return list(islice((lane[0] for lane in lanes if lane), _SAMPLED))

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
