"""The format of `usage.sqlite`. Every later release must read each version whole."""

import contextlib
import sqlite3

from proxy.config.quota import Period
from proxy.usage.daily_totals import FIGURES, KEYS
from proxy.usage.quotas import REQUESTS, TOKENS

VERSION = 1
KEY_COLUMNS = ", ".join(KEYS)
FIGURE_COLUMNS = ", ".join(FIGURES)
_COLUMNS = ", ".join([*(f"{key} TEXT" for key in KEYS), *(f"{name} INTEGER" for name in FIGURES)])
# `running` holds, for each run, the records that its requests would leave if it were killed now.
SCHEMA = f"""
    BEGIN IMMEDIATE;
    CREATE TABLE IF NOT EXISTS records (ended REAL, id TEXT, {_COLUMNS}, details TEXT);
    CREATE INDEX IF NOT EXISTS records_by_time ON records (ended);
    CREATE TABLE IF NOT EXISTS totals (
        day INTEGER, run TEXT, {_COLUMNS}, PRIMARY KEY (day, run, {KEY_COLUMNS})
    ) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS quotas (
        ends INTEGER, run TEXT, client TEXT, kind TEXT, period TEXT, amount INTEGER,
        PRIMARY KEY (ends, run, client, kind, period)
    ) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS running (run TEXT PRIMARY KEY, records TEXT);
    PRAGMA user_version = {VERSION};
    COMMIT;
"""


def _typed(kind: str, *columns: str) -> str:
    return " AND ".join(f"typeof({column}) = '{kind}'" for column in columns)


_IS_A_SUM = f"{_typed('text', *KEYS)} AND {_typed('integer', *FIGURES)}"
# SQLite has no checksums, so a changed byte shows only as a row that makes no sense.
IS_SOUND = {
    "records": f"{_IS_A_SUM} AND {_typed('real', 'ended')} AND json_valid(details)",
    "totals": f"{_IS_A_SUM} AND {_typed('integer', 'day')} AND {_typed('text', 'run')}",
    "quotas": (
        f"{_typed('integer', 'ends', 'amount')} AND {_typed('text', 'run', 'client')} "
        f"AND kind IN {REQUESTS, TOKENS} AND period IN {tuple(each.value for each in Period)}"
    ),
}


def has_every_column(connection: sqlite3.Connection) -> bool:
    columns = """SELECT tables.name, each.cid, each.name, each.type, each.pk
        FROM sqlite_master AS tables, pragma_table_info(tables.name) AS each
        WHERE tables.type = 'table'"""
    with contextlib.closing(sqlite3.connect(":memory:")) as model:
        model.executescript(SCHEMA)
        return set(model.execute(columns)) <= set(connection.execute(columns))
