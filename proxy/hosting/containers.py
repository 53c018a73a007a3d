"""A server that Docker or Podman runs. It inherits no variable, and outlives its command."""

import secrets
from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import PurePath
from typing import NamedTuple

_PROGRAMS = ("docker", "podman", "nerdctl")
_SWITCHES = ("--remote", "-r", "--debug", "-D", "--tls", "--tlsverify")  # They take no value.


class Container(NamedTuple):
    command: list[str]
    stop_command: list[str]


def _place_of_run(command: Sequence[str], program: int) -> int | None:
    """Returns None for another subcommand, such as `compose run` or `model run`."""
    at = program + 1
    while at < len(command) and command[at].startswith("-"):
        at += 1 if "=" in command[at] or command[at] in _SWITCHES else 2
    at += "container" in command[at : at + 1]
    return at if "run" in command[at : at + 1] else None


def container_in(command: Sequence[str], variables: Iterable[str]) -> Container | None:
    """The command with these variables passed in by name, and a command that stops it.

    Whatever stands before `run`, such as `sudo` or a choice of daemon, also stands before `stop`.
    """
    program = next((n for n, word in enumerate(command) if PurePath(word).name in _PROGRAMS), None)
    if program is None or (at := _place_of_run(command, program)) is None:
        return None
    opening = command[:at]
    rest = command[at + 1 :]
    flags = [word for name in variables for word in ("--env", name)]
    words = [part for word in rest for part in word.split("=", 1)]
    name = next((value for flag, value in pairwise(words) if flag == "--name"), None)
    if name is None:
        name = f"turnout-{secrets.token_hex(6)}"
        flags += ["--name", name]
    return Container([*opening, "run", *flags, *rest], [*opening, "stop", name])
