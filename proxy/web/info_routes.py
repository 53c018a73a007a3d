"""The routes for clients that Turnout answers by itself."""

import asyncio
from dataclasses import dataclass
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from proxy.apis.api import Upload
from proxy.apis.responses.history import as_json, no_such_response
from proxy.apis.responses.store import ResponseStore
from proxy.config.capabilities import Capability
from proxy.config.schema import Config
from proxy.core import jsonio
from proxy.core.errors import ApiError, bad_request
from proxy.core.jsonio import Json, as_object
from proxy.fleet.catalog import Target
from proxy.fleet.fleet import Fleet
from proxy.hosting.client_keep_alive import KeepAlive
from proxy.relay.capabilities import not_capable
from proxy.upstream.peer import PEER_ERRORS, BadAnswer
from proxy.web.access import Gate
from proxy.web.channel import receive_body
from proxy.web.endpoint import request_id
from proxy.web.models import allowed_model, model_entry, model_page, visible_names

_SMALL_BODY = 1 << 20
_PROPS_TIMEOUT = 10


def bytes_reply(request: Request, body: bytes, status: int = 200, identity: str = "") -> Response:
    headers = dict.fromkeys(("x-request-id", "request-id"), identity or request_id(request.headers))
    return Response(body, status, headers, jsonio.JSON)


def json_reply(request: Request, value: object, status: int = 200) -> Response:
    return bytes_reply(request, jsonio.dumps(value), status)


async def small_body(request: Request, config: Config) -> Json:
    limit = min(config.limits.body, _SMALL_BODY)
    content = await receive_body(request.receive, request.headers, limit, config.timeouts.upload)
    return Upload(request.scope["path"], request.headers, content, config.limits).json()


@dataclass(frozen=True)
class InfoRoutes:
    fleet: Fleet
    gate: Gate
    responses: ResponseStore
    keep_alive: KeepAlive

    def routes(self) -> list[Route]:
        return [
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._models),
            Route("/v1/responses/resp_{id}", self._response, methods=["GET", "DELETE"]),
            Route("/props", self._props),
            Route("/health", self._health),
            Route("/ready", self._ready),
        ]

    async def _models(self, request: Request) -> Response:
        _, client = self.gate.identify(request.scope, request.headers)
        for_anthropic = "anthropic-version" in request.headers
        if name := request.path_params.get("name"):
            model = allowed_model(self.fleet, name, client)
            return json_reply(request, model_entry(name, model, for_anthropic=for_anthropic))
        names = visible_names(self.fleet.catalog, client)
        return json_reply(request, model_page(names, for_anthropic=for_anthropic))

    async def _response(self, request: Request) -> Response:
        client, _ = self.gate.identify(request.scope, request.headers)
        identity = f"resp_{request.path_params['id']}"
        if request.method == "DELETE":
            if not await asyncio.to_thread(self.responses.delete, client, identity):
                raise no_such_response(identity)
            return json_reply(request, {"id": identity, "object": "response", "deleted": True})
        if request.query_params.get("stream") == "true":
            raise bad_request("a stored response cannot be streamed again", "stream")
        if (stored := await asyncio.to_thread(self.responses.get, client, identity)) is None:
            raise no_such_response(identity)
        return bytes_reply(request, as_json(stored))

    async def _props(self, request: Request) -> Response:
        """It takes no slot, since editors ask while their server is busy."""
        name, client = self.gate.identify(request.scope, request.headers)
        query = request.query_params
        model = allowed_model(self.fleet, query.get("model"), client)
        able = tuple(t for t in model.targets if not model.lacks(t, Capability.LLAMACPP_ROUTES))
        if model.targets and not able:
            raise not_capable(model, Capability.LLAMACPP_ROUTES, "/props")
        if (target := next((each for each in able if each.is_loaded), None)) is None:
            # Agents ask with no model to tell what server this is, and any web page can send a GET.
            is_foreign = request.headers.get("sec-fetch-site") == "cross-site"
            if not query.get("model") or query.get("autoload") == "false" or is_foreign:
                message = f"model {model.name} is not loaded; /props?model=NAME loads it"
                raise ApiError(400, "model_not_loaded", message)
            target = await self.keep_alive.load_for(name, model, [each.backend for each in able])
        return json_reply(request, await _props_of(target))

    async def _health(self, request: Request) -> Response:
        return json_reply(request, {"status": "ok"})

    async def _ready(self, request: Request) -> Response:
        if self.fleet.ready:
            return json_reply(request, {"status": "ready"})
        return json_reply(request, {"status": "no backend can serve yet"}, 503)


async def _props_of(target: Target) -> Json:
    backend = target.backend
    name = quote(target.upstream_name, safe="", errors="replace")
    try:
        async with asyncio.timeout(_PROPS_TIMEOUT):
            props = await backend.peer.get(f"/props?model={name}")
    except (TimeoutError, *PEER_ERRORS) as error:
        if isinstance(error, BadAnswer) and error.status == 404:
            message = f"backend {backend.name} does not have llama.cpp's route /props"
            raise ApiError(404, "model_not_capable", message) from None
        message = f"backend {backend.name} failed: {str(error) or 'it did not answer in time'}"
        raise ApiError(502, "backend_failed", message) from None
    if cap := target.as_it_is_now().cap:
        settings = as_object(props.get("default_generation_settings"))
        props["default_generation_settings"] = settings | {"n_ctx": cap}
    return props
