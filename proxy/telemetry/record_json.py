"""A Record as JSON: its line in the log, and what else is kept of it."""

import time
from itertools import pairwise
from operator import attrgetter

from proxy.chat.stops import Stop
from proxy.core.errors import CANCELLED, LIMIT_CODE, OVERFLOW_CODE
from proxy.core.jsonio import Json, as_object
from proxy.relay.record import Attempt, Purpose, Record
from proxy.scheduling.wait import Wait
from proxy.telemetry.privacy import private_text, without_quotes_from

_PROMPT = attrgetter("prompt")
_LONGEST_PATH = 100
_SHORTEST_WAIT = 0.01
_OUTGROWN = "it is being given a longer window"
_OUTCOME_BY_STATUS = {429: "busy", CANCELLED: "cancelled", 503: "unavailable", 504: "timeout"}
NO_BACKEND = "none"
RUNNING = "running"
OUTCOMES = ("ok", "rejected", "overflow", "limited", "error", *_OUTCOME_BY_STATUS.values(), RUNNING)
NOT_FAILED = ("ok", "cancelled", RUNNING)


def outcome_of(record: Record) -> str:
    if (error := record.error) is None:
        return "ok" if record.ended else RUNNING
    if error.code == OVERFLOW_CODE:
        return "overflow"
    if error.code == LIMIT_CODE:
        return "limited"
    return _OUTCOME_BY_STATUS.get(error.status, "rejected" if error.status < 500 else "error")


def retries_of(record: Record) -> list[Attempt]:
    """The attempts after whose setback the request was placed again."""
    return [
        attempt
        for attempt, following in pairwise(record.attempts)
        if attempt.setback and not following.step.keeps_lease
    ]


def log_fields(record: Record) -> Json:
    attempts = record.attempts
    error = record.error
    fields: Json = {
        "outcome": outcome_of(record),
        "status": error.status if error else 200,
        "path": record.path,
        "model": attempts[-1].model.name if attempts else record.model,
        "backend": attempts[-1].target.backend.name if attempts else NO_BACKEND,
        "client": record.client,
        "seconds": int(((record.ended or time.monotonic()) - record.began) * 1000) / 1000,
    }
    _, prompt, cached = record.counted_prompt()
    output = reasoning = dropped = 0
    clamped_to = rescue = None
    looped = was_repaired = False
    for attempt in attempts:
        output += attempt.output
        reasoning += attempt.reasoning
        dropped = attempt.dropped or dropped
        looped = looped or attempt.stopped is Stop.LOOP
        was_repaired = was_repaired or bool(attempt.repairs)
        if attempt.is_clamped:
            clamped_to = attempt.limit
        if attempt.step.follow_up and attempt.purpose is Purpose.EMPTY_REPLY:
            rescue = "follow_up"  # This holds even if the follow-up was never finished.
    for name, value in (
        ("queued", int(record.waited * 100) / 100),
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
        ("over_budget", record.ending.is_over_budget),
        ("read_ahead_tokens", record.read_ahead),
        ("moved_lines", record.moved_lines),
        *((("reread", why.cause), ("reread_tokens", why.tokens)) if (why := record.reread) else ()),
        *(_follow_ups(attempts) if len(attempts) > 1 else ()),
        *(_trouble(record) if error or len(attempts) > 1 else ()),
        *(record.caller.items() if record.caller else ()),
        ("id", record.id),
    ):
        if value:
            fields[name] = value
    return fields


def seconds_of(attempt: Attempt) -> float:
    return (attempt.ended or time.monotonic()) - attempt.began


def _follow_ups(attempts: list[Attempt]) -> list[tuple[str, object]]:
    again = [attempt for attempt in attempts if attempt.purpose]
    return [
        ("follow_ups", ",".join(str(each.purpose) for each in again if not each.step.is_mended)),
        ("follow_up_tokens", sum(each.output for each in again)),
        ("follow_up_seconds", _seconds(sum(map(seconds_of, again)))),
    ]


def _causes_of_retries(record: Record) -> str:
    return "; ".join(f"{each.target.backend.name}: {each.setback}" for each in retries_of(record))


def _trouble(record: Record) -> list[tuple[str, str | None]]:
    if not record.ended:  # It is asked for every second, and searching a prompt is slow.
        return [("retried", _causes_of_retries(record))]
    has_failures = any(attempt.failure for attempt in record.attempts)
    private = private_text(record.body or {}) if has_failures else ""
    retries = []
    for each in retries_of(record):
        why = without_quotes_from(private, each.failure.message) if each.failure else _OUTGROWN
        retries.append(f"{each.target.backend.name}: {why}")
    error = without_quotes_from(private, record.error.message) if record.error else None
    return [("retried", "; ".join(retries)), ("error", error)]


