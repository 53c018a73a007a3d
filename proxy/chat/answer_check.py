"""Checks the answer that follows a cut thought, before the client sees it.

A model whose thought was ended for it can go off its rails. It then begins a turn of its own, or
goes on thinking where the answer belongs.
"""

import math
import re
from enum import Enum, auto
from functools import lru_cache

from proxy.chat.rescue import is_sign_off, is_surely_an_answer, marks_of, without_cut_mark
from proxy.chat.splitter import possible_marker_start
from proxy.config.marker_families import Markers


class Suspicion(Enum):
    """What came before the answer. It decides how much of the answer is held and checked."""

    MAY_BE_CUT = auto()  # The thought ended in mid-line, as a server's own budget leaves it.
    BUDGET = auto()  # The thought may have used up the budget that was asked for.
    CONTINUED = auto()  # Turnout closed the thought.
    AFRESH = auto()  # The request was sent again with thinking off.
    MAY_THINK = auto()  # Likewise, but the template may open a thought all the same.


# Each is a number of characters.
_HELD = {
    Suspicion.MAY_BE_CUT: 80,
    Suspicion.BUDGET: 240,
    Suspicion.CONTINUED: 1000,
    Suspicion.AFRESH: 120,
    Suspicion.MAY_THINK: math.inf,
}
_ROLES = ("user", "assistant", "system", "model")
# A list can begin with one of these words too, so prose or markup must follow.
_ROLE_LINE = re.compile(
    rf"\s*(?:{'|'.join(_ROLES)})[ \t]*\n\s*"
    r"(?=<|\S+ \S+ \S|[^\n]{0,20}[.!?。](?:\s|\Z)|[^\x00-\u2e7f]{6})"
)
_MONOLOGUE = re.compile(
    r"\s*(?:(?:okay|ok|alright|so|hmm+|well|now|first),? ){0,3}"
    r"(?:the user(?:'s question| is asking| asked| asks| wants me| wants to know)\b"
    r"|let(?:'s| me) (?:see|think)[.,…]|let me (?:try to )?figure\b)"
    r"|\s*(?:okay|ok|alright|hmm+), (?:so )?(?:i need to|i have to|the user)\b"
    r"|\s*(?:but )?wait, |\s*(?:好的|嗯)[，,](?:用户|我现在需要|我需要)",
    re.IGNORECASE,
)
_SECOND_THOUGHTS = re.compile(r"(?:^|[.!?] )(?:Wait|But wait|Hmm+)[,.] ", re.MULTILINE)


@lru_cache(maxsize=64)
def _any_mark(families: tuple[Markers, ...]) -> re.Pattern[str]:
    """One in backticks is only being talked about."""
    return re.compile(f"(?<!`)(?:{'|'.join(map(re.escape, marks_of(families))) or '(?!)'})")


class _MarkFilter:
    """Removes markers from a text that arrives in pieces, and any thought that begins a line."""

    def __init__(self, families: tuple[Markers, ...]) -> None:
        self._families = families
        self._unsure = ""  # This may be the beginning of a marker.
        self._previous = "\n"
        self._closers: tuple[str, ...] = ()  # of the thought that is being dropped

    def feed(self, text: str, *, final: bool = False) -> str:
        text, start, kept = self._previous + self._unsure + text, 1, []
        for mark in _any_mark(self._families).finditer(text, start):
            if not self._closers:
                kept.append(text[start : mark.start()])
                if text[mark.start() - 1] == "\n":
                    opened = (f for f in self._families if mark[0] in f.opens)
                    self._closers = tuple(closer for family in opened for closer in family.closes)
            elif mark[0] in self._closers:
                self._closers = ()
            start = mark.end()
        rest = text[start:]
        if final:
            sure = without_cut_mark(rest, self._families)
        else:
            sure = rest[: possible_marker_start(rest, marks_of(self._families))]
        self._unsure = "" if final else rest[len(sure) :]
        self._previous = text[start + len(sure) - 1]
        return "".join(kept) + ("" if self._closers else sure)


class AnswerCheck:
    """Holds the opening of an answer until it is known to be one, and then passes the text on."""

    def __init__(
        self, families: tuple[Markers, ...], suspicion: Suspicion, *, may_sign_off: bool = True
    ) -> None:
        self._families = families
        self._suspicion = suspicion
        self._may_sign_off = may_sign_off
        self._held: list[str] = []
        self._length = 0
        self._is_accepted = False
        self._marks = None if suspicion is Suspicion.MAY_BE_CUT else _MarkFilter(families)
        self.is_derailed = False
        self.signed_off = False

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def feed(self, text: str) -> str:
        if self._is_accepted:
            return self._marks.feed(text) if self._marks else text
        self._held.append(text)
        self._length += len(text)
        return self._judged(final=False) if self._has_seen_enough() else ""

    def end(self, *, was_cut: bool = False) -> str:
        if self._is_accepted:
            return self._marks.feed("", final=True) if self._marks else ""
        if was_cut and self._suspicion is Suspicion.MAY_THINK:
            text = "".join(self._held)
            self.is_derailed = bool(text) and self._after_a_thought(text) == text
        return self._judged(final=True)

    def _has_seen_enough(self) -> bool:
        if self._length < _HELD[self._suspicion]:
            if self._suspicion is not Suspicion.MAY_BE_CUT:
                return False
            # Nearly every answer shows with its first word that it is no role's name.
            word = "".join(self._held).lstrip().partition("\n")[0].rstrip()
            return not any(role.startswith(word) for role in _ROLES)
        return self._may_sign_off or is_surely_an_answer("".join(self._held))

    def _judged(self, *, final: bool) -> str:
        text, self._held, self._length = "".join(self._held), [], 0
        if self.is_derailed or not text:
            return ""
        if self._marks:
            text = self._after_a_thought(text)
        if role := _ROLE_LINE.match(text):
            # Asked afresh, the model has no rails to leave, and there is no further way to ask.
            self.is_derailed = self._suspicion not in (Suspicion.AFRESH, Suspicion.MAY_THINK)
            text = text[role.end() :]
        if self._marks:
            text = self._marks.feed(text, final=final)
            self.is_derailed = self.is_derailed or self._is_monologue(text)
        self.signed_off = (
            final and not self._may_sign_off and bool(text.strip()) and is_sign_off(text)
        )
        self._is_accepted = not (self.is_derailed or self.signed_off)
        return text if self._is_accepted else ""

    def _after_a_thought(self, text: str) -> str:
        """What stands before a closing marker that nothing opened was more thinking."""
        for mark in _any_mark(self._families).finditer(text):
            if mark.start() >= _HELD[self._suspicion]:
                break
            if any(mark[0] in family.opens for family in self._families):
                break
            is_closer = any(mark[0] in family.closes for family in self._families)
            if is_closer and (rest := text[mark.end() :].lstrip()):
                return rest
        return text

    def _is_monologue(self, text: str) -> bool:
        if _MONOLOGUE.match(text):
            return True
        # This is less sure, so it counts only where the model can still be asked afresh.
        is_continued = self._suspicion is Suspicion.CONTINUED
        return is_continued and bool(_SECOND_THOUGHTS.search(text, 0, int(_HELD[self._suspicion])))
