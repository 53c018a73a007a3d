"""Every HTTP route."""

import re
from collections.abc import Awaitable, Callable
from functools import lru_cache

from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from proxy.apis.anthropic.reader import COUNT_TOKENS, MESSAGES
from proxy.apis.api import Api
from proxy.apis.llamacpp import reader as llamacpp
from proxy.apis.ollama import reader as ollama
from proxy.apis.openai.chat import CHAT
from proxy.apis.openai.plain import COMPLETIONS, MEDIA, PLAIN
from proxy.apis.responses.reader import responses_api
from proxy.core.errors import ApiError
from proxy.core.log import logger
from proxy.web.access import caller_of
from proxy.web.endpoint import Endpoint, request_id
from proxy.web.info_routes import InfoRoutes, bytes_reply

_LLAMACPP = {
    **dict.fromkeys(("/completion", "/infill"), llamacpp.GENERATION),
    **dict.fromkeys(("/tokenize", "/detokenize", "/apply-template"), llamacpp.LOOKUP),
}
_APIS = {
    "/v1/chat/completions": CHAT,
    "/v1/messages": MESSAGES,
    "/v1/messages/count_tokens": COUNT_TOKENS,
    "/v1/completions": COMPLETIONS,
    "/v1/embeddings": PLAIN,
    "/v1/rerank": PLAIN,
    "/v1/audio/{rest:path}": MEDIA,
    "/v1/images/{rest:path}": MEDIA,
    "/api/chat": ollama.CHAT,
    "/api/generate": ollama.GENERATE,
    "/api/embed": ollama.EMBED,
    "/api/embeddings": ollama.EMBED,
    **_LLAMACPP,
}
_FOR_CLIENTS = ("/v1/", "/api/", "/props", *_LLAMACPP)
_HEADERS_FOR_PAGES = (
    "x-request-id",
    "request-id",
    "x-turnout-backend",
    "x-turnout-context",
    "x-turnout-omitted",
    "x-turnout-repaired",
    "retry-after",
    *(
        f"x-ratelimit-{a}-{b}"
        for a in ("limit", "remaining", "reset")
        for b in ("requests", "tokens")
    ),
)


# A client's base URL may have no /v1, two of them, or a slash at its end.
_CLIENT_PATH = re.compile(
    r"(?:/+v1)*/+((?:chat/completions|completions|messages|responses|models|embeddings|rerank"
    r"|audio|images)(?:/.*?)??)/?",
    re.DOTALL,
)


# The routes outside /v1, from a client whose base URL has it or ends in a slash.
_OUTSIDE_V1 = re.compile(
    rf"(?:/+v1)?/+(api/(?:chat|generate|embed|embeddings|tags|show|ps|version|pull)"
    rf"|{'|'.join(path[1:] for path in _LLAMACPP)})/?"
)


def _not_found(scope: Scope, status: int) -> ApiError:
    if status == 405:
        return ApiError(405, "method_not_allowed", f"this route does not take {scope['method']}")
    served = "the routes are under /v1 and /api, and /v1/models lists the models"
    if scope["path"].startswith("/v1/responses/"):
        served = "a response can be created, compacted, retrieved and deleted"
    elif scope["path"].find("/v1/") > 0:
        served = "a client's base URL ends in /v1, with nothing between that and the port"
    elif scope["path"].startswith("/api/"):
        served = "of Ollama's API, it serves chat, generate, embed, tags, show, ps and version"
    return ApiError(404, "not_found", f"Turnout has no such route; {served}")


def _api_for_errors(request: Request) -> Api:
    path = request.scope["path"]
    if path.startswith("/api/") and "/v1/" not in path:
        return ollama.CHAT
    if path == "/props" or path in _LLAMACPP:
        return llamacpp.LOOKUP
    return MESSAGES if "anthropic-version" in request.headers or "/v1/messages" in path else CHAT


def http_app(
    pages: InfoRoutes, endpoint_for: Callable[[Api], Endpoint], other_routes: list[Route]
) -> ASGIApp:
    fleet = pages.fleet
    responses = responses_api(pages.responses)
    apis = _APIS | dict.fromkeys(("/v1/responses", "/v1/responses/compact"), responses)
    endpoints = {path: endpoint_for(api) for path, api in apis.items()}
    router = Router(
        [
            *(Route(path, endpoint, methods=["POST"]) for path, endpoint in endpoints.items()),
            *pages.routes(),
            *other_routes,
        ],
        redirect_slashes=False,
    )

    async def routed(scope: Scope, receive: Receive, send: Send) -> None:
        # This makes the router raise its 404 and 405, so that they get our shape.
        scope["app"] = router
        try:
            await router(scope, receive, send)
        except (ApiError, HTTPException) as raised:
            error = (
                raised if isinstance(raised, ApiError) else _not_found(scope, raised.status_code)
            )
            request = Request(scope)
            error.request_id = request_id(request.headers)
            if error.status == 401:
                fields = {"status": 401, "path": scope["path"], "error": error.message}
                caller = caller_of(scope, request.headers)
                logger.info("refused", extra={"fields": fields | caller})
            body = _api_for_errors(request).error_body(error)
            await bytes_reply(request, body, error.status, error.request_id)(scope, receive, send)

    @lru_cache(maxsize=1)
    def with_cors(origins: tuple[str, ...]) -> ASGIApp:
        return CORSMiddleware(
            routed,
            origins,
            allow_methods=("GET", "POST", "DELETE"),
            allow_headers=("*",),
            allow_private_network=True,
            expose_headers=_HEADERS_FOR_PAGES,
        )

    def app(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        origins = fleet.config.cors_origins
        path = scope["path"]
        if path not in endpoints:
            if meant := _CLIENT_PATH.fullmatch(path):
                path = scope["path"] = f"/v1/{meant[1]}"
            elif meant := _OUTSIDE_V1.fullmatch(path):
                path = scope["path"] = f"/{meant[1]}"
        # The admin routes are left out, since a page that may use the models still may not steer
        # them.
        if origins and path.startswith(_FOR_CLIENTS):
            return with_cors(origins)(scope, receive, send)
        # The router's layers would be woken again for every token.
        if scope["method"] == "POST" and path in endpoints:
            return endpoints[path](scope, receive, send)
        return routed(scope, receive, send)

    return app
