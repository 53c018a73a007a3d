"""Everything that `turnout status` and the status page show. It holds no key and no prompt."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from proxy.admin.jobs import Jobs
from proxy.admin.model_list import cards_taken_from, model_as_json
from proxy.admin.toggles import Toggles, entry_of, is_set_by_profile, switch_as_json
from proxy.cluster.membership import Membership
from proxy.config.schema import Switchable
from proxy.core.jsonio import Json
from proxy.fleet.backend import Backend
from proxy.fleet.fleet import Fleet, unknown_limits
from proxy.fleet.folder_backends import FolderBackend
from proxy.fleet.health import State
from proxy.fleet.lifecycle import Phase, Trouble, TroubleKind
from proxy.fleet.machine_cards import cards_of_machines
from proxy.gpus.cards import Card
from proxy.gpus.listing import card_as_json
from proxy.hosting.supervisor import Supervisor
from proxy.pulling.puller import served_folders
from proxy.scheduling.pick import Candidate, why_excluded
from proxy.scheduling.scheduler import Scheduler
from proxy.scheduling.waiter import Waiter
from proxy.telemetry.reporter import Reporter
from proxy.telemetry.request_log import RequestLog
from proxy.usage.recorder import UsageRecorder
from proxy.web.access import Gate, Role

_MOST_WAITERS_SHOWN = 100
_RECENT = 50


def _state(backend: Backend) -> str:
    if not backend.enabled:
        return "draining" if backend.in_flight or backend.has_process else "disabled"
    is_changing = backend.phase in (Phase.STARTING, Phase.STOPPING, Phase.WAKING)
    return backend.phase if is_changing else backend.state


def _trouble(backend: Backend, fleet: Fleet) -> Trouble | None:
    if not backend.enabled:
        return None
    if taken := cards_taken_from(backend, fleet.config):
        return Trouble(
            TroubleKind.NO_CARD, f"it gets no requests while {', '.join(taken)} is taken back"
        )
    lifecycle = backend.lifecycle
    if backend.state is State.STOPPED and lifecycle.start_failure:
        return lifecycle.trouble or Trouble(TroubleKind.FAILED_START, lifecycle.start_failure)
    if backend.state is not State.UP:
        return lifecycle.trouble
    if not (backend.facts.models or backend.health.has_served or backend.facts.machine):
        reason = "it lists no models and has served no request, so its `url` may be wrong"
        return Trouble(TroubleKind.NO_MODELS, reason)
    offers = backend.facts.machine.own_models if backend.facts.machine else []
    if offers and all(each.obstacle for each in offers):
        return Trouble(TroubleKind.CANNOT_SERVE, offers[0].obstacle)
    if floor := backend.settings.min_free_vram:
        cards = fleet.cards_of(backend)
        free = fleet.gpus.free_on_tightest(cards) if cards else None
        if shortage := why_excluded(Candidate(free_vram=free, min_free_vram=floor)):
            return Trouble(TroubleKind.SHORT_OF_MEMORY, shortage)
    return None


def _machine(backend: Backend) -> Json | None:
    if (report := backend.facts.machine) is None or backend.state is not State.UP:
        return None
    fields = {"name", "is_loaded", "load_seconds", "obstacle", "slots", "running", "waiting"}
    models = [each.model_dump(include=fields) for each in report.own_models]
    return {"queued": report.queued, "models": models}


def _waiter(waiter: Waiter, scheduler: Scheduler) -> Json:
    return {
        "model": waiter.claim.model.name,
        "client": waiter.claim.client,
        "priority": waiter.claim.priority,
        "seconds": round(scheduler.now() - waiter.arrived, 1),
        "reasons": scheduler.why_waiting(waiter),
    }


@dataclass(frozen=True)
class Status:
    fleet: Fleet
    scheduler: Scheduler
    supervisor: Supervisor
    reporter: Reporter
    request_log: RequestLog
    toggles: Toggles
    recorder: UsageRecorder
    membership: Membership
    gate: Gate
    jobs: Jobs

    def as_json(self, role: Role) -> Json:
        fleet = self.fleet
        reloader = self.toggles.reloader
        config = self.fleet.config
        cluster = self.membership.status()
        waiting = self.scheduler.waiting()
        return {
            "run": fleet.id,
            "config": {
                "path": reloader and str(reloader.path),
                "problems": reloader.problems if reloader else [],
                "profile": config.profile if config.profile in config.profiles else None,
                "profiles": list(config.profiles),
                "folders": served_folders(config),
                "capture": config.capture,
            },
            "warnings": list(self._warnings()),
            "cluster": cluster and {"connected": cluster.is_joined, "replicas": cluster.replicas},
            "gpus": [
                *(self._card(name, card) for name, card in fleet.gpus.cards()),
                *cards_of_machines(fleet.backends.values()),
            ],
            "backends": [self._backend(each, role) for each in fleet.backends.values()],
            "models": [model_as_json(each, config) for each in fleet.catalog.models.values()],
            "clients": list(config.clients),
            "queued": len(waiting),
            "queue": [_waiter(each, self.scheduler) for each in waiting[:_MOST_WAITERS_SHOWN]],
            "jobs": self.jobs.as_json() if role is Role.ADMIN else [],
            "role": role,
            "needs_a_key": not self.gate.is_open,
            "uses_own_admin_key": self.gate.uses_own_admin_key,
            "recent": self.request_log.recent(_RECENT),
        }

    def _warnings(self) -> Iterator[str]:
        fleet = self.fleet
        reloader = self.toggles.reloader
        yield from fleet.gpus.warnings(patient=True)
        for backend in fleet.backends.values():
            yield from unknown_limits(backend)
        cluster = self.membership.status()
        cluster_problem = cluster and cluster.problem
        yield from filter(None, (self.gate.warning, self.recorder.problem, cluster_problem))
        yield from map(fleet.secrets.hide, self.toggles.effective.latest.warnings)
        if reloader:
            yield from (*reloader.awaiting_restart(), *reloader.warnings)

    def _backend(self, backend: Backend, role: Role) -> Json:
        settings = backend.settings
        is_idle_command = backend.settings.command and backend.phase is not Phase.RUNNING
        trouble = _trouble(backend, self.fleet)
        if trouble and trouble.kind is TroubleKind.CRASHED and role is Role.VIEWER:
            trouble = trouble._replace(reason="it has exited")  # Its last words can quote a prompt.
        reason = (
            backend.state_reason if backend.state is State.DOWN else backend.lifecycle.start_failure
        )
        if backend.is_away and not (reason or backend.facts.models):
            reason = f"it has never answered ({backend.health.reason}), so its `url` may be wrong"
        return {
            "name": backend.name,
            "entry": entry_of(backend),
            "url": None if is_idle_command else backend.peer.url,
            "file": settings.model.path if isinstance(settings, FolderBackend) else None,
            "engine": backend.engine.name if backend.facts.models else None,
            **switch_as_json(backend.settings),
            "server": backend.settings.server_digest,
            "state": _state(backend),
            "trouble": trouble and trouble.kind,
            "reason": reason or (trouble and trouble.reason),
            "is_started_by_turnout": bool(backend.settings.command),
            "can_switch": bool(self.toggles.reloader),
            "is_set_by_profile": is_set_by_profile(
                self.fleet.config, "backends", entry_of(backend)
            ),
            "can_wake": bool(settings.wake),
            "is_leaving": backend.lifecycle.closed_since < math.inf,
            "can_unload": self.supervisor.can_unload(backend),
            "in_flight": backend.in_flight,
            "in_flight_elsewhere": self.membership.slots.running_elsewhere(backend),
            "slots": backend.slots,
            "tokens_per_second": self.reporter.tokens_per_second(backend),
            "gpus": backend.card_names,
            "machine": _machine(backend),
        }

    def _card(self, name: str | None, card: Card) -> Json:
        settings = self.fleet.config.card(name) if name else None
        return {
            **card_as_json(name, card),
            **switch_as_json(settings or Switchable()),
            "backends": [each.name for each in self.toggles.backends_on(name)] if name else [],
            "is_set_by_profile": is_set_by_profile(self.fleet.config, "gpus", name or ""),
            "reserve_bytes": settings.reserve if settings else 0,
            "portions": [each._asdict() for each in self.supervisor.portions_of(card)],
        }
