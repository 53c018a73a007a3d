"""Wiring and lifespan."""

import asyncio
import contextlib
import socket
import time
from collections.abc import AsyncIterator, Callable, Mapping

from proxy.admin import playground
from proxy.admin.jobs import Jobs
from proxy.admin.model_controls import ModelControls
from proxy.admin.probes import Probes
from proxy.admin.requests import Requests
from proxy.admin.routes import Admin
from proxy.admin.status import Status
from proxy.admin.toggles import Toggles
from proxy.apis.api import Api
from proxy.caching.prompt_caches import PromptCaches
from proxy.caching.read_ahead import ReadAhead
from proxy.caching.recent_turns import RecentTurns
from proxy.cluster.membership import membership_of
from proxy.config.keys import new_key
from proxy.config.loader import Startup
from proxy.config.schema import Config
from proxy.config.secrets import Secrets
from proxy.config.tls import tls_context
from proxy.context.counter import TokenCounter
from proxy.core.addresses import is_loopback
from proxy.core.clock import Clock
from proxy.core.log import Hints
from proxy.core.tasks import supervise
from proxy.fleet.fleet import Fleet
from proxy.gpus.monitor import GpuMonitor
from proxy.hosting.child_process import Spawn, spawn_under_reaper
from proxy.hosting.client_keep_alive import KeepAlive
from proxy.hosting.explicit_load import ModelLoader
from proxy.hosting.named_cards import NamedCards
from proxy.hosting.saved_kv_caches import SavedKvCaches
from proxy.hosting.supervisor import Supervisor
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
from proxy.telemetry.running_requests import RunningRequests
from proxy.upstream.client import Pool
from proxy.usage.admission import Admission
from proxy.usage.quotas import QuotaCounters
from proxy.usage.recorder import UsageRecorder
from proxy.web.access import Gate, refuse_the_shut_out
from proxy.web.endpoint import Endpoint, Identify
from proxy.web.info_routes import InfoRoutes
from proxy.web.machine_route import MachineRoute
from proxy.web.ollama_routes import OllamaRoutes
from proxy.web.pacer import Pacer
from proxy.web.routes import http_app
from proxy.web.server import HttpServer

# This is long enough for servers that are up to list their models before the first request.
_FIRST_PROBES_WAIT = 1.0


