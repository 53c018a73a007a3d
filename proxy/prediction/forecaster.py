"""Keeps a profile of every target, and gives one request's forecast over all of a model's."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from proxy.chat.prefixes import Prefixes, size_at
from proxy.fleet.backend import Backend, Phase
from proxy.fleet.catalog import Model, Target
from proxy.fleet.health import State
from proxy.gpus.monitor import GpuMonitor
from proxy.prediction.load_snapshot import Outlook, Prediction, Standing, time_until, totals_on
from proxy.prediction.model_stats import MOST_TOKENS, Habits
from proxy.prediction.prefix_cache import (
    Cache,
    PrefixIndex,
    Strand,
    Stretch,
    continues,
    goes_on_from,
)
from proxy.prediction.speeds import Rates, Work
from proxy.prediction.target_stats import FIRST_RETRIAL, Outcome, Profile, Visit
from proxy.prediction.workload import Workload

# Stands in for the slots of a server that reports none, only to compare loads.
_NOMINAL_SLOTS = 4
_GUESSED_RATES = Rates()
_STILL_THERE = 0.5  # of the requests that one more would slow down, the rest ending first


@dataclass(slots=True)
class Forecast:
    """One request on each of its model's targets, by position, at one moment."""

    model: Model
    habits: Habits
    prefixes: Prefixes
    limit: int | None
    tokens_per_byte: float
    output: float  # likely tokens
    now: float
    profiles: list[Profile]
    outlooks: list[Outlook]
    matches: dict[Cache, tuple[Stretch, ...]]

    def totals(self) -> list[float]:
        size, now, matches = self.prefixes.size, self.now, self._heeded_matches()
        ratio, output = self.tokens_per_byte, self.output
        unmatched: Literal[0] | None = 0 if self.model.settings.affinity else None
        totals = totals_on(self.outlooks, size, unmatched, ratio, output, now)
        for position, profile in enumerate(self.profiles) if matches else ():
            if stretches := matches.get(profile.cache):
                cached, outlook = profile.cache.expected_bytes(stretches), self.outlooks[position]
                totals[position] = sum(outlook.predict(size, cached, ratio, output, now))
        return totals

    def on(self, position: int, cached: float | None = None) -> Prediction:
        if not self.model.settings.affinity:
            cached = None
        elif cached is None:
            cached = self.cached_bytes(position)
        outlook, size = self.outlooks[position], self.prefixes.size
        return Prediction(
            *outlook.predict(size, cached, self.tokens_per_byte, self.output, self.now)
        )

    def cached_bytes(self, position: int) -> float:
        cache = self.profiles[position].cache
        return cache.expected_bytes(self._heeded_matches().get(cache, ()))

    def own_position(self) -> int | None:
        """Where the prompt that this one goes on from was sent last, by its text alone."""
        latest = [found[-1] for found in self.matches.values()]
        own = [each for each in latest if goes_on_from(self.prefixes, each)]
        if own:
            cache = max(own, key=lambda each: (each.end, each.strand.last_used)).strand.cache
            return next((n for n, each in enumerate(self.profiles) if each.cache is cache), None)
        return None

    def _heeded_matches(self) -> dict[Cache, tuple[Stretch, ...]]:
        return self.matches if self.model.settings.affinity else {}


