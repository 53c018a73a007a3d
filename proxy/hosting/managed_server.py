"""One server's stay on its cards: its turn there, and making room by sleeping."""

import asyncio
import math
import time
from collections.abc import Coroutine
from typing import Any

from proxy.config.values import format_size
from proxy.core.log import logger
from proxy.engines.base import CannotSleep
from proxy.fleet.backend import Backend, Phase
from proxy.fleet.fleet import Fleet
from proxy.fleet.health import State
from proxy.hosting.eviction import Occupant
from proxy.hosting.vram_ledger import NamedCard, VramLedger
from proxy.telemetry.metrics import Metrics
from proxy.upstream.client import OutOfDescriptors, Unreachable
from proxy.upstream.peer import PEER_ERRORS, BadAnswer

# A server keeps its card for a turn while it stays in use, so that loading is not all it does.
SHORTEST_TURN, _LONGEST_TURN = 5.0, 60.0
_TURN_PER_LOAD = 3
_PAUSE_THAT_ENDS_A_TURN = 1.0
_PAUSE_AFTER_NO_SLEEP, _PAUSE_AFTER_NO_WAKING, _PAUSE_WHILE_BUSY = 60.0, 5.0, 1.0
_TOO_LITTLE_BACK, _KEPT_AT_MOST = 0.25, 3 << 30
_FAULTS = (*PEER_ERRORS, CannotSleep, TimeoutError)
# After any other fault, a call is taken to have worked: SGLang crashes if one is repeated.
_NOT_DONE = (BadAnswer, CannotSleep, Unreachable, OutOfDescriptors)

MAKING_ROOM = ("evicted", "comfyui")

Work = Coroutine[Any, Any, None]


