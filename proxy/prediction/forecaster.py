"""Keeps the statistics of every target, and gives one request's forecast over all of a model's."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Literal

from proxy.chat.prefixes import Prefixes, size_at
from proxy.fleet.backend import Backend
from proxy.fleet.catalog import Model, Target
from proxy.fleet.health import State
from proxy.fleet.lifecycle import Phase
from proxy.gpus.monitor import GpuMonitor
from proxy.prediction.crowding import Arrival, next_turnover
from proxy.prediction.load_snapshot import LoadSnapshot, Prediction, TieBreak, time_until, totals_on
from proxy.prediction.model_stats import MOST_TOKENS, ModelStats
from proxy.prediction.prefix_cache import (
    CachedPrompt,
    PrefixCache,
    PrefixIndex,
    PrefixMatch,
    continues,
    goes_on_from,
)
from proxy.prediction.speeds import Rates, Work
from proxy.prediction.target_stats import FIRST_RETRIAL, Outcome, Sample, TargetStats
from proxy.prediction.workload import BackendStats, Workload

# Stands in for the slots of a server that reports none, only to compare loads.
_NOMINAL_SLOTS = 4
_GUESSED_RATES = Rates()
_GUESSED_WAKING = 30.0  # A machine that has never been woken is taken to need so many seconds.
# This share of the requests that one more would slow down is still running by then.
_STILL_THERE = 0.5


@dataclass(slots=True)
class Forecast:
    """One request on each of its model's targets, by position, at one moment."""

    model: Model
    model_stats: ModelStats
    prefixes: Prefixes
    limit: int | None
    tokens_per_byte: float
    output: float  # likely tokens
    now: float
    target_stats: list[TargetStats]
    snapshots: list[LoadSnapshot]
    matches: dict[PrefixCache, tuple[PrefixMatch, ...]]
    _typical: float | None = None

    def totals(self) -> list[float]:
        size = self.prefixes.size
        now = self.now
        matches = self._heeded_matches()
        ratio = self.tokens_per_byte
        output = self.output
        unmatched: Literal[0] | None = 0 if self.model.settings.affinity else None
        totals = totals_on(self.snapshots, size, unmatched, ratio, output, now)
        if not matches:
            return totals
        for position, stats in enumerate(self.target_stats):
            if matched := matches.get(stats.cache):
                cached = stats.cache.expected_bytes(matched)
                snapshot = self.snapshots[position]
                totals[position] = sum(snapshot.predict(size, cached, ratio, output, now))
        return totals

    def on(self, position: int, cached: float | None = None) -> Prediction:
        if not self.model.settings.affinity:
            cached = None
        elif cached is None:
            cached = self.cached_bytes(position)
        snapshot = self.snapshots[position]
        size = self.prefixes.size
        return Prediction(
            *snapshot.predict(size, cached, self.tokens_per_byte, self.output, self.now)
        )

    def cached_bytes(self, position: int) -> float:
        cache = self.target_stats[position].cache
        return cache.expected_bytes(self._heeded_matches().get(cache, ()))

    def arrival(self, position: int, priority: int) -> Arrival:
        snapshot = self.snapshots[position]
        matched = self.matches.get(self.target_stats[position].cache, ())
        is_own = matched and continues(self.prefixes, matched[-1])
        return Arrival(
            self.prefixes.size,
            self.cached_bytes(position),
            matched[-1].entry if is_own else None,
            priority,
            snapshot.per_prompt_token * self.tokens_per_byte,
            self.model_stats.usual_gap + snapshot.per_output_token * self.output,
            self.model.targets[position].in_use > 0,
            self._typical_prompt_token() * self.tokens_per_byte,
        )

    def _typical_prompt_token(self) -> float:
        if self._typical is None:
            ready = [each for each in self.snapshots if not each.tie_break.is_unavailable]
            self._typical = geometric_mean(s.per_prompt_token for s in ready or self.snapshots)
        return self._typical

    def own_position(self) -> int | None:
        """Where the prompt that this one goes on from was sent last, by its text alone."""
        latest = [found[-1] for found in self.matches.values()]
        own = [each for each in latest if goes_on_from(self.prefixes, each)]
        if own:
            cache = max(own, key=lambda each: (each.end, each.entry.last_used)).entry.cache
            return next(
                (n for n, each in enumerate(self.target_stats) if each.cache is cache), None
            )
        return None

    def _heeded_matches(self) -> dict[PrefixCache, tuple[PrefixMatch, ...]]:
        return self.matches if self.model.settings.affinity else {}


