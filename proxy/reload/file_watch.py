"""Noticing that a file was saved: in place, by rename, or by a swapped link."""

import asyncio
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from proxy.config.sources import Contents, read_small_file
from proxy.core.descriptors import is_shortage
from proxy.core.threads import on_own_thread

_INTERVAL = 0.3


def _content(path: Path, is_the_config: bool) -> bytes | None:
    try:
        return path.read_bytes() if is_the_config else read_small_file(path)
    except OSError as error:
        if is_shortage(error):
            raise
        return None


def _contents(config: Path, paths: Contents) -> Contents:
    return {path: _content(path, path == config) for path in paths}


async def saves(config: Path, applied: Callable[[], Contents]) -> AsyncIterator[None]:
    """Yield whenever the files have stopped changing and differ from those `applied`.

    Comparing content works where change notifications do not: on network mounts, through
    bind mounts, and behind the links of a Kubernetes ConfigMap.
    """
    previous = applied()
    while True:
        await asyncio.sleep(_INTERVAL)
        before = applied()
        try:
            content = await on_own_thread(_contents, config, before)
        except OSError:  # Such a failure says nothing about the file.
            continue
        if content == previous and content != before and before is applied():
            yield
        previous = content
