"""Reading routes.yaml into a Config, or into every problem that it has."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from proxy.config.cross_checks import check_references
from proxy.config.document import Document, read_document
from proxy.config.problems import ConfigError, Problem
from proxy.config.profiles import check_profiles, overlaid
from proxy.config.schema import BackendSettings, Config, FolderSettings
from proxy.config.section import kind_within
from proxy.config.sources import Contents, Sources
from proxy.config.values import KeyPath, did_you_mean

_EXPECTED = {
    "bool_parsing": "true or false",
    "bool_type": "true or false",
    "int_parsing": "a whole number",
    "int_type": "a whole number",
    "string_type": "a single value, not a list or mapping",
    "dict_type": "`name: value` lines, indented under this key",
    "model_type": "`key: value` lines, indented under this key",
    "string_too_short": "some text",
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
    # These are the config file and the files that it names.
    files: Contents = field(default_factory=dict)

    @classmethod
    def from_file(cls, path: Path) -> "Startup":
        content = read_file(path)
        sources = Sources()
        return cls(parse_config(content, str(path), sources), path, sources.files | {path: content})


def parse_config(content: bytes, source: str, sources: Sources | None = None) -> Config:
    """Every profile must give a valid config, so that switching to one cannot fail."""
    document = read_document(content, sources)
    if document.problems:
        raise ConfigError(source, document.problems)
    config, problems = _validated(document.data, document)
    if config:
        problems = list(check_profiles(config))
    if config and not problems:
        # The file alone may lack what each of its profiles adds, as long as one is in force.
        alone = list(check_references(config))
        problems = [] if config.profile in config.profiles else alone
        for name, overlay in config.profiles.items():
            result, found = _validated(overlaid(document.data, overlay), document)
            found = list(check_references(result)) if result else found
            problems += (
                each if each in alone else _in_profile(name, each, document) for each in found
            )
            config = result if result and name == config.profile else config
    if config and not problems:
        return config.with_variables(document.variables)
    located = dict.fromkeys(map(document.locate, problems))
    raise ConfigError(source, sorted(located, key=lambda problem: problem.line or 0))


def _validated(data: Any, document: Document) -> tuple[Config | None, list[Problem]]:
    try:
        return Config.model_validate(data), []
    except ValidationError as error:
        return None, list(_explain(error.errors(), document.lines))


def _in_profile(name: str, problem: Problem, document: Document) -> Problem:
    key = ("profiles", name, *problem.key)
    if key not in document.lines and problem.key in document.lines and len(problem.key) > 2:
        return Problem(f"under the profile `{name}`, {problem.message}", problem.key)
    return Problem(problem.message, key)


def config_for(
    urls: Iterable[str], folders: Iterable[str] = (), source: str = "--backend"
) -> Config:
    """The config behind `--backend` and `--folder`. Each server is named after its address."""
    backends = {}
    try:
        for url in urls:
            backend = BackendSettings(url=url)
            parts = urlsplit(backend.url)
            backends[parts.netloc.rpartition("@")[2] + parts.path] = backend
        config = Config(backends=backends, folders=tuple(FolderSettings(path=f) for f in folders))
    except ValidationError as error:
        problems = [Problem(problem.message) for problem in _explain(error.errors(), {})]
        raise ConfigError(source, problems) from None
    if problems := list(check_references(config)):
        raise ConfigError(source, problems)
    return config


def _explain(errors: list[ErrorDetails], lines: dict[KeyPath, int]) -> Iterator[Problem]:
    misspelt_in = {error["loc"][:-1] for error in errors if error["type"] == "extra_forbidden"}
    for error in errors:
        key = error["loc"]
        kind = error["type"]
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
    kind: Any = reduce(kind_within, path, Config)
    return list(kind.model_fields)
