"""The models among a repository's files, and which of them suits this machine."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from proxy.config.flags import CONTEXT, LlamaFlags
from proxy.config.values import format_size
from proxy.modelfiles.folders import (
    draft_heads_among,
    family_of,
    is_a_projector,
    may_be_the_projector_of,
    projector_rank,
    quantisation_of,
    stem_of,
)
from proxy.modelfiles.headers import Header, parts_of
from proxy.modelfiles.hub_names import HubName
from proxy.modelfiles.memory import AGENTS_WINDOW, Room, VramEstimator
from proxy.pulling.job import PullError

_UNQUANTISED = re.compile(r"b?fp?(16|32)", re.IGNORECASE)
_FOUR_BITS = re.compile(r"q4|fp4", re.IGNORECASE)
_TWO_BITS = re.compile(r"q2", re.IGNORECASE)
_BARELY_WORKING = re.compile(r"q1|iq2_x", re.IGNORECASE)
_SHORTER_WINDOWS = (32768, 16384)
_MOST_NAMED = 30


@dataclass(frozen=True)
class Quantisation:
    path: str  # This is its first part.
    size: int
    projector: str | None
    projector_size: int

    @property
    def label(self) -> str:
        return quantisation_of(self.path) or stem_of(self.path)

    @property
    def files(self) -> list[str]:
        """The projector comes first, or the model could be started without it."""
        return [*filter(None, [self.projector]), *parts_of(self.path)]


def named_by(name: HubName, sizes: Mapping[str, int]) -> list[Quantisation]:
    """Returns the one that was asked for, or else all of the main model, the smallest first."""
    models = {each.path: each for each in _models_among(sizes)}
    if not models:
        raise PullError(
            f"{name.repository} has no GGUF model, and llama.cpp runs only those. Look on the hub "
            f"for a conversion of it, which is often named {name.repository}-GGUF or listed under "
            "its Quantizations"
        )
    if not (meant := name.among(models)):
        labels = ", ".join(dict.fromkeys(each.label for each in models.values()))
        raise PullError(f"{name.repository} has no `{name.tag}`. Choose from: {labels}")
    (family, count), *others = Counter(map(family_of, meant)).most_common()
    if others and others[0][1] == count:
        stems = ", ".join(map(stem_of, meant[:_MOST_NAMED]))
        raise PullError(f"{name.repository} has several models. Put one after a colon: {stems}")
    found = sorted((models[p] for p in meant if family_of(p) == family), key=lambda each: each.size)
    return found[:1] if name.tag else found


def _models_among(sizes: Mapping[str, int]) -> Iterator[Quantisation]:
    files = [path for path in sizes if path.lower().endswith(".gguf")]
    projectors = list(filter(is_a_projector, files))
    companions = draft_heads_among({path: sizes[path] for path in files}).union(projectors)
    for path in files:
        parts = parts_of(path)
        is_a_matrix = stem_of(path).lower().startswith("imatrix") or ".imatrix.gguf" in path
        if path != parts[0] or path in companions or is_a_matrix or not sizes.keys() >= {*parts}:
            continue
        near = (p for p in projectors if PurePosixPath(p).parent in PurePosixPath(path).parents)
        ranked = ((may_be_the_projector_of(path, p), projector_rank(path, p), p) for p in near)
        *_, projector = max(ranked, default=(False, (), None))
        size = sum(map(sizes.__getitem__, parts))
        yield Quantisation(path, size, projector, sizes[projector] if projector else 0)


def best_of(
    offered: list[Quantisation], header: Header, room: Room, repository: str
) -> tuple[Quantisation, str]:
    """Returns the choice and the reason for it. `header` may be that of any of them."""
    # 8 bits answer as well as 16, at half the size and twice the speed.
    usable = [each for each in offered if not _UNQUANTISED.fullmatch(each.label)] or offered
    usable = [each for each in usable if not _BARELY_WORKING.search(each.label)] or usable
    full = _estimator(usable[0], header).longest_window(AGENTS_WINDOW)
    place = "the cards have" if room.cards[1:] else "the card has" if room.cards else ""
    has = f"{place or 'half of the main memory is'} {format_size(room.size)}"

    def need(each: Quantisation, window: int) -> int:
        return _estimator(each, header).at(window).total

    for window in (full, *(each for each in _SHORTER_WINDOWS if each < full)):
        if fitting := [each for each in usable if need(each, window) <= room.size]:
            best = fitting[-1]
            why = f"it needs {format_size(need(best, window))} with a window of {window:,} tokens"
            why += f", and {has}."
            if larger := usable[len(fitting) :]:
                why += f" {larger[0].label} would need {format_size(need(larger[0], window))}."
            elif best is not offered[-1]:
                why += " An unquantised file would be slower, and hardly better."
            if _TWO_BITS.search(best.label):
                why += " Two bits cost much accuracy, so a smaller model may do better."
            return best, why + f" None fits with {full:,}, which agents want." * (window < full)
    # Layers on the CPU are slow, so more than four bits would not be worth their size.
    most = max((each.size for each in usable if _FOUR_BITS.search(each.label)), default=0)
    small = [each for each in usable if each.size <= most] or usable[:1]
    shared = room.size + room.main_memory
    if room.cards and (fitting := [each for each in small if need(each, full) <= shared]):
        needed = format_size(need(fitting[-1], full))
        return fitting[-1], f"none fits, since {has}. This one needs {needed}, partly on the CPU."
    least = usable[0]
    shortest = min(full, _SHORTER_WINDOWS[-1])
    raise PullError(
        f"{repository} is too large: {least.label} needs {format_size(need(least, shortest))} with "
        f"a window of {shortest:,} tokens, and {has}. Choose a smaller model, or get it all the "
        f"same with: turnout pull {repository}:{least.label}"
    )


def _estimator(model: Quantisation, header: Header) -> VramEstimator:
    flags = LlamaFlags({"--model": model.path, "--ctx-size": CONTEXT})
    projector = Header({}, model.projector_size) if model.projector else None
    return VramEstimator(flags, replace(header, size=model.size), projector, on_cards=False)
