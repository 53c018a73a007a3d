"""What a GGUF file says about itself. Reading blocks, so it belongs on a thread."""

import json
import os
import re
import stat
import subprocess
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

from proxy.config.values import file_path

SPLIT = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_WORKER = Path(__file__).with_name("header_worker.py")
_TIMEOUT = 60.0
_TIMEOUT_PER_FILE = 2.0
_MOST_LAYERS = 1024
_LARGEST_NUMBER = 1 << 31
_RANK_POOLING = 4
_NOT_MODELS = (
    "adapter",
    "imatrix",
    "mmproj",
    "clip",
    "t5encoder",
    "eagle3",
    "dflash",
    "dspark",
    "gemma4-assistant",
)


class ModelKind(StrEnum):
    CHAT = "chat"
    EMBEDDING = "embedding"
    RERANKING = "reranking"


@dataclass(frozen=True)
class Header:
    """What the header of a whole model says, even where the model is split over files."""

    fields: dict[str, Any]
    size: int  # This is the size of all its tensors.
    experts: int = 0  # This part is in a mixture's experts.
    ranks: bool = False  # It has a classifier.
    feed_forward: int = 0  # This part is in the feed-forward layers that are no experts.
    input_table: int = 0  # This part turns tokens into vectors.
    layer_tables: int = 0  # This part does so again for each layer.
    # It has an output table of its own, so that its input table need not serve as that too.
    has_output: bool = False
    fingerprint: int = 0  # The model is recognised by this after a move.
    written: int = 0  # Its file was written at this time, in nanoseconds.

    @property
    def host_only(self) -> int:
        """llama.cpp keeps these tables in main memory."""
        return self.layer_tables + self.input_table * self.has_output

    @property
    def architecture(self) -> str:
        return str(self.fields.get("general.architecture"))

    def get(self, key: str) -> Any:
        return self.fields.get(f"{self.architecture}.{key}")

    def number(self, key: str) -> int:
        """A missing number is 0. Where each layer has its own, this gives the largest."""
        value = self.get(key)
        return max(map(_whole, value if isinstance(value, list) else [value]), default=0)

    def by_layer(self, key: str, default: int = 0) -> list[int]:
        value = self.get(key)
        if isinstance(value, list) and len(value) >= self.layers:
            return list(map(_whole, value[: self.layers]))
        return [default if value is None else self.number(key)] * self.layers

    @property
    def layers(self) -> int:
        return min(self.number("block_count"), _MOST_LAYERS)

    @property
    def trained_window(self) -> int | None:
        return self.number("context_length") or None

    @property
    def vocabulary(self) -> int:
        tokens = self.fields.get("tokenizer.ggml.tokens")  # Only the length of a long list is kept.
        return _whole(tokens) or self.number("vocab_size")

    @property
    def is_encoder(self) -> bool:
        return self.get("attention.causal") is False or "bert" in self.architecture

    @property
    def is_projector(self) -> bool:
        return self.architecture == "clip" or self.fields.get("general.type") == "mmproj"

    @property
    def is_servable(self) -> bool:
        """A LoRA, a draft head, or one of ComfyUI's models for images cannot be served."""
        labels = (self.architecture, self.fields.get("general.type"))
        return self.layers > 0 and not any(label in _NOT_MODELS for label in labels)

    def kind(self, name: str) -> ModelKind:
        """Older conversions have nothing but their name to tell."""
        pooling = self.number("pooling_type")
        if pooling == _RANK_POOLING or (not pooling and (self.ranks or "rerank" in name.lower())):
            return ModelKind.RERANKING
        is_named_so = re.search(r"embed(?!ded)", name.lower())
        return ModelKind.EMBEDDING if pooling or self.is_encoder or is_named_so else ModelKind.CHAT

    @property
    def guessed_pooling(self) -> str | None:
        """Guesses for an embedder that names none.

        In a decoder, only the last token has seen the rest.
        """
        if self.number("pooling_type"):
            return None
        return "mean" if self.is_encoder else "last"

    def why_it_cannot_rank(self) -> str | None:
        """Such a model would still answer, with scores near zero whatever the document."""
        if self.ranks or self.is_encoder:
            return None
        return "it was converted without the classifier that ranks. Get a newer conversion"


