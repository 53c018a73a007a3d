"""usage.sqlite: requests' records, totals by day, and quotas. Every call blocks.

Many rows go in or out with one step of a statement, most of them as one JSON value. Python gives
up its lock at each step, and would wait for the event loop to hand it back every time.
"""

import contextlib
import errno
import sqlite3
import threading
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple, TypeVar

from filelock import FileLock

from proxy.config.quota import Period
from proxy.config.values import DAY
from proxy.core import jsonio
from proxy.state.folder import FromALaterRelease, StateFolder
from proxy.usage.daily_totals import FIGURES, KEYS, DailyTotals, TotalsRow
from proxy.usage.database_salvage import salvage
from proxy.usage.database_schema import (
    FIGURE_COLUMNS,
    IS_SOUND,
    KEY_COLUMNS,
    SCHEMA,
    VERSION,
    has_every_column,
)
from proxy.usage.quotas import TOKENS, Meter, QuotaCount, QuotaCounters

T = TypeVar("T")
RecordRow = tuple[float | str, ...]
FILE = "usage.sqlite"
DAYS_OF_TOTALS = 400
FAULTS = (sqlite3.Error, OSError)
_ADDED_AT_ONCE = 64
_DELETED_AT_ONCE = 2000
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_SIGNS_OF_NONSENSE = ("malformed JSON", "JSON cannot hold", "no such table", "unsupported file")
_BUSY_SECONDS = 60  # A write waits for any report that is being read.
# A record that was written with less, as that of a killed request is, gets these values.
_BARE_RECORD: dict[str, Any] = {
    **dict.fromkeys(("user", "waited_for", "predicted_seconds", "finish_reason")),
    **dict.fromkeys(("candidates", "waiting_seconds", "loading_seconds"), 0),
    "passed_over": {},
    "prompt_is_estimated": False,
    "waits": [],
    "attempts": [],
}
_BARE_ATTEMPT = {"first_answer": None, "loading_seconds": 0, "has_failed": False, "stopped": None}


def _rows(width: int) -> str:
    columns = ", ".join(f"json_extract(value, '$[{n}]')" for n in range(width))
    return f"SELECT {columns} FROM json_each(?) WHERE true"


_WIDTH = 2 + len(KEYS) + len(FIGURES)
_ONE_RECORD = f"({', '.join('?' * (_WIDTH + 1))})"
_MERGE_TOTALS = f"""
    INSERT INTO totals {_rows(_WIDTH)} ON CONFLICT (day, run, {KEY_COLUMNS}) DO UPDATE
    SET {", ".join(f"{name} = max({name}, excluded.{name})" for name in FIGURES)}"""
_MERGE_QUOTAS = f"""
    INSERT INTO quotas {_rows(6)} ON CONFLICT (ends, run, client, kind, period) DO UPDATE
    SET amount = max(amount, excluded.amount)"""


class RequestFilter(NamedTuple):
    """Which requests are wanted. An empty field allows any."""

    id: str = ""
    began: float = 0.0  # This tells apart requests that a client gave the same id.
    client: str = ""
    model: str = ""  # the one that served, or the one that was asked for
    outcomes: tuple[str, ...] = ()
    after: float = 0.0  # This and `before` bound the time at which it ended.
    before: float = 1e12


class Damaged(sqlite3.DatabaseError):
    """The file has been replaced by what could be read of it, so the call can be made again."""


class _Nonsense(sqlite3.DatabaseError):
    """A row or a table makes no sense."""

    sqlite_errorcode = sqlite3.SQLITE_CORRUPT


def record_row(
    ended: float, request_id: str, keys: Sequence[str], figures: Iterable[int], details: object
) -> RecordRow:
    """A request as the file keeps it. SQLite takes no text with a lone surrogate."""
    if not "".join(keys).isascii():
        keys = [jsonio.well_formed(each) for each in keys]
    return (ended, request_id, *keys, *figures, _text(details))


def despite_damage(call: Callable[..., T], *arguments: object) -> T:
    try:
        return call(*arguments)
    except Damaged:
        return call(*arguments)


