"""Where a request would go right now, and why not elsewhere."""

import math
from functools import partial

from proxy.chat.prefixes import Prefixes
from proxy.context.prompt import TokenCount, budget_for
from proxy.core.jsonio import Json
from proxy.fleet.catalog import Catalog, Model, Target
from proxy.relay.draft import need_with
from proxy.scheduling.balancer import RankedTargets
from proxy.scheduling.claim import Claim, Need
from proxy.scheduling.scheduler import Scheduler
from proxy.scheduling.wait import Wait


def _need(model: Model, tokens: int, target: Target) -> Need:
    budget = budget_for(target.cap or 0, None, model.settings.context, target.shares_context)
    return need_with(target, budget, TokenCount.exactly(tokens)) if target.cap else Need()


def _prediction(ranked: RankedTargets, position: int) -> Json | None:
    """Returns None if none of the model's backends is measured, or this one cannot be awaited."""
    prediction = ranked.on(position)
    stats = ranked.forecast.target_stats[position]
    if ranked.forecast.model_stats.rates is None or sum(prediction) == math.inf:
        return None
    parts = {f"{name}_seconds": round(part, 3) for name, part in prediction._asdict().items()}
    return {"seconds": round(sum(prediction), 3), **parts, "measured": stats.speeds.is_measured}


def explain(scheduler: Scheduler, catalog: Catalog, asked: Model, tokens: int) -> Json:
    rows = []
    now = scheduler.now()
    verdict = "refuse"
    picked = None
    for model in (asked, *asked.fallbacks):
        prefixes = Prefixes(round(tokens / scheduler.stats_of(model).tokens_per_byte.value))
        need_on = partial(_need, model, tokens)
        claim = Claim(catalog, model, need_on, lambda _: None, Wait(now), now, prefixes=prefixes)
        ranked, pick = scheduler.preview(claim)
        for position, target in enumerate(model.targets):
            reason = pick.reasons.get(position)
            if reason is None and verdict != "refuse":
                reason = "it is a fallback that is not needed"
            slots, in_flight = target.occupancy
            rows.append(
                {
                    "model": model.name,
                    "backend": target.backend.name,
                    "upstream_model": target.upstream_name,
                    "cap": target.cap,
                    "in_flight": in_flight,
                    "slots": slots,
                    "reason": reason,
                    "obstacle": target.obstacle or None,
                    "prediction": _prediction(ranked, position),
                }
            )
        if verdict == "refuse" and pick.position is not None:
            verdict = "send"
            picked = model.targets[pick.position].backend.name
        elif verdict == "refuse" and pick.can_wait:
            verdict = "wait"
    return {
        "model": asked.name,
        "strategy": asked.settings.strategy,
        "tokens": tokens,
        "verdict": verdict,
        "backend": picked,
        "candidates": rows,
    }
