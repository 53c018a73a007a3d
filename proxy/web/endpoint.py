"""The path of every request that goes to a backend, and its one exit."""

import asyncio
import random
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial

from pydantic import ValidationError
from starlette.types import Receive, Scope, Send

from proxy.apis.api import Api, Upload
from proxy.apis.keep_alive import keep_alive_in
from proxy.caching.prompt_caches import PromptCaches
from proxy.chat.events import Finish, Writer
from proxy.chat.prefixes import Prefixes, prefixes_of
from proxy.chat.request import Kind, Request
from proxy.chat.wishes import WISHES_HEADER, owner_of, wishes_in
from proxy.config.capabilities import Capability
from proxy.config.model_settings import MODES, ReasoningSettings
from proxy.config.schema import ANONYMOUS, ClientSettings
from proxy.core.errors import ApiError, bad_request
from proxy.core.log import logger
from proxy.fleet.catalog import Model
from proxy.fleet.fleet import Fleet
from proxy.hosting.client_keep_alive import KeepAlive
from proxy.relay.capture import Capture
from proxy.relay.chat_reply import ChatReply
from proxy.relay.completion_replies import CompletionReply, LlamaCppReply, WrittenCompletionReply
from proxy.relay.loop import Relay
from proxy.relay.plain_replies import EmbeddingsReply, PlainReply, WrittenReply
from proxy.relay.record import Record
from proxy.relay.refusals import loop_detected
from proxy.relay.reply import Reply
from proxy.telemetry.reporter import Reporter
from proxy.upstream.peer import via_in
from proxy.usage.admission import Admission
from proxy.usage.token_reservations import most_tokens
from proxy.web.access import WRONG_KEY, Gate, caller_of
from proxy.web.channel import Channel
from proxy.web.end_user import user_in_body, user_in_headers
from proxy.web.models import find_model, not_allowed
from proxy.web.pacer import Pacer

_LARGE_BODY = 1 << 20  # Reading a larger body could hold up other requests.
_WITHOUT_A_PROMPT = (Kind.MEDIA, Kind.LOOKUP, Kind.LOAD)
_USABLE_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)

Identify = Callable[[Scope, Mapping[str, str]], tuple[str, ClientSettings]]


def request_id(headers: Mapping[str, str]) -> str:
    given = headers.get("x-request-id", "")
    return given if _USABLE_REQUEST_ID.fullmatch(given) else f"{random.getrandbits(64):016x}"


