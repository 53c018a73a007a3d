"""JSON that keeps every value: orjson where it is faithful, the standard library elsewhere."""

import json
import math
from typing import Any

import orjson

Json = dict[str, Any]
JSON = "application/json"

MAX_DEPTH = 250  # a little under what orjson can write
_DIGITS = b"0123456789"
_BEFORE_A_NUMBER = b":,[- \t\r\n"
_NUMBER_SHAPES = bytes(
    ord("0" if byte in _DIGITS else " " if byte in _BEFORE_A_NUMBER else "x") for byte in range(256)
)
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"{[,'))
_is_object = dict.__instancecheck__
_LONG_INTEGER = b" " + b"0" * 19


class _Literal(float):
    """NaN, Infinity or a number beyond a double, for which orjson would write null."""

    text: str

    @classmethod
    def read(cls, text: str) -> float:
        if math.isfinite(number := float(text)):
            return number
        literal = cls(number)
        literal.text = text
        return literal


def _as_written(value: object) -> orjson.Fragment:
    if isinstance(value, _Literal):
        return orjson.Fragment(value.text)
    raise TypeError


def loads(data: bytes | str) -> Any:
    """Parse JSON, or raise ValueError."""
    if isinstance(data, str):
        data = b" " + data.encode(errors="surrogatepass")
    # orjson rounds an integer of over 64 bits to a float. Text may look like one, at no harm.
    if _LONG_INTEGER not in data.translate(_NUMBER_SHAPES):
        try:
            return orjson.loads(data)
        except orjson.JSONDecodeError:
            pass  # orjson refuses lone surrogates, NaN and a byte order mark.
    try:
        return json.loads(data, parse_constant=_Literal.read, parse_float=_Literal.read)
    except RecursionError:
        raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep") from None


def dumps(value: Any, *, mend_text: bool = False) -> bytes:
    """With `mend_text`, a lone surrogate becomes U+FFFD rather than an escape."""
    try:
        return orjson.dumps(value, _as_written)
    except orjson.JSONEncodeError:
        text = json.dumps(value, separators=(",", ":"), ensure_ascii=not mend_text)
        return well_formed(text).encode()


def canonical(text: str) -> str:
    """It is equal for texts that differ only in their spacing, escapes and order of members."""
    try:
        return json.dumps(loads(text), sort_keys=True)
    except (ValueError, RecursionError):
        return text


def well_formed(text: str) -> str:
    """Surrogate pairs are joined, and a lone surrogate becomes U+FFFD."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def has_more_than(data: bytes, containers: int, values: int) -> bool:
    """Counts containers and values without parsing, which would take 30 times the text's memory."""

    def is_over(marks: bytes) -> bool:
        return marks.count(b"{") + marks.count(b"[") > containers or marks.count(b",") > values

    if len(data) <= containers or not is_over(data):
        return False
    marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    if marks.count(b'"') > 4 * values:  # Each value can be a string, and have one for its key.
        return True
    # Only the marks outside the strings count.
    return is_over(b"".join(marks.replace(b'""', b"").split(b'"')[::2]))


def is_too_deep(value: object) -> bool:
    try:
        orjson.dumps([[[[value]]]])  # This is much faster than a walk, and it stops at 254 levels.
    except orjson.JSONEncodeError:
        level = [value]
        for _ in range(MAX_DEPTH):
            level = [
                inner
                for outer in level
                if isinstance(outer, dict | list)
                for inner in (outer.values() if isinstance(outer, dict) else outer)
            ]
        return any(isinstance(item, dict | list) for item in level)
    return False


def object_or_none(data: bytes | str) -> Json | None:
    try:
        value = loads(data)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def as_object(value: object) -> Json:
    """The value if it is an object, else an empty one: for fields that a peer may garble."""
    return value if isinstance(value, dict) else {}


def objects_in(value: object) -> list[Json]:
    return list(filter(_is_object, value)) if isinstance(value, list) else []


def positive_int(value: object) -> int | None:
    return value if type(value) is int and value > 0 else None
