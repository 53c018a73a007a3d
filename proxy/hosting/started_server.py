"""The life of one backend's process: start it, watch it load, measure it, stop it."""

import asyncio
import time
from dataclasses import replace

from proxy.config.flags import CONTEXT
from proxy.config.values import format_size
from proxy.core.log import logger
from proxy.core.threads import on_own_thread
from proxy.fleet.backend import Backend, Phase, Trouble
from proxy.fleet.catalog import Target
from proxy.fleet.fleet import Fleet
from proxy.fleet.health import Health, State
from proxy.fleet.prober import Prober
from proxy.gpus.cards import Card
from proxy.hosting import server_keys
from proxy.hosting.eviction import Occupant
from proxy.hosting.managed_server import MAKING_ROOM, ManagedServer, Work
from proxy.hosting.process import Process, environment_of
from proxy.hosting.saved_kv_caches import SavedKvCaches, SlotFiles
from proxy.hosting.server_log import OUT_OF_MEMORY, ServerLog
from proxy.hosting.sizing import Headroom, Sizer, VramNeed
from proxy.hosting.vram_ledger import NOTICEABLE, NamedCard, VramLedger
from proxy.modelfiles import fit_params
from proxy.state.stamps import stamp_of
from proxy.telemetry.metrics import Metrics

_READY_POLL = 0.05
_FIRST_BACKOFF, _LONGEST_BACKOFF = 5.0, 300.0
_UNRESPONSIVE_SECONDS = 30.0
_MEASURING_TOLERANCE = 1.02
_NEARLY_FULL = 2 << 30  # llama-server leaves 1 GiB free when it keeps layers on the CPU


