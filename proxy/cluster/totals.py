"""Every replica's totals by day, in Valkey. Every call blocks, and raises Valkey's faults."""

import time
from collections import defaultdict
from collections.abc import Iterable

from proxy.cluster.valkey import PREFIX, Valkey
from proxy.core import jsonio
from proxy.usage.daily_totals import FIGURES, TotalsRow
from proxy.usage.database import DAYS_OF_TOTALS
from proxy.usage.quotas import DAY

_AT_ONCE = 500  # Valkey does nothing else meanwhile


def _text(values: TotalsRow) -> str:
    return jsonio.dumps(values, mend_text=True).decode()


class SharedTotals:
    def __init__(self, valkey: Valkey) -> None:
        self._valkey = valkey
        self._merge = valkey.script("totals", blocks=True)

    def publish(self, rows: Iterable[TotalsRow]) -> None:
        by_day = defaultdict(list)
        for row in rows:
            by_day[int(row[0])].append((_text(row[1 : -len(FIGURES)]), _text(row[-len(FIGURES) :])))
        for day, fields in by_day.items():
            seconds = (day + DAYS_OF_TOTALS + 1) * DAY - int(time.time())
            for start in range(0, len(fields), _AT_ONCE):
                self._merge(day, jsonio.dumps(dict(fields[start : start + _AT_ONCE])), seconds)

    def of_day(self, day: int) -> list[TotalsRow]:
        fields = self._valkey.blocking.hscan_iter(f"{PREFIX}totals:{day}", count=_AT_ONCE)
        return [(day, *jsonio.loads(keys), *jsonio.loads(figures)) for keys, figures in fields]
