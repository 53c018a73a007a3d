"""The state folder. It is read and written on threads, and only its owner may look into it."""

import contextlib
import hashlib
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

import platformdirs

DISK_TIMEOUT = 5.0  # The start and the exit wait this long for a disk that does not answer.


def usual_root() -> Path:
    return platformdirs.user_state_path("turnout", appauthor=False)


def digest(*values: object) -> str:
    """A digest is the same in every process. It is safe as a file's name, and gives no key away."""
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:16]


class FromALaterRelease(Exception):
    """Such a file is neither used nor changed."""


@dataclass(frozen=True)
class StateFolder:
    """Its methods raise OSError."""

    path: Path

    def folder(self, *names: str) -> Path:
        """It is made if it is missing."""
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        path = self.path
        for name in names:
            (path := path / name).mkdir(0o700, exist_ok=True)
            path.chmod(0o700)
        return path

    def read(self, name: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            return (self.path / name).read_bytes()
        return None

    def write(self, name: str, content: bytes) -> None:
        """Writes the file whole or not at all."""
        descriptor, draft = tempfile.mkstemp(dir=self.folder(), prefix=f".{name}.")
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(descriptor)
            Path(draft).replace(self.path / name)
        finally:
            Path(draft).unlink(missing_ok=True)
