"""One choice of a reply, from what the backend wrote to what the client gets."""

from proxy.chat.answer_check import AnswerCheck, Suspicion
from proxy.chat.budget_watch import BudgetWatch
from proxy.chat.calls.calls_in_text import CallExtractor
from proxy.chat.calls.formats import Call
from proxy.chat.calls.held import HeldCalls
from proxy.chat.calls.normalize import CallNormalizer, Fragments, new_call_id, true_finish
from proxy.chat.calls.second_try import calls_from
from proxy.chat.calls.unread import UnreadCalls
from proxy.chat.events import Event, Finish, Promotion, ToolCall
from proxy.chat.growing_text import GrowingText
from proxy.chat.json_answer import JsonFilter, json_within, only_json
from proxy.chat.loops import LoopWatch
from proxy.chat.presenter import Presenter
from proxy.chat.reply_options import RepairLog, ReplyOptions
from proxy.chat.rescue import answer_within
from proxy.chat.splitter import Piece, Splitter, stray_closer
from proxy.chat.stops import Stop
from proxy.config.repair_names import Repair
from proxy.config.schema import Mode
from proxy.core import jsonio
from proxy.core.jsonio import Json, as_object

_SENTENCE_ENDS = tuple(each.encode() for each in '.!?。！？"”)]}*`$')


