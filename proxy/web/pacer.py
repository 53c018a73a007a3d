"""A burst of requests begins a few at a time, so that running streams go on between them."""

import asyncio
from collections import deque

_STARTS_IN_A_TURN = 32  # So many begin in each turn of the event loop.


class Pacer:
    """Owns the requests that have arrived and have yet to begin. They begin in order."""

    def __init__(self) -> None:
        self._begun = 0  # This counts those of the present turn.
        self._waiting: deque[asyncio.Future[None]] = deque()

    async def take_a_turn(self) -> None:
        loop = asyncio.get_running_loop()
        if not self._begun:
            loop.call_soon(self._next_turn)
        if self._begun < _STARTS_IN_A_TURN:
            self._begun += 1
        else:
            self._waiting.append(turn := loop.create_future())
            await turn

    def _next_turn(self) -> None:
        self._begun = min(len(self._waiting), _STARTS_IN_A_TURN)
        for _ in range(self._begun):
            if not (turn := self._waiting.popleft()).cancelled():
                turn.set_result(None)
        if self._begun:
            asyncio.get_running_loop().call_soon(self._next_turn)
