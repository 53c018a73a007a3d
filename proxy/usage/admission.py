"""A client's limits: each request is admitted under them once, and settled once."""

import asyncio
import math
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from operator import attrgetter

from proxy.config.schema import ClientSettings, Config
from proxy.config.values import format_seconds
from proxy.core.errors import LIMIT_CODE, ApiError
from proxy.core.slots import Slots
from proxy.core.tasks import wait_at_most
from proxy.relay.record import Record
from proxy.scheduling.wait import Obstacle, Wait
from proxy.usage.quotas import REQUESTS, TOKENS, Meter, QuotaCounters, QuotaStatus, limits_of
from proxy.usage.recorder import UsageRecorder
from proxy.usage.replicas import HoldResult, ReplicaLimits
from proxy.usage.token_reservations import Reservation, TokenReservations

# An SDK would sleep through any Retry-After, with no word to its user.
_LONGEST_QUIET_WAIT = 120
_BETWEEN_LOOKS = 1.0  # A limit for a minute frees up with no request ending.
_ITS_OWN = "its client's other requests, which may use up the limit on tokens"
_BEHIND_ITS_OWN = Obstacle(f"it waits for {_ITS_OWN}", _ITS_OWN)

# Each API has its own headers for how a client stands with a limit at a given second.
LimitHeaders = Callable[[QuotaStatus, int], dict[str, str]]


