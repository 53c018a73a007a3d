"""Every HTTP route."""

import re
from collections.abc import Awaitable, Callable
from functools import lru_cache

from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from proxy.apis.anthropic.reader import COUNT_TOKENS, MESSAGES
from proxy.apis.openai.chat import CHAT
from proxy.apis.openai.plain import COMPLETIONS, MEDIA, PLAIN
from proxy.apis.reading import Api
from proxy.apis.responses.reader import RESPONSES
from proxy.core import jsonio
from proxy.core.errors import ApiError
from proxy.fleet.fleet import Fleet
from proxy.web.access import Gate
from proxy.web.endpoint import Endpoint, request_id
from proxy.web.models import find_model, model_entry, model_page, not_allowed, visible_names

_APIS = {
    "/v1/chat/completions": CHAT,
    "/v1/messages": MESSAGES,
    "/v1/messages/count_tokens": COUNT_TOKENS,
    "/v1/responses": RESPONSES,
    "/v1/completions": COMPLETIONS,
    "/v1/embeddings": PLAIN,
    "/v1/rerank": PLAIN,
    "/v1/audio/{rest:path}": MEDIA,
    "/v1/images/{rest:path}": MEDIA,
}
_HEADERS_FOR_PAGES = (
    "x-request-id",
    "x-turnout-backend",
    "x-turnout-context",
    "x-turnout-omitted",
    "x-turnout-repaired",
    "retry-after",
)


# A base URL with no /v1, with two, or with a slash at its end.
_CLIENT_PATH = re.compile(
    r"(?:/+v1)*/+((?:chat/completions|completions|messages|responses|models|embeddings|rerank"
    r"|audio|images)(?:/.*?)??)/?",
    re.DOTALL,
)


def _reply(request: Request, body: bytes, status: int) -> Response:
    return Response(body, status, {"x-request-id": request_id(request.headers)}, jsonio.JSON)


def json_reply(request: Request, value: object, status: int = 200) -> Response:
    return _reply(request, jsonio.dumps(value), status)


class _Pages:
    """The routes for clients that Turnout answers by itself."""

    def __init__(self, fleet: Fleet, gate: Gate) -> None:
        self._fleet = fleet
        self._gate = gate

    async def models(self, request: Request) -> Response:
        _, client = self._gate.identify(request.scope, request.headers)
        if name := request.path_params.get("name"):
            model = find_model(self._fleet, name, client)
            if not model.is_open_to(client):
                raise not_allowed(model)
            return json_reply(request, model_entry(name, model))
        return json_reply(request, model_page(visible_names(self._fleet.catalog, client)))

    async def health(self, request: Request) -> Response:
        return json_reply(request, {"status": "ok"})

    async def ready(self, request: Request) -> Response:
        if self._fleet.ready:
            return json_reply(request, {"status": "ready"})
        return json_reply(request, {"status": "no backend can serve yet"}, 503)


def _not_found(scope: Scope, status: int) -> ApiError:
    if status == 405:
        return ApiError(405, "method_not_allowed", f"this route does not take {scope['method']}")
    hint = "; a client's base URL ends in /v1"
    if scope["path"].startswith("/v1/responses/"):
        hint = "; of this API, only POST /v1/responses is served"
    elif f"{scope['path']}/".startswith("/v1/"):
        hint = "; /v1/models lists the models"
    return ApiError(404, "not_found", f"there is no such route{hint}")


def http_app(
    fleet: Fleet, gate: Gate, endpoint_for: Callable[[Api], Endpoint], for_operators: list[Route]
) -> ASGIApp:
    pages = _Pages(fleet, gate)
    endpoints = {path: endpoint_for(api) for path, api in _APIS.items()}
    router = Router(
        [
            *(Route(path, endpoint, methods=["POST"]) for path, endpoint in endpoints.items()),
            Route("/v1/models", pages.models),
            Route("/v1/models/{name:path}", pages.models),
            Route("/health", pages.health),
            Route("/ready", pages.ready),
            *for_operators,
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
            body = (MESSAGES if is_anthropic else CHAT).error_body(error)
            await _reply(request, body, error.status)(scope, receive, send)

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
        origins, path = fleet.config.cors_origins, scope["path"]
        if path not in endpoints and (meant := _CLIENT_PATH.fullmatch(path)):
            path = scope["path"] = f"/v1/{meant[1]}"
        # Never the admin routes: a page that may use the models still may not steer them.
        if origins and path.startswith("/v1/"):
            return with_cors(origins)(scope, receive, send)
        # The router's layers would be woken again for every token.
        if scope["method"] == "POST" and path in endpoints:
            return endpoints[path](scope, receive, send)
        return routed(scope, receive, send)

    return app
