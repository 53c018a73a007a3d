"""Reading llama-swap's file, and writing Turnout's."""

import io
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedSeq
from ruamel.yaml.scalarstring import LiteralScalarString

from proxy.cli.llama_swap.conversion import Conversion
from proxy.config.document import plain_data
from proxy.config.loader import read_file
from proxy.config.problems import ConfigError, Problem
from proxy.core.jsonio import Json, as_object
from proxy.core.log import printable

_ABOUT = {
    "backends": (
        "Turnout starts each of these at its first request. Of one `group`, only one runs at a "
        "time. To share the cards by their free memory instead, replace `group` with `place_on` "
        "and the cards to choose from."
    ),
    "models": "The names that clients ask for. A backend that none of them uses has its own name.",
    "clients": "A request needs one of these keys.",
}


def convert(path: Path) -> Conversion:
    source = as_object(plain_data(read_file(path), str(path)))
    try:
        conversion = Conversion(source)
    except (ValueError, TypeError, RecursionError) as error:
        problem = f"this is not laid out as llama-swap's config is ({error})"
        raise ConfigError(str(path), [Problem(problem)]) from None
    if not conversion.backends:
        lines = conversion.lost if "models" in source else []
        problems = [*lines, "it has no model with a `cmd`; give the config.yaml of llama-swap"]
        raise ConfigError(str(path), list(map(Problem, problems)))
    return conversion


def _comment(text: str, indent: str = "") -> Iterator[str]:
    lines = textwrap.wrap(printable(text), 96, subsequent_indent=indent, break_long_words=False)
    return (f"# {line}" for line in lines)


def _styled(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _styled(each) for key, each in value.items()}
    if isinstance(value, list):
        items = CommentedSeq(map(_styled, value))
        items.fa.set_flow_style()
        return items
    is_long = isinstance(value, str) and "\n" in value
    return LiteralScalarString(value) if is_long else value


def _dumped(section: Json) -> str:
    yaml = YAML()
    text = io.StringIO()
    yaml.width = 1 << 20
    yaml.representer.add_representer(
        type(None), lambda writer, _: writer.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    yaml.dump(_styled(section), text)
    return text.getvalue().rstrip("\n")


def lines_of(conversion: Conversion) -> Iterator[str]:
    yield _dumped(conversion.top)
    if conversion.lost:
        yield "\n# These settings of llama-swap were not carried over:"
    for each in dict.fromkeys(conversion.lost):
        yield from _comment(f"- {each}", indent="  ")
    used_twice = [str(model["backends"]) for model in conversion.models.values()]
    models = {
        name: model
        for name, model in conversion.models.items()
        if model != {"backends": [name]} or used_twice.count(str([name])) > 1
    }
    sections = {"backends": conversion.backends, "models": models, "clients": conversion.clients}
    for name, section in sections.items():
        if section:
            yield from ("", *_comment(_ABOUT[name]), _dumped({name: section}))