class Forecaster:
    """Owns all that is known of speeds, caches and workloads. Only the scheduler feeds it.

    It does no I/O and is told the time, and it picks nothing.
    """

    def __init__(self, gpus: GpuMonitor) -> None:
        self._gpus = gpus
        self._readings: object = None
        self._turns = itertools.count(1)
        self._target_stats: dict[Model, list[TargetStats]] = {}
        self.index = PrefixIndex()
        self.model_stats: dict[str, ModelStats] = defaultdict(ModelStats)  # by model
        self.backends: dict[Backend, BackendStats] = defaultdict(BackendStats)

    def follow(self) -> None:
        """There is a new catalog."""
        self._target_stats.clear()
        for backend, known in list(self.backends.items()):
            known.changed()
            for key in list(known.target_stats):
                if backend.removed or key[0] != backend.settings.server_digest:
                    self.index.keep_latest(known.target_stats.pop(key).cache, 0)
            if backend.removed and known.is_idle:
                del self.backends[backend]

    def backends_changed(self, backends: Iterable[Backend]) -> None:
        for backend in backends:
            if (known := self.backends.get(backend)) is None:
                continue
            known.changed()
            for (_, model), stats in known.target_stats.items():
                if backend.state is State.DOWN:  # It may come back with other settings.
                    stats.retrial = FIRST_RETRIAL
                    stats.cache.forget_its_room()
                workload = known.workloads[model if backend.facts.has_slots_by_model else ""]
                if not workload.samples and _has_lost_its_cache(backend, model):
                    saved = backend.settings.saves_cache and (backend.slots or math.inf)
                    self.index.keep_latest(stats.cache, int(min(saved, len(stats.cache.entries))))

    def stats(self, backend: Backend, upstream_name: str) -> TargetStats:
        target_stats = self.backends[backend].target_stats
        key = (backend.settings.server_digest, upstream_name)
        return target_stats.get(key) or target_stats.setdefault(key, TargetStats())

    def stats_on(self, backend: Backend) -> dict[str, TargetStats]:
        """Returns the backend's statistics by each model's upstream name."""
        target_stats = self.backends[backend].target_stats
        digest = backend.settings.server_digest
        return {name: stats for (server, name), stats in target_stats.items() if server == digest}

    def forecast(self, model: Model, prefixes: Prefixes, limit: int | None, now: float) -> Forecast:
        if (readings := self._gpus.last_readings) != self._readings:
            self._readings = readings
            for known in self.backends.values():
                known.changed()
        model_stats = self.model_stats[model.name]
        target_stats = self._target_stats.get(model)
        if target_stats is None:
            target_stats = [self.stats(t.backend, t.served_name) for t in model.targets]
            self._target_stats[model] = target_stats
            for target, stats in zip(model.targets, target_stats, strict=True):
                if target.slots:
                    stats.cache.presume(target.slots)
        snapshots = [
            stats.snapshot or self._snapshot_of(model.targets[position], stats, model_stats, now)
            for position, stats in enumerate(target_stats)
        ]
        matches = self.index.find(prefixes)
        limit = limit and min(limit, MOST_TOKENS)
        likely = model_stats.tokens_per_byte.value, model_stats.likely_output(limit)
        return Forecast(
            model, model_stats, prefixes, limit, *likely, now, target_stats, snapshots, matches
        )

    def load_seconds(self, target: Target, now: float) -> float:
        """How long a request would wait for its model to load. It is infinite if unknown."""
        ends_at, seconds = _loading(target, self.stats(target.backend, target.served_name), now)
        return time_until(ends_at, now) if ends_at else seconds

    def _workload_at(self, target: Target, now: float) -> Workload:
        """The caller is about to change it."""
        known = self.backends[target.backend]
        known.changed()
        workload = known.workloads[target.own_server]
        workload.advance(now)
        return workload

    def begin(
        self, forecast: Forecast, position: int, *, is_trial: bool, priority: int, waited: float
    ) -> Sample:
        target = forecast.model.targets[position]
        stats = forecast.target_stats[position]
        model_stats = forecast.model_stats
        prefixes = forecast.prefixes
        now = forecast.now
        matched = forecast.matches.get(stats.cache, ())
        cached = stats.cache.expected_bytes(matched)
        if forecast.snapshots[position].load == math.inf:  # It is up, though its probe is not over.
            forecast.snapshots[position] = self._snapshot_of(target, stats, model_stats, now)
        prediction = forecast.on(position, cached)
        workload = self._workload_at(target, now)
        workload.reckon_backlog(_rates(stats, model_stats).per_prompt_token)
        uncached = (prefixes.size - cached) * forecast.tokens_per_byte
        ahead = workload.queued_among(_others_on(target))
        queue = ahead * model_stats.any_output * (model_stats.rates is not None)
        sample = Sample(
            stats,
            model_stats,
            prefixes,
            forecast.limit,
            matched,
            entry=CachedPrompt(
                stats.cache, prefixes.hashes, math.inf, opening=prefixes.opening, priority=priority
            ),
            began=now,
            predicted=prediction.load + prediction.prefill + prediction.decode,
            was_guessed=model_stats.rates is None,
            is_trial=is_trial,
            had_to_load=not target.facts.loaded,
            work=Work(uncached, forecast.output, workload.backlog, queue),
        )
        if stats.cache.room.bytes:
            arrival = forecast.arrival(position, priority)
            stats.cache.next_turnover = next_turnover(stats.cache, arrival, now)
        self._note_return(forecast, stats.cache, now - waited)
        self.index.add(sample.entry)
        workload.begin(sample)
        workload.last_picked = next(self._turns)
        stats.trials_left -= stats.trials_left > 0
        stats.served_elsewhere = model_stats.seconds_served
        return sample

    def note_first_token(self, target: Target, sample: Sample, now: float) -> None:
        workload = self._workload_at(target, now)
        unread = workload.first_token(sample)
        workload.reckon_backlog(_rates(sample.stats, sample.model_stats).per_prompt_token, unread)

    def end(self, target: Target, sample: Sample, outcome: Outcome | None, now: float) -> None:
        workload = self._workload_at(target, now)
        entry = sample.entry
        later_prompts, others = workload.end(sample, bool(outcome and outcome.is_complete))
        rates = _rates(sample.stats, sample.model_stats)
        workload.reckon_backlog(rates.per_prompt_token, later_prompts)
        read_meanwhile = later_prompts - workload.backlog
        entry.last_used = now
        entry.returning = sample.model_stats.returning.value
        entry.wanted_until = now + sample.model_stats.longest_gap
        if outcome is None:
            self.index.remove(entry)
            for match in reversed(sample.matched):  # It had taken their place.
                self.index.remove(match.entry)
                self.index.add(match.entry)
        else:
            foreign = target.others_load
            others += foreign.running + foreign.waiting
            sample.stats.learn(sample, outcome, read_meanwhile, others)
        if (learned := _rates(sample.stats, sample.model_stats)) is not rates:
            workload.reckon_backlog(learned.per_prompt_token, later_prompts)
        sample.matched = ()

    def note_prompt(self, target: Target, hashes: tuple[int, ...], now: float) -> None:
        """Notes a prompt that another replica has sent to this target."""
        cache = self.stats(target.backend, target.served_name).cache
        latest = Prefixes(size_at(hashes[-1]) if hashes else 0, hashes)
        for holder, (*_, match) in self.index.find(latest).items():
            if match.end == match.entry.size:  # This is an earlier turn, as this replica saw it.
                match.entry.wanted_until = 0
                if holder is cache:
                    self.index.remove(match.entry)
        self.index.add(CachedPrompt(cache, hashes, now, wanted_until=now))

    def _note_return(self, forecast: Forecast, picked: PrefixCache, arrived: float) -> None:
        """A conversation's earlier prompt is replaced where it goes on, and unwanted elsewhere."""
        model_stats = forecast.model_stats
        prefixes = forecast.prefixes
        earlier = None
        for cache, (*_, match) in forecast.matches.items():
            if 2 * match.end >= match.entry.size:
                earlier = max(earlier or 0, match.entry.last_used)
            if continues(prefixes, match):
                match.entry.wanted_until = 0
                if cache is picked:
                    self.index.remove(match.entry)
        model_stats.returning.add(earlier is not None)
        if earlier is not None and earlier <= arrived:
            model_stats.note_gap(arrived - earlier)

    def _snapshot_of(
        self, target: Target, stats: TargetStats, model_stats: ModelStats, now: float
    ) -> LoadSnapshot:
        backend = target.backend
        rates = _rates(stats, model_stats)
        workload = self.backends[backend].workloads[target.own_server]
        foreign = target.others_load
        slots = target.slots
        requests = target.in_use + foreign.running + foreign.waiting
        others = _others_on(target)
        free = target.free_vram(self._gpus)
        frees_at = 0.0
        if not target.has_free_slot:
            frees_at = _frees_at(workload, now, _half_a_reply(rates, model_stats))
        if target.engine.is_turnout and slots and requests >= max(slots, target.in_use + 1):
            # The machine's own users have the slots, and it would queue the request behind them.
            turns = 1 + 2 * (requests - max(slots, target.in_use)) / slots
            frees_at = max(frees_at, now + turns * _half_a_reply(rates, model_stats))
        tie_break = TieBreak(
            # Nothing shows yet that waking a machine would be quicker than waiting.
            bool(frees_at) or (backend.is_away and model_stats.rates is None),
            not target.facts.loaded or backend.is_away,
            max(requests / (slots or _NOMINAL_SLOTS), round(foreign.kv_used, 1)),
            1 if free is None else -free,
            workload.last_picked,
            backend.state is not State.UP or not backend.enabled,
        )
        queue = workload.queued_among(others) * model_stats.any_output
        per_output_token = rates.per_output_token + rates.per_crowded_token * others
        is_idle = not (tie_break.load or tie_break.is_unloaded or tie_break.is_unavailable)
        snapshot = LoadSnapshot(
            tie_break,
            workload.last_picked if is_idle else math.inf,
            frees_at,
            *_loading(target, stats, now),
            rates.per_request + rates.per_queued_token * queue,
            rates.per_prompt_token,
            per_output_token,
            workload.as_of + workload.backlog * rates.per_prompt_token,
            rates.per_foreign_token / rates.per_prompt_token,
            rates.per_foreign_token * others * _STILL_THERE,
            rates.per_crowded_token * others * _STILL_THERE,
            *stats.cache.at_stake(now),
        )
        if stats.speeds.is_measured:  # Otherwise its rates are borrowed, and change without notice.
            stats.snapshot = snapshot
        return snapshot


