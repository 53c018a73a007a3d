"""One attempt: fit the draft to its target, send it, read the answer, and note what it showed."""

import asyncio
import math
import time
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from itertools import pairwise

from proxy.chat.events import Usage
from proxy.chat.media import lacks_shown_by
from proxy.chat.repairs.table import proven, refused_prefill
from proxy.chat.request import Kind, Request
from proxy.chat.stops import Stop
from proxy.config.capabilities import Capability
from proxy.config.repair_names import Repair
from proxy.context.counter import TokenCounter
from proxy.context.inputs import Input
from proxy.context.prompt import lower_limit, with_limit
from proxy.core import jsonio
from proxy.core.jsonio import Json
from proxy.core.log import logger
from proxy.engines.failures import (
    Cause,
    Failed,
    Failure,
    failures_of_side_call,
)
from proxy.fleet.backend import Backend
from proxy.fleet.catalog import Target
from proxy.fleet.fleet import Fleet
from proxy.fleet.health import State
from proxy.relay.cache_privacy import OwnPrompts
from proxy.relay.draft import WRITING, Draft, PromptFit
from proxy.relay.infill import fitted_infill
from proxy.relay.input_caps import batch_size_in, fitted_inputs
from proxy.relay.machine_headers import asked_of_a_machine, tell_the_front
from proxy.relay.receiver import Receiver
from proxy.relay.record import Action, Attempt, Record
from proxy.relay.reply import Reply
from proxy.upstream.client import Connection, Pool

_LONGEST_MESSAGE = 2000
_LONG_PROMPT = 2048  # llama.cpp reports after each batch, which has this many tokens by default.


