"""Replacing a damaged `usage.sqlite` by one that has all that can still be read. It blocks.

The three tables say much the same, so what one has lost is mostly worked out from another.
"""

import contextlib
import shutil
import sqlite3
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from proxy.config.quota import Period
from proxy.config.values import DAY
from proxy.usage.daily_totals import FIGURES
from proxy.usage.database_schema import (
    FIGURE_COLUMNS,
    IS_SOUND,
    KEY_COLUMNS,
    SCHEMA,
    has_every_column,
)
from proxy.usage.quotas import REQUESTS, TOKENS, ends_of

_FIRST_KEYS = {"records": "rowid", "totals": "day", "quotas": "ends"}
_MOST_FAILURES = 5000  # A table whose root is lost fails in every part.
_PAST_EVERY_KEY = 1 << 40
_PAGE = 4096
_UNREADABLE = (sqlite3.DatabaseError, UnicodeDecodeError)  # An error may quote damaged bytes.


def _aside(path: Path) -> Path:
    return path.with_name(f"{path.name}.damaged")


def damage_warning(path: Path) -> str | None:
    if not _aside(path).exists():
        return None
    return (
        f"{path} was damaged. Turnout kept all that it could read, but some usage may be missing. "
        f"The old file is {_aside(path)}; delete it to end this warning"
    )


def salvage(path: Path) -> None:
    """Raises sqlite3.Error and OSError, and the damaged file then stays where it is."""
    draft = path.with_name(f".{path.name}.new")
    draft.unlink(missing_ok=True)
    draft.touch(0o600)
    with contextlib.ExitStack() as stack:
        new = stack.enter_context(contextlib.closing(sqlite3.connect(draft)))
        new.executescript(f"PRAGMA auto_vacuum = INCREMENTAL; {SCHEMA}")
        old = stack.enter_context(_opened(path))
        if not _knows_its_tables(old):
            old = stack.enter_context(_with_first_page_of(draft, path))
        is_whole = {table: _copy(old, new, table) for table in _FIRST_KEYS}
        run = f"salvaged-{time.time_ns()}"
        if not is_whole["totals"]:
            _make_up_totals(new, run)
        if not is_whole["quotas"]:
            _make_up_quotas(new, run)
        new.commit()
    for suffix in ("-journal", "-wal", "-shm", ""):
        with contextlib.suppress(FileNotFoundError):
            Path(f"{path}{suffix}").replace(f"{_aside(path)}{suffix}")
    draft.replace(path)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[sqlite3.Connection]:
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.text_factory = lambda text: text.decode(errors="replace")
        with contextlib.suppress(*_UNREADABLE):  # With this, it also reads a file that was cut.
            connection.execute("PRAGMA writable_schema = ON")
        yield connection


def _knows_its_tables(old: sqlite3.Connection) -> bool:
    with contextlib.suppress(*_UNREADABLE):
        return has_every_column(old)
    return False


@contextlib.contextmanager
def _with_first_page_of(empty: Path, damaged: Path) -> Iterator[sqlite3.Connection]:
    """That page says where each table begins, which is the same in every such file."""
    page = bytearray(empty.read_bytes()[:_PAGE])
    page[28:32] = bytes(4)  # With no number of pages, SQLite goes by the file's size.
    with tempfile.NamedTemporaryFile(dir=damaged.parent) as copy:
        shutil.copyfile(damaged, copy.name)
        copy.write(page)
        copy.flush()
        with _opened(Path(copy.name)) as connection:
            yield connection


def _copy(old: sqlite3.Connection, new: sqlite3.Connection, table: str) -> bool:
    """A range of keys that cannot be read is halved until the damage is found."""
    key = _FIRST_KEYS[table]
    failures = 0
    is_whole = True
    ranges = [(0, _PAST_EVERY_KEY)]

    def copies(first: int, last: int, order: str) -> bool:
        nonlocal is_whole
        rows = f"{table} WHERE {key} BETWEEN {first} AND {last} ORDER BY {key} {order}"
        try:
            found = old.execute(f"SELECT {IS_SOUND[table]}, * FROM {rows}")
            marks = ", ".join("?" * (len(found.description) - 1))
            insert = f"INSERT OR IGNORE INTO {table} VALUES ({marks})"
            for is_sound, *row in found:
                if is_sound:
                    new.execute(insert, row)
                else:
                    is_whole = False
        except _UNREADABLE as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_BUSY):
                raise
            is_whole = False
            return False
        return True

    while ranges and failures < _MOST_FAILURES:
        first, last = ranges.pop()
        if _can_read(old, table, first, last):
            copies(first, last, "ASC")
            continue
        failures += 1
        is_whole = False
        if first < last:
            middle = (first + last) // 2
            ranges += [(middle + 1, last), (first, middle)]
        elif not copies(first, last, "ASC"):  # One day can fill many pages.
            copies(first, last, "DESC")
    return is_whole


def _can_read(old: sqlite3.Connection, table: str, first: int, last: int) -> bool:
    rows = f"{table} WHERE {_FIRST_KEYS[table]} BETWEEN ? AND ?"
    try:
        old.execute(f"SELECT total({IS_SOUND[table]}) FROM {rows}", (first, last)).fetchone()
    except _UNREADABLE:
        return False
    return True


def _make_up_totals(new: sqlite3.Connection, run: str) -> None:
    """Raises the totals wherever the records add up to more."""
    negated = ", ".join(f"-{name}" for name in FIGURES)
    missing = [f"max(sum({name}), 0)" for name in FIGURES]
    new.execute(
        f"""INSERT INTO totals SELECT day, ?, {KEY_COLUMNS}, {", ".join(missing)} FROM (
            SELECT CAST(ended / {DAY} AS INTEGER) AS day, {KEY_COLUMNS}, {FIGURE_COLUMNS}
            FROM records UNION ALL SELECT day, {KEY_COLUMNS}, {negated} FROM totals
        ) GROUP BY day, {KEY_COLUMNS} HAVING {" + ".join(missing)} > 0""",
        [run],
    )


def _make_up_quotas(new: sqlite3.Connection, run: str) -> None:
    """Raises the quotas of today and this month, wherever the totals add up to more."""
    now = int(time.time())
    first_days = {Period.DAY: now // DAY, Period.MONTH: now // DAY - time.gmtime(now).tm_mday + 1}
    for period, first_day in first_days.items():
        for kind, amount in ((REQUESTS, "requests"), (TOKENS, "prompt_tokens + completion_tokens")):
            new.execute(
                f"""INSERT INTO quotas SELECT ?1, ?2, client, ?3, ?4, sum(amount) FROM (
                    SELECT client, {amount} AS amount FROM totals WHERE day >= ?5 UNION ALL
                    SELECT client, -amount FROM quotas WHERE (ends, kind, period) = (?1, ?3, ?4)
                ) GROUP BY client HAVING sum(amount) > 0""",
                (ends_of(now)[period], run, kind, period.value, first_day),
            )
