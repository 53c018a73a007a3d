"""Notices a stream that says the same thing over and over, in constant time for each token."""

import re
from collections import deque

_LEAST_REPEATS = 4
_LOOK_BYTES = 512
_LOOK_PIECES = 128  # It looks again after so many pieces, or after so many bytes.
# A tail of words must repeat for about 3,000 tokens, and any other tail for four times as long.
_LOOKS_FOR_WORDS = 22
_LOOKS_FOR_ANYTHING = 88
_LOOKS_BETWEEN_LONG_ONES = 8
# Zeros, empty cells, padding and lists of short labels repeat for a long time in honest data.
_DATA = re.compile(
    rb"0x[0-9a-f]+|\\[xu][0-9a-f]+|\d+[a-z]{0,3}|null|none|nil|nan|true|false|n/a|<[^<>]*>|A{4,}"
    rb"""|"[\w+:/-]{1,12}"|'[\w+:/-]{1,12}'""",
    re.IGNORECASE,
)
# This also matches the first byte of a letter in UTF-8.
_LETTER = re.compile(rb"[a-zA-Z\xc3-\xe1\xe3-\xef]")


def repeated_unit(tail: bytes) -> bytes | None:
    """The shortest text of which `tail` is only repeats."""
    longest = len(tail) // _LEAST_REPEATS
    period = tail.find(tail[:-longest], 1)
    return tail[:period] if period > 0 and tail.startswith(tail[period:]) else None


def _is_data(unit: bytes) -> bool:
    """A unit may begin in the middle of a value, so it is read among its neighbours."""
    repeats = unit * (3 + 12 // len(unit))
    blanked = _DATA.sub(lambda value: b"\0" * len(value[0]), repeats)
    middle = blanked[len(unit) : 2 * len(unit)]
    return not _LETTER.search(middle) and (b"\0" in middle or b"," in middle or b"|" in middle)


class LoopWatch:
    __slots__ = ("_fresh", "_looks", "_pieces", "_stretches")

    def __init__(self) -> None:
        self._fresh = bytearray()
        self._pieces = self._looks = 0
        self._stretches: deque[bytes] | None = None  # one for each of the latest looks

    def feed(self, text: str) -> bool:
        """Whether the stream is now in a loop."""
        self._fresh += text.encode("utf-8", "surrogatepass")
        self._pieces += 1
        while len(self._fresh) >= _LOOK_BYTES or self._pieces >= _LOOK_PIECES:
            if self._look():
                return True
        return False

    def _look(self) -> bool:
        matched = self._stretches = self._stretches or deque(maxlen=_LOOKS_FOR_ANYTHING)
        matched.append(bytes(self._fresh[:_LOOK_BYTES]))
        del self._fresh[:_LOOK_BYTES]
        self._pieces = 0
        self._looks += 1
        if self._looks < _LOOKS_FOR_WORDS:
            return False
        unit = repeated_unit(b"".join(list(matched)[-_LOOKS_FOR_WORDS:]))
        if unit and not _is_data(unit):
            return True
        is_due = self._looks >= _LOOKS_FOR_ANYTHING and not self._looks % _LOOKS_BETWEEN_LONG_ONES
        return is_due and repeated_unit(b"".join(matched)) is not None
