"""What an API is made of, and the checks that every reader shares."""

from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple

from proxy.apis.limit_headers import as_openai
from proxy.chat.events import Writer
from proxy.chat.request import Request
from proxy.config.schema import ANONYMOUS, Limits
from proxy.core import jsonio
from proxy.core.errors import ApiError, bad_request
from proxy.core.jsonio import Json
from proxy.upstream.sse import EVENT_STREAM
from proxy.usage.quotas import QuotaStatus

_USUAL_MESSAGES = Limits().messages
_CONTAINERS_A_MESSAGE = 10
_VALUES_A_MESSAGE = 50
_KINDS: dict[type, str] = {
    str: "a string",
    bool: "true or false",
    int: "a whole number",
    list: "an array",
    dict: "an object",
}


class Upload(NamedTuple):
    path: str
    headers: Mapping[str, str]
    content: bytes
    limits: Limits
    client: str = ANONYMOUS

    def json(self) -> Json:
        messages = max(self.limits.messages, _USUAL_MESSAGES)
        containers = messages * _CONTAINERS_A_MESSAGE
        values = messages * _VALUES_A_MESSAGE
        if jsonio.has_more_than(self.content, containers, values):
            raise bad_request(
                f"the body has more than {containers} objects and arrays, or {values} values; "
                "send fewer, or raise limits.messages"
            )
        try:
            body = jsonio.loads(self.content)
        except ValueError as error:
            raise bad_request(f"the body is not valid JSON: {error}") from None
        if not isinstance(body, dict):
            raise bad_request("the body must be a JSON object")
        if jsonio.is_too_deep(body):
            raise bad_request(f"the body is nested more than {jsonio.MAX_DEPTH} levels deep")
        return body


# The function makes a writer from the model's name and the reasoning field. A chat needs one.
Reading = tuple[Request, Callable[[str, str], Writer] | None]


class Api(NamedTuple):
    read: Callable[[Upload], Reading]  # It raises an ApiError that names the field at fault.
    error_body: Callable[[ApiError], bytes]
    # Only a route that counts the prompt has this.
    write_count: Callable[[int], bytes] | None = None
    stream_type: str = EVENT_STREAM
    # It picks out bodies that are slow to read although they are small.
    is_slow_to_read: Callable[[bytes], bool] | None = None
    limit_headers: Callable[[QuotaStatus, int], dict[str, str]] = as_openai
    # This is awaited before the end of each reply is sent.
    before_the_end: Callable[[], Awaitable[None]] | None = None


def _is_whole_float(value: object, kind: type) -> bool:
    return kind is int and type(value) is float and value.is_integer()


def check_types(holder: Json, kinds: Mapping[str, type], where: str = "") -> None:
    """Each of these fields may be absent or null."""
    for name in holder.keys() & kinds.keys():
        value = holder[name]
        kind = kinds[name]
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
