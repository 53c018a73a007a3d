"""One job measured against its targets: which can hold it, and with what output limit."""

import asyncio
from dataclasses import dataclass

from proxy.context.budget import Budget, Count, budget_for, with_limit
from proxy.context.counter import TokenCounter
from proxy.context.prompt import Prompt
from proxy.context.truncation import cuts
from proxy.engines.failures import Cause, Failure, failure_from_response
from proxy.engines.peer import PEER_ERRORS, BadAnswer
from proxy.fleet.catalog import Target
from proxy.jsonio import Json
from proxy.relay.job import Failed, Job
from proxy.routing.dispatcher import Option


@dataclass(slots=True)
class Fitted:
    body: Json
    prompt: Prompt | None = None
    requested: int | None = None
    limit: int | None = None


def budget_on(target: Target, wanted: int | None, cap: int) -> Budget:
    context = target.route.settings.context
    if context.max_output:
        wanted = context.max_output if wanted is None else min(wanted, context.max_output)
    return budget_for(cap, wanted, context.min_output, target.backend.shares_context)


def option_on(target: Target, budget: Budget, count: Count) -> Option:
    if budget.may_fit(count) or _may_grow(target, budget):
        return Option(target, None, budget.is_roomy(count), count.high + budget.likely_output)
    size = f"{count.tokens} tokens and {budget.least_room} for the reply"
    return Option(target, unsuitable=f"{size} do not fit its cap of {budget.cap}")


def _may_grow(target: Target, budget: Budget) -> bool:
    """The window of an unloaded Ollama model is only the one that it had last time."""
    stale = target.backend.engine.window_needs_loading and not target.facts.loaded
    return stale and budget.cap != target.configured_cap


def _requested(prompt: Prompt, target: Target) -> int | None:
    if prompt.is_chat or prompt.requested_limit is not None:
        return prompt.requested_limit
    return target.backend.engine.default_completion_limit


