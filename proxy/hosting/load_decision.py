"""Deciding the next step toward one load: begin it, make room, wait, or say why it cannot be."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from proxy.config.flags import share_of_vllm
from proxy.fleet.backend import Backend, Phase
from proxy.fleet.catalog import Target
from proxy.fleet.health import State
from proxy.hosting.eviction import CardBudget, EvictionPlan, Occupant, plan_clearing, plan_load
from proxy.hosting.managed_server import ManagedServer
from proxy.hosting.sizing import VramNeed
from proxy.hosting.started_server import StartedServer
from proxy.hosting.vram_ledger import NamedCard, VramLedger

LEAVING = (Phase.STOPPING, Phase.FALLING_ASLEEP)
_ARRIVING = (Phase.STARTING, Phase.WAKING)
_ABSENT = (Phase.STOPPED, Phase.FAILED)


@dataclass(frozen=True, slots=True)
class LoadJob:
    """A model to bring onto cards."""

    backend: Backend
    cards: tuple[str, ...]
    count: int
    size: VramNeed


@dataclass(frozen=True, slots=True)
class Start(LoadJob):
    """By starting its server."""

    context: int = 0


@dataclass(frozen=True, slots=True)
class Wake(LoadJob):
    """By waking its server, which sleeps."""


@dataclass(frozen=True, slots=True)
class SelfLoad(LoadJob):
    """By letting a server that runs already load it."""

    model: str


class EvictionPolicy(Enum):
    """What may be done for a load."""

    NONE_YET = auto()  # it begins only if it surely fits, since room can be made if it does not
    NONE = auto()
    EVICT = auto()
    SQUEEZE = auto()  # after every eviction, it may begin in less than its estimate


@dataclass(frozen=True, slots=True)
class Begin:
    sites: list[NamedCard]
    is_crowded: bool = False  # it may not get all that it would take


@dataclass(frozen=True, slots=True)
class MakeRoom:
    evict: list[ManagedServer] = field(default_factory=list)
    reclaim: list[NamedCard] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Postpone:
    making_way: tuple[ManagedServer, ...] = ()  # they are to take no new requests
    loading: tuple[Backend, ...] = ()  # other loads, which must end first


@dataclass(frozen=True, slots=True)
class Shortage:
    reason: str
    may_pass: bool = False  # only a busy ComfyUI is in the way


LoadAction = Begin | MakeRoom | Postpone | Shortage


def start_of(launcher: StartedServer, vram: int | None = None, longest_request: int = 0) -> Start:
    settings, context = launcher.backend.settings, launcher.sizing.context_for(longest_request)
    size = launcher.sizing.size(vram or settings.vram, context)
    return Start(launcher.backend, settings.cards, settings.card_count, size, context)


class Placement:
    """For one round. It changes nothing, but keeps later loads from what an earlier one awaits."""

    def __init__(self, ledger: VramLedger, residents: Mapping[Backend, ManagedServer]) -> None:
        self._ledger = ledger
        self._residents = residents
        self._claimed_cards: set[str] = set()
        self._claimed_groups: dict[str, Backend] = {}

    def load_for(self, target: Target, longest_request: int) -> LoadJob:
        backend, resident = target.backend, self._residents.get(target.backend)
        if resident and backend.phase in (Phase.FALLING_ASLEEP, Phase.ASLEEP):
            cards = tuple(site.name for site in resident.sites)
            return Wake(backend, cards, len(cards), VramNeed(resident.need_to_wake))
        if not isinstance(resident, StartedServer):
            cards, size = backend.settings.gpus, VramNeed(target.vram or 0)
        elif backend.phase is Phase.RUNNING:
            cards, size = (
                tuple(site.name for site in resident.sites),
                resident.size_to_reload(target),
            )
        else:
            return start_of(resident, target.vram, longest_request)
        return SelfLoad(backend, cards, len(cards), size, target.upstream_name)

    def next_step(
        self, load: LoadJob, leeway: EvictionPolicy, only: frozenset[Backend] | None = None
    ) -> LoadAction:
        """`only` limits whom it may evict."""
        backend = load.backend
        begins_from = {Start: Phase.STOPPED, Wake: Phase.ASLEEP}.get(type(load), backend.phase)
        if backend.phase is not begins_from:
            return Postpone()
        others = [each for each in self._residents.values() if each.backend is not backend]
        present = [each for each in others if each.backend.phase not in _ABSENT]
        movable = [r for r in present if r.can_make_way and (only is None or r.backend in only)]
        is_behind_others = only is not None and self._is_behind_others(load, present, only)
        step = self._on_cards(load, leeway, present, movable) if load.cards else Begin([])
        if not isinstance(step, Shortage) and not isinstance(load, SelfLoad):
            evictable = movable if _may_evict(leeway) else []
            step = self._in_its_group(backend, present, evictable) or step
        return (
            Shortage("others go first") if is_behind_others and isinstance(step, Postpone) else step
        )

    def _is_behind_others(
        self, load: LoadJob, present: list[ManagedServer], own: frozenset[Backend]
    ) -> bool:
        keys, group = {site.key for site in self._sites_for(load)}, load.backend.settings.group
        return bool(keys & self._claimed_cards or group in self._claimed_groups) or any(
            keys & each.keys or (group and group == each.backend.settings.group)
            for each in present
            if each.backend not in own and each.backend.phase in (*_ARRIVING, *LEAVING)
        )

    def _in_its_group(
        self, backend: Backend, present: list[ManagedServer], movable: list[ManagedServer]
    ) -> LoadAction | None:
        """None if it has its group to itself."""
        if (group := backend.settings.group) is None:
            return None
        members = (each for each in present if each.backend.settings.group == group)
        rivals = [each for each in members if _takes_its_groups_place(each.backend)]
        is_next = self._claimed_groups.get(group, backend) is backend
        changing = [each for each in rivals if each.backend.phase in (*_ARRIVING, *LEAVING)]
        if staying := [each for each in rivals if each not in movable and each not in changing]:
            name, why = (
                staying[0].backend.name,
                " and is pinned" * staying[0].backend.settings.pinned,
            )
            return Shortage(f"only one of the group `{group}` runs at a time, and {name} runs{why}")
        if not rivals and is_next:
            return None
        self._claimed_groups.setdefault(group, backend)
        if changing or not is_next:
            return Postpone(loading=_arriving(changing))
        return _evicting({each.as_tenant(): each for each in rivals})

    def _on_cards(
        self,
        load: LoadJob,
        leeway: EvictionPolicy,
        present: list[ManagedServer],
        movable: list[ManagedServer],
    ) -> LoadAction:
        ledger, sites = self._ledger, self._sites_for(load)
        can_wait = leeway is EvictionPolicy.NONE  # as a preload can
        open_sites = [s for s in sites if not ledger.is_wanted_by_comfyui(s, between_jobs=can_wait)]
        if load.size.on_each == 0 and len(open_sites) == load.count:
            return Begin(open_sites)
        tenants = {each.as_tenant(): each for each in movable}
        rooms = [self._room(load, site, may_reclaim=_may_evict(leeway)) for site in open_sites]
        unclaimed = [room for room in rooms if room.key not in self._claimed_cards]
        plan, is_crowded = self._plan(load, leeway, unclaimed, list(tenants))
        keys = {site.key for site in open_sites}
        beside = [each for each in present if not keys.isdisjoint(each.keys)]
        # Memory that is on its way back may be all that is needed, so nothing more goes meanwhile.
        is_settling = any(map(ledger.awaits_memory, open_sites)) or any(
            each.backend.phase in LEAVING for each in beside
        )
        is_loading = any(map(ledger.is_loading, open_sites))
        if plan is None:
            if _may_evict(leeway) and (is_settling or is_loading or keys & self._claimed_cards):
                self._claimed_cards |= keys
                return Postpone(loading=_arriving(beside))
            return self._without_room(load, leeway, sites, list(tenants))
        chosen = [site for site in sites if any(room.key == site.key for room in plan.rooms)]
        is_loading = any(map(ledger.is_loading, chosen))
        is_sure = load.size.on_each is not None and not is_crowded
        if plan.is_ready and (is_sure or not (is_settling or is_loading)):
            return Begin(chosen, is_crowded)
        if leeway is EvictionPolicy.NONE_YET:
            return Shortage("its card must be cleared first")
        self._claimed_cards |= {site.key for site in chosen}
        if is_settling or is_loading:  # a load in progress counts twice, so there may be room
            return Postpone(loading=_arriving(beside))
        # ComfyUI's share is an estimate, so nothing is stopped until it has been seen to come back.
        if plan.reclaim and not plan.must_wait:
            return MakeRoom(
                reclaim=[s for s in chosen if any(r.key == s.key for r in plan.reclaim)]
            )
        return _evicting({tenant: tenants[tenant] for tenant in plan.evict})

    def _sites_for(self, load: LoadJob) -> list[NamedCard]:
        resident = self._residents.get(load.backend)
        tried = resident.failed_sites if isinstance(resident, StartedServer) else set()
        return [site for site in self._ledger.usable_sites(load.cards) if site.key not in tried]

    def _room(self, load: LoadJob, site: NamedCard, *, may_reclaim: bool) -> CardBudget:
        credit = load.backend.evictable_vram // load.count if isinstance(load, SelfLoad) else 0
        room = self._ledger.room(site, may_reclaim=may_reclaim, credit=credit)
        margin = load.size.margin_on(site.settings)
        if isinstance(load, Start) and load.size.on_each and site.card.total:
            share = int(share_of_vllm(load.backend.settings) * site.card.total)
            margin = max(margin, share - load.size.on_each - room.reserve)
        return replace(room, margin=margin)

    def _plan(
        self,
        load: LoadJob,
        leeway: EvictionPolicy,
        rooms: list[CardBudget],
        tenants: list[Occupant],
    ) -> tuple[EvictionPlan | None, bool]:
        """With whether it would be crowded there."""
        need, launcher = load.size.on_each, self._residents.get(load.backend)
        awake = [tenant for tenant in tenants if not tenant.is_dormant]
        if need is not None:
            plan = plan_load(need, load.count, rooms, tenants if _may_evict(leeway) else [])
            if (
                plan
                or load.size.is_firm
                or leeway not in (EvictionPolicy.SQUEEZE, EvictionPolicy.NONE)
            ):
                return plan, False
            plan = plan_clearing(load.count, rooms, awake)
            if (
                leeway is EvictionPolicy.NONE and plan
            ):  # waiting for room is of use only if there can be any
                can_ever_fit = (
                    self._ledger.space(load.cards, load.count).at_most >= need * load.count
                )
                plan = plan if plan.is_ready and not can_ever_fit else None
            return plan, True
        if isinstance(launcher, StartedServer) and launcher.sizing.needs_a_clear_card:
            plan = plan_clearing(load.count, rooms, tenants)
            return plan if plan and (plan.is_ready or _may_evict(leeway)) else None, False
        # It may well be small, so it waits for nobody's reply, and ComfyUI is left alone.
        cleared = [
            each for each in awake if not each.is_replying and leeway is not EvictionPolicy.NONE
        ]
        plan = plan_clearing(load.count, [replace(r, reclaimable=0) for r in rooms], cleared)
        staying = (each for each in awake if each not in cleared)
        return plan, bool(plan and any(r.key in t.uses for t in staying for r in plan.rooms))

    def _without_room(
        self, load: LoadJob, leeway: EvictionPolicy, sites: list[NamedCard], tenants: list[Occupant]
    ) -> LoadAction:
        ledger, resident, need = self._ledger, self._residents.get(load.backend), load.size.on_each
        if isinstance(load, Wake) and isinstance(resident, StartedServer) and _may_evict(leeway):
            start = start_of(resident)
            others = [s for s in ledger.usable_sites(start.cards) if s.key not in resident.keys]
            rooms = [
                ledger.room(site, may_reclaim=True)
                for site in others
                if not ledger.is_wanted_by_comfyui(site)
            ]
            if rooms and plan_load(start.size.on_each or 0, start.count, rooms, tenants):
                return MakeRoom([resident])  # and it starts on one of those
        rooms = [
            ledger.once_comfyui_is_done(s, self._room(load, s, may_reclaim=True)) for s in sites
        ]
        may_pass = any(map(ledger.waits_for_comfyui, sites)) and bool(
            plan_load(need, load.count, rooms, tenants) if need else None
        )
        is_barred = (
            sum(not ledger.is_wanted_by_comfyui(s) for s in sites) < load.count <= len(sites)
        )
        may_pass = may_pass or (is_barred and not (need and load.size.is_firm))
        margin = max((room.margin for room in rooms), default=0)
        return Shortage(ledger.describe_shortage(load.cards, need, margin, load.count), may_pass)


def _takes_its_groups_place(backend: Backend) -> bool:
    is_away = not backend.settings.command and (not backend.enabled or backend.state is State.DOWN)
    return backend.phase is not Phase.ASLEEP and not is_away


def _may_evict(leeway: EvictionPolicy) -> bool:
    return leeway in (EvictionPolicy.EVICT, EvictionPolicy.SQUEEZE)


def _arriving(residents: list[ManagedServer]) -> tuple[Backend, ...]:
    return tuple(each.backend for each in residents if each.backend.phase in _ARRIVING)


def _evicting(victims: dict[Occupant, ManagedServer]) -> LoadAction:
    if all(tenant.idle for tenant in victims):
        return MakeRoom(list(victims.values()))
    now = time.monotonic()
    return Postpone(making_way=tuple(each for each in victims.values() if each.turn_is_over(now)))
