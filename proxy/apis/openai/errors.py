"""Errors in OpenAI's shape."""

from proxy.core import jsonio
from proxy.core.errors import ApiError
from proxy.core.jsonio import Json

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error_fields(error: ApiError) -> Json:
    kind = _TYPES.get(
        error.status, "invalid_request_error" if error.status < 500 else "server_error"
    )
    return {
        "message": error.public_message,
        "type": kind,
        "param": error.public_param,
        "code": error.code,
        "request_id": error.request_id,
    }


def error_body(error: ApiError) -> bytes:
    return jsonio.dumps({"error": error_fields(error)})
