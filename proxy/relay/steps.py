"""What follows an attempt. Retry, failover, rerouting, the follow-up and resuming all come here."""

from dataclasses import dataclass
from enum import Enum, auto

from proxy.engines.failures import Cause, Failure

MAX_FAILURES = 6


class Step(Enum):
    FINISH = auto()
    FOLLOW_UP = auto()  # ask for the missing answer, on the same lease
    RETRY = auto()  # begin again, wherever routing now says
    RESUME = auto()  # go on from what the client has, wherever routing now says
    FAIL = auto()


@dataclass(slots=True)
class Progress:
    """Where a reply stands."""

    delivered: bool = False  # the client has seen output, which cannot be taken back
    resumable: bool = False
    wants_follow_up: bool = False
    # The attempt was a follow-up that had added nothing, so the first reply still stands.
    only_rescue_lost: bool = False


def next_step(progress: Progress, failure: Failure | None, failures: int) -> Step:
    if failure is None or progress.only_rescue_lost:
        return Step.FOLLOW_UP if progress.wants_follow_up else Step.FINISH
    if failure.cause is Cause.MISTAKE or failures >= MAX_FAILURES:
        return Step.FAIL
    if not progress.delivered:
        return Step.RETRY
    return Step.RESUME if progress.resumable else Step.FAIL
