"""This process among the replicas of Turnout. Here alone it is decided whether to use Valkey."""

import contextlib
from collections.abc import AsyncIterator

from proxy.apis.responses.store import ResponseStore
from proxy.cluster.exchange import Exchange
from proxy.cluster.limits import ClusterLimits
from proxy.cluster.responses import ClusterResponses
from proxy.cluster.slots import ClusterSlots
from proxy.cluster.totals import ClusterTotals
from proxy.cluster.valkey import Valkey
from proxy.fleet.fleet import Fleet
from proxy.scheduling.replicas import ReplicaSlots
from proxy.scheduling.scheduler import Scheduler
from proxy.telemetry.metrics import ClusterStatus
from proxy.usage.quotas import QuotaCounters
from proxy.usage.replicas import ReplicaLimits, ReplicaTotals


class Membership:
    """Holds the four things that replicas share. This base class is a Turnout that runs alone."""

    def __init__(self) -> None:
        self.slots = ReplicaSlots()
        self.limits = ReplicaLimits()
        self.totals = ReplicaTotals()
        self.responses = ResponseStore()

    def status(self) -> ClusterStatus | None:
        return None

    def running(self, scheduler: Scheduler) -> contextlib.AbstractAsyncContextManager[None]:
        return contextlib.nullcontext()


class _ValkeyMembership(Membership):
    slots: ClusterSlots

    def __init__(self, url: str, run: str, fleet: Fleet, quotas: QuotaCounters) -> None:
        self._exchange = exchange = Exchange(Valkey(url), run, quotas)
        self.slots = ClusterSlots(exchange, fleet)
        self.limits = ClusterLimits(exchange, quotas)
        self.totals = ClusterTotals(exchange)
        self.responses = ClusterResponses(exchange, fleet.hints)

    def status(self) -> ClusterStatus:
        exchange = self._exchange
        return ClusterStatus(exchange.is_joined, exchange.replicas, exchange.problem)

    @contextlib.asynccontextmanager
    async def running(self, scheduler: Scheduler) -> AsyncIterator[None]:
        async with self._exchange.running(lambda: self.slots.wanted_by(scheduler)):
            yield


def membership_of(url: str | None, run: str, fleet: Fleet, quotas: QuotaCounters) -> Membership:
    return _ValkeyMembership(url, run, fleet, quotas) if url else Membership()
