"""What the scheduler asks of hosting for a waiting request, and the three answers to that."""

from collections.abc import Mapping
from typing import NamedTuple

from proxy.fleet.backend import Backend
from proxy.fleet.catalog import Target
from proxy.scheduling.wait import Obstacle


class Demand(NamedTuple):
    """A waiting request that any of these targets could serve, once it is loaded."""

    number: int  # This identifies the waiter.
    since: float
    targets: Mapping[Target, int]  # The best comes first, and each has the tokens it must hold.
    may_evict: bool
    may_evict_only: frozenset[Backend] | None = None
    has_another_way: bool = False  # That is a fallback, or a machine that can be woken.


class UnderWay(NamedTuple):
    """A load has begun, or will begin when its turn comes."""

    obstacles: Mapping[Target, Obstacle] = {}
    behind: tuple[Backend, ...] = ()  # These other loads must end first.
    made_room: bool = False  # A server was stopped for this request.


class Blocked(NamedTuple):
    """Another program is in the way, and may be done before the wait times out."""

    obstacles: Mapping[Target, Obstacle]


class NoRoom(NamedTuple):
    """None of the targets will be loaded for this request."""

    obstacles: Mapping[Target, Obstacle]


DemandAnswer = UnderWay | Blocked | NoRoom
