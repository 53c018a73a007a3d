"""What a request and a model's settings together ask for, whichever attempt is made."""

import math
from dataclasses import replace
from typing import cast

from proxy.chat.history import has_soft_switch, is_continuation, reasoning_in, without_empty_tail
from proxy.chat.reply_options import ReplyOptions
from proxy.chat.request import (
    Kind,
    Request,
    asks_for_json,
    can_be_streamed,
    choices_in,
    declared_tools,
    requires_a_call,
    thought_reaches_content,
)
from proxy.chat.rescue import closing
from proxy.chat.templates.facts import Situation
from proxy.chat.thinking import AS_IT_LIKES, Thinking, asks_for_thinking, wanted_thinking
from proxy.config.model_settings import MODES, Mode, ModelSettings
from proxy.config.repair_names import Repair
from proxy.config.section import merged
from proxy.config.values import LIMIT_FIELDS, ThinkingBudget
from proxy.context.prompt import (
    lower_limit,
    requested_limit,
    with_limit,
)
from proxy.context.truncation import shortened
from proxy.core.jsonio import Json
from proxy.engines.base import Partial
from proxy.fleet.catalog import Target

# Turnout checks or sets these. Go's servers take `Model` for `model`, and the last one wins.
_CHECKED_FIELDS = frozenset(("model", "messages", "prompt", "stream", *LIMIT_FIELDS))
# A smaller output limit marks a probe or a benchmark, which wants no answer.
_SMALLEST_REAL_LIMIT = 16
_NO_CHECKS = frozenset[Repair]()


class Terms:
    """The body with the model's parameters applied, and what follows from that for the reply."""

    def __init__(self, request: Request, settings: ModelSettings, dropped: int) -> None:
        self._request = request
        self._settings = settings
        self.body = _with_parameters(request.body, settings)
        self.reasoning = request.reasoning_on(settings)
        self._thinking = wanted_thinking(self.body, self.reasoning)
        self.repairs = settings.repair
        self.keeps_loops = settings.loops == "keep"
        if wishes := request.wishes:
            self.repairs = self.repairs.difference(wishes.repairs_off)
            self.keeps_loops |= wishes.keeps_loops
            if wishes.budget_tokens or wishes.budget_seconds:
                budget = ThinkingBudget(wishes.budget_tokens, wishes.budget_seconds)
                self._thinking = self._thinking.within(budget)
        self._requested_limit = requested_limit(self.body)
        self.messages: list[Json] = []
        self.handed_over: Partial | None = None
        if request.kind is Kind.CHAT:
            self.messages = without_empty_tail(self.body)
            self.messages = shortened(self.messages, dropped) if dropped else self.messages
            self.handed_over = _handed_over(self.messages) if wishes and wishes.resumes else None

    @property
    def choices_asked(self) -> int:
        return choices_in(self.body)

    @property
    def highest_limit(self) -> int | None:
        return lower_limit(self._requested_limit, self._settings.context.max_output)

    def mode_on(self, target: Target) -> Mode:
        """Another Turnout's own mode holds unless one is set here."""
        offer = None if "mode" in self.reasoning.model_fields_set else target.offer
        if offer and offer.reasoning_mode in MODES:
            return cast(Mode, offer.reasoning_mode)
        return self.reasoning.mode

    def reply_options(self, target: Target) -> ReplyOptions:
        settings = self.reasoning
        if target.engine.is_turnout:  # It has mended the reply, which is only presented here.
            markers = settings.markers if "markers" in settings.model_fields_set else ()
            return ReplyOptions(
                mode=self.mode_on(target),
                markers=markers,
                on_empty="keep",
                wants_json=asks_for_json(self.body),
                may_be_blank=is_continuation(self.messages),
                resumes=self.handed_over is not None,
                is_mended=True,
                repairs=_NO_CHECKS,
            )
        body = self.body
        tools = declared_tools(body)
        return ReplyOptions(
            mode=settings.mode,
            markers=settings.markers,
            on_empty=settings.on_empty,
            may_follow_up=settings.on_empty == "auto" and self._may_ask_again,
            tools=tools,
            call_checks=self._call_checks() if tools else _NO_CHECKS,
            wants_json=asks_for_json(body),
            may_be_blank=is_continuation(self.messages),
            resumes=self.handed_over is not None,
            stops_loops=self.stops_loops,
            repairs=self.repairs,
        )

    def _call_checks(self) -> frozenset[Repair]:
        checks = {Repair.ARGUMENT_TYPES}
        if self._may_ask_again and not is_continuation(self.messages):
            checks.add(Repair.INVALID_CALL)
            checks.update([Repair.REQUIRED_CALL] * requires_a_call(self.body))
        return self.repairs & checks

    @property
    def _may_ask_again(self) -> bool:
        limit = self._requested_limit
        return (
            self.reasoning.mode != "raw"
            and not self.body.get("ignore_eos")
            and (limit is None or limit >= _SMALLEST_REAL_LIMIT)
        )

    def thinking_on(self, target: Target) -> Thinking:
        thinking = self._thinking
        if thinking.effort and not target.template.reads_effort:
            thinking = thinking.within_its_effort(self.reasoning.efforts)
        if thinking.budget and self.reasoning.mode != "raw":
            last_line = closing(has_tools=bool(declared_tools(self.body)), is_over_budget=True)
            return replace(thinking, closing=last_line)
        return thinking

    def may_stop_thinking_on(self, target: Target) -> bool:
        """Whether there is a budget that Turnout may have to keep by itself."""
        if self._thinking is AS_IT_LIKES or self._request.kind is not Kind.CHAT:
            return False
        if target.engine.is_turnout:
            return False
        thinking = self.thinking_on(target)
        can_run_out = thinking.budget and thinking.budget < (self.highest_limit or math.inf)
        is_seen = self._request.streamed or can_be_streamed(self.body)
        return bool(thinking.seconds or can_run_out) and is_seen and self._may_ask_again

    def is_opened_on(self, target: Target) -> bool:
        """Whether the reply's content begins inside a thought, with no opening marker."""
        if is_continuation(self.messages):
            return False
        is_off = self.thinking_on(target).off
        if (given := self.reasoning.opened) is not None:
            return given and not is_off
        if target.template.is_examined:
            switch = False if is_off else asks_for_thinking(self.body) or None
            situation = Situation(switch, after_a_result=self.messages[-1]["role"] == "tool")
            opens = target.template.opens_thought(situation, self.reasoning.markers)
        else:
            opens = target.replies.begins_in_thought and not is_off
        return (
            opens
            and thought_reaches_content(self.body, usually=not target.replies.splits_reasoning)
            and not has_soft_switch(self.messages)
        )

    @property
    def stops_loops(self) -> bool:
        """A benchmark that forbids the end of the text expects repeats."""
        return (
            self._request.streamed
            and not self.keeps_loops
            and self.reasoning.mode != "raw"
            and not (self.body.get("ignore_eos") or self.body.get("min_tokens"))
        )


def _handed_over(messages: list[Json]) -> Partial | None:
    """Returns the reply so far, which a Turnout in front has had break off elsewhere."""
    answer = messages[-1].get("content")
    if len(messages) < 2 or not is_continuation(messages) or not isinstance(answer, str):
        return None
    return Partial(reasoning_in(messages[-1]), answer, still_thinking=not answer)


def _with_parameters(body: Json, settings: ModelSettings) -> Json:
    """Apply `defaults` and `overrides`. The spellings of the output limit are one parameter."""
    defaults = settings.defaults
    overrides = settings.overrides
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
