"""The requests that one server is running, as far as they delay the next."""

import math
from collections import defaultdict

from proxy.prediction.target_stats import Sample, TargetStats

_OVERTAKEN_KEPT = 0.98
_READING = 0.83  # A backlog gets this share of the time, since replies are written meanwhile.


class Workload:
    def __init__(self) -> None:
        self.samples: list[Sample] = []  # oldest first
        self.last_picked = 0
        self.backlog = 0.0  # It had yet to read this many prompt tokens, at `as_of`.
        self.as_of = 0.0
        self._given = 0.0  # It has been given this many prompt tokens in all.
        self._occupancy = 0.0  # This is the sum, over all time, of requests times seconds.
        self._overtaken = 0.0  # A request has lately finished before at most this many older ones.
        # When it was last known how far it had read, and that figure. The rest is worked out
        # afresh each time, so that a speed which was only guessed leaves no trace.
        self._known_at = self._read_by_then = 0.0

    def advance(self, now: float) -> None:
        self._occupancy += len(self.samples) * (now - self.as_of)
        self.as_of = now

    def reckon_backlog(self, per_prompt_token: float, at_most: float = math.inf) -> None:
        read = self._read_by_then + _READING * (self.as_of - self._known_at) / per_prompt_token
        self.backlog = min(max(self._given - read, 0), at_most if self.samples else 0)
        if self.backlog != self._given - read:
            self._known_at = self.as_of
            self._read_by_then = self._given - self.backlog

    def begin(self, sample: Sample) -> None:
        self.samples.append(sample)
        self._given += sample.work.uncached
        self.backlog += sample.work.uncached
        sample.totals_before = (self._given, self._occupancy)

    def first_token(self, sample: Sample) -> float:
        """Prompts are read in turn, so the later ones begin now. Returns their tokens."""
        sample.has_output = True
        position = self.samples.index(sample)
        if all(each.has_output for each in self.samples[:position]):
            sample.reading = self.as_of - sample.began - sample.behind_others
        for later in self.samples[position + 1 :]:
            if not later.has_output:
                later.behind_others = self.as_of - later.began
        return sum(each.work.uncached for each in self.samples if not each.has_output)

    def end(self, sample: Sample, is_complete: bool) -> tuple[float, float]:
        """The prompt tokens that came after it, and how many requests ran beside it on average."""
        del self.samples[older := self.samples.index(sample)]
        self._overtaken = max(older * is_complete, _OVERTAKEN_KEPT * self._overtaken)
        (given, occupancy) = sample.totals_before
        seconds = self.as_of - sample.began
        others = (self._occupancy - occupancy) / seconds - 1 if seconds else 0
        return self._given - given, max(others, 0)

    def queued_among(self, others: int) -> float:
        """How many of them one more may have to wait for. What is overtaken ran alongside."""
        return max(others - self._overtaken, 0)


class BackendStats:
    """All that is known of one backend. It has several workloads if it runs each model apart."""

    def __init__(self) -> None:
        self.target_stats: dict[tuple[str, str], TargetStats] = {}  # by server and model
        self.workloads: dict[str, Workload] = defaultdict(Workload)  # by `Target.own_server`

    @property
    def is_idle(self) -> bool:
        return not any(each.samples for each in self.workloads.values())

    def changed(self) -> None:
        for stats in self.target_stats.values():
            stats.snapshot = None
