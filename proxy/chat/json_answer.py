"""Keeping `content` to the JSON when a request asks for JSON."""

import json
import re

_STRUCTURE = re.compile(r'\\.?|["{}]', re.DOTALL)
_VALUE_START = re.compile(r"[{\[]")
_MAX_FALSE_STARTS = 200
_DECODER = json.JSONDecoder()


def only_json(text: str) -> str | None:
    """The text without its code fence, if it is one JSON value and nothing else."""
    text = re.sub(r"^```(?:json)?|```$", "", text.strip()).strip()
    try:
        _DECODER.decode(text)
    except (ValueError, RecursionError):
        return None
    return text


def json_within(text: str) -> str | None:
    """The longest object or array among other words."""
    found: list[str] = []
    at = false_starts = 0
    while (start := _VALUE_START.search(text, at)) and false_starts < _MAX_FALSE_STARTS:
        try:
            _, at = _DECODER.raw_decode(text, start.start())
            found.append(text[start.start() : at])
        except json.JSONDecodeError as error:
            if error.pos >= len(text.rstrip()) or "Unterminated" in error.msg:
                return None  # The JSON was cut short, and its inner values are not the answer.
            at = max(error.pos, start.end())
            false_starts += 1
        except (ValueError, RecursionError):
            return None
    return max(reversed(found), key=len, default=None)


class ObjectScan:
    """Follows a JSON object as it arrives, to tell where it closes."""

    __slots__ = ("_depth", "_escape_open", "_in_string", "is_closed")

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = self._escape_open = self.is_closed = False

    @property
    def is_open(self) -> bool:
        return self._depth > 0

    def feed(self, text: str) -> str:
        """Returns the part that belongs to the object."""
        if self.is_closed or not text:
            return ""
        start = int(self._escape_open)
        self._escape_open = False
        for mark in _STRUCTURE.finditer(text, start):
            if mark[0] == "\\":
                self._escape_open = True
            elif mark[0] == '"':
                self._in_string = not self._in_string
            elif mark[0] in "{}" and not self._in_string:
                self._depth += 1 if mark[0] == "{" else -1
                if self._depth == 0:
                    self.is_closed = True
                    return text[: mark.end()]
        return text


class JsonFilter:
    """An answer that starts as an object streams until that closes. Any other is held whole."""

    def __init__(self) -> None:
        self._held: list[str] = []
        self._object: ObjectScan | None = None

    def feed(self, text: str) -> str:
        if not self._object and not self._held:
            text = text.lstrip()
            self._object = ObjectScan() if text.startswith("{") else None
        if self._object:
            return self._object.feed(text)
        if text:
            self._held.append(text)
        return ""

    def end(self) -> str:
        """An answer with no JSON in it is passed on, so that the client can see what went wrong."""
        text = "".join(self._held)
        self._held = []
        return only_json(text) or json_within(text) or text
