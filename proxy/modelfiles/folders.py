"""The models below a folder, each with its projector. It reads the disk, so it blocks."""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

import platformdirs

from proxy.config.values import file_path
from proxy.core.jsonio import object_or_none
from proxy.modelfiles.headers import SPLIT, Header, ModelKind, Unusable

_DRAFT_HEADS = ("mtp-", "eagle3-", "dflash-", "dspark-")
_HEADS_IN_A_MODEL = 4  # A model is at least so many times as large as its draft head.
_MOST_ENTRIES = 200_000
_WIDEST_OF_ITS_OWN = 1024
_SNAPSHOT = re.compile(r"/models--([^/]+)/snapshots/([^/]+)/")
_FIRST_OF_ONE = re.compile(r"ud|i1|[it]?q\d|b?fp?(16|32)|mxfp4")
_QUANTISATION = re.compile(rf"{_FIRST_OF_ONE.pattern}|[01ksml]|x{{1,2}}[sl]|nl|gguf")


@dataclass(frozen=True)
class FolderModel:
    path: str
    kind: ModelKind
    projector: str | None = None
    draft: str | None = None


def hub_cache() -> Path:
    """It follows the variables of huggingface_hub, which takes too long to import."""
    given = os.environ.get
    home = given("HF_HOME") or f"{given('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    cache = given("HF_HUB_CACHE") or given("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return file_path(os.path.expandvars(cache)).absolute()


def usual_folders() -> list[Path]:
    """Where people, Hugging Face's tools, LM Studio and llama.cpp keep models."""
    home = Path.home()
    folders = [home / "models", home / "Models", hub_cache()]
    folders += _folders_of_lm_studio(home)
    folders.append(Path(os.environ.get("LLAMA_CACHE") or platformdirs.user_cache_dir("llama.cpp")))
    present = {_identity(f): f for f in reversed(folders) if os.path.isdir(f)}  # noqa: PTH112
    return list(reversed(present.values()))


def _folders_of_lm_studio(home: Path) -> Iterator[Path]:
    own = [home / ".lmstudio", home / ".cache/lm-studio"]
    if (pointer := home / ".lmstudio-home-pointer").is_file():
        own.append(Path(pointer.read_text(errors="replace").strip()))
    for folder in own:
        yield folder / "models"
        with contextlib.suppress(OSError):
            settings = object_or_none((folder / "settings.json").read_bytes()) or {}
            if isinstance(moved := settings.get("downloadsFolder"), str) and moved:
                yield file_path(moved)


def _identity(path: str | Path) -> tuple[int, int]:
    facts = os.stat(path)  # noqa: PTH116
    return facts.st_dev, facts.st_ino


def gguf_files(folder: str) -> tuple[list[str], list[str]]:
    """Returns the first part of each model, and any warnings."""
    root = file_path(folder).absolute()
    if root.suffix.lower() == ".gguf" and not os.path.isdir(root):  # noqa: PTH112
        return [str(root)], []
    files: dict[str, None] = {}
    warnings: list[str] = []
    visited = set[str]()
    entries = 0

    def unreadable(error: OSError) -> None:
        warnings.append(f"the folder {error.filename} cannot be read: {error.strerror}")

    for parent, children, names in os.walk(root, onerror=unreadable, followlinks=True):
        if (entries := entries + len(children) + len(names)) > _MOST_ENTRIES:
            limit = f"more than {_MOST_ENTRIES:,} files, so the rest were not looked at"
            warnings.append(f"the folder {root} has {limit}. Name a folder further in")
            break
        is_new = (real := os.path.realpath(parent)) not in visited  # Links can go round in a loop.
        visited.add(real)
        children[:] = sorted(filter(_is_shown, children)) if is_new else ()
        for name in sorted(filter(_is_shown, names)):
            if is_new and name.lower().endswith(".gguf"):
                files[SPLIT.sub(r"-00001-of-\2", f"{parent}/{name}")] = None
    return _latest_revisions(files), warnings


def _is_shown(name: str) -> bool:
    return not name.startswith(".")


def place_of(path: str) -> tuple[str, ...]:
    """Returns a file's folders and name.

    In Hugging Face's cache, they are those of its repository.
    """
    return Path(_SNAPSHOT.sub(lambda found: f"/{found[1].replace('--', '/')}/", path)).parts


def _latest_revisions(paths: Iterable[str]) -> list[str]:
    def is_newer(path: str) -> tuple[bool, int]:
        if snapshot := _SNAPSHOT.search(path):
            with contextlib.suppress(OSError):
                main = Path(path[: snapshot.end(1)], "refs/main")
                is_main = main.is_file() and main.read_bytes().strip() == os.fsencode(snapshot[2])
                return is_main, Path(path).stat().st_mtime_ns
        return False, 0

    return sorted({place_of(path): path for path in sorted(paths, key=is_newer)}.values())


def stem_of(path: str) -> str:
    return SPLIT.sub("", Path(path).name)[: -len(".gguf")]


def draft_type_of(path: str) -> str:
    """Returns llama-server's name for the kind of draft head that this is, or else nothing."""
    name = Path(path).name.lower()
    return f"draft-{name.partition('-')[0]}" if name.startswith(_DRAFT_HEADS) else ""


