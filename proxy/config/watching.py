"""Noticing that a file was saved: in place, by rename, or by a swapped link."""

import asyncio
from collections.abc import AsyncIterator
from pathlib import Path

_INTERVAL = 0.3


def _content(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except OSError:
        return None


async def saves(path: Path, current: bytes) -> AsyncIterator[bytes | None]:
    """Yield the content after each save, once the file has stopped changing.

    Comparing content works where change notifications do not: on network mounts, through
    bind mounts, and behind the links of a Kubernetes ConfigMap.
    """
    settled: bytes | None = current
    previous = settled
    while True:
        await asyncio.sleep(_INTERVAL)
        content = await asyncio.to_thread(_content, path)
        if content == previous and content != settled:
            settled = content
            yield content
        previous = content
