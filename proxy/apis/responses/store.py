"""Responses that clients may come back to, in memory. Readers call it from threads too.

A response is a list of pieces, which are the items of its conversation and its own fields. Each
piece is held once, however many responses have it.
"""

import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

# What Python takes to keep track of each.
_BYTES_A_PIECE, _BYTES_A_REFERENCE, _BYTES_A_RESPONSE = 150, 8, 2000


@dataclass(slots=True)
class Stored:
    """Every piece is JSON."""

    conversation: tuple[bytes, ...]  # its output included
    output: dict[str, bytes]  # by each item's id
    fields: dict[str, bytes]  # all but the output
    last_used: float = 0.0

    def pieces(self) -> Iterator[bytes]:
        yield from self.conversation
        yield from self.fields.values()

    @property
    def overhead(self) -> int:
        return _BYTES_A_RESPONSE + _BYTES_A_REFERENCE * len(self.conversation)


class _Shelf:
    """One client's."""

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
        self._shelves: dict[str, _Shelf] = {}
        self._lock = threading.Lock()
        self.most_bytes, self.most_seconds = 0, 0.0

    @property
    def size(self) -> int:
        return sum(shelf.size for shelf in self._shelves.values())

    def put(self, client: str, identity: str, response: Stored) -> bool:
        """False if it is too large, and then nothing else has to go for it."""
        alone = sum(len(piece) + _BYTES_A_PIECE for piece in response.pieces())
        if alone + response.overhead > self.most_bytes:
            return False
        with self._lock:
            response.last_used = self._now()
            (own := self._shelves.setdefault(client, _Shelf())).add(identity, response)
            self._make_room(sparing=own)
        return True

    async def until_kept(self) -> None:
        """Returns once what the calling task has put can be asked for."""

    def get(self, client: str, identity: str) -> Stored | None:
        with self._lock:
            return self._used(client, identity)

    def item(self, client: str, identity: str) -> bytes | None:
        holder = self.get(client, self.holder_of(client, identity) or "")
        return holder.output[identity] if holder else None

    def holder_of(self, client: str, item: str) -> str | None:
        shelf = self._shelves.get(client)
        return shelf.holder_of_item.get(item) if shelf else None

    def delete(self, client: str, identity: str) -> bool:
        with self._lock:
            if is_there := self._used(client, identity) is not None:
                self._shelves[client].remove(identity)
            return is_there

    def tidy(self) -> None:
        """Drop what has expired, or is over a limit that was lowered."""
        with self._lock:
            for shelf in self._shelves.values():
                while shelf.responses and self._has_expired(next(iter(shelf.responses.values()))):
                    shelf.remove_oldest()
            self._make_room()
            self._shelves = {name: each for name, each in self._shelves.items() if each.responses}

    def _used(self, client: str, identity: str) -> Stored | None:
        shelf = self._shelves.get(client)
        response = shelf.responses.get(identity) if shelf else None
        if shelf is None or response is None or self._has_expired(response):
            return None
        response.last_used = self._now()
        shelf.responses.move_to_end(identity)
        return response

    def _has_expired(self, response: Stored) -> bool:
        return self._now() - response.last_used >= self.most_seconds

    def _make_room(self, sparing: _Shelf | None = None) -> None:
        """At the cost of whoever holds the most, so that no client can push out another's."""
        while self.size > self.most_bytes:
            others = (s for s in self._shelves.values() if len(s.responses) > (s is sparing))
            max(others, key=lambda shelf: shelf.size).remove_oldest()
