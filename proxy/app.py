"""Wiring and lifespan."""

import asyncio
import contextlib
import secrets
import socket
from collections.abc import AsyncIterator, Callable, Mapping

from proxy.admin import playground
from proxy.admin.model_controls import ModelControls
from proxy.admin.requests import Requests
from proxy.admin.routes import Admin
from proxy.admin.status import Status
from proxy.admin.toggles import Toggles
from proxy.apis.api import Api
from proxy.apis.responses.store import ResponseStore
from proxy.cluster.exchange import Exchange
from proxy.cluster.responses import SharedResponses
from proxy.cluster.slots import ClusterSlots
from proxy.cluster.valkey import Valkey
from proxy.config.keys import new_key
from proxy.config.loader import Startup
from proxy.config.schema import Config
from proxy.config.secrets import Secrets
from proxy.config.tls import tls_context
from proxy.context.counter import TokenCounter
from proxy.core.addresses import is_loopback
from proxy.core.log import Hints
from proxy.core.tasks import supervise
from proxy.fleet.fleet import Fleet
from proxy.gpus.monitor import CardReader, GpuMonitor, local_readers
from proxy.hosting.keep_alive import KeepAlive
from proxy.hosting.saved_kv_caches import SavedKvCaches
from proxy.hosting.supervisor import Supervisor
from proxy.hosting.vram_ledger import VramLedger
from proxy.modelfiles.headers import Header, Unusable
from proxy.prediction.forecaster import Forecaster
from proxy.relay.acquire import LeaseAcquirer
from proxy.relay.loop import Relay
from proxy.relay.sender import Sender
from proxy.reload.effective_config import EffectiveConfig
from proxy.reload.reloader import Reloader
from proxy.scheduling.scheduler import Scheduler
from proxy.state.folder import StateFolder
from proxy.state.learned import LearnedState
from proxy.telemetry.chart_points import ChartPoints
from proxy.telemetry.metrics import Metrics
from proxy.telemetry.reporter import Reporter, Tracer
from proxy.telemetry.request_log import RequestLog
from proxy.upstream.client import Pool
from proxy.usage.admission import Admission
from proxy.usage.quotas import QuotaCounters
from proxy.usage.recorder import UsageRecorder
from proxy.web.access import Gate, refuse_the_shut_out
from proxy.web.endpoint import Endpoint, Identify
from proxy.web.info_routes import InfoRoutes
from proxy.web.routes import http_app
from proxy.web.server import HttpServer

# Long enough for servers that are up to list their models before the first request.
_FIRST_PROBES_WAIT = 1.0


