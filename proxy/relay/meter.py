"""One request's record: tokens as they flow, and at the end its metrics and its log line."""

import logging
from time import monotonic

from proxy.activity import Activity
from proxy.config.schema import ANONYMOUS
from proxy.engines.failures import Failure
from proxy.errors import OVERFLOW_CODE, ApiError
from proxy.fleet.catalog import Target
from proxy.jsonio import Json
from proxy.log import logger
from proxy.metrics import Metrics
from proxy.relay.privacy import private_text, without_quotes_from
from proxy.series import NO_BACKEND, Timings

_OUTCOME_BY_STATUS = {429: "busy", 499: "cancelled", 503: "unavailable", 504: "timeout"}


def outcome_of(error: ApiError) -> str:
    if error.code == OVERFLOW_CODE:
        return "overflow"
    return _OUTCOME_BY_STATUS.get(error.status, "rejected" if error.status < 500 else "error")


class Meter:
    def __init__(self, metrics: Metrics, activity: Activity, request_id: str, path: str) -> None:
        self._activity = activity
        self._metrics = metrics
        self._began = monotonic()
        self._target: Target | None = None
        self._first_token = self._first_answer = self._last_token = 0.0
        self._prompt = self._cached = self._output = self._reasoning = 0
        self.attempt_output = self._attempt_reasoning = 0
        self.request_id = request_id
        self.request_body: Json | None = None  # to know what must stay out of the log
        self.path = path
        self.client = ANONYMOUS
        self.model = "unknown"
        self.backend = NO_BACKEND
        self.queue_wait = 0.0
        self.guessed_prompt = 0  # counted if no engine gives the real figure
        self.passed_over: dict[str, str] = {}  # why each other backend was not picked
        self.notes: dict[str, object] = {}
        self.failures: list[tuple[str, Failure]] = []

    def begin_attempt(self, target: Target) -> None:
        self._target, self._serving = target, target.backend
        self.model, self.backend = target.route.name, target.backend.name
        self._series = self._metrics.series.of(self.model, self.backend, self.client)
        self.attempt_output = self._attempt_reasoning = 0

    def delta(self, tokens: int, *, reasoning: bool) -> None:
        """Streamed pieces, counted as one token each until the engine says otherwise."""
        self._last_token = now = monotonic()
        if not self._first_answer:
            self._first_token = self._first_token or now
            self._first_answer = 0.0 if reasoning else now
        self.catch_up(self.attempt_output + tokens, self._attempt_reasoning + tokens * reasoning)

    def catch_up(self, output: int, reasoning: int = 0) -> None:
        """The totals for this attempt. Counters never go back."""
        if (more := output - self.attempt_output) > 0:
            self.attempt_output = output
            self._output += more
            self._serving.output_tokens += more
            self._series.completion += more
        if (more := reasoning - self._attempt_reasoning) > 0:
            self._attempt_reasoning = reasoning
            self._reasoning += more
            self._series.reasoning += more

    def prompt(self, tokens: int, cached: int = 0) -> None:
        """Counted once, however many attempts the request takes."""
        if not self._prompt:
            self._prompt, self._cached = tokens, cached
            self._series.prompt += tokens
            self._series.cached += cached

    def empty_reply(self, action: str) -> None:
        self._metrics.empty_replies.labels(self.model, action).inc()
        self.notes["empty_reply"] = action

    def context_action(self, model: str, action: str) -> None:
        self._metrics.context_actions.labels(model, action).inc()

    def retry(self, failure: Failure) -> None:
        self._metrics.retries.labels(self.backend, failure.cause.value).inc()
        self.failures.append((self.backend, failure))

    def close(self, error: ApiError | None) -> None:
        if self.guessed_prompt:
            self.prompt(self.guessed_prompt)
        outcome, seconds = outcome_of(error) if error else "ok", monotonic() - self._began
        series = (
            self._series
            if self._target
            else self._metrics.series.of(self.model, self.backend, self.client)
        )
        series.outcomes[outcome] = series.outcomes.get(outcome, 0) + 1
        if timings := series.timings:
            timings.duration.observe(seconds)
            timings.queue_wait.observe(self.queue_wait)
            if not error:
                self._observe_success(timings)
        fields = self._log_fields(outcome, error, seconds)
        level = logging.WARNING if error and error.status >= 500 else logging.INFO
        logger.log(level, "request", extra={"fields": fields})
        if self._target or error:  # a client can count tokens dozens of times in a row
            self._activity.request_ended(fields, self.passed_over)

    def _observe_success(self, timings: Timings) -> None:
        if self._first_token:
            timings.first_token.observe(self._first_token - self._began)
            timings.first_answer.observe((self._first_answer or self._last_token) - self._began)
            if self._output > 1:
                spent = self._last_token - self._first_token
                timings.per_token.observe(spent / (self._output - 1))
        if self._prompt and self._target and self._target.cap:
            timings.context_used.observe(min((self._prompt + self._output) / self._target.cap, 1))

    def _log_fields(self, outcome: str, error: ApiError | None, seconds: float) -> Json:
        fields: Json = {
            "outcome": outcome,
            "status": error.status if error else 200,
            "path": self.path,
            "model": self.model,
            "backend": self.backend,
            "client": self.client,
            "seconds": int(seconds * 1000) / 1000,
        }
        for name, value in (
            ("queued", int(self.queue_wait * 100) / 100),
            ("prompt_tokens", self._prompt),
            ("cached_tokens", self._cached),
            ("completion_tokens", self._output),
            ("reasoning_tokens", self._reasoning),
        ):
            if value:
                fields[name] = value
        fields |= self.notes
        if self.failures or error:
            fields |= self._trouble(error)
        fields["id"] = self.request_id
        return fields

    def _trouble(self, error: ApiError | None) -> Json:
        from_backend = self.failures or (error and error.code.startswith("backend_"))
        private = private_text(self.request_body or {}) if from_backend else ""
        retries = (
            f"{name}: {without_quotes_from(private, f.message)}" for name, f in self.failures
        )
        fields = {
            "retried": "; ".join(retries),
            "error": error and without_quotes_from(private, error.message),
        }
        return {name: text for name, text in fields.items() if text}
