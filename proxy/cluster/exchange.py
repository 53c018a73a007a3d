"""This replica's part in a cluster: one exchange with Valkey at a time, for all who are waiting.

It keeps count of what it holds whether or not Valkey answers, and so can rejoin at any moment.
"""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from proxy.cluster.valkey import TIMEOUT, Valkey
from proxy.config.quota import Period
from proxy.core import jsonio
from proxy.core.jsonio import Json
from proxy.core.log import logger
from proxy.core.tasks import supervise, timeout_unless_busy, wait_at_most
from proxy.usage.quotas import REQUESTS, Meter, QuotaCounters, ends_of
from proxy.usage.replicas import HoldResult

_LEASE_SECONDS = 10  # A replica is taken to be dead this long after its last exchange.
_BEAT = 0.25
_WHILE_WAITING = 0.01  # A waiting replica looks this often for a slot that another has freed.
_BETWEEN_READINGS = 2.0  # Every limit is read this often, for the metrics.
_LONG_PERIODS = (Period.DAY, Period.MONTH)

# This gives the queues in which this replica has waiters, each with its highest priority.
Wants = Callable[[], Mapping[str, int]]


class Share(NamedTuple):
    """An amount of something that all replicas draw on, such as a backend's slots."""

    name: str
    amount: int = 1
    limit: int = 0  # 0 for none
    # Replicas take turns in the queue of this name. If the queue is another share's, the replica
    # whose turn it is gets the whole of this one.
    queue: str = ""


@dataclass(eq=False, slots=True)
class Hold:
    """What one request holds of the shares. Its owner must give it back, even if it was refused."""

    shares: list[Share]
    priority: int = 0
    # The request counts toward these limits.
    limits: list[tuple[Meter, int]] = field(default_factory=list)
    second: int = 0  # This is the second in which it counts.
    note: tuple[str, str, int] | tuple[()] = ()  # a name, text and seconds, kept if it is granted
    verdict: HoldResult | None = None
    is_over: bool = False


def _name_of(meter: Meter) -> str:
    return f"quota:{meter.kind}:{meter.period}:{meter.client}"


