"""Every metric. Label values come only from configured or discovered names."""

import asyncio
import time
from collections import Counter as Tally
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Generic, NamedTuple, TypeVar

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from proxy.chat.stops import Stop
from proxy.config.schema import ANONYMOUS, LAUNCHED, PLAYGROUND, ClientSettings
from proxy.core import log
from proxy.core.errors import UNKNOWN_MODEL
from proxy.engines.failures import Cause
from proxy.fleet.backend import Backend
from proxy.fleet.catalog import Catalog, Target
from proxy.fleet.fleet import Fleet
from proxy.fleet.health import State
from proxy.fleet.lifecycle import REASONS_TO_SLEEP, StopReason
from proxy.fleet.machine_cards import cards_of_machines
from proxy.relay.record import Purpose
from proxy.relay.reread import RereadCause
from proxy.scheduling.scheduler import Scheduler
from proxy.telemetry.record_json import NO_BACKEND, OUTCOMES, RUNNING
from proxy.usage.quotas import Meter, QuotaCounters, limits_of
from proxy.usage.recorder import UsageRecorder

# OpenTelemetry's GenAI buckets, extended for cold loads and long prompts.
_DURATIONS = (*(0.01 * 2**n for n in range(16)), 600, 1800)
_SHORT = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)
_WAITS = (*_SHORT, 20, 40, 80, 160, 320, 600)
_PER_TOKEN = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5)
_RATIOS = (0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 1)
_LOADS = (0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 600)
_PAIR = ("model", "backend")
_CALLER = ("model", "backend", "client")
_ENDED = [each for each in OUTCOMES if each != RUNNING]
_RESCUES = ("follow_up", "promote", "tool_call", "keep")
_FITTINGS = ("clamp", "truncate", "reroute", "reject")
_SETBACKS = [*(each for each in Cause if each is not Cause.MISTAKE), Stop.WINDOW]
_RELOADS = ("ok", "rejected")
_STARTS = ("ok", "failed")
_STOPS: list[StopReason] = [each for each in StopReason if each is not StopReason.SHUTDOWN]

M = TypeVar("M", Counter, Histogram)


def _one_of(values: Iterable[str]) -> str:
    return f"The last label is one of {', '.join(f'`{each}`' for each in values)}."


class ClusterStatus(NamedTuple):
    is_joined: bool
    replicas: int
    problem: str


class Family(Generic[M]):
    """A metric that knows its series, so that those of a name that is gone can be removed."""

    def __init__(self, metric: M, labels: tuple[str, ...]) -> None:
        self._metric: M = metric
        self._labels = labels
        self._series: dict[tuple[str, ...], M] = {}

    def labels(self, *values: str) -> M:
        """Looking one up starts it at zero."""
        if (series := self._series.get(values)) is None:
            series = self._series[values] = self._metric.labels(*values)
        return series

    def keep_only(self, names: Mapping[str, Container[str]]) -> None:
        checks = [(n, names[label]) for n, label in enumerate(self._labels) if label in names]
        for values in list(self._series):
            if not all(values[n] in known for n, known in checks):
                self._metric.remove(*values)
                del self._series[values]


