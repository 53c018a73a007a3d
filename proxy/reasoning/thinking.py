"""How much thinking a request wants, however it spells that."""

from dataclasses import dataclass

from proxy.config.schema import ReasoningSettings
from proxy.jsonio import Json, as_object

# A budget this small breaks the closing marker in two, so it is taken as "off".
_SMALLEST_BUDGET = 2


@dataclass(frozen=True, slots=True)
class Thinking:
    off: bool = False
    effort: str | None = None
    budget: int | None = None

    @property
    def common_effort(self) -> str | None:
        """The nearest of low, medium and high, which every engine with levels accepts."""
        return {"minimal": "low", "xhigh": "high", "max": "high"}.get(
            self.effort or "", self.effort
        )


OFF = Thinking(off=True)
AS_IT_LIKES = Thinking()
_FIELDS = frozenset(
    (
        *("chat_template_kwargs", "reasoning", "thinking", "reasoning_effort", "enable_thinking"),
        *("think", "thinking_budget_tokens", "thinking_token_budget"),
    )
)


def wanted_thinking(body: Json, settings: ReasoningSettings) -> Thinking:
    """The least thinking that the request or the settings ask for."""
    if _FIELDS.isdisjoint(body) and settings.budget is None:
        return OFF if settings.thinking == "off" else AS_IT_LIKES
    template = as_object(body.get("chat_template_kwargs"))
    reasoning = as_object(body.get("reasoning"))
    thinking = as_object(body.get("thinking"))
    effort = body.get("reasoning_effort") or reasoning.get("effort")
    switches = (
        *(template.get("enable_thinking"), template.get("thinking")),
        *(body.get("enable_thinking"), body.get("think"), reasoning.get("enabled")),
    )
    budgets = (
        *(settings.budget, body.get("thinking_budget_tokens"), body.get("thinking_token_budget")),
        *(reasoning.get("max_tokens"), thinking.get("budget_tokens")),
    )
    budget = min((b for b in budgets if type(b) is int and b >= 0), default=None)
    if (
        settings.thinking == "off"
        or effort == "none"
        or thinking.get("type") == "disabled"
        or any(switch is False or switch == "false" for switch in switches)
        or (budget is not None and budget < _SMALLEST_BUDGET)
    ):
        return OFF
    effort = effort if isinstance(effort, str) else None
    return Thinking(effort=effort, budget=budget) if effort or budget else AS_IT_LIKES
