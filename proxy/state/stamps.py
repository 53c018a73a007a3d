"""Telling whether a command would still start the same program on the same model."""

import contextlib
import os
import shutil

from proxy.config.schema import BackendSettings
from proxy.config.values import file_path
from proxy.state.folder import digest

# Only these files count, since one such as the command's log changes with each run.
_INPUTS = (
    ".gguf",
    ".safetensors",
    ".bin",
    ".jinja",
    ".json",
    ".yaml",
    ".yml",
    ".ini",
    ".sh",
    ".py",
)


def stamp_of_files(*paths: str) -> str:
    found = []
    for path in paths:
        with contextlib.suppress(OSError, ValueError):
            facts = file_path(path).stat()
            found.append((path, facts.st_size, facts.st_mtime_ns))
    return digest(found)


def stamp_of(settings: BackendSettings) -> str:
    """It changes with the command, its variables, and the files that they name."""
    if settings.command is None:
        return settings.server_digest
    program = shutil.which(file_path(settings.command[0])) or settings.command[0]
    words = [word.rpartition("=")[2] for word in (*settings.command, *settings.env.values())]
    files = [word if word.lower().endswith(_INPUTS) else f"{word}/config.json" for word in words]
    flags = sorted(each for each in os.environ.items() if each[0].startswith("LLAMA_ARG_"))
    return digest(settings.server_digest, flags, stamp_of_files(program, *files))
