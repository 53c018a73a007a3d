"""One request's use of the stored responses: what it goes on from, and what it leaves there."""

from collections.abc import Iterator

from proxy.apis.api import Upload
from proxy.apis.fields import Fields
from proxy.apis.responses.store import ResponseStore, Stored
from proxy.core import jsonio
from proxy.core.errors import ApiError
from proxy.core.jsonio import Json

_LONGEST_ID_SHOWN = 80
_WHY_GONE = "It may have expired, been deleted, been made with another key, or predate a restart."


def _not_found(what: str, identity: str) -> str:
    return f"{what} with id '{identity[:_LONGEST_ID_SHOWN]}' not found. {_WHY_GONE}"


def no_such_response(identity: str) -> ApiError:
    return ApiError(404, "not_found", _not_found("Response", identity))


def as_json(response: Stored) -> bytes:
    fields = [b'"%b":%b' % (name.encode(), each) for name, each in response.fields.items()]
    return b'{%b,"output":[%b]}' % (b",".join(fields), b",".join(response.output.values()))


def _is_a_reference(item: Fields) -> bool:
    kind = item.optional("type", str)
    return kind == "item_reference" or (not kind and item.values.keys() - {"type"} == {"id"})


class Conversation:
    def __init__(self, store: ResponseStore, upload: Upload, request: Fields) -> None:
        self._store = store
        self._client = upload.client
        self._limits = upload.limits
        self._request = request
        self.is_kept = request.optional("store", bool) is not False and store.most_bytes > 0
        self._pieces: list[bytes] = []
        self._size = len(upload.content)

    def items(self, own: list[Fields]) -> Iterator[Fields]:
        """Yields the items of the whole conversation, from its first turn on."""
        earlier: tuple[bytes, ...] = ()
        if identity := self._request.optional("previous_response_id", str):
            if (previous := self._store.get(self._client, identity)) is None:
                message = _not_found("Previous response", identity)
                raise ApiError(
                    400, "previous_response_not_found", message, param="previous_response_id"
                )
            earlier = previous.conversation
        if len(earlier) + len(own) > self._limits.messages:
            raise self._too_long(f"{self._limits.messages} items (limits.messages)")
        yield from map(self._recalled, earlier)
        for item in own:
            if _is_a_reference(item):
                yield self._recalled(self._referred_to(item))
            else:
                self._pieces += [jsonio.dumps(item.values)] if self.is_kept else []
                yield item

    def _referred_to(self, item: Fields) -> bytes:
        identity = item.required("id", str)
        if (piece := self._store.item(self._client, identity)) is None:
            raise ApiError(404, "not_found", _not_found("Item", identity), param="input")
        return piece

    def _recalled(self, piece: bytes) -> Fields:
        self._size += len(piece)
        if self._size > self._limits.body:
            raise self._too_long(f"{self._limits.body} bytes (limits.body)")
        self._pieces.append(piece)
        return Fields(jsonio.loads(piece))

    def _too_long(self, limit: str) -> ApiError:
        return self._request.complaint("input", f"has more than {limit}, with its stored turns")

    def forget_earlier_items(self) -> None:
        """The output of this response now stands for all earlier items."""
        self._pieces = []

    def keep(self, response: Json) -> bool:
        if not self.is_kept:
            return False
        output = {item["id"]: jsonio.dumps(item) for item in response["output"]}
        fields = {name: jsonio.dumps(each) for name, each in response.items() if name != "output"}
        stored = Stored((*self._pieces, *output.values()), output, fields)
        return self._store.put(self._client, response["id"], stored)
