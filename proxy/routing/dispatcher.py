"""Slots and the one queue. Picking and reserving happen in one step, with no await between."""

import itertools
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from proxy.fleet.backend import Backend
from proxy.fleet.catalog import Route, Target
from proxy.fleet.health import State
from proxy.gpus.monitor import GpuMonitor
from proxy.recent import Recent
from proxy.routing.affinity import Conversation
from proxy.routing.choice import Candidate, Decision, choose, why_excluded
from proxy.routing.shortlist import MOST_WEIGHED, Shortlist

_REMEMBERED_CONVERSATIONS = 20_000


@dataclass(slots=True)
class Option:
    """A target, with what this request would need there."""

    target: Target
    unsuitable: str | None = None
    roomy: bool = True
    tokens: int = 0


@dataclass(eq=False, slots=True)
class Lease:
    target: Target
    tokens: int


@dataclass(eq=False, slots=True)
class Ticket:
    """A request's place in line. `settle` gets its lease, or None once nothing can serve it."""

    route: Route
    options: list[Option]
    client: str
    priority: int = 0
    conversation: Conversation | None = None
    settle: Callable[[Lease | None], None] = lambda lease: None
    reasons: dict[str, str] = field(default_factory=dict)
    arrived: float = field(default_factory=time.monotonic)
    room_was_made: bool = False  # a server was stopped for it
    backends: set[Backend] = field(init=False)

    def __post_init__(self) -> None:
        self.backends = {option.target.backend for option in self.options if not option.unsuitable}


@dataclass(frozen=True, slots=True)
class Demand:
    """A waiting ticket that one of these targets could serve, once it is loaded."""

    ticket: Ticket
    targets: list[Target]
    may_evict: bool


