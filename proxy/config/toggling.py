"""Setting a backend's `enabled` in the text of a file, with every other character left alone."""

import contextlib
import json
import re

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from proxy.config.changes import describe_changes
from proxy.config.document import BOM, encoding_of
from proxy.config.loading import parse_config
from proxy.config.problems import ConfigError
from proxy.config.schema import Config

_ALIAS = re.compile(r"\*[^\s,\]}]+")
_REST_OF_LINE = re.compile(r"[^\r\n]*")


class NotEditable(Exception):
    """With the reason, as a clause."""


def with_enabled(content: bytes, config: Config, name: str, enabled: bool) -> tuple[bytes, Config]:
    """The edited file and what it means. `config` is what `content` means, and has this backend."""
    changed = config.backends[name].model_copy(update={"enabled": enabled})
    wanted = config.model_copy(update={"backends": {**config.backends, name: changed}})
    encoding = encoding_of(content)
    text = content.decode(encoding)
    mark, text = BOM * text.startswith(BOM), text.removeprefix(BOM)
    # In the second round, those that inherit from it through an anchor get their old value back.
    with contextlib.suppress(ConfigError, YAMLError):
        for _ in range(2):
            now = config.backends
            switches = {
                n: s.enabled for n, s in wanted.backends.items() if s.enabled != now[n].enabled
            }
            if switches:
                text = _edited(text, switches)
                content = (mark + text).encode(encoding)
                config = parse_config(content, "")
        if not describe_changes(wanted, config):
            return content, config
    raise NotEditable("its entry is written in a way that cannot be changed safely")


def _entry(mapping: Node | None, name: str) -> tuple[Node, Node] | None:
    entries = mapping.value if isinstance(mapping, MappingNode) else ()
    return next(((key, value) for key, value in entries if key.value == name), None)


def _span(text: str, key: Node, value: Node) -> tuple[int, int]:
    """Where the value is written. The marks of an alias are those of its anchor."""
    is_alias = value.start_mark.index < key.end_mark.index
    if is_alias and (alias := _ALIAS.search(text, key.end_mark.index)):
        return alias.span()
    return value.start_mark.index, value.end_mark.index


def _edited(text: str, switches: dict[str, bool]) -> str:
    backends = _entry(YAML(typ="safe", pure=True).compose(text), "backends")
    entries = {key.value: (key, value) for key, value in backends[1].value} if backends else {}
    if not entries.keys() >= switches.keys():
        raise NotEditable("its entry comes from an anchor")
    edits = (_edit(text, entries[name], enabled) for name, enabled in switches.items())
    for start, end, new in sorted(edits, reverse=True):
        text = text[:start] + new + text[end:]
    return text


def _edit(text: str, entry: tuple[Node, Node], enabled: bool) -> tuple[int, int, str]:
    """A span of the text, and what to put there."""
    word = str(enabled).lower()
    section, (start, end) = entry[1], _span(text, *entry)
    quote = '"' if text[entry[0].start_mark.index] == '"' else ""  # so that JSON stays JSON
    setting = f"{quote}enabled{quote}: {word}"
    if isinstance(section, ScalarNode):
        url = json.dumps(section.value, ensure_ascii=False)
        new = f"{{{quote}url{quote}: {url}, {setting}}}"
    elif text[start] == "*":
        new = f"{{<<: {text[start:end]}, {setting}}}"
    elif switch := _entry(section, "enabled"):
        start, end = _span(text, *switch)
        if "${" in text[start:end]:
            raise NotEditable("its `enabled` comes from a variable")
        new = word
        if start == end:  # the key has no value
            start = end = text.index(":", switch[0].end_mark.index) + 1
            new = f" {word}"
    else:
        start, new = _insertion(text, section, setting)
        end = start
    return start, end, new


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
