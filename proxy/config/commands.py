"""A command line from the config. No shell ever reads it."""

import re
import shlex
import sys
from typing import Annotated

from pydantic import BeforeValidator

NOT_ON_WINDOWS = (
    "Turnout cannot start servers on Windows; start this one yourself and give its `url`, "
    "or run Turnout in WSL"
)
_SHELL_OPERATOR = re.compile(r"&&?|\|\|?|;|\d?>>?|\d?>&\d|<")
# Text that was copied from a web page can have such spaces.
_ODD_SPACE_BY_A_FLAG = re.compile(r"[\xa0\u3000]-|\s-[\w-]+[\xa0\u3000]")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=.*")
# This matches quoted or escaped text, which stays, or else a comment, which goes.
_COMMENT = re.compile(
    r"""("(?:\\.|[^"\\])*"|'[^']*'|\\.)|(?:^[ \t]*#|[ \t]#(?!\S))[^\n]*""", re.M | re.S
)


def without_comments(command: str) -> str:
    return _COMMENT.sub(lambda found: found[1] or "", command)


def _words(value: object) -> object:
    if sys.platform == "win32":
        raise ValueError(NOT_ON_WINDOWS)
    if isinstance(value, str):
        if _ODD_SPACE_BY_A_FLAG.search(value):
            raise ValueError("this has a no-break or wide space; replace it with ordinary spaces")
        try:
            value = shlex.split(value.replace("\\\n", " "))
        except ValueError:
            raise ValueError("a quote in this command is not closed") from None
        if operator := next(filter(_SHELL_OPERATOR.fullmatch, value), None):
            raise ValueError(f"no shell runs this, so `{operator}` would not work; use a script")
        if value and _ASSIGNMENT.fullmatch(value[0]):
            raise ValueError("no shell runs this, so put variables under `env`")
    if isinstance(value, list) and not all(isinstance(word, str) for word in value):
        raise ValueError('put a placeholder in quotes, as in "{port}"')
    if not value:
        raise ValueError("the command is empty")
    return value


Command = Annotated[tuple[str, ...], BeforeValidator(_words)]
