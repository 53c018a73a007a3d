"""The cards as placement sees them: readings, less what is promised and what is on its way back."""

import asyncio
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from proxy.config.schema import Config, GpuSettings
from proxy.config.values import format_moment, format_size
from proxy.gpus.cards import Card
from proxy.gpus.comfyui import ComfyUi
from proxy.gpus.listing import describe_holders
from proxy.gpus.monitor import GpuMonitor
from proxy.hosting.eviction import CardBudget
from proxy.hosting.sizing import Headroom
from proxy.upstream.client import Pool

# How long a reading may lag behind. dcgm-exporter samples every 30 s.
_LOCAL_LAG = 10.0
_EXPORTER_LAG = 40.0
_ENOUGH_OF_A_CHANGE = 0.8
NOTICEABLE = 512 << 20
_STEADY_TO = 128 << 20  # so that a window is not worked out again at every reading


@dataclass(frozen=True, eq=False, slots=True)
class NamedCard:
    """A card that the config names, with its latest reading."""

    name: str
    settings: GpuSettings
    card: Card

    @property
    def key(self) -> str:
        """The same however the card is named."""
        return f"{self.card.exporter or ''} {self.card.identity}"

    @property
    def lag(self) -> float:
        return _EXPORTER_LAG if self.card.exporter else _LOCAL_LAG


@dataclass(slots=True)
class _Return:
    site: NamedCard
    free_when_back: float
    deadline: float


