"""Who used how much: the question, and its answer from the usage file."""

import math
import re
import time
from collections.abc import Iterable
from datetime import UTC, date, datetime
from typing import Any, NamedTuple

from proxy.config.values import DAY, did_you_mean, format_moment, parse_duration
from proxy.core.errors import ApiError, bad_request
from proxy.core.jsonio import Json
from proxy.state.folder import FromALaterRelease
from proxy.usage.daily_totals import FIGURES, KEYS
from proxy.usage.database import FAULTS, UsageDatabase, despite_damage
from proxy.usage.database_salvage import damage_warning

GROUPS = (*KEYS, "day")
_MOST_ROWS = 100_000
_LAST_DAY = (date.max - date(1970, 1, 1)).days


class UsageQuery(NamedTuple):
    since: float
    until: float
    by: tuple[str, ...]

    @classmethod
    def of(cls, since: str | None, until: str | None, by: Iterable[str]) -> "UsageQuery":
        """Raises ApiError."""
        now = time.time()
        groups = [name.strip().lower() for each in by for name in each.split(",") if name.strip()]
        for name in groups:
            if name not in GROUPS:
                raise bad_request(
                    f"usage is not kept by `{name}`; {did_you_mean(name, GROUPS)}", "by"
                )
        first = _moment("since", since or "7d", now)
        last = _moment("until", until, now) if until else _LAST_DAY * DAY
        if until and last <= first:
            raise bad_request(
                f"`until` must be later than `since`, which is {_text(first)}", "until"
            )
        return cls(first, last, tuple(dict.fromkeys(groups)) or ("client",))

    def in_whole_days(self) -> "UsageQuery":
        return UsageQuery(self.since // DAY * DAY, math.ceil(self.until / DAY) * DAY, self.by)


def _moment(name: str, text: str, now: float) -> float:
    """A day is meant whole, so `until` is at its end."""
    text = text.strip()
    if (days_ago := {"today": 0, "yesterday": 1}.get(text.lower())) is not None:
        text = _text(now - days_ago * DAY)[:10]
    try:
        if "M" in text:  # The letter could mean a month or a minute.
            raise ValueError
        if not re.match(r"\d{4}-", text):
            return max(now - parse_duration(text), 0)
        moment = datetime.fromisoformat(text.upper())
        seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        message = f"`{name}` must be a time ago, such as 7d or 12h, or a date such as 2027-01-31"
        raise bad_request(message, name) from None
    is_the_end_of_a_day = name == "until" and len(text) <= len("2027-01-31")
    return min(max(seconds + DAY * is_the_end_of_a_day, 0), _LAST_DAY * DAY)


def _text(seconds: float) -> str:
    return format_moment(datetime.fromtimestamp(seconds, UTC))


def _sums(file: UsageDatabase, query: UsageQuery) -> tuple[float, float, list[list[Any]]]:
    """A day that has lost some of its records is taken whole."""
    since, until = (
        exact if exact == whole or file.has_every_record_of(int(exact // DAY)) else whole
        for exact, whole in zip(query[:2], query.in_whole_days()[:2], strict=True)
    )
    return since, until, file.sums(since, until, query.by, _MOST_ROWS + 1)


def report(
    file: UsageDatabase, query: UsageQuery, warnings: Iterable[str] = (), kept_since: float = 0
) -> Json:
    """It blocks, and raises ApiError."""
    try:
        since, until, found = despite_damage(_sums, file, query)
        damage = file.path and damage_warning(file.path)
    except (*FAULTS, FromALaterRelease) as error:
        reason = getattr(error, "strerror", None) or str(error) or "it is from a later release"
        raise ApiError(503, "usage_unreadable", f"{file.path} cannot be read: {reason}") from None
    if len(found) > _MOST_ROWS:
        raise bad_request(f"that is over {_MOST_ROWS:,} rows; ask for fewer days or keys", "by")
    rows = [dict(zip((*query.by, *FIGURES), each, strict=True)) for each in found]
    rows.sort(key=lambda row: (row.get("day", 0), -row["prompt_tokens"] - row["completion_tokens"]))
    for row in rows:
        if "day" in row:
            row["day"] = _text(row["day"] * DAY)[:10]
        if "user" in row:
            row["user"] = row["user"] or None
    span = {
        "since": _text(max(since, min(kept_since, until))),
        "until": _text(min(until, time.time())),
    }
    told = list(dict.fromkeys(filter(None, (*warnings, damage))))
    return span | {"by": query.by, "rows": rows, "warnings": told}
