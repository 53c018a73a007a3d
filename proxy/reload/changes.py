"""What differs between two configs, in words for the log."""

from collections.abc import Iterator
from typing import Any

from proxy.config.schema import Config
from proxy.config.section import Section

NEEDS_RESTART = ("listen", "tls", "state", "cluster")


def describe_changes(old: Config, new: Config) -> list[str]:
    return [
        f"{change} (this needs a restart)" if key in NEEDS_RESTART else change
        for key in Config.model_fields
        for change in _differences(getattr(old, key), getattr(new, key), key)
    ]


def _keys_of(section: Section | dict[str, Any]) -> dict[str, Any]:
    """A section's `dict` would also have the properties that it has cached."""
    if isinstance(section, dict):
        return section
    return {name: getattr(section, name) for name in type(section).model_fields}


def _differences(old: Any, new: Any, key: str) -> Iterator[str]:
    if old == new:
        return
    if isinstance(old, Section | dict) and isinstance(new, Section | dict):
        before = _keys_of(old)
        after = _keys_of(new)
        for name in before | after:
            path = f"{key}.{name}"
            if name not in before or name not in after:
                yield f"{path} {'added' if name in after else 'removed'}"
            else:
                yield from _differences(before[name], after[name], path)
    elif isinstance(new, bool):
        yield f"{key} is now {str(new).lower()}"
    else:  # Other values can be keys or prompt text, so they are not shown.
        yield f"{key} changed"