@dataclass(frozen=True)
class Endpoint:
    """A plain ASGI app for one API: the reply is written straight to the server, as it is made."""

    api: Api
    pacer: Pacer
    gate: Gate
    identify: Identify
    admission: Admission
    fleet: Fleet
    relay: Relay
    reporter: Reporter
    keep_alive: KeepAlive
    caches: PromptCaches

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.pacer.take_a_turn()
        headers = {k.decode("latin-1"): v.decode("latin-1") for k, v in scope["headers"]}
        if "x-request-id" in headers and self.gate.is_a_key(headers["x-request-id"]):
            del headers["x-request-id"]  # It would go into the log.
        record = Record(request_id(headers), scope["path"], via=via_in(headers))
        channel = Channel(scope, receive, send, record.id)
        if "anthropic-version" in headers:  # Its SDKs read the id from here.
            channel.headers["request-id"] = record.id
        record.interrupt = channel.interrupt
        if self.fleet.config.capture != "off":
            record.capture = Capture(headers)
            channel.tap = record.capture.answered.add
        self.reporter.begin(record, headers)
        is_news = False
        try:
            record.client, client = self.identify(scope, headers)
            if self.fleet.id in record.via:
                raise loop_detected()
            record.check_access = partial(self._check_access, scope, headers, record)
            record.user = user_in_headers(headers)
            if self.api.write_count:
                async with self.admission.turn_to_count(record.client, client):
                    await self._answer(headers, client, channel, record)
            else:
                try:
                    await self.admission.admit(
                        record, client, self.api.limit_headers, channel.headers
                    )
                    await self._answer(headers, client, channel, record)
                finally:
                    is_news = self.admission.settle(record, client)
        except (Exception, asyncio.CancelledError) as raised:
            record.error = _as_api_error(raised, channel, record)
            record.error.request_id = record.id
            if record.error.code == WRONG_KEY:
                record.caller = caller_of(scope, headers)
        channel.stop_watching()
        record.ended = time.monotonic()
        record.interrupt = record.check_access = None
        self.reporter.end(record)
        # The client's next request may go to another replica.
        if is_news:
            await self.admission.tell_other_replicas()
        if self.api.before_the_end:
            await self.api.before_the_end()
        await channel.end(record.error, self.api.error_body)

    def _check_access(self, scope: Scope, headers: dict[str, str], record: Record) -> None:
        name, client = self.identify(scope, headers)
        if name == ANONYMOUS != record.client:
            raise ApiError(401, WRONG_KEY, "this API key has been revoked")
        if (model := self.fleet.catalog.models.get(record.model)) and not model.is_open_to(client):
            raise not_allowed(model)

    async def _answer(
        self, headers: dict[str, str], client: ClientSettings, channel: Channel, record: Record
    ) -> None:
        config = self.fleet.config
        api = self.api
        content = await channel.body(headers, config)
        read = api.read
        is_slow = api.is_slow_to_read
        if record.capture:
            record.capture.asked.add(content)
        upload = Upload(record.path, headers, content, config.limits, record.client)
        is_large = len(content) > _LARGE_BODY or (is_slow is not None and is_slow(content))
        request, make_writer = await asyncio.to_thread(read, upload) if is_large else read(upload)
        del upload, content  # Otherwise every open stream would hold its body twice.
        record.body = request.body
        record.omitted = request.omitted
        record.user = record.user or user_in_body(request)
        if request.omitted:
            channel.headers["x-turnout-omitted"] = request.omitted
        name = request.body.get("model")
        if not (name and (model := self.fleet.catalog.find(name)) and model.targets):
            await self.fleet.wait_for_first_probes()
            model = find_model(self.fleet, name, client)
        record.model = model.name
        if not model.is_open_to(client):
            raise not_allowed(model)
        scope = self.gate.cache_scope(record.client, client)
        if WISHES_HEADER in headers:
            request = request._replace(wishes=(wishes := wishes_in(headers[WISHES_HEADER])))
            scope += wishes.cache_scope and f"\0{wishes.cache_scope}"
        if request.kind is Kind.CHAT:
            request = await self.caches.as_cached(request, model, record)
        if request.kind in _WITHOUT_A_PROMPT:
            prefixes = Prefixes()
        elif is_large:
            prefixes = await asyncio.to_thread(prefixes_of, request.body, headers, scope)
        else:
            prefixes = prefixes_of(request.body, headers, scope)
        request = _as_sent_by(request, model, record, client, headers, prefixes, scope)
        record.rough_prompt = prefixes.rough_tokens
        channel.start_watching(config.heartbeat)
        if config.heartbeat_whole and not request.streamed and request.kind is not Kind.MEDIA:
            channel.fill_with_spaces()
        if api.write_count:
            channel.put(api.write_count(await self.relay.count(request, model)))
            return
        writer = None
        if make_writer:
            writer = make_writer(request.model, request.reasoning_on(model.settings).field)
            channel.error_frame = writer.fail
            channel.stream_type = api.stream_type
        if writer and request.kind is Kind.LOAD:
            channel.put(writer.whole([await self._load_or_unload(request, model)], {}, None))
            return
        if self.admission.limits_tokens(record.client):
            await self.admission.reserve(
                record, most_tokens(request, model), api.limit_headers, channel.headers
            )
        reply = _reply(request, channel, writer, record)
        await self._relay(request, model, reply, record)

    async def _relay(self, request: Request, model: Model, reply: Reply, record: Record) -> None:
        is_chat = request.kind is Kind.CHAT
        predicted = self.caches.begin(request) if is_chat else None
        try:
            await self.relay.answer(request, model, reply, record)
            if is_chat:
                self.caches.end(request, reply, record, predicted)
        finally:
            if record.attempts:
                last = record.attempts[-1]
                seconds = request.keep_alive
                owner = owner_of(record.client, request.wishes)
                self.keep_alive.note_use(owner, last.target)
                is_due = seconds == 0 or (seconds and last.is_complete)
                if seconds is not None and is_due and not last.target.engine.is_turnout:
                    await self.keep_alive.apply(owner, model, last.target, seconds)

    async def _load_or_unload(self, request: Request, model: Model) -> Finish:
        if request.keep_alive == 0:
            await self.keep_alive.unload_for(request.client, model)
            return Finish(0, "unload")
        onward = [t.backend for t in model.targets if not t.leads_to(request.via)]
        if model.targets and not onward:
            raise loop_detected()
        on = onward if request.via else None
        target = await self.keep_alive.load_for(request.client, model, on)
        if request.keep_alive:
            await self.keep_alive.apply(request.client, model, target, request.keep_alive)
        return Finish(0, "load")


