"""Checking a call's arguments against its tool's schema, in a time that has a bound.

A schema is a user's input, and the check runs on the event loop. Whatever could be slow gets no
check, and neither does a schema that is not valid.
"""

import re
from itertools import islice
from typing import NamedTuple

import jsonschema_rs

from proxy.chat.calls.declared import Tools
from proxy.chat.schema_walk import LISTS, MAPS, SINGLES, referenced, walk
from proxy.core import jsonio
from proxy.core.jsonio import Json, as_object

# A schema's size is counted in subschemas, once its references are written out.
_LARGEST_SCHEMA = 2000
_BYTES_FOR_A_SUBSCHEMA = 32
# A step is one subschema tried on one value. All the calls of a choice share these.
_MOST_STEPS = 300_000
_STEPS_TO_COMPILE = 20  # for each subschema
_FEWEST_STEPS_A_VALUE = 30
_BYTES_READ_IN_A_STEP = 1024
_SIZE_OF_A_PATTERN = 80
_SIZE_OF_A_CHOICE = 4  # Each level of `anyOf` or `oneOf` tries those below it once more.
_MOST_PROBLEMS = 8
_LONGEST_PROBLEM = 300
_IGNORED = frozenset(
    (
        *("description", "title", "default", "examples", "format"),
        *("$comment", "$id", "$schema", "$defs", "definitions"),
    )
)
_HOLDERS = frozenset((*MAPS, *LISTS, *SINGLES))
# The walk does not reach what these hold, and nested `unevaluated…` takes exponential time.
_NOT_MEASURED = re.compile(rb'"(?:\$\w*[rR]ef|pattern|patternProperties|unevaluated\w+)":')
# Repeated groups, lookarounds and backreferences backtrack, and Unicode's classes compile slowly.
_MAY_BE_SLOW = re.compile(r"\)[*+{]|\(\?[=!<]|\\[1-9kpP]")
_LARGEST_PATTERN = 600  # Each counted repeat adds its count to the length.
_MOST_PATTERNS = 12
# Beneath these, a pattern that is left out could make a valid call invalid.
_INVERTING = frozenset(("not", "oneOf", "if", "maxContains"))
_COUNTED_REPEAT = re.compile(r"(\d{1,9}),?\}")
_NO_ALTERNATIVE = (
    jsonschema_rs.ValidationErrorKind.AnyOf,
    jsonschema_rs.ValidationErrorKind.OneOfNotValid,
)
_LINEAR_PATTERNS = jsonschema_rs.RegexOptions()


class _Unchecked(Exception):
    pass


