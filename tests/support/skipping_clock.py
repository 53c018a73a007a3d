"""A clock for an event loop with real sockets, which skips ahead whenever everything waits."""

import asyncio
import time


class SkippingClock:
    """It keeps real time while a thread or a real process is at work, since those cannot skip."""

    def __init__(self, monkeypatch):
        self._skipped = 0.0
        self._threads = set()
        self.real_processes = []
        loop = asyncio.get_running_loop()
        select = loop._selector.select

        def select_or_skip(timeout=None):
            if not timeout or self._is_waiting_for_others():
                return select(timeout)
            events = select(0)
            self._skipped += 0 if events else timeout
            return events

        monkeypatch.setattr(loop, "time", self)
        monkeypatch.setattr(loop._selector, "select", select_or_skip)
        monkeypatch.setattr(loop, "run_in_executor", self._watching(loop.run_in_executor))
        monkeypatch.setattr(asyncio, "wrap_future", self._watching(asyncio.wrap_future))

    def __call__(self):
        return time.monotonic() + self._skipped

    def _is_waiting_for_others(self):
        return self._threads or any(each.status is None for each in self.real_processes)

    def _watching(self, begin):
        def watched(*arguments):
            self._threads.add(future := begin(*arguments))
            future.add_done_callback(self._threads.discard)
            return future

        return watched