def draft_heads_among(sizes: Mapping[str, int]) -> set[str]:
    """A folder named MTP may hold heads for the models above it, or else whole models."""
    if all(_folder_of_a_head(path) == place_of(path)[:-1] for path in sizes):
        return set(filter(draft_type_of, sizes))
    largest = defaultdict[object, int](int)
    for path, size in sizes.items():
        for folder in _folders_of(path):
            largest[folder, family_of(path)] = max(largest[folder, family_of(path)], size)
    return {
        path
        for path, size in sizes.items()
        if draft_type_of(path)
        or (
            _folder_of_a_head(path) != place_of(path)[:-1]
            and _HEADS_IN_A_MODEL * size < largest[_folder_of_a_head(path), _family_of_a_head(path)]
        )
    }


def _folder_of_a_head(path: str) -> tuple[str, ...]:
    folder = place_of(path)[:-1]
    return folder[:-1] if folder and folder[-1].lower() == "mtp" else folder


def _family_of_a_head(path: str) -> str:
    own = (word for word in _words(path) if f"{word}-" not in _DRAFT_HEADS)
    return family_of(f"{'-'.join(own)}.gguf")


def is_a_projector(path: str) -> bool:
    return "mmproj" in Path(path).name.lower()


def may_be_the_projector_of(model: str, projector: str) -> bool:
    """It goes by their names alone."""
    return family_of(model).startswith(family_of(projector))


def models_among(headers: Mapping[str, Header | Unusable]) -> Iterator[FolderModel]:
    usable = {path: header for path, header in headers.items() if isinstance(header, Header)}
    projectors = {p: h for p, h in usable.items() if h.is_projector or "mmproj" in _words(p)}
    draft_heads = draft_heads_among({path: each.size for path, each in usable.items()})
    models = {
        path: each
        for path, each in usable.items()
        if each.is_servable and not is_a_projector(path) and path not in draft_heads
    }
    in_folder = defaultdict(list)
    drafts = defaultdict(list)
    widths = defaultdict[tuple[str, ...], dict[str, int]](dict)
    for path in projectors:
        in_folder[place_of(path)[:-1]].append(path)
    for path in sorted(draft_heads):
        drafts[_folder_of_a_head(path)].append(path)
    for path, header in models.items():
        for folder in _folders_of(path):
            widths[folder][family_of(path)] = header.number("embedding_length")
    for path, header in models.items():
        kind = header.kind(stem_of(path))
        fitting = (
            (projector_rank(path, each), each)
            for folder in _folders_of(path)
            for each in in_folder.get(folder, ())
            if family_of(path) in _families_for(each, projectors[each], widths[folder])
        )
        _, projector = max(fitting, default=((), None))
        heads = (
            each
            for folder in _folders_of(path)
            for each in drafts.get(folder, ())
            if _drafts_for(each, path, is_alone=len(widths[folder]) == 1)
        )
        draft = min(heads, key=lambda each: _draft_rank(each, usable[each].size), default=None)
        yield FolderModel(path, kind, *(projector, draft) * (kind is ModelKind.CHAT))


def _drafts_for(head: str, model: str, *, is_alone: bool) -> bool:
    own = _family_of_a_head(head)
    return family_of(model) == own or (is_alone and family_of(model).startswith(own))


def _draft_rank(path: str, size: int) -> tuple[int, int]:
    """Less is better. A head that was trained with its model comes first, and then a small one."""
    return _DRAFT_HEADS.index(f"{draft_type_of(path).removeprefix('draft-') or 'mtp'}-"), size


def _folders_of(path: str) -> tuple[tuple[str, ...], ...]:
    """Returns the file's folder, and the one above if the first is named after a quantisation."""
    place = place_of(path)[:-1]
    is_a_variant = place and family_of(f"{place[-1]}.gguf") in ("", family_of(path))
    has_quantisation = place and any(map(_QUANTISATION.fullmatch, _words(f"{place[-1]}.gguf")))
    return (place, place[:-1]) if is_a_variant and has_quantisation else (place,)


def _words(path: str) -> list[str]:
    return re.findall(r"[^\W_]+", stem_of(path).lower())


def family_of(path: str) -> str:
    """Its name without what tells one quantisation from another."""
    words = [word for word in _words(path) if word not in ("mmproj", "model", "ggml")]
    while words and _QUANTISATION.fullmatch(words[-1]):
        words.pop()
    return "".join(words)


def quantisation_of(path: str) -> str:
    """Returns the end of its name that tells it from the others of its family, as it is written."""
    stem = stem_of(path)
    words = list(re.finditer(r"[^\W_]+", stem))
    own = list(takewhile(lambda word: _QUANTISATION.fullmatch(word[0].lower()), reversed(words)))
    starts = [word.start() for word in own if _FIRST_OF_ONE.fullmatch(word[0].lower())]
    return stem[starts[-1] :] if starts else ""


def _families_for(path: str, projector: Header, widths: dict[str, int]) -> list[str]:
    """Picks among the models beside a projector.

    A wrong one can fail the start, so a doubt means none.
    """
    told = projector.number("vision.projection_dim") or projector.number("audio.projection_dim")
    # Older projectors tell the width of their own layers, which is less than a model's.
    possible = [
        name for name, width in widths.items() if told == width or told <= _WIDEST_OF_ITS_OWN
    ]
    if own := family_of(path):
        by_name = [name for name in possible if name.startswith(own)]
        return by_name or [name for name in possible if widths == {name: told}]
    # A name such as mmproj-F16.gguf fits only where there is one candidate.
    return possible if len(possible) == 1 else []


def projector_rank(model: str, projector: str) -> tuple[int, ...]:
    """More is better."""
    words = _words(projector)
    is_beside = place_of(model)[:-1] == place_of(projector)[:-1]
    return is_beside, len(family_of(projector)), "f16" in words, "bf16" in words
