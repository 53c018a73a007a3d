"""Whether a choice is asked for again, and how: for its answer, or for a call that can be used."""

from proxy.chat.calls import second_try
from proxy.chat.calls.held import HeldCalls
from proxy.chat.choice import Choice
from proxy.chat.history import is_continuation
from proxy.chat.repairs.fields import named_tool_choice
from proxy.chat.request import declared_tools, forces_format, forces_tool_call
from proxy.chat.rescue import closed_thought, closing, handed_back
from proxy.chat.stops import Stop
from proxy.engines.base import Partial
from proxy.engines.failures import Cause
from proxy.fleet.catalog import Target
from proxy.relay.draft import Draft
from proxy.relay.record import Action, Attempt, FollowUp, Purpose, Step
from proxy.relay.reply import Reply

_MORE_TRIES_FOR_A_CALL = 2
_FAULTS_OF_THE_REQUEST = (Cause.OVERFLOW, Cause.UNPARSED)


def next_follow_up(draft: Draft, reply: Reply, attempts: list[Attempt]) -> Step | None:
    if attempts[-1].target.engine.is_turnout:  # It has asked again already, if that was of use.
        return None
    for choice in reply.choices.values():
        if choice.is_empty and (step := _for_an_answer(choice, draft, attempts[-1])):
            return step
        if choice.held and (step := _for_a_call(choice, choice.held, draft, attempts)):
            return step
    return None


def on_the_same_lease(last: Attempt, follow_up: FollowUp, partial: Partial | None = None) -> Step:
    quirks = last.step.quirks
    ruled_out = last.step.ruled_out
    return Step(
        Action.FOLLOW_UP, follow_up, partial, keeps_lease=True, quirks=quirks, ruled_out=ruled_out
    )


def is_free_text(draft: Draft) -> bool:
    """Whether an engine can go on from the middle of this reply."""
    body = draft.terms.body
    return not (
        forces_format(body) or forces_tool_call(body) or is_continuation(draft.terms.messages)
    )


def _for_an_answer(choice: Choice, draft: Draft, last: Attempt) -> Step | None:
    tried = last.step.follow_up
    if choice.following_up:
        if not tried or tried.choice != choice.index or tried.is_last:
            return None
        if last.setback or choice.signed_off:
            return None
        return on_the_same_lease(last, afresh(choice, draft, tried.purpose))
    # Turnout itself has taken the answer away, so the settings for empty replies do not count.
    if choice.stopped is not Stop.BUDGET and not _deserves_an_answer(choice):
        return None
    purpose = Purpose.BUDGET if choice.is_over_budget else Purpose.EMPTY_REPLY
    if (thought := thought_to_continue(choice, draft, last.target)) is None:
        return on_the_same_lease(last, afresh(choice, draft, purpose))
    is_last = not last.target.template.has_switch
    continued = FollowUp(choice.index, purpose, thinks=True, is_last=is_last)
    return on_the_same_lease(last, continued, Partial(thought, ""))


def _deserves_an_answer(choice: Choice) -> bool:
    return (
        choice.may_follow_up
        and not choice.shows_reasoning_as_content
        and choice.finish_reason in ("stop", "length", None)
        and not choice.reasoning_is_the_json()
    )


def afresh(
    choice: Choice, draft: Draft, purpose: Purpose, *, with_thought: bool = True
) -> FollowUp:
    """Asks again with thinking off. A thought that has used up its budget is not wasted."""
    if purpose is Purpose.BUDGET and with_thought and not is_continuation(draft.terms.messages):
        messages = handed_back(choice.reasoning, has_tools=bool(declared_tools(draft.terms.body)))
        return FollowUp(choice.index, purpose, thinks=False, messages=messages)
    return FollowUp(choice.index, purpose, thinks=False)


def _can_go_on_from_its_thought(choice: Choice, target: Target) -> bool:
    # With markers in the content, the engine did not see a block, so it cannot close one.
    has_block = choice.has_reasoning and bool(choice.written_reasoning)
    return has_block and target.can_continue(thinking=True)


def thought_to_continue(choice: Choice, draft: Draft, target: Target) -> str | None:
    """The think block to close and go on from, or None to ask again with thinking off."""
    if not (_can_go_on_from_its_thought(choice, target) and is_free_text(draft)):
        return None
    if choice.thought_was_closed and choice.stopped is Stop.DERAILED:  # It would do so again.
        return None
    has_looped = choice.stopped is Stop.LOOP
    template = target.template
    was_cut = choice.finish_reason == "length" and not has_looped
    # Otherwise asking again is better, unless it would not work or would lose the cached prompt.
    if not was_cut and template.has_switch and not template.switch_changes_start:
        return None
    has_tools = bool(declared_tools(draft.terms.body))
    last_line = closing(has_tools=has_tools, is_over_budget=choice.stopped is Stop.BUDGET)
    return closed_thought(choice.written_reasoning.text, last_line, has_looped=has_looped)


def _for_a_call(
    choice: Choice, held: HeldCalls, draft: Draft, attempts: list[Attempt]
) -> Step | None:
    """The first of two tries is constrained where the engine can do that."""
    if held.fault is None:
        return None
    purpose = Purpose(held.fault)
    asked = (each.step.follow_up for each in attempts if not each.step.is_mended)
    tried = [each for each in asked if each and each.is_for_a_call and each.choice == choice.index]
    has_declined = held.was_declined and purpose is Purpose.INVALID_CALL
    if has_declined or len(tried) >= _MORE_TRIES_FOR_A_CALL:
        return None
    last = attempts[-1]
    if last.setback and not last.was_refused and last.setback not in _FAULTS_OF_THE_REQUEST:
        return None
    target = last.target
    wanted = None
    if target.engine.constrains_output and not tried and not forces_format(draft.terms.body):
        wanted = second_try.format_for(held, declared_tools(named_tool_choice(draft.terms.body)))
    goes_on = _can_go_on_from_its_thought(choice, target) and not last.setback
    thought = choice.written_reasoning.text if goes_on else choice.reasoning
    if choice.following_up and goes_on:
        thought = closed_thought(thought, closing(has_tools=True))
    messages = tried[-1].messages if tried and not last.setback else ()
    # A model that does not see its call again changes the values that were right.
    if held.calls or not wanted or (thought and not goes_on):
        messages += tuple(second_try.telling(held, choice.text_beside_calls, thought))
        is_shown = target.template.keeps_reasoning and messages[-1]["role"] == "tool"
        thought = second_try.THOUGHT if is_shown else thought
    # A second thought would escape a budget, and is otherwise worth only the cached prompt.
    is_needless = choice.has_reasoning and not target.template.switch_changes_start
    thinks = goes_on or not (is_needless or draft.terms.may_stop_thinking_on(target))
    follow_up = FollowUp(choice.index, purpose, thinks, messages=messages, response_format=wanted)
    return on_the_same_lease(last, follow_up, Partial(thought, "") if goes_on else None)
