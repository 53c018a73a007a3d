"""Arguments in the types and shapes that their schema declares, where nothing need be guessed."""

import ast
import math
import re
from collections.abc import Iterator
from typing import Any

from proxy.core import jsonio
from proxy.core.jsonio import Json, as_object, objects_in

_TYPE_NAMES: dict[type, str] = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_ALTERNATIVES = ("anyOf", "oneOf", "allOf")
_WRAPPERS = ("arguments", "parameters", "properties")
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_LONGEST_PYTHON_LITERAL = 4096
_MOST_STEPS = 20_000  # A step is one subschema tried on one value, or one character read.
_ENUM_VALUES_IN_A_STEP = 16
_LARGEST_EXACT_FLOAT = 1 << 53
# Such a text might be several items, as a command with its arguments is, or none.
_MAY_BE_A_LIST = re.compile(r"[,;|\s，、]|\A(?:[\[({]|\Z)")


def _types_of(options: list[Json]) -> set[str]:
    """It is empty if any type may do."""
    types: set[str] = set()
    for option in options:
        if declared := option.get("type"):
            types.update(declared if isinstance(declared, list) else [declared])
        elif values := [option["const"]] if "const" in option else option.get("enum"):
            types.update(_TYPE_NAMES.get(type(each), "") for each in values)
        elif not any(map(option.get, _ALTERNATIVES)):
            return set()
    return types | {"integer"} if "number" in types else types


def _has_type(value: object, types: set[str]) -> bool:
    is_whole = type(value) is float and value.is_integer() and "integer" in types
    return not types or is_whole or _TYPE_NAMES.get(type(value)) in types


def _written_in(text: str) -> Iterator[Any]:
    """The value that a text spells, as JSON or as Python would print it."""
    text = text.strip()
    if text.lower() in _WORDS:
        yield _WORDS[text.lower()]
        return
    try:
        value = jsonio.loads(text)
    except ValueError:
        if text[:1] not in "[{" or "\\" in text or len(text) > _LONGEST_PYTHON_LITERAL:
            return
        try:
            value = jsonio.loads(jsonio.dumps(ast.literal_eval(text)))
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            return
    if isinstance(value, float):
        if not math.isfinite(value) or abs(value) > _LARGEST_EXACT_FLOAT:
            return
        value = int(value) if value.is_integer() else value
    yield value


def _readings(value: Any) -> Iterator[Any]:
    """The plainest comes first. A fraction is never text, since 3.10 would become 3.1."""
    if isinstance(value, str):
        yield from _written_in(value)
    elif isinstance(value, int):
        yield jsonio.dumps(value).decode()
    if isinstance(value, list):
        if len(value) == 1 and not isinstance(value[0], list):
            yield value[0]
            yield from (each for each in _readings(value[0]) if not isinstance(each, list))
    elif value is not None and not (isinstance(value, str) and _stands_for_no_single_item(value)):
        yield [value]


def _stands_for_no_single_item(text: str) -> bool:
    return text.strip().lower() in ("null", "none") or bool(_MAY_BE_A_LIST.search(text))


def _for_item(position: int, options: list[Json]) -> list[Json]:
    found = []
    for option in options:
        leading = option.get("prefixItems") or option.get("items")
        is_leading = isinstance(leading, list) and position < len(leading)
        found.append(leading[position] if leading and is_leading else option.get("items"))
    return objects_in(found)


def _for_member(key: str, options: list[Json]) -> list[Json]:
    others = (option.get("additionalProperties") for option in options)
    listed = (as_object(option.get("properties")) for option in options)
    return objects_in([own.get(key, other) for own, other in zip(listed, others, strict=True)])


class _TooMuchWork(Exception):
    pass


class Retyper:
    """Owns the steps that are left for one choice's calls, since it runs on the event loop."""

    def __init__(self) -> None:
        self._steps_left = _MOST_STEPS

    def retyped(self, arguments: Json, schema: Json) -> Json:
        """The schema must be valid, and have no references."""
        key = next(iter(arguments), "")
        try:
            if (
                len(arguments) == 1
                and key in _WRAPPERS
                and key not in schema.get("properties", (key,))
            ):
                inner = self._value(arguments[key], [{"type": "object"}])
                arguments = inner if isinstance(inner, dict) else arguments
            return self._members(arguments, self._options([schema]))
        except (_TooMuchWork, RecursionError):
            return arguments

    def _spend(self, steps: int) -> None:
        self._steps_left -= steps
        if self._steps_left < 0:
            raise _TooMuchWork

    def _options(self, schemas: list[Json]) -> list[Json]:
        """These schemas, and all of their alternatives."""
        options = list(schemas)
        for option in options:
            options += (each for key in _ALTERNATIVES for each in objects_in(option.get(key)))
            self._spend(1 + len(option.get("enum", ())) // _ENUM_VALUES_IN_A_STEP)
        return options

    def _value(self, value: Any, schemas: list[Json]) -> Any:
        options = self._options(schemas)
        types = _types_of(options)
        if not _has_type(value, types):
            self._spend(min(len(str(value)), _LONGEST_PYTHON_LITERAL))
            value = next((each for each in _readings(value) if _has_type(each, types)), value)
        if not options or not isinstance(value, dict | list):
            return value
        if isinstance(value, dict):
            return self._members(value, options)
        self._spend(len(options) * len(value))
        return [self._value(each, _for_item(at, options)) for at, each in enumerate(value)]

    def _members(self, members: Json, options: list[Json]) -> Json:
        """A null that is not allowed, for a member that is not required, is left out."""
        self._spend(len(options) * len(members))
        kept = {}
        for key, value in members.items():
            schemas = _for_member(key, options)
            is_unwanted = value is None and not _has_type(None, _types_of(self._options(schemas)))
            if not is_unwanted or any(key in option.get("required", ()) for option in options):
                kept[key] = self._value(value, schemas)
        return kept
