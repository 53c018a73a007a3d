"""The latest turn of each conversation, on the servers whose caches are saved at a stop."""

import time

from proxy.caching.turn import Turn
from proxy.fleet.backend import Backend

MOST_TURNS = 16
_LONGEST_PAUSE = 3600.0
_FEWEST_TOKENS = 256  # A shorter prompt is read about as soon as it is restored.


class RecentTurns:
    """Owns those turns. llama.cpp fetches a conversation from main memory only for its prompt."""

    def __init__(self) -> None:
        self._turns: dict[Backend, dict[object, tuple[Turn, float]]] = {}

    def add(self, turn: Turn) -> None:
        backend = turn.target.backend
        if not backend.settings.saves_cache or turn.held_tokens < _FEWEST_TOKENS:
            return
        prefixes = turn.request.prefixes
        key = turn.request.client, prefixes.conversation, prefixes.opening
        turns = self._turns.setdefault(backend, {})
        turns.pop(key, None)
        turns[key] = turn, time.monotonic()
        if len(turns) > MOST_TURNS:
            del turns[next(iter(turns))]

    def forget_old_ones(self) -> None:
        since = time.monotonic() - _LONGEST_PAUSE
        self._turns = {
            backend: {key: each for key, each in turns.items() if each[1] > since}
            for backend, turns in self._turns.items()
            if not backend.removed
        }

    def on(self, backend: Backend) -> list[Turn]:
        """The latest comes first."""
        return [turn for turn, _ in reversed(self._turns.get(backend, {}).values())]
