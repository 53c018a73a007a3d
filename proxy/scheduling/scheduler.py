"""Slots and the one queue. Picking and reserving happen in one step, with no await between."""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import NamedTuple

from proxy.core.recent import Recent
from proxy.fleet.backend import Backend
from proxy.fleet.catalog import Model, Target
from proxy.fleet.fleet import Fleet
from proxy.fleet.health import State
from proxy.scheduling.choice import Candidate, Decision, choose, why_excluded
from proxy.scheduling.shortlist import MOST_WEIGHED, Shortlist
from proxy.scheduling.waiter import Claim, Lease, Line, Need, Waiter

_REMEMBERED_CONVERSATIONS = 20_000


class Demand(NamedTuple):
    """A waiter that one of these targets could serve, once it is loaded."""

    waiter: Waiter
    targets: list[Target]
    may_evict: bool


class Scheduler:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._catalog = fleet.catalog  # the one that the waiters' targets come from
        self.on_demand: Callable[[], None] = lambda: None
        self._waiting: dict[Waiter, None] = {}  # in order of arrival
        self._lines: dict[Backend, Line] = {}
        self._shortlists: dict[Model, Shortlist] = {}
        self._numbers = itertools.count(1)
        self._last_picked: dict[Backend, int] = {}
        self._last_served: dict[Backend, dict[str, int]] = defaultdict(dict)  # by client
        self._homes: Recent[tuple[str, str, int], Backend] = Recent(_REMEMBERED_CONVERSATIONS)

    @property
    def queued(self) -> int:
        return len(self._waiting)

    def waiting(self) -> list[Waiter]:
        return list(self._waiting)

    # For requests

    def submit(self, claim: Claim) -> Waiter:
        """It is settled at once, or else put in line. It must be of the catalog in force."""
        self._follow_catalog()
        waiter = Waiter(claim, next(self._numbers))
        if len(waiter.claim.model.targets) > MOST_WEIGHED and self._try_shortlist(waiter):
            return waiter
        self._weigh(waiter, waiter.claim.model.targets)
        if self._waiting or not self._try_to_settle(waiter):
            self._join(waiter)
            if self._try_to_settle(waiter):
                self._hand_out(waiter.backends)
            # While there is a line the host looks at it by itself, so only its first calls.
            elif any(self._lines[b].first(lambda _: True) is waiter for b in waiter.backends):
                self.on_demand()
        return waiter

    def when_settled(self, waiter: Waiter, call: Callable[[], None]) -> None:
        waiter.on_settled = call

    def withdraw(self, waiter: Waiter) -> None:
        """For a request that gives up, perhaps in the moment when its lease came."""
        if waiter.lease:
            self.release(waiter.lease)
        elif not waiter.is_settled:
            self._leave(waiter)
            self._follow_catalog()
            self._hand_out(waiter.backends)

    def release(self, lease: Lease) -> None:
        backend = lease.target.backend
        backend.requests.give_back()
        backend.pool.give_back(lease.tokens)
        backend.last_used = time.monotonic()
        if self._waiting:
            self._follow_catalog()
            self._hand_out([backend])

    def is_available(self, target: Target) -> bool:
        """Whether it can serve at all, now or after a wait."""
        return why_excluded(self._snapshot(target, Need(), None, None)) is None

    def preview(self, claim: Claim) -> Decision:
        """What would happen to this claim now. Nothing is reserved."""
        waiter = Waiter(claim, 0)
        self._weigh(waiter, claim.model.targets)
        return self._decide(waiter)

    def why_waiting(self, waiter: Waiter) -> dict[str, str]:
        return _by_backend(waiter, self._decide(waiter))

    # For the fleet and the host

    def backends_changed(self, backends: Collection[Backend]) -> None:
        """Their health, settings or memory moved: some waiters may start, and some never will."""
        if self._waiting:
            self._follow_catalog()
            for waiter in [each for each in self._waiting if each.claim.refused]:
                if any(map(self._could_be_served_now, waiter.claim.refused)):
                    self._settle(waiter, None)
                    backends = {*backends, *waiter.backends}
            if any(map(_may_be_excluded, backends)):
                self._settle_all(w for w in self.waiting() if not w.backends.isdisjoint(backends))
            self._hand_out(backends)

    def demands(self) -> list[Demand]:
        """Oldest first within a priority. One that can join a load under way needs no other."""
        demands = []
        for waiter in self._waiting:
            if not any(target.needs_room for target in waiter.needs):
                continue
            pairs = ((t, self._snapshot(t, need, waiter, None)) for t, need in waiter.needs.items())
            usable = [(target, c) for target, c in pairs if why_excluded(c) is None]
            cold = [t for t, c in sorted(usable, key=lambda p: not p[1].roomy) if c.needs_room]
            if cold and not any(c.state is State.LOADING for _, c in usable):
                loaded_could_serve = any(not c.needs_room and not c.closed for _, c in usable)
                demands.append(Demand(waiter, cold, may_evict=not loaded_could_serve))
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

    # The queue

    def _follow_catalog(self) -> None:
        """Waiters keep their places, and go to the targets that their models have now."""
        if (catalog := self._fleet.catalog) is self._catalog:
            return
        self._catalog, self._shortlists, self._lines = catalog, {}, {}
        for backend in [backend for backend in self._last_served if backend.removed]:
            del self._last_served[backend]
            self._last_picked.pop(backend, None)
        waiting, self._waiting = self._waiting, {}
        for waiter in waiting:
            if claim := waiter.claim.renewed(catalog):
                waiter.claim = claim
                self._weigh(waiter, claim.model.targets)
            if claim and not any(map(self._could_be_served_now, claim.refused)):
                self._join(waiter)
            else:
                self._settle(waiter, None)
        self._settle_all(self.waiting())

    def _could_be_served_now(self, refused: Waiter) -> bool:
        if claim := refused.claim.renewed(self._catalog):
            needs = (
                (t, refused.no_room.get(t.key) or claim.need_on(t)) for t in claim.model.targets
            )
            return any(not need.unsuitable and self.is_available(t) for t, need in needs)
        return True

    def _weigh(self, waiter: Waiter, targets: Iterable[Target]) -> None:
        need_on = waiter.claim.need_on
        waiter.needs = {t: waiter.no_room.get(t.key) or need_on(t) for t in targets}

    def _join(self, waiter: Waiter) -> None:
        self._waiting[waiter] = None
        for backend in waiter.backends:
            if backend not in self._lines:
                self._lines[backend] = Line(self._last_served[backend])
            self._lines[backend].add(waiter)
            waiter.starting_before.setdefault(backend, backend.seconds_starting)

    def _leave(self, waiter: Waiter) -> None:
        if waiter in self._waiting:
            del self._waiting[waiter]
            for backend in waiter.backends:
                self._lines[backend].remove(waiter)

    def _settle_all(self, waiters: Iterable[Waiter]) -> None:
        affected: set[Backend] = set()
        for waiter in waiters:
            self._try_to_settle(waiter)
            affected |= waiter.backends
        self._hand_out(affected)

    def _hand_out(self, backends: Iterable[Backend]) -> None:
        """Each free slot is offered only to the waiter that is next in line for its backend.

        So a large prompt that is next for a shared pool keeps small ones out until it fits.
        """
        pending = dict.fromkeys(backends)
        while pending and self._waiting:
            waiter = self._next_for(pending.popitem()[0])
            if waiter and self._try_to_settle(waiter):
                pending |= dict.fromkeys(waiter.backends)  # it may have been next at any of them

    def _next_for(self, backend: Backend) -> Waiter | None:
        line = self._lines.get(backend)
        if line is None or not backend.has_free_slot or backend.state is not State.UP:
            return None
        return line.first(partial(self._could_start, backend))

    def _could_start(self, backend: Backend, waiter: Waiter) -> bool:
        targets = (t for t, n in waiter.needs.items() if t.backend is backend and not n.unsuitable)
        return waiter.claim.since <= backend.closed_since and any(
            not t.needs_room and (not t.min_free_vram or self.is_available(t)) for t in targets
        )

    # Picking

    def _try_shortlist(self, waiter: Waiter) -> bool:
        """A slot now, unless some target that was not weighed could be better."""
        model = waiter.claim.model
        if model not in self._shortlists:
            self._shortlists[model] = Shortlist(model, self._fleet.gpus)
        self._weigh(waiter, self._shortlists[model].draw(self._home(waiter)))
        decision = self._decide(waiter)
        if decision.pick is not None and list(waiter.needs.values())[decision.pick].roomy:
            self._settle(waiter, decision)
        return waiter.is_settled

    def _try_to_settle(self, waiter: Waiter) -> bool:
        decision = self._decide(waiter)
        if decision.pick is not None or not decision.can_wait:
            self._settle(waiter, decision)
        return waiter.is_settled

    def _settle(self, waiter: Waiter, decision: Decision | None) -> None:
        self._leave(waiter)
        waiter.is_settled, waiter.must_look_afresh = True, decision is None
        if decision:
            waiter.reasons = _by_backend(waiter, decision)
            if decision.pick is not None:
                waiter.lease = self._reserve(waiter, *list(waiter.needs.items())[decision.pick])
        if waiter.on_settled:
            waiter.on_settled()

    def _reserve(self, waiter: Waiter, target: Target, need: Need) -> Lease:
        backend, claim = target.backend, waiter.claim
        backend.requests.take()
        backend.pool.take(need.tokens)
        self._last_picked[backend] = self._last_served[backend][claim.client] = next(self._numbers)
        if claim.conversation:
            self._homes.put(
                (claim.client, waiter.claim.model.name, claim.conversation.key), backend
            )
        return Lease(target, need.tokens)

    def _home(self, waiter: Waiter) -> Backend | None:
        conversation, model = waiter.claim.conversation, waiter.claim.model
        if conversation and not conversation.is_new and model.settings.affinity:
            return self._homes.get((waiter.claim.client, model.name, conversation.key))
        return None

    def _decide(self, waiter: Waiter) -> Decision:
        home = self._home(waiter)
        candidates = [self._snapshot(t, need, waiter, home) for t, need in waiter.needs.items()]
        return choose(candidates, waiter.claim.model.settings.strategy)

    def _snapshot(
        self, target: Target, need: Need, waiter: Waiter | None, home: Backend | None
    ) -> Candidate:
        backend, cards = target.backend, target.cards
        others, state = backend.others_load, backend.state
        return Candidate(
            enabled=backend.enabled,
            state=state,
            state_reason=backend.state_reason if state is State.DOWN else "",
            unsuitable=need.unsuitable,
            roomy=need.roomy,
            loaded=target.facts.loaded,
            slots=backend.slots,
            in_flight=backend.requests.taken,
            tokens_fit=not backend.shares_context
            or not backend.requests.taken
            or backend.pool.has_room(target.window, need.tokens),
            needs_room=target.needs_room,
            closed=waiter is not None and waiter.claim.since > backend.closed_since,
            has_turn=not (waiter and self._waiting) or self._next_for(backend) in (waiter, None),
            others_requests=others.running + others.waiting,
            kv_used=others.kv_used,
            free_vram=self._fleet.gpus.free_on_tightest(cards) if cards else None,
            min_free_vram=target.min_free_vram,
            holds_prefix=backend is home,
            last_picked=self._last_picked.get(backend, 0),
        )


def _may_be_excluded(backend: Backend) -> bool:
    return (
        not backend.enabled or backend.state is State.DOWN or bool(backend.settings.min_free_vram)
    )


def _by_backend(waiter: Waiter, decision: Decision) -> dict[str, str]:
    targets = list(waiter.needs)
    return {targets[position].backend.name: why for position, why in decision.reasons.items()}
