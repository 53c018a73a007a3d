"""Splits text that arrives in pieces into reasoning and answer, at the model's markers."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache

from proxy.config.marker_families import Markers


@dataclass(slots=True)
class Piece:
    is_reasoning: bool
    text: str


class _Place(Enum):
    BEFORE_ANSWER = auto()  # A marker may come next.
    IN_BLOCK = auto()
    IN_ANSWER = auto()


class _MarkerRole(Enum):
    OPENS_BLOCK = auto()
    OPENS_ANSWER = auto()
    STRAY_CLOSE = auto()


_Leading = dict[str, tuple[_MarkerRole, Markers]]


@lru_cache(maxsize=256)
def _leading_markers(families: tuple[Markers, ...], first_text: bool) -> _Leading:
    """What can come before the answer, longest first."""
    found: _Leading = {}
    for family in families:
        if first_text or not family.prose:
            found |= dict.fromkeys(family.closes, (_MarkerRole.STRAY_CLOSE, family))
            found |= dict.fromkeys(family.answer_opens, (_MarkerRole.OPENS_ANSWER, family))
            found |= dict.fromkeys(family.opens, (_MarkerRole.OPENS_BLOCK, family))
    return dict(sorted(found.items(), key=lambda item: -len(item[0])))


@lru_cache(maxsize=256)
def first_characters(families: tuple[Markers, ...]) -> frozenset[str]:
    return frozenset(marker[0] for marker in _leading_markers(families, first_text=True))


def possible_marker_start(text: str, markers: Iterable[str]) -> int:
    """Where the longest ending of `text` begins that more text could make a marker."""
    start = len(text)
    for marker in markers:
        at = text.find(marker[0], max(len(text) - len(marker), 0), start)
        while at >= 0 and not marker.startswith(text[at:]):
            at = text.find(marker[0], at + 1, start)
        start = start if at < 0 else at
    return start


class Splitter:
    """Any way of cutting a reply into pieces gives the same reasoning and the same answer."""

    def __init__(
        self, families: tuple[Markers, ...], *, opened: bool = False, after_reasoning: bool = False
    ) -> None:
        self._families = families
        self._place = _Place.BEFORE_ANSWER
        self._opened = opened and bool(families)
        self._held = ""
        self._closes: tuple[str, ...] = ()
        self._interrupts: tuple[str, ...] = ()
        self._after_reasoning = after_reasoning
        self.found_markers = False
        self.passes_all = False  # The answer has begun, and no marker counts any more.

    @property
    def in_block(self) -> bool:
        return self._place is _Place.IN_BLOCK

    def server_has_split(self) -> None:
        """A reasoning field arrived: the block is not open, and what follows is the answer."""
        self._opened = False
        self._after_reasoning = True

    def feed(self, text: str) -> list[Piece]:
        if self.passes_all:
            return [Piece(False, text)]
        is_first = self._place is _Place.BEFORE_ANSWER and not self._held and not self._opened
        first = text[:1].strip()
        if (
            is_first
            and first
            and not self._closes
            and first not in first_characters(self._families)
        ):
            self._place = _Place.IN_ANSWER
            self.passes_all = True
            return [Piece(False, text)]
        self._held += text
        return self._drain(final=False)

    def end(self) -> list[Piece]:
        return self._drain(final=True) if self._held else []

    def _drain(self, *, final: bool) -> list[Piece]:
        pieces: list[Piece] = []
        moved_on = True
        while self._held and moved_on:
            if self._place is _Place.BEFORE_ANSWER:
                moved_on = self._find_leading_marker(final)
            elif self._place is _Place.IN_BLOCK:
                moved_on = self._read_block(pieces, final)
            else:
                moved_on = False
                self._read_answer(pieces, final)
        return [piece for piece in pieces if piece.text]

    def _find_leading_marker(self, final: bool) -> bool:
        text = self._held.lstrip()
        if not text and not final:
            return False
        for marker, (role, family) in _leading_markers(
            self._families, not self._after_reasoning
        ).items():
            if text.startswith(marker):
                self._held = text[len(marker) :]
                self._enter(role, family)
                return True
            if not final and marker.startswith(text):
                return False
        if self._opened:
            self._open_block(self._families)
        else:
            self._place = _Place.IN_ANSWER
            self.passes_all = not self._closes
            self._held = text if self._after_reasoning else self._held
        return True

    def _enter(self, role: _MarkerRole, family: Markers) -> None:
        self._opened = False
        self._after_reasoning = self.found_markers = True
        if role is _MarkerRole.OPENS_BLOCK:
            self._open_block((family,))
        elif role is _MarkerRole.OPENS_ANSWER:
            self._closes = family.answer_closes

    def _open_block(self, families: tuple[Markers, ...]) -> None:
        self._place = _Place.IN_BLOCK
        self._opened = False
        self._after_reasoning = self.found_markers = True
        self._closes = tuple(marker for family in families for marker in family.closes)
        self._interrupts = tuple(marker for family in families for marker in family.interrupts)

    def _read_block(self, pieces: list[Piece], final: bool) -> bool:
        text = self._held
        markers = self._closes + self._interrupts
        found = [(at, marker) for marker in markers if (at := text.find(marker)) >= 0]
        if not found:
            cut = len(text) if final else possible_marker_start(text, markers)
            pieces.append(Piece(True, text[:cut]))
            self._held = text[cut:]
            return False
        at, marker = min(found)
        pieces.append(Piece(True, text[:at]))
        self._held = text[at:] if marker in self._interrupts else text[at + len(marker) :]
        self._place = _Place.BEFORE_ANSWER
        self._closes = ()
        return True

    def _read_answer(self, pieces: list[Piece], final: bool) -> None:
        """Inside a wrapper, its closing marker is dropped only at the very end."""
        text = self._held
        trimmed = text.rstrip()
        closer = next((marker for marker in self._closes if trimmed.endswith(marker)), None)
        if closer:
            cut = len(trimmed.removesuffix(closer).rstrip())
        elif final or not self._closes:
            cut = len(text)
        else:
            cut = len(text[: possible_marker_start(text, self._closes)].rstrip())
        pieces.append(Piece(False, text[:cut]))
        self._held = "" if final else text[cut:]


def split(text: str, families: tuple[Markers, ...]) -> tuple[str, str] | None:
    """The reasoning and answer of a whole text, or None if it has no closed markup."""
    splitter = Splitter(families)
    pieces = splitter.feed(text) + splitter.end()
    if splitter.in_block or not splitter.found_markers:
        return None
    reasoning = "".join(piece.text for piece in pieces if piece.is_reasoning)
    return reasoning.strip(), "".join(piece.text for piece in pieces if not piece.is_reasoning)


def stray_closer(text: str, families: tuple[Markers, ...]) -> str | None:
    """A closing marker with no opening one."""
    if any(map(text.__contains__, first_characters(families))):
        for family in families:
            if family.closes[0] in text and family.opens[0] not in text:
                return family.closes[0]
    return None
