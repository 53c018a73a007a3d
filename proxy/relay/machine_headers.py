"""The headers by which two Turnouts share the work on one request."""

import math
import re
from functools import lru_cache
from hashlib import sha256

from proxy.chat.wishes import WISHES_HEADER, Wishes, owner_of
from proxy.config.repair_names import ALL_REPAIRS
from proxy.fleet.catalog import Target
from proxy.relay.draft import Draft
from proxy.relay.record import Attempt, Record

_TIMING = "server-timing"
_PARTS = ("queue", "load", "prepare")
_PART = re.compile(r"(\w+);dur=(\d{1,9})")
_PASSED_ON = {"x-turnout-repaired": ", ", "x-turnout-context": "; "}


def _digest(*parts: str) -> str:
    return sha256(ascii(parts).encode()).hexdigest()[:16]


@lru_cache(maxsize=256)
def _written(scope: str, client: str, program: str, **wishes: object) -> str:
    named = {"client": _digest(client), "program": _digest(client, program)}
    named["cache_scope"] = scope and _digest(scope)
    return Wishes.model_validate(wishes | named).model_dump_json(exclude_defaults=True)


def asked_of_a_machine(draft: Draft, target: Target) -> str:
    """Returns header lines. The thought comes apart from the answer, so that it can be resumed."""
    request = draft.request
    terms = draft.terms
    thinking = terms.thinking_on(target)
    mode = terms.mode_on(target)
    # A thought that is shown as content is the answer, so nothing is empty.
    on_empty = "keep" if mode == "content" else terms.reasoning.on_empty
    wishes = _written(
        request.cache_scope,
        owner_of(request.client, request.wishes),
        request.program,
        budget_tokens=thinking.budget and min(thinking.budget, 1 << 30),
        budget_seconds=thinking.seconds,
        on_empty=None if on_empty == "auto" else on_empty,
        repairs_off=ALL_REPAIRS - terms.repairs,
        keeps_loops=terms.keeps_loops,
        keep_alive=-1 if request.keep_alive == math.inf else request.keep_alive,
        resumes=draft.partial is not None,
    )
    fetched_as = "raw" if mode == "raw" else "separate"
    return f"{WISHES_HEADER}: {wishes}\r\nx-turnout-reasoning: {fetched_as}\r\n"


def _timing(*seconds: float) -> str:
    parts = zip(_PARTS, seconds, strict=True)
    return ", ".join(f"{name};dur={max(each, 0) * 1000:.0f}" for name, each in parts)


def _seconds_in(timing: str) -> list[float]:
    told = dict(_PART.findall(timing))
    return [int(told.get(name, 0)) / 1000 for name in _PARTS]


def tell_the_front(record: Record, headers: dict[str, str]) -> None:
    """A wait here must not be taken for the engine's speed."""
    attempt = record.attempts[-1]
    loading = record.waited - record.queued + attempt.waking
    headers[_TIMING] = _timing(record.queued, loading, attempt.delayed)


def heed_the_machine(told: dict[bytes, bytes], attempt: Attempt, headers: dict[str, str]) -> None:
    there = _seconds_in(told.get(_TIMING.encode(), b"").decode("latin-1"))
    attempt.queued, attempt.waking, _ = there
    attempt.delayed += sum(there)
    if _TIMING in headers:  # This Turnout has a front of its own.
        headers[_TIMING] = _timing(*map(float.__add__, _seconds_in(headers[_TIMING]), there))
    for name, separator in _PASSED_ON.items():
        if value := told.get(name.encode(), b"").decode("latin-1"):
            headers[name] = separator.join(filter(None, (headers.get(name), value)))
