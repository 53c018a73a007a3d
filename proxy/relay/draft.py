"""A request as one model takes it at one step: the body for each target, and whether it fits.

What a target has refused is read from the request's earlier attempts.
"""

from copy import copy
from dataclasses import replace
from typing import NamedTuple

from proxy.chat import hosted_tools, media
from proxy.chat.history import rewrite_history
from proxy.chat.repairs.content import images_after_results
from proxy.chat.repairs.table import Quirks, mended
from proxy.chat.request import (
    Kind,
    Request,
)
from proxy.chat.thinking import AS_IT_LIKES, OFF
from proxy.config.capabilities import Capability
from proxy.config.repair_names import Repair
from proxy.context.counter import TokenCounter
from proxy.context.prompt import (
    Budget,
    Prompt,
    TokenCount,
    budget_for,
    with_limit,
)
from proxy.core.jsonio import Json, as_object
from proxy.engines.failures import Cause, Failed, Failure
from proxy.engines.ignored_fields import first_ignored
from proxy.fleet.catalog import Model, Target
from proxy.relay.cache_privacy import salt_for
from proxy.relay.capabilities import why_unsuitable
from proxy.relay.record import Action, Attempt, Step
from proxy.relay.refusals import COMES_BACK
from proxy.relay.terms import Terms
from proxy.scheduling.claim import Need

_MESSAGES_MENDED_AT_ONCE = 300  # Mending this many takes a few milliseconds.
_MORE_THAN_ANY_POOL = 1 << 40
WRITING = (Kind.CHAT, Kind.COMPLETION)
_COMPLETION = (Capability.COMPLETION,)
_OF_MEDIA = frozenset((Capability.VISION, Capability.AUDIO))


class PromptFit(NamedTuple):
    prompt: Prompt
    requested: int | None  # the output limit
    budget: Budget  # Its cap is 0 where the window is unknown.
    is_ample: bool  # It fits beyond doubt and without counting, as most prompts do.


