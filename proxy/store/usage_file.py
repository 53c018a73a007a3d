"""usage.sqlite: requests' records, totals by day, and quotas. Every call blocks.

Rows go in and out as one JSON value. Python gives up its lock at each row of a statement, and
would wait for the event loop to hand it back every time.
"""

import contextlib
import errno
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from proxy.config.quota import Period
from proxy.core import jsonio
from proxy.store.quotas import DAY, Count, Meter
from proxy.store.state import FromALaterRelease, StateFolder
from proxy.store.totals import FIGURES, KEYS, Row

FILE = "usage.sqlite"
VERSION = 1
DAYS_OF_TOTALS = 400
FAULTS = (sqlite3.Error, OSError)

_KEYS, _FIGURES = ", ".join(KEYS), ", ".join(FIGURES)
_COLUMNS = ", ".join([*(f"{key} TEXT" for key in KEYS), *(f"{name} INTEGER" for name in FIGURES)])
_SCHEMA = f"""
    BEGIN IMMEDIATE;
    CREATE TABLE IF NOT EXISTS records (ended REAL, id TEXT, {_COLUMNS}, details TEXT);
    CREATE INDEX IF NOT EXISTS records_by_time ON records (ended);
    CREATE TABLE IF NOT EXISTS totals (
        day INTEGER, run TEXT, {_COLUMNS}, PRIMARY KEY (day, run, {_KEYS})
    ) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS quotas (
        ends INTEGER, run TEXT, client TEXT, kind TEXT, period TEXT, amount INTEGER,
        PRIMARY KEY (ends, run, client, kind, period)
    ) WITHOUT ROWID;
    PRAGMA user_version = {VERSION};
    COMMIT;
"""
_DELETED_AT_ONCE = 2000
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def _rows(width: int) -> str:
    columns = ", ".join(f"json_extract(value, '$[{n}]')" for n in range(width))
    return f"SELECT {columns} FROM json_each(?) WHERE true"


_WIDTH = 2 + len(KEYS) + len(FIGURES)
_ADD_RECORDS = f"INSERT INTO records {_rows(_WIDTH + 1)}"
_MERGE_TOTALS = f"""
    INSERT INTO totals {_rows(_WIDTH)} ON CONFLICT (day, run, {_KEYS}) DO UPDATE
    SET {", ".join(f"{name} = max({name}, excluded.{name})" for name in FIGURES)}"""
_MERGE_QUOTAS = f"INSERT OR REPLACE INTO quotas {_rows(6)}"


class Search(NamedTuple):
    """Which requests are wanted. An empty field allows any."""

    id: str = ""
    began: float = 0.0  # which tells apart those that a client gave one id
    client: str = ""
    model: str = ""  # the one that served, or the one that was asked for
    outcomes: tuple[str, ...] = ()
    after: float = 0.0  # of its end
    before: float = 1e12


class Damaged(sqlite3.DatabaseError):
    """The file has been set aside, and the next call begins a new one."""


