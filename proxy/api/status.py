"""Everything that `turnout status` and the status page show. It holds no key and no prompt."""

import time

from proxy.fleet.backend import Backend, Phase
from proxy.fleet.catalog import Route
from proxy.fleet.fleet import unknown_limits
from proxy.fleet.health import State
from proxy.gpus.listing import card_as_json
from proxy.jsonio import Json
from proxy.relay.exchange import Services
from proxy.reloading import Reloader
from proxy.routing.dispatcher import Ticket

_MOST_WAITERS_SHOWN = 100


def _state(backend: Backend) -> str:
    if not backend.enabled:
        has_process = backend.settings.command and backend.phase not in (
            Phase.STOPPED,
            Phase.FAILED,
        )
        return "draining" if backend.in_flight or has_process else "disabled"
    return backend.phase if backend.phase in (Phase.STARTING, Phase.STOPPING) else backend.state


def _backend(backend: Backend, services: Services) -> Json:
    is_idle_command = backend.settings.command and backend.phase is not Phase.RUNNING
    return {
        "name": backend.name,
        "url": None if is_idle_command else backend.peer.url,
        "engine": backend.engine.name if backend.facts.models else None,
        "enabled": backend.enabled,
        "state": _state(backend),
        "reason": backend.state_reason
        if backend.state is State.DOWN
        else backend.start_failure or None,
        "in_flight": backend.in_flight,
        "slots": backend.slots,
        "tokens_per_second": services.activity.tokens_per_second(backend),
        "gpus": list(backend.placed_on) or backend.settings.gpus,
    }


def _model(route: Route) -> Json:
    return {
        "name": route.name,
        "aliases": route.settings.aliases,
        "backends": [target.backend.name for target in route.targets],
        "cap": route.cap,
    }


def _waiter(ticket: Ticket) -> Json:
    return {
        "model": ticket.route.name,
        "client": ticket.client,
        "priority": ticket.priority,
        "seconds": round(time.monotonic() - ticket.arrived, 1),
        "reasons": ticket.reasons,
    }


def status(services: Services, reloader: Reloader | None) -> Json:
    fleet, waiting = services.fleet, services.dispatcher.waiting()
    backends = fleet.backends.values()
    unknown = [warning for backend in backends for warning in unknown_limits(backend)]
    return {
        "config": {
            "path": reloader and str(reloader.path),
            "problems": reloader.problems if reloader else [],
        },
        "warnings": fleet.gpus.warnings(patient=True)
        + unknown
        + (reloader.awaiting_restart() if reloader else []),
        "gpus": [card_as_json(name, card) for name, card in fleet.gpus.cards()],
        "backends": [_backend(backend, services) for backend in backends],
        "models": [_model(route) for route in fleet.catalog.routes.values()],
        "queued": len(waiting),
        "queue": [_waiter(ticket) for ticket in waiting[:_MOST_WAITERS_SHOWN]],
        "recent": services.activity.recent_requests(),
    }
