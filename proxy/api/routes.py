"""Every HTTP route."""

from collections import Counter

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from proxy import jsonio
from proxy.api import openai_routes
from proxy.api.dialect import Dialect
from proxy.api.explain import explain
from proxy.api.inference import InferenceEndpoint, request_id
from proxy.api.keys import identify, require_admin
from proxy.api.models import find_route, model_entry, visible_names
from proxy.api.openai_errors import error_body
from proxy.config.schema import ClientSettings
from proxy.config.values import parse_tokens
from proxy.errors import ApiError, bad_request
from proxy.relay.channel import JSON
from proxy.relay.exchange import Services

_DIALECTS: dict[str, type[Dialect]] = {
    "/v1/chat/completions": openai_routes.Chat,
    "/v1/completions": openai_routes.Completions,
    "/v1/embeddings": openai_routes.Plain,
    "/v1/rerank": openai_routes.Plain,
    "/v1/audio/{rest:path}": openai_routes.Media,
    "/v1/images/{rest:path}": openai_routes.Media,
}


def _reply(request: Request, body: bytes, status: int = 200) -> Response:
    return Response(body, status, {"x-request-id": request_id(request.headers)}, JSON)


def _json(request: Request, value: object, status: int = 200) -> Response:
    return _reply(request, jsonio.dumps(value), status)


class _Pages:
    """The routes that Turnout answers by itself."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._fleet = services.fleet

    def _require_admin(self, request: Request) -> None:
        caller = request.client.host if request.client else None
        require_admin(self._fleet.config, request.headers, caller)

    async def models(self, request: Request) -> Response:
        _, client = identify(self._fleet.config, request.headers)
        entries = [
            model_entry(*pair) for pair in visible_names(self._fleet.catalog, client).items()
        ]
        return _json(request, {"object": "list", "data": entries})

    async def model(self, request: Request) -> Response:
        _, client = identify(self._fleet.config, request.headers)
        name = request.path_params["name"]
        if not name:
            return await self.models(request)
        return _json(request, model_entry(name, find_route(self._fleet, name, client)))

    async def health(self, request: Request) -> Response:
        return _json(request, {"status": "ok"})

    async def ready(self, request: Request) -> Response:
        if self._fleet.ready:
            return _json(request, {"status": "ready"})
        return _json(request, {"status": "no backend can serve yet"}, 503)

    async def metrics(self, request: Request) -> Response:
        return Response(self._services.metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def explain(self, request: Request) -> Response:
        self._require_admin(request)
        route = find_route(self._fleet, request.query_params.get("model"), ClientSettings())
        try:
            tokens = parse_tokens(request.query_params.get("tokens", 1))
        except ValueError as error:
            raise bad_request(str(error), "tokens") from None
        return _json(request, explain(self._services.dispatcher, route, tokens))


def _not_found(scope: Scope, status: int) -> ApiError:
    if status == 405:
        return ApiError(405, "method_not_allowed", f"this route does not take {scope['method']}")
    hint = "; a client's base URL must end in /v1"
    if f"{scope['path']}/".startswith("/v1/"):
        hint = "; /v1/models lists the models"
    return ApiError(404, "not_found", f"there is no such route{hint}")


def http_app(services: Services) -> ASGIApp:
    pages, running = _Pages(services), Counter[str]()
    router = Router(
        [
            *(
                Route(path, InferenceEndpoint(services, dialect, running), methods=["POST"])
                for path, dialect in _DIALECTS.items()
            ),
            Route("/v1/models", pages.models),
            Route("/v1/models/{name:path}", pages.model),
            Route("/health", pages.health),
            Route("/ready", pages.ready),
            Route("/metrics", pages.metrics),
            Route("/admin/explain", pages.explain),
        ],
        redirect_slashes=False,
    )

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = app  # makes the router raise its 404 and 405, so that they get our shape
        try:
            await router(scope, receive, send)
        except (ApiError, HTTPException) as raised:
            error = (
                raised if isinstance(raised, ApiError) else _not_found(scope, raised.status_code)
            )
            await _reply(Request(scope), error_body(error), error.status)(scope, receive, send)

    return app
