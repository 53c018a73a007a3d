"""Who holds how much of a card, for the status and the page. Nothing here decides anything."""

from collections.abc import Collection
from typing import Literal, NamedTuple

from proxy.fleet.backend import Backend
from proxy.fleet.fleet import Fleet
from proxy.fleet.health import State
from proxy.fleet.lifecycle import Phase
from proxy.gpus.cards import Card, Holder, is_comfyui
from proxy.hosting.named_cards import NamedCards
from proxy.hosting.snapshot import NamedCard
from proxy.hosting.started_server import StartedServer

_MOST_PROGRAMS = 5
_WORTH_SHOWING = 32 << 20


class Portion(NamedTuple):
    name: str
    kind: Literal["backend", "other"]
    bytes: int
    is_estimate: bool = False


def portions_of(
    card: Card, fleet: Fleet, cards: NamedCards, started: Collection[StartedServer]
) -> list[Portion]:
    """Divides a card's used memory among its holders.

    The portions never add up to more than that.
    """
    if card.free is None or card.total is None:
        return []
    holders = sorted(card.holders, key=lambda each: -(each.size or 0))
    ours = [(s, before) for s in started for before in s.cards if card.is_named_by(before.settings)]
    unexplained = [each for each in holders if not any(s.owns(each.pid) for s, _ in ours)]
    portions = []
    for server, before in ours:
        name = server.backend.name
        planned = server.as_occupant().uses.get(before.key, 0)
        if own := sum(each.size or 0 for each in holders if server.owns(each.pid)):
            portions.append(Portion(name, "backend", own))
        elif server.phase is not Phase.STARTING:
            portions.append(Portion(name, "backend", planned, True))
        else:
            size, newcomers = _arrived_since(before, card, unexplained)
            portions.append(Portion(name, "backend", min(size, planned or size), True))
            unexplained = [each for each in unexplained if each not in newcomers]
    named = next((each for each in cards.all() if card.is_named_by(each.settings)), None)
    used_by_ours = sum(each.bytes for each in portions)
    if named and not unexplained and (comfyui := cards.comfyui_snapshot(named, used_by_ours)):
        portions.append(Portion("ComfyUI", "other", comfyui.held, True))
    others = [
        backend
        for backend in fleet.backends.values()
        if not backend.settings.command and backend.state in (State.UP, State.LOADING)
        if any(card.is_named_by(fleet.config.card(name)) for name in backend.settings.gpus)
    ]
    return _within(card.total - card.free, portions + _shared_out(card, others, unexplained))


def _arrived_since(before: NamedCard, now: Card, holders: list[Holder]) -> tuple[int, list[Holder]]:
    """What a starting server has taken, where the driver does not show it as Turnout's child."""
    if not now.holders:
        return max((before.reading.free or 0) - (now.free or 0), 0), []
    known = {each.pid for each in before.reading.holders}
    newcomers = [each for each in holders if each.pid not in known and not is_comfyui(each)]
    return sum(each.size or 0 for each in newcomers), newcomers


def _shared_out(card: Card, backends: list[Backend], holders: list[Holder]) -> list[Portion]:
    """The process of a server that Turnout did not start is taken to be among the largest."""
    likely = [each for each in holders if each.size and not is_comfyui(each)][: len(backends)]
    programs = [each for each in holders if each not in likely][:_MOST_PROGRAMS]
    named = [Portion(f"{each.name} (pid {each.pid})", "other", each.size or 0) for each in programs]
    sized = [] if likely else [each for each in backends if each.settings.vram]
    named += [Portion(each.name, "backend", each.settings.vram or 0, True) for each in sized]
    if rest := ", ".join(each.name for each in backends if each not in sized):
        size = sum(each.size or 0 for each in likely) or card.total or 0
        named.append(Portion(rest, "backend", size, True))
    return named


def _within(used: int, claimed: list[Portion]) -> list[Portion]:
    portions = []
    for portion in [*claimed, Portion("other programs", "other", used)]:
        if (size := min(portion.bytes, used)) >= _WORTH_SHOWING:
            portions.append(portion._replace(bytes=size))
            used -= size
    return sorted(portions, key=lambda each: each.kind)
