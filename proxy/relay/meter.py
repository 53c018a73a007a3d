"""One request's record: tokens as they flow, and at the end its metrics and its log line."""

import logging
import re
import time
from collections.abc import Callable

from proxy.activity import Activity
from proxy.config.schema import ANONYMOUS
from proxy.engines.failures import Failure
from proxy.errors import OVERFLOW_CODE, ApiError
from proxy.events import Usage
from proxy.fleet.catalog import Target
from proxy.log import logger
from proxy.metrics import Metrics, Series

_OUTCOME_BY_STATUS = {429: "busy", 499: "cancelled", 503: "unavailable", 504: "timeout"}
_QUOTE_LENGTH = 12
_LONGEST_LOGGED_ERROR = 400
_LONGEST_SEARCHED_PROMPT = 1 << 19


def outcome_of(error: ApiError | None) -> str:
    if error is None:
        return "ok"
    if error.code == OVERFLOW_CODE:
        return "overflow"
    return _OUTCOME_BY_STATUS.get(error.status, "rejected" if error.status < 500 else "error")


def without_quotes_from(source: str, message: str) -> str:
    """Engines repeat parts of the prompt in their errors, and the log must not."""
    message = message[:_LONGEST_LOGGED_ERROR]
    if len(source) > _LONGEST_SEARCHED_PROMPT:  # searching it would hold up other requests
        message, source = (
            re.sub(r"(?s)[\"'`{\[].*", "[…]", message),
            source[-_LONGEST_SEARCHED_PROMPT:],
        )
    quoted = [False] * len(message)
    for start in range(len(message) - _QUOTE_LENGTH + 1):
        if message[start : start + _QUOTE_LENGTH] in source:
            quoted[start : start + _QUOTE_LENGTH] = [True] * _QUOTE_LENGTH
    return "".join(
        character if not quoted[at] else "" if at and quoted[at - 1] else "[…]"
        for at, character in enumerate(message)
    )


class Meter:
    def __init__(self, metrics: Metrics, activity: Activity, request_id: str, path: str) -> None:
        self._activity = activity
        self._metrics = metrics
        self._began = time.monotonic()
        self._series: Series | None = None
        self._cap: int | None = None
        self._first_token = self._first_answer = self._last_token = 0.0
        self._total = Usage()
        self._attempt_output = self._attempt_reasoning = 0
        self.request_id = request_id
        self.path = path
        self.client = ANONYMOUS
        self.model = "unknown"
        self.backend = "none"
        self.queue_wait = 0.0
        self.guessed_prompt = 0  # counted if no engine gives the real figure
        self.passed_over: dict[str, str] = {}  # why each other backend was not picked
        self.notes: dict[str, object] = {}
        self.failures: list[tuple[str, Failure]] = []

    @property
    def attempt_output(self) -> int:
        return self._attempt_output

    def begin_attempt(self, target: Target) -> None:
        self.model, self.backend, self._cap = target.route.name, target.backend.name, target.cap
        self._serving = target.backend
        self._series = self._metrics.series(self.model, self.backend, self.client)
        self._attempt_output = self._attempt_reasoning = 0

    def delta(self, *, reasoning: bool) -> None:
        """A streamed piece, counted as one token until the engine says otherwise."""
        self._last_token = now = time.monotonic()
        self._first_token = self._first_token or now
        if not reasoning:
            self._first_answer = self._first_answer or now
        self._add_output(1, int(reasoning))

    def catch_up(self, output: int, reasoning: int = 0) -> None:
        """The engine's own totals for this attempt. Counters never go back."""
        self._add_output(
            max(output - self._attempt_output, 0), max(reasoning - self._attempt_reasoning, 0)
        )

    def _add_output(self, output: int, reasoning: int) -> None:
        assert self._series is not None
        if output:
            self._attempt_output += output
            self._total.completion += output
            self._serving.output_tokens += output
            self._series.completion_tokens.inc(output)
        if reasoning:
            self._attempt_reasoning += reasoning
            self._total.reasoning += reasoning
            self._series.reasoning_tokens.inc(reasoning)

    def prompt(self, tokens: int, cached: int = 0) -> None:
        """Counted once, however many attempts the request takes."""
        if self._series and not self._total.prompt:
            self._total.prompt, self._total.cached = tokens, cached
            self._series.prompt_tokens.inc(tokens)
            self._series.cached_tokens.inc(cached)

    def empty_reply(self, action: str) -> None:
        self._metrics.empty_replies.labels(self.model, action).inc()
        self.notes["empty_reply"] = action

    def context_action(self, model: str, action: str) -> None:
        self._metrics.context_actions.labels(model, action).inc()

    def retry(self, failure: Failure) -> None:
        self._metrics.retries.labels(self.backend, failure.cause.value).inc()
        self.failures.append((self.backend, failure))

    def close(self, error: ApiError | None, prompt_text: Callable[[], str]) -> None:
        if self.guessed_prompt:
            self.prompt(self.guessed_prompt)
        outcome, seconds = outcome_of(error), time.monotonic() - self._began
        if self._series and error is None:
            self._series.succeeded.inc()
        else:
            self._metrics.requests.labels(self.model, self.backend, self.client, outcome).inc()
        if self._series:
            self._observe(self._series, seconds, succeeded=error is None)
        level = logging.WARNING if error and error.status >= 500 else logging.INFO
        fields = {"outcome": outcome, **self._log_fields(error, seconds, prompt_text)}
        logger.log(level, "request", extra={"fields": fields})
        if self._series or error:  # a client can count tokens dozens of times in a row
            self._activity.request_ended(fields, self.passed_over)

    def _observe(self, series: Series, seconds: float, *, succeeded: bool) -> None:
        series.duration.observe(seconds)
        series.queue_wait.observe(self.queue_wait)
        if not succeeded:
            return
        total = self._total
        if self._first_token:
            series.first_token.observe(self._first_token - self._began)
            series.first_answer.observe((self._first_answer or self._last_token) - self._began)
            if total.completion > 1:
                spent = self._last_token - self._first_token
                series.per_token.observe(spent / (total.completion - 1))
        if self._cap and total.prompt:
            series.context_used.observe(min((total.prompt + total.completion) / self._cap, 1))

    def _log_fields(
        self, error: ApiError | None, seconds: float, prompt_text: Callable[[], str]
    ) -> dict[str, object]:
        total = self._total
        from_backend = error is not None and error.code.startswith("backend_")
        prompt = prompt_text() if from_backend or self.failures else ""
        fields: dict[str, object] = {
            "status": error.status if error else 200,
            "path": self.path,
            "model": self.model,
            "backend": self.backend,
            "client": self.client,
            "seconds": round(seconds, 3),
        }
        optional = {
            "queued": round(self.queue_wait, 2),
            "prompt_tokens": total.prompt,
            "cached_tokens": total.cached,
            "completion_tokens": total.completion,
            "reasoning_tokens": total.reasoning,
            **self.notes,
            "retried": "; ".join(
                f"{backend}: {without_quotes_from(prompt, failure.message)}"
                for backend, failure in self.failures
            ),
            "error": error and without_quotes_from(prompt, error.message),
        }
        return fields | {k: v for k, v in optional.items() if v} | {"id": self.request_id}
