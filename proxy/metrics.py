"""Every metric. Label values come only from configured or discovered names."""

from collections.abc import Callable, Iterable, Iterator, Mapping

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from proxy.config.schema import ANONYMOUS
from proxy.fleet.catalog import Catalog
from proxy.fleet.fleet import Fleet
from proxy.fleet.health import State
from proxy.series import NO_BACKEND, AllSeries

_LOADS = (0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 600)

# The model and the client of each request in the queue.
Waiting = Callable[[], Iterable[tuple[str, str]]]

STOP_REASONS = ("idle", "evicted", "config", "exited", "unresponsive")
EMPTY_REPLY_ACTIONS = ("follow_up", "promote", "tool_call", "keep")
CONTEXT_ACTIONS = ("clamp", "truncate", "reroute", "reject")


class Metrics:
    def __init__(self, fleet: Fleet, waiting: Waiting) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry = CollectorRegistry()
        self.series = AllSeries()
        registry.register(self.series)

        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(f"turnout_{name}", about, labels, registry=registry)

        self.empty_replies = counter(
            "empty_replies", "Replies with only reasoning, by what was done.", "model", "action"
        )
        self.context_actions = counter(
            "context_actions", "Requests changed or refused for their size.", "model", "action"
        )
        self.retries = counter(
            "retries", "Failed attempts that were followed by another.", "backend", "reason"
        )
        self.config_reloads = counter("config_reloads", "Reloads of the config file.", "result")
        self.starts = counter(
            "backend_starts", "Starts of a backend's command.", "backend", "result"
        )
        self.stops = counter("backend_stops", "Ends of a backend's process.", "backend", "reason")
        self.evictions = counter(
            "backend_evictions", "Stops that made room for another.", "backend"
        )
        self.comfyui_frees = counter("comfyui_frees", "Times ComfyUI was asked to unload.", "gpu")
        self.load_time = Histogram(
            "turnout_backend_load_seconds",
            "From the start of a backend's command until it is ready.",
            ["backend"],
            registry=registry,
            buckets=_LOADS,
        )
        self.config_valid = Gauge(
            "turnout_config_valid", "0 while the saved file is rejected.", registry=registry
        )
        self.config_valid.set(1)
        for result in ("ok", "rejected"):
            self.config_reloads.labels(result)
        registry.register(_LiveGauges(fleet, waiting))
        ProcessCollector(namespace="turnout", registry=registry)

    def declare(self, catalog: Catalog) -> None:
        """Start series at zero, or `rate()` would miss their first increase."""
        for name, backend in catalog.config.backends.items():
            if backend.command:
                self.load_time.labels(name)
                self.evictions.labels(name)
                for result in ("ok", "failed"):
                    self.starts.labels(name, result)
                for reason in STOP_REASONS:
                    self.stops.labels(name, reason)
        for route in catalog.routes.values():
            for action in EMPTY_REPLY_ACTIONS:
                self.empty_replies.labels(route.name, action)
            for action in CONTEXT_ACTIONS:
                self.context_actions.labels(route.name, action)
            for backend_name in (NO_BACKEND, *(target.backend.name for target in route.targets)):
                for client in catalog.config.clients or (ANONYMOUS,):
                    self.series.of(route.name, backend_name, client)

    def render(self) -> bytes:
        return generate_latest(self._registry)


class _LiveGauges(Collector):
    """Read when scraped, so that they cost a request nothing and forget what was removed."""

    def __init__(self, fleet: Fleet, waiting: Waiting) -> None:
        self._fleet = fleet
        self._waiting = waiting

    def collect(self) -> Iterator[GaugeMetricFamily]:
        backends = self._fleet.backends.items()
        cards = {name or card.identity: card for name, card in self._fleet.gpus.cards()}.items()
        depths = dict.fromkeys(self._fleet.catalog.routes, 0)
        by_client = dict.fromkeys(self._fleet.config.clients or (ANONYMOUS,), 0)
        for model, client in self._waiting():
            depths[model] = depths.get(model, 0) + 1
            by_client[client] = by_client.get(client, 0) + 1
        on_demand = {name: bool(backend.settings.command) for name, backend in backends}
        in_flight = {name: backend.in_flight for name, backend in backends}
        up = {name: backend.state is State.UP for name, backend in backends}
        enabled = {name: backend.enabled for name, backend in backends}
        free = {name: card.free for name, card in cards}
        total = {name: card.total for name, card in cards}
        yield _gauge("requests_in_flight", "Requests that hold a slot.", "backend", in_flight)
        yield _gauge("queue_depth", "Requests waiting for a slot.", "model", depths)
        yield _gauge("client_queue_depth", "Requests waiting for a slot.", "client", by_client)
        yield _gauge("backend_on_demand", "1 if Turnout starts it.", "backend", on_demand)
        yield _gauge("backend_up", "1 while it can take requests.", "backend", up)
        yield _gauge("backend_enabled", "1 unless the config disables it.", "backend", enabled)
        yield _gauge("gpu_memory_free_bytes", "Free VRAM; absent when unknown.", "gpu", free)
        yield _gauge("gpu_memory_total_bytes", "All of a card's VRAM.", "gpu", total)


def _gauge(
    name: str, about: str, label: str, values: Mapping[str, int | None]
) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"turnout_{name}", about, labels=[label])
    for key, value in values.items():
        if value is not None:
            family.add_metric([key], value)
    return family
