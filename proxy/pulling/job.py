"""What a pull is given, and what it tells."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from proxy.modelfiles.folders import hub_cache
from proxy.modelfiles.hub_names import HubName
from proxy.modelfiles.memory import Room


class PullError(Exception):
    """The message names the cause and the next step."""


@dataclass(frozen=True)
class PullJob:
    name: HubName
    room: Room
    folder: str | None  # None stands for the hub's own cache.


@dataclass(frozen=True)
class Progress:
    """The first four fields are those of Ollama's API."""

    status: str
    digest: str | None = None
    total: int | None = None
    completed: int | None = None
    path: str | None = None  # The last one has the model's file.
    error: str | None = None


Report = Callable[[Progress], None]


def hub_name(text: str) -> HubName:
    if name := HubName.of(text):
        return name
    raise PullError(
        f"`{text[:200]}` is not the name of a repository on the Hugging Face hub. Give it as "
        "OWNER/NAME or OWNER/NAME:QUANT, such as ggml-org/SmolLM3-3B-GGUF:Q4_K_M"
    )


def folder_among(served: list[str]) -> str | None:
    """A model goes where it will be served, and to the hub's cache if that will do. It blocks."""
    cache = hub_cache().resolve()
    paths = [each for each in map(Path, served) if not each.is_file()]
    if not paths or any(cache.is_relative_to(each.resolve()) for each in paths):
        return None
    writable = (each for each in paths if os.access(each, os.W_OK))
    return str(next(writable, paths[0]))
