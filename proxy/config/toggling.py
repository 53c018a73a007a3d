"""Setting a backend's `enabled` in the text of a file, with every other character left alone."""

import json
import re

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from proxy.config.changes import describe_changes
from proxy.config.document import BOM, encoding_of
from proxy.config.loading import parse_config
from proxy.config.problems import ConfigError

_ALIAS = re.compile(r"\*[^\s,\]}]+")
_REST_OF_LINE = re.compile(r"[^\r\n]*")


class NotEditable(Exception):
    """With the reason, as a clause."""


def with_enabled(content: bytes, name: str, enabled: bool) -> bytes:
    """`content` must be a valid config that has this backend."""
    config = parse_config(content, "")
    changed = config.backends[name].model_copy(update={"enabled": enabled})
    wanted = config.model_copy(update={"backends": {**config.backends, name: changed}})
    encoding = encoding_of(content)
    text = content.decode(encoding)
    mark, text = BOM * text.startswith(BOM), text.removeprefix(BOM)
    try:
        # Backends that inherit from this one through an anchor get their old value spelt out.
        for each in dict.fromkeys([name, *config.backends]):
            if config.backends[each].enabled != wanted.backends[each].enabled:
                text = _edited(text, each, wanted.backends[each].enabled)
                content = (mark + text).encode(encoding)
                config = parse_config(content, "")
    except (ConfigError, YAMLError):
        pass
    else:
        if not describe_changes(wanted, config):
            return content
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


def _edited(text: str, name: str, enabled: bool) -> str:
    word = str(enabled).lower()
    backends = _entry(YAML(typ="safe", pure=True).compose(text), "backends")
    entry = backends and _entry(backends[1], name)
    if not entry:
        raise NotEditable("its entry comes from an anchor")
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
    return text[:start] + new + text[end:]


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