def _taken_by_one(before: Card, after: Card) -> int:
    """How far free memory fell, unless several processes had a hand in that."""
    earlier = {holder.pid: holder.size or 0 for holder in before.holders}
    grown = [h for h in after.holders if (h.size or 0) - earlier.get(h.pid, 0) > NOTICEABLE // 2]
    if before.free is None or after.free is None or len(grown) > 1:
        return 0
    return before.free - after.free


class StartedServer(ManagedServer):
    def __init__(
        self,
        backend: Backend,
        fleet: Fleet,
        ledger: VramLedger,
        metrics: Metrics,
        caches: SavedKvCaches,
    ) -> None:
        super().__init__(backend, fleet, ledger, metrics)
        self._caches = caches
        self.process: Process | None = None
        self.failed_sites: set[str] = set()
        self.preloaded = False
        self.pids: set[int] = set()  # as of the latest measurement
        self.sizing = Sizer(backend)
        self.output = ServerLog()
        self._may_have_shrunk = False  # to fit into the room that it got
        self._holds_now: dict[str, int] = {}  # by card, where the driver names its processes
        self._shelf: SlotFiles | None = None
        self._failures = 0
        self._measured_against = backend.settings.vram
        self._recipe = backend.settings.server

    def size_to_reload(self, target: Target) -> VramNeed:
        """For a model that its running server does not have loaded."""
        if target.vram:
            return self.sizing.size(target.vram)
        kept = min(self._holds_now.values(), default=0)
        return VramNeed(max(self.backend.measured_vram - kept, 0), is_snug=True)

    def as_tenant(self) -> Occupant:
        tenant, models = super().as_tenant(), self.backend.facts.models.values()
        if tenant.is_dormant or tenant.is_replying or not models or any(m.loaded for m in models):
            return tenant
        # It has let go of its model by itself, as llama-server does after --sleep-idle-seconds.
        return replace(tenant, uses=dict(self._holds_now), is_dormant=True)

    @property
    def _would_free(self) -> dict[str, int]:
        return self.uses  # if its sleep is not enough, it is stopped

    @property
    def is_outdated(self) -> bool:
        """Its process is not the one that the config now asks for."""
        backend, process = self.backend, self.process
        return process is not None and (
            not backend.enabled
            or process.settings.server != backend.settings.server
            or not all(map(self._ledger.still_names, self.sites))
            or any(map(self._ledger.is_disabled, self.sites))
        )

    @property
    def is_closing(self) -> bool:
        return super().is_closing or bool(self.process and self.backend.outgrown_by)

    @property
    def can_make_way(self) -> bool:
        has_a_process = self.backend.phase in (Phase.RUNNING, Phase.ASLEEP)
        return has_a_process and (self.is_closing or not self.backend.settings.pinned)

    def keep_up(self, now: float) -> None:
        self._notice_new_recipe()
        if self.backend.phase is Phase.FAILED and now >= self.retry_at:
            self.enter(Phase.STOPPED)
        self.is_dismissed = self.is_dismissed and self.process is not None

    def why_leave(self, now: float) -> str | None:
        backend = self.backend
        if backend.phase not in (Phase.RUNNING, Phase.ASLEEP):
            return None
        if self.process and self.process.has_ended:
            return "exited"
        if backend.in_flight:
            return None
        if self.is_outdated:
            return "config"
        if backend.outgrown_by and not self.is_dismissed:
            return "window"
        is_down = backend.health.state is State.DOWN
        has_stayed_down = is_down and now - backend.last_used >= _UNRESPONSIVE_SECONDS
        if has_stayed_down or backend.health.has_lost_its_gpu:
            return "unresponsive"
        return self._why_go(now)

    def leave(self, reason: str) -> Work:
        if reason in MAKING_ROOM and self.can_sleep and not self.is_closing:
            return super().leave(reason)
        held = self.as_tenant().uses
        self.enter(Phase.STOPPING)
        return self._stop(reason, held)

    async def _failed_to_wake(self, reason: str) -> None:
        await self.leave("unresponsive")

    def _notice_new_recipe(self) -> None:
        """What was learnt about the old command says nothing about a new one."""
        if self._measured_against != self.backend.settings.vram:
            self._measured_against, self.backend.measured_vram = self.backend.settings.vram, 0
        if self.process is None and self._recipe != self.backend.settings.server:
            self._recipe = self.backend.settings.server
            self._failures = 0
            self.retry_at, self.preloaded = 0.0, False
            self.failed_sites.clear()
            self.backend.start_failure, self.backend.trouble = "", None
            self.backend.forget_facts()
            self.sizing = Sizer(self.backend)

    def plan_window(self, space: Headroom) -> None:
        self.sizing.plan_window(space, is_running=self.process is not None)

    async def check_estimate(self) -> None:
        """With the cards that it could get, since llama.cpp reckons by the devices that it sees."""
        backend, fleet, sizing = self.backend, self._fleet, self.sizing
        estimator, settings = backend.estimator, backend.settings
        assert estimator is not None
        sites = self._ledger.usable_sites(settings.cards)
        sites.sort(key=lambda site: -(site.card.free or 0))
        cards = [site.card for site in sites[: settings.card_count]]
        environment = environment_of(backend.name, fleet.config, fleet.secrets, cards)
        try:
            better = await fit_params.corrected(estimator, sizing.context_for(0), environment)
            if better and backend.estimator is estimator:
                backend.estimator = estimator = better
        finally:
            sizing.checked = estimator

    def claim(
        self, sites: list[NamedCard], size: VramNeed, context: int, *, is_crowded: bool
    ) -> None:
        """The part of a start that must happen in the same step as the decision."""
        backend, fleet, cards = self.backend, self._fleet, [site.card for site in sites]
        self.process = process = Process(
            backend.name, fleet.config, fleet.secrets, cards, self.output
        )
        process.fillings[CONTEXT] = str(context)
        if (
            backend.flags
            and self.sizing.is_automatic
            and "--fit-target" not in backend.flags.values
        ):
            process.leave_free([site.settings.reserve + site.settings.margin for site in sites])
        self.sizing.note_start(context)
        all_that_is_free = max((site.card.free or 1 for site in sites), default=0)
        need = min(size.on_each or 0, all_that_is_free) if is_crowded else size.on_each or 0
        self.sites, self.uses = sites, {site.key: need for site in sites}
        self._may_have_shrunk = is_crowded or bool(backend.flags and size.on_each is None)
        self._holds_now, self._gave_back = {}, {}
        self._ledger.promise(self, sites, all_that_is_free if size.on_each is None else need)
        backend.placed_on = {site.name: site.settings for site in sites}
        backend.connect_to(process.url, process.key)
        backend.health, backend.trouble = Health(), None
        self.enter(Phase.STARTING)

    async def start(self, other_sites: set[str]) -> None:
        """`other_sites` are all the cards that it could use, to try after a failure."""
        backend, began = self.backend, time.monotonic()
        where = f" on {', '.join(site.name for site in self.sites)}" if self.sites else ""
        logger.info("starting backend %s%s", backend.name, where)
        alone = not any(self._ledger.is_loading(site, besides=self) for site in self.sites)
        try:
            problem = await self._load()
            is_called_off = bool(problem) and self.is_closing  # which is no failure
            if is_called_off:
                logger.info("backend %s was not started after all: %s", backend.name, problem)
                self.preloaded |= self.is_dismissed
            # A server that died of its cache finds none at its next start.
            if is_called_off or not (problem or await self._survives_its_cache()):
                await self._end_process()
                self.enter(Phase.STOPPED)
                return
            self._metrics.starts.labels(backend.name, "failed" if problem else "ok").inc()
            if problem:
                await self._fail(f"it failed to start{where}; {problem}", other_sites)
                return
            backend.load_seconds = seconds = time.monotonic() - began
            self._metrics.load_time.labels(backend.name).observe(seconds)
            self.preloaded, self._failures = True, 0
            self.failed_sites.clear()
            self._begin_turn(seconds)
            await self._ledger.until_taken(self, self.sites, max(self.uses.values(), default=0))
            self.measure(by_difference=alone)
            is_still_there = backend.phase is Phase.RUNNING
            self.sizing.is_unmeasurable = is_still_there and not any(self.uses.values())
            self.sizing.needs_a_clear_card &= not (
                backend.measured_vram or self.sizing.is_unmeasurable
            )
        finally:
            self._ledger.release(self)
        await self._warn_if_open()

    async def _warn_if_open(self) -> None:
        backend = self.backend
        if self._fleet.config.has_keys and await server_keys.is_open(backend.peer_without_a_key()):
            self._fleet.hints.give(
                f"backend {backend.name} did not take the key that Turnout gave it, so whoever can "
                "reach its port needs no key. Give it one in its own way, and set its `api_key`"
            )

    async def _load(self) -> str | None:
        """Returns what went wrong."""
        backend, process, prober = self.backend, self.process, Prober(self.backend)
        assert process is not None
        timeout = self._timeout

        async def answers(**limits: float) -> bool:
            await prober.probe(**limits)
            return backend.health.state is State.UP

        if await answers(timeout=1):
            return f"another server already answers at {backend.peer.url}"
        try:
            async with asyncio.timeout(timeout):
                await self._prepare(process)
        except TimeoutError:
            return f"its files could not be reached within {timeout:g} s"
        try:
            await process.start()
            async with asyncio.timeout(timeout):
                while not process.has_ended:
                    if self.is_outdated:
                        return "the config changed meanwhile"
                    if self.is_dismissed:
                        return "it was unloaded meanwhile"
                    if await answers():
                        return None
                    await asyncio.sleep(_READY_POLL)
        except TimeoutError:
            waited = f"it was not ready within {timeout:g} s ({backend.health.reason})"
            return f"{waited}, and {await process.last_words()}"
        except (OSError, ValueError) as error:
            return str(error)
        return await process.last_words()

    async def _prepare(self, process: Process) -> None:
        backend, stamp = self.backend, await on_own_thread(stamp_of, process.settings)
        if backend.stamp not in ("", stamp):  # its model's file was replaced
            backend.forget_facts()
        backend.stamp = stamp
        if process.settings.saves_cache:
            self._shelf = await self._caches.files_for(backend)
            process.fillings["{cache}"] = str(self._shelf.folder)

    async def _survives_its_cache(self) -> bool:
        if self._shelf is None or await self._caches.restore(self.backend, self._shelf):
            return True
        await Prober(self.backend).probe()
        return self.backend.health.state is State.UP

    async def _fail(self, reason: str, other_sites: set[str]) -> None:
        logger.warning("backend %s: %s", self.backend.name, reason)
        if may_fit_alone := self._may_fit_alone(reason):
            self.sizing.needs_a_clear_card = True
        else:
            self.failed_sites |= self.keys
        await self._end_process()
        self.backend.start_failure = reason
        if (
            may_fit_alone
            or len(other_sites - self.failed_sites) >= self.backend.settings.card_count > 0
        ):
            self.enter(Phase.STOPPED)
        else:
            self.back_off()

    def _may_fit_alone(self, failure: str) -> bool:
        is_a_guess = self.sizing.is_automatic and not self.sizing.needs_a_clear_card
        has_neighbours = any(map(self._ledger.movable_by_us, self.keys))
        return is_a_guess and has_neighbours and OUT_OF_MEMORY.search(failure) is not None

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
            if pids is None and site.card.holders:
                self.pids = pids = self.process.pids()
            used = sum(
                holder.size or 0 for holder in site.card.holders if holder.pid in (pids or ())
            )
            if site.card.holders or site.key in self._holds_now:
                self._holds_now[site.key] = used
            if not used and by_difference:
                used = _taken_by_one(before.card, site.card)
            if used > 0:
                self._note_use(before, used)

    def _note_use(self, site: NamedCard, used: int) -> None:
        """`site` holds the reading from before the start."""
        backend, settings = self.backend, site.settings
        planned = max(backend.settings.vram or 0, backend.measured_vram)
        self.uses[site.key] = used
        room = (site.card.free or used + settings.margin) - settings.reserve
        if self.sizing.is_automatic and self._may_have_shrunk and room - used < _NEARLY_FULL:
            return  # it may have taken less than it wants
        # It has been seen to fit into that room, so the margin must not bar it from there.
        needed = min(used, room - self.sizing.size(backend.settings.vram).margin_on(settings))
        if used <= planned * _MEASURING_TOLERANCE or needed <= planned:
            return
        backend.measured_vram = needed
        if self.sizing.is_automatic:
            logger.info("backend %s uses %s on %s", backend.name, format_size(used), site.name)
        else:
            logger.warning(
                "backend %s uses %s on %s, more than the %s planned for it. Turnout plans with "
                "that from now on; set its `vram` to keep it",
                *(backend.name, format_size(used), site.name, format_size(planned)),
            )

    async def _stop(self, reason: str, held: dict[str, int]) -> None:
        assert self.process is not None
        if reason == "exited":
            self.backend.trouble = Trouble("crashed", words := await self.process.last_words())
            logger.warning("backend %s ended: %s", self.backend.name, words)
        else:
            if reason == "unresponsive":
                why = self.backend.health.reason or "it lost its GPU, or could not be woken"
                self.backend.trouble = Trouble("unresponsive", f"it was stopped: {why}")
            logger.info("stopping backend %s (%s)", self.backend.name, reason)
        self._metrics.stops.labels(self.backend.name, reason).inc()
        if reason in MAKING_ROOM:
            self._metrics.evictions.labels(self.backend.name).inc()
        is_the_same_server = self.process.settings.server == self.backend.settings.server
        if self._shelf and is_the_same_server and reason not in ("exited", "unresponsive"):
            await self._caches.save(self.backend, self._shelf)
        free_before = [self._ledger.free_now(site) for site in self.sites]
        sites = self.sites
        await self._end_process()
        for site, free in zip(sites, free_before, strict=True):
            # After an exit, a local card has that memory back already.
            if reason != "exited" or site.card.exporter:
                self._ledger.expect_back(site, held.get(site.key, 0), free)
        is_kept_off = reason in ("comfyui", "window") or any(map(self._ledger.is_disabled, sites))
        self.preloaded = self.preloaded and self.backend.enabled and not is_kept_off
        self.enter(Phase.STOPPED)

    async def _end_process(self) -> None:
        if self.process:
            await self.process.stop()
        self.pids = set()
        self.process, self.sites, self.backend.placed_on, self._shelf = None, [], {}, None
