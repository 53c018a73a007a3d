"""A draft against a target's window: whether it fits, with what output limit, and what to cut.

What a target has refused is read from the request's earlier attempts.
"""

import asyncio

from proxy.chat.history import without_empty_tail
from proxy.context.budget import Budget, Count
from proxy.context.counter import TokenCounter
from proxy.context.truncation import cuts
from proxy.core.errors import ApiError, overflow, overflow_as_told
from proxy.engines.failures import Cause, Failed, Failure
from proxy.fleet.catalog import Target
from proxy.relay.draft import Draft, Sizing
from proxy.relay.record import Action, Attempt
from proxy.scheduling.waiter import Need

_MORE_THAN_ANY_POOL = 1 << 40


def _is_overflow(attempt: Attempt) -> bool:
    """One in mid-reply is a break like any other."""
    is_refusal = attempt.step.action is Action.BEGIN and not attempt.has_output
    return is_refusal and attempt.failure is not None and attempt.failure.cause is Cause.OVERFLOW


def rules_out_its_target(attempt: Attempt) -> bool:
    if attempt.failure is None or attempt.backend_returns or _is_overflow(attempt):
        return False
    return attempt.failure.cause is not Cause.POOL_FULL


def _overflows(draft: Draft, target: Target, attempts: list[Attempt]) -> list[Attempt]:
    same = (a for a in attempts if a.target.key == target.key and a.dropped == draft.dropped)
    return list(filter(_is_overflow, same))


def _budget_as_told(draft: Draft, target: Target, refusal: Failure | None) -> Budget | None:
    """An engine's refusal can name a window that is smaller than the known one."""
    sizing = draft.sizing_on(target)
    cap = min(filter(None, (target.cap, refusal.window if refusal else None)), default=0)
    return sizing.budget.with_cap(cap) if sizing and cap else None


def _refusal(draft: Draft, target: Target, attempts: list[Attempt]) -> Failure | None:
    """The target's own overflow error, unless the output limit may be all that it refused."""
    if not (overflows := _overflows(draft, target, attempts)):
        return None
    failure = overflows[-1].failure
    if len(overflows) == 1 and overflows[0].limit is not None and target.engine.refuses_long_output:
        budget, tokens = _budget_as_told(draft, target, failure), failure and failure.prompt_tokens
        if not tokens or not budget or budget.may_fit(Count.exactly(tokens)):
            return None
    return failure


def need_with(target: Target, budget: Budget, count: Count) -> Need:
    # The window of an unloaded Ollama model is only the one that it had last time.
    may_grow = target.engine.window_needs_loading and not target.facts.loaded
    if budget.may_fit(count) or (may_grow and budget.cap != target.configured_cap):
        return Need(None, budget.is_roomy(count), count.high + budget.likely_output)
    size = f"{count.tokens} tokens and {budget.least_room} for the reply"
    return Need(f"{size} do not fit its cap of {budget.cap}", too_small=True)


def need_on(draft: Draft, attempts: list[Attempt], target: Target) -> Need:
    """By the counts made so far."""
    if attempts:
        if any(a.target.key == target.key and rules_out_its_target(a) for a in attempts):
            return Need("it failed this request")
        if not draft.can_go_to(target):
            return Need("it cannot continue this reply")
        if _refusal(draft, target, attempts):
            return Need("it found the prompt too large", too_small=True)
    if (sizing := draft.sizing_on(target)) is None:
        return Need()
    prompt = sizing.prompt
    count = prompt.bounds if sizing.is_ample else prompt.best_count(target.vocabulary)
    need = need_with(target, sizing.budget, count) if target.cap else Need(tokens=count.high)
    if attempts and any(a.failure and a.failure.cause is Cause.POOL_FULL for a in attempts):
        return need._replace(tokens=_MORE_THAN_ANY_POOL)
    return need


