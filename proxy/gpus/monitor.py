"""Keeps the latest reading of every card, so that nothing else waits on a driver."""

import asyncio
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

from proxy.config.schema import GpuSettings
from proxy.gpus.amdgpu import AmdReader
from proxy.gpus.cards import Card
from proxy.gpus.exporters import ExporterReader
from proxy.gpus.nvml import NvmlReader

_MISSED_POLLS_UNTIL_STALE = 3
_SHORTEST_FRESHNESS = 2.0
_REFRESH_TIMEOUT = 1.0


class CardReader(Protocol):
    name: str

    def read(self, *, urgent: bool = False) -> list[Card]:
        """Block for as long as it takes, or raise OSError. It is `urgent` if a load waits on it."""


def local_readers() -> list[CardReader]:
    return [NvmlReader(), AmdReader()]


@dataclass(frozen=True, slots=True)
class _CardReadings:
    cards: list[Card]
    taken: float


class _Source:
    """One reader on its own daemon thread: a stuck call blocks no other reader, nor the exit."""

    def __init__(self, reader: CardReader, interval: float) -> None:
        self.reader = reader
        self.interval = interval
        self.error: str | None = None
        self.tried = threading.Event()
        self.stopped = False
        self.hurry = threading.Event()
        self.last_try = 0.0
        self._reading = _CardReadings([], time.monotonic())
        threading.Thread(target=self._poll, name=reader.name, daemon=True).start()

    def _poll(self) -> None:
        while not self.stopped:
            urgent = self.hurry.is_set()
            self.hurry.clear()
            began = time.monotonic()
            try:
                self._reading = _CardReadings(self.reader.read(urgent=urgent), began)
                self.error = None
            except Exception as error:  # A driver's surprise must not end the readings.
                self.error = str(error)
            self.last_try = began
            self.tried.set()
            self.hurry.wait(self.interval)

    def stop(self) -> None:
        self.stopped = True
        self.hurry.set()

    @property
    def stale(self) -> bool:
        freshness = max(_MISSED_POLLS_UNTIL_STALE * self.interval, _SHORTEST_FRESHNESS)
        return time.monotonic() - self._reading.taken > freshness

    def cards(self) -> list[Card]:
        cards = self._reading.cards
        return [replace(card, free=None, shared=None) for card in cards] if self.stale else cards


class GpuMonitor:
    def __init__(self, readers: Callable[[], list[CardReader]] = local_readers) -> None:
        self._make_local_readers = readers
        self._local: list[_Source] = []
        self._remote: dict[str, _Source] = {}
        self._named: dict[str, GpuSettings] = {}

    def configure(self, cards: dict[str, GpuSettings], interval: float) -> None:
        """Start reading, or go on reading with new settings."""
        self._named = cards
        self._local = self._local or [_Source(r, interval) for r in self._make_local_readers()]
        exporters = {card.exporter for card in cards.values() if card.exporter}
        for url in self._remote.keys() - exporters:
            self._remote.pop(url).stop()
        for url in exporters - self._remote.keys():
            self._remote[url] = _Source(ExporterReader(url), interval)
        for source in self._sources():
            source.interval = interval

    def stop(self) -> None:
        for source in self._sources():
            source.stop()

    def wait_for_first_readings(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        for source in self._sources():
            source.tried.wait(deadline - time.monotonic())

    async def refresh(self) -> None:
        """Wait a moment for readings taken from now on."""
        asked = time.monotonic()
        sources = [source for source in self._sources() if not source.stale]
        for source in sources:
            source.hurry.set()
        while time.monotonic() - asked < _REFRESH_TIMEOUT and any(
            s.last_try < asked for s in sources
        ):
            await asyncio.sleep(0.005)

    @property
    def last_readings(self) -> object:
        """It changes whenever the figures of a named card may have."""
        return self._named and [(source.last_try, source.stale) for source in self._sources()]

    def find(self, settings: GpuSettings) -> Card | None:
        remote = self._remote.get(settings.exporter or "")
        cards = (
            card for source in ([remote] if remote else self._local) for card in source.cards()
        )
        found = (card for card in cards if card.is_named_by(settings))
        return next((card.with_shared_memory(settings.unified) for card in found), None)

    def free_on_tightest(self, cards: tuple[GpuSettings, ...]) -> int | None:
        """The least free memory among the cards that have a reading."""
        readings = (self.find(settings) for settings in cards)
        return min((c.free for c in readings if c and c.free is not None), default=None)

    def cards(self) -> list[tuple[str | None, Card]]:
        """Every card found, with the name that the config gives it."""
        cards = []
        for card in (card for source in self._sources() for card in source.cards()):
            name = next((name for name, s in self._named.items() if card.is_named_by(s)), None)
            cards.append(
                (name, card.with_shared_memory(self._named[name].unified if name else None))
            )
        return cards

    def warnings(self, *, patient: bool = False) -> list[str]:
        """What cannot be read. With `patient`, a first reading that is under way is no fault."""
        sources = self._sources()
        if patient and any(not s.tried.is_set() and not s.stale for s in sources):
            return []
        unread = [
            f"{source.reader.name} gives no reading ({source.error or 'it does not answer'}); "
            "free memory on its cards is unknown"
            for source in sources
            if source.error or source.stale or not source.tried.is_set()
        ]
        absent = [
            f"card `{name}` was not found, so its free memory is unknown; "
            "compare its uuid or pci with `turnout gpus`"
            for name, settings in self._named.items()
            if self.find(settings) is None
        ]
        return unread + absent

    def _sources(self) -> list[_Source]:
        return [*self._local, *self._remote.values()]
