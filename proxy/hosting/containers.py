"""A server that Docker or Podman runs. It inherits no variable, and outlives its command."""

import secrets
from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import PurePath
from typing import NamedTuple


class Container(NamedTuple):
    command: list[str]
    stop_command: list[str]


def container_in(command: Sequence[str], variables: Iterable[str]) -> Container | None:
    """The command with these variables passed in by name, and a command that stops it."""
    if PurePath(command[0]).name not in ("docker", "podman") or "run" not in command[1:3]:
        return None
    at = command.index("run") + 1
    flags = [word for name in variables for word in ("--env", name)]
    words = [part for word in command[at:] for part in word.split("=", 1)]
    name = next((value for flag, value in pairwise(words) if flag == "--name"), None)
    if name is None:
        name = f"turnout-{secrets.token_hex(6)}"
        flags += ["--name", name]
    return Container([*command[:at], *flags, *command[at:]], [command[0], "stop", name])
