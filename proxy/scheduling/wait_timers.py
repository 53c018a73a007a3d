"""Waking the scheduler when a wait needs another look, and a request when its wait is over."""

import asyncio
from collections.abc import Callable

from proxy.core.clock import Clock
from proxy.scheduling.waiter import Waiter

_SHORTEST_NAP = 0.05  # The queue's time stands still during a start, and must not be spun on.
_TICK = 0.001  # A timer may ring this much too early.


class WaitTimers:
    """Owns each waiter's timer and event, and the one timer that looks for room in the caches."""

    def __init__(
        self, clock: Clock, on_due: Callable[[Waiter], None], look_for_room: Callable[[], None]
    ) -> None:
        self._now = clock
        self._on_due = on_due
        self._look_for_room = look_for_room
        self._endings: dict[Waiter, asyncio.Event] = {}
        self._timers: dict[Waiter, asyncio.TimerHandle] = {}
        self._is_looking = False

    def begin(self, waiter: Waiter) -> asyncio.Event:
        """The event is set when the wait ends."""
        self._endings[waiter] = asyncio.Event()
        self.renew(waiter)
        return self._endings[waiter]

    def renew(self, waiter: Waiter) -> None:
        if waiter not in self._endings:
            return
        if timer := self._timers.get(waiter):
            timer.cancel()
        seconds = min(
            max(waiter.time_left, _SHORTEST_NAP), max(waiter.next_decision - self._now(), _TICK)
        )
        self._timers[waiter] = asyncio.get_running_loop().call_later(seconds, self._on_due, waiter)

    def end(self, waiter: Waiter) -> None:
        if ended := self._endings.pop(waiter, None):
            self._timers.pop(waiter).cancel()
            ended.set()

    def look_for_room_after(self, seconds: float) -> None:
        if not self._is_looking:
            self._is_looking = True
            asyncio.get_running_loop().call_later(max(seconds, _TICK), self._look)

    def _look(self) -> None:
        self._is_looking = False
        self._look_for_room()
