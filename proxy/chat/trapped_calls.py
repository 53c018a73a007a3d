"""Tool calls that a model wrote at the end of its reasoning, where no server looks for them."""

import json
import re
from functools import reduce
from itertools import islice
from typing import Any, NamedTuple

from proxy.chat.splitter import possible_marker_start
from proxy.core import jsonio
from proxy.core.jsonio import Json, as_object, objects_in

_OPENERS = ("<tool_call>", "<function=")
_OPENER = re.compile(r"<tool_call>(?:\s*<function=)?|<function=")
_SPACE = re.compile(r"\s*")
_NAME = re.compile(r"[^<>\n]{0,200}")
_PARAMETER_END = re.compile(r"</parameter>\s*(?=<parameter=|</function>)")
# An error this near the end of the text may be only a literal or an escape cut in two.
_LONGEST_JSON_TOKEN = 16
_FIRST_SLICE = 1024
_MOST_ALTERNATIVES = 100
_DECODER = json.JSONDecoder(strict=False)


class Call(NamedTuple):
    name: str
    arguments: Json


class _Unfinished(Exception):
    """More text could make this a call."""


class _NotACall(Exception):
    """No further text could."""


def _referenced(reference: object, root: Json) -> Json:
    if not isinstance(reference, str) or not reference.startswith("#/"):
        return {}
    return reduce(lambda schema, key: as_object(schema.get(key)), reference.split("/")[1:], root)


def _types_of(schema: Json, root: Json) -> list[Any]:
    types: list[Any] = []
    pending = [schema]
    for option in islice(pending, _MOST_ALTERNATIVES):  # references can go round in a circle
        declared, choices = option.get("type"), option.get("enum")
        types += declared if isinstance(declared, list) else [declared]
        if isinstance(choices, list) and any(isinstance(choice, str) for choice in choices):
            types.append("string")
        pending += objects_in(option.get("anyOf") or option.get("oneOf") or option.get("allOf"))
        if target := _referenced(option.get("$ref"), root):
            pending.append(target)
    return types


def _typed(text: str, types: list[Any]) -> Any:
    """Qwen writes every value as bare text; only the schema tells `7` from `"7"`."""
    word = text.strip()
    if "null" in types and word in ("null", "None"):
        return None
    if "string" in types:
        return text
    if "boolean" in types and word.lower() in ("true", "false"):
        return word.lower() == "true"
    try:
        return jsonio.loads(word)
    except ValueError:
        return text


class _Parser:
    """Looks for a run of calls that ends the text. No part of the text is read twice."""

    def __init__(self, text: str, tools: dict[str, Json]) -> None:
        self._text, self._tools, self._at = text, tools, 0
        self._values_may_end = True

    def closing_calls(self, *, final: bool) -> tuple[int, list[Call]] | None:
        """Where they begin. Unless the text is `final`, one that may yet become a call counts."""
        while opener := _OPENER.search(self._text, self._at):
            self._at = opener.start()
            try:
                return opener.start(), self._calls()
            except (_NotACall, _Unfinished) as problem:
                if isinstance(problem, _Unfinished) and not final:
                    return opener.start(), []
                self._at = max(self._at, opener.end())
        return None

    def _calls(self) -> list[Call]:
        calls = []
        while self._skip_space() < len(self._text):
            if self._take(*_OPENERS) == "<function=":
                calls.append(self._function())
                continue
            is_json = self._take("{", "<function=") == "{"
            calls.append(self._json_call() if is_json else self._function())
            self._take("</tool_call>")
        return calls

    def _skip_space(self) -> int:
        self._at += len(self._match(_SPACE))
        return self._at

    def _match(self, pattern: re.Pattern[str]) -> str:
        match = pattern.match(self._text, self._at)
        return match[0] if match else ""

    def _take(self, *options: str) -> str:
        self._skip_space()
        for option in options:
            if self._text.startswith(option, self._at):
                self._at += len(option)
                return option
        rest = self._text[self._at : self._at + _LONGEST_JSON_TOKEN]
        raise _Unfinished if any(option.startswith(rest) for option in options) else _NotACall

    def _name(self) -> str:
        name = self._match(_NAME)
        self._at += len(name)
        self._take(">")
        return name.strip()

    def _json_object(self) -> Json:
        """From a growing slice, since the decoder's errors cost as much as all the text before."""
        start, size = self._at - 1, _FIRST_SLICE
        while True:
            text = self._text[start : start + size]
            try:
                found, length = _DECODER.raw_decode(text)
            except json.JSONDecodeError as error:
                if len(text) - error.pos > _LONGEST_JSON_TOKEN and "Unterminated" not in error.msg:
                    raise _NotACall from None
                if len(text) < size:
                    raise _Unfinished from None
                size *= 4
            except (ValueError, RecursionError):
                raise _NotACall from None
            else:
                self._at = start + length
                return as_object(found)

    def _json_call(self) -> Call:
        call = self._json_object()
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters", {}))
        if isinstance(arguments, str):
            arguments = jsonio.object_or_none(arguments)
        if not isinstance(name, str) or name not in self._tools or not isinstance(arguments, dict):
            raise _NotACall
        return Call(name, arguments)

    def _function(self) -> Call:
        name = self._name()
        if name not in self._tools:
            raise _NotACall
        properties = as_object(self._tools[name].get("properties"))
        arguments = {}
        while self._take("<parameter=", "</function>") == "<parameter=":
            key = self._name()
            end = self._values_may_end and _PARAMETER_END.search(self._text, self._at)
            if not end:
                self._values_may_end = False
                raise _Unfinished
            value = self._text[self._at : end.start()].removeprefix("\n").removesuffix("\n")
            types = _types_of(as_object(properties.get(key)), self._tools[name])
            arguments[key] = _typed(value, types)
            self._at = end.end()
        return Call(name, arguments)


class CallTrap:
    """Passes reasoning on, but holds back an ending that is or may become a call."""

    def __init__(self, tools: dict[str, Json]) -> None:
        self._tools = tools
        self._held = ""
        self._next_parse_at = 0

    def feed(self, text: str) -> str:
        self._held += text
        if len(self._held) < self._next_parse_at:
            return ""
        released, _ = self._release(final=False)
        # A long call is parsed again only when it has grown by an eighth, to keep the work linear.
        size = len(self._held)
        self._next_parse_at = size + size // 8 if size > 256 else 0
        return released

    def end(self) -> tuple[str, list[Call]]:
        """The reasoning ended with no answer: the rest of its text, and the calls that close it."""
        return self._release(final=True)

    def give_up(self) -> str:
        """An answer followed, so what was held was only musing."""
        held, self._held, self._next_parse_at = self._held, "", 0
        return held

    def _release(self, *, final: bool) -> tuple[str, list[Call]]:
        text = self._held
        if found := _Parser(text, self._tools).closing_calls(final=final):
            start, calls = found
            self._held = "" if final else text[start:]
            return text[:start], calls
        cut = len(text) if final else possible_marker_start(text, _OPENERS)
        self._held = text[cut:]
        return text[:cut], []
