"""The edits behind toggles and profiles, each checked by what the edited file means."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import Node

from proxy.config.document import outside_profiles, read_document
from proxy.config.loader import parse_config
from proxy.config.problems import ConfigError
from proxy.config.profiles import NO_PROFILE
from proxy.config.schema import BackendSettings, Config, GpuSettings, Switchable
from proxy.config.text_edits import UNSAFE, Edit, KeyNames, NotEditable, edit_for, with_edits

_SWITCH_KEYS = tuple(Switchable.model_fields)


def with_switch(
    content: bytes, config: Config, section: str, name: str, switch: Switchable
) -> tuple[bytes, Config]:
    """The edited file and what it means. `config` is what `content` means.

    A folder's model that has no entry yet gets one. So does a card, under its address.
    """
    entries = dict(getattr(config, section))
    is_a_card = section == "gpus"
    if not is_a_card and name not in entries and switch == Switchable():
        return content, config
    before = entries.get(name) or (
        GpuSettings.model_validate(name) if is_a_card else BackendSettings()
    )
    entries[name] = before.model_copy(update=dict(switch))
    wanted = config.model_copy(update={section: entries})

    def changes(now: Config) -> Iterator[tuple[KeyNames, object]]:
        present = getattr(now, section)
        overlay = now.profiles.get(now.profile or "") or {}
        if is_a_card and name not in present:
            yield (section, name), GpuSettings.expand_short_form(name)
        added = _only_in_profile(content, now, section) if overlay else set()
        for each, entry in entries.items():
            in_profile = (overlay.get(section) or {}).get(each) or ()
            for key in _SWITCH_KEYS:
                if (value := getattr(entry, key)) != getattr(present.get(each, before), key):
                    is_overlaid = key in in_profile or each in added
                    place = ("profiles", str(now.profile)) if is_overlaid else ()
                    yield (*place, section, each, key), value

    edited, config = _edited(content, config, changes)
    if _apart_from_profiles(config) != _apart_from_profiles(wanted):
        raise NotEditable(UNSAFE)
    return edited, config


def with_profile(content: bytes, config: Config, name: str) -> tuple[bytes, Config]:
    def changes(now: Config) -> Iterator[tuple[KeyNames, object]]:
        if (now.profile or NO_PROFILE) != name:
            yield ("profile",), name

    return _edited(content, config, changes)


def _apart_from_profiles(config: Config) -> dict[str, Any]:
    return dict(config) | {"profiles": None}


def _only_in_profile(content: bytes, config: Config, section: str) -> set[str]:
    in_the_file = read_document(content).data.get(section) or ()
    overlay = config.profiles[str(config.profile)] or {}
    return set(overlay.get(section) or ()).difference(in_the_file)


def _edited(
    content: bytes, config: Config, changes: Callable[[Config], Iterator[tuple[KeyNames, object]]]
) -> tuple[bytes, Config]:
    # In the second round, those that inherit from it through an anchor get their old value back.
    with contextlib.suppress(ConfigError, YAMLError):
        for _ in range(3):
            if not (pending := list(changes(config))):
                return content, config
            while pending:
                content = with_edits(content, partial(_take_some, pending))
            config = parse_config(content, "")
    raise NotEditable(UNSAFE)


def _take_some(pending: list[tuple[KeyNames, object]], text: str, root: Node) -> list[Edit]:
    """One change in each entry, since a second would need the text that the first gives."""
    first: dict[KeyNames, tuple[KeyNames, object]] = {}
    for keys, value in pending:
        first.setdefault(keys[: len(keys) - len(outside_profiles(keys)) + 2], (keys, value))
    pending[:] = [change for change in pending if change not in first.values()]
    return [edit_for(text, root, *change) for change in first.values()]
