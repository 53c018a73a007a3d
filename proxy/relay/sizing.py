"""One job measured against its targets: which can hold it, and with what output limit."""

import asyncio
from dataclasses import dataclass, replace

from proxy.context.budget import Budget, Count, requested_limit, with_limit
from proxy.context.counter import TokenCounter
from proxy.context.prompt import Prompt
from proxy.context.truncation import cuts
from proxy.engines.failures import Cause, Failure, failure_from_response
from proxy.engines.peer import PEER_ERRORS, BadAnswer
from proxy.fleet.catalog import Target
from proxy.jsonio import Json
from proxy.relay.chat_job import ChatJob
from proxy.relay.job import Failed, Job
from proxy.routing.dispatcher import Option


@dataclass(frozen=True, slots=True)
class Fitted:
    body: Json
    prompt: Prompt | None = None
    requested: int | None = None
    limit: int | None = None


def budget_on(target: Target, wanted: int | None, cap: int) -> Budget:
    context = target.route.settings.context
    if context.max_output:
        wanted = context.max_output if wanted is None else min(wanted, context.max_output)
    return Budget(cap, wanted, context.min_output, target.backend.shares_context)


def option_on(target: Target, budget: Budget, count: Count) -> Option:
    # The window of an unloaded Ollama model is only the one that it had last time.
    stale = target.backend.engine.window_needs_loading and not target.facts.loaded
    may_grow = stale and budget.cap != target.configured_cap
    if budget.may_fit(count) or may_grow:
        return Option(
            target, roomy=budget.is_roomy(count), tokens=count.high + budget.likely_output
        )
    return Option(target, unsuitable=f"{count.tokens} tokens do not fit its cap of {budget.cap}")


