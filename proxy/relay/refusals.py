"""The errors that a client gets when no backend takes its request, or the last one fails."""

from collections.abc import Iterable, Mapping

from proxy.core.descriptors import SHORTAGE
from proxy.core.errors import CANCELLED, ApiError
from proxy.engines.failures import Cause
from proxy.fleet.catalog import Model
from proxy.relay.record import Attempt
from proxy.scheduling.claim import Refusal, RefusalCause

_RETRY_AFTER = 5
_PASSED_ON = (CANCELLED, 503, 504, 508)
COMES_BACK = (
    "it would send the request back to where it came from, since the Turnouts list each other"
)


def loop_detected() -> ApiError:
    message = "this request has already passed through this Turnout, since Turnouts list each other"
    return ApiError(508, "loop_detected", f"{message}. Take the model off one of them")


def error_for(attempt: Attempt) -> ApiError:
    backend = attempt.target.backend.name
    failure = attempt.failure
    if failure is None:
        message = f"backend {backend} is being given a longer window. Try again shortly"
        return ApiError(503, "no_backend", message, retry_after=_RETRY_AFTER)
    if failure.cause is Cause.NO_DESCRIPTORS:
        return ApiError(503, "out_of_descriptors", SHORTAGE, retry_after=_RETRY_AFTER)
    if failure.cause is Cause.TIMEOUT:
        return ApiError(504, "backend_timeout", f"backend {backend} timed out: {failure.message}")
    status = failure.status or 502
    is_its_lack = status == 400 and failure.cause is Cause.DECLINED
    if failure.code and (status in _PASSED_ON or is_its_lack):
        wait = _RETRY_AFTER if status == 503 else None
        message = f"backend {backend} says: {failure.message}"
        return ApiError(status, failure.code, message, retry_after=wait)
    if status < 500:
        message = f"backend {backend} refused the request: {failure.message}"
        wait = _RETRY_AFTER if status == 429 else None
        return ApiError(status, "backend_refused", message, retry_after=wait)
    return ApiError(502, "backend_failed", f"backend {backend} failed: {failure.message}")


def _listed(reasons: Mapping[str, str]) -> str:
    return "; ".join(f"{name}: {why}" for name, why in reasons.items())


def no_backend(model: Model, reasons: Iterable[Mapping[str, str]]) -> ApiError:
    files = ", ".join(entry.backend for entry in model.settings.backends if not model.targets)
    otherwise = f"the folders have no usable {files}" if files else "none of them lists it"
    why = "; ".join(filter(None, map(_listed, reasons))) or otherwise
    message = f"no backend can serve model {model.name} now ({why})"
    return ApiError(503, "no_backend", message, retry_after=_RETRY_AFTER)


def raise_if_too_busy(refusal: Refusal) -> None:
    """A request that has only met a queue is not passed on to a fallback."""
    claim = refusal.claim
    if refusal.cause is RefusalCause.QUEUE_FULL:
        problem = "the queue is full"
    elif refusal.cause is RefusalCause.TIMED_OUT:
        problem = f"no slot came free within {claim.catalog.config.timeouts.queue:g} s"
    else:
        return
    message = f"{problem} for model {claim.model.name} ({_listed(refusal.reasons)})"
    raise ApiError(429, "queue_full", f"{message}. Try again shortly", retry_after=_RETRY_AFTER)
