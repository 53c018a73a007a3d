"""What follows an attempt: a retry, a repair, a follow-up, resuming, or the end.

An attempt only records facts. Everything that is decided from them is decided here, with no I/O.
"""

from proxy.chat.choice import Choice
from proxy.chat.history import is_continuation
from proxy.chat.repairs.table import Quirks, remedy
from proxy.chat.request import Kind, declared_tools, forces_format, forces_tool_call
from proxy.chat.rescue import closed_thought
from proxy.chat.stops import Stop
from proxy.config.repair_names import Repair
from proxy.engines.base import Partial
from proxy.engines.failures import Cause
from proxy.fleet.catalog import Target
from proxy.relay.draft import Draft
from proxy.relay.input_caps import batch_size_in
from proxy.relay.record import Action, Attempt, FollowUp, Step
from proxy.relay.reply import Reply

MAX_FAILURES = 6
_MOST_REMEDIES = 16
_TRIES_TO_PARSE = 3

BEGIN = Step(Action.BEGIN)
_FINISH = Step(Action.FINISH)
_FAIL = Step(Action.FAIL)


def next_step(draft: Draft, reply: Reply, attempts: list[Attempt]) -> Step:
    """After a refusal this tries repairs on the whole history, so call it on a thread then."""
    last = attempts[-1]
    if last.failure is None and last.stopped is not Stop.WINDOW:
        return _next_follow_up(draft, reply, last)
    if (quirks := _remedy(draft, attempts)) is not None:
        return last.step._replace(keeps_lease=True, quirks=quirks, is_mended=True)
    is_too_large = draft.request.cuts_inputs and batch_size_in(last.failure)
    if is_too_large and not last.step.is_mended:
        return last.step._replace(keeps_lease=True, is_mended=True)
    ruled_out = last.step.ruled_out
    if _rules_out_its_target(draft, attempts):
        ruled_out = (*ruled_out, last)
    return _after_a_setback(draft, reply, attempts)._replace(ruled_out=ruled_out)


def _after_a_setback(draft: Draft, reply: Reply, attempts: list[Attempt]) -> Step:
    last = attempts[-1]
    follow_up = last.step.follow_up
    # Overflows and repairs are bounded by themselves.
    setbacks = sum(each.setback not in (None, Cause.OVERFLOW) for each in attempts)
    has_tries_left = setbacks - _remedies(attempts) < MAX_FAILURES
    if follow_up and not reply.choices[follow_up.choice].has_answer:
        afresh = FollowUp(follow_up.choice, thinks=False)
        is_refusal = last.setback in (Cause.OVERFLOW, Cause.MISTAKE)
        if is_refusal and follow_up.thinks:  # It would not continue.
            return _on_the_same_lease(last, afresh)
        if not is_refusal and has_tries_left:
            return Step(Action.FOLLOW_UP, afresh)
        return _next_follow_up(draft, reply, last)  # The first reply stands.
    is_hopeless = last.setback is Cause.MISTAKE and not _another_may_take_it(draft, last)
    if is_hopeless or not has_tries_left:
        return _FAIL
    return _resumption(draft, reply, last) if reply.delivered else BEGIN


def _count(cause: Cause, attempts: list[Attempt]) -> int:
    return sum(each.setback is cause for each in attempts)


def _remedies(attempts: list[Attempt]) -> int:
    return sum(each.step.is_mended for each in attempts)


def _remedy(draft: Draft, attempts: list[Attempt]) -> Quirks | None:
    """The quirks with which the last target may take what it has refused."""
    last = attempts[-1]
    if (
        last.failure is None
        or not last.was_refused
        or draft.request.kind is not Kind.CHAT
        or _remedies(attempts) >= _MOST_REMEDIES
        or _another_may_take_it(draft, last)
    ):
        return None
    body = draft.unmended_body_for(last.target)
    quirks = draft.quirks_on(last.target)
    return remedy(last.failure.message, body, quirks, draft.model.settings.repair)


def _another_may_take_it(draft: Draft, last: Attempt) -> bool:
    """Another target is offered the media that this one refused, before a repair drops any."""
    has_others = len(draft.model.targets) > 1 or bool(draft.model.fallbacks)
    return bool(last.lacks) and has_others and last.step.action is Action.BEGIN