def _described(attempt: Attempt, outcome: str, began: float) -> Json:
    first = attempt.first_token
    answer = attempt.first_answer
    setback = attempt.setback
    return {
        "step": attempt.step.action.name.lower(),
        "purpose": attempt.purpose,
        "model": attempt.model.name,
        "backend": attempt.target.backend.name,
        "began": _seconds(attempt.began - began),
        "first_token": _seconds(first - began) if first else None,
        "first_answer": _seconds(answer - began) if answer else None,
        "ended": _seconds(attempt.ended - began) if attempt.ended else None,
        "loading_seconds": _seconds(attempt.waking),
        "waiting_seconds": _seconds(attempt.queued),
        "outcome": setback.value if setback else outcome,
        "has_failed": setback is not None,
        "stopped": attempt.stopped,
        "repairs": attempt.repairs,
        "completion_tokens": attempt.output,
        "timings": _numbers_in(attempt.timings) if attempt.timings else {},
    }


def _numbers_in(timings: object) -> Json:
    return {name: each for name, each in as_object(timings).items() if type(each) in (int, float)}


def _wait_described(wait: Wait, began: float) -> Json:
    obstacle = wait.obstacle
    return {
        "began": _seconds(wait.began - began),
        "ended": _seconds(wait.ended - began) if wait.ended else None,
        "waiting_seconds": _seconds(wait.queued),
        "loading_seconds": _seconds(wait.starting),
        "waited_for": obstacle and obstacle.reason,
        "sleeper": wait.sleeper or None,
        "awaited": (obstacle and obstacle.awaited) or None,
        "obstructed_until": obstacle and _seconds(wait.obstructed_until - began),
    }


def _seconds(seconds: float) -> float:
    return int(seconds * 1000 + 0.5) / 1000


def details(record: Record, outcome: str) -> Json:
    """What is told of a request beyond its line in the log. Times are seconds from its arrival."""
    attempts = record.attempts
    began = record.began
    described = []
    waits = []
    queued = loading = 0.0
    obstacle = ""
    for attempt in attempts:
        described.append(_described(attempt, outcome if attempt is attempts[-1] else "ok", began))
        loading += attempt.waking
        queued += attempt.queued
    for wait in record.waits:
        if not wait.ended or wait.ended - wait.began >= _SHORTEST_WAIT:
            waits.append(_wait_described(wait, began))
        if wait.was_queued:
            queued += wait.queued
            loading += wait.starting
            obstacle = wait.obstacle.reason if wait.obstacle else obstacle
    return {
        "began": record.arrived,
        "asked_for": record.model,
        "user": record.user or None,
        "candidates": len(attempts[-1].model.targets) if attempts else 0,
        "passed_over": record.passed_over,
        "waited_for": obstacle or None,
        "waiting_seconds": _seconds(queued),
        "loading_seconds": _seconds(loading),
        "predicted_seconds": _seconds(record.predicted) or None,
        "finish_reason": record.ending.finish_reason,
        "prompt_is_estimated": not any(map(_PROMPT, attempts)),
        "waits": waits,
        "attempts": described,
    } | _of_the_cache(record)


def _of_the_cache(record: Record) -> Json:
    last = record.attempts[-1] if record.attempts else None
    if last and last.progress and not (last.ended or last.has_output):
        return {"prompt_progress": {"read": last.progress[0], "total": last.progress[1]}}
    if last is None or (reread := record.reread) is None:
        return {}
    details = {
        "seconds": _seconds(reread.seconds),
        "is_same_conversation": reread.is_same_conversation,
        "change": reread.change and reread.change._asdict(),
        "engine": last.target.engine.name,
        "read_ahead": last.model.settings.read_ahead,
        "steady_prompt": last.model.settings.steady_prompt,
    }
    return {"reread_details": details}


def as_if_killed(record: Record, now: float) -> tuple[object, ...]:
    """The row that a running request leaves if Turnout dies. It is made often, so it is short."""
    last = record.attempts[-1] if record.attempts else None
    used = record.tokens_so_far()
    model = last.model.name if last else record.model
    backend = last.target.backend.name if last else NO_BACKEND
    kept = {
        "outcome": "error",
        "status": 500,
        "code": "turnout_killed",
        "error": "Turnout was killed while this request ran",
        "path": record.path[:_LONGEST_PATH],
        "model": model,
        "backend": backend,
        "client": record.client,
        "id": record.id,
        "began": record.arrived,
        "seconds": _seconds(now - record.arrived),
        "prompt_tokens": used.prompt,
        "prompt_is_estimated": True,
        "completion_tokens": used.completion,
    }
    return (now, record.id, record.client, model, backend, record.user, 1, 0, 1, *used, kept)


def for_the_disk(record: Record, fields: Json) -> Json:
    """A backend's words may quote a prompt or a reply, and so may a complaint about a request."""
    kept = details(record, fields["outcome"])
    kept |= fields
    kept["path"] = record.path[:_LONGEST_PATH]
    if "retried" in kept:
        kept["retried"] = _causes_of_retries(record)
    if error := record.error:
        kept["code"] = error.code
        if error.status not in (429, CANCELLED, 503) or error.code == "backend_refused":
            kept.pop("error", None)
    return kept
