"""Stored responses that every replica can reach. The one that made a response also keeps it."""

import asyncio
import hashlib
from collections import deque
from typing import Any

from proxy.apis.responses.store import ResponseStore, Stored
from proxy.cluster.exchange import Exchange
from proxy.core import jsonio
from proxy.core.log import Hints
from proxy.core.tasks import spawn

_MOST_UNTOLD_DELETIONS = 10_000


def _outline(response: Stored) -> bytes:
    """Lists a response's pieces by their hashes, and says which part each of them is."""
    hashes = [hashlib.sha256(piece).hexdigest()[:24] for piece in response.pieces()]
    first = len(response.conversation) - len(response.output)
    items = {item: first + n for n, item in enumerate(response.output)}
    return jsonio.dumps({"pieces": hashes, "items": items, "fields": list(response.fields)})


def _rebuilt(outline: bytes, *pieces: bytes) -> Stored:
    parts = jsonio.loads(outline)
    count = len(pieces) - len(parts["fields"])
    output = {item: pieces[position] for item, position in parts["items"].items()}
    return Stored(pieces[:count], output, dict(zip(parts["fields"], pieces[count:], strict=True)))


class ClusterResponses(ResponseStore):
    """`get`, `item`, `delete` and `tidy` block."""

    def __init__(self, exchange: Exchange, hints: Hints) -> None:
        super().__init__()
        self._exchange = exchange
        self._hints = hints
        self._script = exchange.valkey.script("responses", blocks=True)
        self._writes: dict[asyncio.Task[object], asyncio.Task[None]] = {}  # by the request's task
        self._untold_deletions = deque[tuple[str, str]](maxlen=_MOST_UNTOLD_DELETIONS)

    def put(self, client: str, identity: str, response: Stored) -> bool:
        if (fits := super().put(client, identity, response)) and self._exchange.is_joined:
            request = asyncio.current_task()
            assert request is not None
            writing = asyncio.to_thread(self._write, client, identity, response)
            self._writes[request] = spawn("sharing a response", writing)
            self._writes[request].add_done_callback(lambda _: self._writes.pop(request, None))
        return fits

    async def until_kept(self) -> None:
        if (request := asyncio.current_task()) in self._writes:
            await asyncio.wait([self._writes[request]])

    def get(self, client: str, identity: str) -> Stored | None:
        if own := super().get(client, identity):
            if not self._call("touch", client, identity):
                return own
            super().delete(client, identity)
            return None
        found = self._call("get", client, identity) if identity.startswith("resp_") else None
        return _rebuilt(*found) if found and all(found) else None

    def item(self, client: str, identity: str) -> bytes | None:
        if holder := self.holder_of(client, identity):
            return own.output[identity] if (own := self.get(client, holder)) else None
        found: bytes | None = self._call("item", client, identity)
        return found

    def delete(self, client: str, identity: str) -> bool:
        is_own = self.get(client, identity) is not None and super().delete(client, identity)
        was_shared = self._call("delete", client, identity, int(is_own))
        if is_own and not was_shared:
            self._untold_deletions.append((client, identity))
        return bool(was_shared) or is_own

    def tidy(self) -> None:
        super().tidy()
        untold = self._untold_deletions
        while untold and self._call("delete", *untold[0], 1) is not None:
            untold.popleft()
        self._call("tidy", "", "")

    def _write(self, client: str, identity: str, response: Stored) -> None:
        self._call("put", client, identity, _outline(response), *response.pieces())

    def _call(self, action: str, client: str, identity: str, *rest: object) -> Any:
        if not self._exchange.is_joined or not identity.isascii():
            return None
        lifetime = max(int(self.most_seconds * 1000), 1)
        try:
            return self._script(action, client, identity, lifetime, self.most_bytes, *rest)
        except self._exchange.valkey.faults as error:
            self._hints.give(f"a stored response could not be shared through Valkey: {error}")
            return None
