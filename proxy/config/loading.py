"""Reading routes.yaml into a Config, or into every problem that it has."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args, get_origin
from urllib.parse import urlsplit

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from proxy.config.document import read_document
from proxy.config.problems import ConfigError, Problem
from proxy.config.references import check_references
from proxy.config.schema import BackendSettings, Config, Section
from proxy.config.values import KeyPath, did_you_mean

_EXPECTED = {
    "bool_parsing": "true or false",
    "bool_type": "true or false",
    "int_parsing": "a whole number",
    "int_type": "a whole number",
    "string_type": "a single value, not a list or mapping",
    "dict_type": "`name: value` lines, indented under this key",
    "model_type": "`key: value` lines, indented under this key",
    "greater_than": "a number above 0",
    "greater_than_equal": "0 or more",
}


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ConfigError(str(path), [Problem(f"cannot be read: {error.strerror}")]) from None


@dataclass(frozen=True)
class Startup:
    """A config, and the file to watch if it came from one."""

    config: Config
    path: Path | None = None
    content: bytes = b""

    @classmethod
    def from_file(cls, path: Path) -> "Startup":
        content = read_file(path)
        return cls(parse_config(content, str(path)), path, content)


def parse_config(content: bytes, source: str) -> Config:
    document = read_document(content, os.environ)
    if document.problems:
        raise ConfigError(source, document.problems)
    try:
        config = Config.model_validate(document.data)
    except ValidationError as error:
        problems = list(_explain(error.errors(), document.lines))
    else:
        problems = list(check_references(config))
        if not problems:
            return config.with_variables(document.variables)
    located = sorted(map(document.locate, problems), key=lambda problem: problem.line or 0)
    raise ConfigError(source, located)


def config_for_urls(urls: Iterable[str], source: str = "--backend") -> Config:
    """The config behind `--backend`: each server is named after its address."""
    backends = {}
    for url in urls:
        try:
            backend = BackendSettings(url=url)
        except ValidationError as error:
            problems = [Problem(problem.message) for problem in _explain(error.errors(), {})]
            raise ConfigError(source, problems) from None
        parts = urlsplit(backend.url)
        backends[parts.netloc.rpartition("@")[2] + parts.path] = backend
    return Config(backends=backends)


def _explain(errors: list[ErrorDetails], lines: dict[KeyPath, int]) -> Iterator[Problem]:
    misspelt_in = {error["loc"][:-1] for error in errors if error["type"] == "extra_forbidden"}
    for error in errors:
        key, kind = error["loc"], error["type"]
        if kind == "extra_forbidden":
            # Anything but words may be a secret that lost its colon, so only its line is named.
            shown = key if re.fullmatch(r"[^\W\d]+([- ][^\W\d]{1,8})*", str(key[-1])) else key[:-1]
            fix = did_you_mean(str(key[-1]), _keys_at(key[:-1]))
            if fix.startswith("choose"):
                fix = _place_of(str(key[-1])) or fix
            yield Problem(f"unknown key; {fix}", shown, lines.get(key))
        elif kind == "missing":
            if key[:-1] not in misspelt_in:
                yield Problem(f"`{key[-1]}` is missing; add it", key)
        elif kind in _EXPECTED:
            yield Problem(f"expected {_EXPECTED[kind]}", key)
        else:
            yield Problem(error["msg"].removeprefix("Value error, "), key)


_PLACES: dict[str, KeyPath] = {
    "at the top level": (),
    **{f"under `{name}`": (name,) for name in ("timeouts", "limits", "log")},
    **{f"on a {name}": (f"{name}s", "") for name in ("backend", "model", "client")},
}


def _place_of(key: str) -> str:
    """Where a key belongs, if it has only one place."""
    places = [place for place, path in _PLACES.items() if key in _keys_at(path)]
    return f"it belongs {places[0]}" if len(places) == 1 else ""


def _keys_at(path: KeyPath) -> Iterable[str]:
    """The keys that the section at this path accepts."""
    kind: Any = Config
    for step in path:
        if isinstance(kind, type) and issubclass(kind, Section):
            kind = kind.model_fields[str(step)].annotation
        else:
            kind = get_args(kind)[1 if get_origin(kind) is dict else 0]
        if type(None) in get_args(kind):
            kind = get_args(kind)[0]
    return list(kind.model_fields)
