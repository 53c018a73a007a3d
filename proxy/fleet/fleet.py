"""All backends and cards under the config in force."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

import httpx

from proxy.config.schema import BackendSettings, Config
from proxy.config.secrets import Secrets
from proxy.fleet.backend import Backend, Phase
from proxy.fleet.catalog import Catalog
from proxy.fleet.health import State
from proxy.fleet.probing import Prober
from proxy.gpus.monitor import GpuMonitor
from proxy.log import Hints, logger


class Fleet:
    def __init__(self, http: httpx.AsyncBaseTransport, gpus: GpuMonitor, hints: Hints) -> None:
        self._http = http
        self.hints = hints
        self.gpus = gpus
        self.secrets = Secrets()
        self.backends: dict[str, Backend] = {}
        self.config = Config()
        self.catalog = Catalog(self.config, {})
        self.on_backends_change: Callable[[list[Backend]], None] = lambda backends: None
        self.on_catalog_change: Callable[[Catalog], None] = lambda catalog: None
        self._probers: dict[Backend, asyncio.Task[None]] = {}
        self._announced: dict[Backend, State] = {}
        self._listings: dict[Backend, tuple[str, ...]] = {}
        self._all_probed = asyncio.Event()
        self._has_started = False

    @property
    def ready(self) -> bool:
        return self._has_started and any(
            backend.enabled and backend.state in (State.UP, State.STOPPED)
            for backend in self.backends.values()
        )

    def apply(self, config: Config) -> None:
        """Swap a config in whole. Requests under way keep the objects that they hold."""
        self.secrets.add_those_of(config)
        previous, self.backends = self.backends, {}
        for name, settings in config.backends.items():
            backend = previous.get(name)
            if backend is None or not _is_same_server(backend.settings, settings):
                backend = Backend(name, settings, self._http)
                self._all_probed.clear()
                prober = Prober(backend).run(lambda: self.config.poll, self.backend_probed)
                self._probers[backend] = asyncio.create_task(prober)
            elif backend.settings != settings:
                backend.configure(settings)
                backend.probe_now.set()
            self.backends[name] = backend
        self.gpus.configure(config.cards(), config.poll)
        self._rebuild(config)
        for backend in previous.values():
            if self.backends.get(backend.name) is not backend:
                self._remove(backend)
        self.on_backends_change(list(previous.values()))

    async def wait_for_first_probes(self, timeout: float = 3) -> None:
        """Until then, the models of a backend that was just added are unknown."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._all_probed.wait()

    async def close(self) -> None:
        self.gpus.stop()
        for prober in self._probers.values():
            prober.cancel()
        await asyncio.gather(*self._probers.values(), return_exceptions=True)

    def health_changed(self, backend: Backend) -> None:
        """Call this after anything that may have moved a backend's health."""
        if not backend.removed and self._announced.get(backend) is not backend.state:
            self._announced[backend] = backend.state
            _announce(backend)
        self.on_backends_change([backend])

    def _remove(self, backend: Backend) -> None:
        backend.remove()
        self._probers.pop(backend).cancel()
        self._announced.pop(backend, None)
        self._listings.pop(backend, None)

    def _rebuild(self, config: Config) -> None:
        self.config, self.catalog = config, Catalog(config, self.backends)
        self.on_catalog_change(self.catalog)

    async def probe_afresh(self, backend: Backend) -> None:
        await Prober(backend).probe()
        self.backend_probed(backend)

    def backend_probed(self, backend: Backend) -> None:
        if backend.removed:
            return
        listing = (backend.engine.name, *backend.facts.models)
        if self._listings.get(backend) != listing:
            self._listings[backend] = listing
            self._rebuild(self.config)
        if len(self._listings) == len(self.backends):
            self._all_probed.set()
            self._has_started = True
        self.health_changed(backend)
        for warning in unknown_limits(backend):
            self.hints.give(warning)


def _is_same_server(old: BackendSettings, new: BackendSettings) -> bool:
    """One that Turnout starts stays the same backend, and only its process is replaced."""
    return bool(old.command and new.command) or (old.url, old.command) == (new.url, new.command)


def _announce(backend: Backend) -> None:
    health = backend.health
    if backend.phase is not Phase.RUNNING:  # starting and stopping have their own lines
        return
    if health.state is State.UP:
        models = ", ".join(backend.facts.models) or "no models listed"
        logger.info("backend %s is up: %s with %s", backend.name, backend.engine.name, models)
    elif health.state is State.LOADING:
        logger.info("backend %s is loading its model", backend.name)
    else:
        logger.warning(
            "backend %s (%s) is down: %s. It joins when it answers",
            *(backend.name, backend.peer.url, health.reason),
        )


def unknown_limits(backend: Backend) -> Iterator[str]:
    if backend.state is not State.UP:
        return
    if not backend.reports_window and not backend.settings.context:
        yield f"backend {backend.name} reports no window; set its `context` to have prompts capped"
    if backend.slots is None:
        yield f"backend {backend.name} reports no slot count; set its `slots` to queue fairly here"