class Draft:
    """Owns the bodies and token counts of one request for one model, made when first needed.

    It reaches a backend only through the counter that it is given, and it changes
    neither the request nor its record.
    """

    # It may drop the media of earlier turns, since no target that takes them can serve.
    may_lose_media = False

    def __init__(self, request: Request, model: Model, step: Step, dropped: int = 0) -> None:
        self.request = request
        self.model = model
        self.step = step
        self.dropped = dropped  # how many of its oldest messages are left out
        self.terms = Terms(request, model.settings, dropped)
        self.partial = step.partial  # The reply goes on from this text.
        if (handed_over := self.terms.handed_over) and (handed_over.answer or not step.follow_up):
            self.partial = handed_over
        self.repairs: dict[object, list[Repair]] = {}  # The body of each dialect needed these.
        self._needs: tuple[Capability, ...] | None = None
        self._prompts: dict[object, Prompt] = {}
        self._fits: dict[object, PromptFit] = {}

    def at(self, step: Step) -> "Draft":
        return Draft(self.request, self.model, step, self.dropped)

    def on(self, model: Model) -> "Draft":
        """Gives this draft for the same model in a newer catalog."""
        if model is self.model:
            return self
        if model.settings != self.model.settings:
            return Draft(self.request, model, self.step, self.dropped)
        twin = copy(self)  # A copy keeps the counts.
        twin.model = model
        twin._needs = None
        return twin

    def without(self, dropped: int) -> "Draft":
        shorter = Draft(self.request, self.model, self.step, dropped)
        shorter.may_lose_media = self.may_lose_media
        return shorter

    def losing_media(self) -> "Draft":
        twin = copy(self)
        twin.may_lose_media = True
        twin._needs = None
        return twin

    def lack_on(self, target: Target) -> Capability | None:
        """Something that the request needs, and that the target is known to lack."""
        if self._needs is None:
            self._needs = self.request.needs + _COMPLETION * (self.request.kind in WRITING)
            if not _OF_MEDIA.isdisjoint(self.model.ever_lacking):
                find = media.needed_for_the_newest_turn if self.may_lose_media else media.needed_for
                self._needs += tuple(find(self.terms.messages))
        for each in self._needs:
            if each in self.model.ever_lacking and self.model.lacks(target, each):
                return each
        return None

    def is_streamed_from(self, target: Target) -> bool:
        """A whole reply is fetched as a stream if its thought must be watched."""
        return self.request.streamed or (
            not (self.step.follow_up or self.step.is_whole)
            and self.terms.may_stop_thinking_on(target)
        )

    def _can_go_to(self, target: Target) -> bool:
        if self.step.action is Action.FOLLOW_UP or self.partial is None:
            return True
        able = target.can_continue(thinking=self.partial.still_thinking)
        return able and self.model.settings.resume is not False

    def quirks_on(self, target: Target) -> Quirks:
        return self.step.quirks or target.quirks

    def body_for(self, target: Target) -> Json:
        body = self.unmended_body_for(target)
        quirks = self.quirks_on(target)
        if quirks and self.request.kind is Kind.CHAT:
            body, self.repairs[target.dialect] = mended(body, quirks, self.terms.repairs)
        if self.step.follow_up and (wanted := self.step.follow_up.response_format):
            # The tools stay as they were mended, so that the prompt does too.
            body = {**body, "response_format": wanted}
            body.pop("tool_choice", None)
        if (partial := self.partial) is None:
            return body
        if partial.reasoning and (frame := target.template.frame):
            thought = frame.around(partial.reasoning, closed=not partial.still_thinking)
            partial = replace(partial, reasoning=thought)
        return target.engine.continuation(body, partial)

    def unmended_body_for(self, target: Target) -> Json:
        engine = target.engine
        step = self.step
        kind = self.request.kind
        body = {**self.terms.body, "model": target.upstream_name}
        if self.is_streamed_from(target):
            body["stream"] = True
            # Usage is always asked for, and passed on only if wanted.
            body["stream_options"] = as_object(body.get("stream_options")) | engine.stream_options
        elif kind is Kind.CHAT:
            body.pop("stream", None)
        if kind in WRITING:
            engine.respell(body, target.window)
            if self.request.cache_scope and engine.takes_cache_salt:
                body["cache_salt"] = salt_for(self.request.cache_scope, body.get("cache_salt"))
        if kind is not Kind.CHAT:
            body.pop("response_fields", None)  # It could hide the counts, so the reply applies it.
            return body
        messages = self.terms.messages[:-1] if self.terms.handed_over else self.terms.messages
        if step.follow_up:
            messages = [*messages, *step.follow_up.messages]
        if self.request.has_result_images and not engine.takes_images_in_results:
            messages = images_after_results(messages)
        body["messages"] = rewrite_history(messages, self.terms.reasoning, engine.history_field)
        if "tools" in body and "tools" in engine.ignored_fields:
            hosted_tools.replace_by_a_note(body)
        thinking = (
            OFF if step.follow_up and not step.follow_up.thinks else self.terms.thinking_on(target)
        )
        if thinking is not AS_IT_LIKES:
            engine.apply_thinking(body, thinking, target.facts)
        if step.follow_up:
            body.pop("n", None)
            body.pop("n_cmpl", None)
        if step.action is Action.RESUME:
            limit = self.terms.highest_limit
            body = with_limit(body, None if limit is None else max(limit - step.spent, 1), None)
        return body

    def messages_sent_to(self, target: Target) -> list[Json]:
        return self._prompts[target.dialect].messages

    def fit_on(self, target: Target) -> PromptFit | None:
        """Returns None if this kind of request has no prompt to fit."""
        fit = self._fits.get(target.shape)
        if fit is None and self.request.kind in WRITING:
            context = self.model.settings.context
            is_chat = self.request.kind is Kind.CHAT
            prompt = self._prompts.get(target.dialect)
            if prompt is None:
                prompt = Prompt(self.body_for(target), context, is_chat=is_chat)
                self._prompts[target.dialect] = prompt
            requested = prompt.requested_limit
            if requested is None and not is_chat:
                requested = target.engine.default_completion_limit
            budget = budget_for(target.cap or 0, requested, context, target.shares_context)
            is_ample = not target.cap or budget.is_ample_for(prompt.bounds)
            fit = self._fits[target.shape] = PromptFit(prompt, requested, budget, is_ample)
        return fit

    def is_slow_to_fit(self, target: Target) -> bool:
        """Whether `fit_on` must first be called on a thread."""
        if target.shape in self._fits or not self._can_go_to(target):
            return False
        batch = self.terms.messages or self.terms.body.get("prompt")
        if isinstance(batch, list) and len(batch) > _MESSAGES_MENDED_AT_ONCE:
            return True
        for quirk in self.quirks_on(target):
            if quirk.repair is Repair.IMAGE_FORMAT:
                return Capability.VISION in media.needed_for(self.terms.messages)
        return False

    async def count_for_targets(self, counter: TokenCounter, *, best: bool) -> None:
        """Count as far as it takes to tell which targets hold it, or else as well as can be."""
        if not any(map(self._needs_counting, self.model.unlike_targets)):
            return
        failed = {attempt.target.key for attempt in self.step.ruled_out}
        targets = (t for t in self.model.targets if t.key not in failed and self._needs_counting(t))
        # Those that can count go first, so that the others can share the result.
        for target in sorted(targets, key=lambda t: not (t.backend.enabled and t.facts.loaded)):
            prompt, _, budget, _ = self._fits[target.shape]
            await counter.count(prompt, target, None if best else budget)

    def _needs_counting(self, target: Target) -> bool:
        fit = self.fit_on(target) if self._can_go_to(target) else None
        return fit is not None and not fit.is_ample

    def need_on(self, attempts: list[Attempt], target: Target) -> Need:
        """Says what the request needs on the target, going by the counts made so far."""
        if self.request.backend and self.request.backend != target.backend.name:
            return Need("the request names another backend")
        if self.request.via and target.leads_to(self.request.via):
            return Need(COMES_BACK)
        if self.partial and not self._can_go_to(target):
            return Need("it cannot continue this reply")
        if attempts:
            if any(each.target.key == target.key for each in self.step.ruled_out):
                return Need("it failed this request")
            if self.refusal_by(target, attempts):
                return Need("it found the prompt too large", too_small=True)
        if self.model.ever_lacking and (lack := self.lack_on(target)):
            return Need(why_unsuitable(lack), lack=lack)
        ignored = target.engine.ignored_fields
        may_ignore = self.request.kind in WRITING and not ignored.isdisjoint(self.terms.body)
        if may_ignore and (field := first_ignored(self.terms.body, ignored)):
            return Need(f"its engine would ignore `{field}`", ignored=field)
        if (fit := self.fit_on(target)) is None:
            return Need()
        prompt = fit.prompt
        count = prompt.bounds if fit.is_ample else prompt.best_count(target.vocabulary)
        need = need_with(target, fit.budget, count) if target.cap else Need(tokens=count.high)
        for attempt in attempts:
            if attempt.setback is Cause.POOL_FULL:
                need = need._replace(tokens=_MORE_THAN_ANY_POOL)
            if attempt.needed_window and attempt.target.key == target.key:
                need = need._replace(window=attempt.needed_window)
        return need

    def refusal_by(self, target: Target, attempts: list[Attempt]) -> Failure | None:
        """The target's own overflow error, unless the output limit may be all that it refused."""
        if not (overflows := self._overflows(target, attempts)):
            return None
        failure = overflows[-1].failure
        had_a_limit = overflows[0].limit is not None
        if len(overflows) == 1 and had_a_limit and target.engine.refuses_long_output:
            budget = self.budget_as_told(target, failure)
            tokens = failure and failure.prompt_tokens
            if not tokens or not budget or budget.may_fit(TokenCount.exactly(tokens)):
                return None
        return failure

    def budget_as_told(self, target: Target, refusal: Failure | None) -> Budget | None:
        """An engine's refusal can name a window that is smaller than the known one."""
        cap = min(filter(None, (target.cap, refusal.window if refusal else None)), default=0)
        fit = self.fit_on(target)
        return fit.budget.with_cap(cap) if fit and cap else None

    def _overflows(self, target: Target, attempts: list[Attempt]) -> list[Attempt]:
        same = (a for a in attempts if a.target.key == target.key and a.dropped == self.dropped)
        return [attempt for attempt in same if attempt.overflowed]

    async def limit_on(
        self, target: Target, attempts: list[Attempt], counter: TokenCounter
    ) -> int | None:
        """Gives the output limit on the picked target, which may now be woken to count.

        Raises Failed.
        """
        prompt, _, budget, is_ample = self._fits[target.shape]
        if len(attempts) > 1 and (overflows := self._overflows(target, attempts)):
            # The real room is less than the limit that it refused, so a chat needs none. But
            # a completion with no limit gets only 16 tokens.
            failure = overflows[0].failure
            refused = overflows[0].limit or 0
            told = self.budget_as_told(target, failure)
            tokens = failure and failure.prompt_tokens
            room = told.cap - tokens if told and tokens else refused // 2
            return None if prompt.is_chat else max(min(room, refused), 1)
        if target.fits_by_itself:
            return budget.wanted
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


def need_with(target: Target, budget: Budget, count: TokenCount) -> Need:
    # The window of an unloaded Ollama model is only the one that it had last time.
    may_grow = target.engine.window_needs_loading and not target.facts.loaded
    is_up_to_it = target.fits_by_itself and target.offer and target.offer.takes_longer_prompts
    if budget.may_fit(count) or is_up_to_it or (may_grow and budget.cap != target.configured_cap):
        # One that would have to be started again for it comes second.
        present = budget.with_cap(target.window) if target.can_grow and target.window else budget
        return Need(None, present.is_roomy(count), count.high + budget.likely_output)
    size = f"{count.tokens} tokens and {budget.least_room} for the reply"
    return Need(f"{size} do not fit its cap of {budget.cap}", too_small=True)