class Turnout:
    """Builds every part, runs them, and hands each new config to them."""

    def __init__(
        self,
        startup: Startup,
        listener: socket.socket,
        *,
        state: StateFolder | None = None,
        tracer: Tracer | None = None,
        gpus: GpuMonitor | None = None,
        on_config: Callable[[Config], None] = lambda config: None,
        own_admin_key: str | None = None,
        clock: Clock = time.monotonic,
        spawn: Spawn = spawn_under_reaper,
    ) -> None:
        self._startup = startup
        self._on_config = on_config
        self._tracer = tracer
        self._address: str = listener.getsockname()[0]
        self._http = Pool()
        self._side_calls = Pool()  # Probes and counting have connections of their own.
        own_admin_key = own_admin_key or new_key()
        hints = Hints()
        gpus = gpus or GpuMonitor()
        self.fleet = fleet = Fleet(self._side_calls, gpus, hints, Secrets(own_admin_key))
        self.gate = gate = Gate(own_admin_key)

        run = fleet.id
        quotas = QuotaCounters(run)
        self._membership = membership = membership_of(startup.config.cluster, run, fleet, quotas)
        self._running = running = RunningRequests()
        self._recorder = recorder = UsageRecorder(
            state, run, fleet, quotas, membership.totals, running.rows_if_killed
        )
        self._admission = admission = Admission(quotas, membership.limits, recorder)

        self.forecaster = forecaster = Forecaster(gpus)
        self.scheduler = scheduler = Scheduler(fleet, forecaster, membership.slots, clock)
        self._counter = counter = TokenCounter(hints)
        acquirer = LeaseAcquirer(fleet, scheduler, counter)
        metrics = Metrics(fleet, scheduler, quotas, recorder, membership.status)
        self.read_ahead = read_ahead = ReadAhead(fleet, metrics.count_read_ahead)
        self._recent_turns = recent_turns = RecentTurns()
        prompts = PromptCaches(read_ahead, recent_turns)
        sender = Sender(fleet, counter, self._http, read_ahead.give_way)
        relay = Relay(scheduler, counter, acquirer, sender)

        charts = ChartPoints(lambda: scheduler.queued)
        self._request_log = request_log = RequestLog(running, recorder, scheduler)
        self._reporter = reporter = Reporter(
            running, metrics, recorder, request_log, charts, tracer, hints
        )

        cards = NamedCards(gpus, self._side_calls, clock)
        caches = SavedKvCaches(state, fleet, recent_turns)
        self._supervisor = supervisor = Supervisor(
            fleet, scheduler, cards, metrics, caches, spawn, clock
        )
        loader = ModelLoader(fleet, scheduler)
        keep_alive = KeepAlive(loader, supervisor)

        self._effective = effective = EffectiveConfig(fleet, self._apply)
        self._learned = state and LearnedState(
            state,
            fleet,
            forecaster,
            startup.path,
            file=lambda: effective.file,
            model_names=lambda: effective.surveyor.names,
            clock=clock,
        )
        self.reloader = None
        if startup.path:
            self.reloader = Reloader(startup, fleet, metrics, effective, self._apply_keys)

        pacer = Pacer()

        def endpoint(api: Api, identify: Identify = gate.identify) -> Endpoint:
            return Endpoint(
                api, pacer, gate, identify, admission, fleet, relay, reporter, keep_alive, prompts
            )

        toggles = Toggles(fleet, effective, self.reloader)
        self._jobs = jobs = Jobs()
        status = Status(
            fleet,
            scheduler,
            supervisor,
            reporter,
            request_log,
            toggles,
            recorder,
            membership,
            gate,
            jobs,
        )
        admin = Admin(
            gate,
            fleet,
            scheduler,
            metrics,
            reporter,
            toggles,
            ModelControls(fleet, loader, supervisor),
            recorder,
            status,
            charts,
            Requests(request_log, fleet, gate),
            jobs,
            Probes(fleet),
            playground={
                path: endpoint(api, gate.identify_admin) for path, api in playground.ROUTES.items()
            },
        )
        info = InfoRoutes(fleet, gate, membership.responses, keep_alive)
        machine = MachineRoute(gate, fleet, scheduler, forecaster, supervisor, running, clock())
        others = (OllamaRoutes(fleet, gate, clock), machine, admin)
        app = http_app(info, endpoint, [route for each in others for route in each.routes()])
        self.server = HttpServer(app, listener, tls_context(startup.config, str(startup.path)))

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._on_config(self._startup.config)
        model_names = await self._learned.open() if self._learned else {}
        await self._recorder.open()
        self._apply_keys(self._startup.config)
        await self._effective.begin(self._startup.config, model_names)
        chores = [
            supervise("watching the models' files", self._effective.watch),
            supervise("watching for unread cards", self._warn_about_cards),
            supervise("dropping old responses and turns", self._tidy),
            supervise("sampling speeds", self._reporter.sample_speeds),
        ]
        if self.reloader:
            chores.append(supervise("watching the config file", self.reloader.watch))
        try:
            async with contextlib.AsyncExitStack() as parts:
                if self._learned:
                    await parts.enter_async_context(self._learned.running())
                await parts.enter_async_context(self._membership.running(self.scheduler))
                await parts.enter_async_context(self._recorder.running())
                await self.fleet.wait_for_first_probes(_FIRST_PROBES_WAIT)
                async with self._supervisor.running(), self.server.running():
                    try:
                        yield
                    finally:
                        await self._jobs.close()
        finally:
            for chore in chores:
                chore.cancel()
            self.read_ahead.close()
            await self.fleet.close()
            self._http.close()
            self._side_calls.close()
            if self._tracer:
                await asyncio.to_thread(self._tracer.close)

    def _apply_keys(self, file: Config) -> None:
        self.gate.configure(file)
        self._admission.configure(file)
        refuse_the_shut_out(self._running)

    def _apply(self, config: Config, headers: Mapping[str, Header | Unusable]) -> None:
        self._on_config(config)
        self._request_log.configure(config)
        earlier = self.fleet.apply(config, headers)
        self._supervisor.configure(config)
        self.fleet.backends_changed(earlier)
        responses = self._membership.responses
        responses.most_bytes = config.limits.stored_responses
        responses.most_seconds = config.timeouts.stored_response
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

    async def _tidy(self) -> None:
        while True:
            await asyncio.sleep(self.fleet.config.poll)
            self._recent_turns.forget_old_ones()
            await asyncio.to_thread(self._membership.responses.tidy)

    async def _warn_about_cards(self) -> None:
        while True:
            await asyncio.sleep(self.fleet.config.poll)
            for warning in self.fleet.gpus.warnings(patient=True):
                self.fleet.hints.give(warning)
