"""What follows an attempt: a retry, a repair, the follow-up, resuming, or the end. No I/O."""

from proxy.chat.choice import Choice
from proxy.chat.history import is_continuation
from proxy.chat.request import forces_format, forces_tool_call
from proxy.context.prompt import requested_limit
from proxy.engines.base import Partial
from proxy.engines.failures import Cause
from proxy.fleet.catalog import Target
from proxy.relay.draft import Draft
from proxy.relay.record import Action, Attempt, Step
from proxy.relay.reply import Reply

MAX_FAILURES = 6
# A smaller output limit marks a probe or a benchmark, which wants no answer.
_SMALLEST_REAL_LIMIT = 16

BEGIN, _FINISH, _FAIL = Step(Action.BEGIN), Step(Action.FINISH), Step(Action.FAIL)


def next_step(draft: Draft, reply: Reply, attempts: list[Attempt]) -> Step:
    last = attempts[-1]
    failure, step = last.failure, last.step
    if failure is None:
        return _next_follow_up(draft, reply, last)
    if last.remedy is not None:
        return step._replace(keeps_lease=True, quirks=last.remedy)
    # Overflows and repairs are bounded by themselves.
    counted = (a.failure for a in attempts if a.failure and a.remedy is None)
    has_tries_left = sum(each.cause is not Cause.OVERFLOW for each in counted) < MAX_FAILURES
    if step.rescued is not None and not reply.choices[step.rescued].has_answer:
        is_refusal = failure.cause in (Cause.OVERFLOW, Cause.MISTAKE)
        if is_refusal and step.thinks:  # it would not continue
            return _on_the_same_lease(last, step.rescued)
        if not is_refusal and has_tries_left:
            return Step(Action.FOLLOW_UP, step.rescued, thinks=False)
        return _next_follow_up(draft, reply, last)  # and the first reply stands
    if (failure.cause is Cause.MISTAKE and not last.showed_a_lack) or not has_tries_left:
        return _FAIL
    return _resumption(draft, reply, last) if reply.delivered else BEGIN


def _next_follow_up(draft: Draft, reply: Reply, last: Attempt) -> Step:
    for choice in reply.choices.values():
        if choice.is_empty and _deserves_follow_up(choice, draft):
            thought = thought_to_continue(choice, draft, last.target)
            return _on_the_same_lease(last, choice.index, thought)
    return _FINISH


def _on_the_same_lease(last: Attempt, choice: int, thought: str | None = None) -> Step:
    partial = None if thought is None else Partial(thought, "")
    return Step(Action.FOLLOW_UP, choice, partial is not None, partial, 0, True, last.step.quirks)


def _deserves_follow_up(choice: Choice, draft: Draft) -> bool:
    limit = requested_limit(draft.body)
    return (
        not choice.following_up
        and draft.reasoning.on_empty == "auto"
        and draft.reasoning.mode != "raw"
        and not choice.shows_reasoning_as_content
        and choice.finish_reason in ("stop", "length", None)
        and not choice.reasoning_is_the_json()
        and not draft.body.get("ignore_eos")
        and (limit is None or limit >= _SMALLEST_REAL_LIMIT)
    )


def _is_free_text(draft: Draft) -> bool:
    """Whether an engine can go on from the middle of this reply."""
    body = draft.body
    return not (forces_format(body) or forces_tool_call(body) or is_continuation(draft.messages))


def thought_to_continue(choice: Choice, draft: Draft, target: Target) -> str | None:
    """The think block to close and go on from, or None to ask again with thinking off."""
    # With markers in the content, the engine did not see a block, so it cannot close one.
    is_possible = (
        target.can_continue(thinking=True) and not choice.uses_markers and _is_free_text(draft)
    )
    was_cut = choice.finish_reason == "length" and choice.has_reasoning and not choice.is_looping
    return choice.reasoning if is_possible and was_cut else None


def _resumption(draft: Draft, reply: Reply, last: Attempt) -> Step:
    if len(reply.choices) != 1 or draft.choices_asked != 1 or not _is_free_text(draft):
        return _FAIL
    (choice,) = reply.choices.values()
    step, limit, spent = last.step, draft.highest_limit, last.spent_before + last.output
    is_inside_markers = choice.uses_markers and not choice.has_answer
    if choice.has_calls or is_inside_markers or (limit is not None and spent >= limit):
        return _FAIL
    # Untrimmed where possible, since the model goes on from the very last character.
    answer = choice.answer if choice.uses_markers else choice.written_content.text
    if step.rescued is not None:
        reasoning = step.partial.reasoning if step.partial else ""
    else:
        reasoning = choice.reasoning if choice.uses_markers else choice.written_reasoning.text
    partial = Partial(reasoning, answer, still_thinking=not answer)
    return Step(Action.RESUME, step.rescued, step.thinks, partial, spent)
