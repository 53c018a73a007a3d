"""The metrics that every request moves. They are plain numbers, read when scraped.

The client library's own objects take a lock at every step, which one event loop does not need.
"""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

# OpenTelemetry's GenAI buckets, extended for cold loads and long prompts.
_DURATIONS = (*(0.01 * 2**n for n in range(16)), 600, 1800)
_WAITS = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)
_LONG_WAITS = (*_WAITS, 20, 40, 80, 160, 320, 600)
_PER_TOKEN = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5)
_RATIOS = (0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 1)

# By the attribute that holds each.
_TOKEN_COUNTERS = {
    "prompt": "Prompt tokens, cached ones included.",
    "cached": "Prompt tokens that the engine had cached.",
    "completion": "Output tokens, reasoning included.",
    "reasoning": "Output tokens spent on thinking.",
}
_HISTOGRAMS = {
    "duration": ("request_duration_seconds", "Arrival to end."),
    "queue_wait": ("queue_wait_seconds", "Time waiting for a slot."),
    "first_token": ("time_to_first_token_seconds", "Arrival to a stream's first token."),
    "first_answer": ("time_to_first_answer_seconds", "Arrival to a stream's first answer token."),
    "per_token": ("time_per_output_token_seconds", "A stream's time per token after the first."),
    "context_used": ("context_used_ratio", "Prompt and output as a share of the cap."),
}
_OUTCOMES_OF_A_BACKEND = ("ok", "error", "timeout")
_OUTCOMES_OF_NONE = ("unavailable", "busy", "overflow")
NO_BACKEND = "none"


class Buckets:
    def __init__(self, bounds: tuple[float, ...]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self.total += value

    def cumulative(self) -> list[tuple[str, float]]:
        names = [*map(floatToGoString, self._bounds), "+Inf"]
        return list(zip(names, accumulate(self._counts), strict=True))


class Timings:
    """Of one model on one backend."""

    def __init__(self) -> None:
        self.duration = Buckets(_DURATIONS)
        self.queue_wait = Buckets(_LONG_WAITS)
        self.first_token = Buckets(_LONG_WAITS)
        self.first_answer = Buckets(_LONG_WAITS)
        self.per_token = Buckets(_PER_TOKEN)
        self.context_used = Buckets(_RATIOS)


class Series:
    """Of one model, backend and client."""

    def __init__(self, timings: Timings | None) -> None:
        self.timings = timings
        self.outcomes = dict.fromkeys(_OUTCOMES_OF_A_BACKEND if timings else _OUTCOMES_OF_NONE, 0)
        self.prompt = self.cached = self.completion = self.reasoning = 0


class AllSeries(Collector):
    def __init__(self) -> None:
        self._series: dict[tuple[str, str, str], Series] = {}
        self._timings: dict[tuple[str, str], Timings] = {}

    def of(self, model: str, backend: str, client: str) -> Series:
        """Looking one up declares it."""
        series = self._series.get((model, backend, client))
        if series is None:
            timings = (
                None
                if backend == NO_BACKEND
                else self._timings.setdefault((model, backend), Timings())
            )
            series = self._series[model, backend, client] = Series(timings)
        return series

    def collect(self) -> Iterator[Metric]:
        names = ["model", "backend", "client"]
        requests = CounterMetricFamily(
            "turnout_requests", "Requests that have ended.", labels=[*names, "outcome"]
        )
        for labels, series in self._series.items():
            for outcome, count in series.outcomes.items():
                requests.add_metric([*labels, outcome], count)
        yield requests
        for kind, about in _TOKEN_COUNTERS.items():
            tokens = CounterMetricFamily(f"turnout_{kind}_tokens", about, labels=names)
            for labels, series in self._series.items():
                if series.timings:
                    tokens.add_metric(labels, getattr(series, kind))
            yield tokens
        for attribute, (name, about) in _HISTOGRAMS.items():
            histogram = HistogramMetricFamily(f"turnout_{name}", about, labels=names[:2])
            for pair, timings in self._timings.items():
                buckets: Buckets = getattr(timings, attribute)
                histogram.add_metric(pair, buckets.cumulative(), buckets.total)
            yield histogram
