"""Checks the answer that follows a cut thought, before the client sees it.

A model whose thought was ended for it can go off its rails. It then begins a turn of its own, or
goes on thinking where the answer belongs.
"""

import re
import sys
from enum import Enum, auto
from functools import lru_cache

from proxy.chat.rescue import ECHO, is_sign_off, is_surely_an_answer, marks_of, without_cut_mark
from proxy.chat.splitter import possible_marker_start
from proxy.config.marker_families import Markers


class Suspicion(Enum):
    """What came before the answer. It decides how much of the answer is held and checked."""

    MAY_BE_CUT = auto()  # The thought ended with a sentence, but not with a line break.
    LOOKS_CUT = auto()  # It ended in mid-sentence, or may have used up its budget.
    CONTINUED = auto()  # Turnout closed the thought.
    AFRESH = auto()  # The request was sent again with thinking off.
    # Thinking was switched off too, but an unknown template may open a thought all the same.
    MAY_THINK = auto()


# Each is a number of characters.
_HELD = {
    Suspicion.MAY_BE_CUT: 40,
    Suspicion.LOOKS_CUT: 240,
    Suspicion.CONTINUED: 1000,
    Suspicion.AFRESH: 120,
    Suspicion.MAY_THINK: sys.maxsize,
}
_FIRST_REPLIES = (Suspicion.MAY_BE_CUT, Suspicion.LOOKS_CUT)
_FENCE = "```"
_ROLES = ("user", "assistant", "system", "model")
# A list of words can begin with one of these too.
_ROLE_LINE = re.compile(rf"\s*(?:{'|'.join(_ROLES)})[ \t]*\n\s*+(?![a-z_-]*(?:\n|\Z))")
_MONOLOGUE = re.compile(
    r"\s*(?:(?:okay|ok|alright|so|hmm+|well|now|first),? ){0,3}"
    r"(?:the user(?:'s question| is asking| asked| asks| wants me| wants to know)\b"
    r"|let(?:'s| me) (?:see|think)[.,…]|let me (?:try to )?figure\b)"
    r"|\s*(?:okay|ok|alright|hmm+), (?:so )?(?:i need to|i have to|the user)\b"
    r"|\s*(?:but )?wait, |\s*(?:好的|嗯)[，,](?:用户|我现在需要|我需要)",
    re.IGNORECASE,
)
_SECOND_THOUGHTS = re.compile(
    r"(?:^|[.!?] )(?:Wait|But wait|Hmm+)[,.] |^(?:user|assistant)\n", re.MULTILINE
)


@lru_cache(maxsize=64)
def _mark_or_fence(families: tuple[Markers, ...]) -> re.Pattern[str]:
    """A marker in quotes or backticks is only being talked about."""
    marks = "|".join(map(re.escape, marks_of(families))) or "(?!)"
    return re.compile(f"{_FENCE}|(?<![`'\"])(?:{marks})")


def _first_mark(text: str, families: tuple[Markers, ...], within: int) -> re.Match[str] | None:
    mark = _mark_or_fence(families).search(text)
    return mark if mark and mark[0] != _FENCE and mark.start() < within else None


class _MarkFilter:
    """Removes markers from a text that arrives in pieces, and any thought that begins a line.

    Fenced code is left as it is.
    """

    def __init__(self, families: tuple[Markers, ...]) -> None:
        self._families = families
        self._unsure = ""  # This may be the beginning of a marker.
        self._previous = "\n"
        self._closers: tuple[str, ...] = ()  # These would close the thought that is being dropped.
        self._is_in_code = False

    def feed(self, text: str, *, final: bool = False) -> str:
        text = self._previous + self._unsure + text
        start = 1
        kept = []
        for mark in _mark_or_fence(self._families).finditer(text, start):
            if self._closers:
                self._closers = () if mark[0] in self._closers else self._closers
            elif self._is_in_code or mark[0] == _FENCE:
                self._is_in_code ^= mark[0] == _FENCE
                kept.append(text[start : mark.end()])
            else:
                kept.append(text[start : mark.start()])
                if text[mark.start() - 1] == "\n":
                    opened = (f for f in self._families if mark[0] in f.opens)
                    self._closers = tuple(closer for family in opened for closer in family.closes)
            start = mark.end()
        rest = text[start:]
        if final:
            sure = without_cut_mark(rest, self._families)
        else:
            sure = rest[: possible_marker_start(rest, (_FENCE, *marks_of(self._families)))]
        self._unsure = "" if final else rest[len(sure) :]
        self._previous = text[start + len(sure) - 1]
        return "".join(kept) + ("" if self._closers else sure)


