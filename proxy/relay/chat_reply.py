"""The reply to a chat, made of the choices that its attempts write."""

import math
from dataclasses import replace

from proxy.chat.answer_check import Suspicion
from proxy.chat.budget_watch import BudgetWatch
from proxy.chat.choice import Choice
from proxy.chat.events import (
    ChatReader,
    Event,
    Extra,
    Finish,
    Reasoning,
    Text,
    ToolCall,
    Usage,
    Writer,
)
from proxy.chat.history import remove_repeated_prefill
from proxy.chat.rescue import is_thanks
from proxy.chat.splitter import stray_closer
from proxy.chat.templates.facts import Situation
from proxy.config.repair_names import Repair
from proxy.core.jsonio import Json, as_object, objects_in
from proxy.engines.failures import broken
from proxy.relay.draft import Draft
from proxy.relay.record import Action, Attempt, Ending, FollowUp
from proxy.relay.reply import Outlet, Reply, payload_of
from proxy.upstream.sse import DONE, Frame

_USUAL_KEYS = frozenset(
    ("id", "object", "created", "model", "system_fingerprint", "usage", "service_tier")
)
# A message can also answer in these fields.
_ANSWER_FIELDS = ("function_call", "refusal", "audio", "content")


class ChatReply(Reply):
    """An engine's completion is read into events, and an API's writer turns those into bytes."""

    def __init__(self, outlet: Outlet, writer: Writer) -> None:
        super().__init__(outlet)
        self._writer = writer

    def begin_attempt(self, draft: Draft, attempt: Attempt) -> None:
        super().begin_attempt(draft, attempt)
        step = draft.step
        if step.action is Action.BEGIN:
            self.choices = {}
            self._options = draft.terms.reply_options(attempt.target)
            self._held: list[Event] = []  # a whole reply's events, until all attempts are done
            self._envelope: Json = {}
            self._was_opened = self._keeps_budget = False
        elif self._options.is_mended and not attempt.target.engine.is_turnout:
            self._options = replace(
                draft.terms.reply_options(attempt.target), mode=self._options.mode
            )
            for choice in self.choices.values():
                choice.take_over_checks(self._options, self._new_budget())
        self._writing = self.choices  # The attempt's output goes to these.
        self._aside: list[Event] | None = None  # The client never gets these as they are.
        if step.follow_up and step.follow_up.is_for_a_call:
            self._start_second_try(step.follow_up)
        elif step.action is Action.FOLLOW_UP and step.follow_up:
            self._start_follow_up(step.follow_up)
        is_raw = self._options.mode == "raw"
        tools = self._options.tools
        as_choice = step.follow_up.choice if step.follow_up else None
        self._reader = ChatReader(raw=is_raw, tools=tools, as_choice=as_choice)

    def _may_open(self) -> bool:
        """Whether a follow-up's content may begin inside a thought."""
        is_closed = self._draft.step.partial or self._attempt.target.replies.splits_reasoning
        return self._was_opened and not is_closed

    def _opens(self, follow_up: FollowUp) -> bool:
        template = self._attempt.target.template
        return self._may_open() and (
            follow_up.thinks or template.opens_thought(Situation(False), self._options.markers)
        )

    def _start_second_try(self, follow_up: FollowUp) -> None:
        """Only its calls are wanted, so it is read into a choice of its own."""
        options = replace(self._options, mode="hide", call_checks=frozenset(), wants_json=False)
        choice = Choice(follow_up.choice, options, opened=self._opens(follow_up))
        self._writing = {choice.index: choice}
        self._aside = []

    def _start_follow_up(self, follow_up: FollowUp) -> None:
        has_our_words = follow_up.thinks or follow_up.messages
        suspicion = Suspicion.CONTINUED if has_our_words else Suspicion.AFRESH
        if self._may_open() and not self._attempt.target.template.is_examined:
            suspicion = Suspicion.MAY_THINK
        self.choices[follow_up.choice].start_follow_up(
            suspicion,
            opened=self._opens(follow_up),
            last_chance=follow_up.is_last,
            was_thanked=is_thanks(self._draft.terms.messages[-1]),
        )

    def _new_choice(self, index: int) -> Choice:
        """A choice is made at its first output, by when the target's template has been examined."""
        self._was_opened = self._draft.terms.is_opened_on(self._attempt.target)
        return Choice(index, self._options, opened=self._was_opened, budget=self._new_budget())

    def _new_budget(self) -> BudgetWatch | None:
        draft = self._draft
        target = self._attempt.target
        thinking = draft.terms.thinking_on(target)
        budget = None
        if (thinking.budget or thinking.seconds) and not target.engine.is_turnout:
            is_trusted = (
                target.engine.has_budget and Repair.THINKING_BUDGET not in self._attempt.repairs
            )
            budget = BudgetWatch(thinking, is_trusted=is_trusted)
            self._keeps_budget = draft.terms.may_stop_thinking_on(target)
        return budget

    def heartbeat(self) -> bytes:
        return self._writer.heartbeat()

    def read_frame(self, frame: Frame) -> bool:
        if frame.data == DONE:
            return False
        chunk = payload_of(frame.data, frame.event)
        attempt = self._attempt
        if "prompt_progress" in chunk:
            attempt.note_progress(as_object(chunk["prompt_progress"]))
            if attempt.hides_progress:
                return False
        choices = objects_in(chunk.pop("choices", None))
        if choices and "message" in choices[0] and "delta" not in choices[0]:
            raise broken("it sent a whole reply in place of a stream")
        out: list[Event] = []
        advanced = self._add(self._reader.read(choices, whole=False), out)
        thinking = bool(advanced) and not advanced[-1].is_answering
        if advanced:
            attempt.add_output(len(advanced), thinking=thinking)
        attempt.add_figures(chunk, thinking)
        if self._keeps_budget and self._aside is None:
            for choice in advanced:
                choice.keep_budget(attempt.last_token)
                attempt.stopped = choice.stopped or attempt.stopped
        if self._aside is not None:
            self._aside += out
            return bool(advanced)
        self._envelope = chunk
        if not self._draft.request.streamed:
            self._held += out
        elif out and (type(out[-1]) is not Extra or _says_something(out)):
            self.delivered = True
            self.outlet.put(self._writer.write(out, chunk))
        elif not advanced and not self.may_end and _has_news(chunk):
            self.outlet.put(self._writer.write([], chunk))
        return bool(advanced)

    def read_whole(self, data: bytes) -> None:
        reply = payload_of(data)
        attempt = self._attempt
        choices = objects_in(reply.pop("choices", None))
        if not choices:
            raise broken("its reply has no choices")
        if attempt.target.engine.repeats_prefill and self._options.mode != "raw":
            remove_repeated_prefill(choices, self._draft.messages_sent_to(attempt.target))
        self._note_outputs(choices)
        out = self._held if self._aside is None else self._aside
        self._add(self._reader.read(choices, whole=True), out)
        self._envelope = self._envelope or reply
        attempt.add_figures(reply, self._share_of_thinking())

    def _share_of_thinking(self) -> float:
        """It goes by the length of the text. A follow-up's thinking is dropped."""
        reasoning = 0
        for choice in self.choices.values():
            reasoning += len(choice.reasoning)
        if not reasoning or self._attempt.step.follow_up:
            return 0
        return reasoning / (reasoning + sum(len(each.answer) for each in self.choices.values()))

    def _add(self, events: list[Event], out: list[Event]) -> list[Choice]:
        """Append to `out` what the client should get. Returns the choices that got output."""
        advanced: list[Choice] = []
        for event in events:
            choice = self._writing.get(event.choice)
            if choice is None:
                choice = self.choices[event.choice] = self._new_choice(event.choice)
            if choice.stopped:  # Other choices are still being written.
                continue
            if type(event) is Text:
                choice.add_content(event.text, out)
            elif type(event) is Extra:
                out.append(event)
                if not event.of_message or not any(map(event.of_message.get, _ANSWER_FIELDS)):
                    continue
                choice.has_calls = True
            elif type(event) is Reasoning:
                choice.add_reasoning(event.text, out)
                self._attempt.had_reasoning_field = True
            elif type(event) is ToolCall:
                if choice.has_calls or not event.says_nothing:
                    choice.add_call(event.position, event.fragment, out)
                    self._collect_repairs(choice)
                if event.says_nothing:
                    continue
            elif type(event) is Finish:
                choice.finish = event
                continue
            if not advanced or advanced[-1] is not choice:
                advanced.append(choice)
            if choice.stopped:
                self._attempt.stopped = choice.stopped
        return advanced

    def _collect_repairs(self, choice: Choice) -> None:
        if (made := choice.repairs.take()) and choice is self.choices[choice.index]:
            self.note_repairs(made)

    @property
    def may_end(self) -> bool:
        return bool(self._writing) and all(choice.finish for choice in self._writing.values())

    @property
    def is_complete(self) -> bool:
        return self.may_end and len(self.choices) >= self._draft.terms.choices_asked

    @property
    def has_faulty_calls(self) -> bool:
        return bool(self._options.call_checks) and any(c.call_fault for c in self.choices.values())

    def _end_second_try(self, events: list[Event]) -> None:
        if self._attempt.setback is None:
            (second,) = self._writing.values()
            second.end_attempt(events)
            first = self.choices[second.index]
            first.take_second_try(second, events)
            self._collect_repairs(first)

    def end_attempt(self) -> None:
        if self._aside is not None:
            self._end_second_try(self._aside)
            return
        attempt = self._attempt
        out: list[Event] = []
        if attempt.setback is None:
            is_alone = len(self.choices) == 1 or attempt.step.follow_up is not None
            at_limit = is_alone and attempt.output >= (attempt.limit or math.inf)
            for choice in self.choices.values():
                if not attempt.step.follow_up or attempt.step.follow_up.choice == choice.index:
                    choice.end_attempt(out, at_limit=at_limit)
                    attempt.stopped = attempt.stopped or choice.stopped
                self._collect_repairs(choice)
            self._send(out)
            if attempt.step.action is Action.BEGIN and not attempt.target.template.is_examined:
                first = next(iter(self.choices.values()), None)
                attempt.thought_was_opened = first.shows_opened_thought() if first else None
        if attempt.step.follow_up:
            self.choices[attempt.step.follow_up.choice].end_follow_up()

    def _send(self, events: list[Event]) -> None:
        if events and self._draft.request.streamed:
            self.delivered = True
            self.outlet.put(self._writer.write(events, {}))
        else:
            self._held += events

    def finish(self, usage: Usage | None) -> Ending:
        out: list[Event] = []
        choices = [choice for _, choice in sorted(self.choices.items())]
        rescues = [choice.settle(out) for choice in choices]
        for choice in choices:
            choice.close(out)
            self._collect_repairs(choice)
            out.append(choice.finish or Finish(choice.index, None))
        if self._draft.request.streamed:
            self.outlet.put(self._writer.end(out, self._envelope, usage))
        else:
            self.outlet.put(self._writer.whole(self._held + out, self._envelope, usage))
        return Ending(
            choices[0].finish_reason,
            tuple(filter(None, rescues)),
            self._hint(choices[0]),
            any(choice.is_over_budget for choice in choices),
        )

    def _hint(self, choice: Choice) -> str | None:
        draft = self._draft
        target = self._attempt.target
        settings = draft.terms.reasoning
        if choice.has_reasoning or settings.opened or settings.mode == "raw":
            return None
        closer = stray_closer(choice.answer, settings.markers)
        if not closer or draft.terms.thinking_on(target).off:
            return None
        return (
            f"model {draft.model.name} wrote {closer} with no opening marker. If that keeps "
            "happening, set `reasoning: {opened: true}` on the model"
        )

    def abandon(self) -> None:
        if self.delivered:
            out: list[Event] = []
            for choice in self.choices.values():
                choice.break_off(out)
            self._send(out)


def _says_something(events: list[Event]) -> bool:
    return any(not isinstance(event, Extra) or not event.says_nothing for event in events)


def _has_news(envelope: Json) -> bool:
    """Whether a chunk with no output still says something, as llama.cpp's progress reports do."""
    return any(envelope[key] is not None for key in envelope.keys() - _USUAL_KEYS)
