"""Laying a profile over the rest of the file, before either is given its meaning."""

from collections.abc import Iterator
from typing import Any, get_origin

from proxy.config.problems import Problem
from proxy.config.schema import Config, FolderSettings
from proxy.config.section import is_section, kind_within, merged
from proxy.config.values import did_you_mean
from proxy.core.jsonio import as_object

_OVERLAID = ("gpus", "backends", "folders", "models", "model_defaults")
NO_PROFILE = "none"


def check_profiles(config: Config) -> Iterator[Problem]:
    if config.profile not in (None, NO_PROFILE, *config.profiles):
        fix = did_you_mean(str(config.profile), config.profiles)
        yield Problem(f"no entry under `profiles` is named `{config.profile}`; {fix}", ("profile",))
    for name, overlay in config.profiles.items():
        for key in (key for key in overlay or () if key not in _OVERLAID):
            message = f"a profile cannot set this; {did_you_mean(key, _OVERLAID)}"
            yield Problem(message, ("profiles", name, key))


def overlaid(file: Any, overlay: dict[str, Any] | None) -> Any:
    return _over(Config, file, {key: each for key, each in (overlay or {}).items() if each})


def folder_paths_in(overlay: dict[str, Any] | None) -> list[str]:
    folders = _listed((overlay or {}).get("folders") or [])
    return [str(each["path"]) for each in folders if each.get("path")]


def amended_in(overlay: dict[str, Any] | None) -> list[str]:
    """Returns the backends that it only changes, and does not add."""
    entries = as_object(as_object(overlay).get("backends")).items()
    changes = ((name, each) for name, each in entries if isinstance(each, dict))
    return [name for name, each in changes if not (each.get("url") or each.get("command"))]


def _over(kind: Any, base: Any, change: Any) -> Any:
    """Sections and maps merge key by key. Any other value is replaced, and null unsets it."""
    if base is None or change is None:
        return change
    if kind == Config.model_fields["folders"].annotation:
        return _folders(_listed(base), _listed(change))
    if is_section(kind):
        base = _in_full(kind, base)
        change = _in_full(kind, change)
    elif get_origin(kind) is not dict:
        return change
    if not isinstance(base, dict) or not isinstance(change, dict):
        return change
    if not is_section(kind) and not is_section(kind_within(kind, "")):
        return merged(base, change)
    return base | {k: _over(kind_within(kind, k), base.get(k), v) for k, v in change.items()}


def _in_full(kind: Any, value: Any) -> Any:
    return value if isinstance(value, dict) else kind.expand_short_form(value)


def _listed(folders: Any) -> list[Any]:
    entries = folders if isinstance(folders, list) else [folders]
    return [_in_full(FolderSettings, each) for each in entries]


def _folders(folders: list[Any], changes: list[Any]) -> list[Any]:
    """An entry changes the folder with its path, or every folder if it has none, or is new."""
    for change in changes:
        meant = [each for each in folders if change.get("path") in (None, each.get("path"))]
        folders = [_over(FolderSettings, f, change) if f in meant else f for f in folders]
        folders += [] if meant else [change]
    return folders
