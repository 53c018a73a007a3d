"""All backends and cards under the config in force."""

import asyncio
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from secrets import token_hex

from proxy.config.schema import BackendSettings, Config, GpuSettings
from proxy.config.secrets import Secrets
from proxy.core.log import Hints, logger
from proxy.core.tasks import supervise, wait_at_most
from proxy.engines.failures import Cause, Failure
from proxy.fleet.backend import Backend
from proxy.fleet.catalog import Catalog, resolve
from proxy.fleet.health import State
from proxy.fleet.lifecycle import Phase
from proxy.fleet.prober import PROBE_TIMEOUT, Prober
from proxy.gpus.monitor import GpuMonitor
from proxy.modelfiles.headers import Header, Unusable
from proxy.upstream.client import Pool


class Fleet:
    """Owns the config in force, the set of backends, their probers, and the catalog made of them.

    Whoever changes how a backend stands tells the fleet, which tells those who have subscribed.
    """

    def __init__(self, http: Pool, gpus: GpuMonitor, hints: Hints, secrets: Secrets) -> None:
        self._http = http
        self.id = token_hex(6)  # This tells the process from earlier ones and from other Turnouts.
        self.hints = hints
        self.gpus = gpus
        self.secrets = secrets
        self.backends: dict[str, Backend] = {}
        self.config = Config()
        self._listeners: list[Callable[[Collection[Backend]], None]] = []
        self._catalog: Catalog | None = None
        # These were removed while requests ran on them, and may come back.
        self._departed: list[Backend] = []
        self._probers: dict[Backend, asyncio.Task[None]] = {}
        # It has the state of each backend that has been probed.
        self._announced: dict[Backend, State] = {}
        self._all_probed = asyncio.Event()
        self._has_started = False

    @property
    def catalog(self) -> Catalog:
        """It is resolved only when needed, so that a burst of probes has it resolved once."""
        self._catalog = self._catalog or resolve(self.config, self.backends)
        return self._catalog

    @property
    def ready(self) -> bool:
        return self._has_started and any(
            backend.enabled and backend.state in (State.UP, State.STOPPED, State.ASLEEP)
            for backend in self.backends.values()
        )

    def apply(self, config: Config, headers: Mapping[str, Header | Unusable]) -> list[Backend]:
        """Swaps a config in whole. Requests under way keep the objects that they hold.

        It returns the backends from before, for `backends_changed` once hosting has followed.
        """
        self.secrets.add_those_of(config)
        previous = [*self.backends.values(), *self._departed]
        kept = _same_servers(config.backends, previous)
        self.backends = {}
        for name, settings in config.backends.items():
            backend = kept.get(name) or Backend(
                name, settings, self._http, self.forget_catalog, self.id
            )
            if backend.settings != settings:
                backend.probe_now.set()
            backend.configure(name, settings)
            backend.read_command(headers)
            self.backends[name] = backend
            if backend not in self._probers:
                self._all_probed.clear()
                probing = partial(
                    Prober(backend).run, lambda: self.config.poll, self.backend_probed
                )
                self._probers[backend] = supervise(f"probing backend {name}", probing)
        gone = [backend for backend in previous if self.backends.get(backend.name) is not backend]
        for backend in gone:
            if not backend.removed:
                backend.remove()
                self._probers.pop(backend).cancel()
                self._announced.pop(backend, None)
        self._departed = [backend for backend in gone if backend.in_flight]
        self.gpus.configure(config.cards(), config.poll)
        self.config = config
        self._catalog = None
        if not self.backends:  # An empty folder gives no backend.
            self._all_probed.set()
        return previous

    def subscribe(self, listener: Callable[[Collection[Backend]], None]) -> None:
        self._listeners.append(listener)

    def backends_changed(self, backends: Collection[Backend]) -> None:
        """Call this after anything that bears on which requests they can take."""
        for listener in self._listeners:
            listener(backends)

    def cards_of(self, backend: Backend) -> tuple[GpuSettings, ...]:
        return tuple(
            backend.lifecycle.placed_on.values() or map(self.config.card, backend.settings.gpus)
        )

    def forget_catalog(self) -> None:
        self._catalog = None

    async def wait_for_first_probes(self, timeout: float = 3) -> None:
        """Until then, the models of a backend that was just added are unknown."""
        await wait_at_most(timeout, self._all_probed.wait())

    async def close(self) -> None:
        self.gpus.stop()
        for backend in self.backends.values():
            backend.templates.forget()  # This ends any examination.
        for prober in self._probers.values():
            prober.cancel()
        await asyncio.gather(*self._probers.values(), return_exceptions=True)

    async def probe_afresh(self, backend: Backend, timeout: float = PROBE_TIMEOUT) -> None:
        await Prober(backend).probe(timeout)
        self.backend_probed(backend)

    def backend_probed(self, backend: Backend) -> None:
        """A probe or a change of phase has shown how it stands."""
        self.health_changed(backend)
        if len(self._announced) == len(self.backends):
            self._all_probed.set()
            self._has_started = True
        for warning in unknown_limits(backend):
            self.hints.give(warning)

    def request_failed(self, backend: Backend, failure: Failure) -> None:
        """Tell a backend's health what a failure showed about it."""
        match failure.cause:
            case Cause.UNREACHABLE:
                backend.health.request_was_refused(failure.message)
            case Cause.LOADING:
                backend.health.loading()
            case Cause.BROKEN | Cause.TIMEOUT if not failure.while_serving_others:
                backend.health.request_failed(failure.message)
                backend.probe_now.set()
            case Cause.LOST_GPU if backend.settings.command:
                if not backend.health.has_lost_its_gpu:
                    logger.warning("backend %s has lost its GPU: %s", backend.name, failure.message)
                backend.health.lost_its_gpu()
            case Cause.LOST_GPU:
                backend.health.request_failed(failure.message)
            case Cause.POOL_FULL if not backend.shares_context:
                backend.ran_out_of_shared_context()
                self.hints.give(
                    f"the slots of backend {backend.name} share one pool of tokens, which ran out. "
                    "It now admits by tokens; set `shared_context: true` to do so from the start"
                )
        self.health_changed(backend)

    def health_changed(self, backend: Backend) -> None:
        """Call this after anything that may have moved a backend's health."""
        is_known = backend.state is not State.UNPROBED
        if is_known and not backend.removed and self._announced.get(backend) is not backend.state:
            self._announced[backend] = backend.state
            _announce(backend)
        is_out = backend.health.is_unreachable or backend.health.state is State.LOADING
        if is_out and not backend.settings.command:  # It may come back with other flags.
            backend.forget_quirks()
        self.backends_changed([backend])


