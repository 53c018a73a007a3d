"""The owner of a server's phase: its turn on its cards, and making room by sleeping."""

import asyncio
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from proxy.config.schema import BackendSettings, GpuSettings
from proxy.config.values import format_size
from proxy.core.clock import Clock
from proxy.core.log import logger
from proxy.core.tasks import TaskSet
from proxy.engines.base import CannotSleep
from proxy.fleet.backend import Backend
from proxy.fleet.catalog import Target
from proxy.fleet.fleet import Fleet
from proxy.fleet.health import State
from proxy.fleet.lifecycle import (
    ARRIVING,
    EVICTIONS,
    NEXT_PHASES,
    Measurements,
    Phase,
    StopReason,
    Trouble,
    WindowPlan,
)
from proxy.hosting.eviction import Occupant
from proxy.hosting.load_job import Begin, LoadJob, LoadKind, VramNeed
from proxy.hosting.machine_waking import wake_machine
from proxy.hosting.named_cards import NamedCards
from proxy.hosting.snapshot import NamedCard, ServerSnapshot, Snapshot
from proxy.hosting.vram_ledger import Promise, VramLedger
from proxy.telemetry.metrics import Metrics
from proxy.upstream.client import OutOfDescriptors, Unreachable
from proxy.upstream.peer import PEER_ERRORS, BadAnswer

# A server keeps its card for a turn while it stays in use, so that loading is not all it does.
_SHORTEST_TURN = 5.0
_LONGEST_TURN = 60.0
_TURN_PER_LOAD = 3
_PAUSE_THAT_ENDS_A_TURN = 1.0
_PAUSE_AFTER_NO_SLEEP = 60.0
_PAUSE_AFTER_NO_WAKING = 5.0
_DOUBT_AFTER_NO_WAKING = 3  # This is a multiple of the time that was spent on it in vain.
_LEAST_DOUBT = 30.0
_WAS_AWAKE_ALREADY = 0.1
_PAUSE_WHILE_BUSY = 1.0
_BETWEEN_LOOKS = 0.25
_TOO_LITTLE_BACK = 0.25
_KEPT_AT_MOST = 3 << 30
_FAULTS = (*PEER_ERRORS, CannotSleep, TimeoutError)
# After any other fault, a call is taken to have worked: SGLang crashes if one is repeated.
_NOT_DONE = (BadAnswer, CannotSleep, Unreachable, OutOfDescriptors)
_IDS = itertools.count(1)


class HostingTools(NamedTuple):
    """The tools and callbacks that all managed servers share."""

    fleet: Fleet
    cards: NamedCards
    ledger: VramLedger
    metrics: Metrics
    tasks: TaskSet
    clock: Clock