class Forecaster:
    def __init__(self, gpus: GpuMonitor) -> None:
        self._gpus = gpus
        self._readings: object = None
        self._turns = itertools.count(1)
        self._profiles: dict[Model, list[Profile]] = {}
        self.index = PrefixIndex()
        self.habits: dict[str, Habits] = defaultdict(Habits)  # by model
        self.workloads: dict[Backend, Workload] = defaultdict(Workload)

    def follow(self) -> None:
        """There is a new catalog."""
        self._profiles.clear()
        for backend, workload in list(self.workloads.items()):
            workload.changed()
            for key in list(workload.profiles):
                if backend.removed or key[0] != backend.settings.server_digest:
                    self.index.keep_latest(workload.profiles.pop(key).cache, 0)
            if backend.removed and not workload.visits:
                del self.workloads[backend]

    def backends_changed(self, backends: Iterable[Backend]) -> None:
        for backend in backends:
            if (workload := self.workloads.get(backend)) is None:
                continue
            workload.changed()
            for (_, model), profile in workload.profiles.items():
                if backend.state is State.DOWN:  # it may come back with other settings
                    profile.retrial = FIRST_RETRIAL
                if not workload.visits and _has_lost_its_cache(backend, model):
                    saved = backend.settings.saves_cache and (backend.slots or math.inf)
                    self.index.keep_latest(
                        profile.cache, int(min(saved, len(profile.cache.strands)))
                    )

    def profile(self, backend: Backend, upstream_name: str) -> Profile:
        profiles, key = (
            self.workloads[backend].profiles,
            (backend.settings.server_digest, upstream_name),
        )
        return profiles.get(key) or profiles.setdefault(key, Profile())

    def profiles_on(self, backend: Backend) -> dict[str, Profile]:
        """By upstream name."""
        profiles, digest = self.workloads[backend].profiles, backend.settings.server_digest
        return {name: profile for (server, name), profile in profiles.items() if server == digest}

    def forecast(self, model: Model, prefixes: Prefixes, limit: int | None, now: float) -> Forecast:
        if (readings := self._gpus.last_readings) != self._readings:
            self._readings = readings
            for workload in self.workloads.values():
                workload.changed()
        habits, profiles = self.habits[model.name], self._profiles.get(model)
        if profiles is None:
            profiles = [self.profile(t.backend, t.upstream_name) for t in model.targets]
            self._profiles[model] = profiles
            for target, profile in zip(model.targets, profiles, strict=True):
                if target.backend.slots:
                    profile.cache.presume(target.backend.slots)
        outlooks = [
            profile.outlook or self._look(model.targets[position], profile, habits, now)
            for position, profile in enumerate(profiles)
        ]
        matches, limit = self.index.find(prefixes), limit and min(limit, MOST_TOKENS)
        likely = habits.tokens_per_byte.value, habits.likely_output(limit)
        return Forecast(model, habits, prefixes, limit, *likely, now, profiles, outlooks, matches)

    def begin(self, forecast: Forecast, position: int, *, is_trial: bool) -> Visit:
        target, profile = forecast.model.targets[position], forecast.profiles[position]
        habits, prefixes, now = forecast.habits, forecast.prefixes, forecast.now
        workload = self.workloads[target.backend]
        stretches = forecast.matches.get(profile.cache, ())
        cached = profile.cache.expected_bytes(stretches)
        if forecast.outlooks[position].load == math.inf:  # it is up, though its probe is not over
            forecast.outlooks[position] = self._look(target, profile, habits, now)
        prediction = forecast.on(position, cached)
        workload.advance(now)
        workload.reckon_backlog(_rates(profile, habits).per_prompt_token)
        uncached = (prefixes.size - cached) * forecast.tokens_per_byte
        ahead = workload.queued_among(_others_on(target.backend))
        queue = ahead * habits.any_output * (habits.rates is not None)
        visit = Visit(
            *(profile, habits, prefixes, forecast.limit, stretches),
            strand=Strand(profile.cache, prefixes.marks, math.inf),
            began=now,
            predicted=prediction.load + prediction.prefill + prediction.decode,
            was_guessed=habits.rates is None,
            is_trial=is_trial,
            had_to_load=not target.facts.loaded,
            work=Work(uncached, forecast.output, workload.backlog, queue),
        )
        self._note_return(forecast, profile.cache)
        self.index.add(visit.strand)
        workload.begin(visit)
        workload.last_picked = next(self._turns)
        profile.trials_left -= profile.trials_left > 0
        profile.served_elsewhere = habits.seconds_served
        return visit

    def end(self, backend: Backend, visit: Visit, outcome: Outcome | None, now: float) -> None:
        workload, strand = self.workloads[backend], visit.strand
        workload.advance(now)
        later_prompts, others = workload.end(visit, bool(outcome and outcome.is_complete))
        workload.reckon_backlog(_rates(visit.profile, visit.habits).per_prompt_token, later_prompts)
        read_meanwhile = later_prompts - workload.backlog
        strand.last_used, strand.returning = now, visit.habits.returning.value
        strand.wanted_until = now + visit.habits.longest_gap
        if outcome is None:
            self.index.remove(strand)
            for stretch in reversed(visit.stretches):  # it had taken their place
                self.index.remove(stretch.strand)
                self.index.add(stretch.strand)
        else:
            others += backend.others_load.running + backend.others_load.waiting
            visit.profile.learn(visit, outcome, read_meanwhile, others)
        workload.reckon_backlog(_rates(visit.profile, visit.habits).per_prompt_token, later_prompts)
        visit.stretches = ()

    def note_prompt(self, target: Target, marks: tuple[int, ...], now: float) -> None:
        """One that it was sent by another replica."""
        cache = self.profile(target.backend, target.upstream_name).cache
        latest = Prefixes(size_at(marks[-1]) if marks else 0, marks)
        for holder, (*_, stretch) in self.index.find(latest).items():
            if stretch.end == stretch.strand.size:  # an earlier turn, as this replica saw it
                stretch.strand.wanted_until = 0
                if holder is cache:
                    self.index.remove(stretch.strand)
        self.index.add(Strand(cache, marks, now, wanted_until=now))

    def _note_return(self, forecast: Forecast, picked: Cache) -> None:
        """A conversation's earlier prompt is replaced where it goes on, and unwanted elsewhere."""
        habits, prefixes, earlier = forecast.habits, forecast.prefixes, None
        for cache, (*_, stretch) in forecast.matches.items():
            if 2 * stretch.end >= stretch.strand.size:
                earlier = max(earlier or 0, stretch.strand.last_used)
            if continues(prefixes, stretch):
                stretch.strand.wanted_until = 0
                if cache is picked:
                    self.index.remove(stretch.strand)
        habits.returning.add(earlier is not None)
        if earlier is not None and earlier <= forecast.now:
            habits.gap.add(forecast.now - earlier)

    def _look(self, target: Target, profile: Profile, habits: Habits, now: float) -> Outlook:
        backend, rates = target.backend, _rates(profile, habits)
        workload, foreign, slots = self.workloads[backend], backend.others_load, backend.slots
        is_full, cards = not target.has_free_slot, target.cards
        requests = backend.requests.in_use + foreign.running + foreign.waiting
        others = _others_on(backend)
        free = self._gpus.free_on_tightest(cards) if cards else None
        standing = Standing(
            is_full,
            not target.facts.loaded,
            max(requests / (slots or _NOMINAL_SLOTS), round(foreign.kv_used, 1)),
            1 if free is None else -free,
            workload.last_picked,
            backend.state is not State.UP or not backend.enabled,
        )
        queue = workload.queued_among(others) * habits.any_output
        per_output_token = rates.per_output_token + rates.per_crowded_token * others
        is_idle = not (standing.load or standing.is_unloaded or standing.is_away)
        outlook = Outlook(
            standing,
            workload.last_picked if is_idle else math.inf,
            _frees_at(workload, now, _half_a_reply(rates, habits)) if is_full else 0,
            *_loading(target, profile, now),
            rates.per_request + rates.per_queued_token * queue,
            rates.per_prompt_token,
            per_output_token,
            workload.as_of + workload.backlog * rates.per_prompt_token,
            rates.per_foreign_token / rates.per_prompt_token,
            rates.per_foreign_token * others * _STILL_THERE,
            rates.per_crowded_token * others * _STILL_THERE,
            *profile.cache.at_stake(now),
        )
        if profile.speeds.is_measured:  # else its rates are borrowed, and change without notice
            profile.outlook = outlook
        return outlook


