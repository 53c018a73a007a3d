"""One choice's answer, on its way to the client."""

from proxy.chat.calls.calls_in_text import CallExtractor
from proxy.chat.calls.formats import Call
from proxy.chat.calls.held import HeldCalls
from proxy.chat.calls.unread import UnreadCalls
from proxy.chat.events import Event
from proxy.chat.growing_text import GrowingText
from proxy.chat.json_answer import JsonFilter
from proxy.chat.presenter import Presenter
from proxy.chat.reply_options import ReplyOptions
from proxy.config.repair_names import Repair


class Answer:
    """Owns the answer's text. It holds back what may be a call, or may stand around wanted JSON."""

    def __init__(self, presenter: Presenter, options: ReplyOptions, held: HeldCalls | None) -> None:
        self._presenter = presenter
        self.written = GrowingText()
        self.beside_calls = GrowingText()  # This leaves out the calls that were read from it.
        self._json = JsonFilter() if options.wants_json and options.mode != "raw" else None
        self._calls: CallExtractor | None = None
        self._unread: UnreadCalls | None = None
        self.look_for_calls(options, held)

    def look_for_calls(self, options: ReplyOptions, held: HeldCalls | None) -> None:
        self._held = held
        is_prose = options.mode != "raw" and not options.wants_json
        if is_prose and options.tools and Repair.CALL_IN_TEXT in options.repairs:
            self._calls = CallExtractor(options.tools)
            if Repair.INVALID_CALL in options.call_checks:
                self._unread = UnreadCalls(options.tools, self.written)

    def add(self, text: str, out: list[Event]) -> None:
        self.written.add(text)
        self._show(self._calls.feed(text) if self._calls else text, out)

    def promote(self, text: str, out: list[Event]) -> None:
        self.written.add(text)
        self._presenter.answer(text, out)

    def free_calls(self, out: list[Event], *, at_limit: bool) -> list[Call]:
        """Returns the calls with which it ended, and shows the rest."""
        if not self._calls:
            return []
        rest, calls = self._calls.end(self.written.text)
        self._show(rest, out)
        if self._unread and self._held:
            is_cut = at_limit and not calls
            markup, meant = self._unread.end(was_cut=is_cut)
            are_calls = bool(meant) and self._held.add_unread(markup, meant, is_cut=is_cut)
            self._present(markup, out, may_be_replaced=are_calls)
        return calls

    def flush(self, out: list[Event]) -> None:
        """Something else followed, so what was held back as a call was only text."""
        if self._calls:
            self._show(self._calls.give_up(), out)
        if self._unread:
            self._present(self._unread.give_up(), out)

    def end(self, out: list[Event]) -> None:
        self.flush(out)
        if self._json and (text := self._json.end()):
            self._presenter.answer(text, out)

    def _show(self, text: str, out: list[Event]) -> None:
        if self._json:
            text = self._json.feed(text)
        elif self._unread:
            text = self._unread.feed(text)
        self._present(text, out)

    def _present(self, text: str, out: list[Event], *, may_be_replaced: bool = False) -> None:
        if not text:
            return
        if self._held:
            self.beside_calls.add(text)
            if may_be_replaced or self._held.awaits_a_call:
                self._presenter.close(out)
                events: list[Event] = []
                self._presenter.answer(text, events)
                self._held.hold_text(events)
                return
        self._presenter.answer(text, out)
