"""Every replica's totals by day, which Valkey holds so that any of them can report on all."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Iterable

from proxy.cluster.exchange import Exchange
from proxy.cluster.valkey import PREFIX
from proxy.config.values import DAY
from proxy.core import jsonio
from proxy.core.threads import Worker, on_own_thread
from proxy.state.folder import FromALaterRelease
from proxy.usage.daily_totals import FIGURES, TotalsRow
from proxy.usage.database import DAYS_OF_TOTALS, FAULTS, UsageDatabase
from proxy.usage.replicas import ReplicaTotals
from proxy.usage.report import UsageQuery

_BETWEEN_PUBLICATIONS = 0.25
_AT_ONCE = 500  # Valkey does nothing else meanwhile.


def _text(values: TotalsRow) -> str:
    return jsonio.dumps(values, mend_text=True).decode()


class ClusterTotals(ReplicaTotals):
    outlasts_a_restart = True

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._valkey = exchange.valkey
        self._faults = (*exchange.valkey.faults, *FAULTS, FromALaterRelease)
        self._merge = exchange.valkey.script("totals", blocks=True)
        self._unpublished: dict[TotalsRow, TotalsRow] = {}  # They are kept by day and keys.
        self._published_at_join = 0

    def note(self, rows: list[TotalsRow]) -> None:
        self._unpublished |= {row[: -len(FIGURES)]: row for row in rows}

    async def keep_publishing(self, database: UsageDatabase, writer: Worker) -> None:
        while True:
            await asyncio.sleep(_BETWEEN_PUBLICATIONS)
            await self.publish(database, writer)

    async def publish(self, database: UsageDatabase, writer: Worker) -> None:
        """After each join it tells all that the database has, since Valkey may have lost it."""
        rows = self._unpublished
        self._unpublished = {}
        if not self._exchange.is_joined:
            return
        joins = self._exchange.joins
        must_tell_all = joins != self._published_at_join
        self._published_at_join = 0
        with contextlib.suppress(*self._faults):
            if rows:
                await asyncio.to_thread(self._write, rows.values())
            if must_tell_all:
                for day in sorted(await writer.call(database.days), reverse=True):
                    await asyncio.to_thread(self._write, await writer.call(database.totals_of, day))
            self._published_at_join = joins

    async def fetch(self, query: UsageQuery, database: UsageDatabase) -> tuple[UsageQuery, str]:
        query = query.in_whole_days()
        if self._exchange.is_joined:
            with contextlib.suppress(*self._faults):
                await on_own_thread(self._copy, query, database)
                return query, ""
        return query, "Valkey cannot be reached, so other replicas' latest use is missing"

    def _copy(self, query: UsageQuery, database: UsageDatabase) -> None:
        """Other replicas' totals go into the database, where they can outlast Valkey."""
        today = int(time.time()) // DAY
        first = max(int(query.since) // DAY, today - DAYS_OF_TOTALS)
        for day in range(first, int(min(query.until / DAY, today + 2))):
            if rows := self._read(day):
                database.write([], rows, [])

    def _write(self, rows: Iterable[TotalsRow]) -> None:
        by_day = defaultdict(list)
        for row in rows:
            by_day[int(row[0])].append((_text(row[1 : -len(FIGURES)]), _text(row[-len(FIGURES) :])))
        for day, fields in by_day.items():
            seconds = (day + DAYS_OF_TOTALS + 1) * DAY - int(time.time())
            for start in range(0, len(fields), _AT_ONCE):
                self._merge(day, jsonio.dumps(dict(fields[start : start + _AT_ONCE])), seconds)

    def _read(self, day: int) -> list[TotalsRow]:
        fields = self._valkey.blocking.hscan_iter(f"{PREFIX}totals:{day}", count=_AT_ONCE)
        return [(day, *jsonio.loads(keys), *jsonio.loads(figures)) for keys, figures in fields]
