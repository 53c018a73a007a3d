"""What admission and the recorder need to know of other replicas of Turnout."""

from enum import StrEnum

from proxy.core.threads import Worker
from proxy.relay.record import Record
from proxy.usage.daily_totals import TotalsRow
from proxy.usage.database import UsageDatabase
from proxy.usage.quotas import Meter
from proxy.usage.report import UsageQuery


class HoldResult(StrEnum):
    GRANTED = "granted"  # Every replica's use was counted, and there is room.
    FULL = "full"
    OVER = "over"  # A quota is used up.
    ALONE = "alone"  # No other replica had a say, so this one's own counts decide.


class ReplicaLimits:
    """This base class is a Turnout that runs alone. `cluster/limits.py` overrides it."""

    @property
    def replicas(self) -> int:
        """How many draw on each limit, as far as is known."""
        return 1

    def set_limited(self, meters: list[Meter]) -> None:
        return

    def own_share(self, limit: int) -> int:
        """How many of a client's concurrent requests this replica may run."""
        return limit

    async def take(
        self, record: Record, concurrency: int, limits: list[tuple[Meter, int]], second: int
    ) -> HoldResult:
        return HoldResult.ALONE

    def give_back(self, record: Record) -> None:
        return

    async def publish(self) -> None:
        """Returns once the others can see what this replica has counted."""


class ReplicaTotals:
    """This base class is a Turnout that runs alone. `cluster/totals.py` overrides it."""

    outlasts_a_restart = False

    def note(self, rows: list[TotalsRow]) -> None:
        return

    async def keep_publishing(self, database: UsageDatabase, writer: Worker) -> None:
        return

    async def publish(self, database: UsageDatabase, writer: Worker) -> None:
        return

    async def fetch(self, query: UsageQuery, database: UsageDatabase) -> tuple[UsageQuery, str]:
        """Fills in the database for a report. Gives the query that it can answer, and a warning."""
        return query, ""
