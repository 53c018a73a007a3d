"""The routes for operators."""

from collections.abc import Awaitable, Callable
from functools import partial
from importlib.resources import files

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from proxy.api.explain import explain
from proxy.api.keys import require_admin
from proxy.api.models import find_route
from proxy.api.replies import json_reply
from proxy.api.status import status
from proxy.config.schema import ClientSettings
from proxy.config.values import parse_tokens
from proxy.errors import ApiError, bad_request
from proxy.jsonio import Json
from proxy.relay.exchange import Services
from proxy.reloading import Reloader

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
    async def endpoint(request: Request) -> Response:
        content = files("proxy").joinpath("ui", name).read_bytes()
        return Response(content, headers=_PAGE_HEADERS, media_type=kind)

    return endpoint


def _redirect(location: str) -> _Endpoint:
    async def endpoint(request: Request) -> Response:
        return RedirectResponse(location)

    return endpoint


class Admin:
    def __init__(self, services: Services, reloader: Reloader | None) -> None:
        self._services = services
        self._fleet = services.fleet
        self._reloader = reloader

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

    def _require_admin(self, request: Request) -> None:
        caller = request.client.host if request.client else None
        require_admin(self._fleet.config, request.headers, caller)

    def _guarded(self, answer: _Answer) -> _Endpoint:
        async def endpoint(request: Request) -> Response:
            self._require_admin(request)
            return json_reply(request, await answer(request))

        return endpoint

    async def _metrics(self, request: Request) -> Response:
        if not self._fleet.config.public_metrics:
            self._require_admin(request)
        return Response(self._services.metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def _status(self, request: Request) -> Json:
        return status(self._services, self._reloader)

    async def _explain(self, request: Request) -> Json:
        route = find_route(self._fleet, request.query_params.get("model"), ClientSettings())
        try:
            tokens = parse_tokens(request.query_params.get("tokens", 1))
        except ValueError as error:
            raise bad_request(str(error), "tokens") from None
        return explain(self._services.dispatcher, route, tokens)

    def _file(self) -> Reloader:
        if self._reloader is None:
            message = "Turnout was started with --backend, so it has no file; run `turnout init`"
            raise ApiError(409, "no_config_file", f"{message} and start it again without that flag")
        return self._reloader

    async def _reload(self, request: Request) -> Json:
        changes = await self._file().reload()
        if problems := self._file().problems:
            lines = [*problems, "the file was not applied; the previous config keeps serving"]
            raise ApiError(409, "config_invalid", "\n".join(lines))
        return {"changes": changes}

    async def _toggle(self, request: Request, enabled: bool) -> Json:
        name = request.path_params["name"]
        changes = await self._file().set_enabled(name, enabled)
        in_flight = self._fleet.backends[name].in_flight
        return {"backend": name, "enabled": enabled, "in_flight": in_flight, "changes": changes}
