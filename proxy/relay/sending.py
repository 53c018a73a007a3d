"""One attempt: fit the draft to its target, send it, read the answer, and note what it showed."""

import asyncio
import time
from collections.abc import Awaitable
from dataclasses import dataclass, replace

from proxy.chat.request import Kind, Request
from proxy.config.schema import Limits
from proxy.config.values import format_size
from proxy.context.counter import TokenCounter
from proxy.context.prompt import with_limit
from proxy.core import jsonio
from proxy.core.errors import ApiError
from proxy.core.jsonio import Json
from proxy.engines.failures import (
    Cause,
    Failed,
    Failure,
    broken,
    failure_from,
    failure_from_response,
    failures_of_side_call,
)
from proxy.fleet.catalog import Target
from proxy.fleet.fleet import Fleet
from proxy.fleet.health import State
from proxy.relay.draft import Draft
from proxy.relay.record import Action, Attempt, Record
from proxy.relay.reply import Reply
from proxy.upstream.client import Connection, Pool, UpstreamError
from proxy.upstream.sse import DONE, EVENT_STREAM, FrameParser

_LONGEST_MESSAGE = 2000
_LONGEST_ERROR_BODY = 1 << 20
# After [DONE], how long to wait for the end of the body that lets the socket be used again.
_LINGER = 0.25
_SLACK = 0.01  # of a timeout, so that its timer need not move at every token


@dataclass(frozen=True)
class Sender:
    fleet: Fleet
    counter: TokenCounter
    http: Pool

    async def send(self, draft: Draft, target: Target, reply: Reply, record: Record) -> None:
        """Adds an attempt to the record, and what the backend wrote to the reply."""
        attempt = Attempt(draft.step, draft.model, target, draft.dropped)
        record.attempts.append(attempt)
        reply.begin_attempt(draft, attempt)
        try:
            body = await self._prepare(draft, reply, record.attempts)
            receiver = _Receiver(draft.request, reply, attempt, self.fleet.config.limits)
            try:
                await receiver.run(_sent(self.http, draft.request, body, attempt.target, record.id))
            except asyncio.CancelledError:  # the backend has the prompt, and will never report it
                self._guess_prompt(draft, attempt)
                raise
        except Failed as failed:
            message = self.fleet.secrets.hide(failed.failure.message)[:_LONGEST_MESSAGE]
            attempt.failure = replace(failed.failure, message=message)
        finally:
            attempt.ended = time.monotonic()
            self._note_prompt(draft, attempt)
        reply.end_attempt()
        if attempt.failure:
            await self._note_failure(attempt, attempt.failure)
        else:
            attempt.is_complete = True
            self._note_success(record.attempts)

    async def _prepare(self, draft: Draft, reply: Reply, attempts: list[Attempt]) -> Json:
        attempt = attempts[-1]
        if attempt.target.engine.window_needs_loading and draft.sizing_on(attempt.target):
            await self._wake(attempt)
        target = attempt.target
        if draft.step.action is Action.RESUME and draft.step.rescued is None:
            attempt.prompt, attempt.resumed_after = await self._count_before_break(draft, target)
            draft = draft.at(draft.step._replace(spent=attempt.spent_before))
        if (sizing := draft.sizing_on(target)) is None:
            return draft.body_for(target)
        attempt.limit = await draft.limit_on(target, attempts, self.counter)
        attempt.requested_limit = sizing.requested
        if draft.step.action is Action.BEGIN:
            _tell_of_changes(attempt, reply.outlet.headers)
        return with_limit(sizing.prompt.body, attempt.limit, target.engine.limit_field)

    async def _wake(self, attempt: Attempt) -> None:
        """Only a loaded model tells its real window."""
        target = attempt.target
        with failures_of_side_call("load the model"):
            async with asyncio.timeout(target.timeouts.first_token):
                await target.backend.prepare(target.upstream_name)
        attempt.target, attempt.waking = target.as_it_is_now(), time.monotonic() - attempt.began

    async def _count_before_break(self, draft: Draft, target: Target) -> tuple[int, int]:
        """A broken stream reports no usage, but its prompt and its text can still be counted."""
        counts = []
        for each in (draft.at(draft.step._replace(partial=None)), draft):
            sizing = each.sizing_on(target)
            assert sizing is not None
            counts.append(await self.counter.count(sizing.prompt, target, None, picked=True))
        opening, continued = counts
        return opening.tokens, continued.tokens - opening.tokens if continued.is_exact else 0

    def _note_prompt(self, draft: Draft, attempt: Attempt) -> None:
        usage, failure, sizing = attempt.usage, attempt.failure, draft.sizing_on(attempt.target)
        if usage and not attempt.prompt:
            attempt.prompt, attempt.cached = usage.prompt, usage.cached
        tokens = (usage and usage.prompt) or (failure and failure.prompt_tokens)
        if tokens and sizing and sizing.prompt.was_looked_up:  # else it is too small to matter
            self.counter.learn(sizing.prompt, attempt.target, tokens)
        elif not tokens and attempt.has_output:
            self._guess_prompt(draft, attempt)

    def _guess_prompt(self, draft: Draft, attempt: Attempt) -> None:
        if not attempt.guessed_prompt and (sizing := draft.sizing_on(attempt.target)):
            attempt.guessed_prompt = self.counter.best_guess(sizing.prompt, attempt.target)

    def _note_success(self, attempts: list[Attempt]) -> None:
        *earlier, last = attempts
        last.target.backend.health.request_succeeded()
        # If a twin took the same request, its errors elsewhere were not the client's doing.
        for attempt in reversed(earlier):
            failure, target = attempt.failure, attempt.target
            if failure is None:
                break
            if failure.cause is Cause.ERROR and target.vocabulary == last.target.vocabulary:
                target.backend.health.request_failed(f"HTTP {failure.status}")
                self.fleet.health_changed(target.backend)

    async def _note_failure(self, attempt: Attempt, failure: Failure) -> None:
        backend = attempt.target.backend
        self.fleet.request_failed(backend, failure)
        attempt.backend_returns = backend.state in (State.LOADING, State.STOPPED, State.ASLEEP)
        if failure.cause is Cause.BROKEN and backend.settings.command:
            # If it crashed, the next in line must wait for its restart, and not get this slot.
            await self.fleet.probe_afresh(backend, patience=1)


