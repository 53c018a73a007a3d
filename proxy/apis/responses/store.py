"""Responses that clients may come back to, in memory. Readers call it from threads too.

A response is a list of pieces, which are the items of its conversation and its own fields. Each
piece is held once, however many responses have it.
"""

import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

# Python needs about this much to keep track of each piece.
_BYTES_A_PIECE = 150
_BYTES_A_REFERENCE = 8
_BYTES_A_RESPONSE = 2000


@dataclass(slots=True)
class Stored:
    """A stored response, in pieces that are each JSON."""

    conversation: tuple[bytes, ...]  # It includes the response's output.
    output: dict[str, bytes]  # by each item's id
    fields: dict[str, bytes]  # all but the output
    last_used: float = 0.0

    def pieces(self) -> Iterator[bytes]:
        yield from self.conversation
        yield from self.fields.values()

    @property
    def overhead(self) -> int:
        return _BYTES_A_RESPONSE + _BYTES_A_REFERENCE * len(self.conversation)


class _ClientResponses:
    """The responses that one client has stored."""

    def __init__(self) -> None:
        self.responses = OrderedDict[str, Stored]()  # the least recently used first
        self.holder_of_item: dict[str, str] = {}
        self.size = 0
        self._pieces: dict[bytes, bytes] = {}
        self._uses = Counter[bytes]()

    def add(self, identity: str, response: Stored) -> None:
        response.conversation = tuple(map(self._hold, response.conversation))
        response.fields = {name: self._hold(each) for name, each in response.fields.items()}
        response.output = {name: self._pieces[each] for name, each in response.output.items()}
        self.responses[identity] = response
        self.holder_of_item |= dict.fromkeys(response.output, identity)
        self.size += response.overhead

    def _hold(self, piece: bytes) -> bytes:
        if piece not in self._pieces:
            self._pieces[piece] = piece
            self.size += len(piece) + _BYTES_A_PIECE
        self._uses[piece] += 1
        return self._pieces[piece]

    def remove(self, identity: str) -> None:
        response = self.responses.pop(identity)
        self.size -= response.overhead
        for item in response.output:
            del self.holder_of_item[item]
        for piece in response.pieces():
            self._uses[piece] -= 1
            if not self._uses[piece]:
                del self._uses[piece], self._pieces[piece]
                self.size -= len(piece) + _BYTES_A_PIECE

    def remove_oldest(self) -> None:
        self.remove(next(iter(self.responses)))


class ResponseStore:
    def __init__(self, now: Callable[[], float] = time.monotonic) -> None:
        self._now = now
        self._by_client: dict[str, _ClientResponses] = {}
        self._lock = threading.Lock()
        self.most_bytes = 0
        self.most_seconds = 0.0

    @property
    def size(self) -> int:
        return sum(own.size for own in self._by_client.values())

    def put(self, client: str, identity: str, response: Stored) -> bool:
        """Returns False if the response is too large, in which case nothing is dropped for it."""
        alone = sum(len(piece) + _BYTES_A_PIECE for piece in response.pieces())
        if alone + response.overhead > self.most_bytes:
            return False
        with self._lock:
            response.last_used = self._now()
            (own := self._by_client.setdefault(client, _ClientResponses())).add(identity, response)
            self._make_room(sparing=own)
        return True

    async def until_kept(self) -> None:
        """Returns once the responses that the calling task has stored can be fetched."""

    def get(self, client: str, identity: str) -> Stored | None:
        with self._lock:
            return self._used(client, identity)

    def item(self, client: str, identity: str) -> bytes | None:
        holder = self.get(client, self.holder_of(client, identity) or "")
        return holder.output[identity] if holder else None

    def holder_of(self, client: str, item: str) -> str | None:
        own = self._by_client.get(client)
        return own.holder_of_item.get(item) if own else None

    def delete(self, client: str, identity: str) -> bool:
        with self._lock:
            if is_there := self._used(client, identity) is not None:
                self._by_client[client].remove(identity)
            return is_there

    def tidy(self) -> None:
        """Drop what has expired, or is over a limit that was lowered."""
        with self._lock:
            for own in self._by_client.values():
                while own.responses and self._has_expired(next(iter(own.responses.values()))):
                    own.remove_oldest()
            self._make_room()
            self._by_client = {
                name: each for name, each in self._by_client.items() if each.responses
            }

    def _used(self, client: str, identity: str) -> Stored | None:
        own = self._by_client.get(client)
        response = own.responses.get(identity) if own else None
        if own is None or response is None or self._has_expired(response):
            return None
        response.last_used = self._now()
        own.responses.move_to_end(identity)
        return response

    def _has_expired(self, response: Stored) -> bool:
        return self._now() - response.last_used >= self.most_seconds

    def _make_room(self, sparing: _ClientResponses | None = None) -> None:
        """Whoever holds the most loses a response, so that no client pushes out another's."""
        while self.size > self.most_bytes:
            others = (s for s in self._by_client.values() if len(s.responses) > (s is sparing))
            max(others, key=lambda own: own.size).remove_oldest()
