"""Keeps the running servers in step with what waiting requests need.

Each round looks at the state afresh and takes one step for each need: start, make room, wait,
or refuse. Nothing is remembered between rounds but the processes themselves.
"""

import asyncio
import contextlib
import math
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from functools import cache

from proxy.config.schema import Config
from proxy.core.log import logger
from proxy.core.tasks import spawn, supervise, wait_at_most
from proxy.fleet.backend import Backend, Phase, Trouble
from proxy.fleet.catalog import Target
from proxy.fleet.fleet import Fleet
from proxy.gpus.cards import Card
from proxy.hosting.load_decision import (
    LEAVING,
    Begin,
    EvictionPolicy,
    LoadAction,
    LoadJob,
    MakeRoom,
    Placement,
    Postpone,
    SelfLoad,
    Shortage,
    Start,
    Wake,
    start_of,
)
from proxy.hosting.managed_server import ManagedServer, Work
from proxy.hosting.saved_kv_caches import SavedKvCaches
from proxy.hosting.server_log import ServerLog
from proxy.hosting.started_server import StartedServer
from proxy.hosting.vram_breakdown import Portion, obstacle_to, portions_of
from proxy.hosting.vram_ledger import NamedCard, VramLedger
from proxy.scheduling.scheduler import Demand, Scheduler
from proxy.telemetry.metrics import Metrics

_ROUND_SECONDS = 0.25
_QUICKEST_NOTICE_OF_A_JOB = 0.5
_TIME_TO_QUEUE_AGAIN = 1.0


@dataclass(slots=True)
class _Round:
    placement: Placement
    making_way: set[Backend] = field(default_factory=set)
    steps: dict[tuple[LoadJob, EvictionPolicy, object], LoadAction] = field(
        default_factory=dict
    )  # those taken
    obstacles: dict[LoadJob, str] = field(default_factory=dict)
    longest_request: dict[Backend, int] = field(default_factory=lambda: defaultdict(int))


