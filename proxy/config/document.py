"""From the bytes of a YAML file to plain data, with the line of every key.

Scalars stay text, and the schema decides what each one means. So a name like `3.10` or a
UUID of digits is never bent into a number. Only request parameters get YAML's own types.
"""

import re
from dataclasses import dataclass, field
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from proxy.config.commands import without_comments
from proxy.config.encoding import decoded
from proxy.config.keys import NO_KEYS
from proxy.config.problems import ConfigError, Problem
from proxy.config.sources import REFERENCE, Empty, Sources, Unfilled
from proxy.config.values import KeyPath, missing_space
from proxy.core.jsonio import well_formed

_NULL = "tag:yaml.org,2002:null"
_TYPED_TAGS = tuple(f"tag:yaml.org,2002:{name}" for name in ("int", "float", "bool"))
_MAX_DEPTH = 40
_MAX_VALUES = 100_000


@dataclass
class Document:
    data: Any = None
    lines: dict[KeyPath, int] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    variables: list[tuple[KeyPath, str]] = field(default_factory=list)  # where each is used

    def locate(self, problem: Problem) -> Problem:
        """The problem at the nearest key that the file really has."""
        key = problem.key
        if "folders" in key and key[(at := key.index("folders") + 1) :][:1] == (0,):
            # The key is not a list in the file.
            key = key if key[: at + 1] in self.lines else key[:at] + key[at + 1 :]
        while key and key not in self.lines:
            key = key[:-1]
        return Problem(problem.message, key, problem.line or self.lines.get(key))


class _Unreadable(Exception):
    def __init__(self, message: str, line: int | None) -> None:
        self.problem = Problem(message, line=line)


def read_document(content: bytes, sources: Sources | None = None) -> Document:
    builder = _Builder(sources or Sources())
    try:
        builder.text = _decode(content)
        root = _compose(builder.text, builder.yaml)
        builder.document.data = None if root is None else builder.build(root, ())
    except _Unreadable as error:
        builder.document.problems.append(error.problem)
    return builder.document


def plain_data(content: bytes, source: str) -> Any:
    """Reads another program's file, with YAML's own types, text for keys, and no variables."""
    builder = _Builder(None)
    try:
        root = _compose(_decode(content), builder.yaml)
        return root and builder.build(root, ())
    except _Unreadable as error:
        raise ConfigError(source, [error.problem]) from None


