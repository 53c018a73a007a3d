"""Receiving a request's body within the limits, and the checks that every API shares."""

from collections.abc import Mapping

from proxy import jsonio
from proxy.config.schema import Config, Limits
from proxy.config.values import format_size
from proxy.errors import ApiError, bad_request
from proxy.jsonio import Json
from proxy.relay.channel import Channel

_USUAL_LIMITS = Limits()
_CONTAINERS_A_MESSAGE, _VALUES_A_MESSAGE = 10, 50
_KINDS: dict[type, str] = {
    str: "a string",
    bool: "true or false",
    int: "a whole number",
    list: "an array",
    dict: "an object",
}


def client_left() -> ApiError:
    return ApiError(499, "client_left", "the client went away")


async def receive_body(channel: Channel, headers: Mapping[str, str], config: Config) -> bytes:
    limit, patience = config.limits.body, config.timeouts.upload
    if headers.get("content-encoding", "identity").lower() != "identity":
        raise ApiError(415, "unsupported_encoding", "send the body without Content-Encoding")
    declared, size, parts = int(headers.get("content-length", 0)), 0, []
    try:
        with channel.deadline.after(patience):
            while max(declared, size) <= limit:
                message = await channel.receive()
                if message["type"] == "http.disconnect":
                    raise client_left()
                parts.append(message.get("body", b""))
                size += len(parts[-1])
                if not message.get("more_body") and size <= limit:
                    return b"".join(parts)
    except TimeoutError:
        problem = f"the body did not arrive within {patience:g} s (timeouts.upload)"
        raise ApiError(408, "request_timeout", problem) from None
    raise ApiError(413, "request_too_large", f"the body is over {format_size(limit)} (limits.body)")


def json_object(content: bytes, limits: Limits) -> Json:
    messages = max(limits.messages, _USUAL_LIMITS.messages)
    containers, values = messages * _CONTAINERS_A_MESSAGE, messages * _VALUES_A_MESSAGE
    if jsonio.has_more_than(content, containers, values):
        raise bad_request(
            f"the body has more than {containers} objects and arrays, or {values} values; "
            "send fewer, or raise limits.messages"
        )
    try:
        body = jsonio.loads(content)
    except ValueError as error:
        raise bad_request(f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise bad_request("the body must be a JSON object")
    if jsonio.is_too_deep(body):
        raise bad_request(f"the body is nested more than {jsonio.MAX_DEPTH} levels deep")
    return body


def _is_whole_float(value: object, kind: type) -> bool:
    return kind is int and type(value) is float and value.is_integer()


def check_types(holder: Json, kinds: Mapping[str, type], where: str = "") -> None:
    """Each of these fields may be absent or null."""
    for name in holder.keys() & kinds.keys():
        value, kind = holder[name], kinds[name]
        if type(value) is not kind and value is not None and not _is_whole_float(value, kind):
            raise bad_request(f"`{where}{name}` must be {_KINDS[kind]}", where + name)


def required_objects(body: Json, name: str, limit: int) -> list[Json]:
    items = body.get(name)
    if not isinstance(items, list) or not items:
        raise bad_request(f"`{name}` must be an array with at least one entry", name)
    if len(items) > limit:
        raise bad_request(f"`{name}` has more than {limit} entries (limits.messages)", name)
    for position, item in enumerate(items):
        if not isinstance(item, dict):
            raise bad_request(f"`{name}[{position}]` must be an object", f"{name}[{position}]")
    return items
