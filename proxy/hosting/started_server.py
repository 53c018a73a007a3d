"""A server that Turnout starts: starting its process, watching it load, and stopping it."""

import asyncio
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from proxy.config.flags import share_of_vllm
from proxy.config.schema import GpuSettings
from proxy.core.log import logger
from proxy.core.threads import on_own_thread
from proxy.fleet.backend import Backend
from proxy.fleet.catalog import Target
from proxy.fleet.health import State
from proxy.fleet.lifecycle import (
    ABSENT,
    EVICTIONS,
    Measurements,
    Phase,
    StopReason,
    Trouble,
    TroubleKind,
)
from proxy.fleet.prober import Prober
from proxy.hosting import server_keys
from proxy.hosting.child_process import Spawn
from proxy.hosting.eviction import Occupant
from proxy.hosting.load_job import Begin, LoadJob, LoadKind, VramNeed
from proxy.hosting.managed_server import HostingTools, ManagedServer
from proxy.hosting.saved_kv_caches import SavedKvCaches, SlotFiles
from proxy.hosting.server_log import ServerLog
from proxy.hosting.server_process import ServerProcess, environment_of
from proxy.hosting.sizing import Sizer
from proxy.hosting.snapshot import NamedCard, Snapshot
from proxy.hosting.start_notices import how_far, what_starts
from proxy.hosting.vram_ledger import Promise
from proxy.hosting.vram_meter import VramMeter
from proxy.state.stamps import stamp_of

_READY_POLL = 0.05
_FIRST_NOTICE, _LONGEST_SILENCE = 3.0, 10.0
_FIRST_BACKOFF = 5.0
_LONGEST_BACKOFF = 300.0
_UNRESPONSIVE_SECONDS = 30.0
_NOT_ITS_OWN_CHOICE = (StopReason.COMFYUI, StopReason.WINDOW)
_FAULTS = (StopReason.EXITED, StopReason.UNRESPONSIVE)


@dataclass(eq=False, slots=True)
class _Start:
    """All that belongs to one start, and goes with its process."""

    process: ServerProcess
    cards: Sequence[NamedCard]  # They hold their readings from before the start.
    promise: Promise
    meter: VramMeter
    slot_files: SlotFiles | None = None


