"""Where a request would go right now, and why not elsewhere."""

from functools import partial

from proxy.context.prompt import Count, budget_for
from proxy.core.jsonio import Json
from proxy.fleet.catalog import Model, Target
from proxy.relay.draft import need_with
from proxy.scheduling.scheduler import Scheduler
from proxy.scheduling.waiter import Claim, Need


def _need(model: Model, tokens: int, target: Target) -> Need:
    budget = budget_for(target.cap or 0, None, model.settings.context, target.shares_context)
    return need_with(target, budget, Count.exactly(tokens)) if target.cap else Need()


def explain(scheduler: Scheduler, asked: Model, tokens: int) -> Json:
    rows = []
    verdict, picked = "refuse", None
    for model in (asked, *asked.fallbacks):
        decision = scheduler.preview(Claim(model, partial(_need, model, tokens), lambda _: None))
        for position, target in enumerate(model.targets):
            reason = decision.reasons.get(position)
            if reason is None and verdict != "refuse":
                reason = "it is a fallback that is not needed"
            rows.append(
                {
                    "model": model.name,
                    "backend": target.backend.name,
                    "upstream_model": target.upstream_name,
                    "cap": target.cap,
                    "in_flight": target.backend.in_flight,
                    "slots": target.backend.slots,
                    "reason": reason,
                }
            )
        if verdict == "refuse" and decision.pick is not None:
            verdict, picked = "send", model.targets[decision.pick].backend.name
        elif verdict == "refuse" and decision.can_wait:
            verdict = "wait"
    return {
        "model": asked.name,
        "strategy": asked.settings.strategy,
        "tokens": tokens,
        "verdict": verdict,
        "backend": picked,
        "candidates": rows,
    }