@dataclass(frozen=True)
class Sender:
    """Makes one attempt, and writes the facts of it into the Attempt and the backend's health.

    It holds no lease, and does not decide what follows.
    """

    fleet: Fleet
    counter: TokenCounter
    http: Pool
    clear_the_way: Callable[[Backend], Awaitable[None]]  # It stops any reading ahead.
    own_prompts: OwnPrompts = field(default_factory=OwnPrompts)

    async def send(self, draft: Draft, target: Target, reply: Reply, record: Record) -> None:
        """Adds an attempt to the record, and what the backend wrote to the reply."""
        runs_the_model = draft.request.kind is not Kind.LOOKUP
        attempt = Attempt(
            draft.step, draft.model, target, draft.dropped, runs_the_model, record.on_first_token
        )
        record.attempts.append(attempt)
        reply.begin_attempt(draft, attempt)
        try:
            if (body := await self._prepare(draft, reply, record.attempts)) is None:
                attempt.stopped = Stop.WINDOW
            else:
                await self._exchange(draft, body, reply, record)
        except Failed as failed:
            message = self.fleet.secrets.hide(failed.failure.message)[:_LONGEST_MESSAGE]
            if Capability.LLAMACPP_ROUTES in draft.request.needs and failed.failure.status == 404:
                message += f". It seems not to have llama.cpp's route {draft.request.path}"
            attempt.failure = replace(failed.failure, message=message)
        finally:
            attempt.ended = time.monotonic()
            attempt.on_first_token = None
            self._note_prompt(draft, attempt)
            if draft.step.quirks:
                self._remember_quirks(attempt, reply.may_end and not attempt.failure)
        reply.end_attempt()
        if attempt.had_reasoning_field or attempt.thought_was_opened is not None:
            attempt.target.replies.note(attempt.had_reasoning_field, attempt.thought_was_opened)
        if attempt.failure:
            await self._note_failure(draft, attempt, attempt.failure)
        elif not attempt.setback:
            attempt.is_complete = True
            self._note_success(record.attempts)

    async def _exchange(self, draft: Draft, body: Json, reply: Reply, record: Record) -> None:
        attempt = record.attempts[-1]
        request = draft.request
        target = attempt.target
        detour = None
        if request.kind in WRITING and Capability.LLAMACPP_ROUTES not in request.needs:
            detour = target.engine.detour(body, target.facts, is_from_ollama=request.is_from_ollama)
        path, sent, translate = detour or (request.path, body, None)
        receiver = Receiver(draft, reply, attempt, self.fleet.config.limits, translate)
        if request.via:
            tell_the_front(record, reply.outlet.headers)
        try:
            await receiver.run(_sent(self.http, draft, path, sent, target, record), record.capture)
        except asyncio.CancelledError:  # The backend has the prompt, and will never report it.
            self._guess_prompt(draft, attempt)
            raise
        except Failed as failed:
            if failed.failure.cause is Cause.BROKEN and not attempt.has_output:
                await _ask_why(request, body, target)
            raise
        if not attempt.usage:
            self._guess_prompt(draft, attempt)
            if attempt.stopped is Stop.BUDGET and (fit := draft.fit_on(target)):
                count = await self.counter.count(fit.prompt, target, None, picked=True)
                attempt.prompt = count.tokens if count.is_exact else 0
        elif target.engine.usage_per_choice:
            await self._count_every_choice(draft, attempt, attempt.usage, reply.outputs)

    async def _count_every_choice(
        self, draft: Draft, attempt: Attempt, usage: Usage, outputs: list[Input]
    ) -> None:
        """llama.cpp reports one prompt of a batch, and in a whole reply only the first choice."""
        fit = draft.fit_on(attempt.target)
        target = attempt.target
        prompts = fit.prompt.inputs if fit and len(fit.prompt.inputs) > 1 else []
        if not (prompts or outputs):
            return
        counts: list[int] = []
        try:
            counts = await self.counter.count_each([*prompts, *outputs], target)
        finally:  # The client may leave meanwhile.
            counts = counts or self.counter.estimate_each([*prompts, *outputs], target)
            attempt.usage = usage.at_least(sum(counts[: len(prompts)]), sum(counts[len(prompts) :]))
            attempt.output = max(attempt.output, attempt.usage.completion)

    async def _prepare(self, draft: Draft, reply: Reply, attempts: list[Attempt]) -> Json | None:
        """The body to send, or None if the server must first be given a longer window."""
        attempt = attempts[-1]
        if attempt.runs_the_model:
            await self.clear_the_way(attempt.target.backend)
            attempt.delayed = time.monotonic() - attempt.began
        if attempt.target.engine.window_needs_loading and draft.request.kind in WRITING:
            await self._wake(attempt)
        if draft.request.kind is Kind.CHAT and attempt.target.awaits_examination:
            await _examine(attempt)
        target = attempt.target
        if draft.is_slow_to_fit(target):
            await asyncio.to_thread(draft.fit_on, target)
        if draft.step.action is Action.RESUME and not draft.step.follow_up:
            attempt.prompt, attempt.resumed_after = await self._count_before_break(draft, target)
            draft = draft.at(draft.step._replace(spent=attempt.spent_before))
        fit = draft.fit_on(target)
        scope = draft.request.cache_scope
        if scope and not (fit and target.engine.takes_cache_salt):
            attempt.own_cached = self.own_prompts.tokens_of(scope, fit.prompt, target) if fit else 0
        if fit is None:
            return await self._without_a_prompt(draft, attempts)
        attempt.limit = await draft.limit_on(target, attempts, self.counter)
        attempt.requested_limit = fit.requested
        if draft.step.action is Action.BEGIN:
            if target.can_grow and (window := await self._needed_window(fit, target)):
                attempt.needed_window = window
                return None
            _tell_of_changes(attempt, reply.outlet.headers)
        if repairs := draft.repairs.get(target.dialect):
            reply.note_repairs(repairs)
        if len(attempts) > 1 and _asks_for_output_that_parses(draft, attempts):
            reply.note_repairs([Repair.UNPARSED_OUTPUT])
        body = fit.prompt.body
        if _is_worth_a_report_of_progress(draft.request, body, target):
            attempt.hides_progress = not body.get("return_progress")
            body = {**body, "return_progress": True}
        if draft.request.path == "/infill" and target.cap and target.cap != target.facts.window:
            body = await _within_the_cap(fit, attempt, reply.outlet.headers)
        return with_limit(body, attempt.limit, target.engine.limit_field)

    async def _without_a_prompt(self, draft: Draft, attempts: list[Attempt]) -> Json:
        target = attempts[-1].target
        body = draft.body_for(target)
        settings = draft.model.settings.context
        if draft.request.kind is not Kind.PLAIN:
            return body
        batch_size = batch_size_in(attempts[-2].failure) if len(attempts) > 1 else None
        return await fitted_inputs(draft.request, body, target, settings, self.counter, batch_size)

    async def _needed_window(self, fit: PromptFit, target: Target) -> int:
        """It is 0 unless the server must first be given more of the window that is on offer."""
        window = target.window or 0
        budget = fit.budget.with_cap(window)
        count = await self.counter.count(fit.prompt, target, budget, picked=True)
        tokens = count.tokens + budget.likely_output
        # A shorter reply is better than one from the CPU.
        has_room = target.backend.lifecycle.window.has_room_to_grow
        if tokens > window and (has_room or not budget.may_fit(count)):
            # It asks for room to go on, or a conversation would outgrow it every few turns.
            needed = max(tokens, window * 5 // 4)
            # A server that has less than it was started with would gain nothing by a restart.
            return needed if target.is_outgrown_by(needed) else 0
        return 0

    async def _wake(self, attempt: Attempt) -> None:
        """Only a loaded model tells its real window."""
        target = attempt.target
        with failures_of_side_call("load the model"):
            async with asyncio.timeout(target.timeouts.first_token):
                await target.backend.prepare(target.upstream_name)
        attempt.target = target.as_it_is_now()
        attempt.waking = time.monotonic() - attempt.began

    async def _count_before_break(self, draft: Draft, target: Target) -> tuple[int, int]:
        """A broken stream reports no usage, but its prompt and its text can still be counted."""
        counts = []
        for each in (draft.at(draft.step._replace(partial=None)), draft):
            fit = each.fit_on(target)
            assert fit is not None
            counts.append(await self.counter.count(fit.prompt, target, None, picked=True))
        opening, continued = counts
        return opening.tokens, continued.tokens - opening.tokens if continued.is_exact else 0

    def _note_prompt(self, draft: Draft, attempt: Attempt) -> None:
        usage = attempt.usage
        failure = attempt.failure
        fit = draft.fit_on(attempt.target)
        if usage and not attempt.prompt:
            attempt.prompt = usage.prompt
            attempt.cached = attempt.cached or usage.cached
        if usage and fit and attempt.own_cached is not None and len(fit.prompt.inputs) <= 1:
            scope = draft.request.cache_scope
            self.own_prompts.note(scope, fit.prompt, attempt.target, usage.prompt)
        tokens = (usage and usage.prompt) or (failure and failure.prompt_tokens)
        # A prompt that was not looked up is too small to matter.
        if tokens and fit and fit.prompt.was_looked_up:
            self.counter.learn(fit.prompt, attempt.target, tokens)
        elif not tokens and attempt.has_output:
            self._guess_prompt(draft, attempt)

    def _guess_prompt(self, draft: Draft, attempt: Attempt) -> None:
        target = attempt.target
        fit = draft.fit_on(attempt.target)
        if attempt.guessed_prompt or not attempt.runs_the_model:
            return
        is_plain = fit and len(fit.prompt.inputs) <= 1 and draft.request.path != "/infill"
        if fit and is_plain:
            attempt.guessed_prompt = self.counter.best_guess(fit.prompt, target)
            return
        # A batch may be too large to estimate here, so its size stands for it.
        inputs = len(fit.prompt.inputs) if fit else math.inf
        most = inputs * (target.cap or math.inf)
        attempt.guessed_prompt = int(min(draft.request.prefixes.rough_tokens, most))

    def _note_success(self, attempts: list[Attempt]) -> None:
        last = attempts[-1]
        last.target.backend.health.request_succeeded()
        # If a twin took the same request, its errors elsewhere were not the client's doing.
        for following, attempt in pairwise(reversed(attempts)):
            failure = attempt.failure
            target = attempt.target
            if failure is None:
                break
            is_twin = target.vocabulary == last.target.vocabulary and not following.step.keeps_lease
            if failure.cause is Cause.ERROR and is_twin:
                target.backend.health.request_failed(f"HTTP {failure.status}")
                self.fleet.health_changed(target.backend)

    def _remember_quirks(self, attempt: Attempt, is_answered: bool) -> None:
        """Quirks are remembered only once the target has taken a body that was mended for them."""
        target = attempt.target
        backend = attempt.target.backend
        if not (attempt.has_output or attempt.overflowed or is_answered):
            return
        if news := backend.learn_quirks(target.model_key, proven(attempt.step.quirks)):
            logger.info(
                "model %s on backend %s needs the repair %s, which it gets from now on",
                attempt.model.name,
                backend.name,
                ", ".join(news),
            )

    async def _note_failure(self, draft: Draft, attempt: Attempt, failure: Failure) -> None:
        target = attempt.target
        backend = attempt.target.backend
        if failure.cause is Cause.BROKEN and backend.settings.wake and not backend.is_away:
            # If it has fallen asleep, requests must wait for it to wake, and not find it down.
            await self.fleet.probe_afresh(backend, timeout=1)
        self.fleet.request_failed(backend, failure)
        if attempt.step.partial and (quirks := refused_prefill(failure.message)):
            backend.learn_quirks(target.model_key, quirks)
        attempt.backend_was_away = backend.state in (State.LOADING, State.STOPPED, State.ASLEEP)
        if attempt.was_refused and draft.request.kind is Kind.CHAT:
            shown = lacks_shown_by(failure.message, draft.terms.body, draft.terms.messages)
            attempt.lacks = tuple(each for each in shown if each not in target.capabilities)
            if attempt.lacks:
                backend.learn_lacks(target.model_key, attempt.lacks)
        if failure.cause is Cause.BROKEN and backend.settings.command:
            # If it crashed, the next in line must wait for its restart, and not get this slot.
            await self.fleet.probe_afresh(backend, timeout=1)


def _is_worth_a_report_of_progress(request: Request, body: Json, target: Target) -> bool:
    is_long_chat = request.prefixes.rough_tokens >= _LONG_PROMPT and request.kind is Kind.CHAT
    return is_long_chat and target.engine.reports_progress and body.get("stream") is True


async def _examine(attempt: Attempt) -> None:
    began = time.monotonic()
    was_loaded = attempt.target.facts.loaded
    attempt.target = await attempt.target.examined()
    if was_loaded:  # Otherwise most of this time went on loading, which predictions should learn.
        attempt.delayed += time.monotonic() - began


async def _within_the_cap(fit: PromptFit, attempt: Attempt, headers: dict[str, str]) -> Json:
    """An editor sends all that it has, and counts on the server to keep what fits."""
    target = attempt.target
    whole = fit.prompt.body
    count = fit.prompt.best_count(target.vocabulary)
    own = min(count.high, fit.prompt.inputs[0].upper_bound)
    room = fit.budget.cap - own
    body, tokens = await fitted_infill(whole, target, room - fit.budget.likely_output)
    attempt.limit = lower_limit(fit.budget.wanted, max(room - tokens, 1))
    _tell_of_changes(attempt, headers)
    if body is not whole:
        told = filter(None, (headers.get("x-turnout-context"), f"infill_tokens={tokens}"))
        headers["x-turnout-context"] = "; ".join(told)
    return body


async def _ask_why(request: Request, body: Json, target: Target) -> None:
    """Raises the refusal that a stream hid. The same request for a whole reply is told it."""
    if body.get("stream") and target.engine.hides_errors_in_streams and not request.encode_form:
        with failures_of_side_call("say why its stream ended"):
            async with asyncio.timeout(target.timeouts.first_token):
                shortest = with_limit(body, 1, target.engine.limit_field)
                await target.backend.peer.post(request.path, shortest | {"stream": False})


def _asks_for_output_that_parses(draft: Draft, attempts: list[Attempt]) -> bool:
    is_allowed = Repair.UNPARSED_OUTPUT in draft.terms.repairs
    return is_allowed and any(each.setback is Cause.UNPARSED for each in attempts)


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


def _as_uuid(request_id: str) -> str:
    try:
        return str(uuid.UUID(request_id))
    except ValueError:
        return str(uuid.uuid5(uuid.NAMESPACE_URL, request_id))


def _sent(
    http: Pool, draft: Draft, path: str, body: Json, target: Target, record: Record
) -> Awaitable[Connection]:
    """None of the client's headers is forwarded: not its key, and not its Host."""
    request = draft.request
    if request.encode_form:
        content = request.encode_form(body)
    else:
        content = jsonio.dumps(body, mend_text=target.engine.needs_well_formed_text)
    request_id = record.id if target.engine.takes_any_request_id else _as_uuid(record.id)
    headers = f"content-type: {request.content_type}\r\nx-request-id: {request_id}\r\n"
    if target.engine.is_turnout:
        headers += asked_of_a_machine(draft, target)
    if record.trace:
        headers += record.trace(record.attempts[-1])
    if record.capture:
        record.capture.begin_exchange(len(record.attempts), path, content)
    peer = target.backend.peer
    return peer.send(http, path, content, headers, target.timeouts.connect, request.via)
