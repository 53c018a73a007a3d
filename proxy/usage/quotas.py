"""How much each client has used in each period, whether or not it has a limit there yet.

Amounts are grouped by the moment when they stop counting. Each run of Turnout counts its own, and
they only grow, so copies in the state folder and in a cluster can be merged in any order.
"""

import calendar
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from proxy.config.quota import Period
from proxy.config.schema import ClientLimits
from proxy.config.values import DAY

REQUESTS = "requests"
TOKENS = "tokens"


class Meter(NamedTuple):
    client: str
    kind: str
    period: Period


class QuotaCount(NamedTuple):
    run: str
    meter: Meter
    ends: int
    amount: int


class QuotaStatus(NamedTuple):
    meter: Meter
    limit: int
    used: int
    frees_at: int  # It is under the limit again at this second, or 0 if it is now.
    resets_at: int  # From this second on, nothing that is used now counts any more.

    @property
    def left(self) -> int:
        return max(self.limit - self.used, 0)


@lru_cache(maxsize=4)
def ends_of(second: int) -> dict[Period, int]:
    """A minute and an hour slide. A day and a month are the calendar's, in UTC."""
    date = time.gmtime(second)
    midnight = second - second % DAY
    days_left = calendar.monthrange(date.tm_year, date.tm_mon)[1] - date.tm_mday + 1
    return {
        Period.MINUTE: second + 60,
        Period.HOUR: second - second % 60 + 3600,
        Period.DAY: midnight + DAY,
        Period.MONTH: midnight + days_left * DAY,
    }


def limits_of(client: str, limits: ClientLimits) -> list[tuple[Meter, int]]:
    kinds = ((REQUESTS, limits.requests), (TOKENS, limits.tokens))
    return [(Meter(client, kind, q.period), q.amount) for kind, quotas in kinds for q in quotas]


_Amounts = dict[Meter, dict[int, int]]  # by when they end


class QuotaCounters:
    """Owns the counts of this run, and what it has heard of other runs'."""

    def __init__(self, run: str) -> None:
        self._run = run
        self._own: _Amounts = defaultdict(dict)
        # These are the counts of earlier runs, and of other replicas.
        self._others: _Amounts = defaultdict(dict)
        # These stand in for the counts of replicas that cannot be heard.
        self._presumed: _Amounts = defaultdict(dict)
        self._unheard = 0
        self._recalled: list[QuotaCount] = []
        self._unsorted: dict[tuple[str, str, int], int] = defaultdict(int)
        self._feeds: list[set[tuple[Meter, int]]] = []

    def add(self, client: str, kind: str, amount: int, second: int) -> None:
        if amount:
            self._unsorted[client, kind, second] += amount

    def status(self, meter: Meter, limit: int, second: int) -> QuotaStatus:
        self._sort()
        sources = (self._own[meter], self._others[meter], self._presumed[meter])
        live = [each for amounts in sources for each in amounts.items() if each[0] > second]
        left = used = sum([amount for _, amount in live])
        frees_at = 0
        if used >= limit:
            for ends, amount in sorted(live):
                if left < limit:
                    break
                left -= amount
                frees_at = ends
        return QuotaStatus(meter, limit, used, frees_at, max(live)[0] if live else second)

    def recall(self, counts: list[QuotaCount]) -> None:
        """Valkey may have told of these already."""
        self._recalled = [count for count in counts if count.run != self._run]
        sums = Counter[tuple[Meter, int]]()
        for _, meter, ends, amount in self._recalled:
            sums[meter, ends] += amount
        for (meter, ends), amount in sums.items():
            self.learn(meter, [(ends, amount)])

    def learn(self, meter: Meter, of_others: Iterable[tuple[int, int]]) -> None:
        """A Valkey that was restarted may know less than it did."""
        known = self._others[meter]
        for ends, amount in of_others:
            known[ends] = max(known.get(ends, 0), amount)

    def presume(self, unheard: int) -> None:
        """From now on, so many other replicas are taken to use as much as this one does."""
        self._sort()
        self._unheard = unheard
        self._presumed.clear()

    def new_feed(self) -> set[tuple[Meter, int]]:
        """It collects what changes, for `take_changes`."""
        self._feeds.append(set())
        return self._feeds[-1]

    def take_changes(self, feed: set[tuple[Meter, int]]) -> list[QuotaCount]:
        self._sort()
        found = [(meter, ends, self._own[meter].get(ends)) for meter, ends in feed]
        feed.clear()
        return [
            QuotaCount(self._run, meter, ends, amount) for meter, ends, amount in found if amount
        ]

    def all_counts(self) -> list[QuotaCount]:
        self._sort()
        own = (
            QuotaCount(self._run, m, *each)
            for m, by_end in self._own.items()
            for each in by_end.items()
        )
        return [*self._recalled, *own]

    def forget_ended(self, second: int) -> None:
        self._sort()
        self._recalled = [count for count in self._recalled if count.ends > second]
        for amounts in (self._own, self._others, self._presumed):
            for meter, by_end in list(amounts.items()):
                amounts[meter] = {ends: n for ends, n in by_end.items() if ends > second}
                if not amounts[meter]:
                    del amounts[meter]

    def _sort(self) -> None:
        """This is put off until needed, so that a client with no limits costs next to nothing."""
        while self._unsorted:
            (client, kind, second), amount = self._unsorted.popitem()
            for period, ends in ends_of(second).items():
                own = self._own[meter := Meter(client, kind, period)]
                own[ends] = own.get(ends, 0) + amount
                if self._unheard:
                    presumed = self._presumed[meter]
                    presumed[ends] = presumed.get(ends, 0) + amount * self._unheard
                for feed in self._feeds:
                    feed.add((meter, ends))