def _rates(stats: TargetStats, model_stats: ModelStats) -> Rates:
    return stats.speeds.rates if stats.speeds.is_measured else model_stats.rates or _GUESSED_RATES


def _others_on(target: Target) -> int:
    """How many requests one more would run beside."""
    slots = target.slots
    foreign = target.others_load
    if slots and target.engine.is_turnout:  # Its queue is known, and is not in the engine.
        return min(target.in_use + foreign.running, slots - 1)
    ours = min(target.in_use, slots - 1) if slots else target.in_use
    return ours + foreign.running + foreign.waiting


def _half_a_reply(rates: Rates, model_stats: ModelStats) -> float:
    return (rates.per_request + rates.per_output_token * model_stats.any_output) / 2


def _frees_at(workload: Workload, now: float, if_all_are_elsewhere: float) -> float:
    """One reply that runs long must not hide another that is about to end."""
    dues = map(_due, workload.samples)
    return min(dues, key=lambda due: time_until(due, now), default=now + if_all_are_elsewhere)


def _due(sample: Sample) -> float:
    if sample.was_guessed:  # Any reply since then has told more.
        work = sample.work._replace(output=sample.model_stats.likely_output(sample.limit))
        return sample.began + sum(_rates(sample.stats, sample.model_stats).seconds(work))
    return sample.began + sample.predicted


