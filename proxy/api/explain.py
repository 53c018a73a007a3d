"""Where a request would go right now, and why not elsewhere."""

from proxy.config.schema import ANONYMOUS
from proxy.context.budget import Count
from proxy.fleet.catalog import Route, Target
from proxy.jsonio import Json
from proxy.relay.sizing import budget_on, option_on
from proxy.routing.dispatcher import Dispatcher, Option, Ticket


def _option(target: Target, tokens: int) -> Option:
    if not target.cap:
        return Option(target)
    return option_on(target, budget_on(target, None, target.cap), Count.exactly(tokens))


def explain(dispatcher: Dispatcher, asked: Route, tokens: int) -> Json:
    rows = []
    verdict, picked = "refuse", None
    for route in (asked, *asked.fallbacks):
        options = [_option(target, tokens) for target in route.targets]
        decision = dispatcher.decide(Ticket(route, options, ANONYMOUS))
        for position, target in enumerate(route.targets):
            reason = decision.reasons.get(position)
            if reason is None and verdict != "refuse":
                reason = "it is a fallback that is not needed"
            rows.append(
                {
                    "model": route.name,
                    "backend": target.backend.name,
                    "upstream_model": target.model,
                    "cap": target.cap,
                    "in_flight": target.backend.in_flight,
                    "slots": target.backend.slots,
                    "reason": reason,
                }
            )
        if verdict == "refuse" and decision.pick is not None:
            verdict, picked = "send", route.targets[decision.pick].backend.name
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
