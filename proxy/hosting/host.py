"""Keeps the running servers in step with what waiting requests need.

Each round looks at the state afresh and takes one step for each need: start, make room, wait,
or refuse. Nothing is remembered between rounds but the processes themselves.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from proxy.config.schema import Config
from proxy.core.log import logger
from proxy.core.tasks import spawn, supervise, wait_at_most
from proxy.fleet.backend import Backend, Phase
from proxy.fleet.catalog import Target
from proxy.fleet.fleet import Fleet
from proxy.hosting.launcher import Launcher
from proxy.hosting.ledger import Ledger, Site
from proxy.hosting.planning import Plan, Tenant, plan_load
from proxy.hosting.resident import Resident, Work
from proxy.hosting.saved_caches import SavedCaches
from proxy.scheduling.scheduler import Demand, Scheduler
from proxy.telemetry.metrics import Metrics

_ROUND_SECONDS = 0.25
_LEAVING = (Phase.STOPPING, Phase.FALLING_ASLEEP)


@dataclass(frozen=True, slots=True)
class _Load:
    """A model to bring onto cards."""

    backend: Backend
    cards: tuple[str, ...]
    count: int
    need: int


@dataclass(frozen=True, slots=True)
class _Start(_Load):
    """By starting its server."""


@dataclass(frozen=True, slots=True)
class _Wake(_Load):
    """By waking its server, which sleeps."""


@dataclass(frozen=True, slots=True)
class _SelfLoad(_Load):
    """By letting a server that runs already load it."""

    model: str


_BEGINS_FROM = {_Start: Phase.STOPPED, _Wake: Phase.ASLEEP}


@dataclass(slots=True)
class _Round:
    claimed: set[str] = field(default_factory=set)  # cards that an earlier request waits for
    making_way: set[Backend] = field(default_factory=set)
    evicting: bool = False  # for the request that is being considered
    # For each load considered: why it cannot happen, or None if it is under way.
    verdicts: dict[tuple[_Load, bool], str | None] = field(default_factory=dict)


class Host:
    def __init__(
        self,
        fleet: Fleet,
        scheduler: Scheduler,
        ledger: Ledger,
        metrics: Metrics,
        caches: SavedCaches,
    ) -> None:
        self._fleet = fleet
        self._scheduler = scheduler
        self._ledger = ledger
        self._metrics = metrics
        self._caches = caches
        self._residents: dict[Backend, Resident] = {}
        self._launchers: dict[Backend, Launcher] = {}  # those of them that Turnout starts
        self._tasks: set[asyncio.Task[None]] = set()
        self._must_finish: set[asyncio.Task[None]] = set()  # even at shutdown
        self._reclaiming: set[str] = set()
        self._nudged = asyncio.Event()
        ledger.used_by_ours = self._used_on

    def nudge(self) -> None:
        self._nudged.set()

    def configure(self, config: Config) -> None:
        self._ledger.configure(config.cards())
        self._retire()
        self.nudge()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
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

    async def _watch_cards(self) -> None:
        while True:
            await self._ledger.look_at_comfyuis()
            for launcher in self._launchers.values():
                launcher.measure()
            await asyncio.sleep(self._fleet.config.poll)

    async def _rounds(self) -> None:
        while True:
            self._nudged.clear()
            if self._scheduler.demands() or self._wanted_preloads():
                await self._fleet.gpus.refresh()
            self._round()
            busy = self._residents or self._scheduler.queued
            await wait_at_most(_ROUND_SECONDS if busy else None, self._nudged.wait())

    def _round(self) -> None:
        self._retire()
        this = _Round()
        for demand in self._scheduler.demands():
            this.evicting = False
            self._meet(demand, this)
            if this.evicting:
                self._scheduler.note_room_made(demand.waiter)
        for launcher in self._wanted_preloads():
            if shortage := self._advance(self._start_of(launcher, None), False, this):
                launcher.preloaded = True
                self._fleet.hints.give(
                    f"backend {launcher.backend.name} was not preloaded: {shortage}"
                )
        now = time.monotonic()
        for backend, resident in self._residents.items():
            before = backend.closed_since
            if not resident.is_outdated:
                backend.closed_since = min(before, now) if backend in this.making_way else math.inf
            if backend.closed_since != before:
                self._scheduler.backends_changed([backend])

    def _wanted_preloads(self) -> list[Launcher]:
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
            launcher = self._launchers.get(backend)
            if backend.removed and not (launcher and launcher.process):
                del self._residents[backend]
                self._launchers.pop(backend, None)
            elif reason := resident.why_leave(now):
                self._see_through(resident.leave(reason))

    def _take_in(self, backend: Backend) -> None:
        parts = (backend, self._fleet, self._ledger, self._metrics)
        if backend.settings.command:
            self._residents[backend] = self._launchers[backend] = Launcher(*parts, self._caches)
        elif backend.settings.sleep or backend.phase is Phase.ASLEEP:
            self._residents[backend] = Resident(*parts)

    def _see_through(self, work: Work) -> None:
        self._must_finish.add(self._spawn(work))

    def _meet(self, demand: Demand, this: _Round) -> None:
        loads = [self._load_for(target) for target in demand.targets]
        shortages: list[str] = []
        # Any backend that fits as things stand comes before one that needs room made.
        for may_evict in (False, True) if demand.may_evict else (False,):
            shortages = []
            for load in loads:
                if (load, may_evict) not in this.verdicts:
                    this.verdicts[load, may_evict] = self._advance(load, may_evict, this)
                if (shortage := this.verdicts[load, may_evict]) is None:
                    return
                shortages.append(shortage)
        if demand.may_evict:
            reasons = dict(zip(demand.targets, shortages, strict=True))
            self._scheduler.note_no_room(demand.waiter, reasons)
        else:
            self._scheduler.note_no_start(demand.waiter)

    def _load_for(self, target: Target) -> _Load:
        backend = target.backend
        launcher = self._launchers.get(backend)
        if backend.phase in (Phase.FALLING_ASLEEP, Phase.ASLEEP):
            resident = self._residents[backend]
            cards = tuple(site.name for site in resident.sites)
            return _Wake(backend, cards, len(cards), resident.need_to_wake)
        if launcher is None:
            cards, need = backend.settings.gpus, target.vram or 0
        elif backend.phase is Phase.RUNNING:
            cards, need = tuple(site.name for site in launcher.sites), launcher.need(target.vram)
        else:
            return self._start_of(launcher, target.vram)
        return _SelfLoad(backend, cards, len(cards), need, target.upstream_name)

    @staticmethod
    def _start_of(launcher: Launcher, vram: int | None) -> _Start:
        settings = launcher.backend.settings
        need = launcher.need(vram or settings.vram)
        return _Start(
            launcher.backend, settings.place_on or settings.gpus, settings.card_count, need
        )

    def _advance(self, load: _Load, may_evict: bool, this: _Round) -> str | None:
        """Take the next step toward this load. Returns why it cannot happen, if so."""
        backend, ledger = load.backend, self._ledger
        launcher = self._launchers.get(backend)
        if backend.phase is not _BEGINS_FROM.get(type(load), backend.phase):
            return None
        every_site = [site for name in load.cards if (site := ledger.site(name))]
        tried = launcher.failed_sites if launcher else set()
        sites = [site for site in every_site if site.key not in tried]
        if not load.cards or (len(sites) == load.count and not load.need):
            self._begin(load, sites, every_site)
            return None
        # Memory that is on its way back may be all that is needed, so nothing more goes meanwhile.
        settling = {site.key for site in sites if self._is_settling(site)}
        tenants = self._tenants(backend) if may_evict else {}
        credit = backend.evictable_vram // load.count if isinstance(load, _SelfLoad) else 0
        rooms = [ledger.room(s, may_reclaim=may_evict, credit=credit) for s in sites]
        unclaimed = [room for room in rooms if room.key not in this.claimed]
        plan = plan_load(load.need, load.count, unclaimed, list(tenants))
        if plan is None:
            if may_evict and any(
                s.key in settling | this.claimed or ledger.is_loading(s) for s in sites
            ):
                this.claimed |= {site.key for site in sites}
                return None
            if launcher and tried and may_evict:  # the cards that are left have no room
                launcher.back_off()
                return None
            has_other_cards = len(backend.settings.place_on) > load.count
            if launcher and may_evict and has_other_cards and isinstance(load, _Wake):
                self._see_through(launcher.leave("evicted"))  # and it starts on one of those
                return None
            return ledger.describe_shortage(load.cards, load.need, load.count)
        chosen = [site for site in sites if any(room.key == site.key for room in plan.rooms)]
        if plan.is_ready:
            self._begin(load, chosen, every_site)
        else:
            this.claimed |= {site.key for site in chosen}
            if not settling:
                self._make_room(plan, [tenants[each] for each in plan.evict], chosen, this)
        return None

    def _is_settling(self, site: Site) -> bool:
        leaving = (each for backend, each in self._residents.items() if backend.phase in _LEAVING)
        return (
            site.key in self._reclaiming
            or self._ledger.awaits_memory(site)
            or any(site.key in resident.uses for resident in leaving)
        )

    def _used_on(self, card: str) -> int:
        return sum(r.as_tenant().uses.get(card, 0) for r in self._residents.values() if r.sites)

    def _tenants(self, newcomer: Backend) -> dict[Tenant, Resident]:
        return {
            resident.as_tenant(): resident
            for backend, resident in self._residents.items()
            if backend is not newcomer and resident.can_make_way
        }

    def _make_room(
        self, plan: Plan, victims: list[Resident], sites: list[Site], this: _Round
    ) -> None:
        if any(map(self._ledger.is_loading, sites)):
            return  # a load in progress counts twice, so the shortage may not be real
        if plan.must_wait:
            now = time.monotonic()
            this.making_way |= {victim.backend for victim in victims if victim.turn_is_over(now)}
            return
        this.evicting = True
        # ComfyUI's share is an estimate, so nothing is stopped until it has been seen to come back.
        for victim in () if plan.reclaim else victims:
            self._see_through(victim.leave("evicted"))
        for site in sites:
            if any(room.key == site.key for room in plan.reclaim):
                self._reclaiming.add(site.key)
                self._spawn(self._reclaim(site))

    async def _reclaim(self, site: Site) -> None:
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
            self._reclaiming.discard(site.key)

    def _begin(self, load: _Load, sites: list[Site], every_site: list[Site]) -> None:
        if isinstance(load, _Wake):
            self._see_through(self._residents[load.backend].wake(sites))
        elif not isinstance(load, _SelfLoad):
            launcher = self._launchers[load.backend]
            launcher.claim(sites, load.need)
            self._spawn(launcher.start({site.key for site in every_site}))
        elif load.model not in load.backend.may_load:
            self._ledger.promise(load, sites, load.need)
            load.backend.may_load.add(load.model)
            self._scheduler.backends_changed([load.backend])
            self._spawn(self._hold_promise(load, sites))

    async def _hold_promise(self, load: _SelfLoad, sites: list[Site]) -> None:
        """Until a server that loads by itself has done so, or its requests have ended."""
        backend, model = load.backend, load.model
        try:
            while backend.in_flight and not backend.facts_of(model).loaded:
                await asyncio.sleep(_ROUND_SECONDS)
            await self._fleet.probe_afresh(backend)
            if backend.facts_of(model).loaded:
                await self._ledger.until_taken(load, sites, load.need)
        finally:
            backend.may_load.discard(model)
            self._ledger.release(load)