def _whole(value: object) -> int:
    return int(value) if isinstance(value, int) and 0 < value < _LARGEST_NUMBER else 0


class Unusable(NamedTuple):
    why: str


def parts_of(path: str) -> list[str]:
    if split := SPLIT.search(path):
        numbers = range(1, max(int(split[2]), 1) + 1)
        return [f"{path[: split.start(1)]}{n:05}{path[split.end(1) :]}" for n in numbers]
    return [path]


_Version = tuple[int, int, int]


class HeaderCache:
    """Each file is read once, and again when it has changed."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[_Version, Header | Unusable]] = {}
        self._changing: dict[str, _Version] = {}

    def of(self, paths: Iterable[str]) -> dict[str, Header | Unusable]:
        """Returns the headers by path. A split model has the path of its first part."""
        models = {path: parts_of(str(file_path(path))) for path in paths}
        versions = {part: _version(part) for parts in models.values() for part in parts}
        files = {part: each for part, each in versions.items() if not isinstance(each, Unusable)}
        known = {part: each for part, each in self._known.items() if part in files}
        stale = [part for part in files if part not in known or known[part][0] != files[part]]
        # A download is not read again and again while it grows.
        due = [part for part in stale if not self._is_growing(part, files[part])]
        for part, header in _read(due):
            dated = (
                replace(header, written=files[part][1]) if isinstance(header, Header) else header
            )
            known[part] = files[part], dated
        self._known = known
        self._changing = {part: files[part] for part in stale}

        def found(part: str) -> Header | Unusable:
            version = versions[part]
            return version if isinstance(version, Unusable) else known[part][1]

        return {path: _joined({p: found(p) for p in parts}) for path, parts in models.items()}

    def _is_growing(self, part: str, version: _Version) -> bool:
        was_unusable = part in self._known and isinstance(self._known[part][1], Unusable)
        return was_unusable and self._changing.get(part) != version


MISSING = Unusable("it does not exist")


def _version(path: str) -> _Version | Unusable:
    try:
        facts = os.stat(path)  # noqa: PTH116
    except FileNotFoundError:
        return MISSING
    except OSError as error:
        return Unusable(f"it cannot be read ({error.strerror})")
    if not stat.S_ISREG(facts.st_mode):
        return Unusable("it is not a file")
    if os.path.exists(f"{path}.aria2"):  # noqa: PTH110 (aria2 gives it its whole size at once)
        return Unusable("it is still being downloaded")
    return facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns


def _joined(parts: dict[str, Header | Unusable]) -> Header | Unusable:
    headers: list[Header] = []
    for path, part in parts.items():
        if isinstance(part, Unusable):
            name = Path(path).name
            return Unusable(f"its part {name} is unusable: {part.why}") if headers else part
        headers.append(part)
    if len(headers) == 1:
        return headers[0]
    sizes = ("size", "experts", "feed_forward", "input_table", "layer_tables")
    whole: dict[str, Any] = {name: sum(getattr(each, name) for each in headers) for name in sizes}
    whole |= {
        name: any(getattr(each, name) for each in headers) for name in ("ranks", "has_output")
    }
    return replace(headers[0], **whole)


def header_at_the_start_of(path: str) -> Header | Unusable:
    """The file may end after its header."""
    return next(_read([path], "--header-only"))[1]


def _read(paths: list[str], *options: str) -> Iterator[tuple[str, Header | Unusable]]:
    """Raises OSError if the worker cannot be started."""
    while paths:
        try:
            output = subprocess.run(
                [sys.executable, "-P", str(_WORKER), *options],
                input=json.dumps(paths).encode(),
                capture_output=True,
                timeout=_TIMEOUT + _TIMEOUT_PER_FILE * len(paths),
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            ).stdout
        except subprocess.TimeoutExpired as expired:
            output = expired.stdout or b""
        answers = [json.loads(line) for line in output.split(b"\n")[:-1]]
        # This is the file that the worker died on.
        answers.append({"problem": "its header could not be read"})
        for path, answer in zip(paths, answers, strict=False):
            yield path, Unusable(answer["problem"]) if "problem" in answer else Header(**answer)
        paths = paths[len(answers) :]
