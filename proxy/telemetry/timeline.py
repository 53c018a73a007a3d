"""One request's story in words, for the page and the command alike. It is made from its JSON."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from proxy.chat.stops import Stop
from proxy.config.repair_names import DESCRIPTIONS
from proxy.core.jsonio import Json
from proxy.engines.failures import Cause
from proxy.telemetry.cache_notes import notes_on_the_cache

_ACTIVITIES = {
    "arrival": "receiving the request",
    "room": "waiting for another model or program to make room",
    "count": "counting the prompt's tokens",
    "wait": "waiting",
    "wake": "waking a machine",
    "load": "loading the model",
    "prompt": "reading the prompt",
    "thinking": "thinking",
    "answer": "writing the answer",
    "reply": "reading the prompt and writing the reply",
    "failure": "attempts that failed",
}
_STEPS = {"follow_up": "Asking again for the answer: ", "resume": "Going on after the break: "}
_PURPOSES = {
    "budget": "Asking for the answer, after the thinking budget: ",
    "invalid_call": "Asking again for a valid call: ",
    "required_call": "Asking again for the required call: ",
}
_CALL_FAULTS = {
    "invalid_call": "A tool call did not match its schema, or could not be read.",
    "required_call": "A tool call was required, and the model made none.",
}
_RESCUES = {
    "follow_up": "The model wrote only reasoning, so Turnout asked it again for the answer.",
    "promote": "The model wrote only reasoning, so Turnout made that the answer.",
    "tool_call": "The model left a tool call in its reasoning, and Turnout took it out.",
    "keep": "The reply has no answer. Raise the output limit, or set a thinking budget.",
}
_FINISHES = {
    "stop": "The model finished by itself.",
    "length": "The reply was cut off by the output limit or the window.",
    "tool_calls": "The model finished by calling a tool.",
}
FAILURES: dict[str, str] = {
    Cause.MISTAKE: "it found a mistake in the request",
    Cause.OVERFLOW: "the prompt was too long for it",
    Cause.POOL_FULL: "the window that its slots share was full",
    Cause.LOADING: "it was still loading its model",
    Cause.DECLINED: "it turned the request down",
    Cause.ERROR: "it reported an error",
    Cause.UNPARSED: "it could not read what its model wrote",
    Cause.LOST_GPU: "it had lost its GPU",
    Cause.UNREACHABLE: "it could not be reached",
    Cause.BROKEN: "its reply broke off",
    Cause.TIMEOUT: "it took too long",
    Cause.NO_DESCRIPTORS: "Turnout could open no more connections",
    Stop.WINDOW: "it first needed a longer window",
}
_NOTICEABLE = 0.01
_WORTH_TELLING = 0.1
_BESIDE_A_LOAD = 0.3  # About this many seconds go on deciding where a server starts.


class Span(NamedTuple):
    began: float
    ended: float
    kind: str
    text: str


def _waits(request: Json) -> Iterator[Span]:
    waits = request["waits"]
    now = request["seconds"]
    first = min((each["began"] for each in (*waits, *request["attempts"])), default=now)
    yield Span(0, first, "arrival", "Receiving and admitting the request")
    for wait in waits:
        ended = now if wait["ended"] is None else wait["ended"]
        yield from _parts_of(wait, ended, found_none=request["status"] == 503 and wait is waits[-1])


def _parts_of(wait: Json, ended: float, *, found_none: bool) -> Iterator[Span]:
    """First comes room on a card, then the load, and then a slot."""
    began = wait["began"]
    loading = wait["loading_seconds"]
    if obstacle := wait["waited_for"]:
        awaited = wait["awaited"]
        text = f"Waiting for {awaited}" if awaited else f"Waiting for room: {obstacle}"
        yield Span(began, began := min(max(wait["obstructed_until"], began), ended), "room", text)
    loaded = min(began + loading, ended)
    if loading and ended - loaded < _BESIDE_A_LOAD:
        loaded = ended
    sleeper = wait.get("sleeper")
    text = f"Waiting for {sleeper} to wake" if sleeper else "Waiting for a server to load its model"
    yield Span(began, loaded, "wake" if sleeper else "load", text)
    if wait["waiting_seconds"] < _NOTICEABLE:
        yield Span(loaded, ended, "count", "Counting the prompt's tokens")
    elif found_none:
        yield Span(loaded, ended, "wait", "Waiting for a backend that could serve it")
    else:
        yield Span(loaded, ended, "wait", "Waiting in the queue for a slot")


def _speed(tokens: float, seconds: float) -> str:
    return f", {tokens / seconds:,.0f} a second" if tokens > 1 and seconds >= _NOTICEABLE else ""


def _work(attempt: Json, now: float) -> Iterator[Span]:
    why = _PURPOSES.get(attempt.get("purpose", "")) or _STEPS.get(attempt["step"], "")
    who = why + attempt["backend"]
    began = attempt["began"]
    ended = now if attempt["ended"] is None else attempt["ended"]
    if (waiting := attempt.get("waiting_seconds", 0)) >= _NOTICEABLE:
        yield Span(began, began := began + waiting, "wait", f"{who} has it wait its turn")
    if loading := attempt["loading_seconds"]:
        yield Span(began, began := began + loading, "load", f"{who} loads the model")
    first = attempt["first_token"]
    answer = attempt["first_answer"]
    if failure := attempt["has_failed"] and attempt["outcome"]:
        after = f" after {attempt['completion_tokens']:,} tokens" if first is not None else ""
        yield Span(
            began, ended, "failure", f"{who} failed{after}: {FAILURES.get(failure, failure)}"
        )
        return
    if first is None and (writing := attempt["timings"].get("predicted_ms")):
        first = answer = min(max(ended - writing / 1000, began), ended)
    tokens = attempt["completion_tokens"]
    if first is None:
        written = f" of {tokens:,} tokens" if tokens else ""
        yield Span(began, ended, "reply", f"{who} reads the prompt and writes the reply{written}")
        return
    yield Span(began, first, "prompt", f"{who} reads the prompt")
    total = f" ({tokens:,} tokens in all{_speed(tokens, ended - first)})"
    if answer is None or answer > first:
        until = ended if answer is None else answer
        yield Span(first, until, "thinking", f"{who} thinks{total * (answer is None)}")
    if answer is not None:
        yield Span(answer, ended, "answer", f"{who} writes{total}")


def _where_the_time_went(spans: list[Span], seconds: float) -> Iterator[str]:
    spent = defaultdict[str, float](float)
    for span in spans:
        spent[span.kind] += span.ended - span.began
    if len(spent) > 1 and seconds >= _WORTH_TELLING:
        kind = max(spent, key=spent.__getitem__)
        share = f"{spent[kind]:.2f} s of {seconds:.2f} s"
        yield f"The largest part of its time, {share}, went on {_ACTIVITIES[kind]}."


def _why_there(request: Json) -> Iterator[str]:
    backend = request["backend"]
    asked = request["asked_for"]
    if asked != request["model"]:
        yield f"It asked for {asked}, which could not serve, and fell back to {request['model']}."
    if request["candidates"] == 1 and backend != request["model"] and not request.get("waiting"):
        yield f"{backend} is the only backend of {request['model']}."
    if request["status"] != 503:  # The error of a 503 lists these itself.
        reasons = request.get("waiting") or request["passed_over"]
        verb = "was passed over" if request["attempts"] else "could not take it"
        verb = "cannot take it yet" if request.get("waiting") else verb
        tried = {each["backend"] for each in request["attempts"]}  # Their bars tell of those.
        by_reason = defaultdict[str, list[str]](list)
        for name, reason in reasons.items():
            if name not in tried or request.get("waiting"):
                by_reason[reason].append(name)
        for reason, (name, *others) in by_reason.items():
            yield f"{name} {verb}{f', like {len(others)} more' * bool(others)}: {reason}."
    if predicted := request["predicted_seconds"]:
        yield f"It was predicted to take {predicted:.2f} s on {backend}."


def _follow_ups(request: Json) -> Iterator[str]:
    if "follow_ups" not in request:
        return
    purposes = request["follow_ups"].split(",")
    for purpose, fault in _CALL_FAULTS.items():
        if purpose in request.get("repaired", "").split(","):
            yield f"{fault} Turnout asked again, and the client got the new call."
        elif purpose in purposes and request["finish_reason"]:
            yield f"{fault} Asking again did not help, so the client got the first reply."
    tokens = request.get("follow_up_tokens", 0)
    seconds = request.get("follow_up_seconds", 0)
    requests = "1 more request" if len(purposes) == 1 else f"{len(purposes)} more requests"
    yield f"Asking again took {requests}, {tokens:,} output tokens and {seconds:.2f} s."


def _what_happened(request: Json) -> Iterator[str]:
    if prompt := request.get("prompt_tokens"):
        cached = request.get("cached_tokens")
        share = f"{cached:,} of them were cached" if cached else "none was reported as cached"
        if request["prompt_is_estimated"]:
            yield f"Its prompt has roughly {prompt:,} tokens; the server did not report a count."
        else:
            yield f"Its prompt has {prompt:,} tokens, and {share}."
    yield from notes_on_the_cache(request)
    if thought := request.get("reasoning_tokens"):
        yield f"{thought:,} of its {request['completion_tokens']:,} output tokens were thinking."
    if retried := request.get("retried"):
        yield f"It was tried again after a failure ({_in_words(retried)})."
    for repair in filter(None, request.get("repaired", "").split(",")):
        yield f"Turnout made the repair `{repair}`. {DESCRIPTIONS.get(repair, '')}".rstrip()
    for field, words in (
        ("clamped_to", "Its output limit was lowered to {:,} tokens, to fit the window or a cap."),
        ("dropped_messages", "{:,} old messages were dropped to fit the window."),
        ("omitted", "These were left out in translation: {}."),
        ("over_budget", "The thinking budget ran out, so the thought was ended there."),
        ("looped", "The model kept repeating itself, so Turnout stopped it."),
    ):
        if value := request.get(field):
            yield words.format(value)
    if any(each["stopped"] == "derailed" for each in request["attempts"]):
        yield "After its thought was cut, the model wrote no proper answer, so that was withheld."
    if request.get("over_budget") and request.get("empty_reply") == "keep":
        yield "Asking for the answer after that did not work, so the reply has none."
    elif rescue := _RESCUES.get(request.get("empty_reply", "")):
        yield rescue
    yield from _follow_ups(request)
    if (reason := request["finish_reason"]) and not _ended_in_a_loop(request):
        yield _FINISHES.get(reason, f"The server gave the finish reason '{reason}'.")


def _in_words(retried: str) -> str:
    """A running or stored request has only the code of each failure."""
    failures = (each.rpartition(": ") for each in retried.split("; "))
    return "; ".join(name + colon + FAILURES.get(why, why) for name, colon, why in failures)


def _ended_in_a_loop(request: Json) -> bool:
    """The client is then told `length`, though no limit was reached."""
    return any(each["stopped"] == Stop.LOOP for each in request["attempts"][-1:])


def _ending(request: Json) -> Iterator[str]:
    if request.get("code") == "client_left":
        yield "The client closed the connection before the reply had ended."
    elif error := request.get("error"):
        yield f"It ended with status {request['status']}: {error}"
    elif code := request.get("code"):
        yield (
            f"It ended with status {request['status']} and the code `{code}`. The message could "
            "quote the prompt, so only the log has it."
        )


def story_of(request: Json) -> Json:
    seconds = request["seconds"]
    spans = [span for span in _waits(request) if span.ended - span.began >= _NOTICEABLE]
    spans += (span for attempt in request["attempts"] for span in _work(attempt, seconds))
    spans.sort(key=lambda span: span[:2])
    notes = [*_ending(request), *_where_the_time_went(spans, seconds), *_why_there(request)]
    notes += _what_happened(request)
    timeline = [
        s._asdict() | {"began": round(s.began, 3), "ended": round(s.ended, 3)} for s in spans
    ]
    return {"timeline": timeline, "notes": notes}