def _decode(content: bytes) -> str:
    try:
        return re.sub(r"\r\n?", "\n", decoded(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise _Unreadable("this is not UTF-8 or UTF-16; save the file as UTF-8", line) from None


def _compose(text: str, yaml: YAML) -> Node | None:
    # Such spaces come from web pages and Chinese keyboards. YAML takes them as part of a key.
    if odd := re.search(r"^ *(?:[\w.-]+:)?[\xa0\u3000]", text, re.MULTILINE):
        message = "this has a no-break or wide space; replace it with ordinary spaces"
        raise _Unreadable(message, text.count("\n", 0, odd.start()) + 1)
    try:
        root: Node | None = yaml.compose(text)
    except MarkedYAMLError as error:
        raise _syntax_error(error, text.split("\n")) from None
    except (YAMLError, RecursionError) as error:
        raise _Unreadable(f"this is not YAML: {str(error).splitlines()[0]}", None) from None
    return root


def _syntax_error(error: MarkedYAMLError, lines: list[str]) -> _Unreadable:
    # The library's own text quotes the line, which may hold a key.
    found = min((error.problem_mark or error.context_mark).line, len(lines) - 1)
    began = min(error.context_mark.line, found) if error.context_mark else found
    unclosed = any(word in str(error.context) for word in ("flow", "quoted", "simple key"))
    at = began if unclosed else found
    if "undefined alias" in str(error.problem):  # The library would repeat the word.
        return _Unreadable(
            "no anchor has this name; put a value that starts with * in quotes", at + 1
        )
    if lines[at].startswith("```"):
        fix = "remove the ``` lines that came with a copied example"
    elif "\t" in lines[at]:
        fix = "YAML does not allow a tab here; use spaces"
    elif "${" in lines[at] and re.search(r"[\[{].*(?<!\")\$\{", lines[at]):
        fix = 'inside { } or [ ], put a variable in quotes: "${NAME}"'
    elif joined := re.search(r"(?:^|[{,]) *([a-z_]+):[^\s/]", lines[at]):
        fix = missing_space(joined[1])
    elif at and lines[at - 1].lstrip().startswith("#") and lines[at].lstrip().startswith("-"):
        fix = "a command that has comment lines must begin on the line after `command: |`"
    elif unclosed:
        fix = "look for a missing colon, bracket or quote"
    else:
        fix = "check the indentation here and on the line above, and put a space after each colon"
    return _Unreadable(f"not valid YAML ({error.problem}); {fix}", at + 1)


def outside_profiles(path: KeyPath) -> KeyPath:
    """The key that a key within a profile stands for."""
    return path[2:] if path[:1] == ("profiles",) else path


def _is_a_command(path: KeyPath) -> bool:
    section = outside_profiles(path)[:1]
    key = path[-1:]
    return section in (("backends",), ("folders",)) and key in (("command",), ("stop_command",))


def _holds_request_parameters(path: KeyPath) -> bool:
    path = outside_profiles(path)
    depth = {"models": 2, "model_defaults": 1}.get(str(path[0])) if path else None
    return depth is not None and len(path) > depth and path[depth] in ("defaults", "overrides")


def _lacks_a_space(path: KeyPath, key: Node, value: Node) -> bool:
    """YAML reads `{a:b}` as the key `a:b` with no value. A model may have such a name."""
    is_bare = isinstance(key, ScalarNode) and not key.style and value.tag == _NULL
    return (
        is_bare and ":" in key.value and not value.value and outside_profiles(path) != ("models",)
    )


class _Builder:
    """Turns YAML nodes into plain data, and notes each key's line and each problem on the way."""

    def __init__(self, sources: Sources | None) -> None:
        self.yaml = YAML(typ="safe", pure=True)
        self.document = Document()
        self.text = ""
        self._sources = sources
        self._values = 0

    def build(self, node: Node, path: KeyPath) -> Any:
        self._spend(node, len(path))
        if isinstance(node, MappingNode):
            return self._mapping(node, path)
        if isinstance(node, SequenceNode):
            for position, item in enumerate(node.value):
                self.document.lines[*path, position] = item.start_mark.line + 1
            return [self.build(item, (*path, n)) for n, item in enumerate(node.value)]
        return self._scalar(node, path)

    def _spend(self, node: Node, depth: int) -> None:
        self._values += 1
        if depth > _MAX_DEPTH or self._values > _MAX_VALUES:
            message = "this is nested without end; look for an anchor that refers to itself"
            raise _Unreadable(message, node.start_mark.line + 1)

    def _mapping(self, node: MappingNode, path: KeyPath) -> dict[str, Any]:
        result = {}
        for name, (key, value) in self._entries(node, path, len(path)).items():
            if not path and name.startswith("x-"):  # Such a key is only a place for anchors.
                continue
            line = self.document.lines[*path, name] = key.start_mark.line + 1
            if _lacks_a_space(path, key, value):
                self.document.problems.append(
                    Problem(missing_space(name.partition(":")[0]), path, line)
                )
            result[well_formed(name)] = self.build(value, (*path, name))
        return result

    def _entries(self, node: Node, path: KeyPath, depth: int) -> dict[str, tuple[Node, Node]]:
        """A mapping's keys and values, with those that `<<` merges in."""
        self._spend(node, depth)
        if not isinstance(node, MappingNode):
            raise _Unreadable("`<<` must refer to a mapping", node.start_mark.line + 1)
        inherited: dict[str, tuple[Node, Node]] = {}
        own: dict[str, tuple[Node, Node]] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, ScalarNode):
                raise _Unreadable("a key must be a plain name", line)
            if key.value == "<<":
                for source in value.value if isinstance(value, SequenceNode) else [value]:
                    inherited = self._entries(source, path, depth + 1) | inherited
            elif key.value in own:
                first = own[key.value][0].start_mark.line + 1
                message = f"this key is already on line {first}; remove or rename one of them"
                self.document.problems.append(Problem(message, (*path, key.value), line))
            else:
                own[key.value] = (key, value)
        return inherited | own

    def _scalar(self, node: Node, path: KeyPath) -> Any:
        if node.tag == _NULL:
            return None
        sources = self._sources
        if node.tag in _TYPED_TAGS and (sources is None or _holds_request_parameters(path)):
            try:
                return self.yaml.constructor.construct_object(node)
            except (ValueError, KeyError):
                # The value was tagged by hand as something that it is not.
                pass
        if sources is None:
            return well_formed(node.value)

        def substitute(match: re.Match[str]) -> str:
            if (name := match["name"]) and not match["escaped"]:
                self.document.variables.append((outside_profiles(path) or path, name))
            try:
                return sources.fill(match)
            except Unfilled as error:
                if isinstance(error, Empty) and path[:1] == ("clients",):
                    return NO_KEYS  # Emptying someone's file must not keep everyone else out.
                message = str(error)
            if name == "PORT" and ("cmd" in path or "macros" in path):
                message = "this looks like llama-swap's config; convert it: turnout init --from"
            elif name == "PORT" and _is_a_command(path):
                message += ". For a port that Turnout chooses, write {port}"
            elif name and path[:1] == ("clients",):
                message += (
                    ". A running Turnout cannot see a new variable, "
                    "but `turnout key add` and ${file:PATH} need no restart"
                )
            self.document.problems.append(Problem(message, path, node.start_mark.line + 1))
            return ""

        if "\0" in node.value and not _holds_request_parameters(path):  # No path can hold one.
            raise _Unreadable("remove the \\0 from this value", node.start_mark.line + 1)
        text = self._command(node) if _is_a_command(path) else node.value
        return well_formed(REFERENCE.sub(substitute, text))

    def _command(self, node: Node) -> str:
        if isinstance(node, ScalarNode) and node.style == ">":
            # Folded into one line, a comment would run on to the end of the command.
            lines = self.text[node.start_mark.index : node.end_mark.index].split("\n")[1:]
            if without_comments(written := "\n".join(lines)) != written:
                return without_comments(written)
        return without_comments(node.value)
