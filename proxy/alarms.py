"""Coarse timers. Setting, moving and clearing one costs an assignment, not a heap operation.

A request sets several, a stream moves one at every token, and hardly any ever rings.
"""

import asyncio
from collections.abc import Callable
from time import monotonic
from types import TracebackType

_TICK = 0.05


class Alarms:
    def __init__(self) -> None:
        self.due: dict[Callable[[], object], float] = {}  # what to call, and when
        self._ticking = False

    def set(self, ring: Callable[[], object], seconds: float) -> None:
        self.due[ring] = monotonic() + seconds
        if not self._ticking:
            self._ticking = True
            asyncio.get_running_loop().call_later(_TICK, self._tick)

    def _tick(self) -> None:
        now = monotonic()
        self._ticking = bool(self.due)
        if self._ticking:
            asyncio.get_running_loop().call_later(_TICK, self._tick)
        for ring in [ring for ring, due in self.due.items() if due <= now]:
            del self.due[ring]
            ring()


class Deadline:
    """`asyncio.timeout` on these timers, for one task. It can be entered again and again."""

    def __init__(self, alarms: Alarms, task: asyncio.Task[object]) -> None:
        self._alarms = alarms
        self._task = task
        self._expired = False

    def __call__(self) -> None:
        self._expired = True
        self._task.cancel()

    def after(self, seconds: float) -> "Deadline":
        """Use it in `with`. Inside the block, call it again to move the deadline."""
        self._alarms.set(self, seconds)
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        self._alarms.due.pop(self, None)
        if self._expired:
            self._expired = False
            if self._task.uncancel() == 0 and kind is asyncio.CancelledError:
                raise TimeoutError
