"""Which state folder a config gets. Limits and history follow a set-up when its file moves."""

import contextlib
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path

from pydantic import TypeAdapter

from proxy.config.keys import digest_of_written
from proxy.config.loader import Startup
from proxy.config.schema import Config
from proxy.config.values import file_path
from proxy.core import jsonio
from proxy.state.folder import StateFolder, digest, usual_root

_FILE = "setup.json"


@dataclass
class _Setup:
    """Says whose a folder is. Servers and clients are digests, which give no key away."""

    files: list[str] = field(default_factory=list)
    servers: list[str] = field(default_factory=list)
    clients: list[str] = field(default_factory=list)

    def is_continued_by(self, other: "_Setup") -> bool:
        """Two files for one server stay apart, unless they have a client in common."""
        if set(self.servers).isdisjoint(other.servers):
            return False
        is_left = not any(map(os.path.exists, self.files))
        return is_left or not set(self.clients).isdisjoint(other.clients)


def _places(config: Config) -> list[str]:
    urls = sorted(backend.url for backend in config.own_backends.values())
    return urls + sorted(str(file_path(each.path).absolute()) for each in config.folders)


def _setup_of(config: Config, file: Path | None) -> _Setup:
    servers = [backend.server_digest for backend in config.own_backends.values()]
    servers += [digest(os.path.abspath(file_path(each.path))) for each in config.folders]  # noqa: PTH100
    keys = (key for client in config.clients.values() for key in client.api_key or ())
    clients = [digest(digest_of_written(key)) for key in keys]
    limited = (
        n for n, each in config.clients.items() if each.limits.requests or each.limits.tokens
    )
    files = [os.path.abspath(file)] if file else []  # noqa: PTH100
    return _Setup(files, servers, [*clients, *map(digest, limited)])


def _saved_setup(folder: Path) -> _Setup:
    with contextlib.suppress(OSError, ValueError):
        return TypeAdapter(_Setup).validate_python(jsonio.loads((folder / _FILE).read_bytes()))
    return _Setup()


def _usual_folder(startup: Startup) -> Path:
    root = usual_root()
    own = _setup_of(startup.config, startup.path)
    by_flags = root / digest(_places(startup.config))
    by_name = root / f"{startup.path.stem}-{digest(*own.files)}" if startup.path else by_flags
    with contextlib.suppress(OSError):
        if by_name.exists():
            return by_name
        notes = sorted(root.glob(f"*/{_FILE}"), key=lambda note: -note.stat().st_mtime)
        setups = {note.parent: _saved_setup(note.parent) for note in notes}
        found = [folder for folder, each in setups.items() if set(own.files) & set(each.files)]
        found += [folder for folder, each in setups.items() if each.is_continued_by(own)]
        if by_flags not in setups and by_flags.exists():
            found.append(by_flags)
        return next(iter(found), by_name)
    return by_name


def served_files() -> list[Path]:
    """Returns the config files that this user has run Turnout with, the latest first."""
    notes = sorted(usual_root().glob(f"*/{_FILE}"), key=lambda note: -note.parent.stat().st_mtime)
    return [Path(file) for note in notes for file in _saved_setup(note.parent).files]


def state_folder_of(startup: Startup) -> StateFolder | None:
    """It blocks."""
    if (setting := startup.config.state) == "off":
        return None
    return StateFolder(
        _usual_folder(startup) if setting == "auto" else file_path(setting).absolute()
    )


def note_setup(state: StateFolder, config: Config, file: Path | None) -> None:
    """It blocks, and raises OSError."""
    before = _saved_setup(state.path)
    now = _setup_of(config, file)
    now.files = sorted({*before.files, *now.files})
    if now != before:
        state.write(_FILE, jsonio.dumps(asdict(now)))
