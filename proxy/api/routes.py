"""Every HTTP route."""

from collections import Counter
from collections.abc import Awaitable
from functools import lru_cache

from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from proxy.api import openai_routes
from proxy.api.admin import Admin
from proxy.api.dialect import Dialect
from proxy.api.inference import InferenceEndpoint
from proxy.api.keys import identify, require_access
from proxy.api.models import find_route, model_entry, visible_names
from proxy.api.replies import json_reply, reply
from proxy.api.translated.messages import CountTokens, Messages
from proxy.api.translated.responses import Responses
from proxy.errors import ApiError
from proxy.fleet.fleet import Fleet
from proxy.relay.exchange import Services
from proxy.reloading import Reloader

_DIALECTS: dict[str, type[Dialect]] = {
    "/v1/chat/completions": openai_routes.Chat,
    "/v1/messages": Messages,
    "/v1/messages/count_tokens": CountTokens,
    "/v1/responses": Responses,
    "/v1/completions": openai_routes.Completions,
    "/v1/embeddings": openai_routes.Plain,
    "/v1/rerank": openai_routes.Plain,
    "/v1/audio/{rest:path}": openai_routes.Media,
    "/v1/images/{rest:path}": openai_routes.Media,
}

_HEADERS_FOR_PAGES = (
    "x-request-id",
    "x-turnout-backend",
    "x-turnout-context",
    "x-turnout-omitted",
    "retry-after",
)


class _Pages:
    """The routes for clients that Turnout answers by itself."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    async def models(self, request: Request) -> Response:
        _, client = identify(self._fleet.config, request.headers)
        entries = [
            model_entry(*pair) for pair in visible_names(self._fleet.catalog, client).items()
        ]
        return json_reply(request, {"object": "list", "data": entries})

    async def model(self, request: Request) -> Response:
        _, client = identify(self._fleet.config, request.headers)
        name = request.path_params["name"]
        if not name:
            return await self.models(request)
        route = find_route(self._fleet, name, client)
        require_access(client, route)
        return json_reply(request, model_entry(name, route))

    async def health(self, request: Request) -> Response:
        return json_reply(request, {"status": "ok"})

    async def ready(self, request: Request) -> Response:
        if self._fleet.ready:
            return json_reply(request, {"status": "ready"})
        return json_reply(request, {"status": "no backend can serve yet"}, 503)


def _not_found(scope: Scope, status: int) -> ApiError:
    if status == 405:
        return ApiError(405, "method_not_allowed", f"this route does not take {scope['method']}")
    hint = "; a client's base URL must end in /v1"
    if scope["path"].startswith("/v1/v1/"):
        hint = "; this client adds /v1 itself, so leave it out of the base URL"
    elif scope["path"].startswith("/v1/responses/"):
        hint = "; of this API, only POST /v1/responses is served"
    elif f"{scope['path']}/".startswith("/v1/"):
        hint = "; /v1/models lists the models"
    return ApiError(404, "not_found", f"there is no such route{hint}")


def http_app(services: Services, reloader: Reloader | None) -> ASGIApp:
    pages, running = _Pages(services.fleet), Counter[str]()
    endpoints = {
        path: InferenceEndpoint(services, kind, running) for path, kind in _DIALECTS.items()
    }
    router = Router(
        [
            *(Route(path, endpoint, methods=["POST"]) for path, endpoint in endpoints.items()),
            Route("/v1/models", pages.models),
            Route("/v1/models/{name:path}", pages.model),
            Route("/health", pages.health),
            Route("/ready", pages.ready),
            *Admin(services, reloader).routes(),
        ],
        redirect_slashes=False,
    )

    async def routed(scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = router  # makes the router raise its 404 and 405, so that they get our shape
        try:
            await router(scope, receive, send)
        except (ApiError, HTTPException) as raised:
            error = (
                raised if isinstance(raised, ApiError) else _not_found(scope, raised.status_code)
            )
            request = Request(scope)
            is_anthropic = "anthropic-version" in request.headers or "/v1/messages" in scope["path"]
            body = (Messages if is_anthropic else Dialect).error_body(error)
            await reply(request, body, error.status)(scope, receive, send)

    @lru_cache(maxsize=1)
    def with_cors(origins: tuple[str, ...]) -> ASGIApp:
        return CORSMiddleware(
            routed,
            origins,
            allow_methods=("GET", "POST"),
            allow_headers=("*",),
            allow_private_network=True,
            expose_headers=_HEADERS_FOR_PAGES,
        )

    def app(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        origins, path = services.fleet.config.cors_origins, scope["path"]
        # Never the admin routes: a page that may use the models still may not steer them.
        if origins and path.startswith("/v1/"):
            return with_cors(origins)(scope, receive, send)
        # The router's layers would be woken again for every token.
        if scope["method"] == "POST" and path in endpoints:
            return endpoints[path](scope, receive, send)
        return routed(scope, receive, send)

    return app
