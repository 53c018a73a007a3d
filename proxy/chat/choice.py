"""One choice of a reply, from what the backend wrote to what the client gets."""

from proxy.chat.answer import Answer
from proxy.chat.answer_check import AnswerCheck, Suspicion
from proxy.chat.budget_watch import BudgetWatch
from proxy.chat.calls.held import HeldCall, HeldCalls, absorb
from proxy.chat.calls.normalize import CallNormalizer, Fragments, new_call_id, true_finish
from proxy.chat.calls.second_try import calls_from
from proxy.chat.events import Event, Finish, Promotion, ToolCall
from proxy.chat.growing_text import GrowingText
from proxy.chat.json_answer import json_within, only_json
from proxy.chat.loops import LoopWatch
from proxy.chat.presenter import Presenter
from proxy.chat.reply_options import RepairLog, ReplyOptions
from proxy.chat.rescue import answer_within
from proxy.chat.splitter import Piece, Splitter, stray_closer
from proxy.chat.stops import Stop
from proxy.chat.thought import Thought
from proxy.config.model_settings import Mode
from proxy.config.repair_names import Repair
from proxy.core import jsonio
from proxy.core.jsonio import Json, as_object


class Choice:
    """Parts what all attempts write for one choice into its thought, its answer and its calls.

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
        self.index = index
        self._options = reply_options
        self.repairs = RepairLog(reply_options.repairs)
        self._raw = reply_options.mode == "raw"
        self._wants_json = reply_options.wants_json and not self._raw
        mixes = reply_options.mode in ("inline", "content")
        self._mode: Mode = "separate" if mixes and self._wants_json else reply_options.mode
        self._presenter = Presenter(index, self._mode)
        self._splitter = Splitter(() if self._raw else reply_options.markers, opened=opened)
        tools = {} if self._raw else reply_options.tools
        self.held = self._new_held_calls()
        self._thought = Thought(self._presenter, tools, budget, has_begun=reply_options.resumes)
        self._answer = Answer(self._presenter, reply_options, self.held)
        self._calls: CallNormalizer | None = None
        self._passed_on: dict[int, HeldCall] = {}  # These calls were not held.
        self._watch = LoopWatch() if reply_options.stops_loops else None
        self.stopped: Stop | None = None
        self._blank_answer = ""  # white space that counts only if an answer follows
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

    def _new_held_calls(self) -> HeldCalls | None:
        options = self._options
        is_checked = options.tools and options.call_checks and not self._raw
        return HeldCalls(self.index, options, self.repairs) if is_checked else None

    def take_over_checks(self, options: ReplyOptions, budget: BudgetWatch | None) -> None:
        """Another Turnout had checked it so far, and an engine now goes on with it."""
        self._options = options
        self.repairs = RepairLog(options.repairs)
        self.held = self._new_held_calls()
        self._thought.watch_for({} if self._raw else options.tools, budget)
        self._answer.look_for_calls(options, self.held)
        self._watch = LoopWatch() if options.stops_loops else None

    @property
    def finish_reason(self) -> str | None:
        return self.finish.reason if self.finish else None

    @property
    def reasoning(self) -> str:
        return self._thought.shown.text

    @property
    def answer(self) -> str:
        return self._answer.written.text

    @property
    def has_reasoning(self) -> bool:
        return bool(self._thought.shown)

    @property
    def has_answer(self) -> bool:
        return bool(self._answer.written) or self.has_calls

    @property
    def is_answering(self) -> bool:
        """Whether the model has begun its answer, which may still be held back."""
        return bool(
            self._answer.written or self.has_calls or (self._check and self._check.is_holding)
        )

    @property
    def answer_so_far(self) -> str:
        return self.answer + (self._check.held if self._check else "")

    @property
    def is_empty(self) -> bool:
        return not self.has_answer and (self.has_reasoning or not self._options.may_be_blank)

    @property
    def may_follow_up(self) -> bool:
        return self._options.may_follow_up

    @property
    def signed_off(self) -> bool:
        """After a thought that a budget has cut, a sign-off does not mean that it was complete."""
        return self._check is not None and self._check.signed_off and not self.is_over_budget

    @property
    def shows_reasoning_as_content(self) -> bool:
        return self._mode == "content" and self.has_reasoning

    @property
    def thought_was_closed(self) -> bool:
        return self._thought.was_closed

    @property
    def is_over_budget(self) -> bool:
        return self._thought.is_over_budget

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
        closer = None if self._thought.shown else stray_closer(self.answer, self._options.markers)
        return bool(closer and f"\n{closer}\n" in self.answer) or None

    def add_reasoning(self, text: str, out: list[Event]) -> None:
        if not self._raw:
            self._splitter.server_has_split()
        self.written_reasoning.add(text)
        self._thought.add(text, out)
        if self._watch and self._watch.feed(text):
            self._stop(Stop.LOOP)

    def add_content(self, text: str, out: list[Event]) -> None:
        self.written_content.add(text)
        if self._splitter.passes_all and self._answer.written and not self._check:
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
            self._thought.end(out)
            self._thought.flush(out)
            self._answer.flush(out)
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
            for position, fragment in ready:
                absorb(self._passed_on, position, fragment)

    @property
    def sent_calls(self) -> dict[int, HeldCall]:
        return self.held.sent if self.held else self._passed_on

    def keep_budget(self, now: float) -> None:
        if self.following_up or self.finish or self.is_answering:
            return
        has_ended = self.uses_markers and not self._splitter.in_block
        if not has_ended and self._thought.stops_at(now):
            self._stop(Stop.BUDGET)

    def _stop(self, why: Stop) -> None:
        self.stopped = why
        self.finish = Finish(self.index, "length")

    def end_attempt(self, out: list[Event], *, at_limit: bool = False) -> None:
        """The backend has finished this choice: nothing stays held back."""
        self._end_content(out)
        self._thought.end(out)
        at_limit = at_limit or self.finish_reason == "length"
        if not self.has_calls:
            self._free_calls(out, at_limit)
        if self._check and self._check.is_derailed and not self.has_answer:
            self._stop(Stop.DERAILED)
        self._thought.flush(out)
        self._answer.end(out)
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
        return self._answer.beside_calls.text

    def take_second_try(self, second: "Choice", events: list[Event]) -> None:
        """`second` is a choice of its own, whose events were sent nowhere."""
        assert self.held
        calls = calls_from(events, second.answer)
        is_an_answer = not calls and second.has_answer and "{" not in second.answer
        if self.held.offer(calls, is_an_answer=is_an_answer):
            self.has_calls = True
            self._finish_with("tool_calls")

    def _free_calls(self, out: list[Event], at_limit: bool) -> None:
        if not self._answer.written:
            calls = self._thought.free_calls(out)
            self._freed_calls = bool(calls)
        elif calls := self._answer.free_calls(out, at_limit=at_limit):
            self.repairs.use(Repair.CALL_IN_TEXT)
        if calls and not self.stopped:
            self._finish_with("tool_calls")
        self._watch = None if calls else self._watch
        for position, call in enumerate(calls):
            function = {"name": call.name, "arguments": jsonio.dumps(call.arguments).decode()}
            fragment = {"id": new_call_id(), "type": "function", "function": function}
            self.add_call(position, fragment, out)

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
        self._answer.end(out)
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
        self._thought.mute()

    def end_follow_up(self) -> None:
        if not self.has_answer:
            self.finish = self._first_finish

    def settle(self, out: list[Event]) -> str | None:
        """No more requests will be made. Returns what was done, if the choice was empty."""
        if self._freed_calls:
            return "tool_call"
        if not self.is_empty:
            return "follow_up" if self.following_up and not self.is_over_budget else None
        if self.shows_reasoning_as_content:
            return "promote"
        # Half a thought is no answer, unless the model itself had nothing to add to it.
        is_whole = self.signed_off or self.finish_reason in ("stop", None)
        on_empty = self._options.on_empty
        wanted = on_empty == "promote" or (
            on_empty == "auto" and is_whole and not self.is_over_budget
        )
        return "promote" if wanted and not self._raw and self.promote(out) else "keep"

    def reasoning_is_the_json(self) -> bool:
        return self._wants_json and only_json(self.reasoning) is not None

    def promote(self, out: list[Event]) -> bool:
        """Make the reasoning the answer. Prose cannot stand in for JSON."""
        thought = answer_within(self.reasoning, self._options.markers)
        text = only_json(thought) or json_within(thought) if self._wants_json else thought
        if not text:
            return False
        if text == thought:
            out.append(Promotion(self.index))
        self._answer.promote(text, out)
        return True

    def close(self, out: list[Event]) -> None:
        self._close_text(out)
        if self.held:
            self.held.release(out)

    def _close_text(self, out: list[Event]) -> None:
        if self._blank_answer and not self._answer.written and not self._thought.shown:
            self._presenter.answer(self._blank_answer, out)
        self._presenter.close(out)

    def _route(self, pieces: list[Piece], out: list[Event]) -> None:
        for piece in pieces:
            if piece.is_reasoning:
                self._thought.add(piece.text, out)
                continue
            self._thought.end(out)
            if self._thought.shown and not (self._check or self._answer.written or self.has_calls):
                self._check = self._check_after_the_thought()
            if text := self._check.feed(piece.text) if self._check else piece.text:
                self._say(text, out)

    def _check_after_the_thought(self) -> AnswerCheck | None:
        is_taken_as_it_is = self._raw or self._mode == "content" or self._options.is_mended
        if is_taken_as_it_is or (suspicion := self._thought.suspicion()) is None:
            return None
        return self._check_for(suspicion, last_chance=not self._options.may_follow_up)

    def _check_for(
        self, suspicion: Suspicion, last_chance: bool, may_sign_off: bool = True
    ) -> AnswerCheck:
        markers = () if self._wants_json else self._options.markers  # JSON has a filter of its own.
        return AnswerCheck(markers, suspicion, last_chance=last_chance, may_sign_off=may_sign_off)

    def _say(self, text: str, out: list[Event]) -> None:
        if not self._answer.written and not self._raw:
            if text.isspace():
                self._blank_answer += text
                return
            text = self._blank_answer + text
            self._thought.flush(out)
        self._answer.add(text, out)