class Supervisor:
    def __init__(
        self,
        fleet: Fleet,
        scheduler: Scheduler,
        ledger: VramLedger,
        metrics: Metrics,
        caches: SavedKvCaches,
    ) -> None:
        self._fleet = fleet
        self._scheduler = scheduler
        self._ledger = ledger
        self._metrics = metrics
        self._caches = caches
        self._residents: dict[Backend, ManagedServer] = {}
        self._launchers: dict[Backend, StartedServer] = {}  # those of them that Turnout starts
        self._tasks: set[asyncio.Task[None]] = set()
        self._must_finish: set[asyncio.Task[None]] = set()  # even at shutdown
        self._checking: set[StartedServer] = set()  # whose estimates are with llama-fit-params
        self._awaiting_room: set[StartedServer] = set()  # preloads that did not fit
        self._nudged = asyncio.Event()
        ledger.used_by_ours, ledger.movable_by_us = self._used_on, self._movable_on

    def nudge(self) -> None:
        self._nudged.set()

    def configure(self, config: Config) -> None:
        self._ledger.configure(config)
        self._retire()
        self._plan_windows()
        self.nudge()

    def output_of(self, backend: Backend) -> ServerLog | None:
        launcher = self._launchers.get(backend)
        return launcher.output if launcher else None

    def portions_of(self, card: Card) -> list[Portion]:
        return portions_of(card, self._fleet, self._ledger, self._launchers.values())

    def can_unload(self, backend: Backend) -> bool:
        return backend in self._residents

    async def unload(self, backend: Backend) -> bool:
        """Returns once its replies have finished and it has gone. False if it was not there."""
        was_there = backend.phase in (Phase.STARTING, Phase.RUNNING, Phase.WAKING)
        self.dismiss(backend)
        await self.until_gone(backend)
        return was_there

    def dismiss(self, backend: Backend) -> None:
        self._residents[backend].is_dismissed = True
        self._retire()
        self.nudge()

    async def until_gone(self, backend: Backend) -> None:
        resident = self._residents.get(backend)
        while resident and (resident.is_dismissed or backend.phase is Phase.FALLING_ASLEEP):
            await asyncio.sleep(_ROUND_SECONDS / 5)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        await self._ledger.look_at_comfyuis()  # before anything is preloaded beside one
        self._plan_windows()
        self._tasks.add(supervise("watching ComfyUI", self._watch_comfyuis))
        self._tasks.add(supervise("managing the backends", self._rounds))
        self._tasks.add(supervise("watching the cards", self._watch_cards))
        try:
            yield
        finally:
            for task in self._tasks - self._must_finish:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            alive = [launcher for launcher in self._launchers.values() if launcher.process]
            await asyncio.gather(*(launcher.leave("shutdown") for launcher in alive))
            self._caches.close()

    def _spawn(self, work: Work) -> asyncio.Task[None]:
        task = spawn("managing a backend", work)
        self._tasks.add(task)
        task.add_done_callback(self._task_ended)
        return task

    def _task_ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        self._must_finish.discard(task)
        self.nudge()

    async def _watch_comfyuis(self) -> None:
        while True:
            config = self._fleet.config
            is_urgent = any(c.comfyui and c.comfyui.comes_first for c in config.gpus.values())
            await asyncio.sleep(
                min(config.poll, _QUICKEST_NOTICE_OF_A_JOB if is_urgent else math.inf)
            )
            await self._ledger.look_at_comfyuis()

    async def _watch_cards(self) -> None:
        while True:
            for launcher in self._launchers.values():
                launcher.measure()
            self._plan_windows()
            await asyncio.sleep(self._fleet.config.poll)

    def _plan_windows(self) -> None:
        """Not while memory is on the move, which would be counted twice or not at all."""
        space, is_moving = cache(self._ledger.space), cache(self._is_memory_moving)
        for backend, launcher in self._launchers.items():
            settings, sizing = backend.settings, launcher.sizing
            is_due = not (backend.told.window and sizing.is_planned and is_moving(settings.cards))
            if backend.estimator and not backend.removed and is_due:
                launcher.plan_window(space(settings.cards, settings.card_count))

    def _is_memory_moving(self, cards: tuple[str, ...]) -> bool:
        ledger, sites = self._ledger, self._ledger.usable_sites(cards)
        leaving = [r for b, r in self._residents.items() if b.phase in LEAVING]
        return any(
            ledger.is_loading(s) or ledger.awaits_memory(s) or any(s.key in r.keys for r in leaving)
            for s in sites
        )

    async def _rounds(self) -> None:
        while True:
            self._nudged.clear()
            # A preload that awaits room goes by the usual readings, so that cards may rest.
            if self._scheduler.demands() or set(self._wanted_preloads()) - self._awaiting_room:
                await self._fleet.gpus.refresh()
                self._plan_windows()
            self._round()
            busy = self._residents or self._scheduler.queued
            await wait_at_most(_ROUND_SECONDS if busy else None, self._nudged.wait())

    def _round(self) -> None:
        self._retire()
        if not all(launcher.sizing.is_planned for launcher in self._launchers.values()):
            self._plan_windows()
        this, demands = _Round(Placement(self._ledger, self._residents)), self._scheduler.demands()
        for demand in demands:
            for target in demand.targets:
                longest = this.longest_request[target.backend]
                this.longest_request[target.backend] = max(longest, demand.waiter.tokens_on(target))
        for demand in demands:
            self._meet(demand, this)
        for launcher in self._awaiting_room - set(preloads := self._wanted_preloads()):
            self._awaiting_room.discard(launcher)
            launcher.backend.trouble = None
        for launcher in preloads:
            step = self._advance(start_of(launcher), EvictionPolicy.NONE, None, this)
            if isinstance(step, Shortage):
                launcher.backend.trouble = Trouble("no room", f"it is not preloaded: {step.reason}")
            if isinstance(step, Shortage) and launcher not in self._awaiting_room:
                self._awaiting_room.add(launcher)
                name = launcher.backend.name
                logger.warning("backend %s was not preloaded yet: %s", name, step.reason)
        now = time.monotonic()
        for backend, resident in self._residents.items():
            before = backend.closed_since
            if not resident.is_closing:
                backend.closed_since = min(before, now) if backend in this.making_way else math.inf
            if backend.closed_since != before:
                self._scheduler.backends_changed([backend])

    def _wanted_preloads(self) -> list[StartedServer]:
        return [
            launcher
            for backend, launcher in self._launchers.items()
            if backend.settings.preload and backend.enabled and backend.phase is Phase.STOPPED
            if not launcher.preloaded
        ]

    def _retire(self) -> None:
        """Take in new backends, and let go of what has ended, is outdated, or is idle."""
        for backend in self._fleet.backends.values():
            if backend not in self._residents:
                self._take_in(backend)
        now = time.monotonic()
        for backend, resident in list(self._residents.items()):
            resident.keep_up(now)
            if backend.outgrown_by and not self._is_room_still_wanted(backend, now):
                backend.outgrown_by = 0
            if resident.is_closing:
                backend.closed_since = -math.inf
            launcher = self._launchers.get(backend)
            if backend.removed and not (launcher and launcher.process):
                del self._residents[backend]
                resident.is_dismissed = False
                self._launchers.pop(backend, None)
            elif reason := resident.why_leave(now):
                self._see_through(resident.leave(reason))

    def _is_room_still_wanted(self, backend: Backend, now: float) -> bool:
        """The request that outgrew its window may have left, or gone elsewhere."""
        given = backend.given_context // (backend.flags.pools if backend.flags else 1)
        needs = (each for waiter in self._scheduler.waiting() for each in waiter.needs.items())
        return now - backend.outgrown_at < _TIME_TO_QUEUE_AGAIN or any(
            target.backend is backend and need.tokens > given for target, need in needs
        )

    def _take_in(self, backend: Backend) -> None:
        parts = (backend, self._fleet, self._ledger, self._metrics)
        if backend.settings.command:
            self._residents[backend] = self._launchers[backend] = StartedServer(
                *parts, self._caches
            )
        elif backend.settings.sleep or backend.phase is Phase.ASLEEP:
            self._residents[backend] = ManagedServer(*parts)

    def _see_through(self, work: Work) -> None:
        self._must_finish.add(self._spawn(work))

    def _meet(self, demand: Demand, this: _Round) -> None:
        """What fits as things stand comes first, then what needs room made, then a tight fit."""
        scheduler, waiter = self._scheduler, demand.waiter
        waiter.is_kept_off, now = False, time.monotonic()
        waiter.note_obstacles({}, now)
        loads = {
            t: this.placement.load_for(t, this.longest_request[t.backend]) for t in demand.targets
        }
        leeways = (EvictionPolicy.NONE_YET, EvictionPolicy.EVICT, EvictionPolicy.SQUEEZE)
        shortages: dict[Target, Shortage] = {}
        is_optional = not demand.may_evict or demand.may_evict_only is not None
        for leeway in leeways if demand.may_evict else (EvictionPolicy.NONE,):
            may_pass = any(each.may_pass for each in shortages.values())
            if leeway is EvictionPolicy.SQUEEZE and (may_pass or is_optional):
                break
            for target, load in loads.items():
                step = self._advance(load, leeway, demand.may_evict_only, this)
                if not isinstance(step, Shortage):
                    if isinstance(step, MakeRoom):
                        scheduler.note_room_made(waiter)
                    for backend in step.loading if isinstance(step, Postpone) else ():
                        waiter.wait_behind(backend, now)
                    if not isinstance(step, Begin) and (obstacle := self._obstacle(load, this)):
                        waiter.note_obstacles({target: obstacle}, now)
                    return
                shortages[target] = step
        reasons = {target: each.reason for target, each in shortages.items()}
        if is_optional:
            scheduler.note_no_start(waiter)
        elif any(each.may_pass for each in shortages.values()) and not demand.has_a_fallback:
            waiter.is_kept_off = True
            waiter.note_obstacles(reasons, now)
        else:
            scheduler.note_no_room(waiter, reasons)

    def _obstacle(self, load: LoadJob, this: _Round) -> str:
        if load not in this.obstacles:
            this.obstacles[load] = obstacle_to(load, self._ledger, self._residents.values())
        return this.obstacles[load]

    def _advance(
        self, load: LoadJob, leeway: EvictionPolicy, only: frozenset[Backend] | None, this: _Round
    ) -> LoadAction:
        """Take the next step toward this load, once in a round."""
        if (key := (load, leeway, only)) in this.steps:
            return this.steps[key]
        launcher = self._launchers.get(load.backend)
        if launcher and isinstance(load, Start) and launcher.sizing.wants_checking:
            if launcher not in self._checking:
                self._checking.add(launcher)
                self._spawn(self._check_estimate(launcher))
            return Postpone()
        step = this.placement.next_step(load, leeway, only)
        match step:
            case Begin():
                self._begin(load, step)
            case MakeRoom(evict, reclaim):
                for victim in evict:
                    self._see_through(victim.leave("evicted"))
                for site in reclaim:
                    self._ledger.reclaiming.add(site.key)
                    self._spawn(self._reclaim(site))
            case Postpone(making_way):
                this.making_way |= {each.backend for each in making_way}
            case Shortage() if (
                launcher and launcher.failed_sites and leeway is EvictionPolicy.EVICT
            ):
                launcher.back_off()  # the cards that are left have no room
                step = Postpone()
        this.steps[key] = step
        return step

    async def _check_estimate(self, launcher: StartedServer) -> None:
        try:
            await launcher.check_estimate()
        finally:
            self._checking.discard(launcher)

    def _used_on(self, card: str) -> int:
        return sum(r.as_tenant().uses.get(card, 0) for r in self._residents.values() if r.sites)

    def _movable_on(self, card: str) -> int:
        movable = (each for each in self._residents.values() if each.sites and each.can_make_way)
        return sum(each.as_tenant().uses.get(card, 0) for each in movable)

    async def _reclaim(self, site: NamedCard) -> None:
        try:
            comfyui, held = (
                self._ledger.comfyui_on(site.settings),
                self._ledger.held_by_comfyui(site),
            )
            if comfyui and await comfyui.free(site.card):
                logger.info("asked the idle ComfyUI on %s to free its models", site.name)
                self._metrics.comfyui_frees.labels(site.name).inc()
                self._ledger.expect_back(site, held, site.card.free)
        finally:
            self._ledger.reclaiming.discard(site.key)

    def _begin(self, load: LoadJob, step: Begin) -> None:
        if isinstance(load, Wake):
            self._see_through(self._residents[load.backend].wake(step.sites))
        elif isinstance(load, Start):
            launcher = self._launchers[load.backend]
            launcher.claim(step.sites, load.size, load.context, is_crowded=step.is_crowded)
            launcher.plan_window(self._ledger.space(load.cards, load.count))
            self._spawn(launcher.start({s.key for s in self._ledger.usable_sites(load.cards)}))
        elif isinstance(load, SelfLoad) and load.model not in load.backend.may_load:
            self._ledger.promise(load, step.sites, load.size.on_each or 0)
            load.backend.may_load.add(load.model)
            self._scheduler.backends_changed([load.backend])
            self._spawn(self._hold_promise(load, step.sites))

    async def _hold_promise(self, load: SelfLoad, sites: list[NamedCard]) -> None:
        """Until a server that loads by itself has done so, or its requests have ended."""
        backend, model = load.backend, load.model
        try:
            while backend.in_flight and not backend.facts_of(model).loaded:
                await asyncio.sleep(_ROUND_SECONDS)
            await self._fleet.probe_afresh(backend)
            if backend.facts_of(model).loaded:
                await self._ledger.until_taken(load, sites, load.size.on_each or 0)
        finally:
            backend.may_load.discard(model)
            self._ledger.release(load)