async def count_for_targets(draft: Draft, counter: TokenCounter, *, best: bool) -> None:
    """Count as far as it takes to tell which targets hold it, or as well as can be."""
    for target in draft.model.unlike_targets:
        if draft.can_go_to(target) and (sizing := draft.sizing_on(target)) and not sizing.is_ample:
            break
    else:
        return
    # Those that can count go first, so that the others can share the result.
    targets = sorted(draft.model.targets, key=lambda t: not (t.backend.enabled and t.facts.loaded))
    for target in filter(draft.can_go_to, targets):
        if (sizing := draft.sizing_on(target)) and not sizing.is_ample:
            await counter.count(sizing.prompt, target, None if best else sizing.budget)


async def output_limit(
    draft: Draft, sizing: Sizing, target: Target, attempts: list[Attempt], counter: TokenCounter
) -> int | None:
    """For the target that was picked, which may now be woken to count. Raises Failed."""
    prompt, _, budget, is_ample = sizing
    if len(attempts) > 1 and (overflows := _overflows(draft, target, attempts)):
        # The real room is less than the limit that it refused, so a chat needs none. But a
        # completion with no limit gets only 16 tokens.
        failure, refused = overflows[0].failure, overflows[0].limit or 0
        told, tokens = _budget_as_told(draft, target, failure), failure and failure.prompt_tokens
        room = told.cap - tokens if told and tokens else refused // 2
        return None if prompt.is_chat else max(min(room, refused), 1)
    if is_ample:
        return budget.output_limit(prompt.bounds) if target.cap else budget.wanted
    count = await counter.count(prompt, target, budget, picked=True)
    if target.engine.cuts_long_prompts and not counter.is_proven_to_fit(prompt, target, budget):
        count = await counter.rehearse(prompt, target) or count
    if not budget.may_fit(count):
        count = await counter.count(prompt, target, None, picked=True)
        tokens = count.tokens if count.is_exact else None
        raise Failed(Failure(Cause.OVERFLOW, "the prompt does not fit", 400, tokens))
    return budget.output_limit(count)


async def truncated(
    draft: Draft, target: Target, attempts: list[Attempt], counter: TokenCounter
) -> Draft | None:
    """With the mildest further cut that leaves this target room for a reply."""
    budget = _budget_as_told(draft, target, _refusal(draft, target, attempts))
    if budget is None or not draft.messages:
        return None
    whole, settings = without_empty_tail(draft.body), draft.model.settings.context
    every_cut = await asyncio.to_thread(cuts, whole, budget.cap, settings)
    if not (untried := [cut for cut in every_cut if cut > draft.dropped]):
        return None
    roomy = Budget(budget.cap, budget.likely_output, budget.likely_output, budget.shared)
    # From the severe end and in growing strides, so that little more than a window is counted.
    first, last, stride = 0, len(untried) - 1, 2
    while first < last:
        middle = max((first + last) // 2, last - stride)
        sizing = draft.without(untried[middle]).sizing_on(target)
        assert sizing is not None
        count = await counter.count(sizing.prompt, target, roomy)
        first, last = (first, middle) if roomy.surely_fits(count) else (middle + 1, last)
        stride *= 2
    return draft.without(untried[first])


def overflow_error(drafts: list[Draft], attempts: list[Attempt], counter: TokenCounter) -> ApiError:
    """With the numbers of the largest window. Where none is known, none is made up."""
    numbers, told = [], ""
    for draft in drafts:
        for target in draft.model.targets:
            refusal, sizing = _refusal(draft, target, attempts), draft.sizing_on(target)
            budget = _budget_as_told(draft, target, refusal)
            tokens = refusal.prompt_tokens if refusal else None
            if sizing and budget:
                if not tokens:
                    tokens = counter.best_guess(sizing.prompt, target)
                    if refusal and budget.may_fit(Count.exactly(tokens)):
                        tokens = budget.cap + 1  # the engine knows better than the estimate
                numbers.append(budget.refusal_numbers(tokens))
            elif refusal and tokens and refusal.window and tokens > refusal.window:
                numbers.append((tokens, refusal.window))
            elif refusal:
                told = refusal.message
    return overflow(*max(numbers, key=lambda pair: pair[1])) if numbers else overflow_as_told(told)
