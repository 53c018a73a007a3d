"""What is known of one model on one backend, and how a finished request adds to that."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from proxy.chat.prefixes import Prefixes
from proxy.prediction.average import Average
from proxy.prediction.cache_room import Lookup
from proxy.prediction.load_snapshot import LoadSnapshot
from proxy.prediction.model_stats import ModelStats
from proxy.prediction.prefix_cache import CachedPrompt, PrefixCache, PrefixMatch
from proxy.prediction.speeds import Rates, Speeds, Work

_GUESSED_LOAD = 5.0
_SHORTEST_LOAD = 0.25
# Fewer tokens tell nothing, since engines cache by the block and templates differ at their ends.
_SMALLEST_SAMPLE = 64
# A hit is told from a miss by time only if they are this far apart, as a factor and in seconds.
_CLEAR_FACTOR = 1.3
_CLEAR_SECONDS = 0.03
FIRST_RETRIAL = 8
_LAST_RETRIAL = 48
# A match is known only to within a step of the hashes. That can be more than a turn adds, so the
# many short turns of a long conversation would make its engine seem to read very fast.
_UNSURE_SHARE = 1 / 4
_NEARLY_ALL = 0.85


class Outcome(NamedTuple):
    """What the first attempt on a lease showed of its backend."""

    seconds: float
    is_complete: bool = True
    prompt: int = 0  # It is 0 where the engine did not report its tokens.
    cached: int | None = None
    output: int = 0
    decoding: float | None = None  # the seconds that went on the output, if known


@dataclass(eq=False, slots=True)
class Sample:
    """One request on one backend, as things looked when it began."""

    stats: "TargetStats"
    model_stats: ModelStats
    prefixes: Prefixes
    limit: int | None
    matched: tuple[PrefixMatch, ...]  # what the cache was thought to hold
    entry: CachedPrompt
    began: float
    predicted: float  # seconds
    was_guessed: bool
    is_trial: bool
    had_to_load: bool
    work: Work  # This is the work that was expected.
    # These are the totals of its backend's workload when it began.
    totals_before: tuple[float, float] = (0, 0)
    has_output: bool = False
    behind_others: float = 0.0  # The prompts before it were seen to take this long.
    reading: float | None = None  # In a stream, its own prompt was seen to take this long.

    def output_after(self, seconds: float) -> float:
        """How many tokens it has probably written by then."""
        speeds = self.stats.speeds
        rates = speeds.rates if speeds.is_measured else self.model_stats.rates or Rates()
        reading, _ = rates.seconds(self.work)
        return max(seconds - reading, 0) / rates.per_output_token


@dataclass(eq=False)
class TargetStats:
    speeds: Speeds = field(default_factory=Speeds)
    cache: PrefixCache = field(default_factory=PrefixCache)
    load: Average = field(default_factory=lambda: Average(_GUESSED_LOAD, 4))
    reports_cache: bool = False
    trials_left: int = 2  # It gets these trials for as long as it has no figures.
    # It is tried again once the others have served this many times as long as that would cost.
    retrial: int = FIRST_RETRIAL
    served_elsewhere: float = 0.0  # the model's `seconds_served` when it was last picked
    snapshot: LoadSnapshot | None = None  # It is kept until something changes.

    def learn(self, sample: Sample, outcome: Outcome, later_prompts: float, others: float) -> None:
        model_stats = sample.model_stats
        size = sample.prefixes.size
        if not outcome.is_complete:
            if outcome.seconds < 2 * sample.predicted or not outcome.output:
                # A broken reply teaches something only if it shows the backend to be at least this
                # slow.
                return
            outcome = outcome._replace(prompt=0, cached=None)
        else:
            model_stats.note_reply(size, outcome.prompt, sample.limit, outcome.output)
        model_stats.seconds_served += outcome.seconds
        self.served_elsewhere = model_stats.seconds_served
        prompt = outcome.prompt or size * model_stats.tokens_per_byte.value
        work = Work(prompt, outcome.output, *sample.work[2:4], later_prompts, others)
        if sample.reading is not None and sample.behind_others and outcome.decoding:
            work = work._replace(backlog=0)
            outcome = outcome._replace(seconds=sample.reading + outcome.decoding)
        if not self.speeds.is_measured and model_stats.rates:
            self.speeds.rates = self.speeds.guess = model_stats.rates
        if sample.had_to_load:
            if (excess := outcome.seconds - sum(self.speeds.rates.seconds(work))) > _SHORTEST_LOAD:
                self.load.add(excess)
            return
        if sample.is_trial and self.speeds.is_settled:
            self.retrial = min(2 * self.retrial, _LAST_RETRIAL)
            self.speeds.doubt()
        cached = self._cached_tokens(sample, outcome, work, prompt / max(size, 1))
        if self.speeds.takes_a_sample(sample.began + outcome.seconds):
            work = work._replace(uncached=max(prompt - cached, 0))
            unsure = 0 if self.reports_cache else _UNSURE_SHARE * cached
            self.speeds.learn(work, outcome.seconds, outcome.decoding, unsure)
        model_stats.rates = self.speeds.rates
        model_stats.has_a_tight_cache |= self.cache.room.bytes is not None

    def _cached_tokens(
        self, sample: Sample, outcome: Outcome, work: Work, per_byte: float
    ) -> float:
        """Returns how many tokens were cached.

        The cache learns from that, unless it is only a guess.
        """
        # Some engines report 0 whatever they keep.
        self.reports_cache = self.reports_cache or bool(outcome.cached)
        cached: float | None = (outcome.cached or 0) if self.reports_cache else None
        if not sample.matched:
            return cached or 0
        if cached is None:
            amounts = [0, *(match.end * per_byte for match in sample.matched)]
            cached = self._told_by_time(sample, amounts, outcome, work)
        if cached is None:
            return self.cache.expected_bytes(sample.matched) * per_byte
        start = 0.0
        for size, entry, depth, later in sample.matched:
            end = size * per_byte
            # A slot that is in use lends its prompt to no other.
            if end - start >= _SMALLEST_SAMPLE and entry.last_used <= sample.began:
                # Fitting the room is dear, and matters only for prompts that take time to read.
                if (end - start) * self.speeds.rates.per_prompt_token > _CLEAR_SECONDS:
                    kept = _rounded((cached - start) / (end - start))
                    part = later + start / per_byte, (end - start) / per_byte
                    self.cache.room.learn(Lookup(*part, kept, self.cache.chance_at(depth)))
                self.cache.learn(depth, 1 if cached >= (start + end) / 2 else 0)
            start = end
        return cached

    def _told_by_time(
        self, sample: Sample, amounts: list[float], outcome: Outcome, work: Work
    ) -> float | None:
        def seconds_with(cached: float) -> float:
            prefill, decode = self.speeds.rates.seconds(
                work._replace(uncached=work.uncached - cached)
            )
            return prefill if outcome.decoding else prefill + decode

        if not self.speeds.is_measured:
            return None
        miss = seconds_with(0)
        hit = seconds_with(amounts[-1])
        # What other requests cost it is only an estimate, which must not decide the matter.
        foreign = work.backlog + (0 if outcome.decoding else work.later_prompts)
        unsure = self.speeds.rates.per_foreign_token * foreign / 2
        if miss < _CLEAR_FACTOR * hit + unsure + _CLEAR_SECONDS:
            return None
        seconds = outcome.seconds - (outcome.decoding or 0)
        if sample.reading is not None and outcome.decoding:  # A part may have been kept.
            return amounts[-1] * _rounded((miss - seconds) / (miss - hit))
        return min(amounts, key=lambda cached: math.fabs(seconds - seconds_with(cached)))


def _rounded(share: float) -> float:
    return 1 if share > _NEARLY_ALL else 0 if share < 1 - _NEARLY_ALL else share
