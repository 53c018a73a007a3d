"""The only reader of Records: each is admitted once, and settled once."""

import asyncio
import logging
import time
from collections import Counter, deque
from collections.abc import Mapping
from functools import partial
from itertools import pairwise
from typing import Protocol

from proxy.core.errors import LIMIT_CODE, OVERFLOW_CODE
from proxy.core.jsonio import Json, as_object
from proxy.core.log import Hints, logger
from proxy.engines.failures import Cause, Failure
from proxy.fleet.backend import Backend
from proxy.relay.record import Attempt, Record
from proxy.telemetry.books import Books
from proxy.telemetry.metrics import NO_BACKEND, Metrics
from proxy.telemetry.privacy import private_text, without_quotes_from

_REMEMBERED_REQUESTS = 50
_SPEED_SECONDS = 5
_LONGEST_PATH = 100
_OUTCOME_BY_STATUS = {429: "busy", 499: "cancelled", 503: "unavailable", 504: "timeout"}


class Tracer(Protocol):
    def begin(self, record: Record, headers: Mapping[str, str]) -> None: ...

    def end(self, record: Record, fields: Json) -> None: ...

    def close(self) -> None: ...


class Reporter:
    def __init__(self, metrics: Metrics, books: Books, tracer: Tracer | None, hints: Hints) -> None:
        self._books, self._tracer = books, tracer
        self._metrics = metrics
        self._hints = hints
        # For each running request, the output and reasoning of its attempts that is counted.
        self._running: dict[Record, dict[Attempt, tuple[int, int]]] = {}
        self._recent: deque[tuple[float, Json, Record]] = deque(maxlen=_REMEMBERED_REQUESTS)
        self._seconds: deque[tuple[float, Counter[Backend]]] = deque(maxlen=_SPEED_SECONDS)
        self._seconds.append((time.monotonic(), Counter()))

    def admit(self, record: Record, headers: Mapping[str, str]) -> None:
        self._running[record] = {}
        if self._tracer:
            self._tracer.begin(record, headers)

    def settle(self, record: Record) -> None:
        """In the event loop's next turn, so that the end of the reply goes out first."""
        asyncio.get_running_loop().call_soon(self._report, record)

    def _report(self, record: Record) -> None:
        self._count_output(record, self._running.pop(record))
        fields = _log_fields(record)
        self._count(record, fields)
        level = logging.WARNING if fields["status"] >= 500 else logging.INFO
        logger.log(level, "request", extra={"fields": fields})
        if record.is_admitted is not None:
            self._books.note(record, fields, partial(_for_the_disk, record, fields))
        if self._tracer:
            self._tracer.end(record, fields)
        if record.ending.hint:
            self._hints.give(record.ending.hint)
        if record.attempts or record.error:  # a client can count tokens dozens of times in a row
            record.body = None
            self._recent.appendleft((time.time(), fields, record))

    def recent_requests(self) -> list[Json]:
        return [{"ended": at, **fields, **_details(record)} for at, fields, record in self._recent]

    def catch_up(self) -> None:
        """Count the tokens that running streams have had since the last time."""
        for record, counted in self._running.items():
            self._count_output(record, counted)
            self._metrics.clients_seen.add(record.client)

    async def sample_speeds(self) -> None:
        while True:
            await asyncio.sleep(1)
            self.catch_up()
            self._seconds.append((time.monotonic(), Counter()))

    def tokens_per_second(self, backend: Backend) -> float:
        seconds = max(time.monotonic() - self._seconds[0][0], 1)
        return round(sum(tokens[backend] for _, tokens in self._seconds) / seconds, 1)

    def _count_output(self, record: Record, counted: dict[Attempt, tuple[int, int]]) -> None:
        for attempt in record.attempts:
            output, reasoning = counted.get(attempt, (0, 0))
            counted[attempt], backend = (attempt.output, attempt.reasoning), attempt.target.backend
            labels = (attempt.model.name, backend.name, record.client)
            if more := attempt.output - output:
                self._metrics.output.labels(*labels).inc(more)
                self._seconds[-1][1][backend] += more
            if more := attempt.reasoning - reasoning:
                self._metrics.reasoning.labels(*labels).inc(more)

    def _count(self, record: Record, fields: Json) -> None:
        metrics, pair = self._metrics, (fields["model"], fields["backend"])
        metrics.clients_seen.add(record.client)
        metrics.requests.labels(*pair, record.client, fields["outcome"]).inc()
        for action in record.ending.rescues:
            metrics.empty_replies.labels(fields["model"], action).inc()
        for action, model in _context_actions(record).items():
            metrics.context_actions.labels(model, action).inc()
        if not record.attempts:
            return
        for repair in fields["repaired"].split(",") if "repaired" in fields else ():
            metrics.repairs.labels(fields["model"], repair).inc()
        if "looped" in fields:
            metrics.loops.labels(fields["model"]).inc()
        for backend, failure in _retries(record) if len(record.attempts) > 1 else ():
            metrics.retries.labels(backend, failure.cause.value).inc()
        counted_on, prompt, cached = record.counted_prompt()
        if counted_on:
            labels = (counted_on.model.name, counted_on.target.backend.name, record.client)
            metrics.prompt.labels(*labels).inc(prompt)
            if cached:
                metrics.cached.labels(*labels).inc(cached)
        metrics.duration.labels(*pair).observe(record.ended - record.began)
        metrics.queue_wait.labels(*pair).observe(record.queued + record.starting)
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
            first, last = streams[0].first_token, streams[-1].last_token
            answer = next((each.first_answer for each in streams if each.first_answer), last)
            metrics.first_token.labels(*pair).observe(first - record.began)
            metrics.first_answer.labels(*pair).observe(answer - record.began)
            if output > 1:
                metrics.per_token.labels(*pair).observe((last - first) / (output - 1))


