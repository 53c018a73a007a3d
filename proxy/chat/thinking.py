"""How much thinking a request and its settings ask for, however that is spelt."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from proxy.config.model_settings import EFFORTS, ReasoningSettings
from proxy.config.values import ThinkingBudget
from proxy.core.jsonio import Json, as_object

# A budget this small breaks the closing marker in two, so it is taken as "off".
_SMALLEST_BUDGET = 2


@dataclass(frozen=True, slots=True)
class Thinking:
    off: bool = False
    effort: str | None = None
    budget: int | None = None  # tokens
    seconds: float | None = None
    # An engine that keeps the budget ends the thought with this. In mid-line it would derail.
    closing: str = "\n"

    @property
    def level(self) -> str | None:
        """The effort as it is sent. No open model knows `minimal`."""
        return "low" if self.effort == "minimal" else self.effort

    def within(self, budget: ThinkingBudget) -> "Thinking":
        tokens = min(
            (each for each in (self.budget, budget.tokens) if each is not None), default=None
        )
        if self.off or (tokens is not None and tokens < _SMALLEST_BUDGET):
            return OFF
        seconds = min(filter(None, (self.seconds, budget.seconds)), default=None)
        return replace(self, budget=tokens, seconds=seconds)

    def within_its_effort(self, budgets: Mapping[str, ThinkingBudget]) -> "Thinking":
        """A level that has no budget of its own gets that of the next higher one, if any."""
        if self.effort not in EFFORTS:
            return self
        listed = [level for level in EFFORTS[EFFORTS.index(self.effort) :] if level in budgets]
        return self.within(budgets[listed[0]]) if listed else self


OFF = Thinking(off=True)
AS_IT_LIKES = Thinking()
_BUDGET_FIELDS = ("reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget")
_THINKING_FIELDS = frozenset(
    (
        *("chat_template_kwargs", "reasoning", "thinking", "reasoning_effort", "enable_thinking"),
        *("think", *_BUDGET_FIELDS),
    )
)


def wanted_thinking(body: Json, settings: ReasoningSettings) -> Thinking:
    """The least thinking that the request or the settings ask for."""
    if _THINKING_FIELDS.isdisjoint(body) and settings.budget is None:
        return OFF if settings.thinking == "off" else AS_IT_LIKES
    template = as_object(body.get("chat_template_kwargs"))
    reasoning = as_object(body.get("reasoning"))
    thinking = as_object(body.get("thinking"))
    effort = body.get("reasoning_effort") or reasoning.get("effort")
    switches = (
        *(template.get("enable_thinking"), template.get("thinking")),
        *(body.get("enable_thinking"), body.get("think"), reasoning.get("enabled")),
    )
    if (
        settings.thinking == "off"
        or effort == "none"
        or thinking.get("type") == "disabled"
        or any(switch is False or switch == "false" for switch in switches)
    ):
        return OFF
    budgets = (
        *map(body.get, _BUDGET_FIELDS),
        *(reasoning.get("max_tokens"), thinking.get("budget_tokens")),
    )
    budget = min((b for b in budgets if type(b) is int and b >= 0), default=None)
    asked = Thinking(effort=effort if isinstance(effort, str) else None, budget=budget)
    wanted = asked.within(settings.budget or ThinkingBudget())
    return AS_IT_LIKES if wanted == AS_IT_LIKES else wanted


def asks_for_thinking(body: Json) -> bool:
    """Whether it switches thinking on, for a server whose default is off."""
    template = as_object(body.get("chat_template_kwargs"))
    return template.get("enable_thinking") is True or template.get("thinking") is True
