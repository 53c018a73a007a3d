"""Threads for calls that may never return, such as those to a dead network mount.

`asyncio.to_thread` has only a few threads, and waits for them at exit. One stuck call there
would hold up other work, and the end of the process too.
"""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


def _fulfil(future: Future[T], work: Callable[..., T], *arguments: object) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work(*arguments))
        except Exception as error:
            future.set_exception(error)


def on_own_thread(work: Callable[..., T], *arguments: object) -> asyncio.Future[T]:
    future = Future[T]()
    threading.Thread(target=_fulfil, args=(future, work, *arguments), daemon=True).start()
    return asyncio.wrap_future(future)


class Worker:
    """One thread that makes calls in order. A call is made even if its caller is cancelled."""

    def __init__(self) -> None:
        self._calls = SimpleQueue[Callable[[], Any] | None]()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def call(self, work: Callable[..., T], *arguments: object) -> asyncio.Future[T]:
        future = Future[T]()
        self._calls.put(partial(_fulfil, future, work, *arguments))
        if self._thread.ident is None:
            self._thread.start()
        return asyncio.shield(asyncio.wrap_future(future))

    def close(self) -> None:
        self._calls.put(None)

    def _run(self) -> None:
        for call in iter(self._calls.get, None):
            call()
