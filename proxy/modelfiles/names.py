"""The names of the folders' models. A name stays with its file, even while that is away."""

import os
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from proxy.core.jsonio import well_formed
from proxy.modelfiles.folders import place_of, stem_of

_DAYS_KEPT = 30
_MOST_KEPT = 2000  # So many names are kept for files that are away.


class Named(NamedTuple):
    name: str
    fingerprint: int  # This is a checksum of its weights, or 0 if that is unknown.
    last_seen: int  # the day's number


def named(
    present: Mapping[str, int], before: Mapping[str, Named], taken: Iterable[str], today: int
) -> dict[str, Named]:
    """By path, as the fingerprints of the `present` files are, and with the files that are away.

    A later file of the same name gets a folder's name in front.
    """
    used = set(taken)
    kept = {path: each for path, each in before.items() if each.name not in used}
    away = {
        path: each
        for path, each in sorted(kept.items(), key=lambda pair: pair[1].last_seen)[-_MOST_KEPT:]
        if path not in present and today - each.last_seen <= _DAYS_KEPT
    }
    names = {path: kept[path].name for path in present if path in kept}
    for path in sorted(present.keys() - names.keys(), key=_age):
        if earlier := _same_model(path, present[path], away):
            names[path] = away.pop(earlier).name
    holders = {each.name: path for path, each in away.items()} | {n: p for p, n in names.items()}
    for path in sorted(present.keys() - names.keys(), key=_age):
        choices = _choices(path, holders.get(stem_of(path)))
        names[path] = next((n for n in choices if n not in used and n not in holders), path)
        holders[names[path]] = path
    return away | {path: Named(well_formed(names[path]), present[path], today) for path in present}


def _same_model(path: str, fingerprint: int, away: Mapping[str, Named]) -> str | None:
    """A new revision in Hugging Face's cache has another path, and so has a file that was moved."""
    namesakes = [each for each in away if stem_of(each) == stem_of(path)]
    revised = (each for each in namesakes if place_of(each) == place_of(path))
    moved = (each for each in namesakes if away[each].fingerprint == fingerprint)
    return next(revised, None) or next(moved, None)


def _choices(path: str, rival: str | None) -> Iterable[str]:
    folders = place_of(path)[1:-1]
    stem = stem_of(path)
    shared = place_of(rival) if rival else ()
    telling = (f"{each}/{stem}" for each in reversed(folders) if each not in shared)
    longer = ("/".join((*folders[n:], stem)) for n in reversed(range(len(folders))))
    return map(well_formed, (stem, *telling, *longer))


def _age(path: str) -> tuple[int, str]:
    try:
        return os.lstat(path).st_ctime_ns, path
    except OSError:
        return 0, path
