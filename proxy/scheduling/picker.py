"""How a waiter sees its targets at one moment, and which of them it would take."""

import math
from collections.abc import Iterator
from functools import partial

from proxy.fleet.backend import Backend
from proxy.fleet.catalog import Target
from proxy.fleet.health import State
from proxy.gpus.monitor import GpuMonitor
from proxy.prediction.crowding import Crowding, crowding, must_wait
from proxy.prediction.forecaster import Forecast, Forecaster
from proxy.scheduling.balancer import Balancer, RankedTargets
from proxy.scheduling.claim import Need
from proxy.scheduling.demand import Demand
from proxy.scheduling.pick import Candidate, Pick, pick_target, why_excluded, why_not_yet
from proxy.scheduling.queue import Queue
from proxy.scheduling.waiter import Waiter


class Picker:
    """Reads the backends, the forecasts and the queue, and hands them to the pure `pick_target`.

    It reserves nothing and moves nobody. The scheduler acts on what it finds.
    """

    def __init__(
        self, queue: Queue, forecaster: Forecaster, balancer: Balancer, gpus: GpuMonitor
    ) -> None:
        self._queue = queue
        self._forecaster = forecaster
        self._balancer = balancer
        self._gpus = gpus

    def pick(self, waiter: Waiter, now: float) -> tuple[RankedTargets, Pick]:
        claim = waiter.claim
        model = claim.model
        queues = {}
        if self._queue.waiters:
            for backend, queue in self._queue.by_backend.items():
                if queue.expecting and backend in model.positions:
                    position = model.positions[backend]
                    slots = model.targets[position].slots or 1
                    queues[position] = queue.estimate_for(waiter, slots)
        forecast = self._forecaster.forecast(model, claim.prefixes, claim.output_limit, now)
        unlike = model.unlike_targets
        some_are_roomy = len(unlike) > 1 and any(waiter.need_on(each).roomy for each in unlike)

        def suits(position: int) -> bool:
            need = waiter.need_on(target := model.targets[position])
            has_room = not need.unsuitable and (need.roomy or not some_are_roomy)
            return has_room and not self._is_barred(target, waiter)

        ranked = self._balancer.rank(claim, forecast, queues, suits)
        if forecast.model_stats.has_a_tight_cache and self._held_out(waiter, now) < math.inf:
            ranked.crowded = dict(self._crowded(waiter, forecast))
        return ranked, pick_target(
            ranked.ranking,
            partial(self._with_its_cost, waiter, ranked),
            some_are_roomy=some_are_roomy,
            held_out=self._held_out(waiter, now),
        )

    def explain(
        self, waiter: Waiter, ranked: RankedTargets, pick: Pick, most: int | None = None
    ) -> dict[str, str]:
        """Completes the pick's reasons for the first `most` targets, and gives them by backend."""
        targets = waiter.claim.model.targets
        reasons = pick.reasons
        best = pick.awaited if pick.position is None else pick.position
        for position, target in enumerate(targets[:most]):
            if position != pick.position and position not in reasons:
                candidate = self.candidate(target, waiter)
                candidate.is_crowded = position in ranked.crowded
                reason = why_excluded(candidate) or why_not_yet(candidate)
                assert best is not None  # Otherwise every one was looked at, and has its reason.
                reasons[position] = reason or ranked.ranking.why_after(position, best)
        return {targets[position].backend.name: reasons[position] for position in sorted(reasons)}

    def is_available(self, target: Target) -> bool:
        """Whether it can serve at all, now or after a wait."""
        return why_excluded(self.candidate(target, None)) is None

    def next_for(self, backend: Backend) -> Waiter | None:
        """The waiter to whom a free slot of this backend is offered."""
        queue = self._queue.by_backend.get(backend)
        if queue is None or not backend.has_free_slot or backend.state is not State.UP:
            return None
        return queue.first(lambda waiter: any(t.has_free_slot for t in self.ready(backend, waiter)))

    def ready(self, backend: Backend, waiter: Waiter) -> Iterator[Target]:
        """The targets on this backend where the waiter lacks only a slot."""
        if waiter.is_too_late_for(backend):
            return
        for target, need in waiter.needs.items():
            suits = target.backend is backend and not need.unsuitable
            is_loaded = suits and not waiter.needs_a_load(target)
            if is_loaded and not self._is_barred(target, waiter):
                yield target

    def _is_barred(self, target: Target, waiter: Waiter) -> bool:
        """Whether it cannot serve although it is up."""
        is_short = target.min_free_vram and not self.is_available(target)
        return bool(is_short or (target.engine.is_turnout and self._obstacle(target, waiter)))

    def _obstacle(self, target: Target, waiter: Waiter | None) -> str:
        """A machine's report may be out of date, so it is still asked if there is no other way."""
        lifecycle = target.backend.lifecycle
        if waiter and waiter.claim.since <= lifecycle.wake_failed_at and target.backend.is_away:
            return lifecycle.start_failure
        if not (obstacle := target.obstacle) or waiter is None:
            return obstacle
        claim = waiter.claim
        others = [t for t in claim.model.targets if not waiter.need_on(t).unsuitable]
        if claim.may_fall_back:
            others += (t for model in claim.model.fallbacks for t in model.targets)
        return obstacle if any(map(self.is_available, others)) else ""

    def candidate(self, target: Target, waiter: Waiter | None) -> Candidate:
        backend = target.backend
        state = backend.state
        need = waiter.need_on(target) if waiter else Need()
        slots, in_flight = target.occupancy
        candidate = Candidate(
            enabled=backend.enabled,
            state=state,
            unsuitable=need.unsuitable,
            roomy=need.roomy,
            loaded=target.facts.loaded,
            slots=slots,
            in_flight=in_flight,
            needs_room=target.needs_room,
        )
        if state is State.DOWN:
            candidate.state_reason = backend.state_reason
        if target.engine.is_turnout or backend.settings.wake:
            candidate.obstacle = self._obstacle(target, waiter)
        if backend.shares_context and backend.pool.in_use:
            candidate.tokens_fit = backend.pool.has_room(target.window, need.tokens)
        if target.min_free_vram and (cards := target.cards):
            candidate.min_free_vram = target.min_free_vram
            candidate.free_vram = self._gpus.free_on_tightest(cards)
        if waiter:
            candidate.is_outgrown = target.can_grow and waiter.has_outgrown(target)
            candidate.closed = waiter.is_too_late_for(backend)
            if waiter.number in self._queue.waiters:
                candidate.has_turn = self.next_for(backend) in (waiter, None)
        return candidate

    def demand_of(self, waiter: Waiter) -> Demand | None:
        candidates = ((target, self.candidate(target, waiter)) for target in waiter.needs)
        usable = {target: each for target, each in candidates if why_excluded(each) is None}
        cold = sorted(filter(waiter.needs_a_load, usable), key=lambda t: not usable[t].roomy)
        could_serve = any(t not in cold and not each.closed for t, each in usable.items())
        if waiter.turned_down:  # It could be served now, so nothing else is started for it.
            cold = [target for target in cold if target.backend is waiter.awaited]
        if has_a_sleeper := any(target.backend.is_away for target in cold):
            cold = _with_machines_worth_waking(cold, waiter, could_serve)
        loading = (t.backend for t, each in usable.items() if each.state is State.LOADING)
        if not cold or any(not each.is_away or waiter.awaited in (each, None) for each in loading):
            return None
        claim = waiter.claim
        spares = (target for model in claim.model.fallbacks for target in model.targets)
        return Demand(
            waiter.number,
            claim.since,
            {target: waiter.tokens_on(target) for target in cold},
            may_evict=not could_serve,
            may_evict_only=frozenset(claim.model.positions) if waiter.only else None,
            has_another_way=has_a_sleeper
            or (claim.may_fall_back and any(map(self.is_available, spares))),
        )

    def outranked_by(self, waiter: Waiter, ranked: RankedTargets, position: int) -> Waiter | None:
        """A waiter of higher priority that holds out, and counts on this slot as its last resort.

        It outranks this waiter only if the slot would still be taken when it stops holding out.
        """
        backend = waiter.claim.model.targets[position].backend
        for other in self._queue.holding_out:
            if other.claim.priority > waiter.claim.priority and backend in other.turned_down:
                free = sum((b.slots or math.inf) - b.requests.in_use for b in other.turned_down)
                own = ranked.on(position)
                ends_at = ranked.forecast.now + own.prefill + own.decode
                if free <= 1 and ends_at > other.holds_out_until:
                    return other
        return None

    def _with_its_cost(self, waiter: Waiter, ranked: RankedTargets, position: int) -> Candidate:
        candidate = self.candidate(waiter.claim.model.targets[position], waiter)
        candidate.is_crowded = position in ranked.crowded
        if cost := ranked.ranking.costs[position]:
            candidate.cost = 0 if position == ranked.ranking.trial else cost
            if why_not_yet(candidate):
                prediction = ranked.on(position)
                for_room = ranked.crowded[position].wait if candidate.is_crowded else 0
                candidate.wait = prediction.wait + prediction.load + for_room
                candidate.cost += for_room
        return candidate

    def _crowded(self, waiter: Waiter, forecast: Forecast) -> Iterator[tuple[int, Crowding]]:
        claim = waiter.claim
        settings = claim.model.settings
        if settings.strategy != "balanced" or not settings.affinity or claim.is_retry:
            return
        for position, stats in enumerate(forecast.target_stats):
            target = claim.model.targets[position]
            if stats.cache.room.bytes and target.is_loaded:
                arrival = forecast.arrival(position, claim.priority)
                line = self._queue.line_for_room(waiter, target, arrival.handicap)
                if must_wait(stats.cache, arrival, line, forecast.now):
                    yield position, crowding(stats.cache, arrival, line, forecast.now)

    def _held_out(self, waiter: Waiter, now: float) -> float:
        """Holding out must not fill the queue, or use up the time that a request may wait."""
        config = waiter.claim.catalog.config
        waiters = self._queue.waiters
        others = len(waiters) - (waiter.number in waiters)
        if others >= config.limits.max_queued or now >= waiter.patient_until:
            return math.inf
        return now - (waiter.holds_out_since or now)


def _with_machines_worth_waking(
    cold: list[Target], waiter: Waiter, could_serve: bool
) -> list[Target]:
    """Waking someone's machine is not free, so it must be the best way, or the only one."""
    here = [target for target in cold if not target.backend.is_away]
    away = [target for target in cold if target.backend.is_away]
    best = [target for target in away if target.backend is waiter.awaited]
    if not (here or could_serve):
        return best + [target for target in away if target not in best]
    # A start that has never been timed has no prediction, and would otherwise never get one.
    untimed = [t for t in here if not t.backend.lifecycle.measurements.load_seconds]
    return untimed + best + [target for target in here if target not in untimed]
