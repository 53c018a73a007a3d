"""The cards and the servers at one moment, as values. Every decision about loading rests on one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from proxy.config.schema import GpuSettings
from proxy.fleet.lifecycle import LEAVING, Phase
from proxy.gpus.cards import Card, is_comfyui
from proxy.hosting.eviction import CardBudget, Occupant

# A reading can be this many seconds behind. dcgm-exporter samples every 30 s.
_LOCAL_LAG = 10.0
_EXPORTER_LAG = 40.0
_STEADY_TO = 128 << 20  # Headroom is rounded, so that a window is not planned at every reading.

ServerId = int  # A name is not enough, since a server that is draining may have a namesake.


@dataclass(frozen=True, eq=False, slots=True)
class NamedCard:
    """A card that the config names, with one reading of it."""

    name: str
    settings: GpuSettings
    reading: Card

    @property
    def key(self) -> str:
        """It is the same however the card is named."""
        return f"{self.reading.exporter or ''} {self.reading.identity}"

    @property
    def lag(self) -> float:
        return _EXPORTER_LAG if self.reading.exporter else _LOCAL_LAG


class ComfyUiSnapshot(NamedTuple):
    held: int = 0  # Asking it to unload may free this much.
    comes_first: bool = False
    is_working: bool = False
    has_just_worked: bool = False
    has_rested: bool = False  # It has been idle for long enough to be asked.
    may_let_go: bool = False  # Its memory may be free before a request's wait times out.


@dataclass(frozen=True, eq=False, slots=True)
class CardSnapshot(NamedCard):
    promised: int = 0  # Loads that are under way will take this much.
    awaits_memory: bool = False  # Some has been given back, and no reading shows that yet.
    comfyui: ComfyUiSnapshot | None = None

    def is_taken_by_comfyui(self, *, between_jobs: bool = False) -> bool:
        if not (self.comfyui and self.comfyui.comes_first):
            return False
        return self.comfyui.is_working or (between_jobs and self.comfyui.has_just_worked)

    @property
    def waits_for_comfyui(self) -> bool:
        return bool(self.comfyui and self.comfyui.may_let_go)

    def budget(self, *, may_reclaim: bool, after_the_job: bool = False) -> CardBudget:
        """With `after_the_job`, it also counts on what a busy ComfyUI holds."""
        comfyui = self.comfyui or ComfyUiSnapshot()
        counts = (may_reclaim and comfyui.has_rested) or (after_the_job and comfyui.may_let_go)
        return CardBudget(
            self.key,
            self.reading.free,
            reserve=self.settings.reserve,
            promised=self.promised,
            has_comfyui=bool(self.comfyui) or any(map(is_comfyui, self.reading.holders)),
            reclaimable=comfyui.held if counts else 0,
            family=f"{self.reading.exporter} {self.reading.vendor}",
            margin=self.settings.margin,
        )


@dataclass(frozen=True, eq=False, slots=True)
class ServerSnapshot:
    """A server that Turnout can stop or put to sleep, and that is on its cards or on its way."""

    id: ServerId
    phase: Phase
    cards: frozenset[str]  # These are the cards' keys.
    occupant: Occupant
    can_make_way: bool = True
    turn_is_over: bool = True
    is_pinned: bool = False
    group: str | None = None
    fills_its_group: bool = True


class Headroom(NamedTuple):
    """The memory that one server could have, summed over as many cards as it takes."""

    spare: int  # It gets this much with nothing evicted.
    now: int  # It gets this much once everything has gone that can be made to.
    at_most: int


@dataclass(frozen=True, slots=True)
class Snapshot:
    cards: Mapping[str, CardSnapshot]  # They are kept by name.
    servers: tuple[ServerSnapshot, ...] = ()
    main_memory: int = 0
    # A load that must wait reserves its cards and its group, so that later ones cannot take them.
    reserved_cards: Mapping[str, ServerId] = field(default_factory=dict)
    reserved_groups: Mapping[str, ServerId] = field(default_factory=dict)

    def usable(self, names: tuple[str, ...]) -> list[CardSnapshot]:
        return [card for name in names if (card := self.cards.get(name)) and card.settings.enabled]

    def is_settling(self, card: CardSnapshot) -> bool:
        """Whether memory is on its way back to this card."""
        leaving = (server for server in self.servers if server.phase in LEAVING)
        return card.awaits_memory or any(card.key in server.cards for server in leaving)

    def is_in_flux(self, card: CardSnapshot) -> bool:
        """Whether memory is on the move there, and could be counted twice or not at all."""
        return bool(card.promised) or self.is_settling(card)

    def movable_on(self, key: str) -> int:
        return sum(each.occupant.uses.get(key, 0) for each in self.servers if each.can_make_way)

    def headroom(self, names: tuple[str, ...], count: int) -> Headroom:
        """It reckons with the best of these cards. With no cards, it is half of the main memory."""
        if not names:
            return Headroom(*[self.main_memory // 2] * 3)
        cards = self.usable(names) or [self.cards[name] for name in names if name in self.cards]
        each = [self._headroom_on(card) for card in cards]
        spare, now, at_most = (sum(sorted(one[n] for one in each)[-count:]) for n in range(3))
        return Headroom(spare - spare % _STEADY_TO, now - now % _STEADY_TO, at_most)

    def _headroom_on(self, card: CardSnapshot) -> Headroom:
        reading = card.reading
        at_most = (reading.total or 0) - card.settings.reserve - card.settings.margin
        if reading.free is None or reading.total is None:
            return Headroom(at_most, at_most, at_most)
        used = reading.total - reading.free
        reclaimable = card.budget(may_reclaim=True, after_the_job=True).reclaimable
        staying = max(used - self.movable_on(card.key) - reclaimable, 0)
        spare = 0 if card.is_taken_by_comfyui() else at_most - used
        return Headroom(spare, at_most - staying, at_most)
