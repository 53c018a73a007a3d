"""The memory that no reading shows yet: what loads will take, and what stops will give back."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import dataclass

from proxy.core.clock import Clock
from proxy.gpus.monitor import GpuMonitor
from proxy.hosting.snapshot import NamedCard

NOTICEABLE = 512 << 20
_ENOUGH_OF_A_CHANGE = 0.8
_BETWEEN_READINGS = 0.25


@dataclass(frozen=True, eq=False, slots=True)
class Promise:
    """One load's right to memory. The cards hold their readings from before the load."""

    cards: Sequence[NamedCard]


@dataclass(slots=True)
class _Return:
    card: NamedCard
    free_when_back: float
    deadline: float


class VramLedger:
    """Owns every promise of memory and every expected return of it.

    A promise belongs to one load and not to a server, so no load can release another's.
    """

    def __init__(self, gpus: GpuMonitor, clock: Clock) -> None:
        self._gpus = gpus
        self._now = clock
        self._promises: dict[Promise, dict[str, int]] = {}  # Each has its bytes, by card.
        self._returns: list[_Return] = []

    def free_now(self, card: NamedCard) -> int | None:
        reading = self._gpus.find(card.settings)
        return reading.free if reading else None

    # Memory that will be taken

    def promise(self, cards: Sequence[NamedCard], size: int) -> Promise:
        promise = Promise(cards)
        sizes = self._promises[promise] = {card.key: size for card in cards}
        for each in self._returns:  # What is taken again at once may never be seen free.
            each.free_when_back -= sizes.get(each.card.key, 0)
        return promise

    def release(self, promise: Promise) -> None:
        self._promises.pop(promise, None)

    def promised_on(self, card: NamedCard, besides: Promise | None = None) -> int:
        others = (sizes for promise, sizes in self._promises.items() if promise is not besides)
        return sum(sizes.get(card.key, 0) for sizes in others)

    async def release_when_seen(self, promise: Promise, size: int) -> None:
        """A load has taken `size` on each card. Its promise shrinks as the readings show that."""
        began = self._now()
        try:
            await self._gpus.refresh()
            while promise in self._promises:
                lagging = (card for card in promise.cards if self._now() - began < card.lag)
                unseen = {card.key: self._unseen(card, size) for card in lagging}
                self._promises[promise] = {key: n for key, n in unseen.items() if n > NOTICEABLE}
                if not self._promises[promise]:
                    return
                await asyncio.sleep(_BETWEEN_READINGS)
        finally:
            self.release(promise)

    def _unseen(self, card: NamedCard, size: int) -> int:
        before = card.reading.free
        if not (card.reading.exporter and before):  # A local reading is fresh.
            return 0
        now = self.free_now(card)
        return size if now is None else min(size - (before - now), size)

    # Memory that will come back

    def expect_back(
        self, card: NamedCard, size: int, free_before: int | None, promise: Promise | None = None
    ) -> None:
        """`promise` is that of the load which took this memory."""
        if free_before is None or not size:
            return
        goal = free_before + _ENOUGH_OF_A_CHANGE * size - self.promised_on(card, promise)
        if card.reading.exporter and promise and card.key in self._promises.get(promise, ()):
            goal = math.inf  # The exporter has yet to show it taken, so only time can settle it.
        self._returns.append(_Return(card, goal, self._now() + card.lag))

    def awaits_memory(self, card: NamedCard) -> bool:
        self._returns = [
            each
            for each in self._returns
            if self._now() < each.deadline and (self.free_now(each.card) or 0) < each.free_when_back
        ]
        return any(each.card.key == card.key for each in self._returns)

    async def until_back(self, card: NamedCard, size: int, free_before: int) -> int:
        """How much of `size` has come back, once the readings have had time to show it."""
        deadline = self._now() + card.lag
        while True:
            await self._gpus.refresh()
            back = min(max((self.free_now(card) or 0) - free_before, 0), size)
            if back >= size / 2 or self._now() >= deadline:
                return back
            await asyncio.sleep(_BETWEEN_READINGS)