class Sizer:
    def __init__(self, job: Job, counter: TokenCounter) -> None:
        self.job = job
        self._counter = counter
        self._prompts: dict[object, Prompt | None] = {}
        self._cuts: list[frozenset[int]] | None = None
        self._uncut: list[Json] = []
        self._refusals: dict[Target, Failure] = {}
        self._unlimited: set[Target] = set()
        self.dropped_messages = 0
        self.too_small: set[Target] = set()

    def forget_prompts(self) -> None:
        """The job has changed what it sends."""
        self._prompts.clear()

    async def option(self, target: Target, *, best_count: bool = False) -> Option:
        if reason := self.job.why_unsuitable(target):
            return Option(target, unsuitable=reason)
        prompt, budget = self._prompt(target), self._budget(target)
        if target in self._refusals:
            option = Option(target, unsuitable="it found the prompt too large")
        elif prompt is None or budget is None:
            option = Option(target)
        else:
            count = await self._counter.count(prompt, target, None if best_count else budget)
            option = option_on(target, budget, count)
        (self.too_small.add if option.unsuitable else self.too_small.discard)(target)
        return option

    async def fit(self, target: Target) -> Fitted:
        """The request for the target that was picked, which may now be woken. Raises Failed."""
        job, engine = self.job, target.backend.engine
        if self._prompt(target) is None:
            return Fitted(job.body_for(target))
        if engine.window_needs_loading:
            await self._prepare(target)
        if isinstance(job, ChatJob) and job.is_resuming:
            await self._account_for_break(job, target)
        prompt, budget = self._prompt(target), self._budget(target)
        assert prompt is not None
        requested = self._requested(prompt, target)
        if target in self._unlimited:
            limit = None
        elif budget is None:
            limit = budget_on(target, requested, 0).wanted
        else:
            limit = budget.output_limit(await self._final_count(prompt, target, budget))
        return Fitted(with_limit(prompt.body, limit, engine.limit_field), prompt, requested, limit)

    def note_overflow(self, target: Target, failure: Failure, sent: Fitted | None) -> None:
        """Rule the target out, unless the output limit may have been all that it refused."""
        prompt, tokens = self._prompt(target), failure.prompt_tokens
        if prompt and tokens:
            self._counter.learn(prompt, target, tokens)
        budget = self._budget(target, failure.window)
        if (
            sent is not None
            and sent.limit is not None
            and target.backend.engine.refuses_long_output
            and (tokens is None or budget is None or budget.may_fit(Count.exactly(tokens)))
        ):
            self._unlimited.add(target)  # the real room is less than the limit, so it still holds
        else:
            self._refusals[target] = failure

    def refusal_numbers(self, target: Target) -> tuple[int, int]:
        failure, prompt = self._refusals.get(target), self._prompt(target)
        tokens = failure and failure.prompt_tokens
        tokens = tokens or (self._counter.best_guess(prompt, target) if prompt else 2)
        budget = self._budget(target, failure.window if failure else None)
        if (
            failure
            and not failure.prompt_tokens
            and budget
            and budget.may_fit(Count.exactly(tokens))
        ):
            tokens = budget.cap + 1  # the engine knows better than the estimate
        return budget.refusal_numbers(tokens) if budget else (tokens, tokens - 1)

    async def truncate(self, target: Target) -> bool:
        """Take the mildest cut not yet tried that leaves this target room for a reply."""
        job, refusal = self.job, self._refusals.get(target)
        budget = self._budget(target, refusal.window if refusal else None)
        if not isinstance(job, ChatJob) or budget is None:
            return False
        if self._cuts is None:
            self._uncut = job.messages
            self._cuts = cuts(job.messages, budget.cap, job.route.settings.context)
        if not self._cuts:
            return False
        roomy = replace(budget, wanted=budget.likely_output, min_output=budget.likely_output)
        first, last = 0, len(self._cuts) - 1
        while first < last:
            middle = (first + last) // 2
            self._apply(job, self._cuts[middle])
            count = await self._counter.count(job.prompt_for(target), target, roomy)
            first, last = (first, middle) if roomy.surely_fits(count) else (middle + 1, last)
        self._apply(job, self._cuts[first])
        del self._cuts[: first + 1]
        self._refusals.clear()
        self._unlimited.clear()
        return True

    def _apply(self, job: ChatJob, cut: frozenset[int]) -> None:
        job.messages = [message for n, message in enumerate(self._uncut) if n not in cut]
        self.dropped_messages = len(cut)
        self.forget_prompts()

    def _prompt(self, target: Target) -> Prompt | None:
        facts = target.facts
        dialect = (
            target.backend.engine,
            target.model,
            facts.can_think,
            facts.template_reads_effort,
        )
        if dialect not in self._prompts:
            self._prompts[dialect] = self.job.prompt_for(target)
        return self._prompts[dialect]

    @staticmethod
    def _requested(prompt: Prompt, target: Target) -> int | None:
        limit = requested_limit(prompt.body)
        by_default = None if prompt.is_chat else target.backend.engine.default_completion_limit
        return by_default if limit is None else limit

    def _budget(self, target: Target, told_window: int | None = None) -> Budget | None:
        prompt, cap = self._prompt(target), min(filter(None, (target.cap, told_window)), default=0)
        return budget_on(target, self._requested(prompt, target), cap) if prompt and cap else None

    async def _prepare(self, target: Target) -> None:
        try:
            async with asyncio.timeout(target.timeouts.first_token):
                await target.backend.prepare(target.model)
        except (TimeoutError, *PEER_ERRORS) as error:
            raise Failed(_side_call_failure(error, "load the model")) from None

    async def _final_count(self, prompt: Prompt, target: Target, budget: Budget) -> Count:
        backend, counter = target.backend, self._counter
        count = await counter.count(prompt, target, budget, picked=True)
        if backend.engine.cuts_long_prompts and not counter.is_proven_to_fit(
            prompt, target, budget
        ):
            try:
                async with asyncio.timeout(target.timeouts.first_token):
                    tokens = await backend.engine.rehearse(backend.peer, prompt.body)
            except (TimeoutError, *PEER_ERRORS) as error:
                raise Failed(_side_call_failure(error, "read the prompt")) from None
            counter.learn(prompt, target, tokens)
            count = Count.exactly(tokens)
        if not budget.may_fit(count):
            count = await counter.count(prompt, target, None, picked=True)
            message = "the prompt does not fit"
            raise Failed(
                Failure(Cause.OVERFLOW, message, 400, count.tokens if count.is_exact else None)
            )
        return count

    async def _account_for_break(self, job: ChatJob, target: Target) -> None:
        opening = Prompt(job.opening_body(target), job.route.settings.context, is_chat=True)
        before, after = [
            await self._counter.count(prompt, target, None, picked=True)
            for prompt in (opening, job.prompt_for(target))
        ]
        job.account_for_break(before.tokens, after.tokens if after.is_exact else None)
        self.forget_prompts()


def _side_call_failure(error: Exception, task: str) -> Failure:
    if isinstance(error, BadAnswer) and error.status != 200:
        return failure_from_response(error.status, error.body)
    if isinstance(error, TimeoutError):
        return Failure(Cause.TIMEOUT, f"it took too long to {task}")
    return Failure(Cause.BROKEN, f"it failed to {task}")
