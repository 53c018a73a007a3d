"""The life of one backend's process: start it, watch it load, measure it, stop it."""

import asyncio
import math
import time

from proxy.config.values import format_size
from proxy.core.log import logger
from proxy.fleet.backend import Backend, Phase
from proxy.fleet.fleet import Fleet
from proxy.fleet.health import Health, State
from proxy.fleet.probing import Prober
from proxy.gpus.cards import Card
from proxy.hosting.ledger import Ledger, Site
from proxy.hosting.planning import MARGIN, Tenant
from proxy.hosting.process import Process
from proxy.telemetry.metrics import Metrics

_READY_POLL = 0.05
_FIRST_BACKOFF, _LONGEST_BACKOFF = 5.0, 300.0
# A server keeps its card for a turn while it stays in use, so that loading is not all it does.
SHORTEST_TURN, _LONGEST_TURN = 5.0, 60.0
_TURN_PER_LOAD = 3
_PAUSE_THAT_ENDS_A_TURN = 1.0
_MEASURING_TOLERANCE = 1.02


def _taken_by_one(before: Card, after: Card) -> int:
    """How far free memory fell, unless several processes had a hand in that."""
    earlier = {holder.pid: holder.size or 0 for holder in before.holders}
    grown = [h for h in after.holders if (h.size or 0) - earlier.get(h.pid, 0) > MARGIN // 4]
    if before.free is None or after.free is None or len(grown) > 1:
        return 0
    return before.free - after.free


class Launcher:
    def __init__(self, backend: Backend, fleet: Fleet, ledger: Ledger, metrics: Metrics) -> None:
        self.backend = backend
        self._fleet = fleet
        self._ledger = ledger
        self._metrics = metrics
        self.process: Process | None = None
        self.sites: list[Site] = []
        self.uses: dict[str, int] = {}  # bytes, by card
        self.failed_sites: set[str] = set()
        self.preloaded = False
        self.retry_at = 0.0
        self._failures = 0
        self._turn_ends = 0.0
        self._measured_need = 0
        self._measured_against = backend.settings.vram
        self._recipe = backend.settings.server

    def need(self, configured: int | None) -> int:
        return max(configured or 0, self._measured_need)

    @property
    def is_outdated(self) -> bool:
        """Its process is not the one that the config now asks for."""
        backend, process = self.backend, self.process
        return process is not None and (
            not backend.enabled
            or process.settings.server != backend.settings.server
            or not all(map(self._ledger.still_names, self.sites))
        )

    def as_tenant(self) -> Tenant:
        backend = self.backend
        # One that is making way stays the choice, though each reply that it ends makes it newer.
        last_used = 0 if backend.closed_since < math.inf else backend.last_used
        idle = self.turn_is_over(time.monotonic()) and not backend.in_flight
        return Tenant(backend.name, self.uses, last_used, idle)

    def turn_is_over(self, now: float) -> bool:
        paused = (
            not self.backend.in_flight and now - self.backend.last_used >= _PAUSE_THAT_ENDS_A_TURN
        )
        return self.backend.phase is Phase.RUNNING and (now >= self._turn_ends or paused)

    def notice_new_recipe(self) -> None:
        """What was learnt about the old command says nothing about a new one."""
        if self._measured_against != self.backend.settings.vram:
            self._measured_against, self._measured_need = self.backend.settings.vram, 0
        if self.process is None and self._recipe != self.backend.settings.server:
            self._recipe = self.backend.settings.server
            self._measured_need = self._failures = 0
            self.retry_at, self.preloaded = 0.0, False
            self.failed_sites.clear()
            self.backend.start_failure = ""
            self.backend.forget_facts()

    def enter(self, phase: Phase) -> None:
        self.backend.enter(phase)
        self._fleet.backend_probed(self.backend)

    def claim(self, sites: list[Site], need: int) -> None:
        """The part of a start that must happen in the same step as the decision."""
        backend, fleet, cards = self.backend, self._fleet, [site.card for site in sites]
        self.process = Process(backend.name, fleet.config, fleet.secrets, cards)
        self.sites, self.uses = sites, {site.key: need for site in sites}
        self._ledger.promise(self, sites, need)
        backend.placed_on = {site.name: site.settings for site in sites}
        backend.connect_to(self.process.url)
        backend.health = Health()
        self.enter(Phase.STARTING)

    async def start(self, other_sites: set[str]) -> None:
        """`other_sites` are all the cards that it could use, to try after a failure."""
        backend, began = self.backend, time.monotonic()
        where = f" on {', '.join(site.name for site in self.sites)}" if self.sites else ""
        logger.info("starting backend %s%s", backend.name, where)
        alone = not any(
            self._ledger.room(s, may_reclaim=False).promised > self.uses[s.key] for s in self.sites
        )
        try:
            problem = await self._load()
            self._metrics.starts.labels(backend.name, "failed" if problem else "ok").inc()
            if problem:
                await self._fail(f"it failed to start{where}; {problem}", other_sites)
                return
            backend.load_seconds = seconds = time.monotonic() - began
            self._metrics.load_time.labels(backend.name).observe(seconds)
            turn = min(max(_TURN_PER_LOAD * seconds, SHORTEST_TURN), _LONGEST_TURN)
            backend.last_used = time.monotonic()
            self._turn_ends, self._failures = backend.last_used + turn, 0
            self.failed_sites.clear()
            self.preloaded, backend.start_failure = True, ""
            self.enter(Phase.RUNNING)
            await self._ledger.until_taken(self, self.sites, max(self.uses.values(), default=0))
            self.measure(by_difference=alone)
        finally:
            self._ledger.release(self)

    async def _load(self) -> str | None:
        """Returns what went wrong."""
        backend, process, prober = self.backend, self.process, Prober(self.backend)
        assert process is not None
        patience = backend.settings.timeouts.over(self._fleet.config.timeouts).start

        async def answers(**limits: float) -> bool:
            await prober.probe(**limits)
            return backend.health.state is State.UP

        if await answers(patience=1):
            return f"another server already answers at {backend.peer.url}"
        try:
            await process.start()
            async with asyncio.timeout(patience):
                while not process.has_ended:
                    if self.is_outdated:
                        return "the config changed meanwhile"
                    if await answers():
                        return None
                    await asyncio.sleep(_READY_POLL)
        except TimeoutError:
            waited = f"it was not ready within {patience:g} s ({backend.health.reason})"
            return f"{waited}, and {await process.last_words()}"
        except (OSError, ValueError) as error:
            return str(error)
        return await process.last_words()

    async def _fail(self, reason: str, other_sites: set[str]) -> None:
        logger.warning("backend %s: %s", self.backend.name, reason)
        superseded = self.is_outdated
        self.failed_sites |= {site.key for site in self.sites}
        await self._end_process()
        self.backend.start_failure = reason
        if (
            superseded
            or len(other_sites - self.failed_sites) >= self.backend.settings.card_count > 0
        ):
            self.enter(Phase.STOPPED)
        else:
            self.back_off()

    def back_off(self) -> None:
        pause = min(_FIRST_BACKOFF * 2 ** min(self._failures, 10), _LONGEST_BACKOFF)
        self._failures += 1
        self.retry_at = time.monotonic() + pause
        self.failed_sites.clear()
        self.preloaded = True
        self.enter(Phase.FAILED)

    def measure(self, *, by_difference: bool = False) -> None:
        """By its processes where the driver names them, else by how far free memory fell."""
        if self.process is None or self.backend.phase is not Phase.RUNNING:
            return
        pids = None
        for before in self.sites:
            site = self._ledger.site(before.name) or before
            pids = self.process.pids() if pids is None and site.card.holders else pids
            used = sum(
                holder.size or 0 for holder in site.card.holders if holder.pid in (pids or ())
            )
            if not used and by_difference:
                used = _taken_by_one(before.card, site.card)
            if used > 0:
                self._note_use(before, used)

    def _note_use(self, site: Site, used: int) -> None:
        """`site` holds the reading from before the start."""
        planned = self.need(self.backend.settings.vram)
        self.uses[site.key] = used
        # It has been seen to fit into that room, so the margin must not bar it from there.
        needed = min(used, (site.card.free or used + MARGIN) - site.settings.reserve - MARGIN)
        if used > planned * _MEASURING_TOLERANCE and needed > planned:
            self._measured_need = needed
            logger.warning(
                "backend %s uses %s on %s, more than the %s planned for it. Turnout plans with "
                "that from now on; set its `vram` to keep it",
                *(self.backend.name, format_size(used), site.name, format_size(planned)),
            )

    async def stop(self, reason: str) -> None:
        """The caller has entered STOPPING, in the same step as it decided."""
        assert self.process is not None
        if reason == "exited":
            logger.warning(
                "backend %s ended: %s", self.backend.name, await self.process.last_words()
            )
        else:
            logger.info("stopping backend %s (%s)", self.backend.name, reason)
        self._metrics.stops.labels(self.backend.name, reason).inc()
        if reason == "evicted":
            self._metrics.evictions.labels(self.backend.name).inc()
        free_before = [self._ledger.free_now(site) for site in self.sites]
        sites = self.sites
        await self._end_process()
        for site, free in zip(sites, free_before, strict=True):
            # After an exit, a local card has that memory back already.
            if reason != "exited" or site.card.exporter:
                self._ledger.expect_back(site, self.uses[site.key], free)
        self.preloaded = self.preloaded and self.backend.enabled
        self.enter(Phase.STOPPED)

    async def _end_process(self) -> None:
        if self.process:
            await self.process.stop()
        self.process, self.sites, self.backend.placed_on = None, [], {}
