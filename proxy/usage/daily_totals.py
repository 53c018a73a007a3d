"""This run's usage, summed by day. Like quotas, its rows only grow."""

from collections import defaultdict
from operator import add

KEYS = ("client", "model", "backend", "user")
FIGURES = ("requests", "refused", "failed", "prompt_tokens", "cached_tokens", "completion_tokens")
OTHER_USERS = "(others)"
# This limit is for one client on one day, since a client can make up any number of users.
_MOST_USERS = 5000

TotalsRow = tuple[int | str, ...]  # the day's number, the run, the keys and the figures
_TotalsKey = tuple[int, str, str, str, str]


class DailyTotals:
    def __init__(self, run: str) -> None:
        self._run = run
        self._sums: dict[_TotalsKey, tuple[int, ...]] = {}
        self._users: dict[tuple[int, str], set[str]] = defaultdict(set)
        self._changed: set[_TotalsKey] = set()

    def add(self, key: _TotalsKey, figures: tuple[int, ...]) -> None:
        """`key` is the day's number and the keys."""
        if key not in self._sums and (user := key[-1]):
            users = self._users[key[:2]]
            if len(users) < _MOST_USERS:
                users.add(user)
            elif user not in users:
                key = (*key[:4], OTHER_USERS)
        sums = self._sums.get(key)
        self._sums[key] = tuple(map(add, sums, figures)) if sums else figures
        self._changed.add(key)

    def take_changes(self) -> list[TotalsRow]:
        changed = self._changed
        self._changed = set()
        return [(key[0], self._run, *key[1:], *self._sums[key]) for key in changed]

    def change_all(self) -> None:
        self._changed = set(self._sums)

    def forget_before(self, day: int) -> None:
        if self._sums and next(iter(self._sums))[0] < day and not self._changed:
            self._sums = {key: sums for key, sums in self._sums.items() if key[0] >= day}
            self._users = defaultdict(set, {k: u for k, u in self._users.items() if k[0] >= day})
