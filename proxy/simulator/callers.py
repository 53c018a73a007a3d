"""Simulated clients, which give the demo's page something to show."""

import asyncio
import contextlib
import itertools
from collections.abc import Awaitable, Callable

import httpx

from proxy.core.jsonio import Json

KEYS = {"agent": "agent-key", "editor": "editor-key", "chat": "chat-key"}
_TURNS_OF_A_TASK = 12


class Callers:
    def __init__(self, http: httpx.AsyncClient, url: str) -> None:
        self._http = http
        self._url = f"{url}/v1/chat/completions"

    async def run(self) -> None:
        await asyncio.gather(
            _every(2, self._agent), _every(25, self._editor), _every(9, self._chat)
        )

    async def _ask(self, client: str, model: str, *turns: str) -> None:
        roles = itertools.cycle(("user", "assistant"))
        messages: list[Json] = [{"role": next(roles), "content": text} for text in turns]
        body = {"model": model, "messages": messages, "stream": True}
        with contextlib.suppress(httpx.HTTPError):
            await self._http.post(self._url, json=body, headers={"x-api-key": KEYS[client]})

    async def _agent(self, number: int) -> None:
        """Its conversation grows, so most of each prompt is cached."""
        task, turn = divmod(number, _TURNS_OF_A_TASK)
        later = ["Paris.", "Check that once more. " * 30] * turn
        await self._ask("agent", "demo", f"Task {task}. " + "Find the capital. " * 300, *later)

    async def _editor(self, number: int) -> None:
        """It sends more requests than there are slots, for two models that share a card."""
        question = "How do I reverse a list?"
        await asyncio.gather(*(self._ask("editor", "coder", question) for _ in range(3)))
        if number % 2:
            await self._ask("editor", "writer", question)

    async def _chat(self, number: int) -> None:
        """Now and then, it sends a prompt that is too long."""
        await self._ask("chat", "demo", "What is the capital? " * (1 if number % 4 else 7000))


async def _every(seconds: float, work: Callable[[int], Awaitable[None]]) -> None:
    for number in itertools.count():
        await work(number)
        await asyncio.sleep(seconds)