def _tell_of_changes(attempt: Attempt, headers: dict[str, str]) -> None:
    changes = []
    if attempt.limit not in (None, attempt.requested_limit):
        requested = "none" if attempt.requested_limit is None else attempt.requested_limit
        changes.append(f"max_tokens={attempt.limit}; requested={requested}")
    if attempt.dropped:
        changes.append(f"dropped_messages={attempt.dropped}")
    headers.pop("x-turnout-context", None)
    if changes:
        headers["x-turnout-context"] = "; ".join(changes)


def _sent(
    http: Pool, request: Request, body: Json, target: Target, request_id: str
) -> Awaitable[Connection]:
    """None of the client's headers is forwarded: not its key, and not its Host."""
    if request.encode_form:
        content = request.encode_form(body)
    else:
        content = jsonio.dumps(body, mend_text=target.engine.needs_well_formed_text)
    headers = f"content-type: {request.content_type}\r\nx-request-id: {request_id}\r\n"
    return target.backend.peer.send(http, request.path, content, headers, target.timeouts.connect)


class _Receiver:
    """Reads one answer into the reply, within the timeouts and the limits."""

    def __init__(self, request: Request, reply: Reply, attempt: Attempt, limits: Limits) -> None:
        self._request = request
        self._reply = reply
        self._attempt = attempt
        self._limits = limits
        self._timeouts = timeouts = attempt.target.timeouts
        self._health = attempt.target.backend.health
        self._signs_seen = self._health.signs_of_life
        self._awaited = "first token" if request.streamed else "reply"
        self._patience = timeouts.first_token if request.streamed else timeouts.whole_reply
        self._now = asyncio.get_running_loop().time
        self._due = self._now() + self._patience
        self._timer = asyncio.timeout_at(self._due)
        self._last_output = 0.0
        self._done = False
        self._size = 0

    async def run(self, answering: Awaitable[Connection]) -> None:
        """Raises Failed, unless the reply was complete by then."""
        try:
            async with self._timer:
                with await answering as answer:
                    await self._read(answer)
        except (Failed, TimeoutError, UpstreamError) as error:
            if isinstance(error, TimeoutError) and self._reply.outlet.sending:
                raise ApiError(499, "client_stalled", "the client stopped reading") from None
            if not self._done and not self._reply.is_complete:
                raise Failed(self._failure(error)) from None

    def _failure(self, error: Exception) -> Failure:
        if isinstance(error, TimeoutError):
            is_busy = self._health.signs_of_life > self._signs_seen
            message = f"no {self._awaited} came within {self._patience:g} s"
            return Failure(Cause.TIMEOUT, message, while_serving_others=is_busy)
        return failure_from(error, "the connection broke before the reply was finished")

    async def _read(self, answer: Connection) -> None:
        reply, status, is_media = self._reply, answer.status, self._request.kind is Kind.MEDIA
        kind = answer.headers.get(b"content-type", b"").partition(b";")[0].strip().lower()
        is_stream = kind == EVENT_STREAM.encode()
        if 300 <= status < 400:
            raise broken(f"it redirects (HTTP {status}); put the final address in its `url`")
        if status >= 400:
            raise Failed(failure_from_response(status, await answer.read_all(_LONGEST_ERROR_BODY)))
        if kind == b"text/html":
            raise broken("it sent an HTML page in place of JSON")
        if self._request.streamed or (is_media and is_stream):
            await self._read_frames(answer)
        elif is_media and not kind.endswith(b"json"):
            while data := await answer.read():
                reply.read_bytes(data, answer.headers)
                self._note_read(len(data), has_output=True)
                await reply.outlet.flush()
        elif is_stream:
            raise broken("it sent a stream in place of a whole reply")
        else:
            reply.read_whole(await answer.read_all(self._limits.reply))

    async def _read_frames(self, answer: Connection) -> None:
        parser = FrameParser()
        while data := await answer.read():
            if not self._done:
                saw_done = self._take(parser, data)
                del data  # or every waiting stream would hold on to its last read
                await self._reply.outlet.flush()
                if saw_done:
                    self._end_stream()
                    self._wait_for(_LINGER)
        if not self._done:
            for frame in parser.end():
                # A line cut short by the end is a break, and says nothing about the JSON.
                if frame.data.endswith((b"}", b"]")) or frame.event == b"error":
                    self._reply.read_frame(frame)
            self._end_stream()

    def _take(self, parser: FrameParser, data: bytes) -> bool:
        """Returns whether the last frame has come."""
        has_output = saw_done = False
        for frame in parser.feed(data):
            has_output |= self._reply.read_frame(frame)
            if saw_done := frame.data == DONE:
                break
        if len(parser.pending) > self._limits.event:
            raise broken(f"it sent an event of over {format_size(self._limits.event)}")
        self._note_read(len(data), has_output=has_output)
        return saw_done

    def _end_stream(self) -> None:
        if not self._reply.may_end:
            raise broken("its stream ended before the reply was finished")
        self._done = True

    def _note_read(self, size: int, *, has_output: bool) -> None:
        self._size += size
        if self._size > self._limits.reply:
            raise broken(f"its reply is over {format_size(self._limits.reply)}")
        self._signs_seen = self._health.reply_flowed()
        # Until the first token only its own timeout runs, so a long prompt never seems idle.
        if has_output:
            self._last_output, self._awaited = self._now(), "further output"
            self._patience = self._wait_for(self._timeouts.idle)
        elif self._last_output:  # pings and empty deltas come while it works, but not for ever
            idle, longest = self._timeouts.idle, self._timeouts.first_token
            left = self._last_output + longest - self._now()
            self._patience = idle if self._wait_for(min(idle, left)) == idle else longest

    def _wait_for(self, seconds: float) -> float:
        due, slack = self._now() + seconds, seconds * _SLACK
        if not due <= self._due <= due + slack:
            self._due = due + slack
            self._timer.reschedule(self._due)
        return seconds
