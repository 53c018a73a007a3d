"""Background work. None of it can fail without a line in the log."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any

from proxy.core.log import logger

_PAUSE_AFTER_A_FAULT = 1.0
_LEAST_TURNS = 32  # This is more than a lookup, a connection and a TLS handshake need.
_running: set[asyncio.Task[Any]] = set()  # The event loop itself holds tasks only weakly.


def spawn(purpose: str, work: Coroutine[Any, Any, object]) -> asyncio.Task[Any]:
    """Runs the work once, in the background."""
    task = asyncio.create_task(work, name=purpose)
    _running.add(task)
    task.add_done_callback(_ended)
    return task


def supervise(purpose: str, work: Callable[[], Awaitable[None]]) -> asyncio.Task[Any]:
    """Keep this running until the task is cancelled: after a fault, it is started again."""

    async def again_and_again() -> None:
        while True:
            try:
                return await work()
            except Exception:
                logger.exception("%s failed, and starts again", purpose)
                await asyncio.sleep(_PAUSE_AFTER_A_FAULT)

    return spawn(purpose, again_and_again())


def _ended(task: asyncio.Task[Any]) -> None:
    _running.discard(task)
    if not task.cancelled() and task.exception():
        logger.error("%s failed", task.get_name(), exc_info=task.exception())


async def wait_at_most(seconds: float | None, awaited: Awaitable[object]) -> None:
    """Python 3.11's `wait_for` loses a cancellation that comes together with the result."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await awaited


@contextlib.asynccontextmanager
async def timeout_unless_busy(seconds: float) -> AsyncIterator[None]:
    """It passes in steps, one to a turn of the loop, so that our own lag is nobody's fault."""
    later = asyncio.get_running_loop().call_later
    step: asyncio.TimerHandle

    def count_down(steps: int) -> None:
        nonlocal step
        if steps:
            step = later(seconds / _LEAST_TURNS, count_down, steps - 1)
        else:
            timer.reschedule(0)

    async with asyncio.timeout(None) as timer:
        step = later(0, count_down, _LEAST_TURNS)
        try:
            yield
        finally:
            step.cancel()


class TaskSet:
    """Tasks that end together. Closing cancels them, except those that must finish."""

    def __init__(self, purpose: str, on_end: Callable[[], None]) -> None:
        self._purpose = purpose
        self._on_end = on_end
        self._must_finish: dict[asyncio.Task[Any], bool] = {}
        self._is_closing = False

    def start(self, work: Coroutine[Any, Any, None], *, must_finish: bool = False) -> None:
        task = spawn(self._purpose, work)
        self._must_finish[task] = must_finish
        task.add_done_callback(self._ended)
        if self._is_closing and not must_finish:
            asyncio.get_running_loop().call_soon(task.cancel)

    def _ended(self, task: asyncio.Task[Any]) -> None:
        del self._must_finish[task]
        self._on_end()

    async def close(self) -> None:
        self._is_closing = True
        for task, must_finish in self._must_finish.items():
            if not must_finish:
                task.cancel()
        while self._must_finish:
            await asyncio.wait(self._must_finish)