class ManagedServer:
    """Owns one backend's lifecycle, which everything else reads as `backend.lifecycle`.

    The phase changes only in `_enter`, and only as `NEXT_PHASES` allows. The supervisor says when
    to `begin` a load or to `leave`. Each of those changes the phase at once, and does its slow part
    in the background.

    This base class is a server that Turnout did not start, so it can only sleep and wake, by
    itself or with its machine. `StartedServer` adds a process.
    """

    def __init__(self, backend: Backend, tools: HostingTools) -> None:
        self.id = next(_IDS)
        self.backend = backend
        self._tools = tools
        self._now = tools.clock
        self.phase = Phase.STOPPED if backend.settings.command else Phase.RUNNING
        self.phase_began = self._now()
        self.ready_since = self._now()
        self.start_failure = ""
        self.trouble: Trouble | None = None
        self.may_load = frozenset[str]()
        self.window = WindowPlan()
        self._measured = Measurements()
        self._seconds_starting = 0.0
        self._turn_ends = 0.0
        self._retry_at = 0.0
        self._sleepless_until = 0.0
        self._doubted_until = 0.0
        self.wake_failed_at = -math.inf
        self._woken_under: BackendSettings | None = None
        self._busy_until = 0.0
        self._unloaded_at = math.inf  # It is finite from an order to unload until it has left.
        self._draining_since = math.inf  # It is finite while another load needs it to leave.
        self._is_outdated = False  # Its process is not the one that the config now asks for.
        self._gave_back: dict[str, int] = {}  # This is by card, if it was seen falling asleep.
        backend.hand_to(self)

    def _enter(self, phase: Phase) -> None:
        assert phase in NEXT_PHASES[self.phase], f"{self.phase} cannot lead to {phase}"
        self._seconds_starting = self.seconds_starting
        self.phase = phase
        self.phase_began = self._now()
        self._follow_phase()
        self._tools.fleet.backend_probed(self.backend)

    def _follow_phase(self) -> None:
        """Anyone who waits is told of a new phase at once, so this comes before that."""
        if self.phase in (Phase.ASLEEP, Phase.FAILED):
            self._unloaded_at = math.inf

    # The view

    @property
    def seconds_starting(self) -> float:
        lately = self._now() - self.phase_began if self.phase in ARRIVING else 0
        return self._seconds_starting + lately

    @property
    def closed_since(self) -> float:
        if self._is_outdated:
            return -math.inf
        return min(self._unloaded_at, self._draining_since)

    @property
    def is_unlikely_to_wake(self) -> bool:
        return self._now() < self._doubted_until

    @property
    def placed_on(self) -> Mapping[str, GpuSettings]:
        return {}

    @property
    def measurements(self) -> Measurements:
        return self._measured

    def recall(self, saved: Measurements) -> None:
        self._measured = Measurements(saved.stamp, wake_seconds=saved.wake_seconds)
        if saved.sleep_mark is not None and self.phase is Phase.RUNNING:
            self._note_sleep(saved.sleep_mark, saved.vram_to_wake)
            self._enter(Phase.ASLEEP)  # It stays so until a probe shows otherwise.

    async def check_sleep(self) -> None:
        backend = self.backend
        phase = self.phase
        since = self.phase_began
        if phase is Phase.ASLEEP or (phase is Phase.RUNNING and backend.settings.sleep):
            is_asleep = await backend.engine.is_asleep(backend.peer, self._measured.sleep_mark)
            is_unchanged = (self.phase, self.phase_began) == (phase, since)
            if is_unchanged and is_asleep != (phase is Phase.ASLEEP):
                self._note_sleep(None)
                self._forget_failure()
                self._enter(Phase.ASLEEP if is_asleep else Phase.RUNNING)

    def note_refused_connection(self) -> None:
        """Whatever answers there next is another process, which Turnout did not put to sleep."""
        self._note_sleep(None, self._measured.vram_to_wake)

    # For the supervisor

    @property
    def is_hosted(self) -> bool:
        """Whether Turnout can stop it or put it to sleep, or has done so."""
        return self.backend.settings.sleep or self.phase is not Phase.RUNNING

    @property
    def can_unload(self) -> bool:
        """A machine falls asleep by itself."""
        settings = self.backend.settings
        return self.is_hosted and (settings.sleep or not settings.wake)

    @property
    def is_unloading(self) -> bool:
        return self._unloaded_at < math.inf

    @property
    def cards(self) -> Sequence[NamedCard]:
        return list(filter(None, map(self._tools.cards.find, self.backend.settings.gpus)))

    def snapshot(self) -> ServerSnapshot:
        backend = self.backend
        settings = backend.settings
        is_out = not settings.command and (not backend.enabled or backend.state is State.DOWN)
        return ServerSnapshot(
            self.id,
            self.phase,
            frozenset(card.key for card in self.cards),
            self.as_occupant(),
            can_make_way=self._can_make_way,
            turn_is_over=self._turn_is_over,
            is_pinned=settings.pinned,
            group=settings.group,
            fills_its_group=self.phase is not Phase.ASLEEP and not is_out,
        )

    def as_occupant(self) -> Occupant:
        backend = self.backend
        # One that is draining stays the choice, though each reply that it ends makes it newer.
        last_used = 0 if self.closed_since < math.inf else backend.last_used
        if self.phase is Phase.ASLEEP:
            kept = {key: size - self._gave_back.get(key, size) for key, size in self._uses.items()}
            return Occupant(backend.name, kept, last_used, idle=True, is_dormant=True)
        idle = self._turn_is_over and not backend.in_flight
        return Occupant(backend.name, self._would_free, last_used, idle, bool(backend.in_flight))

    def job_for(self, target: Target, longest_request: int) -> LoadJob:
        if self.backend.is_away:  # Its cards cannot be read, but may have been disabled.
            can_begin = self.phase in (Phase.RUNNING, Phase.ASLEEP)
            waking = replace(self._waking(), need=VramNeed(0), can_begin=can_begin)
            return replace(waking, model=target.upstream_name)
        if self.phase in (Phase.FALLING_ASLEEP, Phase.ASLEEP):
            return self._waking()
        return self._self_load(target, self.backend.settings.gpus, VramNeed(target.vram or 0))

    def begin(self, job: LoadJob, where: Begin, snapshot: Snapshot) -> None:
        tools = self._tools
        if job.kind is LoadKind.WAKE and self.backend.is_away:
            self.wake_its_machine(job.model)
        elif job.kind is LoadKind.WAKE:
            need = self._need_to_wake
            promise = tools.ledger.promise(where.cards, need + self._margin)
            self._enter(Phase.WAKING)
            tools.tasks.start(self._wake(promise, need), must_finish=True)
        elif job.model not in self.may_load:
            size = job.need.on_each or 0
            promise = tools.ledger.promise(where.cards, size)
            self.may_load |= {job.model}
            tools.fleet.backends_changed([self.backend])
            tools.tasks.start(self._watch_self_load(job.model, promise, size))

    def wake_its_machine(self, model: str) -> None:
        if self.phase is Phase.RUNNING:
            self._enter(Phase.ASLEEP)
        self._woken_under = self.backend.settings
        self._enter(Phase.WAKING)
        self._tools.tasks.start(self._wake_its_machine(model))

    def leave(self, reason: StopReason) -> None:
        self._enter(Phase.FALLING_ASLEEP)
        self._tools.tasks.start(self._sleep(reason), must_finish=True)

    def unload(self) -> None:
        """It serves the requests that have come so far, and then leaves."""
        if self._can_sleep or self.phase is Phase.WAKING:
            self._unloaded_at = min(self._unloaded_at, self._now())

    def set_draining(self, is_draining: bool) -> None:
        if is_draining != (self._draining_since < math.inf):
            self._draining_since = self._now() if is_draining else math.inf
            self._tools.fleet.backends_changed([self.backend])

    def keep_up(self) -> None:
        """Acts on the config and the clock. The supervisor calls it in every round."""
        if self.is_unlikely_to_wake and self._woken_under != self.backend.settings:
            self._forget_failure()
        if self.phase is Phase.FAILED and self._now() >= self._retry_at:
            self._enter(Phase.ASLEEP)
        is_able = self._can_sleep and self._now() >= self._busy_until
        if self.is_unloading and self.phase is Phase.RUNNING and not is_able:
            self._unloaded_at = math.inf
            self._tools.fleet.backends_changed([self.backend])
        if is_able and not self.backend.in_flight:
            is_barred = any(map(self._tools.cards.is_disabled, self.cards))
            if reason := StopReason.CONFIG if is_barred else self._why_leave_when_idle():
                self.leave(reason)

    # Turns

    @property
    def _turn_is_over(self) -> bool:
        backend = self.backend
        now = self._now()
        has_paused = not backend.in_flight and now - backend.last_used >= _PAUSE_THAT_ENDS_A_TURN
        return self.phase is Phase.RUNNING and (now >= self._turn_ends or has_paused)

    def _begin_turn(self, load_seconds: float) -> None:
        turn = min(max(_TURN_PER_LOAD * load_seconds, _SHORTEST_TURN), _LONGEST_TURN)
        self.ready_since = self._now()
        self._turn_ends = self.ready_since + turn
        self._forget_failure()
        self._note_sleep(None)
        self._enter(Phase.RUNNING)

    def _why_leave_when_idle(self) -> StopReason | None:
        settings = self.backend.settings
        now = self._now()
        if self.is_unloading:
            return StopReason.UNLOADED
        if settings.pinned or now < self._busy_until:
            return None
        is_running = self.phase is Phase.RUNNING
        if is_running and any(map(self._tools.cards.is_taken_by_comfyui, self.cards)):
            return StopReason.COMFYUI
        has_idled = settings.idle_stop and now - self.backend.last_used >= settings.idle_stop
        return StopReason.IDLE if has_idled else None

    # Memory

    @property
    def _uses(self) -> Mapping[str, int]:
        """The bytes that it takes on each card while it is awake."""
        return {card.key: self.backend.settings.vram or 0 for card in self.cards}

    @property
    def _would_free(self) -> dict[str, int]:
        """It is taken to give back no more than it did when it last slept."""
        return {key: self._gave_back.get(key, size) for key, size in self._uses.items()}

    @property
    def _can_make_way(self) -> bool:
        return self._can_sleep

    @property
    def _margin(self) -> int:
        return max((card.settings.margin for card in self.cards), default=0)

    @property
    def _start_timeout(self) -> float:
        return self.backend.settings.timeouts.over(self._tools.fleet.config.timeouts).start

    # Loading by itself

    def _self_load(self, target: Target, cards: tuple[str, ...], need: VramNeed) -> LoadJob:
        return LoadJob(
            LoadKind.SELF_LOAD,
            self.id,
            cards,
            len(cards),
            need,
            group=self.backend.settings.group,
            model=target.upstream_name,
            frees_by_itself=self.backend.evictable_vram,
        )

    async def _watch_self_load(self, model: str, promise: Promise, size: int) -> None:
        """The promise stands until the model is loaded, or the requests for it have ended."""
        backend = self.backend
        try:
            while backend.in_flight and not backend.facts_of(model).loaded:
                await asyncio.sleep(_BETWEEN_LOOKS)
            await self._tools.fleet.probe_afresh(backend)
            if backend.facts_of(model).loaded:
                await self._tools.ledger.release_when_seen(promise, size)
        finally:
            self.may_load -= {model}
            self._tools.ledger.release(promise)

    # Sleeping and waking

    @property
    def _can_sleep(self) -> bool:
        backend = self.backend
        is_up = backend.state is State.UP and self._now() >= self._sleepless_until
        return backend.settings.sleep and backend.enabled and is_up

    @property
    def _need_to_wake(self) -> int:
        """It has run beside what it kept, so it needs what it gave back and no margin on top."""
        if self._measured.vram_to_wake is not None:
            return self._measured.vram_to_wake
        # What it kept is unknown, so a card that is nearly empty must do.
        totals = (c.reading.total - c.settings.reserve for c in self.cards if c.reading.total)
        most = min(totals, default=math.inf) - _KEPT_AT_MOST
        return int(max(min(max(self._uses.values(), default=0), most) - self._margin, 0))

    def _waking(self) -> LoadJob:
        cards = tuple(card.name for card in self.cards)
        return LoadJob(
            LoadKind.WAKE,
            self.id,
            cards,
            len(cards),
            VramNeed(self._need_to_wake),
            can_begin=self.phase is Phase.ASLEEP,
            group=self.backend.settings.group,
        )

    def _note_sleep(self, mark: str | None, vram_to_wake: int | None = None) -> None:
        self._measured = self._measured._replace(sleep_mark=mark, vram_to_wake=vram_to_wake)

    def _in_words(self, error: Exception) -> str:
        return self._tools.fleet.secrets.hide(str(error)) or "it did not answer in time"

    async def _sleep(self, reason: StopReason) -> None:
        backend = self.backend
        metrics = self._tools.metrics
        free_before = {card: self._tools.ledger.free_now(card) for card in self.cards}
        try:
            async with asyncio.timeout(self._start_timeout):
                if await backend.engine.is_busy(backend.peer):  # Others call it directly.
                    self._busy_until = self._now() + _PAUSE_WHILE_BUSY
                    self._begin_turn(0)
                    return
                logger.info("putting backend %s to sleep (%s)", backend.name, reason)
                self._note_sleep(await backend.engine.prepare_to_sleep(backend.peer))
                await backend.engine.sleep(backend.peer)
        except _FAULTS as error:
            self._sleepless_until = self._now() + _PAUSE_AFTER_NO_SLEEP
            logger.warning("backend %s could not sleep: %s", backend.name, self._in_words(error))
            if isinstance(error, _NOT_DONE):
                self._note_sleep(None)
            self._enter(Phase.RUNNING if self._measured.sleep_mark is None else Phase.ASLEEP)
            return
        metrics.sleeps.labels(backend.name, reason).inc()
        if reason in EVICTIONS:
            metrics.evictions.labels(backend.name).inc()
        await self._measure_sleep(free_before)
        self._enter(Phase.ASLEEP)

    async def _measure_sleep(self, free_before: dict[NamedCard, int | None]) -> None:
        needs = []
        self._gave_back = {}
        for card, free in free_before.items():
            if free is None:
                continue
            size = self._uses.get(card.key, 0)
            back = self._gave_back[card.key] = await self._tools.ledger.until_back(card, size, free)
            needs.append(back - card.settings.margin + min(free - card.settings.reserve, 0))
            if back < _TOO_LITTLE_BACK * size:
                self._tools.fleet.hints.give(
                    f"backend {self.backend.name} gave back little of its {format_size(size)} "
                    f"when it slept. Start it with {self.backend.engine.sleep_flags}"
                )
        self._note_sleep(self._measured.sleep_mark, max(*needs, 0) if needs else None)

    async def _wake(self, promise: Promise, need: int) -> None:
        backend = self.backend
        tools = self._tools
        mark = self._measured.sleep_mark
        logger.info("waking backend %s", backend.name)
        try:
            async with asyncio.timeout(self._start_timeout):
                if await backend.engine.is_asleep(backend.peer, mark):
                    self._note_sleep(None, self._measured.vram_to_wake)
                    await backend.engine.wake(backend.peer)
        except _FAULTS as error:
            if isinstance(error, _NOT_DONE):
                self._note_sleep(mark, self._measured.vram_to_wake)
            tools.ledger.release(promise)
            why = self._in_words(error)
            logger.warning("backend %s could not be woken: %s", backend.name, why)
            self._failed_to_wake(f"it could not be woken: {why}")
        else:
            seconds = self._now() - self.phase_began
            self._measured = self._measured._replace(wake_seconds=seconds)
            self._begin_turn(seconds)
            tools.tasks.start(tools.ledger.release_when_seen(promise, need))

    async def _wake_its_machine(self, model: str) -> None:
        backend = self.backend
        starts = self._tools.metrics.starts
        logger.info("waking the machine of backend %s", backend.name)
        try:
            await wake_machine(backend, model, self._tools.fleet)
            mark = self._measured.sleep_mark
            sleeps_on = backend.settings.sleep and await self._still_sleeps(mark)
        except Exception as error:  # Requests wait for as long as the phase lasts.
            why = self._in_words(error)
            logger.warning("backend %s could not be woken: %s", backend.name, why)
            starts.labels(backend.name, "failed").inc()
            wasted = self._now() - self.phase_began
            self._doubted_until = self._now() + max(_DOUBT_AFTER_NO_WAKING * wasted, _LEAST_DOUBT)
            self.wake_failed_at = self._now()
            self.start_failure = f"it could not be woken: {why}"
            self._enter(Phase.ASLEEP)
            return
        seconds = self._now() - self.phase_began
        logger.info("the machine of backend %s is awake, after %.1f s", backend.name, seconds)
        starts.labels(backend.name, "ok").inc()
        if seconds > _WAS_AWAKE_ALREADY:
            self._measured = self._measured._replace(wake_seconds=seconds)
            self._tools.metrics.load_time.labels(backend.name).observe(seconds)
        if sleeps_on:  # The server was asleep as well, and needs room before it is woken.
            self._forget_failure()
            self._enter(Phase.ASLEEP)
        else:
            self._begin_turn(seconds)

    async def _still_sleeps(self, mark: str | None) -> bool:
        try:
            async with asyncio.timeout(self._start_timeout):
                return await self.backend.engine.is_asleep(self.backend.peer, mark)
        except _FAULTS:
            return mark is not None

    def _forget_failure(self) -> None:
        self.start_failure = ""
        self._doubted_until = 0.0
        self.wake_failed_at = -math.inf

    def _failed_to_wake(self, why: str) -> None:
        self.start_failure = why
        self._retry_at = self._now() + _PAUSE_AFTER_NO_WAKING
        self._enter(Phase.FAILED)
