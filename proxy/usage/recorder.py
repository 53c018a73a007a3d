"""Keeps usage and quotas: in memory at once, and soon after in the state folder and the cluster."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

from proxy.config.values import DAY
from proxy.core.errors import CANCELLED
from proxy.core.jsonio import Json
from proxy.core.log import logger
from proxy.core.tasks import supervise, wait_at_most
from proxy.core.threads import Worker, on_own_thread
from proxy.fleet.fleet import Fleet
from proxy.relay.record import Record
from proxy.state.folder import DISK_TIMEOUT, FromALaterRelease, StateFolder
from proxy.usage.daily_totals import DailyTotals
from proxy.usage.database import (
    FAULTS,
    Damaged,
    RecordRow,
    RequestFilter,
    UsageDatabase,
    despite_damage,
    record_row,
)
from proxy.usage.database_salvage import damage_warning
from proxy.usage.quotas import QuotaCount, QuotaCounters
from proxy.usage.replicas import ReplicaTotals
from proxy.usage.report import UsageQuery, report
from proxy.usage.run_locks import RunLocks

_BETWEEN_WRITES = 0.25
_AFTER_A_FAILURE = 2.0
_BETWEEN_PRUNINGS = 2.0
_BETWEEN_SNAPSHOTS = 0.6  # The running requests are saved this often while nothing else is written.
_MOST_UNWRITTEN = 10_000
T = TypeVar("T")


class UsageRecorder:
    """Owns `usage.sqlite` for this run, which other runs may be writing to as well.

    It learns from the file what they have counted, and settles the requests of any that was killed.
    """

    def __init__(
        self,
        state: StateFolder | None,
        run: str,
        fleet: Fleet,
        quotas: QuotaCounters,
        replicas: ReplicaTotals,
        rows_if_killed: Callable[[float], list[tuple[object, ...]]],
    ) -> None:
        self._fleet = fleet
        self._quotas = quotas
        self._replicas = replicas
        self._rows_if_killed = rows_if_killed
        self._state = state
        self._run = run
        self._started = time.time()
        self._runs = state and RunLocks(state, run)
        self._file = UsageDatabase(state)
        self._totals = DailyTotals(run)
        self._changed_quotas = quotas.new_feed()
        self._unwritten: list[RecordRow] = []
        self._has_failed = False
        # It is set while the file has running requests of this run.
        self._snapshot_at: float | None = None
        self._writer = Worker()
        self.runs_beside = 0  # So many other runs are using the same state folder.
        self.others_wrote_at = 0.0
        self._fault = self._damage = ""
        self.dropped = 0

    @property
    def problem(self) -> str:
        return self._fault or self._damage

    @property
    def keeps_records(self) -> bool:
        return self._file.path is not None and self._fleet.config.limits.records > 0

    def note(
        self, now: float, record: Record, fields: Json, describe: Callable[[Record, Json], Json]
    ) -> None:
        """`describe` gives what the file keeps of the request, and is called only if it does."""
        status = fields["status"]
        is_admitted = bool(record.is_admitted)
        keys = (record.client, fields["model"], fields["backend"], record.user)
        has_failed = is_admitted and status not in (200, CANCELLED)
        figures = (+is_admitted, 1 - is_admitted, +has_failed, *record.used)
        self._totals.add((int(now) // DAY, *keys), figures)
        if len(self._unwritten) >= _MOST_UNWRITTEN:
            self.dropped += 1
        elif self.keeps_records:
            details = describe(record, fields)
            self._unwritten.append(record_row(now, record.id, keys, figures, details))

    async def report(self, query: UsageQuery) -> Json:
        """Raises ApiError."""
        await self._write()
        query, gap = await self._replicas.fetch(query, self._file)
        kept_since = 0.0
        if not (self._file.path or self._fault or self._replicas.outlasts_a_restart):
            gap = "with no `state`, this covers only the time since Turnout started"
            kept_since = self._started
        warnings = [self._fault, gap]
        return await self._reading(lambda file: report(file, query, warnings, kept_since))

    async def records(self, search: RequestFilter, most: int) -> list[Json]:
        """Newest first. A file that cannot be read has none, and the status says why."""
        await self._write()
        try:
            return await self._reading(lambda file: despite_damage(file.records, search, most))
        except (*FAULTS, FromALaterRelease):
            return []

    async def _reading(self, read: Callable[[UsageDatabase], T]) -> T:
        """It reads on a connection of its own, so that writing goes on meanwhile."""
        file = UsageDatabase(self._state) if self._file.path else self._file
        try:
            return await on_own_thread(read, file)
        finally:
            if file is not self._file:
                await on_own_thread(file.close)

    async def open(self) -> None:
        """Call this before any request is admitted, and before the cluster is joined."""
        try:
            if self._state:
                await self._writer.call(self._state.folder)
        except OSError:  # The log is told of that once, for all that the folder would hold.
            self._file = UsageDatabase(None)
            return
        try:
            await self._hear_of_others()
        except FromALaterRelease as error:
            self._complain(error)
            self._file = UsageDatabase(None)
        except FAULTS as error:  # The fault may pass, so each write tries again.
            self._complain(error)
            self._has_failed = True

    async def _hear_of_others(self) -> None:
        """Reads the counts of earlier runs, and of any that are using the same folder now."""
        if self._file.path:
            alive, counts, damage = await self._writer.call(despite_damage, self._read_news)
            self.runs_beside = alive
            if counts is not None:
                self._quotas.recall(counts)
                self.others_wrote_at = time.time()
            if damage and not self._damage:
                logger.warning("%s", damage)
            self._damage = damage or ""

    def _read_news(self) -> tuple[int, list[QuotaCount] | None, str | None]:
        file = self._file
        runs = self._runs
        assert file.path and runs
        # This comes first, or a run that starts meanwhile would seem dead.
        busy = set(file.busy_runs())
        alive = runs.others()
        if alive is not None and (killed := busy - alive - {self._run}):
            file.settle_killed(killed, keeps_records=self.keeps_records)
        counts = file.counts(int(time.time())) if file.was_changed_by_others() else None
        return len(alive or ()), counts, damage_warning(file.path)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        chores = [
            supervise("writing usage", self._keep_writing),
            supervise("pruning usage", self._keep_pruning),
            supervise(
                "sharing usage", lambda: self._replicas.keep_publishing(self._file, self._writer)
            ),
        ]
        try:
            yield
        finally:
            for chore in chores:
                chore.cancel()
            await asyncio.sleep(0)  # The last requests are reported in the next turn.
            await wait_at_most(DISK_TIMEOUT, self._close())

    async def _close(self) -> None:
        await self._write()
        await self._replicas.publish(self._file, self._writer)
        await self._writer.call(self._file.close)
        if self._runs:
            await self._writer.call(self._runs.close)
        self._writer.close()

    async def _keep_writing(self) -> None:
        while True:
            await asyncio.sleep(_AFTER_A_FAILURE if self._has_failed else _BETWEEN_WRITES)
            await self._write()
            if self.runs_beside:
                await self._hear_or_complain()

    async def _hear_or_complain(self) -> None:
        try:
            await self._hear_of_others()
        except (*FAULTS, FromALaterRelease) as error:
            self._complain(error)
            self._has_failed = True

    def _snapshot(self, *, is_writing: bool) -> tuple[str, list[tuple[object, ...]]] | None:
        """It goes with every write, or a request could be there as both running and ended."""
        now = time.time()
        then = self._snapshot_at
        is_due = is_writing or then is None or now - then >= _BETWEEN_SNAPSHOTS
        if not (is_due and self._runs and self._runs.is_seen):
            return None
        rows = self._rows_if_killed(now)
        self._snapshot_at = now if rows else None
        return (self._run, rows) if rows or then or self._has_failed else None

    async def _write(self) -> None:
        records = self._unwritten
        self._unwritten = []
        counts = self._quotas.take_changes(self._changed_quotas)
        if self._has_failed:  # Nobody knows what the file has now.
            counts = self._quotas.all_counts()
            self._totals.change_all()
        totals = self._totals.take_changes()
        self._replicas.note(totals)
        is_writing = bool(records or totals or counts or self._has_failed)
        running = self._snapshot(is_writing=is_writing)
        if not (is_writing or running):
            return
        try:
            await self._writer.call(self._file.write, records, totals, counts, running)
        except (*FAULTS, FromALaterRelease) as error:
            self._complain(error)
            waiting = records + self._unwritten
            self._has_failed = True
            self._unwritten = waiting[:_MOST_UNWRITTEN]
            self.dropped += len(waiting) - len(self._unwritten)
        else:
            if self._fault and self._file.path:
                logger.info("usage is being saved again")
                self._fault = ""
            self._has_failed = False
            self._totals.forget_before(int(time.time()) // DAY)

    async def _keep_pruning(self) -> None:
        while True:
            await asyncio.sleep(_BETWEEN_PRUNINGS)
            self._quotas.forget_ended(int(time.time()))
            await self._hear_or_complain()
            bounds = self._fleet.config.timeouts.record, self._fleet.config.limits.records
            try:
                while await self._writer.call(self._file.prune, time.time(), *bounds):
                    pass
            except (*FAULTS, FromALaterRelease) as error:
                self._complain(error)
                self._has_failed = True

    def _complain(self, error: Exception) -> None:
        if isinstance(error, Damaged):  # The file is in order again, and has a warning of its own.
            return
        reason = getattr(error, "strerror", None) or error
        problem = (
            f"{self._file.path} cannot be used ({reason}), so usage and quotas are lost at a "
            "restart. Make room for it, or set `state` to another folder"
        )
        if isinstance(error, FromALaterRelease):
            problem = (
                f"{self._file.path} is from a later release, so it is neither used nor changed. "
                "Delete it, or set `state` to another folder"
            )
        if problem != self._fault:
            logger.warning("%s", problem)
        self._fault = problem