def _rates(profile: Profile, habits: Habits) -> Rates:
    return profile.speeds.rates if profile.speeds.is_measured else habits.rates or _GUESSED_RATES


def _others_on(backend: Backend) -> int:
    """How many requests one more would run beside."""
    ours = backend.requests.in_use
    ours = min(ours, backend.slots - 1) if backend.slots else ours
    return ours + backend.others_load.running + backend.others_load.waiting


def _half_a_reply(rates: Rates, habits: Habits) -> float:
    return (rates.per_request + rates.per_output_token * habits.any_output) / 2


def _frees_at(workload: Workload, now: float, if_all_are_elsewhere: float) -> float:
    """One reply that runs long must not hide another that is about to end."""
    dues = map(_due, workload.visits)
    return min(dues, key=lambda due: time_until(due, now), default=now + if_all_are_elsewhere)


def _due(visit: Visit) -> float:
    if visit.was_guessed:  # any reply since then has told more
        work = visit.work._replace(output=visit.habits.likely_output(visit.limit))
        return visit.began + sum(_rates(visit.profile, visit.habits).seconds(work))
    return visit.began + visit.predicted


def _has_lost_its_cache(backend: Backend, model: str) -> bool:
    if backend.state is State.UP:
        return not backend.facts_of(model).loaded
    return backend.state is not State.UNPROBED and backend.phase is not Phase.FALLING_ASLEEP


def _loading(target: Target, profile: Profile, now: float) -> tuple[float, float]:
    """When a start that is under way should end, or else how long a load would take."""
    backend = target.backend
    if not backend.enabled:
        return 0, math.inf
    if backend.state is State.UP:
        return 0, 0 if target.facts.loaded else profile.load.value
    is_a_waking = backend.state is State.ASLEEP or backend.phase is Phase.WAKING
    seconds = backend.wake_seconds or profile.load.value if is_a_waking else backend.load_seconds
    if seconds and backend.phase in (Phase.STARTING, Phase.WAKING):
        return backend.phase_began + seconds, 0
    return 0, seconds if seconds and backend.state in (State.STOPPED, State.ASLEEP) else math.inf
