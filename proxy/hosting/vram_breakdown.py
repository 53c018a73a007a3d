"""Who holds a card, in the operator's names. Nothing here decides anything."""

from collections.abc import Collection
from typing import Literal, NamedTuple

from proxy.fleet.backend import Backend, Phase
from proxy.fleet.fleet import Fleet
from proxy.fleet.health import State
from proxy.gpus.cards import Card, Holder
from proxy.gpus.listing import describe_holders
from proxy.hosting.load_decision import LoadJob
from proxy.hosting.managed_server import ManagedServer
from proxy.hosting.started_server import StartedServer
from proxy.hosting.vram_ledger import VramLedger

_MOST_PROGRAMS = 5
_WORTH_SHOWING = 32 << 20


class Portion(NamedTuple):
    name: str
    kind: Literal["backend", "other"]
    bytes: int
    is_estimate: bool = False


def _is_comfyui(holder: Holder) -> bool:
    return "comfyui" in holder.name.lower()


def portions_of(
    card: Card, fleet: Fleet, ledger: VramLedger, launchers: Collection[StartedServer]
) -> list[Portion]:
    """They add up to no more than what is in use."""
    if card.free is None or card.total is None:
        return []
    claims, arriving = list[Portion](), list[Portion]()
    holders = sorted(card.holders, key=lambda each: -(each.size or 0))
    for launcher in launchers:
        for site in (site for site in launcher.sites if card.is_named_by(site.settings)):
            own = sum(each.size or 0 for each in holders if each.pid in launcher.pids)
            planned = launcher.as_tenant().uses.get(site.key, 0)
            is_there = own or launcher.backend.phase is not Phase.STARTING
            portion = Portion(launcher.backend.name, "backend", own or planned, not own)
            (claims if is_there else arriving).append(portion)
            holders = [each for each in holders if each.pid not in launcher.pids]
    sites = (
        ledger.site(name) for name, each in fleet.config.gpus.items() if card.is_named_by(each)
    )
    if (named := next(sites, None)) and not holders:
        claims.append(Portion("ComfyUI", "other", ledger.held_by_comfyui(named), True))
    others = [
        backend
        for backend in fleet.backends.values()
        if not backend.settings.command and backend.state in (State.UP, State.LOADING)
        if any(card.is_named_by(fleet.config.card(name)) for name in backend.settings.gpus)
    ]
    return _within(card.total - card.free, claims + _shared_out(card, others, holders) + arriving)


def _shared_out(card: Card, backends: list[Backend], holders: list[Holder]) -> list[Portion]:
    """The process of a server that Turnout did not start is taken to be among the largest."""
    likely = [each for each in holders if each.size and not _is_comfyui(each)][: len(backends)]
    programs = [each for each in holders if each not in likely][:_MOST_PROGRAMS]
    named = [Portion(f"{each.name} (pid {each.pid})", "other", each.size or 0) for each in programs]
    sized = [] if likely else [each for each in backends if each.settings.vram]
    named += [Portion(each.name, "backend", each.settings.vram or 0, True) for each in sized]
    if rest := ", ".join(each.name for each in backends if each not in sized):
        size = sum(each.size or 0 for each in likely) or card.total or 0
        named.append(Portion(rest, "backend", size, True))
    return named


def _within(used: int, claims: list[Portion]) -> list[Portion]:
    portions = []
    for claim in [*claims, Portion("other programs", "other", used)]:
        if (size := min(claim.bytes, used)) >= _WORTH_SHOWING:
            portions.append(claim._replace(bytes=size))
            used -= size
    return sorted(portions, key=lambda each: each.kind)


def _doing(backend: Backend) -> str:
    if backend.phase is not Phase.RUNNING:
        return f"{backend.name} ({backend.phase})"
    return f"{backend.name} ({'replying' if backend.in_flight else 'idle'})"


def obstacle_to(load: LoadJob, ledger: VramLedger, residents: Collection[ManagedServer]) -> str:
    """For a load that cannot begin yet. Empty if nobody else is in its way."""
    backend, group = load.backend, load.backend.settings.group
    if backend.phase in (Phase.STARTING, Phase.WAKING):
        return ""
    away = (Phase.STOPPED, Phase.FAILED, Phase.ASLEEP)
    present = [r for r in residents if r.backend is not backend and r.backend.phase not in away]
    if rivals := [r.backend for r in present if group and r.backend.settings.group == group]:
        return f"it waits for the group `{group}`, held by {', '.join(map(_doing, rivals))}"
    cards = []
    for site in ledger.usable_sites(load.cards):
        ours = ", ".join(_doing(each.backend) for each in present if site.key in each.keys)
        if holders := ours or describe_holders(site.card.holders):
            cards.append(f"the card {site.name}, held by {holders}")
    return f"it waits for {', or for '.join(cards)}" if cards else ""
