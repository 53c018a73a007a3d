"""Calls that were plainly meant, and that could not be read from the text."""

import re
from itertools import pairwise
from typing import NamedTuple

from proxy.chat.calls.calls_in_text import MARKS, is_quoted, leading_calls
from proxy.chat.calls.declared import Tools, declared_name
from proxy.chat.calls.formats import CLOSERS
from proxy.chat.growing_text import GrowingText
from proxy.chat.json_answer import only_json
from proxy.core.jsonio import Json

_NAME = r"""["']name["']\s{0,8}:\s{0,8}["']([^"'\s]{1,200})["']"""
_BARE = rf"\{{\s{{0,8}}{_NAME}"
_OPENER = re.compile(f"{MARKS}|{_BARE}")
# A bare call is one that begins a line, unless a tag stands before it.
_NEXT_CALL = re.compile(rf"(?:(?:{MARKS})\s*+)+\{{?|^{_BARE}", re.MULTILINE)
_NAME_IN_JSON = re.compile(_NAME)
_NAME_AFTER_MARKS = re.compile(rf"(?:(?:{MARKS})\s*+)+(?:call:)?([\w.:-]{{1,200}})\s*[>({{\[<\"]")
_OPENS_AS_JSON = re.compile(rf"(?:(?:{MARKS})\s*+)+(?:[\[{{]|\Z)")
_HAS_ARGUMENTS = re.compile(r"""["']arguments["']\s*:""")
_TAGS = tuple(closer for closer in CLOSERS if closer.startswith("<"))
_WORDS_AFTER_A_CLOSER = re.compile(rf"(?:{'|'.join(map(re.escape, _TAGS))})\s*+[^<\[{{;]")
_CALL_ENDS = ("}", "]", ")", ">", "},")
_SENTENCE_ENDS = tuple(".:!?。：！？>")
_LONGEST_CLOSER = 64
_MOST_OPENERS = 32  # A text that names more marks than this only talks about them.
MOST_CALLS = 64  # A longer run is not asked for again.


class MeantCall(NamedTuple):
    name: str
    arguments: Json | None  # It is None if they could not be read.
    written: str = ""


def _is_an_example(markup: str, before: str) -> bool:
    """A tag in mid-sentence is only being talked about, and so is a bare call after any words."""
    words = before.strip() if markup.startswith("{") else before.rpartition("\n")[2].strip()
    return bool(words) and (markup.startswith("{") or not words.endswith(_SENTENCE_ENDS))


def _is_closed(markup: str) -> bool:
    """What looks like a call inside one that is still open is only its argument."""
    is_json = markup.startswith("{") or _OPENS_AS_JSON.match(markup)
    return markup.endswith(_TAGS) or bool(is_json and markup.endswith(_CALL_ENDS))


class UnreadCalls:
    """Gets what the CallExtractor passed on, and holds it from a call that was not read.

    It never holds prose for long: a mark counts only if JSON or a declared tool's name follows.
    """

    def __init__(self, tools: Tools, answer: GrowingText) -> None:
        """`answer` is all that the model has written of it so far, which is only read."""
        self._tools = tools
        self._answer = answer
        self._held = GrowingText()
        self._tail = ""
        self._openers_left = _MOST_OPENERS

    def feed(self, text: str) -> str:
        start = 0 if self._held else self._start_in(text)
        if start == len(text):
            return text
        self._held.add(text[start:])
        recent = self._tail + text[start:]
        self._tail = recent.rstrip()[-_LONGEST_CLOSER:]
        return text[:start] + (self.give_up() if _WORDS_AFTER_A_CLOSER.search(recent) else "")

    def _start_in(self, text: str) -> int:
        for opener in _OPENER.finditer(text):
            if not self._openers_left:
                break
            self._openers_left -= 1
            markup = text[opener.start() :]
            if _OPENS_AS_JSON.match(markup) or self._names_in(markup):
                before = self._answer.text.rpartition(markup)[0]
                if not _is_an_example(markup, before) and not is_quoted(markup, before):
                    return len(text[: opener.start()].rstrip())
        return len(text)

    def _names_in(self, markup: str) -> list[str]:
        if name := _NAME_AFTER_MARKS.match(markup):
            written = [name[1]]
        elif _OPENS_AS_JSON.match(markup) or markup.startswith("{"):
            written = _NAME_IN_JSON.findall(markup)[:MOST_CALLS]
        else:
            written = []
        return list(filter(None, (declared_name(each, self._tools) for each in written)))

    def give_up(self) -> str:
        held = self._held.text
        self._held.clear()
        self._tail = ""
        return held

    def end(self, *, was_cut: bool) -> tuple[str, list[MeantCall]]:
        """The text that was held, and its calls. There are none if any part of it is no call."""
        held = self.give_up()
        markup = held.strip()
        starts = [each.start() for each in _NEXT_CALL.finditer(markup)]
        if not starts or len(starts) > MOST_CALLS:
            return held, []
        calls: list[MeantCall] = []
        for start, end in pairwise([*starts, len(markup)]):
            part = markup[start:end].strip()
            is_last = end == len(markup)
            found = self._calls_in(part, was_cut and is_last)
            is_whole = is_last or _is_closed(part) or not any(each.written for each in found or ())
            if found is None or not is_whole:
                return held, []
            calls += found
        return held, calls

    def _calls_in(self, markup: str, was_cut: bool) -> list[MeantCall] | None:
        calls, rest = leading_calls(markup, self._tools)
        if calls and not rest:
            return [MeantCall(*call) for call in calls]
        if calls and rest.lstrip()[0].isalnum():  # Words follow it.
            return None
        names = self._names_in(markup)
        if was_cut:  # The limit can fall before the name.
            return [MeantCall(name, None) for name in names or [""]]
        # An answer can be such JSON too, or such a dict.
        is_data = markup.startswith("{") and (
            not _HAS_ARGUMENTS.search(markup) or only_json(markup)
        )
        if is_data or not (names and markup.endswith(_CALL_ENDS)):
            return None
        return [MeantCall(name, None, markup) for name in names]