def _outcome(record: Record) -> str:
    if (error := record.error) is None:
        return "ok"
    if error.code == OVERFLOW_CODE:
        return "overflow"
    if error.code == LIMIT_CODE:
        return "limited"
    return _OUTCOME_BY_STATUS.get(error.status, "rejected" if error.status < 500 else "error")


def _retries(record: Record) -> list[tuple[str, Failure]]:
    return [
        (attempt.target.backend.name, attempt.failure)
        for attempt, following in pairwise(record.attempts)
        if attempt.failure and not following.step.keeps_lease
    ]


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


def _log_fields(record: Record) -> Json:
    attempts, error = record.attempts, record.error
    fields: Json = {
        "outcome": _outcome(record),
        "status": error.status if error else 200,
        "path": record.path,
        "model": attempts[-1].model.name if attempts else record.model,
        "backend": attempts[-1].target.backend.name if attempts else NO_BACKEND,
        "client": record.client,
        "seconds": int((record.ended - record.began) * 1000) / 1000,
    }
    _, prompt, cached = record.counted_prompt()
    output = reasoning = dropped = 0
    clamped_to = rescue = None
    looped = was_repaired = False
    for attempt in attempts:
        output, reasoning = output + attempt.output, reasoning + attempt.reasoning
        dropped = attempt.dropped or dropped
        looped, was_repaired = looped or attempt.looped, was_repaired or bool(attempt.repairs)
        if attempt.is_clamped:
            clamped_to = attempt.limit
        if attempt.step.rescued is not None:
            rescue = "follow_up"  # even if it was never finished
    for name, value in (
        ("queued", int((record.queued + record.starting) * 100) / 100),
        ("prompt_tokens", prompt),
        ("cached_tokens", cached),
        ("completion_tokens", output),
        ("reasoning_tokens", reasoning),
        ("omitted", record.omitted),
        ("clamped_to", clamped_to),
        ("dropped_messages", dropped),
        ("empty_reply", record.ending.rescues[-1] if record.ending.rescues else rescue),
        ("repaired", was_repaired and ",".join(record.repairs())),
        ("looped", looped),
        *(_trouble(record) if error or len(attempts) > 1 else ()),
        *(record.caller.items() if record.caller else ()),
        ("id", record.id),
    ):
        if value:
            fields[name] = value
    return fields


def _trouble(record: Record) -> list[tuple[str, str | None]]:
    has_failures = any(attempt.failure for attempt in record.attempts)
    private = private_text(record.body or {}) if has_failures else ""
    retries = (f"{name}: {without_quotes_from(private, f.message)}" for name, f in _retries(record))
    error = without_quotes_from(private, record.error.message) if record.error else None
    return [("retried", "; ".join(retries)), ("error", error)]


def _details(record: Record) -> Json:
    """What the status says of a request, beyond its line in the log. Times are in seconds."""

    def since_arrival(moment: float) -> float | None:
        return round(moment - record.began, 3) if moment else None

    def described(attempt: Attempt) -> Json:
        is_last, timings = attempt is record.attempts[-1], as_object(attempt.timings)
        ending = _outcome(record) if is_last else "ok"
        return {
            "step": attempt.step.action.name.lower(),
            "model": attempt.model.name,
            "backend": attempt.target.backend.name,
            "began": since_arrival(attempt.began),
            "first_token": since_arrival(attempt.first_token),
            "ended": since_arrival(attempt.ended),
            "outcome": attempt.failure.cause.value if attempt.failure else ending,
            "repairs": attempt.repairs,
            "completion_tokens": attempt.output,
            "timings": {k: v for k, v in timings.items() if type(v) in (int, float)},
        }

    return {
        "passed_over": record.passed_over,
        "waiting_seconds": round(record.queued, 3),
        "loading_seconds": round(record.starting + sum(a.waking for a in record.attempts), 3),
        "predicted_seconds": round(record.predicted, 3) or None,
        "finish_reason": record.ending.finish_reason,
        "attempts": list(map(described, record.attempts)),
    }


def _for_the_disk(record: Record, fields: Json) -> Json:
    """A backend's words may quote a prompt or a reply, and so may a complaint about a request."""
    kept = {name: value for name, value in fields.items() if name not in ("retried", "error")}
    if error := record.error:
        kept["code"] = error.code
        if error.status in (429, 503) and error.code != "backend_refused":
            kept["error"] = fields["error"]
    return kept | _details(record) | {"path": record.path[:_LONGEST_PATH]}
