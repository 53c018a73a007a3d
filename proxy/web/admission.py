"""A client's limits: each request is admitted under them once, and settled once."""

import asyncio
import sys
import time
from collections import defaultdict
from operator import attrgetter

from proxy.apis.reading import Api
from proxy.config.schema import ClientSettings, Config
from proxy.config.values import format_seconds
from proxy.core.errors import LIMIT_CODE, ApiError
from proxy.relay.record import Record
from proxy.store.cluster import Cluster, Hold, Share, Verdict
from proxy.store.quotas import REQUESTS, TOKENS, Meter, Quotas, Standing, limits_of
from proxy.store.slots import Slots

# An SDK would sleep through any Retry-After, with no word to its user.
_LONGEST_QUIET_WAIT = 120


class Admission:
    def __init__(self, quotas: Quotas, cluster: Cluster | None) -> None:
        self._quotas, self._cluster = quotas, cluster
        self._limits: dict[str, list[tuple[Meter, int]]] = {}
        self._running: dict[str, Slots] = defaultdict(Slots)
        self._counting: dict[tuple[str, int], asyncio.Semaphore] = {}
        self._holds: dict[Record, Hold] = {}

    def configure(self, config: Config) -> None:
        self._limits = {name: limits_of(name, each.limits) for name, each in config.clients.items()}
        if self._cluster:
            self._cluster.limit([meter for each in self._limits.values() for meter, _ in each])

    def turn_to_count(self, name: str, client: ClientSettings) -> asyncio.Semaphore:
        """Agents count dozens of prompts at once, so those wait their turn and are not refused."""
        limit = client.max_concurrent or sys.maxsize
        return self._counting.setdefault((name, limit), asyncio.Semaphore(limit))

    async def admit(
        self, record: Record, client: ClientSettings, api: Api, headers: dict[str, str]
    ) -> None:
        """Before the body is read, so that `max_concurrent` also bounds a client's uploads.

        It adds to the reply's headers. The record must be settled even if this raises.
        """
        name, second = record.client, int(time.time())
        limits, slots = self._limits.get(name), self._running[name]
        has_room, record.is_admitted = slots.has_room(client.max_concurrent), False
        slots.take()
        verdict = Verdict.ALONE if has_room else Verdict.FULL
        is_limited = limits or client.max_concurrent
        if self._cluster and is_limited and has_room and not self._exceeded(name, second):
            shares = [Share(f"client:{name}", 1, client.max_concurrent or 0)]
            self._holds[record] = Hold(shares, limits=limits or [], second=second)
            verdict = await self._cluster.take(self._holds[record])
        if limits and verdict is not Verdict.GRANTED:
            exceeded = self._exceeded(name, second)
            if exceeded or verdict is Verdict.OVER:
                self._tell(name, second, api, headers)
                raise _over_a_limit(exceeded, name, second, headers)
        if verdict is not Verdict.FULL:
            record.is_admitted = True
            self._quotas.add(name, REQUESTS, 1, second)
        if limits:
            self._tell(name, second, api, headers)
        if verdict is Verdict.FULL:
            message = f"client {name} may run {client.max_concurrent} requests at a time"
            raise ApiError(429, "too_many_requests", message, retry_after=1)

    def settle(self, record: Record) -> bool:
        """Returns whether other replicas must hear of it before the client does."""
        self._running[record.client].give_back()
        record.used = used = record.tokens_used()
        self._quotas.add(record.client, TOKENS, used.prompt + used.completion, int(time.time()))
        if self._cluster and (hold := self._holds.pop(record, None)):
            self._cluster.give_back(hold)
            return record.is_admitted is True
        return False

    async def tell_other_replicas(self) -> None:
        if self._cluster:
            await self._cluster.catch_up()

    def _standings(self, name: str, second: int) -> list[Standing]:
        return [self._quotas.standing(*each, second) for each in self._limits.get(name, ())]

    def _exceeded(self, name: str, second: int) -> Standing | None:
        """The limit that keeps it out for longest."""
        over = (each for each in self._standings(name, second) if each.frees_at)
        return max(over, key=attrgetter("frees_at"), default=None)

    def _tell(self, name: str, second: int, api: Api, headers: dict[str, str]) -> None:
        """Of each kind, the limit that has the least left."""
        ranked = sorted(self._standings(name, second), key=lambda each: (-each.left, each.frees_at))
        for standing in {each.meter.kind: each for each in ranked}.values():
            headers |= api.limit_headers(standing, second)


def _over_a_limit(
    standing: Standing | None, name: str, second: int, headers: dict[str, str]
) -> ApiError:
    wait, which = 1, "a rate limit"
    if standing:
        wait, (_, kind, period) = standing.frees_at - second, standing.meter
        which = f"its rate limit of {standing.limit:,} {kind} per {period}"
    if wait > _LONGEST_QUIET_WAIT:
        headers["x-should-retry"] = "false"
    message = f"client {name} has reached {which}. Try again in {format_seconds(wait)}"
    return ApiError(429, LIMIT_CODE, message, retry_after=wait)