def _same_servers(
    sections: dict[str, BackendSettings], previous: list[Backend]
) -> dict[str, Backend]:
    """Live state follows the server, so one that was renamed keeps its running requests."""
    found: dict[str, Backend] = {}
    rounds: tuple[tuple[Callable[[str, BackendSettings], object], list[Backend]], ...] = (
        (lambda name, settings: (name, settings.server), previous),
        (lambda name, settings: settings.server, previous),
        # One that Turnout starts stays the same backend, and only its process is replaced.
        (
            lambda name, settings: settings.command and name,
            [backend for backend in previous if backend.settings.command and not backend.removed],
        ),
    )
    for identity, candidates in rounds:
        taken = set(found.values())
        free = dict[object, list[Backend]]()
        for backend in (backend for backend in candidates if backend not in taken):
            free.setdefault(identity(backend.name, backend.settings), []).append(backend)
        for name, settings in sections.items():
            if name not in found and (matches := free.get(identity(name, settings))):
                found[name] = matches.pop(0)
    return found


def _announce(backend: Backend) -> None:
    health = backend.health
    # The other phases have their own lines in the log.
    if backend.phase not in (Phase.RUNNING, Phase.ASLEEP):
        return
    if backend.state is State.ASLEEP:
        how = f", or its machine is off ({health.reason})" * backend.is_away
        logger.info("backend %s is asleep%s", backend.name, how)
    elif health.state is State.UP:
        models = ", ".join(backend.facts.models) or "no models listed"
        logger.info("backend %s is up: %s with %s", backend.name, backend.engine.name, models)
    elif health.state is State.LOADING:
        logger.info("backend %s is loading its model", backend.name)
    else:
        logger.warning(
            "backend %s (%s) is down: %s. It joins when it answers",
            backend.name,
            backend.peer.url,
            health.reason,
        )


def unknown_limits(backend: Backend) -> Iterator[str]:
    if backend.state is not State.UP:
        return
    if backend.is_this_turnout:
        yield f"backend {backend.name} is this very Turnout, so it adds nothing; check its `url`"
    if backend.settings.admin_key and not backend.engine.is_turnout:
        yield f"backend {backend.name} is no Turnout of 0.3 or later, so its `admin_key` is unused"
    if not backend.reports_window and not backend.settings.context:
        yield f"backend {backend.name} reports no window; set its `context` to have prompts capped"
    if not backend.reports_slots:
        yield f"backend {backend.name} reports no slot count; set its `slots` to queue fairly here"
