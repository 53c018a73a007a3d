"""Who a client says that it is asking for. Nothing checks it, so it serves only for usage."""

from collections.abc import Mapping
from urllib.parse import unquote_to_bytes

from proxy.chat.request import Request
from proxy.core.jsonio import as_object, well_formed

_HEADERS = ("x-openwebui-user-email", "x-openwebui-user-name", "x-openwebui-user-id")
_LONGEST = 128


def user_in_headers(headers: Mapping[str, str]) -> str:
    for name in _HEADERS:
        if text := headers.get(name):
            return _tidy(unquote_to_bytes(text.encode("latin-1")).decode(errors="replace"))
    return ""


def user_in_body(request: Request) -> str:
    user = request.body.get("user") or request.body.get("safety_identifier") or request.user
    if user is None:
        return ""
    user = as_object(user).get("email") or user  # Open WebUI gives its pipelines an object
    return _tidy(str(user)) if type(user) in (str, int) else ""


def _tidy(text: str) -> str:
    return well_formed(text[:_LONGEST]).replace("\0", "\ufffd").strip()
