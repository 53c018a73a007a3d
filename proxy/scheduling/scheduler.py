"""Giving out slots. A target is picked and reserved in one step, with no await between."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator

from proxy.core.clock import Clock
from proxy.fleet.backend import Backend
from proxy.fleet.catalog import Model, Target
from proxy.fleet.fleet import Fleet
from proxy.fleet.health import State
from proxy.prediction.forecaster import Forecaster
from proxy.prediction.model_stats import ModelStats
from proxy.prediction.target_stats import Outcome
from proxy.scheduling.balancer import Balancer, RankedTargets
from proxy.scheduling.claim import Claim, Lease, Refusal, RefusalCause
from proxy.scheduling.demand import Blocked, Demand, DemandAnswer, NoRoom
from proxy.scheduling.pick import Pick, why_excluded
from proxy.scheduling.picker import Picker
from proxy.scheduling.queue import Queue
from proxy.scheduling.replicas import ReplicaSlots
from proxy.scheduling.return_to_first_mode import mode_to_return_to
from proxy.scheduling.wait_timers import WaitTimers
from proxy.scheduling.waiter import Waiter

_TARGETS_EXPLAINED = 8  # A lease gives reasons for only so many, since most are never read.
_LOOKS_FOR_ROOM = 32  # The caches are looked at so often in the time that one takes to fill.


class Scheduler:
    """Owns the backends' slots and the queue.

    Every wait for a slot ends in `_end_wait`, with a lease or a refusal. The scheduler never
    starts a server: it lists its `demands`, and hosting gives each an `answer`.
    """

    def __init__(
        self, fleet: Fleet, forecaster: Forecaster, replicas: ReplicaSlots, clock: Clock
    ) -> None:
        self.now = clock
        self._fleet = fleet
        self._forecaster = forecaster
        self._replicas = replicas
        self._catalog = fleet.catalog  # The waiters' targets come from this one.
        self._balancer = Balancer()
        self._queue = Queue()
        self._picker = Picker(self._queue, forecaster, self._balancer, fleet.gpus)
        self._numbers = itertools.count(1)
        self._timers = WaitTimers(clock, self._ring, self._look_for_room)
        self._on_demand: list[Callable[[], None]] = []
        fleet.subscribe(self.backends_changed)

    # For requests

    async def acquire(self, claim: Claim) -> Lease | Refusal:
        """The caller must release a lease. If it is cancelled meanwhile, it holds nothing."""
        if not claim.is_retry and (turn := await self._replicas.last_turn_of(claim)):
            self._balancer.move_home(claim, turn.target.backend)
            self._forecaster.note_prompt(turn.target, turn.hashes, self.now())
        only = mode_to_return_to(claim, self.now())
        while True:
            waiter = self._submit(claim, only)
            outcome = waiter.outcome or await self._until_ended(waiter)
            claim = waiter.claim
            if isinstance(outcome, Refusal):
                if only is None or outcome.cause is RefusalCause.STALE:
                    return outcome
                only = None  # The mode that is loaded must do after all.
            elif await self._is_confirmed(claim, outcome):
                return outcome

    def release(self, lease: Lease, outcome: Outcome | None = None) -> None:
        """With no outcome, the backend is taken not to have read the prompt."""
        backend = lease.target.backend
        now = self.now()
        self._replicas.released(lease)
        backend.requests.give_back()
        lease.target.requests.give_back()
        backend.pool.give_back(lease.tokens)
        backend.note_use(now)
        self._forecaster.end(lease.target, lease.sample, outcome, now)
        if self._queue.waiters:
            self._follow_catalog()
            self._hand_out([backend])

    def note_first_token(self, lease: Lease) -> None:
        if not lease.sample.has_output:
            self._forecaster.note_first_token(lease.target, lease.sample, self.now())

    def note_use(self, backend: Backend) -> None:
        """A model that was asked for counts as used, though it took no slot."""
        backend.note_use(self.now())

    def is_available(self, target: Target) -> bool:
        """Whether it can serve at all, now or after a wait."""
        return self._picker.is_available(target)

    def why_unavailable(self, target: Target) -> str | None:
        return why_excluded(self._picker.candidate(target, None))

    # For hosting

    def subscribe(self, on_demand: Callable[[], None]) -> None:
        """It is called when a backend gets its first waiter."""
        self._on_demand.append(on_demand)

    def demands(self) -> list[Demand]:
        """They come by priority, and then by age."""
        # A waiter for whom room was made goes first, or those it evicted could take the card back.
        waiters = [each for each in self.waiting() if any(map(each.needs_a_load, each.needs))]
        waiters.sort(key=lambda waiter: (not waiter.room_was_made, -waiter.claim.priority))
        return list(filter(None, map(self._picker.demand_of, waiters)))

    def answer(self, demand: Demand, answer: DemandAnswer) -> None:
        self._follow_catalog()
        if (waiter := self._queue.waiters.get(demand.number)) is None:
            return
        if not isinstance(answer, NoRoom):
            waiter.note_answer(answer)
        elif waiter.turned_down:
            self._stop_holding_out(waiter)
        elif demand.may_evict:  # Otherwise a loaded backend can serve it, once a slot is free.
            self._rule_out(waiter, answer)

    # For the fleet and other replicas

    def backends_changed(self, backends: Collection[Backend]) -> None:
        """Their health, settings or slots moved: some waiters may start, and some never will."""
        self._forecaster.backends_changed(backends)
        if not self._queue.waiters:
            return
        self._follow_catalog()
        for waiter in self.waiting():
            if any(map(self._could_be_served_now, waiter.claim.refused)):
                self._end_wait(waiter, waiter.refusal(RefusalCause.STALE, {}))
                backends = {*backends, *waiter.backends}
        if any(map(_may_be_excluded, backends)):
            self._reconsider(w for w in self.waiting() if w.is_affected_by(backends))
        else:
            self._reconsider(w for w in self.waiting() if w.turned_down and w.awaited in backends)
        self._hand_out(backends)

    def wanted_targets(self) -> Iterator[tuple[Target, int]]:
        """Those where a waiter lacks only a slot, each with a waiter's priority."""
        if not self._queue.waiters:
            return
        for backend, queue in self._queue.by_backend.items():
            if backend.state is State.UP and backend.enabled:
                for waiter in queue.heads():
                    for target in self._picker.ready(backend, waiter):
                        yield target, waiter.claim.priority

    # For operators

    @property
    def queued(self) -> int:
        return len(self._queue.waiters)

    def waiting(self) -> list[Waiter]:
        return list(self._queue.waiters.values())

    def why_waiting(self, waiter: Waiter) -> dict[str, str]:
        reasons = self._picker.explain(waiter, *self._picker.pick(waiter, self.now()))
        if waiter.answer:
            for target, obstacle in waiter.answer.obstacles.items():
                if target.needs_room:
                    reasons[target.backend.name] = obstacle.reason
        return reasons

    def preview(self, claim: Claim) -> tuple[RankedTargets, Pick]:
        """What would happen to this claim now, with every reason. Nothing is reserved."""
        self._follow_catalog()
        now = self.now()
        waiter = Waiter(claim, next(self._numbers), now, mode_to_return_to(claim, now))
        ranked, pick = self._picker.pick(waiter, now)
        self._picker.explain(waiter, ranked, pick)
        return ranked, pick

    def stats_of(self, model: Model) -> ModelStats:
        return self._forecaster.model_stats[model.name]

    # The beginning and the end of a wait

    def _submit(self, claim: Claim, only: Backend | None = None) -> Waiter:
        """The waiter has its outcome at once, or else is in the queue."""
        self._follow_catalog()
        current = claim if claim.catalog is self._catalog else claim.renewed(self._catalog)
        now = self.now()
        waiter = Waiter(current or claim, next(self._numbers), now, only)
        if current is None:
            waiter.outcome = waiter.refusal(RefusalCause.STALE, {})
            return waiter
        ranked, pick = self._picker.pick(waiter, now)
        if pick.position is not None and not self._is_contested(current, pick.position):
            waiter.outcome = self._reserve(waiter, ranked, pick)
        else:
            self._enqueue(waiter)
        return waiter

    def _is_contested(self, claim: Claim, position: int) -> bool:
        queue = self._queue
        backend = claim.model.targets[position].backend
        return bool(queue.waiters and (queue.holding_out or queue.first_at(backend)))

    def _enqueue(self, waiter: Waiter) -> None:
        claim = waiter.claim
        is_new = not (claim.is_retry or claim.wait.queued or claim.wait.starting)
        claim.wait.enter_queue(self.now)
        waiter.work_out_all_needs()
        self._queue.join(waiter)
        backends = waiter.backends
        self._try_to_serve(waiter)
        if waiter.outcome or waiter.turned_down or waiter.crowded_out:
            self._hand_out(backends)
        if waiter.outcome:
            return
        if is_new and self.queued > self._catalog.config.limits.max_queued:
            self._give_up(waiter, RefusalCause.QUEUE_FULL)
        elif any(self._queue.first_at(backend) is waiter for backend in waiter.backends):
            for on_demand in self._on_demand:
                on_demand()

    async def _until_ended(self, waiter: Waiter) -> Lease | Refusal:
        ended = self._timers.begin(waiter)
        self._replicas.note_waiting()
        try:
            await ended.wait()
        except BaseException:
            self._withdraw(waiter)
            raise
        assert waiter.outcome is not None
        return waiter.outcome

    def _withdraw(self, waiter: Waiter) -> None:
        """Its request has gone, perhaps in the very moment when its lease came."""
        if isinstance(waiter.outcome, Lease):
            self.release(waiter.outcome)
        elif waiter.outcome is None:
            self._end_wait(waiter, waiter.refusal(RefusalCause.STALE, {}))
            self._follow_catalog()
            self._hand_out(waiter.backends)

    def _give_up(self, waiter: Waiter, cause: RefusalCause) -> None:
        self._end_wait(waiter, waiter.refusal(cause, self.why_waiting(waiter)))
        self._hand_out(waiter.backends)

    def _end_wait(self, waiter: Waiter, outcome: Lease | Refusal) -> None:
        waiter.outcome = outcome
        self._queue.leave(waiter)
        waiter.claim.wait.leave_queue(was_served=isinstance(outcome, Lease))
        self._timers.end(waiter)

    async def _is_confirmed(self, claim: Claim, lease: Lease) -> bool:
        """If another replica was first, the lease is released, and the claim keeps its place."""
        is_confirmed = False
        try:
            is_confirmed = await self._replicas.confirm(claim, lease)
        finally:
            if not is_confirmed:
                self.release(lease)
        return is_confirmed

    # Timers

    def _ring(self, waiter: Waiter) -> None:
        self._follow_catalog()
        if self.now() >= waiter.next_decision:
            self._reconsider([waiter])
        is_late = waiter.time_left <= 0
        if is_late and not waiter.outcome and isinstance(waiter.answer, Blocked):
            self._rule_out(waiter, waiter.answer)
        if waiter.outcome:
            return
        if is_late:
            self._give_up(waiter, RefusalCause.TIMED_OUT)
        else:
            self._timers.renew(waiter)

    def _look_for_room(self) -> None:
        """Room in a cache comes with time, as conversations turn out to have paused."""
        self._follow_catalog()
        self._reconsider(self._queue.first_for_room())
        if self._queue.first_for_room():  # If those have all been served, the next have their turn.
            self._timers.look_for_room_after(0)

    # Serving the queue

    def _follow_catalog(self) -> None:
        """Waiters keep their places, and go to the targets that their models have now."""
        if (catalog := self._fleet.catalog) is self._catalog:
            return
        self._catalog = catalog
        self._forecaster.follow()
        for waiter in self._queue.take_all():
            claim = waiter.claim.renewed(catalog)
            if claim and not any(map(self._could_be_served_now, claim.refused)):
                waiter.renew(claim)
                self._queue.join(waiter)
            else:
                self._end_wait(waiter, waiter.refusal(RefusalCause.STALE, {}))
        self._reconsider(self.waiting())

    def _could_be_served_now(self, refusal: Refusal) -> bool:
        """A request that waits for a fallback goes back when its own model returns."""
        if (claim := refusal.claim.renewed(self._catalog)) is None:
            return True
        return any(
            target.key not in refusal.without_room
            and not claim.need_on(target).unsuitable
            and self.is_available(target)
            for target in claim.model.targets
        )

    def _rule_out(self, waiter: Waiter, answer: Blocked | NoRoom) -> None:
        with self._queue.changing(waiter):
            waiter.rule_out(answer.obstacles)
        self._reconsider([waiter])

    def _reconsider(self, waiters: Iterable[Waiter]) -> None:
        affected: set[Backend] = set()
        for waiter in waiters:
            if not waiter.outcome:  # An earlier one's turn may have ended its wait.
                affected |= waiter.backends
                self._try_to_serve(waiter)
        self._hand_out(affected)

    def _hand_out(self, backends: Iterable[Backend]) -> None:
        """Each free slot is offered only to the waiter that is next in its backend's queue.

        So a large prompt that is next for a shared pool keeps small ones out until it fits.
        """
        pending = dict.fromkeys(backends)
        while pending and self._queue.waiters:
            if waiter := self._picker.next_for(pending.popitem()[0]):
                before = waiter.backends  # It may have been next at any of them.
                self._try_to_serve(waiter)
                pending |= dict.fromkeys(before if waiter.outcome else before - waiter.backends)

    def _try_to_serve(self, waiter: Waiter) -> None:
        ranked, pick = self._picker.pick(waiter, self.now())
        if pick.position is None and pick.can_wait:
            self._keep_waiting(waiter, ranked, pick)
        elif pick.position is None:
            reasons = self._picker.explain(waiter, ranked, pick)
            self._end_wait(waiter, waiter.refusal(RefusalCause.NO_TARGET, reasons))
        elif senior := self._picker.outranked_by(waiter, ranked, pick.position):
            self._stop_holding_out(senior)
            if not waiter.outcome:
                self._try_to_serve(waiter)
        else:
            self._end_wait(waiter, self._reserve(waiter, ranked, pick))

    def _reserve(self, waiter: Waiter, ranked: RankedTargets, pick: Pick) -> Lease:
        claim = waiter.claim
        position = pick.position
        assert position is not None
        target = claim.model.targets[position]
        backend = target.backend
        tokens = waiter.need_on(target).tokens
        reasons = self._picker.explain(waiter, ranked, pick, _TARGETS_EXPLAINED)
        waited = ranked.forecast.now - waiter.arrived
        self._balancer.note_pick(claim, ranked, position, waited)
        self._queue.note_served(claim.client, backend)
        is_trial = position == ranked.ranking.trial
        sample = self._forecaster.begin(
            ranked.forecast, position, is_trial=is_trial, priority=claim.priority, waited=waited
        )
        backend.requests.take()
        target.requests.take()
        backend.pool.take(tokens)
        return Lease(claim.model, target, tokens, sample, reasons)

    # Holding out

    def _keep_waiting(self, waiter: Waiter, ranked: RankedTargets, pick: Pick) -> None:
        """While it holds out, it leaves the queues of the free backends to those behind it."""
        now = ranked.forecast.now
        targets = waiter.claim.model.targets
        was_awaited = waiter.awaited
        was_due = waiter.next_decision
        self._queue.stop_expecting(waiter)
        waiter.awaited = None if pick.awaited is None else targets[pick.awaited].backend
        if waiter.awaited and waiter.awaited.is_away:
            waiter.claim.wait.note_sleeper(waiter.awaited)
        with self._queue.changing(waiter):
            waiter.crowded_out = {targets[n]: each.handicap for n, each in ranked.crowded.items()}
            if pick.hold_out:
                free = {target.backend for target in targets if _is_free(target)}
                waiter.hold_out(free, now, until=min(now + pick.hold_out, waiter.patient_until))
            elif waiter.awaited is not was_awaited or now >= waiter.holds_out_until:
                waiter.stop_holding_out()
        if pick.awaited is not None:
            prediction = ranked.on(pick.awaited)
            self._queue.expect(waiter, prediction.prefill + prediction.decode)
        if waiter.next_decision < was_due:
            self._timers.renew(waiter)
        if ranked.crowded:
            soonest = min(each.time_to_fill for each in ranked.crowded.values())
            self._timers.look_for_room_after(min(soonest / _LOOKS_FOR_ROOM, 1))

    def _stop_holding_out(self, waiter: Waiter) -> None:
        with self._queue.changing(waiter):
            waiter.stop_holding_out(for_good=True)
        self._reconsider([waiter])


def _may_be_excluded(backend: Backend) -> bool:
    is_out = not backend.enabled or backend.state is State.DOWN
    is_a_machine = backend.engine.is_turnout or backend.is_away
    return is_out or is_a_machine or bool(backend.settings.min_free_vram)


def _is_free(target: Target) -> bool:
    return target.has_free_slot and target.backend.state is State.UP and not target.needs_room
