"""Wiring and lifespan."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from pathlib import Path

from proxy.activity import Activity
from proxy.alarms import Alarms
from proxy.api.keys import is_loopback
from proxy.api.routes import http_app
from proxy.config.loading import parse_config, read_file
from proxy.config.schema import Config
from proxy.config.tls import tls_context
from proxy.context.counter import TokenCounter
from proxy.fleet.catalog import Catalog
from proxy.fleet.fleet import Fleet
from proxy.gpus.monitor import GpuMonitor, Reader, local_readers
from proxy.hosting.ledger import Ledger
from proxy.hosting.supervisor import Supervisor
from proxy.log import Hints
from proxy.metrics import Metrics
from proxy.relay.exchange import Services
from proxy.relay.transport import Pool
from proxy.reloading import Reloader
from proxy.routing.dispatcher import Dispatcher
from proxy.server import HttpServer
from proxy.tasks import supervise

# Long enough for servers that are up to list their models before the first request.
_FIRST_PROBES_WAIT = 1.0


@dataclass(frozen=True)
class Startup:
    """A config, and the file to watch if it came from one."""

    config: Config
    path: Path | None = None
    content: bytes = b""

    @classmethod
    def from_file(cls, path: Path) -> "Startup":
        content = read_file(path)
        return cls(parse_config(content, str(path)), path, content)


class Turnout:
    def __init__(
        self,
        startup: Startup,
        listener: socket.socket,
        *,
        gpu_readers: Callable[[], list[Reader]] = local_readers,
        on_config: Callable[[Config], None] = lambda config: None,
    ) -> None:
        self._startup = startup
        self._on_config = on_config
        self._host: str = listener.getsockname()[0]
        self._http = Pool()  # probes and counting have connections of their own
        hints, gpus = Hints(), GpuMonitor(gpu_readers)
        fleet, dispatcher = Fleet(self._http, gpus, hints), Dispatcher(gpus)
        metrics = Metrics(fleet, lambda: ((t.route.name, t.client) for t in dispatcher.waiting()))
        fleet.config = startup.config
        fleet.on_backends_change = dispatcher.backends_changed
        fleet.on_catalog_change = self._catalog_changed
        self.services = Services(
            fleet,
            dispatcher,
            TokenCounter(hints),
            Pool(),
            metrics,
            Activity(fleet),
            Alarms(),
            hints,
        )
        self._supervisor = Supervisor(fleet, dispatcher, Ledger(gpus, self._http), metrics)
        dispatcher.on_demand = self._supervisor.nudge
        self.reloader = startup.path and Reloader(
            startup.path, startup.content, fleet, metrics, self.apply
        )
        self.server = HttpServer(
            http_app(self.services, self.reloader),
            listener,
            tls_context(startup.config, str(startup.path)),
        )

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self.apply(self._startup.config)
        chores = [
            asyncio.create_task(self._warn_about_cards()),
            asyncio.create_task(self.services.activity.sample_speeds()),
        ]
        if self.reloader:
            chores.append(supervise("watching the config file", self.reloader.watch))
        try:
            await self.services.fleet.wait_for_first_probes(_FIRST_PROBES_WAIT)
            async with self._supervisor.running(), self.server.running():
                yield
        finally:
            for chore in chores:
                chore.cancel()
            await self.services.fleet.close()
            await self.services.transport.aclose()
            await self._http.aclose()

    def apply(self, config: Config) -> None:
        services = self.services
        self._on_config(config)
        services.fleet.apply(config)
        self._supervisor.configure(config)
        self.server.set_drain_time(config.timeouts.drain)
        self.server.patience.with_requests = config.timeouts.upload
        self.server.patience.with_readers = config.timeouts.idle
        for name in config.tokenizers():
            services.counter.tokenizers.load(name)
        if config.is_open_to_anyone and not is_loopback(self._host):
            services.hints.give(
                f"listening on {self._host} with no keys: anyone who can reach this port can use "
                "your models. Add `clients` with keys to the config"
            )

    def _catalog_changed(self, catalog: Catalog) -> None:
        self.services.metrics.declare(catalog)
        self.services.dispatcher.forget_routes()

    async def _warn_about_cards(self) -> None:
        fleet = self.services.fleet
        while True:
            await asyncio.sleep(fleet.config.poll)
            for warning in fleet.gpus.warnings(patient=True):
                self.services.hints.give(warning)
