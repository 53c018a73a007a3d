"""A token count from the kinds of characters in a text, for when no tokenizer is at hand."""

import string
from typing import NamedTuple

_SHORTEST_SAMPLE = 100
_LEARNING_RATE = 0.7
_WEIGHT_RANGE = (0.25, 5.0)


def _byte_classes() -> bytes:
    table = bytearray(b"_" * 256)  # continuation bytes and controls
    for members, symbol in (
        (string.ascii_lowercase.encode(), b"a"),
        (string.ascii_uppercase.encode(), b"A"),
        (string.digits.encode(), b"0"),
        (string.punctuation.encode(), b"."),
        (b" \t", b" "),
        (b"\n", b"\n"),
        (range(0xC2, 0xE0), b"2"),  # accented Latin, Greek, Cyrillic, Hebrew, Arabic
        (range(0xE0, 0xE3), b"3"),  # Indic scripts, Thai, symbols
        (range(0xE3, 0xF0), b"C"),  # Chinese, Japanese, Korean
        (range(0xF0, 0xF5), b"4"),  # emoji
    ):
        for member in members:
            table[member] = symbol[0]
    return bytes(table)


_CLASSES = _byte_classes()


class Scripts(NamedTuple):
    """Tokens by script. Tokenizers differ little within one, and a lot between them."""

    prose: float
    code: float  # digits, punctuation and layout
    cjk: float
    other: float


def measure(text: str) -> Scripts:
    # Counting short patterns in a classified copy is many times faster than a regex.
    classes = text.encode(errors="replace").translate(_CLASSES)
    count = classes.count
    words = count(b" a") + count(b" A") + count(b"\na") + count(b"\nA")
    joined_words = count(b".a") + count(b".A") + count(b"aA") + count(b"0a") + count(b"0A")
    punctuation = count(b".") - 0.8 * count(b"..")
    return Scripts(
        prose=0.6 * words + 0.1 * count(b"a") + 0.3 * count(b"A"),
        code=0.6 * joined_words + 0.85 * count(b"0") + 0.85 * punctuation + count(b"\n"),
        cjk=count(b"C"),
        other=0.5 * count(b"2") + count(b"3") + 2 * count(b"4"),
    )


class TokenEstimator:
    """One model's weight for each script, corrected by the usage that its server reports."""

    def __init__(self) -> None:
        self._weights = [1.0] * len(Scripts._fields)

    def tokens(self, scripts: Scripts) -> int:
        return round(sum(w * n for w, n in zip(self._weights, scripts, strict=True)))

    def learn(self, scripts: Scripts, actual: int) -> None:
        guess = self.tokens(scripts)
        # Such a prompt is mostly the template, which says nothing about the text.
        if guess < _SHORTEST_SAMPLE:
            return
        # Each script takes the blame in proportion to its share of the text.
        step = _LEARNING_RATE * (actual - guess) / sum(n * n for n in scripts)
        lowest, highest = _WEIGHT_RANGE
        self._weights = [
            min(max(w + step * n, lowest), highest)
            for w, n in zip(self._weights, scripts, strict=True)
        ]
