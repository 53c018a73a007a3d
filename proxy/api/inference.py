"""The path of every request that goes to a backend, and its one exit."""

import asyncio
import contextlib
import re
import secrets
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import lru_cache

from pydantic import ValidationError
from starlette.types import Receive, Scope, Send

from proxy.api.bodies import client_left, receive_body
from proxy.api.dialect import Dialect
from proxy.api.keys import identify, require_access
from proxy.api.models import find_route
from proxy.config.schema import MODES, ClientSettings, Config, ReasoningSettings
from proxy.errors import ApiError, bad_request
from proxy.log import logger
from proxy.relay.attempt import ClientStalled
from proxy.relay.call import Call
from proxy.relay.channel import Channel
from proxy.relay.exchange import Services
from proxy.relay.meter import Meter
from proxy.routing.affinity import conversation_of

_USABLE_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)


def headers_of(scope: Scope) -> dict[str, str]:
    return {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}


def request_id(headers: Mapping[str, str]) -> str:
    given = headers.get("x-request-id")
    return given if given and _USABLE_REQUEST_ID.fullmatch(given) else secrets.token_hex(8)


@lru_cache(maxsize=64)
def _reasoning_from_header(value: str) -> ReasoningSettings:
    try:
        return ReasoningSettings.model_validate(value)
    except ValidationError:
        choices = ", ".join((*MODES, "off"))
        raise bad_request(f"the header x-turnout-reasoning must be one of: {choices}") from None


def _strings_in(body: object) -> Iterator[str]:
    pending = [body]
    while pending:
        value = pending.pop()
        if isinstance(value, str) and not value.startswith("data:"):
            yield value
        elif isinstance(value, list | dict):
            pending.extend(value.values() if isinstance(value, dict) else value)


class InferenceEndpoint:
    """A plain ASGI app: the reply is written straight to the server, as it is made."""

    def __init__(self, services: Services, dialect: type[Dialect], running: Counter[str]) -> None:
        self._services = services
        self._dialect = dialect
        self._running = running  # by client, across all routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        services, headers, path = self._services, headers_of(scope), scope["path"]
        channel = Channel(receive, send)
        meter = Meter(services.metrics, services.activity, request_id(headers), path)
        channel.headers["x-request-id"] = meter.request_id
        dialect = self._dialect(path, channel, meter, services.hints)
        await _Request(services, dialect, headers, self._running).serve(receive)


class _Request:
    def __init__(
        self, services: Services, dialect: Dialect, headers: dict[str, str], running: Counter[str]
    ) -> None:
        self._services = services
        self._dialect = dialect
        self._headers = headers
        self._running = running
        self._config: Config = services.fleet.config
        self._call: Call | None = None

    async def serve(self, receive: Receive) -> None:
        channel, meter = self._dialect.channel, self._dialect.meter
        error = await self._outcome(receive)
        meter.close(error, self._private_text)
        if error and (error.status == 499 or not self._put_error(error)):
            return  # the server closes a connection whose reply is left unfinished
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._config.timeouts.idle):
                await channel.flush(last=True)

    async def _outcome(self, receive: Receive) -> ApiError | None:
        try:
            await self._relay(receive)
        except ApiError as error:
            return error
        except ClientStalled:
            return ApiError(499, "client_stalled", "the client stopped reading")
        except asyncio.CancelledError:
            _this_task().uncancel()
            if self._dialect.channel.client_left:
                return client_left()
            return ApiError(503, "shutting_down", "Turnout is shutting down", retry_after=5)
        except Exception:
            logger.exception("request %s met a fault in Turnout", self._dialect.meter.request_id)
            return ApiError(500, "internal_error", "Turnout failed; its log has the details")
        return None

    async def _relay(self, receive: Receive) -> None:
        dialect, meter = self._dialect, self._dialect.meter
        meter.client, client = identify(self._config, self._headers)
        content = await receive_body(receive, self._headers, self._config)
        body = dialect.read(content, self._headers, self._config.limits)
        del content
        route = find_route(self._services.fleet, body.get("model"), client)
        meter.model = route.name
        require_access(client, route)
        self._call = call = Call(
            dialect.upstream_path,
            body.get("model") or route.name,
            body,
            meter.client,
            client.priority,
            self._reasoning(client),
            conversation_of(self._headers, body) if len(route.targets) > 1 else None,
            dialect.content_type,
            dialect.encode_form,
        )
        limit = client.max_concurrent if dialect.is_work else None
        if limit and self._running[call.client] >= limit:
            message = f"client {call.client} may run {limit} requests at a time"
            raise ApiError(429, "too_many_requests", message, retry_after=1)
        self._running[call.client] += dialect.is_work
        watcher = asyncio.create_task(dialect.channel.watch(_this_task(), self._config.heartbeat))
        try:
            await dialect.answer(self._services, self._config, call, route)
        finally:
            watcher.cancel()
            self._running[call.client] -= dialect.is_work

    def _reasoning(self, client: ClientSettings) -> ReasoningSettings:
        if value := self._headers.get("x-turnout-reasoning"):
            return _reasoning_from_header(value).over(client.reasoning)
        return client.reasoning

    def _private_text(self) -> str:
        body = self._call.body if self._call else {}
        return "\n".join(_strings_in([value for key, value in body.items() if key != "model"]))

    def _put_error(self, error: ApiError) -> bool:
        """False if the reply is of a kind that has no way to tell of an error."""
        channel = self._dialect.channel
        if not channel.started:
            channel.replace(error.status, self._dialect.error_body(error))
            if error.retry_after:
                channel.headers["retry-after"] = str(error.retry_after)
            if error.status in (408, 413):  # the rest of the body is still on its way
                channel.headers["connection"] = "close"
        elif channel.is_event_stream:
            channel.put(self._dialect.error_frame(error))
        else:
            return False
        return True


def _this_task() -> asyncio.Task[object]:
    task = asyncio.current_task()
    assert task is not None
    return task