class UsageDatabase:
    """With no state folder it is in memory, and holds only totals. Its methods raise FAULTS."""

    def __init__(self, state: StateFolder | None) -> None:
        self._state = state
        self.path = state.path / FILE if state else None
        self._connection: sqlite3.Connection | None = None
        self._inode = 0  # This belongs to the file that is open.
        self._data_version = 0
        self._turn = threading.RLock()

    def close(self) -> None:
        with self._turn:
            if self._connection:
                self._connection.close()
            self._connection = None

    def write(
        self,
        records: Sequence[RecordRow],
        totals: list[TotalsRow],
        counts: list[QuotaCount],
        running: tuple[str, Sequence[object]] | None = None,
    ) -> None:
        """`running` is a run, with the records that its requests would leave if it were killed."""
        with self._open() as connection:
            connection.execute("BEGIN IMMEDIATE")
            _add(connection, records, totals, counts)
            if running:
                run, unfinished = running
                connection.execute("DELETE FROM running WHERE run = ?", [run])
                if unfinished:
                    connection.execute(
                        "INSERT INTO running VALUES (?, ?)", [run, _text(unfinished)]
                    )

    def busy_runs(self) -> list[str]:
        return [run for (run,) in self._select("run", "running")]

    def settle_killed(self, runs: Container[str], *, keeps_records: bool) -> None:
        """What these runs had under way counts as it last stood."""
        with self._open() as connection:
            connection.execute("BEGIN IMMEDIATE")
            sound = "SELECT run, iif(json_valid(records), records, '[]') FROM running"
            for run, text in connection.execute(sound).fetchall():
                if run in runs:
                    records = jsonio.loads(text)
                    totals, counts = _sums_of(records, f"{run}-killed")
                    rows = [(*each[:-1], _text(each[-1])) for each in records]
                    _add(connection, rows if keeps_records else (), totals, counts)
                    connection.execute("DELETE FROM running WHERE run = ?", [run])
            self._data_version = 0

    def was_changed_by_others(self) -> bool:
        """Whether another connection has written since this was last asked."""
        with self._open() as connection:
            before = self._data_version
            (self._data_version,) = connection.execute("PRAGMA data_version").fetchone()
            return bool(before != self._data_version)

    def counts(self, second: int) -> list[QuotaCount]:
        with self._open() as connection:
            unsound = f"SELECT 1 FROM quotas WHERE NOT ({IS_SOUND['quotas']})"
            if connection.execute(unsound).fetchone():
                raise _Nonsense
        columns = "run, client, kind, period, ends, amount"
        rows = self._select(columns, "quotas WHERE ends > ?", second)
        return [QuotaCount(run, Meter(c, k, Period(p)), ends, n) for run, c, k, p, ends, n in rows]

    def days(self) -> list[int]:
        return [day for (day,) in self._select("day", "(SELECT DISTINCT day FROM totals)")]

    def totals_of(self, day: int) -> list[TotalsRow]:
        columns = f"day, run, {KEY_COLUMNS}, {FIGURE_COLUMNS}"
        return list(map(tuple, self._select(columns, "totals WHERE day = ?", day)))

    def records(self, search: RequestFilter, most: int) -> list[dict[str, Any]]:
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
        return [_in_full(details) | {"ended": float(ended)} for ended, details in found]

    def has_every_record_of(self, day: int) -> bool:
        counted = "(SELECT total(requests + refused) FROM totals WHERE day = ?1)"
        within = f"ended >= ?1 * {DAY} AND ended < (?1 + 1) * {DAY}"
        kept = f"(SELECT count(*) FROM records WHERE {within})"
        return bool(self._select(f"{counted} <= {kept}", "(SELECT 1)", day)[0][0])

    def sums(self, since: float, until: float, by: Sequence[str], most: int) -> list[list[Any]]:
        """`by` holds `day` or KEYS. Whole days come from the totals, and the rest from records."""
        first = -int(-since // DAY)
        last = int(until // DAY)
        parts = [(since, first * DAY), (last * DAY, until)] if first <= last else [(since, until)]
        of_records = f"""
            SELECT CAST(ended / {DAY} AS INTEGER), {KEY_COLUMNS}, {FIGURE_COLUMNS} FROM records
            WHERE ended >= ? AND ended < ?"""
        of_totals = (
            f"SELECT day, {KEY_COLUMNS}, {FIGURE_COLUMNS} FROM totals WHERE day >= ? AND day < ?"
        )
        rows = " UNION ALL ".join([of_totals, *[of_records] * len(parts)])
        groups = ", ".join(by)
        sums = ", ".join(f"sum({name}) AS {name}" for name in FIGURES)
        summed = f"(SELECT {groups}, {sums} FROM ({rows}) GROUP BY {groups} LIMIT {most})"
        bounds = (moment for part in parts for moment in part)
        return self._select(f"{groups}, {FIGURE_COLUMNS}", summed, first, last, *bounds)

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
                    was_emptied = self.path and self.path.is_file() and not self.path.stat().st_size
                    self._connection = self._connect()
                    if was_emptied:  # SQLite would take it for a new one, and nobody would know.
                        raise _Nonsense
                    self._prepare(self._connection)
                elif self.path and not self.path.exists():
                    raise FileNotFoundError(errno.ENOENT, "it was deleted")
                elif self._was_replaced():
                    raise Damaged
                with self._connection:
                    yield self._connection
            except (*FAULTS, FromALaterRelease, UnicodeDecodeError) as error:
                if self.path:
                    self.close()
                if self.path and _shows_damage(error):
                    with FileLock(f"{self.path}.lock", mode=0o600):
                        if not self._was_replaced():  # Another connection may have been first.
                            salvage(self.path)
                    raise Damaged from None
                raise

    def _was_replaced(self) -> bool:
        return self.path is not None and self.path.stat().st_ino != self._inode

    def _connect(self) -> sqlite3.Connection:
        if self._state and self.path:
            self._state.folder()
            if not self.path.exists():  # opening it for nothing would drop SQLite's locks
                self.path.touch(0o600)
            self._inode = self.path.stat().st_ino
            self._data_version = 0
        connection = sqlite3.connect(
            self.path or ":memory:", _BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )
        connection.text_factory = lambda text: text.decode(errors="replace")
        return connection

    def _prepare(self, connection: sqlite3.Connection) -> None:
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        if version > VERSION:
            raise FromALaterRelease
        if version < VERSION:
            connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
        # A write-ahead log needs shared memory, which a home folder on a network does not have.
        # The mode cannot be changed while a process that uses such a log has the file open.
        with contextlib.suppress(sqlite3.OperationalError):
            connection.executescript("PRAGMA busy_timeout = 0; PRAGMA journal_mode = TRUNCATE")
        connection.executescript(
            f"PRAGMA busy_timeout = {_BUSY_SECONDS * 1000}; PRAGMA synchronous = NORMAL;"
            "PRAGMA temp_store = MEMORY"
        )
        if not connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'running'").fetchone():
            connection.executescript(SCHEMA)
        if not has_every_column(connection):
            raise _Nonsense


def _shows_damage(error: Exception) -> bool:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    # The statements are fixed, so only what is stored can make one of them wrong.
    is_nonsense = code == sqlite3.SQLITE_ERROR and str(error).startswith(_SIGNS_OF_NONSENSE)
    return code in _DAMAGE or is_nonsense or isinstance(error, UnicodeDecodeError)


def _text(value: object) -> str:
    return jsonio.dumps(value, mend_text=True).decode()


def _add(
    connection: sqlite3.Connection,
    records: Sequence[RecordRow],
    totals: list[TotalsRow],
    counts: list[QuotaCount],
) -> None:
    # Records are bound as values, since SQLite takes five times as long to read them from JSON.
    for start in range(0, len(records), _ADDED_AT_ONCE):
        batch = records[start : start + _ADDED_AT_ONCE]
        values = ", ".join([_ONE_RECORD] * len(batch))
        connection.execute(f"INSERT INTO records VALUES {values}", [*chain.from_iterable(batch)])
    quotas = [(count.ends, count.run, *count.meter, count.amount) for count in counts]
    for statement, rows in ((_MERGE_TOTALS, totals), (_MERGE_QUOTAS, quotas)):
        if rows:
            connection.execute(statement, [_text(rows)])


def _sums_of(records: list[list[Any]], run: str) -> tuple[list[TotalsRow], list[QuotaCount]]:
    """Only tokens are added to the quotas, since a request was counted when it was admitted."""
    totals = DailyTotals(run)
    quotas = QuotaCounters(run)
    for ended, _, client, model, backend, user, *figures, _ in records:
        totals.add((int(ended) // DAY, client, model, backend, user), tuple(figures))
        prompt, _, completion = figures[-3:]
        quotas.add(client, TOKENS, prompt + completion, int(ended))
    return totals.take_changes(), quotas.all_counts()


def _in_full(details: dict[str, Any]) -> dict[str, Any]:
    record = {**_BARE_RECORD, "asked_for": details.get("model"), **details}
    record["waits"] = [{"awaited": None} | wait for wait in record["waits"]]
    record["attempts"] = [_BARE_ATTEMPT | attempt for attempt in record["attempts"]]
    return record
