"""The routes for operators."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from proxy.admin.agent_settings import agent_settings
from proxy.admin.explain import explain
from proxy.admin.jobs import Jobs, Work
from proxy.admin.model_controls import ModelControls
from proxy.admin.model_facts import model_facts
from proxy.admin.page_files import page_routes
from proxy.admin.page_jobs import loading, pulling, unloading
from proxy.admin.probes import Probes
from proxy.admin.requests import Requests, address_seen_by, name_in
from proxy.admin.status import Status
from proxy.admin.toggles import Toggles, switch_for
from proxy.config.schema import ClientSettings
from proxy.config.values import parse_tokens
from proxy.core.errors import bad_request
from proxy.core.jsonio import Json
from proxy.fleet.fleet import Fleet
from proxy.scheduling.scheduler import Scheduler
from proxy.telemetry.chart_points import ChartPoints
from proxy.telemetry.metrics import Metrics
from proxy.telemetry.reporter import Reporter
from proxy.upstream.peer import via_in
from proxy.usage.recorder import UsageRecorder
from proxy.usage.report import UsageQuery
from proxy.web.access import Gate, Role
from proxy.web.endpoint import Endpoint
from proxy.web.info_routes import json_reply, small_body
from proxy.web.models import find_model

_Handler = Callable[[Request], Awaitable[Response]]
_JsonHandler = Callable[[Request], Awaitable[Json]]

# A viewer may not read a server's log, which can hold prompts.
_FOR_VIEWERS = (
    "status",
    "explain",
    "usage",
    "history",
    "requests",
    "requests/{name}",
    "probes",
    "agents",
)


@dataclass(frozen=True)
class Admin:
    """Answers the operators' routes, and checks each caller's role first.

    It owns no state. Each route hands its work to the part that owns what it reads or changes.
    """

    gate: Gate
    fleet: Fleet
    scheduler: Scheduler
    metrics: Metrics
    reporter: Reporter
    toggles: Toggles
    controls: ModelControls
    recorder: UsageRecorder
    status: Status
    charts: ChartPoints
    requests: Requests
    jobs: Jobs
    probes: Probes
    playground: dict[str, Endpoint]  # by path

    def routes(self) -> list[Route]:
        answers: dict[tuple[str, str], _JsonHandler] = {
            ("GET", "status"): self._status,
            ("GET", "explain"): self._explain,
            ("GET", "usage"): self._usage,
            ("GET", "history"): self._history,
            ("GET", "requests"): self.requests.listed,
            ("GET", "requests/{name}"): self.requests.one,
            ("POST", "requests/{name}/cancel"): self.requests.cancel,
            ("GET", "agents"): self._agents,
            ("GET", "probes"): self._probes,
            ("POST", "probes"): self._keep_probes,
            ("POST", "jobs/{kind}"): self._start_a_job,
            ("POST", "jobs/{name}/cancel"): self._cancel_a_job,
            ("POST", "reload"): self._reload,
            ("POST", "keys"): self._lend_a_key,
            ("POST", "keys/{name}/revoke"): self._take_a_key_back,
            **{
                ("POST", f"{kind}/{{name:path}}/{verb}"): partial(
                    self._toggle, kind=kind, enabled=verb == "enable"
                )
                for kind in ("backends", "gpus")
                for verb in ("enable", "disable")
            },
            ("GET", "backends/{name:path}/log"): self._log,
            ("GET", "models/{name:path}"): self._model,
            ("POST", "models/{name:path}/load"): self._load,
            ("POST", "models/{name:path}/unload"): self._unload,
            ("POST", "unload"): self._unload,
            ("POST", "profiles/{name:path}"): self._profile,
        }
        return [
            Route("/metrics", self._metrics),
            *page_routes(),
            *(Route(path, each, methods=["POST"]) for path, each in self.playground.items()),
            *(
                Route(f"/admin/{path}", self._guarded(answer, method, path), methods=[method])
                for (method, path), answer in answers.items()
            ),
        ]

    def _guarded(self, answer: _JsonHandler, method: str, path: str) -> _Handler:
        needed = Role.VIEWER if method == "GET" and path in _FOR_VIEWERS else Role.ADMIN

        async def endpoint(request: Request) -> Response:
            request.state.role = self.gate.require(needed, request.scope, request.headers)
            return json_reply(request, await answer(request))

        return endpoint

    async def _metrics(self, request: Request) -> Response:
        self.gate.require_for_metrics(request.scope, request.headers)
        self.reporter.catch_up()
        return Response(await self.metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def _status(self, request: Request) -> Json:
        return self.status.as_json(request.state.role)

    async def _history(self, request: Request) -> Json:
        return self.charts.as_json()

    async def _explain(self, request: Request) -> Json:
        model = find_model(self.fleet, request.query_params.get("model"), ClientSettings())
        try:
            tokens = parse_tokens(request.query_params.get("tokens", 1))
        except ValueError as error:
            raise bad_request(str(error), "tokens") from None
        return explain(self.scheduler, self.fleet.catalog, model, tokens)

    async def _model(self, request: Request) -> Json:
        return model_facts(find_model(self.fleet, name_in(request), ClientSettings()))

    async def _agents(self, request: Request) -> Json:
        model = find_model(self.fleet, request.query_params.get("model"), ClientSettings())
        return agent_settings(model, address_seen_by(request), needs_a_key=not self.gate.is_open)

    async def _probes(self, request: Request) -> Json:
        return self.probes.as_json()

    async def _keep_probes(self, request: Request) -> Json:
        self.probes.keep_those_in(await small_body(request, self.fleet.config))
        return {}

    async def _start_a_job(self, request: Request) -> Json:
        kind = request.path_params["kind"]
        name = request.query_params.get("name", "")
        backend = request.query_params.get("backend")
        kinds: dict[str, Work] = {
            "load": partial(loading, self.controls, name, backend),
            "unload": partial(unloading, self.controls, name, backend),
            "pull": partial(pulling, self.fleet, name),
            "probe": partial(self.probes.run, name, request),
        }
        if kind not in kinds:
            raise bad_request(f"a job is one of these: {', '.join(kinds)}")
        return self.jobs.start(kind, name, backend, kinds[kind]).as_json()

    async def _cancel_a_job(self, request: Request) -> Json:
        self.jobs.cancel(name_in(request))
        return {}

    async def _usage(self, request: Request) -> Json:
        asked = request.query_params
        query = UsageQuery.of(asked.get("since"), asked.get("until"), asked.getlist("by"))
        return await self.recorder.report(query)

    async def _load(self, request: Request) -> Json:
        name = name_in(request)
        backend = request.query_params.get("backend")
        return await self.controls.load(name, backend)

    async def _unload(self, request: Request) -> Json:
        name = name_in(request) if request.path_params else None
        backend = request.query_params.get("backend")
        return await self.controls.unload(name, backend, via_in(request.headers))

    async def _log(self, request: Request) -> Json:
        after = request.query_params.get("after", "0")
        if not re.fullmatch("[0-9]{1,18}", after):
            raise bad_request("`after` must be the `next` of an earlier answer", "after")
        return await self.controls.log(name_in(request), int(after), via_in(request.headers))

    async def _lend_a_key(self, request: Request) -> Json:
        key, key_id = self.gate.lend_a_key()
        return {"key": key, "id": key_id}

    async def _take_a_key_back(self, request: Request) -> Json:
        self.gate.take_back(name_in(request))
        return {}

    async def _reload(self, request: Request) -> Json:
        return await self.toggles.reload()

    async def _toggle(self, request: Request, kind: str, enabled: bool) -> Json:
        try:
            seconds = None if enabled else request.query_params.get("for")
            switch = switch_for(enabled, seconds)
        except ValueError as error:
            raise bad_request(str(error), "for") from None
        toggle = self.toggles.toggle_card if kind == "gpus" else self.toggles.toggle_backend
        return await toggle(name_in(request), switch)

    async def _profile(self, request: Request) -> Json:
        return await self.toggles.choose_profile(name_in(request))
