"""What an engine's error means, in any of their shapes and wordings."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum

from proxy.core import jsonio
from proxy.core.errors import CANCELLED, CANCELLED_CODE
from proxy.core.jsonio import Json, as_object, positive_int
from proxy.upstream.client import OutOfDescriptors, Unreachable, Unreadable
from proxy.upstream.peer import PEER_ERRORS, BadAnswer


class Cause(StrEnum):
    """Why an attempt failed. The values are the `reason` label of `retries_total`."""

    # The mistake is the client's, and no other backend would take the request either.
    MISTAKE = "bad_request"
    OVERFLOW = "overflow"
    POOL_FULL = "shared_context"
    LOADING = "loading"
    # The server is well but will not, because it is busy, or the key or the route is wrong.
    DECLINED = "declined"
    ERROR = "error"  # The server reported a fault, which the request may have caused.
    UNPARSED = "unparsed"  # The server could not read its own model's output.
    LOST_GPU = "lost_gpu"  # The server will fail every request until it is started again.
    UNREACHABLE = "connect"
    BROKEN = "broken"
    TIMEOUT = "timeout"
    NO_DESCRIPTORS = "descriptors"  # Turnout itself has run out of them.


@dataclass(frozen=True, slots=True)
class Failure:
    cause: Cause
    message: str
    status: int | None = None
    prompt_tokens: int | None = None
    window: int | None = None
    while_serving_others: bool = False  # The server was therefore busy, and not stuck.
    code: str = ""  # Only another Turnout's errors have one that this Turnout can pass on.


class Failed(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


def broken(message: str) -> Failed:
    return Failed(Failure(Cause.BROKEN, message))


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


_OVERFLOW = _any_of(
    "exceed_context_size_error",
    "context_length_exceeded",
    "exceeds the available context size",
    "exceeds the context (?:length|window)",
    "maximum context length",
    "context length is only",
    "longer than the maximum model length",
    "longer than the (?:model's )?context length",
    "cannot be greater than max_model_len",
    "exceeds the maximum allowed length",
    "max_completion_tokens is too large",
    r"context length of only \d|Reached context length of \d",
    r"n_keep\W+\d+\W*>= n_ctx",
    r"greater than max_seq_len",
)
_WINDOW = _any_of(
    r"(?:context length|model length)(?: is only| is| of only| of)? \(?(\d+)",
    r"max_model_len=(?:max_total_tokens=)?(\d+)",
    r"(?:allowed length \(|context size (?:\(|of )|max_seq_len |>= n_ctx\W+)(\d+)",
    r"supports at most (\d+)",
)
# vLLM's "N input tokens" is left out, since it can be just one more than the limit.
_PROMPT_TOKENS = _any_of(
    r"(?<!\d)(\d+) (?:tokens from the input messages|in the messages|in your prompt)",
    r"(?:request|input|input length) \((\d+) tokens\)",
    r"(?:Prompt length |prompt is too long: |keep the first |n_keep\W+)(\d+)",
)
# llama.cpp and llama-cpp-python give these the status 500.
_MISTAKE = _any_of(
    r"^\d+ validation errors?:",
    r"surrogates not allowed",
    r"json\.exception\.(?:parse_error|type_error|out_of_range\.403)",
    r"failed to parse (?:tools|messages|tool call arguments|grammar)",
    r"(?:image|audio) input is not supported",
    "too large to process",
    "prefill is incompatible with enable_thinking",
    r"jinja exception|While executing \w+ at line \d+",
    # Ollama gives these the status 500.
    "^(?:system message must be at the beginning|no user query found)",
    "invalid (?:url|base64|image)",
    "failed to (?:load|download) image",
)
# These are matched from the start, since a message can go on to quote a prompt or an output.
_UNPARSED = _any_of(
    "Failed to parse (?:input at pos|reasoning content)",
    "The model produced output that does not match",
    "Invalid diff: ",
    "Unexpected empty grammar stack",
    "error parsing tool call",
    "(?:failed to parse XML: )?XML syntax error",
    "expected element type <",
    "unexpected tokens remaining in message header",
    r"Unexpected token \d+ while expecting start token",
    "channel marker present but no channel value",
    r"Malformed \w+ tool call",
)
_LOST_GPU = _any_of(
    r"(?:[\w:() ]{0,60} )?vk::[\w:]+ Error(?:DeviceLost|OutOfDeviceMemory)",
    r"Compute error\.?$",
    r"(?:[\w:() ]{0,60}: )?(?:CUDA|HIP|ROCm) error: (?!out of memory)",
    "EngineCore encountered an issue",
    "Background loop (?:has errored already|is stopped)",
)
_ANOTHER_MAY_TAKE_IT = ("unsupported_parameter", "model_not_capable")
# An error in a stream has no status, so each code has its usual one.
_TURNOUTS_CODES = {
    **dict.fromkeys(("invalid_request", "backend_refused", *_ANOTHER_MAY_TAKE_IT), 400),
    "backend_not_found": 404,
    **dict.fromkeys(("not_hosted", "not_unloaded"), 409),
    "queue_full": 429,
    CANCELLED_CODE: CANCELLED,
    "backend_failed": 502,
    **dict.fromkeys(("no_backend", "shutting_down"), 503),
    "backend_timeout": 504,
    "loop_detected": 508,
}
_DECLINING = (401, 403, 404, 405, 408, 429, 501, 503)
_NOT_FOR_THIS_MODEL = ("Infill is not supported", "This server does not support embeddings")
# This is more than is shown, so that a key is hidden before the text is cut.
_LONGEST_MESSAGE = 10_000


def _number(pattern: re.Pattern[str], text: str) -> int | None:
    match = pattern.search(text)
    return int(match[match.lastindex or 0]) if match else None


def failure_from(error: Exception, otherwise: str) -> Failure:
    if isinstance(error, Failed):
        return error.failure
    if isinstance(error, BadAnswer) and error.status != 200:
        return failure_from_response(error.status, error.body)
    if isinstance(error, OutOfDescriptors):
        return Failure(Cause.NO_DESCRIPTORS, str(error))
    if isinstance(error, Unreachable):
        return Failure(Cause.UNREACHABLE, str(error))
    return Failure(Cause.BROKEN, str(error) if isinstance(error, Unreadable) else otherwise)


@contextmanager
def failures_of_side_call(task: str) -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise Failed(Failure(Cause.TIMEOUT, f"it took too long to {task}")) from None
    except PEER_ERRORS as error:
        raise Failed(failure_from(error, f"it failed to {task}")) from None


def failure_from_response(status: int, body: bytes) -> Failure:
    if payload := jsonio.object_or_none(body):
        return failure_from_payload(payload, status)
    text = body[:_LONGEST_MESSAGE].decode(errors="replace").strip()
    message = "an HTML page" if text.startswith("<") else text
    return _classify(status, message or "no message", {})


def failure_from_payload(payload: Json, status: int | None = None) -> Failure:
    """An error body, or an error frame inside a 200, whose own code stands for the status."""
    error = as_object(payload.get("error")) or payload
    message = error.get("message") or error.get("error") or error.get("detail") or error
    code = positive_int(error.get("code")) or _TURNOUTS_CODES.get(_code_of_a_turnout(error), 0)
    status = status or (code if 400 <= code < 600 else 500)
    text = message if isinstance(message, str) else jsonio.dumps(message).decode()
    return _classify(status, text[:_LONGEST_MESSAGE], error)


def _code_of_a_turnout(error: Json) -> str:
    code = error.get("code")
    is_ours = "request_id" in error and isinstance(code, str) and code in _TURNOUTS_CODES
    return str(code) if is_ours else ""


def _classify(status: int, message: str, error: Json) -> Failure:
    if _UNPARSED.match(message):
        return Failure(Cause.UNPARSED, message, max(status, 500))
    if _OVERFLOW.search(f"{error.get('type')} {error.get('code')} {message}"):
        tokens = positive_int(error.get("n_prompt_tokens")) or _number(_PROMPT_TOKENS, message)
        window = positive_int(error.get("n_ctx")) or _number(_WINDOW, message)
        return Failure(Cause.OVERFLOW, message, status, tokens, window)
    if code := _code_of_a_turnout(error):
        # Another Turnout is well even when one of its servers is not.
        is_mistake = status < 500 and status not in _DECLINING and code not in _ANOTHER_MAY_TAKE_IT
        return Failure(Cause.MISTAKE if is_mistake else Cause.DECLINED, message, status, code=code)
    if "Context size has been exceeded" in message:
        cause = Cause.POOL_FULL
    elif status == 503 and "loading" in message.lower():
        cause = Cause.LOADING
    elif status == 501 and message.startswith(_NOT_FOR_THIS_MODEL):
        cause = Cause.DECLINED
        status = 400
    elif status == 500 and _MISTAKE.search(message):
        cause = Cause.MISTAKE
        status = 400
    elif status >= 500 and _LOST_GPU.match(message):
        cause = Cause.LOST_GPU
    elif status in _DECLINING:
        cause = Cause.DECLINED
    else:
        cause = Cause.MISTAKE if 400 <= status < 500 else Cause.ERROR
    return Failure(cause, message, status)
