"""The one loop that carries a request through its attempts."""

import asyncio
import time
from dataclasses import dataclass
from functools import partial

from proxy.chat.request import Request
from proxy.context.counter import TokenCounter
from proxy.core.errors import ApiError
from proxy.fleet.catalog import Model, Target
from proxy.fleet.health import State
from proxy.prediction.target_stats import Sample
from proxy.relay.acquire import LeaseAcquirer
from proxy.relay.draft import WRITING, Draft
from proxy.relay.record import Action, Record
from proxy.relay.refusals import error_for
from proxy.relay.reply import Reply
from proxy.relay.sender import Sender
from proxy.relay.steps import BEGIN, next_step
from proxy.scheduling.scheduler import Scheduler


def _is_awake(target: Target) -> bool:
    return target.backend.enabled and target.backend.state is State.UP and target.facts.loaded


def _guess_unseen_output(draft: Draft, record: Record, sample: Sample) -> None:
    """A server never says how much it has written of a whole reply that is not complete."""
    attempt = record.attempts[-1]
    is_seen = draft.request.streamed or attempt.usage or attempt.has_output
    is_unseen = draft.request.kind in WRITING and not is_seen
    attempt.guessed_output = 0
    if is_unseen and (attempt.guessed_prompt or not attempt.ended) and not attempt.is_complete:
        seconds = (attempt.ended or time.monotonic()) - attempt.began - attempt.delayed
        written = int(sample.output_after(seconds))
        attempt.guessed_output = min(written, attempt.limit or written) * draft.terms.choices_asked


@dataclass(frozen=True)
class Relay:
    """Carries every request. What it knows of any one is in that request's Reply and Record."""

    scheduler: Scheduler
    counter: TokenCounter
    acquirer: LeaseAcquirer
    sender: Sender

    async def answer(self, request: Request, model: Model, reply: Reply, record: Record) -> None:
        """Leaves the end of the reply on its outlet, or raises ApiError."""
        step = BEGIN
        on_sleeper = reply.begin_heartbeats if request.streamed else None
        try:
            while step.action is not Action.FINISH:
                if step.action is Action.FAIL:
                    raise error_for(record.attempts[-1])
                acquired = await self.acquirer.acquire(request, model, step, record, on_sleeper)
                if not acquired:
                    break
                draft, lease = acquired
                target = lease.target
                record.sample = lease.sample
                record.on_first_token = partial(self.scheduler.note_first_token, lease)
                record.leased_at = len(record.attempts)
                record.predicted = 0 if lease.sample.was_guessed else lease.sample.predicted
                guess = record.guess_output = partial(
                    _guess_unseen_output, draft, record, lease.sample
                )
                try:
                    while True:
                        await self.sender.send(draft, target, reply, record)
                        if record.attempts[-1].was_refused or reply.has_faulty_calls:
                            step = await asyncio.to_thread(next_step, draft, reply, record.attempts)
                        else:
                            step = next_step(draft, reply, record.attempts)
                        if not step.keeps_lease:
                            break
                        draft = draft.at(step)
                        target = record.attempts[-1].target
                finally:
                    record.guess_output = record.on_first_token = None
                    guess()
                    self.scheduler.release(lease, record.leased_attempt().outcome())
        except ApiError:
            reply.abandon()
            raise
        record.usage_sent = record.usage()
        record.ending = reply.finish(record.usage_sent)

    async def count(self, request: Request, model: Model) -> int:
        """The prompt's tokens, by a backend that is awake or else by the estimate, with no slot."""
        if not model.targets:
            raise ApiError(503, "no_backend", f"no backend lists model {model.name}")
        target = max(model.targets, key=lambda t: (_is_awake(t), t.engine.counts_tokens))
        if _is_awake(target) and target.engine.counts_tokens:
            target = await target.examined()
        draft = Draft(request, model, BEGIN)
        if draft.is_slow_to_fit(target):
            await asyncio.to_thread(draft.fit_on, target)
        fit = draft.fit_on(target)
        assert fit is not None
        return (await self.counter.count(fit.prompt, target, None)).tokens
