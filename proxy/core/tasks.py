"""Background work. None of it can fail without a line in the log."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from proxy.core.log import logger

_PAUSE_AFTER_A_FAULT = 1.0
_running: set[asyncio.Task[Any]] = set()  # the event loop itself holds tasks only weakly


def spawn(purpose: str, work: Coroutine[Any, Any, object]) -> asyncio.Task[Any]:
    """Do this once."""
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
