"""Reading markup from a text that may not have arrived in full."""

import json
import math
import re
from typing import Any

from proxy.chat.calls.declared import Tools, declared_name

_SPACE = re.compile(r"\s*")
_NAME = re.compile(r"""[^\s<>{(\["']{0,200}""")
# An error this near the end of the text may be only a literal or an escape cut in two.
_LONGEST_JSON_TOKEN = 16
_FIRST_SLICE = 1024


class Unfinished(Exception):
    """More text could make this a call."""


class NotACall(Exception):
    """No further text could make this a call."""


def _finite(written: str) -> float:
    if not math.isfinite(number := float(written)):
        raise NotACall  # It could be passed on only as null.
    return number


_DECODER = json.JSONDecoder(strict=False, parse_constant=_finite, parse_float=_finite)


class Cursor:
    """Each method moves past what it returns, or raises Unfinished or NotACall."""

    def __init__(self, text: str, tools: Tools) -> None:
        self.text = text
        self.tools = tools
        self.at = 0
        self.broken_until = 0  # the end of any JSON that did not parse
        # These patterns were not found, and are not looked for again.
        self._absent: set[re.Pattern[str]] = set()

    def is_at_end(self) -> bool:
        self.at += len(self._match(_SPACE))
        return self.at == len(self.text)

    def _match(self, pattern: re.Pattern[str]) -> str:
        match = pattern.match(self.text, self.at)
        return match[0] if match else ""

    def peek(self, *options: str) -> str:
        """Returns the option that comes after any white space, or nothing.

        It does not move past it.
        """
        if self.is_at_end():
            return ""
        for option in options:
            if self.text.startswith(option, self.at):
                return option
        left = len(self.text) - self.at
        if any(left < len(each) and each.startswith(self.text[self.at :]) for each in options):
            raise Unfinished
        return ""

    def take_if(self, *options: str) -> str:
        option = self.peek(*options)
        self.at += len(option)
        return option

    def take(self, *options: str) -> str:
        if option := self.take_if(*options):
            return option
        raise Unfinished if self.is_at_end() else NotACall

    def word(self, pattern: re.Pattern[str]) -> str:
        """A word counts only once something follows it, since it could otherwise still grow."""
        self.is_at_end()
        word = self._match(pattern)
        if self.at + len(word) == len(self.text):
            raise Unfinished
        self.at += len(word)
        return word.strip()

    def tool_name(self) -> str:
        if name := declared_name(self.word(_NAME), self.tools):
            return name
        raise NotACall

    def text_before(self, closer: re.Pattern[str]) -> str:
        end = None if closer in self._absent else closer.search(self.text, self.at)
        if end is None:
            self._absent.add(closer)
            raise Unfinished
        text = self.text[self.at : end.start()]
        self.at = end.end()
        return text

    def json_value(self) -> Any:
        """It decodes a growing slice, since a decoder's error costs as much as the text."""
        self.is_at_end()
        start = self.at
        size = _FIRST_SLICE
        while True:
            text = self.text[start : start + size]
            try:
                found, length = _DECODER.raw_decode(text)
            except json.JSONDecodeError as error:
                if len(text) - error.pos > _LONGEST_JSON_TOKEN and "Unterminated" not in error.msg:
                    self.broken_until = start + error.pos
                    raise NotACall from None
                if len(text) < size:
                    raise Unfinished from None
                size *= 4
            except (ValueError, RecursionError):
                self.broken_until = start + len(text)
                raise NotACall from None
            else:
                self.at = start + length
                return found
