"""Ollama's route that pulls a model."""

from collections.abc import AsyncIterator
from dataclasses import asdict, dataclass

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from proxy.apis.fields import Fields
from proxy.config.schema import ClientSettings
from proxy.core import jsonio
from proxy.core.errors import ApiError
from proxy.core.jsonio import Json
from proxy.fleet.fleet import Fleet
from proxy.modelfiles.hub_names import HubName
from proxy.pulling.job import PullError, hub_name
from proxy.pulling.puller import pull_for
from proxy.web.access import Gate
from proxy.web.info_routes import json_reply, small_body
from proxy.web.models import allowed_model

_SUCCESS = {"status": "success"}
_ONLY_THE_ADMIN = "only Turnout's admin may download one, as with `turnout pull` on its machine"


@dataclass(frozen=True)
class OllamaPull:
    """Many programs pull their model at every start, so anyone may pull one that is served."""

    fleet: Fleet
    gate: Gate

    async def answer(self, request: Request) -> Response:
        is_admin = self.gate.is_admin(request.scope, request.headers)
        client = ClientSettings()
        if not is_admin:
            _, client = self.gate.identify(request.scope, request.headers)
        body = Fields(await small_body(request, self.fleet.config))
        name = body.optional("model", str) or body.optional("name", str) or ""
        is_streamed = body.optional("stream", bool) is not False
        if is_admin and HubName.of(name) and not self.fleet.catalog.named(name):
            return await self._pull(request, name, is_streamed)
        try:
            allowed_model(self.fleet, name, client)
        except ApiError as error:
            if error.status != 404:
                raise
            if not is_admin:
                raise ApiError(403, "admin_only", f"{error.message}; {_ONLY_THE_ADMIN}") from None
            return await self._pull(request, name, is_streamed)
        return Response(_line(_SUCCESS), media_type=jsonio.JSON)

    async def _pull(self, request: Request, name: str, is_streamed: bool) -> Response:
        try:
            wanted = hub_name(self.fleet.secrets.hide(name[:10_000]))
        except PullError as error:
            raise ApiError(404, "model_not_found", str(error)) from None
        steps = self._steps(wanted)
        if is_streamed:
            lines = (_line(each) async for each in steps)
            return StreamingResponse(lines, media_type="application/x-ndjson")
        async for step in steps:
            if "error" in step:
                raise ApiError(400, "pull_failed", step["error"])
        return json_reply(request, _SUCCESS)

    async def _steps(self, name: HubName) -> AsyncIterator[Json]:
        try:
            async for progress in pull_for(self.fleet, name):
                yield {key: each for key, each in asdict(progress).items() if each is not None}
        except PullError as error:
            yield {"error": str(error)}
        else:
            yield _SUCCESS


def _line(value: Json) -> bytes:
    return jsonio.dumps(value) + b"\n"
