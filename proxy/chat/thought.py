"""One choice's reasoning, on its way to the client."""

from proxy.chat.answer_check import Suspicion
from proxy.chat.budget_watch import BudgetWatch
from proxy.chat.calls.calls_in_text import CallExtractor
from proxy.chat.calls.declared import Tools
from proxy.chat.calls.formats import Call
from proxy.chat.events import Event
from proxy.chat.growing_text import GrowingText
from proxy.chat.presenter import Presenter

_SENTENCE_ENDS = tuple(each.encode() for each in '.!?。！？"”)]}*`$')


class Thought:
    """Owns the reasoning that was shown, and holds back an ending that may be a call to `tools`."""

    def __init__(
        self, presenter: Presenter, tools: Tools, budget: BudgetWatch | None, *, has_begun: bool
    ) -> None:
        self._has_begun = has_begun  # It began elsewhere, so its first white space counts.
        self._presenter = presenter
        self.watch_for(tools, budget)
        self.shown = GrowingText()
        self._space = ""  # white space that counts only if more reasoning follows
        self._is_muted = False

    def watch_for(self, tools: Tools, budget: BudgetWatch | None) -> None:
        self._budget = budget
        self._calls = CallExtractor(tools) if tools else None

    @property
    def was_closed(self) -> bool:
        """Whether the engine has ended it with Turnout's closing sentence."""
        return self._budget is not None and self._budget.was_closed

    @property
    def is_over_budget(self) -> bool:
        return self._budget is not None and self._budget.has_ended_the_thought

    def stops_at(self, now: float) -> bool:
        """Whether its budget ends it here. A call that it is writing may be finished first."""
        if not (self._budget and self.shown and self._budget.is_spent(now)):
            return False
        if self._calls and self._calls.is_holding_markup:
            return False
        self._budget.note_stop()
        return True

    def suspicion(self) -> Suspicion | None:
        """An engine does not say that a budget has cut the thought, so the signs must do."""
        if self.was_closed:
            return Suspicion.CONTINUED
        ends_its_line = "\n" in self._space
        is_spent = self._budget and self._budget.may_have_been_cut
        if is_spent or not (ends_its_line or self.shown.endswith(_SENTENCE_ENDS)):
            return Suspicion.LOOKS_CUT
        return None if ends_its_line else Suspicion.MAY_BE_CUT

    def add(self, text: str, out: list[Event]) -> None:
        self._look_for_calls(self._budget.feed(text) if self._budget else text, out)

    def end(self, out: list[Event]) -> None:
        if self._budget and (text := self._budget.end()):
            self._look_for_calls(text, out)

    def free_calls(self, out: list[Event]) -> list[Call]:
        """Returns the calls with which it ended, and shows the rest."""
        if not self._calls:
            return []
        rest, calls = self._calls.end()
        self._show(rest, out)
        return calls

    def flush(self, out: list[Event]) -> None:
        """Something else followed, so what was held back was only reasoning."""
        if self._calls:
            self._show(self._calls.give_up(), out)

    def mute(self) -> None:
        """Nothing more is shown, not even the last words of an attempt that broke off."""
        self._is_muted = True
        self.flush([])

    def _look_for_calls(self, text: str, out: list[Event]) -> None:
        self._show(self._calls.feed(text) if self._calls else text, out)

    def _show(self, text: str, out: list[Event]) -> None:
        if self._is_muted:
            return
        text = self._space + text if self.shown or self._has_begun else text.lstrip()
        shown = text.rstrip()
        self._space = text[len(shown) :]
        if shown:
            self.shown.add(shown)
            self._presenter.reasoning(shown, out)