class Turnout:
    def __init__(
        self,
        startup: Startup,
        listener: socket.socket,
        *,
        state: StateFolder | None = None,
        tracer: Tracer | None = None,
        gpu_readers: Callable[[], list[CardReader]] = local_readers,
        on_config: Callable[[Config], None] = lambda config: None,
        own_admin_key: str | None = None,
    ) -> None:
        self._startup = startup
        self._on_config, self._tracer = on_config, tracer
        self._address: str = listener.getsockname()[0]
        self._http, self._side_calls = Pool(), Pool()  # probes and counting have their own
        hints, gpus = Hints(), GpuMonitor(gpu_readers)
        own_admin_key = own_admin_key or new_key()
        self.fleet = fleet = Fleet(self._side_calls, gpus, hints, Secrets(own_admin_key))
        self.forecaster = Forecaster(gpus)
        self.scheduler = scheduler = Scheduler(fleet, self.forecaster)
        run, url = secrets.token_hex(6), startup.config.cluster  # this process, among all others
        quotas = QuotaCounters(run)
        self.cluster = cluster = Exchange(Valkey(url), run, quotas) if url else None
        self._sharing = sharing = ClusterSlots(cluster, fleet, scheduler) if cluster else None
        self.responses = SharedResponses(cluster, hints) if cluster else ResponseStore()
        self._counter = counter = TokenCounter(hints)
        self.gate = gate = Gate(own_admin_key)
        self._admission = admission = Admission(quotas, cluster)
        self._recorder = recorder = UsageRecorder(state, run, fleet, quotas, cluster)
        metrics = Metrics(fleet, scheduler, quotas, recorder, cluster)
        self._request_log = request_log = RequestLog(recorder, scheduler)
        recorder.running_records = lambda: request_log.running
        charts = ChartPoints(lambda: scheduler.queued)
        self._reporter = reporter = Reporter(metrics, recorder, request_log, charts, tracer, hints)
        ledger, caches = VramLedger(gpus, self._side_calls), SavedKvCaches(state, fleet)
        self._host = Supervisor(fleet, scheduler, ledger, metrics, caches)
        fleet.on_backends_change, scheduler.on_demand = scheduler.backends_changed, self._host.nudge
        self.effective = effective = EffectiveConfig(fleet, self._apply)
        self._learned = state and LearnedState(
            state, fleet, self.forecaster, effective, startup.path
        )
        self.reloader = None
        if startup.path:
            self.reloader = Reloader(startup, fleet, metrics, effective, self._apply_keys)
        acquirer = LeaseAcquirer(fleet, scheduler, counter, sharing)
        relay = Relay(scheduler, counter, acquirer, Sender(fleet, counter, self._http))
        toggles = Toggles(fleet, effective, self.reloader)
        stays = KeepAlive(controls := ModelControls(fleet, scheduler, acquirer, self._host))

        def endpoint(api: Api, identify: Identify = gate.identify) -> Endpoint:
            return Endpoint(api, gate, identify, admission, fleet, relay, reporter, stays)

        admin = Admin(
            *(gate, fleet, scheduler, metrics, reporter, toggles, controls, recorder),
            Status(
                fleet,
                scheduler,
                self._host,
                reporter,
                request_log,
                toggles,
                recorder,
                sharing,
                gate,
            ),
            charts,
            Requests(request_log, fleet, gate),
            playground={
                path: endpoint(api, gate.identify_admin) for path, api in playground.ROUTES.items()
            },
        )
        app = http_app(InfoRoutes(fleet, gate, self.responses, stays), endpoint, admin.routes())
        self.server = HttpServer(app, listener, tls_context(startup.config, str(startup.path)))

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._on_config(self._startup.config)
        if self._learned:
            await self._learned.open()
        await self._recorder.open()
        self._apply_keys(self._startup.config)
        await self.effective.begin(self._startup.config)
        chores = [
            supervise("watching the models' files", self.effective.watch),
            supervise("watching for unread cards", self._warn_about_cards),
            supervise("dropping old responses", self._tidy_responses),
            supervise("sampling speeds", self._reporter.sample_speeds),
        ]
        if self.reloader:
            chores.append(supervise("watching the config file", self.reloader.watch))
        try:
            async with contextlib.AsyncExitStack() as parts:
                for part in (self._learned, self.cluster, self._recorder):
                    if part:
                        await parts.enter_async_context(part.running())
                await self.fleet.wait_for_first_probes(_FIRST_PROBES_WAIT)
                async with self._host.running(), self.server.running():
                    yield
        finally:
            for chore in chores:
                chore.cancel()
            await self.fleet.close()
            self._http.close()
            self._side_calls.close()
            if self._tracer:
                await asyncio.to_thread(self._tracer.close)

    def _apply_keys(self, file: Config) -> None:
        self.gate.configure(file)
        self._admission.configure(file)
        refuse_the_shut_out(self._request_log.running)

    def _apply(self, config: Config, headers: Mapping[str, Header | Unusable]) -> None:
        self._on_config(config)
        self._request_log.configure(config)
        self.fleet.apply(config, headers)
        if self._sharing:
            self._sharing.configure()
        self._host.configure(config)
        self.responses.most_bytes = config.limits.stored_responses
        self.responses.most_seconds = config.timeouts.stored_response
        self.server.set_drain_time(config.timeouts.drain)
        self.server.timeouts.upload = config.timeouts.upload
        self.server.timeouts.idle = config.timeouts.idle
        for name in config.tokenizers():
            self._counter.tokenizers.load(name)
        if self.gate.is_open and not is_loopback(self._address):
            self.fleet.hints.give(
                f"listening on {self._address} with no keys: anyone who can reach this port can "
                "use your models. Add a key with `turnout key add NAME`"
            )

    async def _tidy_responses(self) -> None:
        while True:
            await asyncio.sleep(self.fleet.config.poll)
            await asyncio.to_thread(self.responses.tidy)

    async def _warn_about_cards(self) -> None:
        while True:
            await asyncio.sleep(self.fleet.config.poll)
            for warning in self.fleet.gpus.warnings(patient=True):
                self.fleet.hints.give(warning)
