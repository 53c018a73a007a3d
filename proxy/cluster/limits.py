"""Clients' limits over all replicas. Valkey has the last word on each admission."""

import math

from proxy.cluster.exchange import Exchange, Hold, Share
from proxy.relay.record import Record
from proxy.usage.quotas import Meter, QuotaCounters
from proxy.usage.replicas import HoldResult, ReplicaLimits


class ClusterLimits(ReplicaLimits):
    def __init__(self, exchange: Exchange, quotas: QuotaCounters) -> None:
        self._quotas = quotas
        self._exchange = exchange
        self._holds: dict[Record, Hold] = {}

    @property
    def replicas(self) -> int:
        return self._exchange.last_known_replicas

    def set_limited(self, meters: list[Meter]) -> None:
        self._exchange.set_limited(meters)

    def own_share(self, limit: int) -> int:
        return limit if self._exchange.is_joined else math.ceil(limit / self.replicas)

    async def take(
        self, record: Record, concurrency: int, limits: list[tuple[Meter, int]], second: int
    ) -> HoldResult:
        if any(self._quotas.status(meter, limit, second).frees_at for meter, limit in limits):
            return HoldResult.ALONE  # This replica knows enough to refuse it.
        shares = [Share(f"client:{record.client}", 1, concurrency)]
        hold = self._holds[record] = Hold(shares, limits=limits, second=second)
        return await self._exchange.take(hold)

    def give_back(self, record: Record) -> None:
        if hold := self._holds.pop(record, None):
            self._exchange.give_back(hold)

    async def publish(self) -> None:
        await self._exchange.catch_up()
