"""Callers' keys, which the file may hold as they are or as hashes."""

import re
import secrets
from hashlib import sha256
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator

from proxy.config.values import Secret

_HASHED = "sha256:"
NO_KEYS = "# none"


def digest(key: str) -> str:
    """Keys are compared by these, so that the time taken tells nothing about a key."""
    return _HASHED + sha256(key.encode()).hexdigest()


def is_hashed(written: str) -> bool:
    return written.startswith(_HASHED)


def digest_of_written(written: str) -> str:
    return written if is_hashed(written) else digest(written)


def new_key() -> str:
    """It is too long to guess, so a plain hash is enough to store it."""
    return f"sk-turnout-{secrets.token_hex(24)}"


def _checked(written: str) -> str:
    if not is_hashed(written.lower()):
        return written
    if not re.fullmatch("[0-9a-f]{64}", written.lower().removeprefix(_HASHED)):
        raise ValueError("a hashed key is `sha256:` and 64 hex digits; copy the whole of it")
    return written.lower()


def _one_a_line(value: object) -> object:
    """Keys may come one to a line, so that a file can hold a key, its successor and comments."""
    keys: list[object] = []
    for entry in value if isinstance(value, list | tuple) else [value]:
        if isinstance(entry, str) and re.search(r"\S\s*[\r\n]\s*\S|^#\s", entry):
            lines = (re.sub(r"(^|\s)#.*", "", line).strip() for line in entry.splitlines())
            keys += filter(None, lines)
        else:
            keys.append(entry)
    return keys


Key = Annotated[Secret, AfterValidator(_checked)]
Keys = Annotated[tuple[Key, ...], BeforeValidator(_one_a_line)]
