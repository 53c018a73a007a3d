"""JSON that keeps every value: orjson where it is faithful, the standard library elsewhere."""

import json
from typing import Any

import orjson

Json = dict[str, Any]


class _Constant(float):
    """NaN or Infinity. orjson would write null for a plain float, but refuses a subclass."""


def loads(data: bytes | str) -> Any:
    """Parse JSON, or raise ValueError."""
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:  # lone surrogates, NaN and a BOM are all refused
        try:
            return json.loads(data, parse_constant=_Constant)
        except RecursionError:
            raise ValueError("it is nested too deeply") from None


def dumps(value: Any) -> bytes:
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:
        return json.dumps(value, separators=(",", ":")).encode()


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
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def positive_int(value: object) -> int | None:
    return value if type(value) is int and value > 0 else None
