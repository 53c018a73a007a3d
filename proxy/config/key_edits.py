"""Adding and revoking a client's keys in the text of the file.

Variables are left unread, so that it works from a shell that lacks the service's environment.
"""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from proxy.config.document import plain_data
from proxy.config.problems import ConfigError
from proxy.config.schema import ANONYMOUS
from proxy.config.text_edits import (
    UNSAFE,
    Edit,
    NotEditable,
    as_yaml,
    edit_for,
    end_of_line,
    entry_in,
    line_end_in,
    span_of,
    with_edits,
)
from proxy.core.jsonio import as_object

_NEWEST = slice(-1, None)


def clients_in(content: bytes, source: str) -> dict[str, list[Any]]:
    """Returns each client's keys, as they are written. Raises ConfigError or NotEditable."""
    return {name: each["api_key"] for name, each in _in_full(content, source)["clients"].items()}


def lets_anyone_in(content: bytes) -> bool:
    """Whether it has an `anonymous` with no `api_key`, which differs from one with no keys left."""
    clients = as_object(as_object(plain_data(content, "")).get("clients"))
    entry = clients.get(ANONYMOUS, "")
    return (entry.get("api_key") if isinstance(entry, dict) else entry) is None


def with_key_added(content: bytes, name: str, hashed: str) -> bytes:
    return _checked(content, name, lambda keys: [*keys, hashed], partial(_adding, name, hashed))


def with_keys_revoked(content: bytes, name: str, *, keep_newest: bool) -> bytes:
    """The entry stays, since a file with no client is open to anyone."""
    kept = _NEWEST if keep_newest else slice(0)
    return _checked(content, name, lambda keys: keys[kept], partial(_keeping, name, kept))


def _in_full(content: bytes, source: str) -> dict[str, Any]:
    data = plain_data(content, source)
    if not isinstance(data, dict) or not isinstance(data.get("clients") or {}, dict):
        raise NotEditable("it is not a config; `turnout check` says why")
    clients = {}
    for name, entry in (data.get("clients") or {}).items():
        entry = entry if isinstance(entry, dict) else {"api_key": entry}
        keys = entry.get("api_key")
        clients[name] = entry | {"api_key": keys if isinstance(keys, list) else [keys] * bool(keys)}
    return data | {"clients": clients}


def _checked(
    content: bytes,
    name: str,
    change: Callable[[list[Any]], list[Any]],
    plan: Callable[[str, Node], list[Edit]],
) -> bytes:
    wanted = _in_full(content, "")
    entry = wanted["clients"].setdefault(name, {"api_key": []})
    entry["api_key"] = change(entry["api_key"])
    with contextlib.suppress(ConfigError, YAMLError):
        if _in_full(edited := with_edits(content, plan), "") == wanted:
            return edited
    raise NotEditable(UNSAFE)


def _is_a_block(node: Node) -> bool:
    return isinstance(node, MappingNode | SequenceNode) and not node.flow_style


def _keys_of(root: Node, name: str) -> tuple[Node, Node] | None:
    """The key and value that hold them, in the long form or the short one."""
    clients = entry_in(root, "clients")
    entry = entry_in(clients[1], name) if clients else None
    if entry and isinstance(entry[1], MappingNode):
        entry = entry_in(entry[1], "api_key")
    return entry if entry and not str(entry[1].tag).endswith(":null") else None


def _as_item(text: str, key: Node, value: Node) -> str:
    """Inside brackets, a variable needs quotes."""
    start, end = span_of(text, key, value)
    return text[start:end] if text[start] == "*" else as_yaml(value.value, '"')


def _adding(name: str, hashed: str, text: str, root: Node) -> list[Edit]:
    new = as_yaml(hashed, '"')
    line_end = line_end_in(text)
    clients = entry_in(root, "clients")
    if found := _keys_of(root, name):
        (start, end) = span_of(text, *found)
        node = found[1]
        if not isinstance(node, SequenceNode):
            return [(start, end, f"[{_as_item(text, *found)}, {new}]")]
        if not node.value:
            return [(start, end, new)]
        end = node.value[-1].end_mark.index
        if node.flow_style:
            return [(end, end, f", {new}")]
        end = end_of_line(text, end)
        return [(end, end, f"{line_end}{' ' * node.start_mark.column}- {new}")]

    def entry_at(column: int) -> str:
        """It is a block, so that limits can be added on the lines beneath it."""
        indent = line_end + " " * column
        return f"{indent}{as_yaml(name, '')}:{indent}  api_key: {new}"

    if clients is None and _is_a_block(root):
        indent = line_end + " " * root.start_mark.column
        end = len(text[: root.end_mark.index].rstrip("\r\n"))
        return [(end, end, f"{line_end}{indent}clients:{entry_at(root.start_mark.column + 2)}")]
    if clients and _is_a_block(root) and not entry_in(clients[1], name):
        key, node = clients
        if _is_a_block(node) or node.start_mark.index == node.end_mark.index:
            column = node.value[0][0].start_mark.column if node.value else key.start_mark.column + 2
            end = end_of_line(text, key.end_mark.index)
            return [(end, end, entry_at(column))]
    return [edit_for(text, root, ("clients", name, "api_key"), hashed)]


def _keeping(name: str, kept: slice, text: str, root: Node) -> list[Edit]:
    if (found := _keys_of(root, name)) is None:
        return [edit_for(text, root, ("clients", name, "api_key"), [])]
    (key, node) = found
    (start, end) = span_of(text, *found)
    items = node.value if isinstance(node, SequenceNode) else [node]
    written = f"[{', '.join(_as_item(text, key, item) for item in items[kept])}]"
    if _is_a_block(node) and text[start] != "*":
        return [(text.index(":", key.end_mark.index) + 1, items[-1].end_mark.index, f" {written}")]
    return [(start, end, written)]
