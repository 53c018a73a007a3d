"""When a prompt fits no target: cutting it, or the error that says by how much."""

import asyncio

from proxy.chat.history import without_empty_tail
from proxy.context.counter import TokenCounter
from proxy.context.prompt import Budget, TokenCount
from proxy.context.truncation import cuts
from proxy.core.errors import ApiError, overflow, overflow_as_told
from proxy.fleet.catalog import Target
from proxy.relay.draft import Draft, PromptFit
from proxy.relay.record import Attempt


async def truncated(
    draft: Draft, target: Target, attempts: list[Attempt], counter: TokenCounter
) -> Draft | None:
    """Gives the draft with the mildest further cut that leaves this target room for a reply."""
    budget = draft.budget_as_told(target, draft.refusal_by(target, attempts))
    if budget is None or not draft.terms.messages:
        return None
    whole = without_empty_tail(draft.terms.body)
    settings = draft.model.settings.context
    every_cut = await asyncio.to_thread(cuts, whole, budget.cap, settings)
    if not (untried := [cut for cut in every_cut if cut > draft.dropped]):
        return None
    roomy = Budget(budget.cap, budget.likely_output, budget.likely_output, budget.shared)
    # It searches from the severe end in growing strides, so that little more than a window is
    # counted.
    first = 0
    last = len(untried) - 1
    stride = 2
    while first < last:
        middle = max((first + last) // 2, last - stride)
        fit = await asyncio.to_thread(_sizing_without, untried[middle], draft, target)
        assert fit is not None
        count = await counter.count(fit.prompt, target, roomy)
        first, last = (first, middle) if roomy.surely_fits(count) else (middle + 1, last)
        stride *= 2
    return await asyncio.to_thread(draft.without, untried[first])


def _sizing_without(dropped: int, draft: Draft, target: Target) -> PromptFit | None:
    return draft.without(dropped).fit_on(target)


def overflow_error(drafts: list[Draft], attempts: list[Attempt], counter: TokenCounter) -> ApiError:
    """The error has the numbers of the largest window. Where none is known, none is made up."""
    numbers = []
    told = ""
    for draft in drafts:
        for target in (each for each in draft.model.targets if not draft.lack_on(each)):
            refusal = draft.refusal_by(target, attempts)
            fit = draft.fit_on(target)
            budget = draft.budget_as_told(target, refusal)
            tokens = refusal.prompt_tokens if refusal else None
            if fit and budget:
                if not tokens:
                    tokens = counter.best_guess(fit.prompt, target)
                    if refusal and budget.may_fit(TokenCount.exactly(tokens)):
                        tokens = budget.cap + 1  # The engine knows better than the estimate.
                numbers.append(budget.refusal_numbers(tokens))
            elif refusal and tokens and refusal.window and tokens > refusal.window:
                numbers.append((tokens, refusal.window))
            elif refusal:
                told = refusal.message
    return overflow(*max(numbers, key=lambda pair: pair[1])) if numbers else overflow_as_told(told)
