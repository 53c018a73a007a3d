import asyncio
import inspect
import time


async def until(condition, timeout=15):
    """Wait for a condition, which may be async, and return its value."""
    deadline, pause = time.monotonic() + timeout, 0.005
    while True:
        value = condition()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        assert time.monotonic() < deadline, f"still false: {inspect.getsource(condition).strip()}"
        await asyncio.sleep(pause := min(pause * 1.3, 0.04))
