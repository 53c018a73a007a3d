"""Replies that Turnout gives by itself."""

from starlette.requests import Request
from starlette.responses import Response

from proxy import jsonio
from proxy.api.inference import request_id
from proxy.relay.channel import JSON


def reply(request: Request, body: bytes, status: int = 200) -> Response:
    return Response(body, status, {"x-request-id": request_id(request.headers)}, JSON)


def json_reply(request: Request, value: object, status: int = 200) -> Response:
    return reply(request, jsonio.dumps(value), status)
