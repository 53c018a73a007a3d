"""The path of every request that goes to a backend, and its one exit."""

import asyncio
import random
import re
from collections import Counter
from collections.abc import Mapping
from functools import lru_cache

from pydantic import ValidationError
from starlette.types import Receive, Scope, Send

from proxy.api.bodies import client_left, receive_body
from proxy.api.dialect import Dialect
from proxy.api.keys import identify, require_access
from proxy.api.models import find_route
from proxy.config.schema import MODES, ClientSettings, ReasoningSettings
from proxy.errors import ApiError, bad_request
from proxy.fleet.catalog import Route
from proxy.jsonio import Json
from proxy.log import logger
from proxy.relay.attempt import ClientStalled
from proxy.relay.call import Call
from proxy.relay.channel import Channel
from proxy.relay.exchange import Services
from proxy.relay.meter import Meter
from proxy.routing.affinity import conversation_of

_USABLE_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)


def request_id(headers: Mapping[str, str]) -> str:
    given = headers.get("x-request-id")
    return (
        given if given and _USABLE_REQUEST_ID.fullmatch(given) else f"{random.getrandbits(64):016x}"
    )


@lru_cache(maxsize=64)
def _reasoning_from_header(value: str) -> ReasoningSettings:
    try:
        return ReasoningSettings.model_validate(value)
    except ValidationError:
        choices = ", ".join((*MODES, "off"))
        raise bad_request(f"the header x-turnout-reasoning must be one of: {choices}") from None


class InferenceEndpoint:
    """A plain ASGI app: the reply is written straight to the server, as it is made."""

    def __init__(self, services: Services, dialect: type[Dialect], running: Counter[str]) -> None:
        self._services = services
        self._dialect = dialect
        self._running = running  # by client, across all routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        services, path, config = self._services, scope["path"], self._services.fleet.config
        headers = {
            name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]
        }
        channel = Channel(receive, send, services.alarms)
        meter = Meter(services.metrics, services.activity, request_id(headers), path)
        channel.headers["x-request-id"] = meter.request_id
        dialect = self._dialect(path, channel, meter, services.hints)
        error = None
        try:
            meter.client, client = identify(config, headers)
            body = dialect.read(
                await receive_body(channel, headers, config), headers, config.limits
            )
            meter.request_body = body
            fleet, name = services.fleet, body.get("model")
            route = fleet.catalog.find(name) if name else None
            if not route or not route.targets:
                await fleet.wait_for_first_probes()
                route = find_route(fleet, name, client)
            call = self._admit(dialect, body, headers, client, route)
            channel.start_watching(config.heartbeat)
            try:
                await dialect.answer(services, config, call, route)
            finally:
                channel.stop_watching()
                self._running[call.client] -= dialect.is_work
        except (Exception, asyncio.CancelledError) as raised:
            error = _as_api_error(raised, channel, meter)
        meter.close(error)
        if error and (error.status == 499 or not _put_error(dialect, error)):
            return  # the server closes a connection whose reply is left unfinished
        try:
            with channel.deadline.after(config.timeouts.idle):
                await channel.flush(last=True)
        except TimeoutError:
            return

    def _admit(
        self,
        dialect: Dialect,
        body: Json,
        headers: dict[str, str],
        client: ClientSettings,
        route: Route,
    ) -> Call:
        meter, reasoning = dialect.meter, client.reasoning
        meter.model = route.name
        require_access(client, route)
        if asked := headers.get("x-turnout-reasoning"):
            reasoning = _reasoning_from_header(asked).over(reasoning)
        call = Call(
            dialect.upstream_path,
            body.get("model") or route.name,
            body,
            meter.client,
            client.priority,
            reasoning,
            conversation_of(headers, body) if len(route.targets) > 1 else None,
            dialect.content_type,
            dialect.encode_form,
        )
        limit = client.max_concurrent
        if limit and dialect.is_work and self._running[call.client] >= limit:
            message = f"client {call.client} may run {limit} requests at a time"
            raise ApiError(429, "too_many_requests", message, retry_after=1)
        self._running[call.client] += dialect.is_work
        return call


def _as_api_error(raised: BaseException, channel: Channel, meter: Meter) -> ApiError:
    if isinstance(raised, ApiError):
        return raised.with_traceback(None)  # whose frames would keep the request in memory
    if isinstance(raised, ClientStalled):
        return ApiError(499, "client_stalled", "the client stopped reading")
    if isinstance(raised, asyncio.CancelledError):
        channel.handler.uncancel()
        if channel.client_left:
            return client_left()
        return ApiError(503, "shutting_down", "Turnout is shutting down", retry_after=5)
    logger.error("request %s met a fault in Turnout", meter.request_id, exc_info=raised)
    return ApiError(500, "internal_error", "Turnout failed; its log has the details")


def _put_error(dialect: Dialect, error: ApiError) -> bool:
    """False if the reply is of a kind that has no way to tell of an error."""
    channel = dialect.channel
    if not channel.started:
        channel.replace(error.status, dialect.error_body(error))
        if error.retry_after:
            channel.headers["retry-after"] = str(error.retry_after)
        if error.status in (408, 413):  # the rest of the body is still on its way
            channel.headers["connection"] = "close"
    elif channel.is_event_stream:
        channel.put(dialect.error_frame(error))
    else:
        return False
    return True