class Exchange:
    """Owns the conversation with Valkey, and what this replica has last heard of the others.

    Each call states everything that the replica holds, so nothing needs mending after an outage.
    """

    def __init__(self, valkey: Valkey, run: str, quotas: QuotaCounters) -> None:
        self.valkey = valkey
        self.run = run
        self.is_joined = False
        self.joins = 0  # It grows whenever Valkey may have lost or missed something.
        self.problem = ""
        self.replicas = 1
        self.last_known_replicas = 1
        self.elsewhere: Mapping[str, int] = {}  # Other replicas hold this much of each share.
        # This much of each is promised to replicas whose turn comes before ours.
        self.promised: Mapping[str, int] = {}
        self._wants: Wants = dict
        self._on_view: list[Callable[[], None]] = []
        self._script = valkey.script("exchange", blocks=False)
        self._quotas = quotas
        self._changes = quotas.new_feed()
        self._limited: dict[str, Meter] = {}
        self._must_tell_all = True
        self._held = Counter[str]()
        self._asks: list[Hold] = []
        self._wanted_notes: set[str] = set()
        self._listeners: list[asyncio.Future[Mapping[str, str]]] = []
        self._has_news = asyncio.Event()
        self._heard_at = self._read_at = 0.0

    @contextlib.asynccontextmanager
    async def running(self, wants: Wants) -> AsyncIterator[None]:
        self._wants = wants
        await self._exchange(_LEASE_SECONDS)
        keeping = supervise("talking to Valkey", self._keep_up)
        try:
            yield
        finally:
            await self.catch_up()
            keeping.cancel()
            await asyncio.wait([keeping])
            if self.is_joined:
                await self._exchange(lease=0)
            self.is_joined = False
            await self.valkey.hang_up()

    def subscribe(self, listener: Callable[[], None]) -> None:
        """It is called when `elsewhere` or `promised` has changed."""
        self._on_view.append(listener)

    def set_limited(self, meters: list[Meter]) -> None:
        """These are the meters that the config sets limits on."""
        if (named := {_name_of(meter): meter for meter in meters}) != self._limited:
            self._limited = named
            self._must_tell_all = True

    async def take(self, hold: Hold) -> HoldResult:
        if self.is_joined:
            self._asks.append(hold)
            await self.catch_up()
        if hold.verdict is None:
            self._settle(hold, HoldResult.ALONE)
        return hold.verdict or HoldResult.ALONE

    def take_unasked(self, hold: Hold) -> None:
        """Takes what has no limit, only so that the other replicas know of it."""
        if self.is_joined:
            self._asks.append(hold)
            self.nudge()
        else:
            self._settle(hold, HoldResult.ALONE)

    def give_back(self, hold: Hold) -> None:
        if not hold.is_over and hold.verdict in (HoldResult.GRANTED, HoldResult.ALONE):
            for share in hold.shares:
                self._held[share.name] -= share.amount
                if not self._held[share.name]:
                    del self._held[share.name]
            self.nudge()
        hold.is_over = True

    def nudge(self) -> None:
        if self.is_joined:
            self._has_news.set()

    async def catch_up(self) -> Mapping[str, str]:
        """Returns once the others can see what has happened here, or Valkey is lost."""
        if not self.is_joined:
            return {}
        heard = asyncio.Future[Mapping[str, str]]()
        self._listeners.append(heard)
        self._has_news.set()
        return await heard

    async def note(self, name: str) -> str | None:
        if self.is_joined:
            self._wanted_notes.add(name)
        return (await self.catch_up()).get(name)

    @property
    def is_out_of_date(self) -> bool:
        return time.monotonic() - self._heard_at > _WHILE_WAITING

    async def _keep_up(self) -> None:
        while True:
            pause = _WHILE_WAITING if self.is_joined and self._wants() else _BEAT
            if not self._has_news.is_set():
                await wait_at_most(pause, self._has_news.wait())
            await self._exchange(_LEASE_SECONDS)
            await asyncio.sleep(0)  # Those who were turned away get back in line.

    async def _exchange(self, lease: int) -> None:
        self._has_news.clear()
        asks = self._asks
        listeners = self._listeners
        self._asks = []
        self._listeners = []
        answer: Json = {}
        try:
            async with timeout_unless_busy(TIMEOUT):
                # It checks the connection before it puts together all that it knows.
                if not self.is_joined:
                    await self.valkey.on_the_loop.ping()
                answer = await self._tell(jsonio.dumps(self._message(asks, lease), mend_text=True))
        except self.valkey.faults as error:
            self._lose(str(error).rstrip(".") or f"it did not answer within {TIMEOUT:g} s")
            asks = asks + self._asks
            listeners = listeners + self._listeners
            self._asks = []
            self._listeners = []
        else:
            self._hear(answer)
        finally:
            verdicts = iter(answer.get("verdicts", ()))
            for hold in asks:
                self._settle(hold, HoldResult(next(verdicts, HoldResult.ALONE)))
            for listener in listeners:
                if not listener.done():
                    listener.set_result(answer.get("notes", {}))
        self._see(answer)
        if not answer:
            with contextlib.suppress(*self.valkey.faults):
                await self.valkey.hang_up()

    async def _tell(self, message: bytes) -> Json:
        """One broken connection is no outage. At worst, a request is counted twice."""
        try:
            answer = await self._script(message)
        except self.valkey.faults:
            await self.valkey.hang_up()
            answer = await self._script(message)
        heard: Json = jsonio.loads(answer)
        return heard

    def _message(self, asks: list[Hold], lease: int) -> Json:
        counts = self._quotas.take_changes(self._changes)
        second = int(time.time())
        if self._must_tell_all:
            counts = self._quotas.all_counts()
            self._must_tell_all = False
            self._read_at = 0
        meters = []
        if time.monotonic() - self._read_at > _BETWEEN_READINGS:
            meters = list(self._limited)
            self._read_at = time.monotonic()
        notes = list(self._wanted_notes)
        self._wanted_notes = set()
        return {
            "run": self.run,
            "lease": lease * 1000,
            "second": second,
            "held": self._held,
            "wants": self._wants(),
            "meters": meters,
            "notes": notes,
            "asks": list(map(_as_asked, asks)),
            "counts": [
                (name, count.ends, count.run, count.amount)
                for count in counts
                if (name := _name_of(count.meter)) in self._limited
                # These are kept in case a limit is added later.
                or count.meter.period in _LONG_PERIODS
                if count.ends > second
            ],
        }

    def _settle(self, hold: Hold, verdict: HoldResult) -> None:
        hold.verdict = verdict
        if hold.is_over:
            self.nudge()
        elif verdict in (HoldResult.GRANTED, HoldResult.ALONE):
            for share in hold.shares:
                self._held[share.name] += share.amount

    def _hear(self, answer: Json) -> None:
        self.last_known_replicas = answer["replicas"]
        if not self.is_joined:
            self._quotas.presume(0)
            others = answer["replicas"] - 1
            logger.info("joined the cluster at %s, beside %d more", self.valkey.address, others)
        elif not answer["was_known"]:  # It was emptied, or this process stood still.
            self._must_tell_all = True
        if not self.is_joined or not answer["was_known"]:
            self.joins += 1
            self._has_news.set()
        self.is_joined = True
        self.problem = ""
        self._heard_at = time.monotonic()
        for name, amounts in answer["meters"].items():
            if meter := self._limited.get(name):
                self._quotas.learn(meter, ((int(ends), n) for ends, n in amounts.items()))

    def _lose(self, reason: str) -> None:
        was_told = bool(self.problem)
        if self.is_joined:
            self._quotas.presume(self.last_known_replicas - 1)
        self.is_joined = False
        self._must_tell_all = True
        self.problem = (
            f"Valkey at {self.valkey.address} cannot be used ({reason}). This replica goes on "
            "alone, with its share of each client's limits, and rejoins by itself"
        )
        self._has_news.clear()
        if not was_told:
            logger.warning("%s", self.problem)

    def _see(self, answer: Json) -> None:
        self.replicas = answer.get("replicas", 1)
        view = answer.get("elsewhere", {}), answer.get("promised", {})
        if view != (self.elsewhere, self.promised):
            self.elsewhere, self.promised = view
            for listener in self._on_view:
                listener()


def _as_asked(hold: Hold) -> Json:
    quotas = [
        (_name_of(meter), limit, ends_of(hold.second)[meter.period] * (meter.kind == REQUESTS))
        for meter, limit in hold.limits
    ]
    shares = [] if hold.is_over else list(map(tuple, hold.shares))
    return {"shares": shares, "priority": hold.priority, "quotas": quotas, "note": hold.note}
