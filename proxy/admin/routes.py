"""The routes for operators."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from importlib.resources import files

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from proxy.admin.explain import explain
from proxy.admin.reloading import Reloader
from proxy.admin.status import status
from proxy.config.schema import ClientSettings
from proxy.config.values import parse_tokens
from proxy.core.errors import ApiError, bad_request
from proxy.core.jsonio import Json
from proxy.fleet.fleet import Fleet
from proxy.scheduling.scheduler import Scheduler
from proxy.telemetry.metrics import Metrics
from proxy.telemetry.reporter import Reporter
from proxy.web.access import Gate
from proxy.web.models import find_model
from proxy.web.routes import json_reply

_Endpoint = Callable[[Request], Awaitable[Response]]
_Answer = Callable[[Request], Awaitable[Json]]

_PAGE_FILES = {
    "/ui": ("index.html", "text/html"),
    "/ui/page.css": ("page.css", "text/css"),
    "/ui/page.js": ("page.js", "text/javascript"),
}
_PAGE_HEADERS = {
    # No other page may frame the toggles, and this one can reach nothing but Turnout.
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def _page_file(name: str, kind: str) -> _Endpoint:
    content = files("proxy.admin").joinpath("page", name).read_bytes()

    async def endpoint(request: Request) -> Response:
        return Response(content, headers=_PAGE_HEADERS, media_type=kind)

    return endpoint


def _redirect(location: str) -> _Endpoint:
    async def endpoint(request: Request) -> Response:
        return RedirectResponse(location)

    return endpoint


@dataclass(frozen=True)
class Admin:
    gate: Gate
    fleet: Fleet
    scheduler: Scheduler
    metrics: Metrics
    reporter: Reporter
    reloader: Reloader | None

    def routes(self) -> list[Route]:
        answers: dict[tuple[str, str], _Answer] = {
            ("GET", "status"): self._status,
            ("GET", "explain"): self._explain,
            ("POST", "reload"): self._reload,
            ("POST", "backends/{name:path}/enable"): partial(self._toggle, enabled=True),
            ("POST", "backends/{name:path}/disable"): partial(self._toggle, enabled=False),
        }
        return [
            Route("/metrics", self._metrics),
            # Relative, so that they work under any prefix of a reverse proxy.
            Route("/", _redirect("ui")),
            Route("/ui/", _redirect("../ui")),
            *(Route(path, _page_file(*file)) for path, file in _PAGE_FILES.items()),
            *(
                Route(f"/admin/{path}", self._guarded(answer), methods=[method])
                for (method, path), answer in answers.items()
            ),
        ]

    def _guarded(self, answer: _Answer) -> _Endpoint:
        async def endpoint(request: Request) -> Response:
            self.gate.require_admin(request.scope, request.headers)
            return json_reply(request, await answer(request))

        return endpoint

    async def _metrics(self, request: Request) -> Response:
        if not self.fleet.config.public_metrics:
            self.gate.require_admin(request.scope, request.headers)
        self.reporter.catch_up()
        return Response(await self.metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def _status(self, request: Request) -> Json:
        return status(self.fleet, self.scheduler, self.reporter, self.reloader)

    async def _explain(self, request: Request) -> Json:
        model = find_model(self.fleet, request.query_params.get("model"), ClientSettings())
        try:
            tokens = parse_tokens(request.query_params.get("tokens", 1))
        except ValueError as error:
            raise bad_request(str(error), "tokens") from None
        return explain(self.scheduler, model, tokens)

    def _file(self) -> Reloader:
        if self.reloader is None:
            message = "Turnout was started with --backend, so it has no file; run `turnout init`"
            raise ApiError(409, "no_config_file", f"{message} and start it again without that flag")
        return self.reloader

    async def _reload(self, request: Request) -> Json:
        changes = await self._file().reload()
        if problems := self._file().problems:
            lines = [*problems, "the file was not applied; the previous config keeps serving"]
            raise ApiError(409, "config_invalid", "\n".join(lines))
        return {"changes": changes}

    async def _toggle(self, request: Request, enabled: bool) -> Json:
        name = request.path_params["name"]
        changes = await self._file().set_enabled(name, enabled)
        in_flight = self.fleet.backends[name].in_flight
        return {"backend": name, "enabled": enabled, "in_flight": in_flight, "changes": changes}