def _rules_out_its_target(draft: Draft, attempts: list[Attempt]) -> bool:
    last = attempts[-1]
    cause = last.setback
    if cause in (Stop.WINDOW, Cause.POOL_FULL) or last.overflowed:
        return False
    # A request that twice meets a lost GPU may be what causes it.
    if last.backend_was_away and not (cause is Cause.LOST_GPU and _count(cause, attempts) > 1):
        return False
    if cause is Cause.UNPARSED and Repair.UNPARSED_OUTPUT in draft.model.settings.repair:
        return _count(cause, attempts) >= _TRIES_TO_PARSE  # Its next output may parse.
    return not _another_may_take_it(draft, last)


def _next_follow_up(draft: Draft, reply: Reply, last: Attempt) -> Step:
    for choice in reply.choices.values():
        if not choice.is_empty or not _deserves_follow_up(choice, draft):
            continue
        afresh = FollowUp(choice.index, thinks=False)
        tried = last.step.follow_up
        if not choice.following_up:
            if (thought := thought_to_continue(choice, draft, last.target)) is None:
                return _on_the_same_lease(last, afresh)
            is_last = not last.target.template.has_switch
            continued = FollowUp(choice.index, thinks=True, is_last=is_last)
            return _on_the_same_lease(last, continued, Partial(thought, ""))
        has_another_way = tried and tried.choice == choice.index and not tried.is_last
        if has_another_way and not (last.setback or choice.signed_off):
            return _on_the_same_lease(last, afresh)
    return _FINISH


def _on_the_same_lease(last: Attempt, follow_up: FollowUp, partial: Partial | None = None) -> Step:
    quirks = last.step.quirks
    ruled_out = last.step.ruled_out
    return Step(
        Action.FOLLOW_UP, follow_up, partial, keeps_lease=True, quirks=quirks, ruled_out=ruled_out
    )


def _deserves_follow_up(choice: Choice, draft: Draft) -> bool:
    return (
        draft.may_follow_up
        and not choice.shows_reasoning_as_content
        and choice.finish_reason in ("stop", "length", None)
        and not choice.reasoning_is_the_json()
    )


def _is_free_text(draft: Draft) -> bool:
    """Whether an engine can go on from the middle of this reply."""
    body = draft.body
    return not (forces_format(body) or forces_tool_call(body) or is_continuation(draft.messages))


def thought_to_continue(choice: Choice, draft: Draft, target: Target) -> str | None:
    """The think block to close and go on from, or None to ask again with thinking off."""
    # With markers in the content, the engine did not see a block, so it cannot close one.
    has_block = choice.has_reasoning and bool(choice.written_reasoning)
    if not (has_block and target.can_continue(thinking=True) and _is_free_text(draft)):
        return None
    has_looped = choice.stopped is Stop.LOOP
    template = target.template
    was_cut = choice.finish_reason == "length" and not has_looped
    # Otherwise asking again is better, unless it would not work or would lose the cached prompt.
    if not was_cut and template.has_switch and not template.switch_changes_start:
        return None
    has_tools = bool(declared_tools(draft.body))
    return closed_thought(choice.written_reasoning.text, has_looped=has_looped, has_tools=has_tools)


def _resumption(draft: Draft, reply: Reply, last: Attempt) -> Step:
    if len(reply.choices) != 1 or draft.choices_asked != 1 or not _is_free_text(draft):
        return _FAIL
    (choice,) = reply.choices.values()
    step = last.step
    limit = draft.highest_limit
    spent = last.spent_before + last.output
    is_inside_markers = choice.uses_markers and not choice.is_answering
    if choice.has_calls or is_inside_markers or (limit is not None and spent >= limit):
        return _FAIL
    # The text is untrimmed where possible, since the model goes on from the very last character.
    answer = choice.answer_so_far if choice.uses_markers else choice.written_content.text
    if step.follow_up:
        reasoning = step.partial.reasoning if step.partial else ""
    else:
        reasoning = choice.reasoning if choice.uses_markers else choice.written_reasoning.text
    partial = Partial(reasoning, answer, still_thinking=not answer)
    return Step(Action.RESUME, step.follow_up, partial, spent)
