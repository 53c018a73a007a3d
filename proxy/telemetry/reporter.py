"""Turning each request's Record into metrics, a line of the log, usage and a trace."""

import asyncio
import logging
import time
from collections import Counter, deque
from collections.abc import Mapping
from itertools import pairwise
from typing import Protocol

from proxy.core.errors import OVERFLOW_CODE
from proxy.core.jsonio import Json
from proxy.core.log import Hints, logger
from proxy.engines.failures import Cause
from proxy.fleet.backend import Backend
from proxy.relay.record import Record
from proxy.telemetry.chart_points import ChartPoints
from proxy.telemetry.metrics import Metrics
from proxy.telemetry.record_json import for_the_disk, log_fields, retries_of, seconds_of
from proxy.telemetry.request_log import RequestLog
from proxy.telemetry.running_requests import Counted, RunningRequests
from proxy.usage.recorder import UsageRecorder

_SPEED_SECONDS = 5


class Tracer(Protocol):
    def begin(self, record: Record, headers: Mapping[str, str]) -> None: ...

    def end(self, record: Record, fields: Json) -> None: ...

    def close(self) -> None: ...


class Reporter:
    """Hears of each request at its `begin` and its `end`, and reports it once.

    It alone changes the list of running requests, whose tokens it counts while they stream.
    """

    def __init__(
        self,
        running: RunningRequests,
        metrics: Metrics,
        recorder: UsageRecorder,
        request_log: RequestLog,
        charts: ChartPoints,
        tracer: Tracer | None,
        hints: Hints,
    ) -> None:
        self._metrics = metrics
        self._recorder = recorder
        self._tracer = tracer
        self._hints = hints
        self._request_log = request_log
        self._charts = charts
        self._running = running.counted
        self._seconds: deque[tuple[float, Counter[Backend]]] = deque(maxlen=_SPEED_SECONDS)
        self._seconds.append((time.monotonic(), Counter()))

    def begin(self, record: Record, headers: Mapping[str, str]) -> None:
        self._running[record] = {}
        if self._tracer:
            self._tracer.begin(record, headers)

    def end(self, record: Record) -> None:
        """It reports in the event loop's next turn, so that the end of the reply goes out first."""
        asyncio.get_running_loop().call_soon(self._report, record)

    def _report(self, record: Record) -> None:
        self._count_output(record, self._running.pop(record))
        fields = log_fields(record)
        now = time.time()
        self._count(record, fields)
        level = logging.WARNING if fields["status"] >= 500 else logging.INFO
        logger.log(level, "request", extra={"fields": fields})
        if record.is_admitted is not None:
            self._recorder.note(now, record, fields, for_the_disk)
        if self._tracer:
            self._tracer.end(record, fields)
        if record.ending.hint:
            self._hints.give(record.ending.hint)
        if record.attempts or record.error:  # A client can count tokens dozens of times in a row.
            record.body = None
            self._request_log.add(now, fields, record)

    def catch_up(self) -> None:
        """Count the tokens that running streams have had since the last time."""
        for record, counted in self._running.items():
            self._count_output(record, counted)
            self._metrics.clients_seen.add(record.client)

    async def sample_speeds(self) -> None:
        while True:
            await asyncio.sleep(1)
            self.catch_up()
            self._charts.sample(self._seconds[-1][1].total())
            self._seconds.append((time.monotonic(), Counter()))

    def tokens_per_second(self, backend: Backend) -> float:
        seconds = max(time.monotonic() - self._seconds[0][0], 1)
        return round(sum(tokens[backend] for _, tokens in self._seconds) / seconds, 1)

    def _count_output(self, record: Record, counted: Counted) -> None:
        for attempt in record.attempts:
            output, reasoning = counted.get(attempt, (0, 0))
            counted[attempt] = (attempt.output, attempt.reasoning)
            backend = attempt.target.backend
            labels = (attempt.model.name, backend.name, record.client)
            if more := attempt.output - output:
                self._metrics.output.labels(*labels).inc(more)
                self._seconds[-1][1][backend] += more
            if more := attempt.reasoning - reasoning:
                self._metrics.reasoning.labels(*labels).inc(more)

    def _count_follow_ups(self, record: Record) -> None:
        for attempt in record.attempts:
            if attempt.purpose:
                labels = (attempt.model.name, attempt.purpose)
                self._metrics.follow_ups.labels(*labels).inc(not attempt.step.is_mended)
                self._metrics.follow_up_tokens.labels(*labels).inc(attempt.output)
                self._metrics.follow_up_seconds.labels(*labels).inc(seconds_of(attempt))

    def _count(self, record: Record, fields: Json) -> None:
        metrics = self._metrics
        pair = (fields["model"], fields["backend"])
        metrics.clients_seen.add(record.client)
        metrics.requests.labels(*pair, record.client, fields["outcome"]).inc()
        for action in record.ending.rescues:
            metrics.empty_replies.labels(fields["model"], action).inc()
        was_fitted = "clamped_to" in fields or "dropped_messages" in fields
        if was_fitted or record.error or len(record.attempts) > 1:
            for action, model in _context_actions(record).items():
                metrics.context_actions.labels(model, action).inc()
        if not record.attempts:
            return
        if "repaired" in fields:
            for repair in record.repairs():
                metrics.repairs.labels(fields["model"], repair).inc()
        if "looped" in fields:
            metrics.loops.labels(fields["model"]).inc()
        if reread := record.reread:
            metrics.reread.labels(fields["model"], reread.cause).inc(reread.tokens)
        if "over_budget" in fields:
            metrics.over_budget.labels(fields["model"]).inc()
        if len(record.attempts) > 1:
            self._count_follow_ups(record)
            for attempt in retries_of(record):
                metrics.retries.labels(attempt.target.backend.name, str(attempt.setback)).inc()
        counted_on, prompt, cached = record.counted_prompt()
        if counted_on:
            labels = (counted_on.model.name, counted_on.target.backend.name, record.client)
            metrics.prompt.labels(*labels).inc(prompt)
            self._charts.add_prompt(prompt, cached)
            if cached:
                metrics.cached.labels(*labels).inc(cached)
        metrics.duration.labels(*pair).observe(record.ended - record.began)
        metrics.queue_wait.labels(*pair).observe(record.waited)
        if record.error:
            return
        output = fields.get("completion_tokens", 0)
        if prompt and (cap := record.attempts[-1].target.cap):
            metrics.context_used.labels(*pair).observe(min((prompt + output) / cap, 1))
        if record.predicted and (leased := record.leased_attempt()).is_complete:
            took = leased.ended - leased.began
            error = abs(took - record.predicted) / max(took, record.predicted)
            metrics.prediction_error.labels(*pair).observe(error)
        if streams := [attempt for attempt in record.attempts if attempt.first_token]:
            first = streams[0].first_token
            last = streams[-1].last_token
            answer = next((each.first_answer for each in streams if each.first_answer), last)
            metrics.first_token.labels(*pair).observe(first - record.began)
            self._charts.add_first_token(first - record.began)
            metrics.first_answer.labels(*pair).observe(answer - record.began)
            if output > 1:
                metrics.per_token.labels(*pair).observe((last - first) / (output - 1))


def _context_actions(record: Record) -> dict[str, str]:
    """Each counts once for a request, under the model that it first applied to."""
    actions: dict[str, str] = {}
    for attempt in record.attempts:
        if attempt.is_clamped:
            actions.setdefault("clamp", attempt.model.name)
        if attempt.dropped:
            actions.setdefault("truncate", attempt.model.name)
    for attempt, following in pairwise(record.attempts):
        overflowed = attempt.failure and attempt.failure.cause is Cause.OVERFLOW
        if overflowed and following.target.key != attempt.target.key:
            actions.setdefault("reroute", attempt.model.name)
    if record.error and record.error.code == OVERFLOW_CODE:
        actions["reject"] = record.model
    return actions