class _Inliner:
    """Writes out one schema's references, and measures it. A recursive one grows too large."""

    def __init__(self) -> None:
        self.size = 0
        self.pattern_size = 0
        self._patterns = 0
        self._has_left_out = self._inverts = False

    def __call__(self, written: Json, root: Json) -> Json:
        self._grow(1 + len(written) // _BYTES_FOR_A_SUBSCHEMA)
        schema = {key: value for key, value in written.items() if key not in _IGNORED}
        if "$ref" in schema:
            if not isinstance(target := referenced(schema.pop("$ref"), root), dict):
                raise _Unchecked
            return self({"allOf": [schema, target]} if schema else target, root)
        if schema.pop("nullable", None) is True:  # This is OpenAPI's spelling.
            return {"anyOf": [schema, {"type": "null"}]}
        if "pattern" in schema and not self._admits(str(schema["pattern"])):
            del schema["pattern"]
            self._has_left_out = True
        self._inverts |= not _INVERTING.isdisjoint(schema)
        if self._has_left_out and self._inverts:
            raise _Unchecked
        for key in schema.keys() - {"pattern"}:
            self._measure(key, schema[key])
        return schema

    def _measure(self, key: str, value: object) -> None:
        if key in _HOLDERS and isinstance(value, dict | list):
            self._grow(len(value) // _BYTES_FOR_A_SUBSCHEMA)
            self._grow(_SIZE_OF_A_CHOICE * (key in ("anyOf", "oneOf")))
            if key == "patternProperties" and not all(map(self._admits, map(str, value))):
                raise _Unchecked
        else:
            data = jsonio.dumps({key: value})
            self._grow(len(data) // _BYTES_FOR_A_SUBSCHEMA)
            if _NOT_MEASURED.search(data):
                raise _Unchecked

    def _admits(self, pattern: str) -> bool:
        """Whether this pattern is checked, in which case it is counted."""
        if len(pattern) > _LARGEST_PATTERN or self._patterns >= _MOST_PATTERNS:
            return False
        size = len(pattern) + sum(map(int, _COUNTED_REPEAT.findall(pattern)))
        if size > _LARGEST_PATTERN or _MAY_BE_SLOW.search(pattern):
            return False
        self._patterns += 1
        self.pattern_size += size
        self._grow(_SIZE_OF_A_PATTERN)
        return True

    def _grow(self, size: int) -> None:
        self.size += size
        if self.size > _LARGEST_SCHEMA:
            raise _Unchecked


class Problem(NamedTuple):
    text: str
    parameter: str | None = None  # It is None if no single value is at fault.


class _Compiled(NamedTuple):
    schema: Json
    validator: jsonschema_rs.Validator
    size: int
    pattern_size: int


def _values_in(arguments: Json, most: int) -> int:
    """It stops counting once there are more than `most`."""
    values: list[object] = [arguments]
    for value in islice(values, most):
        if isinstance(value, dict | list):
            values += islice(value.values() if isinstance(value, dict) else value, most)
        if len(values) > most:
            break
    return len(values)


def _described(error: jsonschema_rs.ValidationError) -> Problem:
    """A long message begins with the value, and ends with what is wrong with it."""
    place = ".".join(map(str, error.instance_path))[:_LONGEST_PROBLEM]
    message = error.message
    if isinstance(error.kind, _NO_ALTERNATIVE):  # Its own message says only that none fits.
        message = ", or ".join(errors[0].message for errors in error.kind.context[:4] if errors)
    if len(message) > _LONGEST_PROBLEM:
        message = f"{message[: _LONGEST_PROBLEM // 2]}…{message[-_LONGEST_PROBLEM // 2 :]}"
    return (
        Problem(f"`{place}`: {message}", str(error.instance_path[0])) if place else Problem(message)
    )


class ArgumentChecker:
    """Owns the compiled schemas of one choice's calls, and the steps that are left for them."""

    def __init__(self, tools: Tools) -> None:
        self._tools = tools
        self._compiled: dict[str, _Compiled | None] = {}
        self._steps_left = _MOST_STEPS

    def schema_of(self, name: str) -> Json | None:
        """The tool's schema with no references or descriptions, or None if it gets no check."""
        compiled = self._compiled_for(name)
        return compiled.schema if compiled else None

    def problems(self, name: str, arguments: Json, length: int) -> list[Problem] | None:
        """It is None if they get no check. `length` is that of the arguments as text."""
        if not (compiled := self._compiled_for(name)):
            return None
        steps_a_value = max(compiled.size, _FEWEST_STEPS_A_VALUE)
        steps = steps_a_value * _values_in(arguments, self._steps_left // steps_a_value + 1)
        steps += compiled.pattern_size * length // _BYTES_FOR_A_SUBSCHEMA
        if not self._spend(steps + compiled.size * length // _BYTES_READ_IN_A_STEP):
            return None
        try:
            if compiled.validator.is_valid(arguments):
                return []
            # The library makes all errors at once, and each has a copy of its value.
            if not self._spend(compiled.size * length // _BYTES_FOR_A_SUBSCHEMA):
                return [Problem("its arguments do not match the schema")]
            errors = compiled.validator.iter_errors(arguments)
            return list(map(_described, islice(errors, _MOST_PROBLEMS)))
        except ValueError:  # The library cannot take half of a surrogate pair.
            return None

    def _spend(self, steps: int) -> bool:
        if is_affordable := steps <= self._steps_left:
            self._steps_left -= steps
        return is_affordable

    def _compiled_for(self, name: str) -> _Compiled | None:
        if name not in self._compiled:
            self._compiled[name] = self._compile(self._tools[name])
        return self._compiled[name]

    def _compile(self, parameters: Json) -> _Compiled | None:
        if self._steps_left <= 0:
            return None
        inliner = _Inliner()
        draft = {"$schema": parameters["$schema"]} if "$schema" in parameters else {}
        try:
            schema = as_object(walk(parameters, parameters, inliner))
            validator = jsonschema_rs.validator_for(
                schema | draft, pattern_options=_LINEAR_PATTERNS, offline=True
            )
        except (_Unchecked, RecursionError, ValueError):
            return None
        finally:
            self._steps_left -= min(inliner.size, _LARGEST_SCHEMA) * _STEPS_TO_COMPILE
        return _Compiled(schema, validator, inliner.size, inliner.pattern_size)
