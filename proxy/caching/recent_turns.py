"""The latest turn of each conversation, on the servers whose caches are saved at a stop."""

import time
from typing import NamedTuple

from proxy.caching.turn import Turn
from proxy.chat.media import sources_in
from proxy.fleet.backend import Backend

MOST_TURNS = 16  # So many are saved of one server.
_MOST_BYTES = 32 << 20  # This limit is for all servers together.
_OVERHEAD = 64 << 10
_LONGEST_PAUSE = 3600.0
_FEWEST_TOKENS = 256  # A shorter prompt is read about as soon as it is restored.


class _Kept(NamedTuple):
    turn: Turn
    size: int
    until: float


class RecentTurns:
    """Owns those turns. llama.cpp fetches a conversation from main memory only for its prompt."""

    def __init__(self) -> None:
        self._kept: dict[object, _Kept] = {}  # The oldest comes first.

    def add(self, turn: Turn) -> None:
        backend = turn.target.backend
        request = turn.request
        if not backend.settings.saves_cache or turn.held_tokens < _FEWEST_TOKENS or turn.has_links:
            return
        key = backend, request.client, request.prefixes.conversation, request.prefixes.opening
        self._kept.pop(key, None)
        size = request.prefixes.size + sum(map(len, sources_in(request.body["messages"])))
        if size < _MOST_BYTES // 2:
            self._kept[key] = _Kept(turn, size + _OVERHEAD, time.monotonic() + _LONGEST_PAUSE)
        excess = sum(each.size for each in self._kept.values()) - _MOST_BYTES
        while excess > 0:
            excess -= self._kept.pop(next(iter(self._kept))).size

    def forget_old_ones(self) -> None:
        now = time.monotonic()
        self._kept = {key: each for key, each in self._kept.items() if each.until > now}

    def on(self, backend: Backend) -> list[Turn]:
        """The latest comes first."""
        turns = (each.turn for each in reversed(self._kept.values()))
        return [each for each in turns if each.target.backend is backend][:MOST_TURNS]