class VramLedger:
    def __init__(self, gpus: GpuMonitor, http: Pool) -> None:
        self._gpus = gpus
        self._http = http
        self._cards: dict[str, GpuSettings] = {}
        self._comfyuis: dict[str, ComfyUi] = {}
        self._promises: dict[object, dict[str, int]] = {}
        self._returns: list[_Return] = []
        self._timeout = 0.0
        self.reclaiming: set[str] = set()
        self.used_by_ours: Callable[[str], int] = lambda key: 0
        self.movable_by_us: Callable[[str], int] = lambda key: 0

    def configure(self, config: Config) -> None:
        self._cards = cards = config.cards()
        self._timeout = config.timeouts.queue
        urls = {card.comfyui.url for card in cards.values() if card.comfyui}
        self._comfyuis = {url: self._comfyuis.get(url) or ComfyUi(self._http, url) for url in urls}

    async def look_at_comfyuis(self) -> None:
        await asyncio.gather(*(comfyui.look() for comfyui in self._comfyuis.values()))
        for site in filter(None, map(self.site, self._cards if self._comfyuis else ())):
            self.held_by_comfyui(site)  # which notes what has gone since it was asked

    def comfyui_on(self, settings: GpuSettings) -> ComfyUi | None:
        return self._comfyuis.get(settings.comfyui.url) if settings.comfyui else None

    def held_by_comfyui(self, site: NamedCard) -> int:
        comfyui = self.comfyui_on(site.settings)
        return comfyui.held_on(site.card, self.used_by_ours(site.key)) if comfyui else 0

    def is_wanted_by_comfyui(self, site: NamedCard, *, between_jobs: bool = False) -> bool:
        settings = self._settings_of(site.card, site.settings)
        comfyui = self.comfyui_on(settings)
        if not (comfyui and settings.comfyui and settings.comfyui.comes_first):
            return False
        return comfyui.working or (between_jobs and comfyui.has_just_worked(time.monotonic()))

    def waits_for_comfyui(self, site: NamedCard) -> bool:
        comfyui, section = self.comfyui_on(site.settings), site.settings.comfyui
        now = time.monotonic()
        return bool(
            comfyui and section and comfyui.may_let_go(section.free_after, self._timeout, now)
        )

    def once_comfyui_is_done(self, site: NamedCard, room: CardBudget) -> CardBudget:
        if self.waits_for_comfyui(site):
            return replace(room, reclaimable=self.held_by_comfyui(site))
        return room

    def site(self, name: str) -> NamedCard | None:
        """None if the card is absent and the config gives no UUID to hand over."""
        settings = self._cards.get(name)
        card = settings and (self._gpus.find(settings) or Card.unseen(settings))
        if not settings or not card:
            return None
        return NamedCard(name, self._settings_of(card, settings), card)

    def _settings_of(self, card: Card, otherwise: GpuSettings) -> GpuSettings:
        """Its entry under `gpus` applies even where a backend names it by its address."""
        return next(filter(card.is_named_by, self._cards.values()), otherwise)

    def usable_sites(self, names: tuple[str, ...]) -> list[NamedCard]:
        return [site for name in names if (site := self.site(name)) and site.settings.enabled]

    def is_disabled(self, site: NamedCard) -> bool:
        return not self._settings_of(site.card, site.settings).enabled

    def still_names(self, site: NamedCard) -> bool:
        """Whether the config still gives this name to this card."""
        return site.name in self._cards and site.card.is_named_by(self._cards[site.name])

    def space(self, names: tuple[str, ...], count: int) -> Headroom:
        """On the best of these cards. With none, it is half of the main memory."""
        if not names:
            half = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
            return Headroom(half, half, half)
        sites = self.usable_sites(names) or list(filter(None, map(self.site, names)))
        spaces = [self._space_on(site) for site in sites]
        spare, now, at_most = (sum(sorted(each[n] for each in spaces)[-count:]) for n in range(3))
        return Headroom(spare - spare % _STEADY_TO, now - now % _STEADY_TO, at_most)

    def _space_on(self, site: NamedCard) -> Headroom:
        card, settings, comfyui = site.card, site.settings, self.comfyui_on(site.settings)
        at_most = (card.total or 0) - settings.reserve - settings.margin
        if card.free is None or card.total is None:
            return Headroom(at_most, at_most, at_most)
        taken = card.total - card.free - self.movable_by_us(site.key)
        room = self.once_comfyui_is_done(site, self.room(site, may_reclaim=comfyui is not None))
        spare = 0 if self.is_wanted_by_comfyui(site) else at_most - (card.total - card.free)
        return Headroom(spare, at_most - max(taken - room.reclaimable, 0), at_most)

    def free_now(self, site: NamedCard) -> int | None:
        card = self._gpus.find(site.settings)
        return card.free if card else None

    def room(self, site: NamedCard, *, may_reclaim: bool, credit: int = 0) -> CardBudget:
        """`credit` is what the server will free by itself."""
        comfyui, section, free = (
            self.comfyui_on(site.settings),
            site.settings.comfyui,
            site.card.free,
        )
        reclaimable = 0
        if (
            may_reclaim
            and comfyui
            and section
            and comfyui.has_rested(section.free_after, time.monotonic())
        ):
            reclaimable = self.held_by_comfyui(site)
        return CardBudget(
            site.key,
            None if free is None else free + credit,
            reserve=site.settings.reserve,
            promised=self._promised(site),
            has_comfyui=section is not None or "comfyui" in str(site.card.holders).lower(),
            reclaimable=reclaimable,
            family=f"{site.card.exporter} {site.card.vendor}",
            margin=site.settings.margin,
        )

    def promise(self, owner: object, sites: list[NamedCard], size: int) -> None:
        self._promises[owner] = sizes = {site.key: size for site in sites}
        for each in self._returns:  # what is taken again at once may never be seen free
            each.free_when_back -= sizes.get(each.site.key, 0)

    def release(self, owner: object) -> None:
        self._promises.pop(owner, None)

    def _promised(self, site: NamedCard) -> int:
        return sum(sizes.get(site.key, 0) for sizes in self._promises.values())

    async def until_taken(self, owner: object, sites: list[NamedCard], size: int) -> None:
        """Shrink a finished load's promise as the readings catch up. `sites` hold older ones."""
        began = time.monotonic()
        await self._gpus.refresh()
        while True:
            unseen = {}
            for site in sites:
                before, now = site.card.free, self.free_now(site)
                if site.card.exporter and before and time.monotonic() - began < site.lag:
                    rest = size if now is None else min(size - (before - now), size)
                    if rest > NOTICEABLE:
                        unseen[site.key] = rest
            self._promises[owner] = unseen
            if not unseen:
                return
            await asyncio.sleep(0.25)

    async def until_back(self, site: NamedCard, size: int, free_before: int) -> int:
        """How much of `size` has come back, once the readings have had time to show it."""
        deadline = time.monotonic() + site.lag
        while True:
            await self._gpus.refresh()
            back = min(max((self.free_now(site) or 0) - free_before, 0), size)
            if back >= size / 2 or time.monotonic() >= deadline:
                return back
            await asyncio.sleep(0.25)

    def expect_back(self, site: NamedCard, size: int, free_before: int | None) -> None:
        if free_before is not None and size:
            goal = free_before + _ENOUGH_OF_A_CHANGE * size - self._promised(site)
            self._returns.append(_Return(site, goal, time.monotonic() + site.lag))

    def awaits_memory(self, site: NamedCard) -> bool:
        now = time.monotonic()
        self._returns = [
            r
            for r in self._returns
            if now < r.deadline and (self.free_now(r.site) or 0) < r.free_when_back
        ]
        return site.key in self.reclaiming or any(r.site.key == site.key for r in self._returns)

    def is_loading(self, site: NamedCard, besides: object = None) -> bool:
        return self._promised(site) > self._promises.get(besides, {}).get(site.key, 0)

    def describe_shortage(
        self, names: tuple[str, ...], need: int | None, margin: int, count: int
    ) -> str:
        wanted = "a card" if count == 1 else f"{count} cards"
        if need:
            beside = f" and a margin of {format_size(margin)}" if margin else ""
            wanted = f"{format_size(need)}{beside} on {'each of ' * (count > 1)}{wanted}"
        return f"it needs {wanted}, but {' and '.join(map(self._describe, names))}"

    def _describe(self, name: str) -> str:
        site = self.site(name)
        if site and not site.settings.enabled:
            until = site.settings.disabled_until
            return f"{name} is disabled" + (f" until {format_moment(until)}" if until else "")
        if site and self.is_wanted_by_comfyui(site):
            return f"ComfyUI is working on {name}, where it comes first"
        if site is None or site.card.free is None:
            return f"{name} {'has no reading' if site else 'was not found'}"
        notes = [f"{format_size(site.settings.reserve)} reserved"] if site.settings.reserve else []
        if holders := describe_holders(site.card.holders):
            notes.append(f"held by {holders}")
        if (comfyui := self.comfyui_on(site.settings)) and (held := self.held_by_comfyui(site)):
            activity = "working" if comfyui.working else "idle"
            notes.append(f"ComfyUI is {activity} with {format_size(held)}")
        return f"{name} has {format_size(site.card.free)} free" + (
            f" [{', '.join(notes)}]" if notes else ""
        )
