"""What a request asks of the scheduler, and the two answers that it can get."""

from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import NamedTuple

from proxy.chat.prefixes import Prefixes
from proxy.config.capabilities import Capability
from proxy.config.schema import ANONYMOUS
from proxy.fleet.catalog import Catalog, Model, Target
from proxy.prediction.target_stats import Sample
from proxy.scheduling.wait import Wait


class Need(NamedTuple):
    """What a request would need on one target."""

    unsuitable: str | None = None  # This tells a person why it cannot go there.
    roomy: bool = True  # The whole of the requested output would fit.
    tokens: int = 0
    too_small: bool = False
    lack: Capability | None = None  # The target lacks this, which makes it unsuitable.
    ignored: str = ""  # The target would ignore this field, which makes it unsuitable.
    window: int = 0  # An attempt has shown that the server needs a window this long.


class Claim(NamedTuple):
    """One request's wish for a slot on any target of one model.

    Its two functions are all that the scheduler knows of the request's body. Neither may block.
    """

    catalog: Catalog
    model: Model
    need_on: Callable[[Target], Need]
    # This gives the same claim in a newer catalog, or None if the request must be drafted again.
    renewed: Callable[[Catalog], "Claim | None"]
    wait: Wait
    since: float  # This is the same in all of a request's claims, so that it keeps its place.
    client: str = ANONYMOUS
    priority: int = 0
    prefixes: Prefixes = Prefixes()
    output_limit: int | None = None
    is_retry: bool = False
    queued_before: float = 0.0  # Its earlier waits have used up this much of `timeouts.queue`.
    refused: tuple["Refusal", ...] = ()  # A fallback's claim carries those of the models before it.
    may_fall_back: bool = True


class Lease(NamedTuple):
    """The right to use a target: one slot, and these tokens of its pool."""

    model: Model
    target: Target
    tokens: int
    sample: Sample
    reasons: Mapping[str, str]  # This says why each other backend was passed over.


class RefusalCause(Enum):
    NO_TARGET = auto()  # None can serve it, however long it waits.
    STALE = auto()  # The catalog has changed, and the request must make a new claim.
    QUEUE_FULL = auto()
    TIMED_OUT = auto()


class Refusal(NamedTuple):
    cause: RefusalCause
    claim: Claim
    reasons: Mapping[str, str]  # This says why each backend did not take it.
    needs: Mapping[Target, Need]
    without_room: Mapping[object, Need]  # These targets, by their keys, could not be loaded.
