"""What systemd and launchd are both given."""

import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from proxy.cli.common import CommandError
from proxy.core.log import printable

MARK = "turnout service install"  # A file without these words is somebody else's.


@dataclass(frozen=True)
class Service:
    command: list[str]
    folder: Path
    variables: dict[str, str]
    seconds_to_stop: int


class Manager(Protocol):
    @property
    def file(self) -> Path: ...

    @property
    def log(self) -> str: ...

    def install(self, service: Service) -> str:
        """Starts it too, and returns when it will start by itself."""

    def uninstall(self) -> None: ...


def tell(*command: str) -> str:
    """Returns its output, and raises CommandError."""
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise CommandError(f"`{command[0]}` cannot be run: {error.strerror}") from None
    if result.returncode:
        raise CommandError(printable(f"`{' '.join(command)}` failed: {result.stderr.strip()}"))
    return result.stdout.strip()


def write_privately(file: Path, content: bytes) -> None:
    """Its variables may hold keys."""
    file.parent.mkdir(parents=True, exist_ok=True)
    file.touch(0o600)
    file.chmod(0o600)
    file.write_bytes(content)
