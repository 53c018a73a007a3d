"""Completions, embeddings, rerank, audio and images. Their replies need no writer."""

import re

from proxy.apis.api import Api, Reading, Upload, check_types
from proxy.apis.openai.chat import GENERATION_FIELDS
from proxy.apis.openai.errors import error_body
from proxy.apis.openai.multipart import Form
from proxy.chat.request import Kind, Request
from proxy.config.capabilities import Capability
from proxy.core.errors import ApiError, bad_request


def _read_completion(upload: Upload) -> Reading:
    check_types(body := upload.json(), GENERATION_FIELDS)
    if not isinstance(body.get("prompt"), str | list):
        raise bad_request("`prompt` must be a string or an array", "prompt")
    return Request(Kind.COMPLETION, upload.path, body), None


def _read_plain(upload: Upload) -> Reading:
    check_types(body := upload.json(), {"model": str, "dimensions": int})
    body.pop("stream", None)
    if (dimensions := body.get("dimensions")) is not None:
        if dimensions < 1:
            raise bad_request("`dimensions` must be at least 1", "dimensions")
        body["dimensions"] = int(dimensions)
    needs = (Capability.EMBEDDING,) * upload.path.endswith("embeddings")
    return Request(Kind.PLAIN, upload.path, body, needs=needs), None


def _read_media(upload: Upload) -> Reading:
    # The path goes upstream, so it must not be able to climb out of its folder.
    if not re.fullmatch(r"(/[\w-]+)+", upload.path, re.ASCII):
        raise ApiError(404, "not_found", "there is no such audio or image route")
    content_type = upload.headers.get("content-type", "")
    if content_type.lower().startswith("multipart/form-data"):
        form = Form(content_type, upload.content)
        return Request(Kind.MEDIA, upload.path, form.fields, form.content_type, form.encode), None
    check_types(body := upload.json(), {"model": str})
    return Request(Kind.MEDIA, upload.path, body), None


COMPLETIONS = Api(_read_completion, error_body)
PLAIN = Api(_read_plain, error_body)
MEDIA = Api(_read_media, error_body)
