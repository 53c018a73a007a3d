"""The requests that have begun, and have not yet been reported."""

from collections.abc import Iterator

from proxy.relay.record import Attempt, Record
from proxy.telemetry.record_json import as_if_killed

# For each attempt, this has the tokens of output and of reasoning that the metrics have counted.
Counted = dict[Attempt, tuple[int, int]]


class RunningRequests:
    """The reporter adds and removes them. Everything else only reads them, oldest first."""

    def __init__(self) -> None:
        self.counted: dict[Record, Counted] = {}

    def __iter__(self) -> Iterator[Record]:
        return iter(self.counted)

    def rows_if_killed(self, now: float) -> list[tuple[object, ...]]:
        return [as_if_killed(each, now) for each in self if each.is_admitted and not each.ended]
