"""Measuring a thought against its budget, as the thought arrives."""

import math

from proxy.chat.splitter import possible_marker_start
from proxy.chat.thinking import Thinking

_FEWEST_CHARACTERS_A_TOKEN = 2
_USUAL_CHARACTERS_A_TOKEN = 4
_LONGEST_TOKEN = 16
# An engine that keeps the budget counts in its own way, so it may go over by a little.
_LEEWAY = 16
# A thought can end with the first word or two of the closing sentence by itself.
_SURELY_THE_CLOSING = 10


class BudgetWatch:
    """Owns the count of one choice's thought, and takes Turnout's closing sentence out of it.

    An engine may ignore a budget without saying so. The thought is therefore watched even where
    the engine `is_trusted` to end it.
    """

    def __init__(self, thinking: Thinking, *, is_trusted: bool) -> None:
        self._engine_budget = thinking.budget if is_trusted else None
        self._most_tokens = thinking.budget or math.inf
        if self._engine_budget:
            self._most_tokens += _LEEWAY + self._engine_budget // _LEEWAY
        self._most_seconds = thinking.seconds or math.inf
        self._closing = thinking.closing.strip() if self._engine_budget else ""
        self._held = ""  # This may be the beginning of the closing sentence.
        self._tokens = self._length = 0
        self._began: float | None = None
        self.was_closed = False  # The engine has ended the thought with the closing sentence.
        self._was_stopped = False

    def feed(self, text: str) -> str:
        """Returns what the model itself wrote."""
        if self._closing:
            text, closing, _ = (self._held + text).partition(self._closing)
            self.was_closed |= bool(closing)
            start = len(text) if closing else possible_marker_start(text, (self._closing,))
            text, self._held = text[:start], text[start:]
        self._length += len(text)
        # Most servers send each token by itself.
        is_several = len(text) > _LONGEST_TOKEN
        self._tokens += len(text) // _USUAL_CHARACTERS_A_TOKEN if is_several else bool(text)
        return text

    def end(self) -> str:
        """The output limit can fall inside the closing sentence."""
        held, self._held = self._held, ""
        return held if len(held) < _SURELY_THE_CLOSING else ""

    @property
    def may_have_been_cut(self) -> bool:
        """Whether the thought is long enough for the engine to have ended it."""
        return self._length >= _FEWEST_CHARACTERS_A_TOKEN * (self._engine_budget or math.inf)

    @property
    def has_ended_the_thought(self) -> bool:
        return self.was_closed or self._was_stopped

    def note_stop(self) -> None:
        self._was_stopped = True

    def is_spent(self, now: float) -> bool:
        """The time runs from the first call, so that reading the prompt does not count."""
        self._began = now if self._began is None else self._began
        is_over = self._tokens >= self._most_tokens or now - self._began >= self._most_seconds
        return is_over and not self.was_closed
