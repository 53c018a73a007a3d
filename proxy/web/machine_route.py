"""The report that a Turnout in front of this one routes by. Making it starts and wakes nothing."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from proxy.config.model_settings import ReasoningSettings
from proxy.config.schema import ClientSettings
from proxy.engines import machine_report
from proxy.engines.machine_report import CardPortion, MachineReport, Offer, ReportedCard
from proxy.fleet.catalog import Model, Target
from proxy.fleet.fleet import Fleet
from proxy.hosting.supervisor import Prospect, Supervisor
from proxy.prediction.forecaster import Forecaster
from proxy.relay.refusals import COMES_BACK
from proxy.scheduling.scheduler import Scheduler
from proxy.telemetry.running_requests import RunningRequests
from proxy.upstream.peer import via_in
from proxy.web.access import Gate
from proxy.web.info_routes import json_reply
from proxy.web.models import visible_names

_BOOT_SECONDS = 120  # A server that is silent for longer than this is not coming with the boot.


class _Others(NamedTuple):
    """The requests that did not come through the Turnout that asks."""

    running: Counter[object]  # by what they share their slots with
    waiting: Counter[str]  # by model


def _server_of(target: Target) -> object:
    return target.backend, target.own_server


def _capabilities(model: Model) -> dict[str, bool]:
    lacking = (c for c in model.ever_lacking if all(model.lacks(t, c) for t in model.targets))
    return dict.fromkeys(lacking, False) | dict.fromkeys(model.capabilities, True)


def _mode(settings: ReasoningSettings, targets: Iterable[Target]) -> str:
    """A mode that is not set here comes from the machines further on."""
    further = (each.offer.reasoning_mode for each in targets if each.offer)
    return settings.mode if "mode" in settings.model_fields_set else next(further, settings.mode)


def _slots(prospects: Mapping[Target, Prospect]) -> int | None:
    """One server is enough if it must push others out, but all count that could simply start."""
    counted = [t for t, each in prospects.items() if not each.evicts] or list(prospects)[:1]
    if any(target.is_loaded and target.slots is None for target in counted):
        return None
    return sum(target.slots or 1 for target in counted) or None


@dataclass(frozen=True)
class MachineRoute:
    gate: Gate
    fleet: Fleet
    scheduler: Scheduler
    forecaster: Forecaster
    supervisor: Supervisor
    running: RunningRequests
    began: float

    def routes(self) -> list[Route]:
        return [Route(machine_report.PATH, self._report)]

    async def _report(self, request: Request) -> Response:
        _, client = self.gate.identify(request.scope, request.headers)
        front = frozenset(via_in(request.headers))
        names: dict[Model, list[str]] = {}
        for name, model in visible_names(self.fleet.catalog, client).items():
            names.setdefault(model, []).append(name)
        onward = [t for model in names for t in model.targets if not t.leads_to(front)]
        if self.fleet.id in front:  # It is asking itself.
            onward = []
        prospects = self.supervisor.prospects(onward)
        others = self._others(front)
        shown = {target.backend.name for target in onward}
        report = MachineReport(
            turnout=self.fleet.id,
            models=tuple(self._offer(*each, client, prospects, others) for each in names.items()),
            cards=tuple(self._cards(shown)),
            queued=self.scheduler.queued,
            is_starting=self._is_starting(),
        )
        return json_reply(request, report.model_dump())

    def _is_starting(self) -> bool:
        awaited = (b for b in self.fleet.backends.values() if not (b.settings.command or b.is_away))
        return self.scheduler.now() < self.began + _BOOT_SECONDS and any(
            each.enabled and not (each.facts.models or each.health.is_up) for each in awaited
        )

    def _others(self, front: frozenset[str]) -> _Others:
        others = _Others(Counter(), Counter())
        for record in self.running:
            if record.ended or not front.isdisjoint(record.via):
                continue
            if record.attempts and not record.attempts[-1].ended:
                others.running[_server_of(record.attempts[-1].target)] += 1
            elif record.first_claimed:
                others.waiting[record.model] += 1
        return others

    def _offer(
        self,
        model: Model,
        names: list[str],
        client: ClientSettings,
        known: Mapping[Target, Prospect],
        others: _Others,
    ) -> Offer:
        name, *aliases = names
        onward = {target: known[target] for target in model.targets if target in known}
        if model.targets and not onward:
            return Offer(name=name, aliases=aliases, obstacle=COMES_BACK, comes_back=True)
        able = {target: each for target, each in onward.items() if not each.obstacle}
        obstacles = (f"{target.backend.name}: {each.obstacle}" for target, each in onward.items())
        now = self.scheduler.now()
        seconds = min((self.forecaster.load_seconds(t, now) for t in able), default=math.inf)
        free = [self._free_vram(target) for target in able]
        return Offer(
            name=name,
            aliases=aliases,
            window=max(filter(None, (target.cap for target in onward)), default=None),
            slots=_slots(able),
            size_bytes=model.size,
            capabilities=_capabilities(model),
            takes_longer_prompts=model.settings.context.overflow == "truncate"
            or any((each.cap or math.inf) > (model.cap or 0) for each in model.fallbacks),
            reasoning_mode=_mode(client.reasoning.over(model.settings.reasoning), onward),
            continues_answers=any(target.can_continue(thinking=False) for target in able),
            continues_thinking=any(target.can_continue(thinking=True) for target in able),
            is_loaded=any(target.is_loaded for target in able),
            load_seconds=seconds if seconds < math.inf else None,
            obstacle="" if able else "; ".join(obstacles) or "no backend lists it",
            free_vram_bytes=max((each for each in free if each is not None), default=None),
            running=sum(others.running[_server_of(t)] + t.others_load.running for t in able),
            waiting=others.waiting[model.name] + sum(t.others_load.waiting for t in able),
            via=sorted({each for target in onward for each in target.via}),
        )

    def _free_vram(self, target: Target) -> int | None:
        """A server that has yet to be placed would go on the emptiest of its cards."""
        gpus = self.fleet.gpus
        if target.cards or not (choices := target.backend.settings.place_on):
            return target.free_vram(gpus)
        free = (gpus.free_on_tightest((self.fleet.config.card(name),)) for name in choices)
        return max((each for each in free if each is not None), default=None)

    def _cards(self, shown: set[str]) -> Iterator[ReportedCard]:
        """A client is told only of its own models, and of no process."""
        for name, card in self.fleet.gpus.cards():
            settings = self.fleet.config.card(name) if name else None
            portions = self.supervisor.portions_of(card)
            named = [each for each in portions if each.kind == "backend" and each.name in shown]
            told = [CardPortion(**each._asdict()) for each in named]
            if rest := sum(each.bytes for each in portions if each not in named):
                told.append(CardPortion(name="other programs", bytes=rest))
            yield ReportedCard(
                name=name or card.identity,
                vendor=card.vendor,
                product=card.product,
                free_bytes=card.free and max(card.free, 0),
                total_bytes=card.total,
                reserve_bytes=settings.reserve if settings else 0,
                unified=card.unified,
                enabled=settings is None or settings.enabled,
                portions=told,
            )
