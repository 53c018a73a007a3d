"""Slots and the one queue. Picking and reserving happen in one step, with no await between."""

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from proxy.chat.request import Request
from proxy.fleet.backend import Backend
from proxy.fleet.catalog import Model, Target
from proxy.fleet.fleet import Fleet
from proxy.fleet.health import State
from proxy.prediction.forecaster import Forecaster
from proxy.prediction.model_stats import ModelStats
from proxy.prediction.target_stats import Outcome
from proxy.scheduling.balancer import Balancer, RankedTargets
from proxy.scheduling.pick import Candidate, Pick, pick_target, why_excluded, why_not_yet
from proxy.scheduling.queue import BackendQueue, Claim, Lease, Need, Waiter

_RUNNERS_UP_EXPLAINED = 7
_SHORTEST_PAUSE, _LONGEST_PAUSE = 1.0, 60.0


class Demand(NamedTuple):
    """A waiter that one of these targets could serve, once it is loaded."""

    waiter: Waiter
    targets: list[Target]
    may_evict: bool
    may_evict_only: frozenset[Backend] | None = None
    has_a_fallback: bool = False  # that could serve it


class Scheduler:
    def __init__(
        self, fleet: Fleet, forecaster: Forecaster, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._now = clock
        self._forecaster = forecaster
        self._balancer = Balancer()
        self._fleet = fleet
        self._catalog = fleet.catalog  # the one that the waiters' targets come from
        self.on_demand: Callable[[], None] = lambda: None
        self.on_release: Callable[[Lease], None] | None = None
        self._waiting: dict[Waiter, None] = {}  # in order of arrival
        self._lines: dict[Backend, BackendQueue] = {}
        self._holding_out: dict[Waiter, None] = {}  # those who have turned a free slot down
        self._numbers = itertools.count(1)
        self._last_served: dict[Backend, dict[str, int]] = defaultdict(dict)  # by client

    @property
    def queued(self) -> int:
        return len(self._waiting)

    def waiting(self) -> list[Waiter]:
        return list(self._waiting)

    # For requests

    def submit(self, claim: Claim) -> Waiter:
        """It is settled at once, or else put in line. It must be of the catalog in force."""
        self._follow_catalog()
        waiter = Waiter(claim, next(self._numbers), self._now())
        if claim.model.settings.strategy == "ordered":
            waiter.returning_to = self._worth_returning_to(waiter)
        ranked, decision = self._decide(waiter)
        # A slot with no line is taken at once, and so is every slot while nobody waits.
        if decision.pick is not None and not self._is_contested(ranked, decision.pick):
            self._settle(waiter, ranked, decision)
            return waiter
        self._weigh(waiter)
        self._join(waiter)
        backends = waiter.backends
        if self._try_to_settle(waiter) or waiter.turned_down:
            self._hand_out(backends)
        # While there is a line the host looks at it by itself, so only its first calls.
        if not waiter.is_settled and any(
            self._lines[b].first(lambda _: True) is waiter for b in waiter.backends
        ):
            self.on_demand()
        return waiter

    def when_changed(self, waiter: Waiter, call: Callable[[], None]) -> None:
        """When it is settled, or begins to hold out."""
        waiter.on_settled = waiter.on_holding_out = call

    def reconsider(self, waiter: Waiter) -> None:
        self._follow_catalog()
        if not waiter.is_settled:
            self._settle_all([waiter])

    def withdraw(self, waiter: Waiter) -> None:
        """For a request that gives up, perhaps in the moment when its lease came."""
        if waiter.lease:
            self.release(waiter.lease)
        elif not waiter.is_settled:
            self._leave(waiter)
            self._follow_catalog()
            self._hand_out(waiter.backends)

    def release(self, lease: Lease, outcome: Outcome | None = None) -> None:
        """With no outcome, the backend is taken not to have read the prompt."""
        backend = lease.target.backend
        if self.on_release:
            self.on_release(lease)
        backend.requests.give_back()
        lease.target.requests.give_back()
        backend.pool.give_back(lease.tokens)
        backend.last_used = now = self._now()
        self._forecaster.end(backend, lease.sample, outcome, now)
        if self._waiting:
            self._follow_catalog()
            self._hand_out([backend])

    def is_available(self, target: Target) -> bool:
        """Whether it can serve at all, now or after a wait."""
        return why_excluded(self._snapshot(target, Need(), None)) is None

    def preview(self, claim: Claim) -> tuple[RankedTargets, Pick]:
        """What would happen to this claim now, with every reason. Nothing is reserved."""
        self._follow_catalog()
        waiter = Waiter(claim, next(self._numbers), self._now())
        waiter.returning_to = self._worth_returning_to(waiter)
        ranked, decision = self._decide(waiter)
        self._explain(waiter, ranked, decision, None)
        return ranked, decision

    def stats_of(self, model: Model) -> ModelStats:
        return self._forecaster.model_stats[model.name]

    def why_waiting(self, waiter: Waiter) -> dict[str, str]:
        ranked, decision = self._decide(waiter)
        obstacles = (waiter.obstacles or {}).items()
        unloaded = {target.backend.name: why for target, why in obstacles if target.needs_room}
        return self._explain(waiter, ranked, decision, None) | unloaded

    # For a cluster

    def wanted_targets(self) -> Iterator[tuple[Target, int]]:
        """Those where a waiter lacks only a slot, each with a waiter's priority."""
        for backend, line in self._lines.items() if self._waiting else ():
            for waiter in line.heads() if backend.state is State.UP and backend.enabled else ():
                yield from ((t, waiter.claim.priority) for t in self._ready_on(backend, waiter))

    def adopt(
        self, request: Request, model: Model, target: Target, hashes: tuple[int, ...]
    ) -> None:
        """Another replica sent this conversation's last prompt, which had these marks, there."""
        self._balancer.move_home(request, model, target.backend)
        self._forecaster.note_prompt(target, hashes, self._now())

    # For the fleet and the host

    def backends_changed(self, backends: Collection[Backend]) -> None:
        """Their health, settings or memory moved: some waiters may start, and some never will."""
        self._forecaster.backends_changed(backends)
        if self._waiting:
            self._follow_catalog()
            for waiter in [each for each in self._waiting if each.claim.refused]:
                if any(map(self._could_be_served_now, waiter.claim.refused)):
                    self._send_back(waiter)
                    backends = {*backends, *waiter.backends}
            if any(map(_may_be_excluded, backends)):
                self._settle_all(w for w in self.waiting() if not w.backends.isdisjoint(backends))
            else:
                self._settle_all(
                    w for w in self.waiting() if w.turned_down and w.awaited in backends
                )
            self._hand_out(backends)

    def demands(self) -> list[Demand]:
        """Oldest first within a priority. One that can join a load under way needs no other."""
        demands = []
        for waiter in self._waiting:
            if not any(target.needs_room for target in waiter.needs):
                continue
            pairs = ((t, self._snapshot(t, need, waiter)) for t, need in waiter.needs.items())
            usable = [(target, c) for target, c in pairs if why_excluded(c) is None]
            cold = [t for t, c in sorted(usable, key=lambda p: not p[1].roomy) if c.needs_room]
            if waiter.turned_down:  # it could be served now, so it needs nothing else started
                cold = [target for target in cold if target.backend is waiter.awaited]
            if waiter.returning_to:
                cold = [target for target in cold if target.backend is waiter.returning_to]
            if cold and not any(c.state is State.LOADING for _, c in usable):
                loaded_could_serve = any(not c.needs_room and not c.closed for _, c in usable)
                model = waiter.claim.model
                own = frozenset(model.positions) if waiter.returning_to else None
                spares = (target for each in model.fallbacks for target in each.targets)
                has_a_fallback = waiter.claim.may_fall_back and any(map(self.is_available, spares))
                demands.append(Demand(waiter, cold, not loaded_could_serve, own, has_a_fallback))
        # Or the evicted server's own requests could take the card straight back.
        return sorted(demands, key=lambda d: (not d.waiter.room_was_made, -d.waiter.claim.priority))

    def note_room_made(self, waiter: Waiter) -> None:
        waiter.room_was_made = True

    def note_no_room(self, waiter: Waiter, reasons: dict[Target, str]) -> None:
        if waiter in self._waiting:
            before = waiter.backends
            waiter.no_room |= {target.key: Need(reason) for target, reason in reasons.items()}
            waiter.needs = {t: waiter.no_room.get(t.key, need) for t, need in waiter.needs.items()}
            for backend in before - waiter.backends:
                self._lines[backend].remove(waiter)
            self._settle_all([waiter])

    def note_no_start(self, waiter: Waiter) -> None:
        """What it holds out for could start only if something else were stopped."""
        self._follow_catalog()
        if waiter in self._holding_out:
            self._stop_holding_out(waiter)
        elif waiter.returning_to and waiter in self._waiting:
            waiter.returning_to = None
            self._settle_all([waiter])

    def _worth_returning_to(self, waiter: Waiter) -> Backend | None:
        """The first backend that suits it, if a later one has taken its place and is at a pause."""
        model, now = waiter.claim.model, self._now()
        if model.settings.strategy != "ordered" or not any(t.needs_room for t in model.targets):
            return None
        suitable = [
            t for t in model.targets if not _need(waiter, t).unsuitable and t.backend.enabled
        ]
        first = next((target for target in suitable if _need(waiter, target).roomy), None)
        if first is None or not first.needs_room or first.backend.start_failure:
            return None
        loaded = [target.backend for target in suitable if not target.needs_room]
        pause = min(max(_SHORTEST_PAUSE, first.backend.load_seconds), _LONGEST_PAUSE)
        are_pausing = all(
            (each.settings.command or each.settings.sleep)
            and not each.in_flight
            and now - each.last_used >= pause
            for each in loaded
        )
        return first.backend if loaded and are_pausing else None

    # The queue

    def _follow_catalog(self) -> None:
        """Waiters keep their places, and go to the targets that their models have now."""
        if (catalog := self._fleet.catalog) is self._catalog:
            return
        self._catalog, self._lines, self._holding_out = catalog, {}, {}
        self._forecaster.follow()
        for backend in [backend for backend in self._last_served if backend.removed]:
            del self._last_served[backend]
        waiting, self._waiting = self._waiting, {}
        for waiter in waiting:
            if claim := waiter.claim.renewed(catalog):
                waiter.claim, waiter.needs, waiter.turned_down = claim, {}, set()
                self._weigh(waiter)
            if claim and not any(map(self._could_be_served_now, claim.refused)):
                self._join(waiter)
            else:
                self._send_back(waiter)
        self._settle_all(self.waiting())

    def _could_be_served_now(self, refused: Waiter) -> bool:
        if claim := refused.claim.renewed(self._catalog):
            needs = (
                (t, refused.no_room.get(t.key) or claim.need_on(t)) for t in claim.model.targets
            )
            return any(not need.unsuitable and self.is_available(t) for t, need in needs)
        return True

    def _weigh(self, waiter: Waiter) -> None:
        waiter.needs = {target: _need(waiter, target) for target in waiter.claim.model.targets}

    def _join(self, waiter: Waiter) -> None:
        self._waiting[waiter] = None
        for backend in waiter.backends:
            if backend not in self._lines:
                self._lines[backend] = BackendQueue(self._last_served[backend])
            self._lines[backend].add(waiter)
            waiter.starting_before.setdefault(backend, backend.seconds_starting)

    def _leave(self, waiter: Waiter) -> None:
        if waiter in self._waiting:
            del self._waiting[waiter]
            self._holding_out.pop(waiter, None)
            for backend in waiter.backends:
                self._lines[backend].remove(waiter)

    def _settle_all(self, waiters: Iterable[Waiter]) -> None:
        affected: set[Backend] = set()
        for waiter in waiters:
            if not waiter.is_settled:  # by what an earlier one set off
                affected |= waiter.backends
                self._try_to_settle(waiter)
        self._hand_out(affected)

    def _hand_out(self, backends: Iterable[Backend]) -> None:
        """Each free slot is offered only to the waiter that is next in line for its backend.

        So a large prompt that is next for a shared pool keeps small ones out until it fits.
        """
        pending = dict.fromkeys(backends)
        while pending and self._waiting:
            waiter = self._next_for(pending.popitem()[0])
            if waiter:
                before = waiter.backends  # it may have been next at any of them
                self._try_to_settle(waiter)
                pending |= dict.fromkeys(before if waiter.is_settled else before - waiter.backends)

    def _next_for(self, backend: Backend) -> Waiter | None:
        line = self._lines.get(backend)
        if line is None or not backend.has_free_slot or backend.state is not State.UP:
            return None
        return line.first(partial(self._could_start, backend))

    def _could_start(self, backend: Backend, waiter: Waiter) -> bool:
        return any(target.has_free_slot for target in self._ready_on(backend, waiter))

    def _ready_on(self, backend: Backend, waiter: Waiter) -> Iterator[Target]:
        for target, need in () if _is_closed_to(waiter, backend) else waiter.needs.items():
            is_ready = target.backend is backend and not need.unsuitable and not target.needs_room
            if is_ready and (not target.min_free_vram or self.is_available(target)):
                yield target

    # Picking

    def _is_contested(self, ranked: RankedTargets, position: int) -> bool:
        line = self._lines.get(ranked.forecast.model.targets[position].backend)
        return bool(self._holding_out or (line and line.first(lambda _: True)))

    def _try_to_settle(self, waiter: Waiter) -> bool:
        ranked, decision = self._decide(waiter)
        if decision.pick is not None and (
            holder := self._shut_out_by(waiter, ranked, decision.pick)
        ):
            self._stop_holding_out(holder)
            return waiter.is_settled or self._try_to_settle(waiter)
        if decision.pick is not None or not decision.can_wait:
            self._settle(waiter, ranked, decision)
        else:
            self._keep_waiting(waiter, ranked, decision)
        return waiter.is_settled

    def _shut_out_by(self, waiter: Waiter, ranked: RankedTargets, pick: int) -> Waiter | None:
        """One of higher priority, whose last free slot this would hold past its patience."""
        backend, priority = waiter.claim.model.targets[pick].backend, waiter.claim.priority
        for holder in self._holding_out:
            if holder.claim.priority > priority and backend in holder.turned_down:
                free = sum((b.slots or math.inf) - b.requests.in_use for b in holder.turned_down)
                own = ranked.on(pick)
                if (
                    free <= 1
                    and ranked.forecast.now + own.prefill + own.decode > holder.holds_out_until
                ):
                    return holder
        return None

    def _stop_holding_out(self, waiter: Waiter) -> None:
        del self._holding_out[waiter]
        before, waiter.turned_down = waiter.backends, set()
        waiter.holds_out_since, waiter.holds_out_until = -math.inf, math.inf
        for backend in waiter.backends - before:
            self._lines[backend].add(waiter)
        self._settle_all([waiter])

    def _keep_waiting(self, waiter: Waiter, ranked: RankedTargets, decision: Pick) -> None:
        """While it holds out, it leaves the lines of the free backends to those behind it."""
        before, now, targets = waiter.backends, ranked.forecast.now, waiter.claim.model.targets
        if waiter.awaited in before:
            self._lines[waiter.awaited].expecting.pop(waiter, None)
        was_awaited, waiter.awaited = waiter.awaited, None
        if decision.awaited is not None:
            waiter.awaited = targets[decision.awaited].backend
        if decision.hold_out:
            waiter.turned_down |= {t.backend for t in targets if _is_free(t)}
            waiter.turned_down.discard(waiter.awaited)
            waiter.holds_out_since = waiter.holds_out_since or now
            latest = waiter.arrived + self._catalog.config.timeouts.queue / 2
            waiter.holds_out_until = min(now + decision.hold_out, latest)
        elif waiter.awaited is not was_awaited or now >= waiter.holds_out_until:
            waiter.turned_down, waiter.holds_out_until = set(), math.inf
        self._holding_out.pop(waiter, None)
        if waiter.turned_down:
            self._holding_out[waiter] = None
        after = waiter.backends
        for backend in before - after:
            self._lines[backend].remove(waiter)
        for backend in after - before:
            self._lines[backend].add(waiter)
        if decision.awaited is not None and waiter.awaited in after:
            prediction = ranked.on(decision.awaited)
            self._lines[waiter.awaited].expecting[waiter] = prediction.prefill + prediction.decode
        if decision.hold_out and waiter.on_holding_out:
            waiter.on_holding_out()

    def _send_back(self, waiter: Waiter) -> None:
        waiter.must_look_afresh = True
        self._let_go(waiter)

    def _settle(self, waiter: Waiter, ranked: RankedTargets, decision: Pick) -> None:
        most = None if decision.pick is None else _RUNNERS_UP_EXPLAINED
        waiter.reasons = self._explain(waiter, ranked, decision, most)
        if decision.pick is not None:
            waiter.lease = self._reserve(waiter, ranked, decision.pick)
        self._let_go(waiter)

    def _let_go(self, waiter: Waiter) -> None:
        self._leave(waiter)
        waiter.is_settled = True
        if waiter.on_settled:
            waiter.on_settled()

    def _reserve(self, waiter: Waiter, ranked: RankedTargets, pick: int) -> Lease:
        claim, target = waiter.claim, waiter.claim.model.targets[pick]
        backend, tokens = target.backend, _need(waiter, target).tokens
        self._balancer.note_pick(claim, ranked, pick, ranked.forecast.now - waiter.arrived)
        self._last_served[backend][claim.client] = next(self._numbers)
        sample = self._forecaster.begin(
            ranked.forecast, pick, is_trial=pick == ranked.ranking.trial
        )
        backend.requests.take()
        target.requests.take()
        backend.pool.take(tokens)
        return Lease(target, tokens, sample)

    def _decide(self, waiter: Waiter) -> tuple[RankedTargets, Pick]:
        claim, now = waiter.claim, self._now()
        model, queues = claim.model, {}
        if (first := waiter.returning_to) and (
            _may_be_excluded(first) or first not in waiter.backends
        ):
            waiter.returning_to = None
        for backend, line in self._lines.items() if self._waiting else ():
            if line.expecting and backend in model.positions:
                queues[model.positions[backend]] = line.queue_for(waiter, backend.slots or 1)
        forecast = self._forecaster.forecast(model, claim.prefixes, claim.limit, now)
        unlike = model.unlike_targets
        some_are_roomy = len(unlike) > 1 and any(_need(waiter, each).roomy for each in unlike)

        def suits(position: int) -> bool:
            need = _need(waiter, target := model.targets[position])
            has_room = not need.unsuitable and (need.roomy or not some_are_roomy)
            return has_room and (not target.min_free_vram or self.is_available(target))

        ranked = self._balancer.ranked(claim, forecast, queues, suits)
        look_at, held_out = partial(self._candidate, waiter, ranked), self._held_out(waiter, now)
        return ranked, pick_target(
            ranked.ranking, look_at, some_are_roomy=some_are_roomy, held_out=held_out
        )

    def _held_out(self, waiter: Waiter, now: float) -> float:
        """It must not fill the queue, or use up the time that a request may wait."""
        config = self._catalog.config
        others = len(self._waiting) - (waiter in self._waiting)
        if others >= config.limits.max_queued or now >= waiter.arrived + config.timeouts.queue / 2:
            return math.inf
        return now - (waiter.holds_out_since or now)

    def _explain(
        self, waiter: Waiter, ranked: RankedTargets, decision: Pick, most: int | None
    ) -> dict[str, str]:
        """Completes the decision's reasons, and returns them by backend."""
        targets, reasons = waiter.claim.model.targets, decision.reasons
        best = decision.awaited if decision.pick is None else decision.pick
        for position in range(len(targets))[: None if most is None else most + 1]:
            if position != decision.pick and position not in reasons:
                target = targets[position]
                candidate = self._snapshot(target, _need(waiter, target), waiter)
                reason = why_excluded(candidate) or why_not_yet(candidate)
                assert best is not None  # else every one was looked at, and has its reason
                reasons[position] = reason or ranked.ranking.why_after(position, best)
        return {targets[position].backend.name: reasons[position] for position in sorted(reasons)}

    def _candidate(self, waiter: Waiter, ranked: RankedTargets, position: int) -> Candidate:
        target = waiter.claim.model.targets[position]
        candidate = self._snapshot(target, _need(waiter, target), waiter)
        if cost := ranked.ranking.costs[position]:
            candidate.cost = 0 if position == ranked.ranking.trial else cost
            if why_not_yet(candidate):
                prediction = ranked.on(position)
                candidate.wait = prediction.wait + prediction.load
        return candidate

    def _snapshot(self, target: Target, need: Need, waiter: Waiter | None) -> Candidate:
        backend, state = target.backend, target.backend.state
        cards, (slots, in_flight) = target.min_free_vram and target.cards, target.occupancy
        return Candidate(
            enabled=backend.enabled,
            state=state,
            state_reason=backend.state_reason if state is State.DOWN else "",
            unsuitable=need.unsuitable,
            roomy=need.roomy,
            loaded=target.facts.loaded,
            slots=slots,
            in_flight=in_flight,
            tokens_fit=not backend.shares_context
            or not backend.pool.in_use
            or backend.pool.has_room(target.window, need.tokens),
            needs_room=target.needs_room,
            closed=waiter is not None and _is_closed_to(waiter, backend),
            has_turn=waiter not in self._waiting or self._next_for(backend) in (waiter, None),
            free_vram=self._fleet.gpus.free_on_tightest(cards) if cards else None,
            min_free_vram=target.min_free_vram,
        )


def _may_be_excluded(backend: Backend) -> bool:
    return (
        not backend.enabled or backend.state is State.DOWN or bool(backend.settings.min_free_vram)
    )


def _is_closed_to(waiter: Waiter, backend: Backend) -> bool:
    return waiter.claim.since > backend.closed_since or waiter.returning_to not in (None, backend)


def _need(waiter: Waiter, target: Target) -> Need:
    if (need := waiter.needs.get(target)) is None:
        need = waiter.needs[target] = waiter.no_room.get(target.key) or waiter.claim.need_on(target)
    return need


def _is_free(target: Target) -> bool:
    return target.has_free_slot and target.backend.state is State.UP and not target.needs_room
