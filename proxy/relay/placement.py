"""Getting a request a slot on a backend that can hold it, or the reason why there is none."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from proxy.config.schema import Config
from proxy.context.counter import TokenCounter
from proxy.engines.failures import Cause, Failure
from proxy.errors import ApiError, overflow
from proxy.fleet.catalog import Route, Target
from proxy.fleet.fleet import Fleet
from proxy.relay.job import Job
from proxy.relay.meter import Meter
from proxy.relay.sizing import Sizer
from proxy.routing.dispatcher import Dispatcher, Lease, Option, Ticket

_RETRY_AFTER = 5
_MORE_THAN_ANY_POOL = 1 << 40


def error_for(backend: str, failure: Failure) -> ApiError:
    if failure.cause is Cause.TIMEOUT:
        return ApiError(504, "backend_timeout", f"backend {backend} timed out: {failure.message}")
    status = failure.status or 502
    if status < 500:
        message = f"backend {backend} refused the request: {failure.message}"
        wait = _RETRY_AFTER if status == 429 else None
        return ApiError(status, "backend_refused", message, retry_after=wait)
    return ApiError(502, "backend_failed", f"backend {backend} failed: {failure.message}")


class Placement:
    """Holds at most one lease, which only `release` gives back."""

    def __init__(
        self,
        route: Route,
        job_for: Callable[[Route], Job],
        dispatcher: Dispatcher,
        counter: TokenCounter,
        fleet: Fleet,
        config: Config,
        meter: Meter,
    ) -> None:
        self._job_for = job_for
        self._dispatcher = dispatcher
        self._counter = counter
        self._fleet = fleet
        self._config = self._routes_from = config
        self._meter = meter
        self._routes = [route, *route.fallbacks]
        self._sizers: dict[Route, Sizer] = {}
        self._failed: dict[Target, Failure] = {}
        self._reasons: dict[Route, dict[str, str]] = {}
        self._admitted = False
        self._settled: asyncio.Event | None = None
        self._patience_left = config.timeouts.queue
        self.wants_whole_pool = False
        self.lease: Lease | None = None

    def rule_out(self, target: Target, failure: Failure) -> None:
        self._failed[target] = failure

    def stay_with(self, route: Route) -> None:
        """Another model cannot go on with this one's reply."""
        self._routes = [route]

    def release(self) -> None:
        if lease := self.lease:
            self.lease = None
            self._dispatcher.release(lease)

    async def acquire(self) -> tuple[Sizer, Target]:
        best_count = False
        while True:
            for route in self._routes:
                sizer = self._sizer(route)
                job, call = sizer.job, sizer.job.call
                if shortlist := self._dispatcher.shortlist(route, call.client, call.conversation):
                    ticket = self._ticket(job, await self._options(sizer, shortlist, best_count))
                    self.lease = self._dispatcher.take_if_ideal(ticket)
                if not self.lease:
                    options = await self._options(sizer, route.targets, best_count)
                    ticket = self._ticket(job, options)
                    if not self._dispatcher.submit(ticket):
                        await self._queue(ticket)
                self._note_outcome(ticket)
                if self.lease:
                    return sizer, self.lease.target
            if await self._follow_reload():
                continue
            if not any(self._sizer(route).too_small for route in self._routes):
                raise self._refusal()
            if not (self._fits_nowhere() and await self._truncate()):
                if best_count:
                    raise self._refusal()
                best_count = True  # a refusal must rest on the real numbers

    async def _follow_reload(self) -> bool:
        """A reload may have moved the model to other backends while this request waited."""
        fleet, (route, *_) = self._fleet, self._routes
        if fleet.config is self._routes_from or self._sizer(route).job.is_continuing:
            return False
        await fleet.wait_for_first_probes()
        self._routes_from = fleet.config
        # Never by an alias: that is another model, which this client may not be allowed.
        if moved := fleet.catalog.routes.get(route.name):
            self._routes = [moved, *moved.fallbacks]
        return moved is not None

    def _sizer(self, route: Route) -> Sizer:
        if route not in self._sizers:
            self._sizers[route] = Sizer(self._job_for(route), self._counter)
        return self._sizers[route]

    async def _options(self, sizer: Sizer, targets: list[Target], best_count: bool) -> list[Option]:
        is_first_try = not self._admitted and not sizer.too_small
        if is_first_try and (at_hand := sizer.options_at_hand(targets)):
            return at_hand
        options = {}
        # Those that can count go first, so that the others can share the result.
        for target in sorted(targets, key=lambda t: not (t.backend.enabled and t.facts.loaded)):
            if target in self._failed:
                options[target] = Option(target, unsuitable="it failed this request")
                continue
            options[target] = option = await sizer.option(target, best_count=best_count)
            if self.wants_whole_pool:
                option.tokens = _MORE_THAN_ANY_POOL
        return [options[target] for target in targets]

    def _ticket(self, job: Job, options: list[Option]) -> Ticket:
        call = job.call
        return Ticket(
            job.route, options, call.client, call.priority, call.conversation, self._settle
        )

    def _settle(self, lease: Lease | None) -> None:
        self.lease = lease  # held from this moment, even if the waiter is being cancelled
        if self._settled:
            self._settled.set()

    def _note_outcome(self, ticket: Ticket) -> None:
        self._reasons[ticket.route] = ticket.reasons
        self._meter.passed_over |= ticket.reasons
        if self.lease:
            self._admitted = True
            self._meter.passed_over.pop(self.lease.target.backend.name, None)

    async def _queue(self, ticket: Ticket) -> None:
        self._settled = settled = asyncio.Event()
        began, patience = time.monotonic(), self._config.timeouts.queue
        starting_before = {backend: backend.seconds_starting for backend in ticket.backends}

        def time_left() -> float:
            """A start has its own timeout, so the clock stands still for it."""
            starting = max(b.seconds_starting - then for b, then in starting_before.items())
            return self._patience_left - (time.monotonic() - began - starting)

        try:
            if self._dispatcher.queued > self._config.limits.max_queued and not self._admitted:
                raise self._busy("the queue is full", ticket)
            while not settled.is_set():
                if (left := time_left()) <= 0:
                    raise self._busy(f"no slot came free within {patience:g} s", ticket)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(max(left, 0.05)):
                        await settled.wait()
        finally:
            self._dispatcher.withdraw(ticket)
            self._patience_left = time_left()
            self._meter.queue_wait += time.monotonic() - began

    @staticmethod
    def _busy(problem: str, ticket: Ticket) -> ApiError:
        reasons = "; ".join(f"{name}: {why}" for name, why in ticket.reasons.items())
        message = f"{problem} for model {ticket.route.name} ({reasons}). Try again shortly"
        return ApiError(429, "queue_full", message, retry_after=_RETRY_AFTER)

    def _fits_nowhere(self) -> bool:
        """If one that is away would fit, this is no overflow: agents would compact for good."""
        return all(self._sizer(route).too_small.issuperset(route.targets) for route in self._routes)

    async def _truncate(self) -> bool:
        for route in self._routes:
            sizer = self._sizer(route)
            usable = [target for target in route.targets if self._dispatcher.is_available(target)]
            if (
                usable
                and route.settings.context.overflow == "truncate"
                and not sizer.job.is_continuing
                and await sizer.truncate(max(usable, key=lambda target: target.cap or 0))
            ):
                return True
        return False

    def _refusal(self) -> ApiError:
        if self._failed:
            target, failure = next(reversed(self._failed.items()))
            return error_for(target.backend.name, failure)
        pairs = [(self._sizer(route), target) for route in self._routes for target in route.targets]
        if pairs and self._fits_nowhere():
            numbers = (sizer.refusal_numbers(target) for sizer, target in pairs)
            self._meter.context_action(self._routes[0].name, "reject")
            return overflow(*max(numbers, key=lambda pair: pair[1]))
        reasons = "; ".join(
            f"{name}: {why}" for route in self._routes for name, why in self._reasons[route].items()
        )
        message = f"no backend can serve model {self._routes[0].name} now "
        message += f"({reasons or 'none of them lists it'})"
        return ApiError(503, "no_backend", message, retry_after=_RETRY_AFTER)
