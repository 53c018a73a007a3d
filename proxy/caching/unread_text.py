"""The part of a next turn's prompt that an engine has yet to read, and where to cut it."""

import re
from bisect import bisect_left
from typing import NamedTuple

_WORD_END = re.compile(r"[^\W\d](?= \w)|\n(?=\S)")
_SEARCHED = 64


class Written(NamedTuple):
    """A reply as the engine gave it. A template that only trims it has changed it too."""

    reasoning: str
    content: str


def common_length(one: str, other: str) -> int:
    return bisect_left(range(len(one)), True, key=lambda at: not other.startswith(one[: at + 1]))


def first_unread(asked: str, written: Written | None, following: str) -> int | None:
    """The engine holds the prompt `asked`, and then what it wrote. None means that it all stays."""
    same = common_length(asked, following)
    if same < len(asked) or written is None:
        return same
    rest = following[same:]
    thought, content = written.reasoning, written.content.rstrip()
    is_kept = thought in rest and content in rest if thought else rest.startswith(content)
    return None if is_kept else same


def end_of_step(text: str, start: int, length: int) -> int:
    """A cut between words leaves the tokens before it as they are in the whole text."""
    end = start + length
    if end + _SEARCHED >= len(text):
        return len(text)
    word_end = _WORD_END.search(text, end, end + _SEARCHED)
    return word_end.end() if word_end else end
