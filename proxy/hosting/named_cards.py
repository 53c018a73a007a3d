"""The cards that the config names, each with its latest reading and any ComfyUI that shares it."""

import asyncio
import math

from proxy.config.schema import Config, GpuSettings
from proxy.core.clock import Clock
from proxy.gpus.cards import Card
from proxy.gpus.comfyui import ComfyUi
from proxy.gpus.monitor import GpuMonitor
from proxy.hosting.snapshot import ComfyUiSnapshot, NamedCard
from proxy.upstream.client import Pool

_QUICKEST_NOTICE_OF_A_JOB = 0.5


class NamedCards:
    """Looks cards up by the config's names, and owns the connection to each ComfyUI."""

    def __init__(self, gpus: GpuMonitor, http: Pool, clock: Clock) -> None:
        self._gpus = gpus
        self._http = http
        self._now = clock
        self._config = Config()
        self._settings: dict[str, GpuSettings] = {}
        self._comfyuis: dict[str, ComfyUi] = {}

    def configure(self, config: Config) -> None:
        self._config = config
        self._settings = config.cards()
        urls = {card.comfyui.url for card in self._settings.values() if card.comfyui}
        known = self._comfyuis
        self._comfyuis = {
            url: known.get(url) or ComfyUi(self._http, url, self._now) for url in urls
        }

    def all(self) -> list[NamedCard]:
        return list(filter(None, map(self.find, self._settings)))

    def find(self, name: str) -> NamedCard | None:
        """None if the card is absent, and the config gives no UUID to hand to a server."""
        settings = self._settings.get(name)
        reading = settings and (self._gpus.find(settings) or Card.unseen(settings))
        if not settings or not reading:
            return None
        return NamedCard(name, self._settings_of(reading, settings), reading)

    def is_disabled(self, card: NamedCard) -> bool:
        return not self._settings_of(card.reading, card.settings).enabled

    def still_names(self, card: NamedCard) -> bool:
        """Whether the config still gives this name to this card."""
        return card.name in self._settings and card.reading.is_named_by(self._settings[card.name])

    def _settings_of(self, reading: Card, otherwise: GpuSettings) -> GpuSettings:
        """A card's entry under `gpus` applies even where a backend names it by its address."""
        return next(filter(reading.is_named_by, self._settings.values()), otherwise)

    # ComfyUI

    @property
    def seconds_between_looks(self) -> float:
        sections = (card.comfyui for card in self._settings.values())
        is_urgent = any(section and section.comes_first for section in sections)
        return min(self._config.poll, _QUICKEST_NOTICE_OF_A_JOB if is_urgent else math.inf)

    async def look_at_comfyuis(self) -> None:
        await asyncio.gather(*(comfyui.look() for comfyui in self._comfyuis.values()))

    def comfyui_on(self, card: NamedCard) -> ComfyUi | None:
        section = self._settings_of(card.reading, card.settings).comfyui
        return self._comfyuis.get(section.url) if section else None

    def is_taken_by_comfyui(self, card: NamedCard) -> bool:
        section = self._settings_of(card.reading, card.settings).comfyui
        comfyui = self.comfyui_on(card)
        return bool(section and section.comes_first and comfyui and comfyui.working)

    def comfyui_snapshot(self, card: NamedCard, used_by_ours: int) -> ComfyUiSnapshot | None:
        section = card.settings.comfyui
        if not (section and (comfyui := self.comfyui_on(card))):
            return None
        # An exporter can go on showing a job's memory for a while after the job has let go of it.
        lag = card.lag if card.reading.exporter else 0
        return ComfyUiSnapshot(
            held=comfyui.held_on(card.reading, used_by_ours),
            comes_first=section.comes_first,
            is_working=comfyui.working,
            has_just_worked=comfyui.has_just_worked(),
            has_rested=comfyui.has_rested(section.free_after),
            may_let_go=comfyui.may_let_go(section.free_after, self._config.timeouts.queue, lag),
        )
