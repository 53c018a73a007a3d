"""The cards of other Turnouts, in the form in which this one lists its own."""

from collections.abc import Iterable, Iterator

from proxy.core.jsonio import Json
from proxy.fleet.backend import Backend

_NOT_TOLD = dict.fromkeys(("uuid", "pci", "drm_card", "index", "disabled_until"))


def cards_of_machines(backends: Iterable[Backend]) -> Iterator[Json]:
    for backend in backends:
        for card in backend.facts.machine.cards if backend.facts.machine else ():
            listed = card.model_dump() | _NOT_TOLD
            listed |= {"name": f"{backend.name}/{card.name}", "machine": backend.name}
            listed |= {"remote": True, "holders": [], "backends": [backend.name]}
            yield listed if backend.health.is_up else listed | {"free_bytes": None, "portions": []}
