"""What has happened lately, for the status page: the last requests, and each backend's speed."""

import asyncio
import time
from collections import deque

from proxy.fleet.backend import Backend
from proxy.fleet.fleet import Fleet
from proxy.jsonio import Json

_REMEMBERED_REQUESTS = 50
_SPEED_SECONDS = 5


class Activity:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._requests: deque[tuple[float, Json, dict[str, str]]] = deque(
            maxlen=_REMEMBERED_REQUESTS
        )
        self._samples: deque[tuple[float, dict[Backend, int]]] = deque(maxlen=_SPEED_SECONDS)

    def request_ended(self, log_fields: Json, passed_over: dict[str, str]) -> None:
        self._requests.appendleft((time.time(), log_fields, passed_over))

    def recent_requests(self) -> list[Json]:
        return [
            {"ended": ended, **fields, "passed_over": passed_over}
            for ended, fields, passed_over in self._requests
        ]

    async def sample_speeds(self) -> None:
        while True:
            totals = {backend: backend.output_tokens for backend in self._fleet.backends.values()}
            self._samples.append((time.monotonic(), totals))
            await asyncio.sleep(1)

    def tokens_per_second(self, backend: Backend) -> float:
        if not self._samples:
            return 0
        then, totals = self._samples[0]
        seconds = max(time.monotonic() - then, 1)
        return round((backend.output_tokens - totals.get(backend, 0)) / seconds, 1)