class StartedServer(ManagedServer):
    """Also owns the process, what it needs, its failures, and whether it is to be preloaded.

    It never chooses a card or evicts another server. `load_decision.py` decides those.
    """

    def __init__(
        self, backend: Backend, tools: HostingTools, caches: SavedKvCaches, spawn: Spawn
    ) -> None:
        super().__init__(backend, tools)
        self._caches = caches
        self._spawn = spawn
        self.log = ServerLog()
        self._start: _Start | None = None
        self._command = backend.settings.server
        self._sizer = Sizer(backend)
        self._is_checking = False
        self._failures = 0
        self._failed_on = frozenset[str]()
        self._fails_with_optional_flags = False
        self._called_off_at = -math.inf
        self._preload_order: object = None
        self._wants_preload = False

    def _follow_phase(self) -> None:
        if self.phase in ABSENT:
            self._unloaded_at = math.inf
            self._draining_since = math.inf
            self._is_outdated = False
        self._publish_window()

    # The view

    @property
    def placed_on(self) -> Mapping[str, GpuSettings]:
        return {card.name: card.settings for card in self.cards}

    @property
    def measurements(self) -> Measurements:
        return self._measured._replace(vram=self._sizer.measured, context=self._sizer.context)

    def recall(self, saved: Measurements) -> None:
        self._measured = Measurements(saved.stamp, saved.load_seconds, saved.wake_seconds)
        if self.phase is Phase.STOPPED:
            self._sizer.recall(saved.vram, saved.context)

    # For the supervisor

    @property
    def is_hosted(self) -> bool:
        return True

    @property
    def cards(self) -> Sequence[NamedCard]:
        return self._start.cards if self._start else ()

    def owns(self, pid: int) -> bool:
        return self._start is not None and self._start.process.owns(pid)

    def as_occupant(self) -> Occupant:
        occupant = super().as_occupant()
        models = self.backend.facts.models.values()
        is_dozing = bool(models) and not any(model.loaded for model in models)
        if self._start and is_dozing and not (occupant.is_dormant or occupant.is_replying):
            # It has let go of its model by itself, as llama-server does after --sleep-idle-seconds.
            return replace(occupant, uses=dict(self._start.meter.right_now), is_dormant=True)
        return occupant

    def job_for(self, target: Target, longest_request: int) -> LoadJob:
        if self.phase is not Phase.RUNNING:
            return self._arrival(target.vram, longest_request)
        if not target.needs_room:
            is_idle = not self.backend.in_flight
            return LoadJob(LoadKind.RESTART, self.id, (), 0, VramNeed(0), can_begin=is_idle)
        assert self._start is not None
        if target.vram:
            need = self._sizer.need(target.vram)
        else:
            kept = min(self._start.meter.right_now.values(), default=0)
            need = VramNeed(max(self._sizer.measured - kept, 0), is_snug=True)
        return self._self_load(target, tuple(self.placed_on), need)

    def preload_job(self) -> LoadJob | None:
        is_due = self._wants_preload and self.phase in (Phase.STOPPED, Phase.ASLEEP)
        return self._arrival(None, 0) if is_due else None

    def note_no_room_to_preload(self, why: str) -> None:
        if not (self.trouble and self.trouble.kind is TroubleKind.NO_ROOM):
            logger.warning("backend %s was not preloaded yet: %s", self.backend.name, why)
        self.trouble = Trouble(TroubleKind.NO_ROOM, f"it is not preloaded: {why}")

    def begin(self, job: LoadJob, where: Begin, snapshot: Snapshot) -> None:
        if job.kind is not LoadKind.START:
            super().begin(job, where, snapshot)
            return
        backend = self.backend
        tools = self._tools
        process = ServerProcess(backend.name, tools.fleet, where.cards, self.log, job.context)
        if self._fails_with_optional_flags:
            process.leave_out_optional_flags()
        flags = backend.command.flags
        if flags and self._sizer.is_automatic and "--fit-target" not in flags.values:
            process.leave_free([c.settings.reserve + c.settings.margin for c in where.cards])
        meter = VramMeter(backend, self._sizer, where, job.need, process.owns)
        promise = tools.ledger.promise(where.cards, meter.may_take)
        self._start = _Start(process, where.cards, promise, meter)
        self._gave_back = {}
        self.trouble = None
        self._sizer.note_start(job.context)
        self._sizer.plan(snapshot.headroom(job.cards, job.card_count), has_process=True)
        backend.expect_a_process(process.url, process.key)
        self._enter(Phase.STARTING)
        window = self._sizer.first_window(job.context)
        plan = what_starts(list(self.placed_on), window, job.need.on_each)
        logger.info("starting backend %s%s", backend.name, plan)
        usable = {card.key for card in snapshot.usable(job.cards)}
        has_neighbours = any(snapshot.movable_on(card.key) for card in where.cards)
        tools.tasks.start(self._see_start_through(self._start, usable, has_neighbours))

    def leave(self, reason: StopReason) -> None:
        if reason in EVICTIONS and self._can_sleep and not self._is_closing:
            super().leave(reason)
            return
        assert self._start is not None
        held = self.as_occupant().uses
        self._enter(Phase.STOPPING)
        self._tools.tasks.start(self._stop(self._start, reason, held), must_finish=True)

    def unload(self) -> None:
        self._wants_preload = False
        if self._start:
            self._unloaded_at = min(self._unloaded_at, self._now())

    def call_off(self) -> None:
        """No request that has come so far may start it, or an unload would be undone at once."""
        self._called_off_at = self._now()

    def is_called_off_for(self, since: float) -> bool:
        return since <= self._called_off_at

    def back_off(self) -> None:
        pause = min(_FIRST_BACKOFF * 2 ** min(self._failures, 10), _LONGEST_BACKOFF)
        self._failures += 1
        self._retry_at = self._now() + pause
        self._failed_on = frozenset()
        self._wants_preload = False
        self._enter(Phase.FAILED)

    def check_estimate(self, snapshot: Snapshot) -> None:
        """It is checked on the cards that it could get, since llama.cpp goes by those it sees."""
        if not self._is_checking:
            self._is_checking = True
            settings = self.backend.settings
            cards = sorted(snapshot.usable(settings.cards), key=lambda c: -(c.reading.free or 0))
            self._tools.tasks.start(self._check(cards[: settings.card_count]))

    @property
    def has_planned_its_window(self) -> bool:
        return self._sizer.is_planned

    def plan_window(self, snapshot: Snapshot) -> None:
        settings = self.backend.settings
        sizer = self._sizer
        is_in_flux = any(map(snapshot.is_in_flux, snapshot.usable(settings.cards)))
        if not (is_in_flux and sizer.is_planned and sizer.offers_a_window):
            headroom = snapshot.headroom(settings.cards, settings.card_count)
            sizer.plan(headroom, has_process=self._start is not None)
        self._publish_window()

    def measure(self, *, by_difference: bool = False) -> None:
        if self._start and self.phase is Phase.RUNNING:
            for before in self._start.cards:
                now = self._tools.cards.find(before.name) or before
                self._start.meter.read(before, now.reading, by_difference=by_difference)

    def keep_up(self) -> None:
        self._follow_config()
        if self.phase is Phase.FAILED and self._now() >= self._retry_at:
            self._enter(Phase.STOPPED)
        if self.phase in (Phase.RUNNING, Phase.ASLEEP) and (reason := self._why_leave()):
            self.leave(reason)

    # The config

    def _follow_config(self) -> None:
        backend = self.backend
        settings = backend.settings
        cards = self._tools.cards
        self._sizer.follow_config()
        self._is_outdated = self._start is not None and (
            not backend.enabled
            or self._command != settings.server
            or not all(map(cards.still_names, self.cards))
            or any(map(cards.is_disabled, self.cards))
        )
        if self._start is None and self._command != settings.server:
            self._forget_the_old_command()
        # Each new order to preload counts, whether or not the server has run before.
        order = None
        if settings.preload and backend.enabled:
            order = (self._tools.fleet.config.profile, self._command)
        if order != self._preload_order:
            self._preload_order = order
            self._wants_preload = order is not None
        if self.phase is Phase.RUNNING and not self._is_outdated:
            self._wants_preload = False
        if self.trouble and self.trouble.kind is TroubleKind.NO_ROOM and not self._wants_preload:
            self.trouble = None

    def _forget_the_old_command(self) -> None:
        self._command = self.backend.settings.server
        self._sizer = Sizer(self.backend)
        self._measured = Measurements()
        self._failures = 0
        self._failed_on = frozenset()
        self._fails_with_optional_flags = False
        self._retry_at = 0.0
        self.start_failure = ""
        self.trouble = None
        self.backend.forget_facts()

    def _publish_window(self) -> None:
        if self._sizer.is_planned and (plan := self._sizer.window_in(self.phase)) != self.window:
            self.window = plan
            self._tools.fleet.forget_catalog()

    # Starting

    def _arrival(self, vram: int | None, longest_request: int) -> LoadJob:
        settings = self.backend.settings
        sizer = self._sizer
        context = sizer.context_for(longest_request)
        start = LoadJob(
            LoadKind.START,
            self.id,
            settings.cards,
            settings.card_count,
            sizer.need(vram or settings.vram, context),
            can_begin=self.phase is Phase.STOPPED,
            group=settings.group,
            context=context,
            share_of_a_card=share_of_vllm(settings),
            failed_on=self._failed_on,
            needs_a_clear_card=sizer.needs_a_clear_card,
            wants_checking=sizer.wants_checking,
        )
        if self.phase in (Phase.FALLING_ASLEEP, Phase.ASLEEP):
            return replace(self._waking(), instead_of_waking=start)
        return start

    async def _check(self, cards: Sequence[NamedCard]) -> None:
        try:
            await self._sizer.check(environment_of(self.backend.name, self._tools.fleet, cards))
        finally:
            self._is_checking = False

    async def _see_start_through(
        self, start: _Start, usable: set[str], has_neighbours: bool
    ) -> None:
        """`usable` holds every card that it could be tried on after a failure."""
        backend = self.backend
        tools = self._tools
        where = f" on {', '.join(self.placed_on)}" if start.cards else ""
        is_alone = not any(tools.ledger.promised_on(card, start.promise) for card in start.cards)
        survives = True
        try:
            problem = await self._load(start)
            survives = bool(problem) or await self._survives_its_cache(start)
        except Exception:  # Whatever goes wrong, the phase must end, or its waiters never would.
            logger.exception("starting backend %s met a fault in Turnout", backend.name)
            problem = "Turnout failed, and its log has the details"
        is_called_off = bool(problem) and self._is_closing
        if is_called_off:
            logger.info("backend %s was not started after all: %s", backend.name, problem)
        # A server that died of its saved cache finds none at its next start.
        if is_called_off or not survives:
            await self._end(start)
            self._enter(Phase.STOPPED)
            return
        tools.metrics.starts.labels(backend.name, "failed" if problem else "ok").inc()
        if problem:
            await self._fail(start, f"it failed to start{where}; {problem}", usable, has_neighbours)
            return
        seconds = self._now() - self.phase_began
        tools.metrics.load_time.labels(backend.name).observe(seconds)
        self._measured = self._measured._replace(load_seconds=seconds)
        self._failures = 0
        self._failed_on = frozenset()
        self._wants_preload = False
        self._begin_turn(seconds)
        await tools.ledger.release_when_seen(start.promise, max(self._uses.values(), default=0))
        if self._start is start and self.phase is Phase.RUNNING:
            self.measure(by_difference=is_alone)
            self._sizer.note_loaded(is_unmeasurable=not any(self._uses.values()))
            await server_keys.warn_if_open(backend, tools.fleet)

    async def _load(self, start: _Start) -> str | None:
        """Returns what went wrong."""
        backend = self.backend
        process = start.process
        prober = Prober(backend)
        timeout = self._start_timeout
        await prober.probe(timeout=1)
        if backend.health.state is State.UP:
            return f"another server already answers at {backend.peer.url}"
        try:
            async with asyncio.timeout(timeout):
                await self._look_at_its_files(start)
        except TimeoutError:
            return f"its files could not be reached within {timeout:g} s"
        try:
            await process.start(self._spawn, start.slot_files.folder if start.slot_files else None)
            async with asyncio.timeout(timeout):
                next_notice = _FIRST_NOTICE
                while not process.has_ended:
                    if (seconds := self._now() - self.phase_began) >= next_notice:
                        next_notice = seconds + min(seconds, _LONGEST_SILENCE)
                        news = how_far(seconds, self._measured.load_seconds, process.last_line)
                        logger.info("backend %s %s", backend.name, news)
                    if self._is_outdated:
                        return "the config changed meanwhile"
                    if self.is_unloading:
                        return "it was unloaded meanwhile"
                    await prober.probe()
                    if backend.health.is_up:
                        return None
                    await asyncio.sleep(_READY_POLL)
        except TimeoutError:
            waited = f"it was not ready within {timeout:g} s ({backend.health.reason})"
            return f"{waited}, and {await process.last_words()}"
        except (OSError, ValueError) as error:
            return str(error)
        return await process.last_words()

    async def _look_at_its_files(self, start: _Start) -> None:
        stamp = await on_own_thread(stamp_of, start.process.settings)
        if self._measured.stamp not in ("", stamp):  # Its model's file was replaced.
            self._measured = Measurements()
            self._sizer.note_measurement(0)
            self.backend.forget_facts()
        self._measured = self._measured._replace(stamp=stamp)
        if start.process.settings.saves_cache:
            start.slot_files = await self._caches.files_for(self.backend)

    async def _survives_its_cache(self, start: _Start) -> bool:
        if start.slot_files is None or await self._caches.restore(self.backend, start.slot_files):
            return True
        await Prober(self.backend).probe()
        return self.backend.health.is_up

    async def _fail(self, start: _Start, why: str, usable: set[str], has_neighbours: bool) -> None:
        logger.warning("backend %s: %s", self.backend.name, why)
        if start.process.has_optional_flags:
            logger.warning("backend %s is started again without its draft head", self.backend.name)
            self._fails_with_optional_flags = True
            await self._end(start)
            self._enter(Phase.STOPPED)
            return
        sizer = self._sizer
        is_a_guess = sizer.is_automatic and not sizer.needs_a_clear_card
        may_fit_alone = is_a_guess and has_neighbours and start.process.ran_out_of_memory
        if may_fit_alone:
            sizer.note_out_of_memory()
        else:
            self._failed_on |= {card.key for card in start.cards}
        await self._end(start)
        self.start_failure = why
        if may_fit_alone or len(usable - self._failed_on) >= self.backend.settings.card_count > 0:
            self._enter(Phase.STOPPED)
        else:
            self.back_off()

    # Stopping

    @property
    def _is_closing(self) -> bool:
        """It leaves as soon as it has no requests, whatever else happens."""
        return self._is_outdated or self.is_unloading

    @property
    def _can_make_way(self) -> bool:
        is_settled = self.phase in (Phase.RUNNING, Phase.ASLEEP)
        return is_settled and (self._is_closing or not self.backend.settings.pinned)

    @property
    def _uses(self) -> Mapping[str, int]:
        return self._start.meter.while_loaded if self._start else {}

    @property
    def _would_free(self) -> dict[str, int]:
        return dict(self._uses)  # If its sleep is not enough, it is stopped.

    def _why_leave(self) -> StopReason | None:
        backend = self.backend
        if self._start and self._start.process.has_ended:
            return StopReason.EXITED
        if backend.in_flight:
            return None
        if self._is_outdated:
            return StopReason.CONFIG
        is_down = backend.health.state is State.DOWN
        has_stayed_down = is_down and self._now() - backend.last_used >= _UNRESPONSIVE_SECONDS
        if has_stayed_down or backend.health.has_lost_its_gpu:
            return StopReason.UNRESPONSIVE
        return self._why_leave_when_idle()

    def _failed_to_wake(self, why: str) -> None:
        self.leave(StopReason.UNRESPONSIVE)

    async def _stop(self, start: _Start, reason: StopReason, held: Mapping[str, int]) -> None:
        backend = self.backend
        tools = self._tools
        try:
            await self._report_stop(start, reason)
            is_sound = self._command == backend.settings.server and reason not in _FAULTS
            if start.slot_files and is_sound:
                await self._caches.save(backend, start.slot_files)
        except Exception:  # Whatever goes wrong, the process must end, and the phase with it.
            logger.exception("stopping backend %s met a fault in Turnout", backend.name)
        free_before = [tools.ledger.free_now(card) for card in start.cards]
        await start.process.stop()
        for card, free in zip(start.cards, free_before, strict=True):
            # After an exit, a local card has that memory back already.
            if reason is not StopReason.EXITED or card.reading.exporter:
                tools.ledger.expect_back(card, held.get(card.key, 0), free, start.promise)
        self._forget(start)
        is_kept_off = reason in _NOT_ITS_OWN_CHOICE or any(
            map(tools.cards.is_disabled, start.cards)
        )
        if is_kept_off and self._preload_order and not self.is_unloading:
            self._wants_preload = True
        self._enter(Phase.STOPPED)

    async def _report_stop(self, start: _Start, reason: StopReason) -> None:
        name = self.backend.name
        if reason is StopReason.EXITED:
            words = await start.process.last_words()
            self.trouble = Trouble(TroubleKind.CRASHED, words)
            logger.warning("backend %s ended: %s", name, words)
        else:
            logger.info("stopping backend %s (%s)", name, reason)
        if reason is StopReason.UNRESPONSIVE:
            why = self.backend.health.reason or "it lost its GPU, or could not be woken"
            self.trouble = Trouble(TroubleKind.UNRESPONSIVE, f"it was stopped: {why}")
        self._tools.metrics.stops.labels(name, reason).inc()
        if reason in EVICTIONS:
            self._tools.metrics.evictions.labels(name).inc()

    async def _end(self, start: _Start) -> None:
        await start.process.stop()
        self._forget(start)

    def _forget(self, start: _Start) -> None:
        self._tools.ledger.release(start.promise)
        self._start = None
