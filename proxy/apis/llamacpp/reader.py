"""Requests for llama.cpp's own routes. Their replies need no writer."""

from proxy.apis.api import Api, Reading, Upload, check_types
from proxy.apis.openai.chat import GENERATION_FIELDS
from proxy.apis.openai.errors import error_fields
from proxy.chat.request import Kind, Request
from proxy.config.capabilities import Capability
from proxy.core import jsonio
from proxy.core.errors import ApiError

_NEEDS = (Capability.LLAMACPP_ROUTES,)


def error_body(error: ApiError) -> bytes:
    return jsonio.dumps({"error": error_fields(error) | {"code": error.status}})


def _read_generation(upload: Upload) -> Reading:
    check_types(body := upload.json(), GENERATION_FIELDS)
    return Request(Kind.COMPLETION, upload.path, body, needs=_NEEDS), None


def _read_lookup(upload: Upload) -> Reading:
    check_types(body := upload.json(), {"model": str})
    body.pop("stream", None)
    return Request(Kind.LOOKUP, upload.path, body, needs=_NEEDS), None


GENERATION = Api(_read_generation, error_body)
LOOKUP = Api(_read_lookup, error_body)
