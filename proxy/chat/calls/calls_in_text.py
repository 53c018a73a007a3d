"""Tool calls that a server left as text, at the end of the reasoning or of the answer."""

import contextlib
import re

from proxy.chat.calls.cursor import Cursor, NotACall, Unfinished
from proxy.chat.calls.declared import Tools
from proxy.chat.calls.formats import BARE, CLOSERS, READERS, Call
from proxy.chat.splitter import possible_marker_start

MARKS = "|".join(re.escape(mark) for mark in READERS if mark != BARE)
_OPENER = re.compile(MARKS + r"""|\{(?=\s*(?:"name"|'name'|"type"|(?:["'][a-z]{0,4})?\Z))""")
_WORTH_A_LOOK = re.compile(r"[<\[{]|\s\Z")
_FENCE = re.compile(r"^ {0,3}(?:```|~~~)", re.MULTILINE)
_INSIDE_JSON = ("[", ",", "(", "=", '":')


def _calls_to_the_end(cursor: Cursor) -> list[Call]:
    calls: list[Call] = []
    try:
        while not cursor.is_at_end():
            if reader := READERS.get(cursor.take(*READERS, *CLOSERS)):
                calls += reader(cursor)
    except RecursionError:
        raise NotACall from None
    if not calls:
        raise Unfinished
    return calls


def _closing_calls(text: str, tools: Tools, *, final: bool) -> tuple[int, list[Call]] | None:
    """Finds the run of calls that ends the text.

    Until the text is `final`, a possible run counts.
    """
    cursor = Cursor(text, tools)
    while opener := _OPENER.search(text, cursor.at):
        if opener[0] != BARE or opener.start() >= cursor.broken_until:
            cursor.at = opener.start()
            try:
                return opener.start(), _calls_to_the_end(cursor)
            except NotACall:
                pass
            except Unfinished:
                # Anything that looks like a call inside this one is only its argument.
                return None if final else (opener.start(), [])
        cursor.at = max(cursor.at, opener.end())  # This way no part of the text is read twice.
    return None


def leading_calls(text: str, tools: Tools) -> tuple[list[Call], str]:
    """The calls with which a text begins, and the rest of it."""
    cursor = Cursor(text, tools)
    calls: list[Call] = []
    end = 0
    with contextlib.suppress(NotACall, Unfinished, RecursionError):
        while True:
            if reader := READERS.get(cursor.take(*READERS, *CLOSERS)):
                calls += reader(cursor)
            end = cursor.at
    return calls, text[end:]


def first_calls_in(prompt: str, tools: Tools) -> str | None:
    """The markup of the first calls in a prompt, if they are in a format that can be read back."""
    if not (opener := _OPENER.search(prompt)):
        return None
    markup = prompt[opener.start() :]
    calls, rest = leading_calls(markup, tools)
    return markup.removesuffix(rest) if calls else None


def is_quoted(markup: str, before: str) -> bool:
    line = before.rpartition("\n")[2]
    return (
        len(_FENCE.findall(before)) % 2 == 1
        or (line.count("`") % 2 == 1 and not _FENCE.match(line))
        or line.lstrip().startswith(">")
        or (line.isspace() and len(line.expandtabs(4)) >= 4 and not before.isspace())
        or (markup.startswith(BARE) and before.rstrip().endswith(_INSIDE_JSON))
    )


class CallExtractor:
    """Passes text on, but holds back an ending that is or may become a call."""

    def __init__(self, tools: Tools) -> None:
        self._tools = tools
        self._held: list[str] = []
        self._until_next_parse = 0

    @property
    def is_holding_markup(self) -> bool:
        return bool(self._held and _OPENER.search(self._held[0]))

    def feed(self, text: str) -> str:
        if not self._held and not _WORTH_A_LOOK.search(text):
            return text
        self._held.append(text)
        self._until_next_parse -= len(text)
        if self._until_next_parse > 0:
            return ""
        found = _closing_calls(text := self.give_up(), self._tools, final=False)
        released = text[: found[0] if found else possible_marker_start(text, READERS)].rstrip()
        if held := text[len(released) :]:
            self._held.append(held)
        # A long call is parsed again only when it has grown by an eighth, to keep the work linear.
        self._until_next_parse = len(held) // 8 if len(held) > 256 else 0
        return released

    def end(self, answer: str = "") -> tuple[str, list[Call]]:
        """The rest of the text, and the calls that close it. An `answer` may only quote them."""
        text = self.give_up()
        if found := _closing_calls(text, self._tools, final=True):
            start, calls = found
            if not answer or not is_quoted(text[start:], answer.removesuffix(text[start:])):
                return text[:start].rstrip(), calls
        return text, []

    def give_up(self) -> str:
        """Something else followed, so what was held was only text."""
        held = "".join(self._held)
        self._held = []
        self._until_next_parse = 0
        return held
