"""What follows an attempt: a retry, the follow-up, resuming, or the end. No I/O."""

from proxy.chat.choice import CLOSING_THOUGHT, Choice
from proxy.chat.history import is_continuation
from proxy.chat.request import forces_format, forces_tool_call
from proxy.context.prompt import requested_limit
from proxy.engines.base import Engine, Partial
from proxy.engines.failures import Cause
from proxy.relay.draft import Draft
from proxy.relay.record import Action, Attempt, Step
from proxy.relay.reply import Reply

MAX_FAILURES = 6
# A smaller output limit marks a probe or a benchmark, which wants no answer.
_SMALLEST_REAL_LIMIT = 16

BEGIN, _FINISH, _FAIL = Step(Action.BEGIN), Step(Action.FINISH), Step(Action.FAIL)


def next_step(draft: Draft, reply: Reply, attempts: list[Attempt]) -> Step:
    last = attempts[-1]
    failure, rescued = last.failure, last.step.rescued
    # A follow-up that added nothing leaves the first reply standing.
    if failure is None or (rescued is not None and not reply.choices[rescued].has_answer):
        if failure and failure.cause in (Cause.OVERFLOW, Cause.MISTAKE) and last.step.thinks:
            return Step(Action.FOLLOW_UP, rescued, thinks=False)  # it would not continue
        for choice in reply.choices.values():
            if choice.is_empty and _deserves_follow_up(choice, draft):
                return _follow_up(choice, draft, last.target.engine)
        return _FINISH
    # Overflows are bounded by themselves: each rules out a target or a limit.
    failures = sum(1 for a in attempts if a.failure and a.failure.cause is not Cause.OVERFLOW)
    if failure.cause is Cause.MISTAKE or failures >= MAX_FAILURES:
        return _FAIL
    return _resumption(draft, reply, last) if reply.delivered else BEGIN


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


def _follow_up(choice: Choice, draft: Draft, engine: Engine) -> Step:
    """Close the think block and go on, or else ask again with thinking off."""
    # With markers in the content, the engine did not see a block, so it cannot close one.
    if engine.continues_thinking and not choice.uses_markers and _is_free_text(draft):
        partial = Partial(f"{choice.reasoning}\n\n{CLOSING_THOUGHT}", "")
        return Step(Action.FOLLOW_UP, choice.index, partial=partial)
    return Step(Action.FOLLOW_UP, choice.index, thinks=False)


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
