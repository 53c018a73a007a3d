"""Setting keys in the text of a file, with every other character left alone."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator
from datetime import datetime
from functools import reduce
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from proxy.config.document import BOM, encoding_of, outside_profiles, read_document
from proxy.config.loading import parse_config
from proxy.config.problems import ConfigError
from proxy.config.profiles import NO_PROFILE
from proxy.config.schema import Config, GpuSettings, Switchable
from proxy.config.section import kind_within
from proxy.config.values import format_moment

_SWITCH_KEYS = tuple(Switchable.model_fields)
_Edit = tuple[int, int, str]  # a span of the text, and what to put there
_Keys = tuple[str, ...]

_ALIAS = re.compile(r"\*[^\s,\]}]+")
_PLAIN = re.compile(r"(?!null$|Null$|NULL$)[A-Za-z][\w-]*")
_UNSAFE = "its entry is written in a way that cannot be changed safely"
_REST_OF_LINE = re.compile(r"[^\r\n]*")


class NotEditable(Exception):
    """With the reason, as a clause."""


def with_switch(
    content: bytes, config: Config, section: str, name: str, wish: Switchable
) -> tuple[bytes, Config]:
    """The edited file and what it means. `config` is what `content` means.

    A card that has no entry yet gets one, under the address that `name` is.
    """
    entries = dict(getattr(config, section))
    before = entries.get(name) or GpuSettings.model_validate(name)
    entries[name] = before.model_copy(update=dict(wish))
    wanted = config.model_copy(update={section: entries})

    def changes(now: Config) -> Iterator[tuple[_Keys, object]]:
        present = getattr(now, section)
        overlay = now.profiles.get(now.profile or "") or {}
        if name not in present:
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
        raise NotEditable(_UNSAFE)
    return edited, config


def with_profile(content: bytes, config: Config, name: str) -> tuple[bytes, Config]:
    def changes(now: Config) -> Iterator[tuple[_Keys, object]]:
        if (now.profile or NO_PROFILE) != name:
            yield ("profile",), name

    return _edited(content, config, changes)


def _apart_from_profiles(config: Config) -> dict[str, Any]:
    return dict(config) | {"profiles": None}


def _only_in_profile(content: bytes, config: Config, section: str) -> set[str]:
    in_the_file = read_document(content, os.environ).data.get(section) or ()
    overlay = config.profiles[str(config.profile)] or {}
    return set(overlay.get(section) or ()).difference(in_the_file)


def _edited(
    content: bytes, config: Config, changes: Callable[[Config], Iterator[tuple[_Keys, object]]]
) -> tuple[bytes, Config]:
    encoding = encoding_of(content)
    text = content.decode(encoding)
    mark, text = BOM * text.startswith(BOM), text.removeprefix(BOM)
    # In the second round, those that inherit from it through an anchor get their old value back.
    with contextlib.suppress(ConfigError, YAMLError):
        for _ in range(3):
            if not (pending := list(changes(config))):
                return content, config
            while pending:
                text, pending = _with_some(text, pending)
            content = (mark + text).encode(encoding)
            config = parse_config(content, "")
    raise NotEditable(_UNSAFE)


def _with_some(
    text: str, changes: list[tuple[_Keys, object]]
) -> tuple[str, list[tuple[_Keys, object]]]:
    """Makes one change in each entry, since a second would need the text that the first gives."""
    root, first = YAML(typ="safe", pure=True).compose(text), dict[_Keys, int]()
    for position, (keys, _) in enumerate(changes):
        first.setdefault(keys[: len(keys) - len(outside_profiles(keys)) + 2], position)
    edits = [_edit(text, root, *changes[position]) for position in first.values()]
    for start, end, new in sorted(edits, reverse=True):
        text = text[:start] + new + text[end:]
    return text, [each for position, each in enumerate(changes) if position not in first.values()]


def _entry(mapping: Node | None, name: str) -> tuple[Node, Node] | None:
    entries = mapping.value if isinstance(mapping, MappingNode) else ()
    return next(((key, value) for key, value in entries if key.value == name), None)


def _span(text: str, key: Node, value: Node) -> tuple[int, int]:
    """Where the value is written. The marks of an alias are those of its anchor."""
    is_alias = value.start_mark.index < key.end_mark.index
    if is_alias and (alias := _ALIAS.search(text, key.end_mark.index)):
        return alias.span()
    return value.start_mark.index, value.end_mark.index


def _quoted(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _written(value: object, quote: str) -> str:
    """`quote` is the one that the file has around its keys, so that JSON stays JSON."""
    if isinstance(value, dict):
        pairs = (f"{_written(key, quote)}: {_written(each, quote)}" for key, each in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, datetime):
        return f"{quote}{format_moment(value)}{quote}"
    if isinstance(value, str) and not quote and _PLAIN.fullmatch(value):
        return value
    return _quoted(value)


def _edit(text: str, root: Node, keys: _Keys, value: object) -> _Edit:
    """Follows the keys as far as the file has them, and writes the rest there."""
    entry, section, depth = (root, root), root, 0
    while depth < len(keys) and (deeper := _entry(entry[1], keys[depth])):
        entry, section, depth = deeper, entry[1], depth + 1
        if text[_span(text, *entry)[0] :].startswith("*"):
            break
    key, node = entry
    start, end = _span(text, key, node) if depth else (0, 0)
    quote = '"' if text[(key if depth else root.value[0][0]).start_mark.index] == '"' else ""
    rest: Any = reduce(lambda inner, name: {name: inner}, reversed(keys[depth:]), value)
    if depth == len(keys) and "${" in text[start:end]:
        raise NotEditable(f"its `{keys[-1]}` comes from a variable")
    if depth == len(keys) and value is None and (line := _whole_setting(text, section, key, end)):
        return *line, ""
    if depth == len(keys) or str(node.tag).endswith(":null"):
        if start == end:  # the key has no value
            start = end = text.index(":", key.end_mark.index) + 1
            return start, end, f" {_written(rest, quote)}"
        return start, end, _written(rest, quote)
    setting = _written(rest, quote)[1:-1]
    if isinstance(node, ScalarNode):
        kind: Any = reduce(kind_within, outside_profiles(keys[:depth]), Config)
        ((name, short),) = kind.expand_short_form(node.value).items()
        return start, end, f"{{{quote}{name}{quote}: {_quoted(short)}, {setting}}}"
    if depth and text[start] == "*":
        return start, end, f"{{<<: {text[start:end]}, {setting}}}"
    if depth < len(keys) - 1 and _entry(node, "<<"):
        raise NotEditable("its entry comes from an anchor")
    if not node.value:
        return node.end_mark.index - 1, node.end_mark.index - 1, setting
    start, new = _insertion(text, node, setting)
    return start, start, new


def _whole_setting(text: str, section: Node, key: Node, end: int) -> tuple[int, int] | None:
    """With the comma or line break before it. None if it is the first, or has a comment."""
    if key is section.value[0][0]:
        return None
    start = len(text[: key.start_mark.index].rstrip())
    if isinstance(section, MappingNode) and section.flow_style:
        return (start - 1, end) if text[start - 1] == "," else None
    return (start, end) if text[end : end + 1] in "\r\n" else None


def _insertion(text: str, section: Node, setting: str) -> tuple[int, str]:
    """After a value that ends on its own line, so that no comment is parted from its key."""
    first_key = section.value[0][0]
    line_end = "\r\n" if "\r\n" in text else "\r" if "\r" in text else "\n"
    new_line = line_end + " " * first_key.start_mark.column
    if isinstance(section, MappingNode) and section.flow_style:
        return _span(text, *section.value[-1])[1], f", {setting}"
    for key, value in section.value:
        if value.end_mark.line == key.start_mark.line and (
            rest := _REST_OF_LINE.match(text, value.end_mark.index)
        ):
            return rest.end(), new_line + setting
    return first_key.start_mark.index, setting + new_line