def _has_lost_its_cache(backend: Backend, model: str) -> bool:
    if backend.state is State.UP:
        return not backend.facts_of(model).loaded
    return backend.state is not State.UNPROBED and backend.phase is not Phase.FALLING_ASLEEP


def _self_loading(target: Target, stats: TargetStats) -> float:
    if target.facts.loaded:
        return 0
    offer = target.offer
    return (offer.load_seconds if offer else None) or stats.load.value


def _loading(target: Target, stats: TargetStats, now: float) -> tuple[float, float]:
    """When a start that is under way should end, or else how long a load would take."""
    backend = target.backend
    if not backend.enabled:
        return 0, math.inf
    if backend.state is State.UP:
        return 0, _self_loading(target, stats)
    is_a_waking = backend.state is State.ASLEEP or backend.phase is Phase.WAKING
    measured = backend.lifecycle.measurements
    seconds = measured.wake_seconds or stats.load.value if is_a_waking else measured.load_seconds
    if backend.is_away:
        seconds = (measured.wake_seconds or _GUESSED_WAKING) + _self_loading(target, stats)
    if seconds and backend.phase in (Phase.STARTING, Phase.WAKING):
        return backend.lifecycle.phase_began + seconds, 0
    return 0, seconds if seconds and backend.state in (State.STOPPED, State.ASLEEP) else math.inf
