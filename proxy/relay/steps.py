"""What follows an attempt: a retry, a repair, a follow-up, resuming, or the end.

An attempt only records facts. Everything that is decided from them is decided here, with no I/O.
"""

import re

from proxy.chat.repairs.table import Quirks, remedy
from proxy.chat.request import Kind
from proxy.chat.stops import Stop
from proxy.config.repair_names import Repair
from proxy.engines.base import Partial
from proxy.engines.failures import Cause
from proxy.relay.draft import Draft
from proxy.relay.follow_ups import afresh, is_free_text, next_follow_up, on_the_same_lease
from proxy.relay.input_caps import batch_size_in
from proxy.relay.record import Action, Attempt, Step
from proxy.relay.reply import Reply

MAX_FAILURES = 6
_MOST_REMEDIES = 16
_TRIES_TO_PARSE = 3
_ABOUT_STREAMS = re.compile(r"\bstream", re.IGNORECASE)

BEGIN = Step(Action.BEGIN)
_FINISH = Step(Action.FINISH)
_FAIL = Step(Action.FAIL)


def next_step(draft: Draft, reply: Reply, attempts: list[Attempt]) -> Step:
    """After a refusal or a faulty call, this reads every message or tool, so use a thread then."""
    last = attempts[-1]
    if last.failure is None and last.stopped is not Stop.WINDOW:
        return next_follow_up(draft, reply, attempts) or _FINISH
    if (quirks := _remedy(draft, attempts)) is not None:
        return last.step._replace(keeps_lease=True, quirks=quirks, is_mended=True)
    if _refused_our_stream(draft, last):
        return last.step._replace(keeps_lease=True, is_mended=True, is_whole=True)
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
    if follow_up and follow_up.is_for_a_call:  # Whatever failed, the first reply stands.
        return next_follow_up(draft, reply, attempts) or _FINISH
    if follow_up and not (choice := reply.choices[follow_up.choice]).has_answer:
        if last.setback in (Cause.OVERFLOW, Cause.MISTAKE):
            if follow_up.thinks or follow_up.messages:  # It would not take the thought back.
                has_room = follow_up.thinks and last.setback is Cause.MISTAKE
                again = afresh(choice, draft, follow_up.purpose, with_thought=has_room)
                return on_the_same_lease(last, again)
        elif has_tries_left:
            return Step(Action.FOLLOW_UP, afresh(choice, draft, follow_up.purpose))
        return next_follow_up(draft, reply, attempts) or _FINISH  # The first reply stands.
    is_hopeless = last.setback is Cause.MISTAKE and not _another_may_take_it(draft, last)
    if is_hopeless or not has_tries_left:
        return _FAIL
    return _resumption(draft, reply, last) if reply.delivered else BEGIN


def _refused_our_stream(draft: Draft, last: Attempt) -> bool:
    """The client asked for a whole reply, and should not lose it for the sake of a budget."""
    is_ours = not draft.request.streamed and draft.is_streamed_from(last.target)
    refusal = last.failure.message if last.failure and last.was_refused else ""
    return is_ours and bool(_ABOUT_STREAMS.search(refusal))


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
        or last.target.engine.is_turnout
        or draft.request.kind is not Kind.CHAT
        or (last.step.follow_up and last.step.follow_up.response_format)  # That is Turnout's own.
        or _remedies(attempts) >= _MOST_REMEDIES
        or _another_may_take_it(draft, last)
    ):
        return None
    body = draft.unmended_body_for(last.target)
    quirks = draft.quirks_on(last.target)
    return remedy(last.failure.message, body, quirks, draft.terms.repairs)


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
    if cause is Cause.UNPARSED and Repair.UNPARSED_OUTPUT in draft.terms.repairs:
        return _count(cause, attempts) >= _TRIES_TO_PARSE  # Its next output may parse.
    return not _another_may_take_it(draft, last)


def _resumption(draft: Draft, reply: Reply, last: Attempt) -> Step:
    if len(reply.choices) != 1 or draft.terms.choices_asked != 1 or not is_free_text(draft):
        return _FAIL
    (choice,) = reply.choices.values()
    step = last.step
    limit = draft.terms.highest_limit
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
