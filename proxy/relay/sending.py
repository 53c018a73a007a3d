"""One attempt: fit the draft to its target, send it, and note what that showed."""

import asyncio
import time
from collections.abc import Awaitable
from dataclasses import dataclass, replace

from proxy.chat.events import Usage
from proxy.chat.request import Request
from proxy.context.budget import with_limit
from proxy.context.counter import TokenCounter
from proxy.core import jsonio
from proxy.core.jsonio import Json
from proxy.engines.failures import Cause, Failed, Failure, failures_of_side_call
from proxy.fleet.catalog import Target
from proxy.fleet.fleet import Fleet
from proxy.fleet.health import State
from proxy.relay.draft import Draft
from proxy.relay.fitting import output_limit
from proxy.relay.receiving import Receiver
from proxy.relay.record import Action, Attempt, Record
from proxy.relay.reply import Reply
from proxy.upstream.client import Connection, Pool

_LONGEST_MESSAGE = 2000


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
        was_abandoned = False
        try:
            body = await self._prepare(draft, reply, record.attempts)
            receiver = Receiver(draft.request, reply, attempt, self.fleet.config.limits)
            was_abandoned = True  # unless it returns or fails
            await receiver.run(_sent(self.http, draft.request, body, attempt.target, record.id))
            was_abandoned = False
        except Failed as failed:
            was_abandoned = False
            message = self.fleet.secrets.hide(failed.failure.message)[:_LONGEST_MESSAGE]
            attempt.failure = replace(failed.failure, message=message)
        finally:
            attempt.ended = time.monotonic()
            self._note_prompt(draft, attempt, was_abandoned=was_abandoned)
        reply.end_attempt()
        if attempt.failure:
            await self._note_failure(attempt, attempt.failure)
        else:
            self._note_success(record.attempts)

    async def _prepare(self, draft: Draft, reply: Reply, attempts: list[Attempt]) -> Json:
        attempt = attempts[-1]
        if attempt.target.engine.window_needs_loading and draft.sizing_on(attempt.target):
            await self._wake(attempt)
        target = attempt.target
        if draft.step.action is Action.RESUME and draft.step.rescued is None:
            attempt.prompt, spent = await self._count_before_break(draft, target)
            attempt.step = draft.step._replace(spent=spent)
            draft, reply.usage = draft.at(attempt.step), Usage.of(attempt.prompt, spent)
        if (sizing := draft.sizing_on(target)) is None:
            return draft.body_for(target)
        attempt.limit = await output_limit(draft, sizing, target, attempts, self.counter)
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
        written = continued.tokens - opening.tokens if continued.is_exact else 0
        return opening.tokens, max(draft.step.spent, written)

    def _note_prompt(self, draft: Draft, attempt: Attempt, *, was_abandoned: bool) -> None:
        target, usage, failure = attempt.target, attempt.usage, attempt.failure
        if usage and not attempt.prompt:
            attempt.prompt, attempt.cached = usage.prompt, usage.cached
        if sizing := draft.sizing_on(target):
            if tokens := (usage and usage.prompt) or (failure and failure.prompt_tokens):
                self.counter.learn(sizing.prompt, target, tokens)
            elif attempt.has_output or was_abandoned:
                attempt.guessed_prompt = self.counter.best_guess(sizing.prompt, target)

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
        attempt.backend_returns = backend.state in (State.LOADING, State.STOPPED)
        if failure.cause is Cause.BROKEN and backend.settings.command:
            # If it crashed, the next in line must wait for its restart, and not get this slot.
            await self.fleet.probe_afresh(backend, patience=1)


def _tell_of_changes(attempt: Attempt, headers: dict[str, str]) -> None:
    changes = []
    if attempt.is_clamped:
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
