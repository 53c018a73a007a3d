"""Noticing that a file was saved: in place, by rename, or by a swapped link."""

import asyncio
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from proxy.core.descriptors import is_shortage

_INTERVAL = 0.3


def _content(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except OSError as error:
        if is_shortage(error):
            raise
        return None


async def saves(path: Path, applied: Callable[[], bytes | None]) -> AsyncIterator[None]:
    """Yield whenever the file has stopped changing and differs from what was `applied`.

    Comparing content works where change notifications do not: on network mounts, through
    bind mounts, and behind the links of a Kubernetes ConfigMap.
    """
    previous = applied()
    while True:
        await asyncio.sleep(_INTERVAL)
        before = applied()
        try:
            content = await asyncio.to_thread(_content, path)
        except OSError:  # says nothing about the file
            continue
        if content == previous and content != before and before is applied():
            yield
        previous = content