class ManagedServer:
    """As it stands, a server that Turnout did not start. A Launcher adds the process."""

    def __init__(
        self, backend: Backend, fleet: Fleet, ledger: VramLedger, metrics: Metrics
    ) -> None:
        self.backend = backend
        self._fleet = fleet
        self._ledger = ledger
        self._metrics = metrics
        self.sites: list[NamedCard] = []
        self.uses: dict[str, int] = {}  # bytes, by card, while it is awake
        self.retry_at = 0.0
        self.is_dismissed = False  # by the operator, and it has yet to leave
        self._turn_ends = 0.0
        self._sleepless_until = self._busy_until = 0.0
        self._gave_back: dict[str, int] = {}  # by card, if it was seen falling asleep

    @property
    def is_outdated(self) -> bool:
        return False

    @property
    def keys(self) -> set[str]:
        """Of the cards that it is on."""
        return {site.key for site in self.sites}

    @property
    def is_closing(self) -> bool:
        """It takes no more requests, and leaves when it has none."""
        return self.is_outdated or self.is_dismissed

    @property
    def can_sleep(self) -> bool:
        backend = self.backend
        is_up = backend.state is State.UP and time.monotonic() >= self._sleepless_until
        return backend.settings.sleep and backend.enabled and is_up

    @property
    def can_make_way(self) -> bool:
        return self.can_sleep

    @property
    def need_to_wake(self) -> int:
        """It has run beside what it kept, so it needs what it gave back and no margin on top."""
        if self.backend.vram_to_wake is not None:
            return self.backend.vram_to_wake
        # What it kept is unknown, so a card that is nearly empty must do.
        most = (site.card.total - site.settings.reserve for site in self.sites if site.card.total)
        need = min(max(self.uses.values(), default=0), min(most, default=math.inf) - _KEPT_AT_MOST)
        return int(max(need - self._margin, 0))

    @property
    def _margin(self) -> int:
        return max((site.settings.margin for site in self.sites), default=0)

    def as_tenant(self) -> Occupant:
        backend = self.backend
        # One that is making way stays the choice, though each reply that it ends makes it newer.
        last_used = 0 if backend.closed_since < math.inf else backend.last_used
        if backend.phase is Phase.ASLEEP:
            kept = {key: size - self._gave_back.get(key, size) for key, size in self.uses.items()}
            return Occupant(backend.name, kept, last_used, idle=True, is_dormant=True)
        idle = self.turn_is_over(time.monotonic()) and not backend.in_flight
        return Occupant(backend.name, self._would_free, last_used, idle, bool(backend.in_flight))

    @property
    def _would_free(self) -> dict[str, int]:
        """No more than the last time that it slept."""
        return {key: self._gave_back.get(key, size) for key, size in self.uses.items()}

    def turn_is_over(self, now: float) -> bool:
        paused = (
            not self.backend.in_flight and now - self.backend.last_used >= _PAUSE_THAT_ENDS_A_TURN
        )
        return self.backend.phase is Phase.RUNNING and (now >= self._turn_ends or paused)

    def enter(self, phase: Phase) -> None:
        self.backend.enter(phase)
        self._fleet.backend_probed(self.backend)

    def keep_up(self, now: float) -> None:
        """With the config and the clock."""
        backend = self.backend
        self.sites = [site for name in backend.settings.gpus if (site := self._ledger.site(name))]
        self.uses = {site.key: backend.settings.vram or 0 for site in self.sites}
        backend.last_used = backend.last_used or now
        if backend.phase is Phase.FAILED and now >= self.retry_at:
            self.enter(Phase.ASLEEP)
        self.is_dismissed = self.is_dismissed and self.can_sleep

    def why_leave(self, now: float) -> str | None:
        if not self.can_sleep or self.backend.in_flight or now < self._busy_until:
            return None
        return "config" if any(map(self._ledger.is_disabled, self.sites)) else self._why_go(now)

    def _why_go(self, now: float) -> str | None:
        """For one that has no request."""
        backend, settings = self.backend, self.backend.settings
        if self.is_dismissed:
            return "unloaded"
        if settings.pinned or now < self._busy_until:
            return None
        if backend.phase is Phase.RUNNING and any(
            map(self._ledger.is_wanted_by_comfyui, self.sites)
        ):
            return "comfyui"
        has_idled = settings.idle_stop and now - backend.last_used >= settings.idle_stop
        return "idle" if has_idled else None

    def leave(self, reason: str) -> Work:
        """It takes no more requests from this step on. The caller must run the rest."""
        self.enter(Phase.FALLING_ASLEEP)
        return self._sleep(reason)

    def wake(self, sites: list[NamedCard]) -> Work:
        """Its memory is promised from this step on. The caller must run the rest."""
        self._ledger.promise(self, sites, self.need_to_wake + self._margin)
        self.enter(Phase.WAKING)
        return self._wake(sites)

    def _begin_turn(self, load_seconds: float) -> None:
        turn = min(max(_TURN_PER_LOAD * load_seconds, SHORTEST_TURN), _LONGEST_TURN)
        self.backend.last_used = now = time.monotonic()
        self._turn_ends, self.backend.start_failure = now + turn, ""
        self.backend.vram_to_wake = self.backend.sleep_mark = None
        self.enter(Phase.RUNNING)

    @property
    def _timeout(self) -> float:
        return self.backend.settings.timeouts.over(self._fleet.config.timeouts).start

    def _in_words(self, error: Exception) -> str:
        return self._fleet.secrets.hide(str(error)) or "it did not answer in time"

    async def _sleep(self, reason: str) -> None:
        backend = self.backend
        free_before = {site: self._ledger.free_now(site) for site in self.sites}
        try:
            async with asyncio.timeout(self._timeout):
                if await backend.engine.is_busy(backend.peer):  # with callers other than Turnout
                    self._busy_until = time.monotonic() + _PAUSE_WHILE_BUSY
                    self._begin_turn(0)
                    return
                logger.info("putting backend %s to sleep (%s)", backend.name, reason)
                backend.sleep_mark = await backend.engine.prepare_to_sleep(backend.peer)
                await backend.engine.sleep(backend.peer)
        except _FAULTS as error:
            self._sleepless_until = time.monotonic() + _PAUSE_AFTER_NO_SLEEP
            why = self._in_words(error)
            logger.warning("backend %s could not sleep: %s", backend.name, why)
            if isinstance(error, _NOT_DONE):
                backend.sleep_mark = None
            self.enter(Phase.RUNNING if backend.sleep_mark is None else Phase.ASLEEP)
            return
        self._metrics.sleeps.labels(backend.name, reason).inc()
        if reason in MAKING_ROOM:
            self._metrics.evictions.labels(backend.name).inc()
        await self._measure_sleep(free_before)
        self.enter(Phase.ASLEEP)

    async def _measure_sleep(self, free_before: dict[NamedCard, int | None]) -> None:
        needs, self._gave_back = [], {}
        for site, free in free_before.items():
            if free is None:
                continue
            size = self.uses.get(site.key, 0)
            self._gave_back[site.key] = back = await self._ledger.until_back(site, size, free)
            needs.append(back - site.settings.margin + min(free - site.settings.reserve, 0))
            if back < _TOO_LITTLE_BACK * size:
                self._fleet.hints.give(
                    f"backend {self.backend.name} gave back little of its {format_size(size)} "
                    f"when it slept. Start it with {self.backend.engine.sleep_flags}"
                )
        self.backend.vram_to_wake = max(*needs, 0) if needs else None

    async def _wake(self, sites: list[NamedCard]) -> None:
        backend, began, need = self.backend, time.monotonic(), self.need_to_wake
        mark = backend.sleep_mark
        logger.info("waking backend %s", backend.name)
        try:
            async with asyncio.timeout(self._timeout):
                if await backend.engine.is_asleep(backend.peer, mark):
                    backend.sleep_mark = None
                    await backend.engine.wake(backend.peer)
        except _FAULTS as error:
            if isinstance(error, _NOT_DONE):
                backend.sleep_mark = mark
            why = self._in_words(error)
            logger.warning("backend %s could not be woken: %s", backend.name, why)
            await self._failed_to_wake(f"it could not be woken: {why}")
        else:
            backend.wake_seconds = time.monotonic() - began
            self._begin_turn(backend.wake_seconds)
            await self._ledger.until_taken(self, sites, need)
        finally:
            self._ledger.release(self)

    async def _failed_to_wake(self, reason: str) -> None:
        self.backend.start_failure = reason
        self.retry_at = time.monotonic() + _PAUSE_AFTER_NO_WAKING
        self.enter(Phase.FAILED)
