"""Everything that `turnout status` and the status page show. It holds no key and no prompt."""

import time

from proxy.admin.steering import Steering, entry_of, switch_as_json
from proxy.config.schema import Switchable
from proxy.core.jsonio import Json
from proxy.fleet.backend import Backend, Phase
from proxy.fleet.catalog import Model
from proxy.fleet.fleet import Fleet, unknown_limits
from proxy.fleet.health import State
from proxy.gpus.cards import Card
from proxy.gpus.listing import card_as_json
from proxy.scheduling.scheduler import Scheduler
from proxy.scheduling.sharing import Sharing
from proxy.scheduling.waiter import Waiter
from proxy.telemetry.books import Books
from proxy.telemetry.reporter import Reporter

_MOST_WAITERS_SHOWN = 100


def _state(backend: Backend) -> str:
    if not backend.enabled:
        has_process = backend.settings.command and backend.phase not in (
            Phase.STOPPED,
            Phase.FAILED,
        )
        return "draining" if backend.in_flight or has_process else "disabled"
    is_changing = backend.phase in (Phase.STARTING, Phase.STOPPING, Phase.WAKING)
    return backend.phase if is_changing else backend.state


def _backend(backend: Backend, reporter: Reporter, sharing: Sharing | None) -> Json:
    is_idle_command = backend.settings.command and backend.phase is not Phase.RUNNING
    return {
        "name": backend.name,
        "entry": entry_of(backend),
        "url": None if is_idle_command else backend.peer.url,
        "engine": backend.engine.name if backend.facts.models else None,
        **switch_as_json(backend.settings),
        "server": backend.settings.server_digest,
        "state": _state(backend),
        "reason": backend.state_reason
        if backend.state is State.DOWN
        else backend.start_failure or None,
        "in_flight": backend.in_flight,
        "in_flight_elsewhere": sharing.running_elsewhere(backend) if sharing else 0,
        "slots": backend.slots,
        "tokens_per_second": reporter.tokens_per_second(backend),
        "gpus": list(backend.placed_on) or backend.settings.gpus,
    }


def _card(name: str | None, card: Card, steering: Steering) -> Json:
    switch = steering.fleet.config.card(name) if name else Switchable()
    backends = [backend.name for backend in steering.backends_on(name)] if name else []
    return {**card_as_json(name, card), **switch_as_json(switch), "backends": backends}


def _model(model: Model) -> Json:
    return {
        "name": model.name,
        "aliases": model.settings.aliases,
        "backends": [target.backend.name for target in model.targets],
        "cap": model.cap,
    }


def _waiter(waiter: Waiter, scheduler: Scheduler) -> Json:
    return {
        "model": waiter.claim.model.name,
        "client": waiter.claim.client,
        "priority": waiter.claim.priority,
        "seconds": round(time.monotonic() - waiter.arrived, 1),
        "reasons": scheduler.why_waiting(waiter),
    }


def status(
    fleet: Fleet,
    scheduler: Scheduler,
    reporter: Reporter,
    steering: Steering,
    books: Books,
    sharing: Sharing | None,
) -> Json:
    cluster = sharing.cluster if sharing else None
    reloader, config = steering.reloader, fleet.config
    backends, waiting = fleet.backends.values(), scheduler.waiting()
    unknown = [warning for backend in backends for warning in unknown_limits(backend)]
    return {
        "config": {
            "path": reloader and str(reloader.path),
            "problems": reloader.problems if reloader else [],
            "profile": config.profile if config.profile in config.profiles else None,
            "profiles": list(config.profiles),
        },
        "warnings": fleet.gpus.warnings(patient=True)
        + unknown
        + [each for each in (books.problem, cluster and cluster.problem) if each]
        + list(map(fleet.secrets.hide, steering.discovery.latest.warnings))
        + (reloader.awaiting_restart() + reloader.warnings if reloader else []),
        "cluster": cluster and {"connected": cluster.is_joined, "replicas": cluster.replicas},
        "gpus": [_card(name, card, steering) for name, card in fleet.gpus.cards()],
        "backends": [_backend(backend, reporter, sharing) for backend in backends],
        "models": [_model(model) for model in fleet.catalog.models.values()],
        "queued": len(waiting),
        "queue": [_waiter(waiter, scheduler) for waiter in waiting[:_MOST_WAITERS_SHOWN]],
        "recent": reporter.recent_requests(),
    }