class Sizer:
    def __init__(self, job: Job, counter: TokenCounter) -> None:
        self.job = job
        self._counter = counter
        self._cuts: list[frozenset[int]] | None = None
        self._uncut: list[Json] = []
        self._refusals: dict[Target, Failure] = {}
        self._second_limits: dict[Target, int | None] = {}  # after it refused the first
        self.dropped_messages = 0
        self.too_small: set[Target] = set()

    def options_at_hand(self, targets: list[Target]) -> list[Option] | None:
        """The options, if it fits each beyond doubt and without counting, as most requests do."""
        options: list[Option] = []
        for target in targets:
            if options and target.is_twin_of((last := options[-1]).target):
                options.append(Option(target, None, last.roomy, last.tokens))
                continue
            prompt = self.job.prompt_for(target)
            if prompt is None or not target.cap:
                # The window may be known by the time that this request is admitted to a pool.
                options.append(Option(target, tokens=prompt.bounds.high if prompt else 0))
                continue
            budget = budget_on(target, _requested(prompt, target), target.cap)
            if not budget.is_ample_for(prompt.bounds):
                return None
            options.append(option_on(target, budget, prompt.bounds))
        return options

    async def option(self, target: Target, *, best_count: bool = False) -> Option:
        if reason := self.job.why_unsuitable(target):
            return Option(target, unsuitable=reason)
        if target in self._refusals:
            option = Option(target, unsuitable="it found the prompt too large")
        elif at_hand := self.options_at_hand([target]):
            (option,) = at_hand
        else:
            prompt, budget = self._prompt(target), self._budget(target)
            assert budget is not None
            count = await self._counter.count(prompt, target, None if best_count else budget)
            option = option_on(target, budget, count)
        (self.too_small.add if option.unsuitable else self.too_small.discard)(target)
        return option

    async def fit(self, target: Target) -> Fitted:
        """The request for the target that was picked, which may now be woken. Raises Failed."""
        job, engine = self.job, target.backend.engine
        if engine.window_needs_loading and job.prompt_for(target):
            await self._prepare(target)
        if job.is_continuing and (opening := job.prompt_before_break(target)):
            await self._account_for_break(opening, target)
        if (prompt := job.prompt_for(target)) is None:
            return Fitted(job.body_for(target))
        requested = _requested(prompt, target)
        budget = budget_on(target, requested, target.cap or 0)
        if target in self._second_limits:
            limit = self._second_limits[target]
        elif not target.cap:
            limit = budget.wanted
        elif budget.is_ample_for(prompt.bounds):
            limit = budget.output_limit(prompt.bounds)
        else:
            limit = budget.output_limit(await self._final_count(prompt, target, budget))
        return Fitted(with_limit(prompt.body, limit, engine.limit_field), prompt, requested, limit)

    def note_overflow(self, target: Target, failure: Failure, sent: Fitted | None) -> None:
        """Rule the target out, unless the output limit may have been all that it refused."""
        prompt, tokens = self.job.prompt_for(target), failure.prompt_tokens
        if prompt and tokens:
            self._counter.learn(prompt, target, tokens)
        budget = self._budget(target, failure.window)
        if (
            sent is not None
            and sent.limit is not None
            and target not in self._second_limits
            and target.backend.engine.refuses_long_output
            and (tokens is None or budget is None or budget.may_fit(Count.exactly(tokens)))
        ):
            # The real room is less than the limit, so none is needed. But a completion with no
            # limit gets only 16 tokens.
            room = budget.cap - tokens if budget and tokens else sent.limit // 2
            is_chat = prompt is None or prompt.is_chat
            self._second_limits[target] = None if is_chat else max(min(room, sent.limit), 1)
        else:
            self._refusals[target] = failure

    def refusal_numbers(self, target: Target) -> tuple[int, int]:
        failure, prompt = self._refusals.get(target), self.job.prompt_for(target)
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
        if budget is None:
            return False
        if self._cuts is None:
            self._uncut = job.messages
            self._cuts = cuts(job.messages, budget.cap, job.route.settings.context)
        if not self._cuts:
            return False
        roomy = budget_for(budget.cap, budget.likely_output, budget.likely_output, budget.shared)
        first, last = 0, len(self._cuts) - 1
        while first < last:
            middle = (first + last) // 2
            self._apply(self._cuts[middle])
            count = await self._counter.count(self._prompt(target), target, roomy)
            first, last = (first, middle) if roomy.surely_fits(count) else (middle + 1, last)
        self._apply(self._cuts[first])
        del self._cuts[: first + 1]
        self._refusals.clear()
        self._second_limits.clear()
        return True

    def _apply(self, cut: frozenset[int]) -> None:
        self.job.shorten([message for n, message in enumerate(self._uncut) if n not in cut])
        self.dropped_messages = len(cut)

    def _prompt(self, target: Target) -> Prompt:
        prompt = self.job.prompt_for(target)
        assert prompt is not None
        return prompt

    def _budget(self, target: Target, told_window: int | None = None) -> Budget | None:
        prompt, cap = (
            self.job.prompt_for(target),
            min(filter(None, (target.cap, told_window)), default=0),
        )
        return budget_on(target, _requested(prompt, target), cap) if prompt and cap else None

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
            if tokens:
                counter.learn(prompt, target, tokens)
                count = Count.exactly(tokens)
        if not budget.may_fit(count):
            count = await counter.count(prompt, target, None, picked=True)
            message = "the prompt does not fit"
            raise Failed(
                Failure(Cause.OVERFLOW, message, 400, count.tokens if count.is_exact else None)
            )
        return count

    async def _account_for_break(self, opening: Prompt, target: Target) -> None:
        before, after = [
            await self._counter.count(prompt, target, None, picked=True)
            for prompt in (opening, self._prompt(target))
        ]
        self.job.account_for_break(before.tokens, after.tokens if after.is_exact else None)


def _side_call_failure(error: Exception, task: str) -> Failure:
    if isinstance(error, BadAnswer) and error.status != 200:
        return failure_from_response(error.status, error.body)
    if isinstance(error, TimeoutError):
        return Failure(Cause.TIMEOUT, f"it took too long to {task}")
    return Failure(Cause.BROKEN, f"it failed to {task}")