class AnswerCheck:
    """Holds the opening of an answer until it is known to be one, and then passes the text on.

    Where the model can be asked again, any sign of derailing rejects the answer. At the
    `last_chance`, a doubtful one is cleaned and held whole. It is then rejected only if it reads
    as a monologue and never came to an end.
    """

    def __init__(
        self,
        families: tuple[Markers, ...],
        suspicion: Suspicion,
        *,
        last_chance: bool,
        may_sign_off: bool = True,
    ) -> None:
        self._families = families
        self._suspicion = suspicion
        self._last_chance = last_chance
        self._may_sign_off = may_sign_off
        self._most_held = _HELD[suspicion]
        self._held: list[str] = []
        self._length = 0
        self._is_accepted = False
        self._marks: _MarkFilter | None = None
        self.is_derailed = False
        self.signed_off = False

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    @property
    def held(self) -> str:
        return "".join(self._held)

    def feed(self, text: str) -> str:
        if self._is_accepted:
            return self._marks.feed(text) if self._marks else text
        self._held.append(text)
        self._length += len(text)
        return self._judged(final=False, was_cut=False) if self._has_seen_enough() else ""

    def end(self, *, was_cut: bool) -> str:
        if self._is_accepted:
            return self._marks.feed("", final=True) if self._marks else ""
        return self._judged(final=True, was_cut=was_cut)

    def _has_seen_enough(self) -> bool:
        if self._length >= self._most_held:
            return self._may_sign_off or is_surely_an_answer(self.held)
        if self._most_held > _HELD[Suspicion.MAY_BE_CUT]:
            return False
        # Nearly every answer shows with its first word that it is no role's name.
        word = self.held.lstrip().partition("\n")[0].rstrip()
        return not any(role.startswith(word) for role in _ROLES)

    def _judged(self, *, final: bool, was_cut: bool) -> str:
        written = self.held
        self._held = []
        if self.is_derailed or not written:
            return ""
        # A first reply is changed only where it shows a sign of derailing.
        is_first = self._suspicion in _FIRST_REPLIES
        text = written if is_first else self._after_a_thought(written)
        is_doubtful = self._is_doubtful(text)
        if is_doubtful and not self._last_chance:
            self.is_derailed = True
            return ""
        if is_doubtful and not final:
            self._held = [written]
            self._most_held = sys.maxsize
            return ""
        if is_doubtful:
            text = self._after_a_thought(text)
            text = text[role.end() :] if (role := _ROLE_LINE.match(text)) else text
            text = ECHO.sub("", text) if self._echoes(text) else text
        if is_doubtful or not is_first:
            self._marks = _MarkFilter(self._families)
            text = self._marks.feed(text, final=final)
        self.is_derailed = was_cut and is_doubtful and bool(_MONOLOGUE.match(text))
        if final and not self._may_sign_off:
            self.signed_off = bool(text.strip()) and is_sign_off(text)
        self._is_accepted = not (self.is_derailed or self.signed_off)
        return text if self._is_accepted else ""

    def _after_a_thought(self, text: str) -> str:
        """What stands before a closing marker that nothing opened was more thinking."""
        mark = _first_mark(text, self._families, self._most_held)
        if mark and any(mark[0] in family.closes for family in self._families):
            return text[mark.end() :].lstrip() or text
        return text

    def _is_doubtful(self, text: str) -> bool:
        suspicion = self._suspicion
        opening = _HELD[self._suspicion]
        if _ROLE_LINE.match(text):
            return True
        if suspicion is Suspicion.MAY_BE_CUT:
            return False
        if suspicion is Suspicion.LOOKS_CUT and not self._last_chance:
            mark = _first_mark(text, self._families, opening)
            if mark and text[: mark.start()].endswith("\n"):
                return True
        has_doubts = suspicion is Suspicion.CONTINUED and _SECOND_THOUGHTS.search(text, 0, opening)
        return bool(has_doubts or _MONOLOGUE.match(text) or self._echoes(text))

    def _echoes(self, text: str) -> bool:
        opening = text[: _HELD[Suspicion.CONTINUED]]
        return self._suspicion is Suspicion.CONTINUED and ECHO.search(opening) is not None