class Admission:
    """Owns what each client has under way, and is the one place where its limits are enforced."""

    def __init__(
        self, quotas: QuotaCounters, replicas: ReplicaLimits, recorder: UsageRecorder
    ) -> None:
        self._quotas = quotas
        self._replicas = replicas
        self._recorder = recorder
        self._limits: dict[str, list[tuple[Meter, int]]] = {}
        self._running: dict[str, Slots] = defaultdict(Slots)
        self._counting: dict[tuple[str, int], asyncio.Semaphore] = {}
        self._reservations: dict[str, TokenReservations] = defaultdict(TokenReservations)
        self._config = Config()

    def configure(self, config: Config) -> None:
        self._config = config
        self._limits = {name: limits_of(name, each.limits) for name, each in config.clients.items()}
        self._replicas.set_limited([meter for each in self._limits.values() for meter, _ in each])
        for name in self._reservations:
            self._move_up(name)

    def turn_to_count(self, name: str, client: ClientSettings) -> asyncio.Semaphore:
        """Agents count dozens of prompts at once, so those wait their turn and are not refused."""
        limit = client.max_concurrent or sys.maxsize
        return self._counting.setdefault((name, limit), asyncio.Semaphore(limit))

    async def admit(
        self, record: Record, client: ClientSettings, spell: LimitHeaders, headers: dict[str, str]
    ) -> None:
        """It comes before the body is read, so that `max_concurrent` also bounds a client's
        uploads.

        It adds to the reply's headers. The record must be settled even if this raises.
        """
        name = record.client
        second = int(time.time())
        limits = self._limits.get(name)
        slots = self._running[name]
        record.is_admitted = False
        concurrency = client.max_concurrent
        has_room = not concurrency or slots.has_room(self._replicas.own_share(concurrency))
        slots.take()
        verdict = HoldResult.ALONE if has_room else HoldResult.FULL
        if has_room and (limits or concurrency):
            verdict = await self._replicas.take(record, concurrency or 0, limits or [], second)
        if limits and verdict is not HoldResult.GRANTED:
            exceeded = self._exceeded(name, second)
            if exceeded or verdict is HoldResult.OVER:
                self._tell(name, second, spell, headers)
                raise _over_a_limit(exceeded, name, second, headers)
        if verdict is not HoldResult.FULL:
            record.is_admitted = True
            self._quotas.add(name, REQUESTS, 1, second)
        if limits:
            self._tell(name, second, spell, headers)
        if verdict is HoldResult.FULL:
            message = f"client {name} may run {client.max_concurrent} requests at a time"
            raise ApiError(429, "too_many_requests", message, retry_after=1)

    def limits_tokens(self, name: str) -> bool:
        limits = self._limits.get(name)
        return limits is not None and any(meter.kind == TOKENS for meter, _ in limits)

    async def reserve(
        self, record: Record, tokens: int, spell: LimitHeaders, headers: dict[str, str]
    ) -> None:
        """Returns once the client's earlier requests can no longer use up its tokens."""
        name = record.client
        refusal = partial(self._refusal, record, spell, headers)
        if (share := self._share_of_tokens_left(name)) <= 0:
            raise refusal()
        line = self._reservations[name]
        ticket = Reservation(tokens, asyncio.Event(), refusal)
        line.join(record, ticket)
        line.let_in(share)
        if ticket.is_let_in.is_set():
            return
        record.waits.append(wait := Wait(time.monotonic()))
        wait.enter_queue(time.monotonic)
        wait.note_obstacle(_BEHIND_ITS_OWN)
        is_full = line.waiting > self._config.limits.max_queued
        try:
            while not ticket.is_let_in.is_set():
                if is_full or (left := self._config.timeouts.queue - wait.queued) <= 0:
                    message = f"the running requests of client {name} may use up its rate limit"
                    raise ApiError(
                        429, "queue_full", f"{message}. Try again shortly", retry_after=5
                    )
                await wait_at_most(min(left, _BETWEEN_LOOKS), ticket.is_let_in.wait())
                if line.is_next(record):
                    self._move_up(name)
        finally:
            wait.leave_queue(was_served=False)
            wait.ended = time.monotonic()

    def _share_of_tokens_left(self, name: str) -> float:
        """Other runs reserve from the same limit, and cannot see what this one has reserved."""
        second = int(time.time())
        limits = (each for each in self._limits.get(name, ()) if each[0].kind == TOKENS)
        left = min((self._quotas.status(*each, second).left for each in limits), default=math.inf)
        return left / max(self._replicas.replicas, self._recorder.runs_beside + 1)

    def _move_up(self, name: str) -> None:
        if (share := self._share_of_tokens_left(name)) > 0:
            self._reservations[name].let_in(share)
        else:
            self._reservations[name].refuse_all()

    def _refusal(self, record: Record, spell: LimitHeaders, headers: dict[str, str]) -> ApiError:
        name = record.client
        second = int(time.time())
        record.is_admitted = False
        self._tell(name, second, spell, headers)
        return _over_a_limit(self._exceeded(name, second), name, second, headers)

    def settle(self, record: Record, client: ClientSettings) -> bool:
        """Returns whether other replicas must hear of it before the client does."""
        self._running[record.client].give_back()
        record.used = used = record.tokens_used()
        self._quotas.add(record.client, TOKENS, used.prompt + used.completion, int(time.time()))
        if (line := self._reservations.get(record.client)) and line.leave(record):
            self._move_up(record.client)
        self._replicas.give_back(record)
        return bool(
            record.is_admitted and (client.max_concurrent or self._limits.get(record.client))
        )

    async def tell_other_replicas(self) -> None:
        await self._replicas.publish()

    def _statuses(self, name: str, second: int) -> list[QuotaStatus]:
        return [self._quotas.status(*each, second) for each in self._limits.get(name, ())]

    def _exceeded(self, name: str, second: int) -> QuotaStatus | None:
        """Returns the limit that keeps the client out for longest, if any does."""
        over = (each for each in self._statuses(name, second) if each.frees_at)
        return max(over, key=attrgetter("frees_at"), default=None)

    def _tell(self, name: str, second: int, spell: LimitHeaders, headers: dict[str, str]) -> None:
        """For each kind of limit, the headers tell of the one that has the least left."""
        ranked = sorted(self._statuses(name, second), key=lambda each: (-each.left, each.frees_at))
        for status in {each.meter.kind: each for each in ranked}.values():
            headers |= spell(status, second)


def _over_a_limit(
    status: QuotaStatus | None, name: str, second: int, headers: dict[str, str]
) -> ApiError:
    wait = 1
    which = "a rate limit"
    if status:
        wait = status.frees_at - second
        (_, kind, period) = status.meter
        which = f"its rate limit of {status.limit:,} {kind} per {period}"
    if wait > _LONGEST_QUIET_WAIT:
        headers["x-should-retry"] = "false"
    message = f"client {name} has reached {which}. Try again in {format_seconds(wait)}"
    return ApiError(429, LIMIT_CODE, message, retry_after=wait)