class Choice:
    """Owns one choice's text across all attempts, and whatever of it is being held back.

    Each method appends to `out` the events that the client should now get. A choice records how
    it ended, and never decides whether it is asked for again.
    """

    def __init__(
        self,
        index: int,
        reply_options: ReplyOptions,
        *,
        opened: bool = False,
        budget: BudgetWatch | None = None,
    ) -> None:
        self._budget = budget
        self.index = index
        self._options = reply_options
        self.repairs = RepairLog(reply_options.repairs)
        self._raw = reply_options.mode == "raw"
        self._answer = GrowingText()
        self._text_beside_calls = GrowingText()
        self._splitter = Splitter(() if self._raw else reply_options.markers, opened=opened)
        self._calls_in_thought = self._calls_in_answer = self._unread = self.held = None
        if reply_options.tools and not self._raw:
            self._calls_in_thought = CallExtractor(reply_options.tools)
            if Repair.CALL_IN_TEXT in reply_options.repairs and not reply_options.wants_json:
                self._calls_in_answer = CallExtractor(reply_options.tools)
            if self._calls_in_answer and Repair.INVALID_CALL in reply_options.call_checks:
                self._unread = UnreadCalls(reply_options.tools, self._answer)
            if reply_options.call_checks:
                self.held = HeldCalls(index, reply_options, self.repairs)
        self._calls: CallNormalizer | None = None
        self._watch = LoopWatch() if reply_options.stops_loops else None
        self.stopped: Stop | None = None
        self._json = JsonFilter() if reply_options.wants_json and not self._raw else None
        mixes = reply_options.mode in ("inline", "content")
        self._mode: Mode = "separate" if mixes and self._json else reply_options.mode
        self._presenter = Presenter(index, self._mode)
        self._space = ""  # white space that counts only if more reasoning follows
        self._blank_answer = ""  # white space that counts only if an answer follows
        self._reasoning = GrowingText()
        # This and the written content are untrimmed, as the backend sent them.
        self.written_reasoning = GrowingText()
        self.written_content = GrowingText()
        self._check: AnswerCheck | None = None
        self.following_up = False
        self.has_calls = False
        self._freed_calls = False
        self.finish: Finish | None = None
        # This is how the choice had finished before a follow-up.
        self._first_finish: Finish | None = None

    @property
    def finish_reason(self) -> str | None:
        return self.finish.reason if self.finish else None

    @property
    def reasoning(self) -> str:
        return self._reasoning.text

    @property
    def answer(self) -> str:
        return self._answer.text

    @property
    def has_reasoning(self) -> bool:
        return bool(self._reasoning)

    @property
    def has_answer(self) -> bool:
        return bool(self._answer) or self.has_calls

    @property
    def is_answering(self) -> bool:
        """Whether the model has begun its answer, which may still be held back."""
        return bool(self._answer or self.has_calls or (self._check and self._check.is_holding))

    @property
    def answer_so_far(self) -> str:
        return self.answer + (self._check.held if self._check else "")

    @property
    def is_empty(self) -> bool:
        return not self.has_answer and (self.has_reasoning or not self._options.may_be_blank)

    @property
    def signed_off(self) -> bool:
        return self._check is not None and self._check.signed_off

    @property
    def shows_reasoning_as_content(self) -> bool:
        return self._mode == "content" and self.has_reasoning

    @property
    def thought_was_closed(self) -> bool:
        """Whether the engine has ended the thought with Turnout's closing sentence."""
        return self._budget is not None and self._budget.was_closed

    @property
    def is_over_budget(self) -> bool:
        return self._budget is not None and self._budget.has_ended_the_thought

    @property
    def call_fault(self) -> Repair | None:
        return self.held.fault if self.held else None

    @property
    def uses_markers(self) -> bool:
        return self._splitter.found_markers

    def shows_opened_thought(self) -> bool | None:
        """What a finished first reply suggests of its template, if anything."""
        if self._splitter.in_block and self.finish_reason == "stop":
            return False
        if self._options.may_be_blank:  # The client itself may have opened it.
            return None
        closer = None if self._reasoning else stray_closer(self.answer, self._options.markers)
        return bool(closer and f"\n{closer}\n" in self.answer) or None

    def add_reasoning(self, text: str, out: list[Event]) -> None:
        if not self._raw:
            self._splitter.server_has_split()
        self.written_reasoning.add(text)
        self._think(text, out)
        if self._watch and self._watch.feed(text):
            self._stop(Stop.LOOP)

    def add_content(self, text: str, out: list[Event]) -> None:
        self.written_content.add(text)
        if self._splitter.passes_all and self._answer and not self._check:
            self._say(text, out)
        else:
            self._route(self._splitter.feed(text), out)
        if self._check and self._check.is_derailed and not self.has_calls:
            self._stop(Stop.DERAILED)
        elif self._watch and self._watch.feed(text):
            self._stop(Stop.LOOP)

    def add_call(self, position: int, fragment: Json, out: list[Event]) -> None:
        if not self.has_calls:
            self._end_content(out)
            self._end_thought(out)
            self._flush_held_reasoning(out)
            self._flush_held_answer(out)
            self._presenter.close(out)
            self.has_calls = True
        ready = [(position, fragment)]
        if not self._raw and self._options.repairs:
            self._calls = self._calls or CallNormalizer(self._options.tools, self.repairs.use)
            ready = self._calls.add(position, fragment)
        self._pass_on(ready, out)
        arguments = as_object(fragment.get("function")).get("arguments")
        if self._watch and arguments and self._watch.feed(str(arguments)):
            self._stop(Stop.LOOP)

    def _pass_on(self, ready: Fragments, out: list[Event]) -> None:
        if self.held:
            self.held.add(ready, out)
        else:
            out += [ToolCall(self.index, *each) for each in ready]

    def keep_budget(self, now: float) -> None:
        """Stops a thought that is over its budget, unless it has ended or is writing a call."""
        if not self._budget or self.following_up or self.finish or self.is_answering:
            return
        has_ended = self.uses_markers and not self._splitter.in_block
        if not self._reasoning or has_ended or not self._budget.is_spent(now):
            return
        if not (self._calls_in_thought and self._calls_in_thought.is_holding_markup):
            self._budget.note_stop()
            self._stop(Stop.BUDGET)

    def _stop(self, why: Stop) -> None:
        self.stopped = why
        self.finish = Finish(self.index, "length")

    def end_attempt(self, out: list[Event], *, at_limit: bool = False) -> None:
        """The backend has finished this choice: nothing stays held back."""
        self._end_content(out)
        self._end_thought(out)
        at_limit = at_limit or self.finish_reason == "length"
        if not self.has_calls:
            self._free_calls(out, at_limit)
        if self._check and self._check.is_derailed and not self.has_answer:
            self._stop(Stop.DERAILED)
        self._flush_held_reasoning(out)
        self._flush_held_answer(out)
        if self._json and (text := self._json.end()):
            self._presenter.answer(text, out)
        claims_calls = self.finish_reason == "tool_calls" and not self.has_calls and not self._raw
        is_unfinished = (bool(self._calls) or claims_calls) and self._end_calls(out, at_limit)
        if self.held:
            is_cut = at_limit and is_unfinished and self.has_calls
            self.held.judge(was_stopped=is_cut or self.finish_reason == "content_filter")
            if not self.held.fault:
                self._release_calls(self.held, out)

    def _release_calls(self, held: HeldCalls, out: list[Event]) -> None:
        if held.release(out) and not self.has_calls:
            self.has_calls = True
            self._finish_with("tool_calls")

    @property
    def text_beside_calls(self) -> str:
        """The answer, without the calls that were read from it."""
        return self._text_beside_calls.text

    def take_second_try(self, second: "Choice", events: list[Event]) -> None:
        """`second` is a choice of its own, whose events were sent nowhere."""
        assert self.held
        calls = calls_from(events, second.answer)
        is_an_answer = not calls and second.has_answer and "{" not in second.answer
        if self.held.offer(calls, is_an_answer=is_an_answer):
            self.has_calls = True
            self._finish_with("tool_calls")

    def _free_calls(self, out: list[Event], at_limit: bool) -> None:
        calls: list[Call] = []
        if self._answer and self._calls_in_answer:
            rest, calls = self._calls_in_answer.end(self.answer)
            self._show_answer(rest, out)
            self._end_unread(out, at_limit and not calls)
            if calls:
                self.repairs.use(Repair.CALL_IN_TEXT)
        elif not self._answer and self._calls_in_thought:
            rest, calls = self._calls_in_thought.end()
            self._show_reasoning(rest, out)
            self._freed_calls = bool(calls)
        if calls and not self.stopped:
            self._finish_with("tool_calls")
        self._watch = None if calls else self._watch
        for position, call in enumerate(calls):
            function = {"name": call.name, "arguments": jsonio.dumps(call.arguments).decode()}
            fragment = {"id": new_call_id(), "type": "function", "function": function}
            self.add_call(position, fragment, out)

    def _end_unread(self, out: list[Event], is_cut: bool) -> None:
        if self._unread and self.held:
            markup, meant = self._unread.end(was_cut=is_cut)
            are_calls = bool(meant) and self.held.add_unread(markup, meant, is_cut=is_cut)
            self._present(markup, out, may_be_replaced=are_calls)

    def _end_calls(self, out: list[Event], at_limit: bool) -> bool:
        """Returns whether the last call is unfinished."""
        ready, is_cut = self._calls.end(at_limit=at_limit) if self._calls else ([], at_limit)
        if ready:
            self._pass_on(ready, out)
        self._calls = None
        reason = true_finish(self.finish_reason, has_calls=self.has_calls, is_cut=is_cut)
        if reason != self.finish_reason and self.repairs.use(Repair.FINISH_REASON):
            self._finish_with(reason)
        return is_cut

    def _finish_with(self, reason: str | None) -> None:
        self.finish = Finish(self.index, reason, self.finish.extra if self.finish else {})

    def break_off(self, out: list[Event]) -> None:
        """The reply ends in an error. A call that it was writing must not be run."""
        if self.has_answer or not self.following_up:
            self._end_content(out)
        self._flush_held_answer(out)
        if self._json and (text := self._json.end()):
            self._presenter.answer(text, out)
        if self.held:
            self.held.release_text(out)
        self._close_text(out)

    def _end_content(self, out: list[Event]) -> None:
        if not self._splitter.passes_all:
            self._route(self._splitter.end(), out)
        if self._check and (text := self._check.end(was_cut=self.finish_reason == "length")):
            self._say(text, out)

    def start_follow_up(
        self, suspicion: Suspicion, *, opened: bool, last_chance: bool, was_thanked: bool
    ) -> None:
        """Only an answer is wanted now. More reasoning would be an echo, or a second monologue."""
        reply_options = self._options
        self.following_up = True
        self._first_finish = self.finish
        self.finish = self.stopped = None
        self._watch = LoopWatch() if reply_options.stops_loops else None
        may_sign_off = was_thanked or not self.has_reasoning
        self._check = self._check_for(suspicion, last_chance, may_sign_off)
        self._splitter = Splitter(reply_options.markers, opened=opened, after_reasoning=True)
        self.written_content = GrowingText()
        self._blank_answer = ""
        if self._calls_in_thought:  # It may hold the last words of a follow-up that broke off.
            self._calls_in_thought.give_up()

    def end_follow_up(self) -> None:
        if not self.has_answer:
            self.finish = self._first_finish

    def settle(self, on_empty: str, out: list[Event]) -> str | None:
        """No more requests will be made. Returns what was done, if the choice was empty."""
        if self._freed_calls:
            return "tool_call"
        if not self.is_empty:
            return "follow_up" if self.following_up and not self.is_over_budget else None
        if self.shows_reasoning_as_content:
            return "promote"
        # Half a thought is no answer, unless the model itself had nothing to add to it.
        is_whole = self.signed_off or self.finish_reason in ("stop", None)
        wanted = on_empty == "promote" or (on_empty == "auto" and is_whole)
        return "promote" if wanted and not self._raw and self.promote(out) else "keep"

    def reasoning_is_the_json(self) -> bool:
        return self._json is not None and only_json(self.reasoning) is not None

    def promote(self, out: list[Event]) -> bool:
        """Make the reasoning the answer. Prose cannot stand in for JSON."""
        thought = answer_within(self.reasoning, self._options.markers)
        text = only_json(thought) or json_within(thought) if self._json else thought
        if not text:
            return False
        if text == thought:
            out.append(Promotion(self.index))
        self._answer.add(text)
        self._presenter.answer(text, out)
        return True

    def close(self, out: list[Event]) -> None:
        self._close_text(out)
        if self.held:
            self.held.release(out)

    def _close_text(self, out: list[Event]) -> None:
        if self._blank_answer and not self._answer and not self._reasoning:
            self._presenter.answer(self._blank_answer, out)
        self._presenter.close(out)

    def _route(self, pieces: list[Piece], out: list[Event]) -> None:
        for piece in pieces:
            if piece.is_reasoning:
                self._think(piece.text, out)
                continue
            self._end_thought(out)
            if self._reasoning and not (self._check or self._answer or self.has_calls):
                self._check = self._check_after_the_thought()
            if text := self._check.feed(piece.text) if self._check else piece.text:
                self._say(text, out)

    def _check_after_the_thought(self) -> AnswerCheck | None:
        """An engine does not say that a budget has cut the thought, so the signs must do."""
        if self._raw or self._mode == "content":
            return None
        if self.thought_was_closed:
            return self._check_for(Suspicion.CONTINUED, last_chance=not self._options.may_follow_up)
        ends_its_line = "\n" in self._space
        is_spent = self._budget and self._budget.may_have_been_cut
        looks_cut = is_spent or not (ends_its_line or self._reasoning.endswith(_SENTENCE_ENDS))
        if ends_its_line and not looks_cut:
            return None
        suspicion = Suspicion.LOOKS_CUT if looks_cut else Suspicion.MAY_BE_CUT
        return self._check_for(suspicion, last_chance=not self._options.may_follow_up)

    def _check_for(
        self, suspicion: Suspicion, last_chance: bool, may_sign_off: bool = True
    ) -> AnswerCheck:
        markers = () if self._json else self._options.markers  # JSON has a filter of its own.
        return AnswerCheck(markers, suspicion, last_chance=last_chance, may_sign_off=may_sign_off)

    def _think(self, text: str, out: list[Event]) -> None:
        self._show_thought(self._budget.feed(text) if self._budget else text, out)

    def _end_thought(self, out: list[Event]) -> None:
        if self._budget and (text := self._budget.end()):
            self._show_thought(text, out)

    def _show_thought(self, text: str, out: list[Event]) -> None:
        self._show_reasoning(
            self._calls_in_thought.feed(text) if self._calls_in_thought else text, out
        )

    def _show_reasoning(self, text: str, out: list[Event]) -> None:
        if self.following_up:
            return
        text = self._space + text if self._reasoning else text.lstrip()
        shown = text.rstrip()
        self._space = text[len(shown) :]
        if shown:
            self._reasoning.add(shown)
            self._presenter.reasoning(shown, out)

    def _flush_held_reasoning(self, out: list[Event]) -> None:
        if self._calls_in_thought:
            self._show_reasoning(self._calls_in_thought.give_up(), out)

    def _flush_held_answer(self, out: list[Event]) -> None:
        if self._calls_in_answer:
            self._show_answer(self._calls_in_answer.give_up(), out)
        if self._unread:
            self._present(self._unread.give_up(), out)

    def _say(self, text: str, out: list[Event]) -> None:
        if not self._answer and not self._raw:
            if text.isspace():
                self._blank_answer += text
                return
            text = self._blank_answer + text
            self._flush_held_reasoning(out)
        self._answer.add(text)
        self._show_answer(self._calls_in_answer.feed(text) if self._calls_in_answer else text, out)

    def _show_answer(self, text: str, out: list[Event]) -> None:
        if self._json:
            text = self._json.feed(text)
        elif self._unread:
            text = self._unread.feed(text)
        self._present(text, out)

    def _present(self, text: str, out: list[Event], *, may_be_replaced: bool = False) -> None:
        if not text:
            return
        if self.held:
            self._text_beside_calls.add(text)
            if may_be_replaced or (self.held.awaits_a_call and not self.has_calls):
                self._presenter.close(out)
                events: list[Event] = []
                self._presenter.answer(text, events)
                self.held.hold_text(events)
                return
        self._presenter.answer(text, out)