class Metrics:
    """Owns every series. Others count events on its families, and it reads the gauges itself."""

    def __init__(
        self,
        fleet: Fleet,
        scheduler: Scheduler,
        quotas: QuotaCounters,
        recorder: UsageRecorder,
        cluster_status: Callable[[], ClusterStatus | None],
    ) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._fleet = fleet
        self._scheduler = scheduler
        self._quotas = quotas
        self._recorder = recorder
        self._cluster_status = cluster_status
        self._registry = CollectorRegistry()
        self._families: list[Family[Counter] | Family[Histogram]] = []
        self._rendering = asyncio.Lock()
        self._live: list[Metric] = []
        self.clients_seen: set[str] = set()
        counter = self._counter
        histogram = self._histogram
        self.requests = counter(
            "requests", f"Requests that have ended. {_one_of(_ENDED)}", *_CALLER, "outcome"
        )
        self.prompt = counter("prompt_tokens", "Prompt tokens, cached ones included.", *_CALLER)
        self.cached = counter("cached_tokens", "Prompt tokens that were cached.", *_CALLER)
        self.output = counter("completion_tokens", "Output tokens, reasoning included.", *_CALLER)
        self.reasoning = counter("reasoning_tokens", "Output tokens spent on thinking.", *_CALLER)
        self.duration = histogram(
            "request_duration_seconds", "The time from a request's arrival to its end.", _DURATIONS
        )
        self.queue_wait = histogram("queue_wait_seconds", "The wait for a slot.", _WAITS)
        self.first_token = histogram(
            "time_to_first_token_seconds",
            "The time from arrival to a stream's first token.",
            _WAITS,
        )
        self.first_answer = histogram(
            "time_to_first_answer_seconds",
            "The time from arrival to a stream's first token after the thinking.",
            _WAITS,
        )
        self.per_token = histogram(
            "time_per_output_token_seconds", "The mean time of a stream's later tokens.", _PER_TOKEN
        )
        self.context_used = histogram(
            "context_used_ratio", "The prompt and the output, as a share of the cap.", _RATIOS
        )
        self.prediction_error = histogram(
            "prediction_error_ratio", "How far off the predicted time was.", _RATIOS
        )
        self.empty_replies = counter(
            "empty_replies", f"Replies with no answer. {_one_of(_RESCUES)}", "model", "action"
        )
        self.repairs = counter(
            "repairs",
            "Requests or replies that were mended, by the repair's name.",
            "model",
            "kind",
        )
        self.follow_ups = counter(
            "follow_ups",
            f"Requests that asked a model again. {_one_of(Purpose)}",
            "model",
            "reason",
        )
        self.follow_up_tokens = counter(
            "follow_up_tokens", "Output tokens of follow-ups.", "model", "reason"
        )
        self.follow_up_seconds = counter(
            "follow_up_seconds", "The time that follow-ups took.", "model", "reason"
        )
        self.reread = counter(
            "reread_tokens",
            f"Prompt tokens that were read again. {_one_of(RereadCause)}",
            "model",
            "reason",
        )
        self._read_ahead = counter(
            "read_ahead_tokens", "Prompt tokens that were read ahead.", *_PAIR
        )
        self.over_budget = counter("over_budget", "Thoughts that a budget ended.", "model")
        self.loops = counter("loops", "Streams that were stopped in a loop.", "model")
        self.context_actions = counter(
            "context_actions",
            f"Requests changed or refused for their size. {_one_of(_FITTINGS)}",
            "model",
            "action",
        )
        self.retries = counter(
            "retries",
            f"Failed attempts that were tried again. {_one_of(_SETBACKS)}",
            "backend",
            "reason",
        )
        self.config_reloads = counter(
            "config_reloads", f"Reloads of the config file. {_one_of(_RELOADS)}", "result"
        )
        self.starts = counter(
            "backend_starts",
            f"Starts of a server, and wakings of its machine. {_one_of(_STARTS)}",
            "backend",
            "result",
        )
        self.stops = counter(
            "backend_stops", f"Ends of a server's process. {_one_of(_STOPS)}", "backend", "reason"
        )
        self.sleeps = counter(
            "backend_sleeps", "Times a server was put to sleep.", "backend", "reason"
        )
        self.evictions = counter("backend_evictions", "Stops and sleeps that made room.", "backend")
        self.comfyui_frees = counter("comfyui_frees", "Times ComfyUI was asked to unload.", "gpu")
        self.load_time = histogram(
            "backend_load_seconds",
            "The time from a server's start until it is ready.",
            _LOADS,
            ("backend",),
        )
        self.config_valid = Gauge(
            "turnout_config_valid", "0 while the saved file is rejected.", registry=self._registry
        )
        self.config_valid.set(1)
        self._registry.register(self)
        ProcessCollector(namespace="turnout", registry=self._registry)

    def count_read_ahead(self, target: Target, tokens: int) -> None:
        self._read_ahead.labels(target.key[0], target.backend.name).inc(tokens)

    def _counter(self, name: str, about: str, *labels: str) -> Family[Counter]:
        family = Family(Counter(f"turnout_{name}", about, labels, registry=self._registry), labels)
        self._families.append(family)
        return family

    def _histogram(
        self, name: str, about: str, buckets: tuple[float, ...], labels: tuple[str, ...] = _PAIR
    ) -> Family[Histogram]:
        metric = Histogram(
            f"turnout_{name}", about, labels, registry=self._registry, buckets=buckets
        )
        family = Family(metric, labels)
        self._families.append(family)
        return family

    def collect(self) -> list[Metric]:
        return self._live

    async def render(self) -> bytes:
        """Only the live state is read on the event loop."""
        async with self._rendering:
            self._live = list(self._read_live_state())
            return await asyncio.to_thread(self._page, self._fleet.catalog, {*self.clients_seen})

    def _page(self, catalog: Catalog, clients_seen: set[str]) -> bytes:
        config = catalog.config
        names = {
            "model": {UNKNOWN_MODEL, *catalog.models},
            "backend": {NO_BACKEND, *config.backends},
            "client": {ANONYMOUS, LAUNCHED, PLAYGROUND, *config.clients},
            "gpu": set(config.cards()),
        }
        for family in self._families:
            family.keep_only(names)
        # Series start at zero, or `rate()` would miss their first increase.
        self._declare_shared(catalog)
        callers = {name: client for name, client in config.clients.items() if name in clients_seen}
        for name, client in (callers if config.clients else {ANONYMOUS: ClientSettings()}).items():
            self._declare_client(catalog, name, client)
        return generate_latest(self._registry)

    def _declare_shared(self, catalog: Catalog) -> None:
        for result in _RELOADS:
            self.config_reloads.labels(result)
        for name in (name for name, each in catalog.config.backends.items() if each.command):
            self.load_time.labels(name)
            self.evictions.labels(name)
            for result in _STARTS:
                self.starts.labels(name, result)
            for reason in _STOPS:
                self.stops.labels(name, reason)
        for name in (name for name, each in catalog.config.backends.items() if each.wake):
            self.load_time.labels(name)
            for result in _STARTS:
                self.starts.labels(name, result)
        for name in (name for name, each in catalog.config.backends.items() if each.sleep):
            self.evictions.labels(name)
            for reason in REASONS_TO_SLEEP:
                self.sleeps.labels(name, reason)
        timings = (self.duration, self.queue_wait, self.first_token, self.first_answer)
        for name, model in catalog.models.items():
            for action in _RESCUES:
                self.empty_replies.labels(name, action)
            for purpose in Purpose:
                for counter in (self.follow_ups, self.follow_up_tokens, self.follow_up_seconds):
                    counter.labels(name, purpose)
            for cause in RereadCause:
                self.reread.labels(name, cause)
            self.loops.labels(name)
            self.over_budget.labels(name)
            for action in _FITTINGS:
                self.context_actions.labels(name, action)
            for target in model.targets:
                self._read_ahead.labels(name, target.backend.name)
                for histogram in (
                    *timings,
                    self.per_token,
                    self.context_used,
                    self.prediction_error,
                ):
                    histogram.labels(name, target.entry.backend)

    def _declare_client(self, catalog: Catalog, name: str, client: ClientSettings) -> None:
        if client.limits.requests or client.limits.tokens:
            self.requests.labels(UNKNOWN_MODEL, NO_BACKEND, name, "limited")
        allowed = (model for model in catalog.models.values() if model.is_open_to(client))
        for model in {each for own in allowed for each in (own, *own.fallbacks)}:
            for outcome in ("unavailable", "busy", "overflow"):
                self.requests.labels(model.name, NO_BACKEND, name, outcome)
            for target in model.targets:
                for outcome in ("ok", "error", "timeout"):
                    self.requests.labels(model.name, target.entry.backend, name, outcome)
                for tokens in (self.prompt, self.cached, self.output, self.reasoning):
                    tokens.labels(model.name, target.entry.backend, name)

    def _read_live_state(self) -> Iterator[Metric]:
        fleet = self._fleet
        waiting = self._scheduler.waiting()
        backends = fleet.backends.items()
        cards = {name or card.identity: card for name, card in fleet.gpus.cards()}.items()
        depths = dict.fromkeys(fleet.catalog.models, 0) | Tally(w.claim.model.name for w in waiting)
        by_client = dict.fromkeys(fleet.config.clients or (ANONYMOUS,), 0)
        by_client |= Tally(waiter.claim.client for waiter in waiting)
        on_demand = {name: bool(backend.settings.command) for name, backend in backends}
        in_flight = {name: backend.in_flight for name, backend in backends}
        up = {name: _is_up(backend) for name, backend in backends}
        enabled = {name: backend.enabled for name, backend in backends}
        free = {name: card.free for name, card in cards}
        total = {name: card.total for name, card in cards}
        for each in cards_of_machines(fleet.backends.values()):
            free[each["name"]] = each["free_bytes"]
            total[each["name"]] = each["total_bytes"]
        yield from self._read_machines()
        yield _gauge("requests_in_flight", "Requests that hold a slot.", "backend", in_flight)
        yield _gauge("queue_depth", "Requests waiting for a slot.", "model", depths)
        yield _gauge("client_queue_depth", "Requests waiting for a slot.", "client", by_client)
        yield _gauge("backend_on_demand", "1 if Turnout starts it.", "backend", on_demand)
        yield _gauge("backend_up", "1 while it can take requests.", "backend", up)
        yield _gauge("backend_enabled", "1 unless the config disables it.", "backend", enabled)
        yield _gauge("gpu_memory_free_bytes", "Free VRAM; absent when unknown.", "gpu", free)
        yield _gauge("gpu_memory_total_bytes", "All of a card's VRAM.", "gpu", total)
        about = "Lines that could not be written to the log."
        yield CounterMetricFamily("turnout_log_lines_dropped", about, log.output.dropped)
        about = "Requests' records that could not be saved."
        yield CounterMetricFamily("turnout_records_dropped", about, self._recorder.dropped)
        yield from self._read_limits()
        if cluster := self._cluster_status():
            about = "1 while this replica shares through Valkey, and 0 while it is alone."
            yield GaugeMetricFamily("turnout_cluster_connected", about, cluster.is_joined)
            about = "The replicas that this one knows of, itself included."
            yield GaugeMetricFamily("turnout_cluster_replicas", about, cluster.replicas)

    def _read_machines(self) -> Iterator[Metric]:
        about = "1 while another Turnout has the model loaded."
        loaded = GaugeMetricFamily("turnout_machine_model_loaded", about, labels=_PAIR)
        queued = {}
        for name, backend in self._fleet.backends.items():
            if (report := backend.facts.machine) and backend.health.is_up:
                queued[name] = report.queued
                for offer in report.own_models:
                    loaded.add_metric([offer.name, name], offer.is_loaded)
        yield loaded
        yield _gauge(
            "machine_queue_depth", "Requests waiting at another Turnout.", "backend", queued
        )

    def _read_limits(self) -> Iterator[Metric]:
        allowed, used = (
            GaugeMetricFamily(f"turnout_client_{name}", about, labels=Meter._fields)
            for name, about in (
                ("limit", "What a client may use in a period."),
                ("limit_used", "What counts against that limit now, over the whole cluster."),
            )
        )
        for name, client in self._fleet.config.clients.items():
            for meter, limit in limits_of(name, client.limits):
                allowed.add_metric(meter, limit)
                used.add_metric(meter, self._quotas.status(meter, limit, int(time.time())).used)
        yield from (allowed, used)


def _is_up(backend: Backend) -> bool:
    """A machine that sleeps or is waking counts, unless it could not be woken last time."""
    if backend.is_away:
        return not backend.lifecycle.start_failure
    return backend.state in (State.UP, State.ASLEEP)


def _gauge(
    name: str, about: str, label: str, values: Mapping[str, int | None]
) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"turnout_{name}", about, labels=[label])
    for key, value in values.items():
        if value is not None:
            family.add_metric([key], value)
    return family