class Dispatcher:
    def __init__(self, gpus: GpuMonitor) -> None:
        self._gpus = gpus
        self.on_demand: Callable[[], None] = lambda: None
        self._waiting: dict[Ticket, None] = {}  # in order of arrival
        self._next_in_line: dict[Backend, Ticket | None] = {}  # holds until the line changes
        self._shortlists: dict[Route, Shortlist] = {}
        self._turns = itertools.count(1)
        self._last_picked: dict[str, int] = {}
        self._last_served: dict[tuple[str, str], int] = {}
        self._homes: Recent[tuple[str, str, int], str] = Recent(_REMEMBERED_CONVERSATIONS)

    @property
    def queued(self) -> int:
        return len(self._waiting)

    def forget_routes(self) -> None:
        self._shortlists.clear()

    def waiting(self) -> list[Ticket]:
        return list(self._waiting)

    def decide(self, ticket: Ticket) -> Decision:
        """What would happen to this ticket now. Nothing is reserved."""
        home = self._home(ticket.route, ticket.client, ticket.conversation)
        candidates = [self._snapshot(option, ticket, home) for option in ticket.options]
        decision = choose(candidates, ticket.route.settings.strategy)
        ticket.reasons = {candidates[n].name: why for n, why in decision.reasons.items()}
        return decision

    def _home(self, route: Route, client: str, conversation: Conversation | None) -> str | None:
        if conversation and not conversation.is_new and route.settings.affinity:
            return self._homes.get((client, route.name, conversation.key))
        return None

    def is_available(self, target: Target) -> bool:
        """Whether it can serve at all, now or after a wait."""
        return why_excluded(self._snapshot(Option(target), None, None)) is None

    def shortlist(
        self, route: Route, client: str, conversation: Conversation | None
    ) -> list[Target]:
        """Of many targets, a few that are worth weighing first. Empty if all should be weighed."""
        if len(route.targets) <= MOST_WEIGHED:
            return []
        if route not in self._shortlists:
            self._shortlists[route] = Shortlist(route, self._gpus)
        return self._shortlists[route].draw(self._home(route, client, conversation))

    def take_if_ideal(self, ticket: Ticket) -> Lease | None:
        """A slot now, unless some target that the ticket does not name could be better."""
        pick = self.decide(ticket).pick
        if pick is None or not ticket.options[pick].roomy:
            return None
        return self._reserve(ticket, ticket.options[pick])

    def submit(self, ticket: Ticket) -> bool:
        """Settle the ticket at once, or queue it and return False."""
        self._waiting[ticket] = None
        self._next_in_line.clear()
        if not self._try_to_settle(ticket):
            self.on_demand()
            return False
        if self._waiting:
            self._hand_out(ticket.backends)
        return True

    def demands(self) -> list[Demand]:
        """Oldest first within a priority. One that can join a load under way needs no other."""
        demands = []
        for ticket in self._waiting:
            if not any(option.target.needs_room for option in ticket.options):
                continue
            pairs = ((option, self._snapshot(option, ticket, None)) for option in ticket.options)
            usable = [(option, c) for option, c in pairs if why_excluded(c) is None]
            cold = [
                option.target
                for option, c in sorted(usable, key=lambda p: not p[1].roomy)
                if c.needs_room
            ]
            if cold and not any(c.state is State.LOADING for _, c in usable):
                loaded_could_serve = any(not c.needs_room and not c.closed for _, c in usable)
                demands.append(Demand(ticket, cold, may_evict=not loaded_could_serve))
        # Or the evicted server's own requests could take the card straight back.
        return sorted(demands, key=lambda d: (not d.ticket.room_was_made, -d.ticket.priority))

    def rule_out(self, ticket: Ticket, reasons: dict[Target, str]) -> None:
        if ticket in self._waiting:
            for option in ticket.options:
                option.unsuitable = reasons.get(option.target, option.unsuitable)
            ticket.backends = {o.target.backend for o in ticket.options if not o.unsuitable}
            self._try_to_settle(ticket)

    def withdraw(self, ticket: Ticket) -> None:
        if ticket in self._waiting:
            self._leave(ticket)
            self._hand_out(ticket.backends)

    def release(self, lease: Lease) -> None:
        backend = lease.target.backend
        backend.in_flight -= 1
        backend.tokens_in_flight -= lease.tokens
        backend.last_used = time.monotonic()
        if self._waiting:
            self._hand_out([backend])

    def backends_changed(self, backends: Collection[Backend]) -> None:
        """Their health, settings or memory moved: some tickets may start, and some never will."""
        self._next_in_line.clear()
        if not self._waiting:
            return
        affected = set(backends)
        for ticket in list(self._waiting):
            if not ticket.backends.isdisjoint(backends):
                self._try_to_settle(ticket)
                affected |= ticket.backends
        self._hand_out(affected)

    def _hand_out(self, backends: Collection[Backend]) -> None:
        """Each free slot is offered only to the ticket that is next in line for its backend.

        So a large prompt that is next for a shared pool keeps small ones out until it fits.
        """
        pending = dict.fromkeys(backends)
        while pending and self._waiting:
            backend, _ = pending.popitem()
            ticket = self._next_for(backend) if backend.has_free_slot else None
            if ticket and self._try_to_settle(ticket):
                pending |= dict.fromkeys(ticket.backends)  # it may have been next at any of them

    def _next_for(self, backend: Backend) -> Ticket | None:
        """Higher priority first, then the client served longest ago there, then the oldest."""
        if backend not in self._next_in_line:
            self._next_in_line[backend] = min(
                (ticket for ticket in self._waiting if self._could_start(ticket, backend)),
                key=lambda t: (-t.priority, self._last_served.get((backend.name, t.client), 0)),
                default=None,
            )
        return self._next_in_line[backend]

    def _could_start(self, ticket: Ticket, backend: Backend) -> bool:
        if backend not in ticket.backends or ticket.arrived > backend.closed_since:
            return False
        targets = (o.target for o in ticket.options if o.target.backend is backend)
        # Tickets from before a reload can have a floor that others do not.
        return any(
            not t.needs_room and (not t.min_free_vram or self.is_available(t)) for t in targets
        )

    def _leave(self, ticket: Ticket) -> None:
        del self._waiting[ticket]
        self._next_in_line.clear()

    def _is_turn_of(self, ticket: Ticket, backend: Backend) -> bool:
        return not backend.has_free_slot or self._next_for(backend) in (ticket, None)

    def _try_to_settle(self, ticket: Ticket) -> bool:
        decision = self.decide(ticket)
        pick = decision.pick
        if pick is None and decision.can_wait:
            return False
        self._leave(ticket)
        ticket.settle(None if pick is None else self._reserve(ticket, ticket.options[pick]))
        return True

    def _reserve(self, ticket: Ticket, option: Option) -> Lease:
        backend = option.target.backend
        backend.in_flight += 1
        backend.tokens_in_flight += option.tokens
        turn = next(self._turns)
        self._last_picked[backend.name] = self._last_served[backend.name, ticket.client] = turn
        if ticket.conversation:
            key = (ticket.client, ticket.route.name, ticket.conversation.key)
            self._homes.put(key, backend.name)
        return Lease(option.target, option.tokens)

    def _snapshot(self, option: Option, ticket: Ticket | None, home: str | None) -> Candidate:
        target = option.target
        backend = target.backend
        others, state = backend.others_load, backend.state
        is_alone = len(self._waiting) == (ticket in self._waiting)
        return Candidate(
            backend.name,
            enabled=backend.enabled,
            state=state,
            state_reason=backend.state_reason if state is State.DOWN else "",
            unsuitable=option.unsuitable,
            roomy=option.roomy,
            loaded=target.facts.loaded,
            slots=backend.slots,
            in_flight=backend.in_flight,
            tokens_fit=not backend.shares_context or _pool_admits(option),
            needs_room=target.needs_room,
            closed=ticket is not None and ticket.arrived > backend.closed_since,
            has_turn=ticket is None or is_alone or self._is_turn_of(ticket, backend),
            others_requests=others.running + others.waiting,
            kv_used=others.kv_used,
            free_vram=self._gpus.free_on_tightest(target.cards) if target.cards else None,
            min_free_vram=target.min_free_vram,
            holds_prefix=backend.name == home,
            last_picked=self._last_picked.get(backend.name, 0),
        )


def _pool_admits(option: Option) -> bool:
    backend, pool = option.target.backend, option.target.window
    return not backend.in_flight or not pool or backend.tokens_in_flight + option.tokens <= pool
