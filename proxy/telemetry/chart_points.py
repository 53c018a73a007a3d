"""The last hour in a few figures, for the page's charts."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from proxy.core.jsonio import Json

_SAMPLES_A_POINT = 5
_POINTS = 720


@dataclass(slots=True)
class _Point:
    began: float = field(default_factory=time.monotonic)
    samples: int = 0
    output: int = 0
    prompt: int = 0
    cached: int = 0
    streams: int = 0
    first_token: float = 0.0  # seconds, summed
    queued: int = 0  # at most


class ChartPoints:
    def __init__(self, queued: Callable[[], int]) -> None:
        self._queued = queued
        self._now = _Point()
        self._points = deque[Json](maxlen=_POINTS)

    def add_prompt(self, tokens: int, cached: int) -> None:
        self._now.prompt += tokens
        self._now.cached += cached

    def add_first_token(self, seconds: float) -> None:
        self._now.streams += 1
        self._now.first_token += seconds

    def sample(self, output: int) -> None:
        """Call this once a second, with the tokens that were written in that second."""
        point = self._now
        point.samples += 1
        point.output += output
        point.queued = max(point.queued, self._queued())
        if point.samples == _SAMPLES_A_POINT:
            self._now = _Point()
            self._points.append(_figures(point, self._now.began - point.began))

    def as_json(self) -> Json:
        return {"points": list(self._points)}


def _figures(point: _Point, seconds: float) -> Json:
    first_token = point.first_token / point.streams if point.streams else None
    return {
        "time": int(time.time()),
        "tokens_per_second": round(point.output / seconds, 1),
        "first_token_seconds": first_token and round(first_token, 3),
        "cached_share": round(min(point.cached / point.prompt, 1), 3) if point.prompt else None,
        "queued": point.queued,
    }
