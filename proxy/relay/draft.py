"""A request as one model takes it at one step: the body for each target, and the room it has."""

from typing import NamedTuple

from proxy.chat.choice import Treatment
from proxy.chat.history import is_continuation, rewrite_history, without_empty_tail
from proxy.chat.request import Kind, Request
from proxy.chat.wishes import AS_IT_LIKES, OFF, asks_for_json, declared_tools, wanted_thinking
from proxy.config.schema import ModelSettings, merged
from proxy.config.values import LIMIT_FIELDS
from proxy.context.budget import Budget, budget_for, requested_limit, with_limit
from proxy.context.prompt import Prompt
from proxy.context.truncation import shortened
from proxy.core.jsonio import Json, as_object, positive_int
from proxy.fleet.catalog import Model, Target
from proxy.relay.record import Action, Step

# What Turnout checks or sets. Go's servers would take `Model` for `model`, and the last one wins.
_CHECKED_FIELDS = frozenset(("model", "messages", "prompt", "stream", *LIMIT_FIELDS))


class Sizing(NamedTuple):
    prompt: Prompt
    requested: int | None  # the output limit
    budget: Budget  # its cap is 0 where the window is unknown
    is_ample: bool  # it fits beyond doubt and without counting, as most prompts do


class Draft:
    def __init__(self, request: Request, model: Model, step: Step, dropped: int = 0) -> None:
        self.request = request
        self.model = model
        self.step = step
        self.dropped = dropped  # how many of its oldest messages are left out
        self.body = _with_parameters(request.body, model.settings)
        self.reasoning = request.reasoning_on(model.settings)
        self.thinking = wanted_thinking(self.body, self.reasoning)
        self.messages: list[Json] = []
        if request.kind is Kind.CHAT:
            self.messages = without_empty_tail(self.body)
            self.messages = shortened(self.messages, dropped) if dropped else self.messages
        self._prompts: dict[object, Prompt] = {}
        self._sizings: dict[object, Sizing] = {}

    def at(self, step: Step) -> "Draft":
        return Draft(self.request, self.model, step, self.dropped)

    def without(self, dropped: int) -> "Draft":
        return Draft(self.request, self.model, self.step, dropped)

    @property
    def choices_asked(self) -> int:
        return positive_int(self.body.get("n")) or 1

    @property
    def output_limit(self) -> int | None:
        limits = (requested_limit(self.body), self.model.settings.context.max_output)
        return min((limit for limit in limits if limit is not None), default=None)

    def treatment(self) -> Treatment:
        settings, body = self.reasoning, self.body
        opened = settings.opened and not self.thinking.off and not is_continuation(self.messages)
        return Treatment(
            settings.mode, settings.markers, opened, declared_tools(body), asks_for_json(body)
        )

    def can_go_to(self, target: Target) -> bool:
        if self.step.action is not Action.RESUME or self.step.partial is None:
            return True
        engine, wish = target.engine, self.model.settings.resume
        still_thinking = self.step.partial.still_thinking
        able = engine.continues_thinking if still_thinking else engine.continues_answers
        return able and (engine.resumes_by_default if wish is None else wish)

    def body_for(self, target: Target) -> Json:
        engine, step, kind = target.engine, self.step, self.request.kind
        body = {**self.body, "model": target.upstream_name}
        if self.request.streamed:  # usage is always asked for, and passed on only if wanted
            body["stream_options"] = as_object(body.get("stream_options")) | engine.stream_options
        elif kind is Kind.CHAT:
            body.pop("stream", None)
        if kind is not Kind.CHAT:
            return body
        body["messages"] = rewrite_history(self.messages, self.reasoning, engine.history_field)
        if (thinking := self.thinking if step.thinks else OFF) is not AS_IT_LIKES:
            engine.apply_thinking(body, thinking, target.facts)
        if step.rescued is not None:
            body.pop("n", None)
        if step.action is Action.RESUME:
            limit = self.output_limit
            body = with_limit(body, None if limit is None else max(limit - step.spent, 1), None)
        return engine.continuation(body, step.partial) if step.partial else body

    def sizing_on(self, target: Target) -> Sizing | None:
        """None if this kind of request has no prompt to fit."""
        sizing = self._sizings.get(target.shape)
        if sizing is None and self.request.kind in (Kind.CHAT, Kind.COMPLETION):
            context, is_chat = self.model.settings.context, self.request.kind is Kind.CHAT
            prompt = self._prompts.get(target.dialect)
            if prompt is None:
                prompt = Prompt(self.body_for(target), context, is_chat=is_chat)
                self._prompts[target.dialect] = prompt
            requested = prompt.requested_limit
            if requested is None and not is_chat:
                requested = target.engine.default_completion_limit
            budget = budget_for(target.cap or 0, requested, context, target.shares_context)
            is_ample = not target.cap or budget.is_ample_for(prompt.bounds)
            sizing = self._sizings[target.shape] = Sizing(prompt, requested, budget, is_ample)
        return sizing


def _with_parameters(body: Json, settings: ModelSettings) -> Json:
    """Apply `defaults` and `overrides`. The spellings of the output limit are one parameter."""
    defaults, overrides = settings.defaults, settings.overrides
    if (names := "".join(body)) != names.casefold():
        checked = _CHECKED_FIELDS.union(overrides)
        body = {k: v for k, v in body.items() if k in checked or k.casefold() not in checked}
    if defaults:
        if any(body.get(name) is not None for name in LIMIT_FIELDS):
            defaults = with_limit(defaults, None, None)
        given = {k: v for k, v in body.items() if v is not None or k not in defaults}
        body = merged(defaults, given)
    if overrides:
        if any(name in overrides for name in LIMIT_FIELDS):
            body = with_limit(body, None, None)
        body = _without_nulls(merged(body, overrides), overrides)
    return body


def _without_nulls(body: Json, overrides: Json) -> Json:
    """Remove what `overrides` sets to null, at any depth."""
    kept = {}
    for key, value in body.items():
        override = overrides.get(key, {})
        if isinstance(override, dict) and override and isinstance(value, dict):
            kept[key] = _without_nulls(value, override)
        elif override is not None:
            kept[key] = value
    return kept