class UsageFile:
    """With no state folder it is in memory, and holds only totals. Its methods raise FAULTS."""

    def __init__(self, state: StateFolder | None) -> None:
        self._state = state
        self.path = state.path / FILE if state else None
        self._connection: sqlite3.Connection | None = None
        self._turn = threading.RLock()

    def close(self) -> None:
        with self._turn:
            if self._connection:
                self._connection.close()
            self._connection = None

    def write(self, records: Sequence[object], totals: list[Row], counts: list[Count]) -> None:
        quotas = [(count.ends, count.run, *count.meter, count.amount) for count in counts]
        with self._open() as connection:
            connection.execute("BEGIN IMMEDIATE")
            for statement, rows in (
                (_ADD_RECORDS, records),
                (_MERGE_TOTALS, totals),
                (_MERGE_QUOTAS, quotas),
            ):
                if rows:
                    connection.execute(statement, [jsonio.dumps(rows, mend_text=True).decode()])

    def counts(self, second: int) -> list[Count]:
        columns = "run, client, kind, period, ends, amount"
        rows = self._select(columns, "quotas WHERE ends > ?", second)
        return [Count(run, Meter(c, k, Period(p)), ends, n) for run, c, k, p, ends, n in rows]

    def days(self) -> list[int]:
        return [day for (day,) in self._select("day", "(SELECT DISTINCT day FROM totals)")]

    def totals_of(self, day: int) -> list[Row]:
        columns = f"day, run, {_KEYS}, {_FIGURES}"
        return list(map(tuple, self._select(columns, "totals WHERE day = ?", day)))

    def records(self, search: Search, most: int) -> list[dict[str, Any]]:
        """Newest first. Only their time has an index, since the others would slow every write."""
        outcomes = jsonio.dumps(search.outcomes).decode() if search.outcomes else ""
        tests = {
            "ended > ?": search.after,
            "id = ?": search.id,
            "client = ?": search.client,
            "? IN (model, json_extract(details, '$.asked_for'))": search.model,
            "json_extract(details, '$.outcome') IN (SELECT value FROM json_each(?))": outcomes,
            "abs(json_extract(details, '$.began') - ?) < 1e-6": search.began,
        }
        tests = {"ended < ?": search.before} | {test: v for test, v in tests.items() if v}
        rows = f"(SELECT * FROM records WHERE {' AND '.join(tests)} ORDER BY ended DESC LIMIT ?)"
        found = self._select("printf('%!.17g', ended), json(details)", rows, *tests.values(), most)
        return [{"ended": float(ended), **details} for ended, details in found]

    def has_every_record_of(self, day: int) -> bool:
        """The oldest are deleted first, so it is enough that an earlier one is still there."""
        if self._select("1", "(SELECT 1 FROM records WHERE ended < ? LIMIT 1)", day * DAY):
            return True
        counted = "(SELECT total(requests + refused) FROM totals WHERE day = ?1)"
        kept = f"(SELECT count(*) FROM records WHERE ended < (?1 + 1) * {DAY})"
        return bool(self._select(f"{counted} <= {kept}", "(SELECT 1)", day)[0][0])

    def sums(self, since: float, until: float, by: Sequence[str], most: int) -> list[list[Any]]:
        """`by` holds `day` or KEYS. Whole days come from the totals, and the rest from records."""
        first, last = -int(-since // DAY), int(until // DAY)
        parts = [(since, first * DAY), (last * DAY, until)] if first <= last else [(since, until)]
        of_records = f"""
            SELECT CAST(ended / {DAY} AS INTEGER), {_KEYS}, {_FIGURES} FROM records
            WHERE ended >= ? AND ended < ?"""
        of_totals = f"SELECT day, {_KEYS}, {_FIGURES} FROM totals WHERE day >= ? AND day < ?"
        rows = " UNION ALL ".join([of_totals, *[of_records] * len(parts)])
        groups, sums = ", ".join(by), ", ".join(f"sum({name}) AS {name}" for name in FIGURES)
        summed = f"(SELECT {groups}, {sums} FROM ({rows}) GROUP BY {groups} LIMIT {most})"
        bounds = (moment for part in parts for moment in part)
        return self._select(f"{groups}, {_FIGURES}", summed, first, last, *bounds)

    def prune(self, now: float, longest: float, largest: int) -> bool:
        """Returns whether there is more to do. It takes a short turn, so that writing goes on."""
        with self._open() as connection:

            def deletes(rows: str, *values: float) -> bool:
                return connection.execute(f"DELETE FROM {rows}", values).rowcount > 0

            def pragma(name: str) -> int:
                return int(connection.execute(f"PRAGMA {name}").fetchone()[0])

            deletes("quotas WHERE ends <= ?", now)
            deletes("totals WHERE day < ?", now // DAY - DAYS_OF_TOTALS)
            size = (pragma("page_count") - pragma("freelist_count")) * pragma("page_size")
            oldest = (
                f"SELECT rowid FROM records WHERE ended < ? ORDER BY ended LIMIT {_DELETED_AT_ONCE}"
            )
            has_more = deletes(
                f"records WHERE rowid IN ({oldest})", now + DAY if size > largest else now - longest
            )
            if not has_more and size > largest > 0:
                oldest_day = "(SELECT min(day) FROM totals)"
                has_more = deletes(f"totals WHERE day = {oldest_day} AND day < ?", now // DAY - 31)
            if pragma("freelist_count") > (_DELETED_AT_ONCE if has_more else 0):
                connection.executescript(f"PRAGMA incremental_vacuum({_DELETED_AT_ONCE * 4})")
                has_more = has_more or pragma("freelist_count") > _DELETED_AT_ONCE
            return has_more

    def _select(self, columns: str, source: str, *values: object) -> list[list[Any]]:
        statement = f"SELECT json_group_array(json_array({columns})) FROM {source}"
        with self._open() as connection:
            found: list[list[Any]] = jsonio.loads(
                connection.execute(statement, values).fetchone()[0]
            )
        return found

    @contextlib.contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        with self._turn:
            try:
                if self._connection is None:
                    self._connection = self._connect()
                    self._prepare(self._connection)
                elif self.path and not self.path.exists():
                    raise FileNotFoundError(errno.ENOENT, "it was deleted")
                with self._connection:
                    yield self._connection
            except (*FAULTS, FromALaterRelease) as error:
                if self.path:
                    self.close()
                if self.path and getattr(error, "sqlite_errorcode", 0) & 0xFF in _DAMAGE:
                    raise Damaged(_set_aside(self.path)) from None
                raise

    def _connect(self) -> sqlite3.Connection:
        if self._state and self.path:
            self._state.folder()
            if not self.path.exists():  # opening it for nothing would drop SQLite's locks
                self.path.touch(0o600)
        return sqlite3.connect(
            self.path or ":memory:", isolation_level=None, check_same_thread=False
        )

    def _prepare(self, connection: sqlite3.Connection) -> None:
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        if version > VERSION:
            raise FromALaterRelease
        if version < VERSION:
            connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
        # What was written outlasts a killed process, with no wait for the disk.
        connection.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA temp_store = MEMORY;"
            f"PRAGMA journal_size_limit = {8 << 20};" + _SCHEMA * (version < VERSION)
        )


def _set_aside(path: Path) -> str:
    kept = f"{path}.damaged"
    for suffix in ("", "-wal", "-shm"):
        with contextlib.suppress(FileNotFoundError):
            Path(f"{path}{suffix}").replace(f"{kept}{suffix}")
    return f"it was damaged, and is now {kept}"