def _reply(request: Request, channel: Channel, writer: Writer | None, record: Record) -> Reply:
    if request.kind is Kind.COMPLETION:
        if writer:
            return WrittenCompletionReply(channel, writer)
        is_native = Capability.LLAMACPP_ROUTES in request.needs
        return (LlamaCppReply if is_native else CompletionReply)(channel, record.id)
    if writer:
        return (ChatReply if request.kind is Kind.CHAT else WrittenReply)(channel, writer)
    return (EmbeddingsReply if Capability.EMBEDDING in request.needs else PlainReply)(channel)


def _as_sent_by(
    request: Request,
    model: Model,
    record: Record,
    client: ClientSettings,
    headers: dict[str, str],
    prefixes: Prefixes,
    cache_scope: str,
) -> Request:
    reasoning = client.reasoning
    if asked := headers.get("x-turnout-reasoning"):
        reasoning = _reasoning_from(asked).over(reasoning)
    wishes = request.wishes
    if wishes and wishes.on_empty:
        reasoning = ReasoningSettings(on_empty=wishes.on_empty).over(reasoning)
    stay = keep_alive_in(wishes.keep_alive if wishes else request.body.get("keep_alive"))
    return request._replace(
        model=request.body.get("model") or model.name,
        # For media `stream: true` may mean raw audio, so there the reply's type decides.
        streamed=request.kind is not Kind.MEDIA and request.body.get("stream") is True,
        client=record.client,
        cache_scope=cache_scope,
        priority=client.priority,
        reasoning=reasoning if reasoning.model_fields_set else None,
        prefixes=prefixes,
        program=wishes.program if wishes else headers.get("user-agent", "")[:100],
        via=record.via,
        keep_alive=request.keep_alive if stay is None else stay,
    )


@lru_cache(maxsize=64)
def _reasoning_from(header: str) -> ReasoningSettings:
    try:
        return ReasoningSettings.model_validate(header)
    except ValidationError:
        choices = ", ".join((*MODES, "off", "on"))
        raise bad_request(f"the header x-turnout-reasoning must be one of: {choices}") from None


def _as_api_error(raised: BaseException, channel: Channel, record: Record) -> ApiError:
    if isinstance(raised, ApiError):
        raised.__context__ = None  # Its frames would keep the request in memory.
        return raised.with_traceback(None)
    if isinstance(raised, asyncio.CancelledError):
        channel.handler.uncancel()
        if channel.interruption:
            return channel.interruption
        return ApiError(503, "shutting_down", "Turnout is shutting down", retry_after=5)
    logger.error("request %s met a fault in Turnout", record.id, exc_info=raised)
    return ApiError(500, "internal_error", "Turnout failed; its log has the details")
