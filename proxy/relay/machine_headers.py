"""The headers by which two Turnouts share the work on one request."""

import re
from functools import lru_cache
from hashlib import sha256

from proxy.chat.wishes import HEADER, Wishes
from proxy.config.repair_names import ALL_REPAIRS
from proxy.fleet.catalog import Target
from proxy.relay.draft import Draft
from proxy.relay.record import Attempt, Record

_TIMING = re.compile(rb"(queue|load);dur=(\d{1,9})")
_PASSED_ON = ("x-turnout-repaired", "x-turnout-context")


def _digest(*parts: str) -> str:
    return sha256(ascii(parts).encode()).hexdigest()[:16]


@lru_cache(maxsize=256)
def _written(scope: str, caller: tuple[str, str], **wishes: object) -> str:
    named = {"cache_scope": scope and _digest(scope), "caller": _digest(*caller)}
    return Wishes.model_validate(wishes | named).model_dump_json(exclude_defaults=True)


def asked_of_a_machine(draft: Draft, target: Target) -> str:
    """Returns header lines. The machine's own settings hold wherever this Turnout has none."""
    request = draft.request
    terms = draft.terms
    reasoning = terms.reasoning
    thinking = terms.thinking_on(target)
    wishes = _written(
        request.cache_scope,
        (request.client, request.program),
        budget_tokens=thinking.budget and min(thinking.budget, 1 << 30),
        budget_seconds=thinking.seconds,
        on_empty=None if reasoning.on_empty == "auto" else reasoning.on_empty,
        repairs_off=ALL_REPAIRS - terms.repairs,
        keeps_loops=terms.keeps_loops,
        resumes=draft.partial is not None,
    )
    lines = f"{HEADER}: {wishes}\r\n"
    if "mode" in reasoning.model_fields_set:
        # These two change what is rescued. The others only change how the thought is shown.
        mode = reasoning.mode if reasoning.mode in ("raw", "content") else "separate"
        lines += f"x-turnout-reasoning: {mode}\r\n"
    return lines


def tell_the_front(record: Record, headers: dict[str, str]) -> None:
    """A wait here must not be taken for the engine's speed."""
    attempt = record.attempts[-1]
    queued = record.queued + attempt.delayed
    loading = record.waited - record.queued + attempt.waking
    headers["server-timing"] = f"queue;dur={queued * 1000:.0f}, load;dur={abs(loading) * 1000:.0f}"


def heed_the_machine(told: dict[bytes, bytes], attempt: Attempt, headers: dict[str, str]) -> None:
    timings = dict(_TIMING.findall(told.get(b"server-timing", b"")))
    attempt.queued = int(timings.get(b"queue", 0)) / 1000
    attempt.waking = int(timings.get(b"load", 0)) / 1000
    attempt.delayed += attempt.queued + attempt.waking
    for name in _PASSED_ON:
        if value := told.get(name.encode()):
            separator = "; " if name == "x-turnout-context" else ", "
            headers[name] = separator.join(
                filter(None, (headers.get(name), value.decode("latin-1")))
            )
