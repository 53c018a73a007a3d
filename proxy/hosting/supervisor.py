"""Keeping the running servers in step with what waiting requests need."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from proxy.config.schema import Config
from proxy.core.clock import Clock
from proxy.core.log import logger
from proxy.core.tasks import TaskSet, supervise, wait_at_most
from proxy.fleet.backend import Backend
from proxy.fleet.catalog import Target
from proxy.fleet.fleet import Fleet
from proxy.fleet.lifecycle import ABSENT, ARRIVING, Phase, StopReason
from proxy.gpus.cards import Card
from proxy.gpus.procfs import main_memory
from proxy.hosting import wait_reasons
from proxy.hosting.child_process import Spawn
from proxy.hosting.load_decision import decide
from proxy.hosting.load_job import (
    Begin,
    LoadDecision,
    LoadJob,
    LoadRequest,
    NothingFits,
    Prepare,
    ServerTask,
    Shortage,
)
from proxy.hosting.managed_server import HostingTools, ManagedServer
from proxy.hosting.named_cards import NamedCards
from proxy.hosting.saved_kv_caches import SavedKvCaches
from proxy.hosting.server_log import ServerLog
from proxy.hosting.snapshot import CardSnapshot, ServerId, Snapshot
from proxy.hosting.started_server import StartedServer
from proxy.hosting.vram_breakdown import Portion, portions_of
from proxy.hosting.vram_ledger import VramLedger
from proxy.scheduling.demand import Blocked, Demand, DemandAnswer, NoRoom, UnderWay
from proxy.scheduling.scheduler import Scheduler
from proxy.telemetry.metrics import Metrics

_ROUND_SECONDS = 0.25


class Prospect(NamedTuple):
    """What a request for one target would meet."""

    obstacle: str = ""
    evicts: bool = False


@dataclass(slots=True)
class _Round:
    """What one round has decided so far."""

    snapshot: Snapshot
    longest_request: dict[Backend, int] = field(default_factory=lambda: defaultdict(int))
    answers: dict[object, DemandAnswer] = field(default_factory=dict)
    draining: set[ServerId] = field(default_factory=set)


class Supervisor:
    """Owns the set of servers, and is the only one that tells any of them to load or to make room.

    It works in rounds. Each takes a snapshot, has the pure `decide` choose one action for each
    demand, carries that out, and answers the scheduler. No decision is kept for the next round.
    """

    def __init__(
        self,
        fleet: Fleet,
        scheduler: Scheduler,
        cards: NamedCards,
        metrics: Metrics,
        caches: SavedKvCaches,
        spawn: Spawn,
        clock: Clock,
    ) -> None:
        self._fleet = fleet
        self._scheduler = scheduler
        self._cards = cards
        self._metrics = metrics
        self._caches = caches
        self._spawn = spawn
        self._nudged = asyncio.Event()
        self._ledger = VramLedger(fleet.gpus, clock)
        self._tasks = TaskSet("managing a backend", on_end=self._nudged.set)
        self._tools = HostingTools(fleet, cards, self._ledger, metrics, self._tasks, clock)
        self._servers: dict[Backend, ManagedServer] = {}
        self._reclaiming: set[str] = set()  # ComfyUI is being asked to unload on these cards.
        scheduler.subscribe(self._nudged.set)

    def configure(self, config: Config) -> None:
        self._cards.configure(config)
        for backend in self._fleet.backends.values():
            if backend in self._servers:
                continue
            if backend.settings.command:
                self._servers[backend] = StartedServer(
                    backend, self._tools, self._caches, self._spawn
                )
            else:
                self._servers[backend] = ManagedServer(backend, self._tools)
        self._keep_up()
        self._plan_windows()
        self._nudged.set()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        await self._cards.look_at_comfyuis()  # Nothing may be preloaded beside one unseen.
        self._plan_windows()
        chores = [
            supervise("watching ComfyUI", self._watch_comfyuis),
            supervise("managing the backends", self._rounds),
            supervise("watching the cards", self._watch_cards),
        ]
        try:
            yield
        finally:
            for chore in chores:
                chore.cancel()
            await self._tasks.close()
            for server in self._started:
                if server.backend.has_process:
                    server.leave(StopReason.SHUTDOWN)
            await self._tasks.close()
            self._caches.close()

    # For operators and clients

    def log_of(self, backend: Backend) -> ServerLog | None:
        server = self._servers.get(backend)
        return server.log if isinstance(server, StartedServer) else None

    def portions_of(self, card: Card) -> list[Portion]:
        return portions_of(card, self._fleet, self._cards, self._started)

    def prospects(self, targets: Iterable[Target]) -> dict[Target, Prospect]:
        """It decides as a round would, and carries nothing out."""
        snapshot = self._snapshot()
        return {target: self._prospect(target, snapshot) for target in targets}

    def _prospect(self, target: Target, snapshot: Snapshot) -> Prospect:
        server = self._servers[target.backend]
        if obstacle := self._scheduler.why_unavailable(target):
            return Prospect(obstacle)
        if not target.needs_room:
            taken = [card.name for card in server.cards if self._cards.is_disabled(card)]
            return Prospect(f"{', '.join(taken)} is disabled" if taken else "")
        job = replace(server.job_for(target, 0), wants_checking=False)
        decision = decide(LoadRequest((job,)), snapshot)
        if isinstance(decision, NothingFits):
            return Prospect(wait_reasons.why_not(job, decision.shortages[job], snapshot).reason)
        action = decision.action
        if isinstance(action, Begin) and action.is_crowded and job.need.on_each:
            return Prospect(wait_reasons.why_not(job, Shortage(), snapshot).reason)
        return Prospect(evicts=not isinstance(action, Begin))

    def can_unload(self, backend: Backend) -> bool:
        return backend in self._servers and self._servers[backend].can_unload

    def unload(self, backends: Collection[Backend], *, by_name: bool = True) -> None:
        """Each serves the requests that it has, and leaves. A start is called off.

        So is one that is still to come for a waiting request, if the backends were named.
        """
        starting = {backend for backend in backends if backend.phase is Phase.STARTING}
        # Those who waited for such a start must not start another of the model's servers instead.
        models = self._fleet.catalog.models.values()
        related = {b for m in models if not starting.isdisjoint(m.positions) for b in m.positions}
        for backend in backends:
            server = self._servers[backend]
            server.unload()
            is_called_off = backend in starting | related or (by_name and backend.phase in ABSENT)
            if is_called_off and isinstance(server, StartedServer):
                server.call_off()
        self._keep_up()
        self._nudged.set()

    async def wake(self, backend: Backend) -> None:
        """Wakes its machine for no model, and returns when that has worked or failed."""
        server = self._servers[backend]
        if backend.is_away and server.phase in (Phase.RUNNING, Phase.ASLEEP):
            server.wake_its_machine("")
        while server.phase is Phase.WAKING:
            await asyncio.sleep(_ROUND_SECONDS / 5)

    async def until_gone(self, backend: Backend) -> None:
        while server := self._servers.get(backend):
            if not (server.is_unloading or server.phase is Phase.FALLING_ASLEEP):
                return
            await asyncio.sleep(_ROUND_SECONDS / 5)

    # Watching

    @property
    def _hosted(self) -> list[ManagedServer]:
        return [server for server in self._servers.values() if server.is_hosted]

    @property
    def _started(self) -> list[StartedServer]:
        return [server for server in self._servers.values() if isinstance(server, StartedServer)]

    async def _watch_comfyuis(self) -> None:
        while True:
            await asyncio.sleep(self._cards.seconds_between_looks)
            await self._cards.look_at_comfyuis()

    async def _watch_cards(self) -> None:
        while True:
            self._take_readings()
            if self._hosted:  # A probe may have found one asleep, for which rounds must begin.
                self._nudged.set()
            await asyncio.sleep(self._fleet.config.poll)

    def _take_readings(self) -> None:
        for server in self._started:
            server.measure()
        self._plan_windows()

    def _plan_windows(self) -> None:
        snapshot = self._snapshot()
        for server in self._started:
            if not server.backend.removed:
                server.plan_window(snapshot)

    def _keep_up(self) -> None:
        for backend, server in list(self._servers.items()):
            if server.is_hosted or server.is_unloading:
                server.keep_up()
            if backend.removed and not (backend.has_process or backend.in_flight):
                del self._servers[backend]

    def _snapshot(self) -> Snapshot:
        servers = tuple(each.snapshot() for each in self._hosted if each.phase not in ABSENT)
        cards = {}
        for card in self._cards.all():
            used_by_ours = sum(server.occupant.uses.get(card.key, 0) for server in servers)
            cards[card.name] = CardSnapshot(
                card.name,
                card.settings,
                card.reading,
                self._ledger.promised_on(card),
                card.key in self._reclaiming or self._ledger.awaits_memory(card),
                self._cards.comfyui_snapshot(card, used_by_ours),
            )
        return Snapshot(cards, servers, main_memory() if self._started else 0)

    # Rounds

    async def _rounds(self) -> None:
        while True:
            self._nudged.clear()
            # A preload that has found no room goes by the usual readings, so that cards may rest.
            is_preloading = any(not each.trouble and each.preload_job() for each in self._started)
            if is_preloading or self._scheduler.demands():
                looking = wait_at_most(_ROUND_SECONDS, self._cards.look_at_comfyuis())
                await asyncio.gather(self._fleet.gpus.refresh(), looking)
                self._take_readings()
            self._round()
            is_busy = self._hosted or self._scheduler.queued
            await wait_at_most(_ROUND_SECONDS if is_busy else None, self._nudged.wait())

    def _round(self) -> None:
        self._keep_up()
        if not all(each.has_planned_its_window or each.backend.removed for each in self._started):
            self._plan_windows()
        demands = self._scheduler.demands()
        draining: set[ServerId] = set()
        if demands or any(server.preload_job() for server in self._started):
            this = _Round(self._snapshot(), draining=draining)
            for demand in demands:
                for target, tokens in demand.targets.items():
                    longest = max(this.longest_request[target.backend], tokens)
                    this.longest_request[target.backend] = longest
            for demand in demands:
                self._scheduler.answer(demand, self._answer(demand, this))
            for server in self._started:
                if server.backend not in this.longest_request:
                    self._preload(server, this)
        for each in self._servers.values():
            each.set_draining(each.id in draining)

    def _answer(self, demand: Demand, this: _Round) -> DemandAnswer:
        """Demands that are alike get one answer, so a long queue costs no more decisions."""
        targets = tuple(each for each in demand.targets if not self._is_called_off(each, demand))
        if not targets:
            return NoRoom(dict.fromkeys(demand.targets, wait_reasons.CALLED_OFF))
        key = (targets, demand.may_evict, demand.may_evict_only, demand.has_another_way)
        if key not in this.answers:
            # This round may have begun the load already, for a demand that was not alike.
            has_begun = any(_is_on_its_way(each, demand.targets[each]) for each in targets)
            this.answers[key] = UnderWay() if has_begun else self._meet(demand, targets, this)
        return this.answers[key]

    def _is_called_off(self, target: Target, demand: Demand) -> bool:
        server = self._servers.get(target.backend)
        return server is None or (
            isinstance(server, StartedServer) and server.is_called_off_for(demand.since)
        )

    def _meet(self, demand: Demand, targets: tuple[Target, ...], this: _Round) -> DemandAnswer:
        jobs = {
            target: self._servers[target.backend].job_for(
                target, this.longest_request[target.backend]
            )
            for target in targets
        }
        only = None
        if demand.may_evict_only is not None:
            only = frozenset(s.id for b, s in self._servers.items() if b in demand.may_evict_only)
        snapshot = this.snapshot
        decision = decide(LoadRequest(tuple(jobs.values()), demand.may_evict, only), snapshot)
        if isinstance(decision, NothingFits):
            shortages = decision.shortages
            obstacles = {
                t: wait_reasons.why_not(j, shortages[j], snapshot) for t, j in jobs.items()
            }
            has_no_other_way = demand.may_evict and only is None and not demand.has_another_way
            is_worth_waiting = has_no_other_way and any(s.may_pass for s in shortages.values())
            return Blocked(obstacles) if is_worth_waiting else NoRoom(obstacles)
        self._carry_out(decision, this)
        job, action = decision
        if not isinstance(action, Prepare):
            return UnderWay(made_room=action is ServerTask.STOP_FOR_WINDOW)
        obstacle = wait_reasons.why_not_yet(job, this.snapshot)
        return UnderWay(
            {target: obstacle for target in targets if obstacle and jobs[target] == job},
            behind=tuple(self._server(each).backend for each in action.behind),
            made_room=action.makes_room,
        )

    def _preload(self, server: StartedServer, this: _Round) -> None:
        if (job := server.preload_job()) is None:
            return
        decision = decide(LoadRequest((job,), may_evict=False), this.snapshot)
        if isinstance(decision, NothingFits):
            why = wait_reasons.why_not(job, decision.shortages[job], this.snapshot)
            server.note_no_room_to_preload(why.reason)
        else:
            self._carry_out(decision, this)

    def _carry_out(self, decision: LoadDecision, this: _Round) -> None:
        job, action = decision
        server = self._server(job.server)
        before = this.snapshot
        if isinstance(action, Begin):
            server.begin(job, action, before)
        elif isinstance(action, Prepare):
            this.draining.update(action.drain)
            for victim in map(self._server, action.evict):
                # An earlier answer of this round may have led to a lease there.
                if not victim.backend.in_flight:
                    victim.leave(StopReason.EVICTED)
            for card in action.reclaim:
                self._reclaiming.add(card.key)
                self._tasks.start(self._reclaim(card))
            before = _with_reservations(before, job, action)
        elif action is ServerTask.STOP_FOR_WINDOW:
            server.leave(StopReason.WINDOW)
        else:
            assert isinstance(server, StartedServer)
            if action is ServerTask.BACK_OFF:
                server.back_off()
            else:
                server.check_estimate(before)
        now = self._snapshot()
        this.snapshot = replace(before, cards=now.cards, servers=now.servers)

    def _server(self, identity: ServerId) -> ManagedServer:
        return next(server for server in self._servers.values() if server.id == identity)

    async def _reclaim(self, card: CardSnapshot) -> None:
        try:
            comfyui = self._cards.comfyui_on(card)
            if comfyui and card.comfyui and await comfyui.free(card.reading):
                logger.info("asked the idle ComfyUI on %s to free its models", card.name)
                self._metrics.comfyui_frees.labels(card.name).inc()
                self._ledger.expect_back(card, card.comfyui.held, card.reading.free)
        finally:
            self._reclaiming.discard(card.key)


def _is_on_its_way(target: Target, tokens: int) -> bool:
    is_ready = not (target.needs_room or target.is_outgrown_by(tokens))
    return is_ready or target.backend.phase in ARRIVING


def _with_reservations(snapshot: Snapshot, job: LoadJob, action: Prepare) -> Snapshot:
    """An earlier reservation stands."""
    cards = dict.fromkeys(action.reserves_cards, job.server)
    groups = {job.group: job.server} if job.group and action.reserves_group else {}
    return replace(
        snapshot,
        reserved_cards={**cards, **snapshot.reserved_cards},
        reserved_groups={**groups, **snapshot.reserved_groups},
    )
