"""One model on one backend, reached through the admin routes of a Turnout."""

import time
from dataclasses import dataclass
from typing import NamedTuple

import httpx

from proxy.chat.history import REASONING_FIELDS
from proxy.core import jsonio
from proxy.core.jsonio import Json, as_object, objects_in


class NoReply(Exception):
    """The message is Turnout's or the server's."""


class Unavailable(NoReply):
    """It was busy, slow or away, which says nothing of what the model can do."""


class ProbeReply(NamedTuple):
    """One whole reply."""

    content: str
    reasoning_field: str | None
    calls: list[Json]  # the function of each
    finish: str | None
    usage: Json
    repairs: list[str]
    seconds: float


@dataclass(frozen=True)
class Subject:
    http: httpx.AsyncClient
    model: str
    backend: str

    async def ask(
        self, messages: list[Json], reasoning: str, limit: int, **fields: object
    ) -> ProbeReply:
        """`reasoning` is a value of the header x-turnout-reasoning. Raises NoReply."""
        body = {"messages": messages, "max_tokens": limit, "temperature": 0, **fields}
        began = time.monotonic()
        response = await self._post("playground", body, {"x-turnout-reasoning": reasoning})
        reply = jsonio.loads(response.content)
        choice = next(iter(objects_in(reply.get("choices"))), {})
        message = as_object(choice.get("message"))
        return ProbeReply(
            str(message.get("content") or ""),
            next((name for name in REASONING_FIELDS if message.get(name)), None),
            [as_object(call.get("function")) for call in objects_in(message.get("tool_calls"))],
            choice.get("finish_reason"),
            as_object(reply.get("usage")),
            response.headers.get_list("x-turnout-repaired", split_commas=True),
            time.monotonic() - began,
        )

    async def makes_embeddings(self) -> bool:
        try:
            await self._post("playground/embeddings", {"input": "river"})
        except NoReply:
            return False
        return True

    async def facts(self) -> Json:
        """What Turnout knows of it by now."""
        facts = jsonio.loads((await self._call("GET", "models/-", {"name": self.model})).content)
        own = next((each for each in facts["backends"] if each["name"] == self.backend), None)
        if own is None:
            raise NoReply(f"backend {self.backend} no longer serves it")
        return {**own, "allowed_repairs": facts["allowed_repairs"]}

    async def _post(self, path: str, body: Json, headers: Json | None = None) -> httpx.Response:
        body = {"model": self.model, "backend": self.backend, **body}
        return await self._call("POST", path, {}, jsonio.dumps(body), headers)

    async def _call(
        self, method: str, path: str, query: Json, content: bytes = b"", headers: Json | None = None
    ) -> httpx.Response:
        try:
            response = await self.http.request(
                method, f"/admin/{path}", params=query, content=content, headers=headers
            )
        except httpx.HTTPError as error:
            raise Unavailable(
                f"Turnout stopped answering ({error or type(error).__name__})"
            ) from None
        answer = jsonio.object_or_none(response.content)
        if answer is None or response.is_error or answer.get("error"):
            message = as_object(as_object(answer).get("error")).get("message")
            kind = Unavailable if response.status_code in (429, 503, 504) else NoReply
            raise kind(message or f"HTTP {response.status_code}")
        return response
