"""Setting a key in the text of a YAML file, with every other character left alone."""

import json
import re
from collections.abc import Callable
from datetime import datetime
from functools import reduce
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from proxy.config.document import outside_profiles
from proxy.config.encoding import BOM, encoding_of
from proxy.config.schema import Config
from proxy.config.section import kind_within
from proxy.config.values import format_moment

Edit = tuple[int, int, str]  # a span of the text, and what to put there
KeyNames = tuple[str, ...]

UNSAFE = "its entry is written in a way that cannot be changed safely"
_ALIAS = re.compile(r"\*[^\s,\]}]+")
_PLAIN = re.compile(r"(?!null$|Null$|NULL$)[A-Za-z][\w-]*")


class NotEditable(Exception):
    """The file cannot be edited. The message gives the reason as a clause."""


def with_edits(content: bytes, plan: Callable[[str, Node], list[Edit]]) -> bytes:
    """`plan` is given the text and its root, and its edits must not overlap."""
    encoding = encoding_of(content)
    text = content.decode(encoding)
    mark = BOM * text.startswith(BOM)
    text = text.removeprefix(BOM)
    for start, end, new in sorted(plan(text, YAML(typ="safe", pure=True).compose(text)))[::-1]:
        text = text[:start] + new + text[end:]
    return (mark + text).encode(encoding)


def line_end_in(text: str) -> str:
    return "\r\n" if "\r\n" in text else "\r" if "\r" in text else "\n"


def end_of_line(text: str, position: int) -> int:
    found = re.compile(r"[\r\n]").search(text, position)
    return found.start() if found else len(text)


def entry_in(mapping: Node | None, name: str) -> tuple[Node, Node] | None:
    entries = mapping.value if isinstance(mapping, MappingNode) else ()
    return next(((key, value) for key, value in entries if key.value == name), None)


def span_of(text: str, key: Node, value: Node) -> tuple[int, int]:
    """Where the value is written. The marks of an alias are those of its anchor."""
    is_alias = value.start_mark.index < key.end_mark.index
    if is_alias and (alias := _ALIAS.search(text, key.end_mark.index)):
        return alias.span()
    return value.start_mark.index, value.end_mark.index


def _quoted(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def as_yaml(value: object, quote: str) -> str:
    """`quote` is the one that the file has around its keys, so that JSON stays JSON."""
    if isinstance(value, dict):
        pairs = (f"{as_yaml(key, quote)}: {as_yaml(each, quote)}" for key, each in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, datetime):
        return f"{quote}{format_moment(value)}{quote}"
    if isinstance(value, str) and not quote and _PLAIN.fullmatch(value):
        return value
    return _quoted(value)


def edit_for(text: str, root: Node, keys: KeyNames, value: object) -> Edit:
    """Follows the keys as far as the file has them, and writes the rest there."""
    entry = (root, root)
    section = root
    depth = 0
    while depth < len(keys) and (deeper := entry_in(entry[1], keys[depth])):
        entry, section, depth = deeper, entry[1], depth + 1
        if text[span_of(text, *entry)[0] :].startswith("*"):
            break
    key, node = entry
    start, end = span_of(text, key, node) if depth else (0, 0)
    quote = '"' if text[(key if depth else root.value[0][0]).start_mark.index] == '"' else ""
    rest: Any = reduce(lambda inner, name: {name: inner}, reversed(keys[depth:]), value)
    if depth == len(keys) and "${" in text[start:end]:
        raise NotEditable(f"its `{keys[-1]}` comes from a variable")
    if depth == len(keys) and value is None and (line := _whole_setting(text, section, key, end)):
        return *line, ""
    if depth == len(keys) or str(node.tag).endswith(":null"):
        if start == end:  # The key has no value.
            start = end = text.index(":", key.end_mark.index) + 1
            return start, end, f" {as_yaml(rest, quote)}"
        return start, end, as_yaml(rest, quote)
    setting = as_yaml(rest, quote)[1:-1]
    if isinstance(node, ScalarNode):
        kind: Any = reduce(kind_within, outside_profiles(keys[:depth]), Config)
        ((name, short),) = kind.expand_short_form(node.value).items()
        return start, end, f"{{{quote}{name}{quote}: {_quoted(short)}, {setting}}}"
    if depth and text[start] == "*":
        return start, end, f"{{<<: {text[start:end]}, {setting}}}"
    if depth < len(keys) - 1 and entry_in(node, "<<"):
        raise NotEditable("its entry comes from an anchor")
    if not node.value:
        return node.end_mark.index - 1, node.end_mark.index - 1, setting
    start, new = _insertion(text, node, setting)
    return start, start, new


def _whole_setting(text: str, section: Node, key: Node, end: int) -> tuple[int, int] | None:
    """The span includes the comma or line break before the setting.

    There is no span for the first setting, or for one with a comment.
    """
    if key is section.value[0][0]:
        return None
    start = len(text[: key.start_mark.index].rstrip())
    if isinstance(section, MappingNode) and section.flow_style:
        return (start - 1, end) if text[start - 1] == "," else None
    return (start, end) if text[end : end + 1] in "\r\n" else None


def _insertion(text: str, section: Node, setting: str) -> tuple[int, str]:
    """It goes after a value that ends its line, so that no comment is parted from its key."""
    first_key = section.value[0][0]
    new_line = line_end_in(text) + " " * first_key.start_mark.column
    if isinstance(section, MappingNode) and section.flow_style:
        return span_of(text, *section.value[-1])[1], f", {setting}"
    for key, value in section.value:
        if value.end_mark.line == key.start_mark.line:
            return end_of_line(text, value.end_mark.index), new_line + setting
    return first_key.start_mark.index, setting + new_line
