"""A client's limits: each request is admitted under them once, and settled once."""

import asyncio
import math
import sys
import time
from collections import defaultdict
from functools import partial
from operator import attrgetter

from proxy.apis.api import Api
from proxy.cluster.exchange import Exchange, Hold, HoldResult, Share
from proxy.config.schema import ClientSettings, Config
from proxy.config.values import format_seconds
from proxy.core.errors import LIMIT_CODE, ApiError
from proxy.core.slots import Slots
from proxy.core.tasks import wait_at_most
from proxy.relay.record import Record, Wait
from proxy.usage.quotas import REQUESTS, TOKENS, Meter, QuotaCounters, QuotaStatus, limits_of
from proxy.usage.token_reservations import Reservation, TokenReservations

# An SDK would sleep through any Retry-After, with no word to its user.
_LONGEST_QUIET_WAIT = 120
_STARTS_IN_A_TURN = 32  # of the event loop
_BETWEEN_LOOKS = 1.0  # A limit for a minute frees up with no request ending.
_BEHIND_ITS_OWN = "it waits for its client's other requests, which may use up the limit on tokens"


class Admission:
    """Owns what each client has under way, and is the one place where its limits are enforced."""

    def __init__(self, quotas: QuotaCounters, cluster: Exchange | None) -> None:
        self._quotas, self._cluster = quotas, cluster
        self._limits: dict[str, list[tuple[Meter, int]]] = {}
        self._running: dict[str, Slots] = defaultdict(Slots)
        self._counting: dict[tuple[str, int], asyncio.Semaphore] = {}
        self._holds: dict[Record, Hold] = {}
        self._reservations: dict[str, TokenReservations] = defaultdict(TokenReservations)
        self._config = Config()
        self._starts = asyncio.Semaphore(_STARTS_IN_A_TURN)

    def configure(self, config: Config) -> None:
        self._config = config
        self._limits = {name: limits_of(name, each.limits) for name, each in config.clients.items()}
        if self._cluster:
            self._cluster.limit([meter for each in self._limits.values() for meter, _ in each])
        for name in self._reservations:
            self._move_up(name)

    async def take_a_turn(self) -> None:
        """A burst of requests begins a few at a time, so that running streams go on between."""
        await self._starts.acquire()
        asyncio.get_running_loop().call_soon(self._starts.release)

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
        record.is_admitted = False
        has_room = slots.has_room(self._own_share(client.max_concurrent))
        slots.take()
        verdict = HoldResult.ALONE if has_room else HoldResult.FULL
        is_limited = limits or client.max_concurrent
        if self._cluster and is_limited and has_room and not self._exceeded(name, second):
            shares = [Share(f"client:{name}", 1, client.max_concurrent or 0)]
            self._holds[record] = Hold(shares, limits=limits or [], second=second)
            verdict = await self._cluster.take(self._holds[record])
        if limits and verdict is not HoldResult.GRANTED:
            exceeded = self._exceeded(name, second)
            if exceeded or verdict is HoldResult.OVER:
                self._tell(name, second, api, headers)
                raise _over_a_limit(exceeded, name, second, headers)
        if verdict is not HoldResult.FULL:
            record.is_admitted = True
            self._quotas.add(name, REQUESTS, 1, second)
        if limits:
            self._tell(name, second, api, headers)
        if verdict is HoldResult.FULL:
            message = f"client {name} may run {client.max_concurrent} requests at a time"
            raise ApiError(429, "too_many_requests", message, retry_after=1)

    def _own_share(self, limit: int | None) -> int | None:
        cluster = self._cluster
        if limit and cluster and not cluster.is_joined:
            return math.ceil(limit / cluster.last_known_replicas)
        return limit

    def limits_tokens(self, name: str) -> bool:
        return any(meter.kind == TOKENS for meter, _ in self._limits.get(name, ()))

    async def reserve(self, record: Record, tokens: int, api: Api, headers: dict[str, str]) -> None:
        """Returns once the client's earlier requests can no longer use up its tokens."""
        name, refusal = record.client, partial(self._refusal, record, api, headers)
        if (share := self._share_of_tokens_left(name)) <= 0:
            raise refusal()
        line, ticket = self._reservations[name], Reservation(tokens, asyncio.Event(), refusal)
        line.join(record, ticket)
        line.let_in(share)
        if ticket.is_let_in.is_set():
            return
        record.waits.append(wait := Wait(time.monotonic(), obstacle=_BEHIND_ITS_OWN))
        wait.obstructed_until = wait.began + self._config.timeouts.queue
        is_full = line.waiting > self._config.limits.max_queued
        try:
            while not ticket.is_let_in.is_set():
                if is_full or (left := wait.obstructed_until - time.monotonic()) <= 0:
                    message = f"the running requests of client {name} may use up its rate limit"
                    raise ApiError(
                        429, "queue_full", f"{message}. Try again shortly", retry_after=5
                    )
                await wait_at_most(min(left, _BETWEEN_LOOKS), ticket.is_let_in.wait())
                if line.is_next(record):
                    self._move_up(name)
        finally:
            wait.ended = wait.obstructed_until = time.monotonic()
            wait.queued = wait.ended - wait.began
            record.queued += wait.queued

    def _share_of_tokens_left(self, name: str) -> float:
        """Other runs reserve from the same limit, and cannot see what this one has reserved."""
        second = int(time.time())
        limits = (each for each in self._limits.get(name, ()) if each[0].kind == TOKENS)
        left = min((self._quotas.status(*each, second).left for each in limits), default=math.inf)
        replicas = self._cluster.last_known_replicas if self._cluster else 1
        return left / max(replicas, self._quotas.runs_beside + 1)

    def _move_up(self, name: str) -> None:
        if (share := self._share_of_tokens_left(name)) > 0:
            self._reservations[name].let_in(share)
        else:
            self._reservations[name].refuse_all()

    def _refusal(self, record: Record, api: Api, headers: dict[str, str]) -> ApiError:
        name, second = record.client, int(time.time())
        record.is_admitted = False
        self._tell(name, second, api, headers)
        return _over_a_limit(self._exceeded(name, second), name, second, headers)

    def settle(self, record: Record) -> bool:
        """Returns whether other replicas must hear of it before the client does."""
        self._running[record.client].give_back()
        record.used = used = record.tokens_used()
        self._quotas.add(record.client, TOKENS, used.prompt + used.completion, int(time.time()))
        if (line := self._reservations.get(record.client)) and line.leave(record):
            self._move_up(record.client)
        if self._cluster and (hold := self._holds.pop(record, None)):
            self._cluster.give_back(hold)
            return record.is_admitted is True
        return False

    async def tell_other_replicas(self) -> None:
        if self._cluster:
            await self._cluster.catch_up()

    def _statuses(self, name: str, second: int) -> list[QuotaStatus]:
        return [self._quotas.status(*each, second) for each in self._limits.get(name, ())]

    def _exceeded(self, name: str, second: int) -> QuotaStatus | None:
        """The limit that keeps it out for longest."""
        over = (each for each in self._statuses(name, second) if each.frees_at)
        return max(over, key=attrgetter("frees_at"), default=None)

    def _tell(self, name: str, second: int, api: Api, headers: dict[str, str]) -> None:
        """Of each kind, the limit that has the least left."""
        ranked = sorted(self._statuses(name, second), key=lambda each: (-each.left, each.frees_at))
        for status in {each.meter.kind: each for each in ranked}.values():
            headers |= api.limit_headers(status, second)


def _over_a_limit(
    status: QuotaStatus | None, name: str, second: int, headers: dict[str, str]
) -> ApiError:
    wait, which = 1, "a rate limit"
    if status:
        wait, (_, kind, period) = status.frees_at - second, status.meter
        which = f"its rate limit of {status.limit:,} {kind} per {period}"
    if wait > _LONGEST_QUIET_WAIT:
        headers["x-should-retry"] = "false"
    message = f"client {name} has reached {which}. Try again in {format_seconds(wait)}"
    return ApiError(429, LIMIT_CODE, message, retry_after=wait)
