"""A simulated model server on a real socket."""

import asyncio
import contextlib
import re
from collections import deque
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq

from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from proxy.core import jsonio
from proxy.core.jsonio import Json, as_object
from proxy.simulator.dialects import DIALECTS
from proxy.simulator.model import Script, generate, render, tokenize
from proxy.simulator.replies import SimulatedReply
from proxy.simulator.side_routes import side_answer
from proxy.web.server import HttpServer, bind

_REMEMBERED_REQUESTS = 500


@dataclass
class Received:
    path: str
    headers: dict[str, str]
    content: bytes
    query: dict[str, str]

    @property
    def body(self) -> Json:
        return jsonio.object_or_none(self.content) or {}


def _json(status: int, value: Json | str) -> Response:
    if isinstance(value, str):
        return PlainTextResponse(value, status)
    return Response(jsonio.dumps(value), status, media_type="application/json")


def _invalid_for_python(received: Received) -> str | None:
    if not re.fullmatch(r"(?:[0-9a-f]-?){32}", received.headers.get("x-request-id", "0" * 32)):
        return "its request id is not a UUID"
    if as_object(received.body.get("response_format")).get("type") == "json_schema":
        fault = {"loc": ("body", "response_format", "type")}
        return f"1 validation error:\n  {fault}: Input should be 'text' or 'json_object'"
    return None


@dataclass
class SimulatedServer:
    """Imitates one engine over real sockets, and keeps the requests that it was sent."""

    engine: str = "llamacpp"
    models: list[str] = field(default_factory=lambda: ["sim"])
    script: Script | Callable[[Json], Script] = field(default_factory=Script)
    template: Callable[[Json], str] = render
    window: int = 32768
    slots: int = 4
    api_key: str | None = None
    loading: bool = False
    asleep: bool = False
    shared_pool: bool = False
    keeps_last_prompt: bool = False
    others_waiting: int = 0
    kv_used: float = 0.0
    vram: int = 0  # of each model that Ollama has loaded
    unloaded: set[str] = field(default_factory=set)
    is_router: bool = False  # llama.cpp's, with `window` and `slots` for each model
    can_sleep: bool = True  # when it is told to, as vLLM or SGLang
    on_sleep: Callable[[bool], None] | None = None
    seed: int = 1
    host: str = "127.0.0.1"
    port: int = 0

    def __post_init__(self) -> None:
        self.dialect = DIALECTS[self.engine]
        self.gate = asyncio.Event()
        # Requests for work under /v1, and all the rest.
        self.requests: deque[Received] = deque(maxlen=_REMEMBERED_REQUESTS)
        self.side_requests: deque[Received] = deque(maxlen=_REMEMBERED_REQUESTS)
        # ASGI apps that answer in its place: the next requests for work, and given paths.
        self.next_replies: deque[ASGIApp] = deque()
        self.replaced_routes: dict[str, ASGIApp] = {}
        self.misuses: list[str] = []  # what would have crashed or hung the real engine
        self.vocabulary: dict[str, int] = {}
        self._working: set[int] = set()
        self.most_active = self._pool_used = 0
        self._last_prompt: list[str] = []
        self._running: contextlib.AsyncExitStack | None = None

    @property
    def active(self) -> int:
        return len(self._working)

    @property
    def url(self) -> str:
        return self._server.url

    async def start(self) -> None:
        """After a stop, it comes back on the same port."""
        listener = bind(self.host, self.port)
        self.port = listener.getsockname()[1]
        self._server = HttpServer(self, listener)
        self._running = contextlib.AsyncExitStack()
        await self._running.enter_async_context(self._server.running())

    async def stop(self) -> None:
        """As if killed: every connection is cut."""
        if running := self._running:
            self._running = None
            self._server.abort()
            await running.aclose()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator["SimulatedServer"]:
        await self.start()
        try:
            yield self
        finally:
            await self.stop()

    async def cut_connection(self, scope: Scope) -> None:
        """Reset this request's socket, and wait to be cancelled for it."""
        self._server.abort_connection(scope["client"])
        await asyncio.Event().wait()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            content = await request.body()
        except ClientDisconnect:
            return
        received = Received(
            scope["path"], dict(request.headers), content, dict(request.query_params)
        )
        is_work = scope["method"] == "POST" and received.path.startswith("/v1/")

        async def answer() -> None:
            # Its answer is chosen before anyone who sees it here can change the settings.
            (self.requests if is_work else self.side_requests).append(received)
            if is_work:
                self._working.add(id(received))
            self.most_active = max(self.most_active, self.active)
            await self._answer(received, is_work, scope, send)
            # It goes at once, or the next request could be counted beside it.
            self._working.discard(id(received))

        answering = asyncio.create_task(answer())
        leaving = asyncio.ensure_future(receive())
        try:
            await asyncio.wait((answering, leaving), return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            self._working.discard(id(received))
            answering.cancel()
            leaving.cancel()

    async def _answer(self, received: Received, is_work: bool, scope: Scope, send: Send) -> None:
        async def never() -> Json:
            await asyncio.Event().wait()
            return {}

        with contextlib.ExitStack() as held:
            app = self.replaced_routes.get(received.path) or self._refusal(received)
            if app is None and not is_work:
                app = _json(*side_answer(self, received.path, received.query | received.body))
            if app is None and self.next_replies:
                app = self.next_replies.popleft()
            await (app or await self._work(received, scope, held))(scope, never, send)

    def _refusal(self, received: Received) -> Response | None:
        if self.loading:
            return _json(503, self.dialect.error(503, "Loading model", "unavailable_error"))
        is_open = self.engine == "llamacpp" and received.path in ("/health", "/v1/models")
        authorised = received.headers.get("authorization") == f"Bearer {self.api_key}"
        if self.api_key and not is_open and not authorised:
            return _json(401, self.dialect.error(401, "Invalid API Key", "authentication_error"))
        if self.engine == "llamacpp-python" and (message := _invalid_for_python(received)):
            return _json(500, self.dialect.error(500, message))
        return None

    async def _work(self, received: Received, scope: Scope, held: contextlib.ExitStack) -> Response:
        if self.asleep and self.engine in ("vllm", "sglang"):
            self.misuses.append("it was given work while it slept")
            return _json(500, self.dialect.error(500, "asleep", "server_error"))
        body = received.body
        self.asleep = False
        takes_any = self.dialect.serves_any_name and not self.is_router
        model = self.models[0] if takes_any else body.get("model")
        if body and model not in self.models and f"{model}:latest" not in self.models:
            return _json(
                404, self.dialect.error(404, f"model '{model}' not found", "not_found_error")
            )
        if self.is_router:
            self.unloaded.discard(str(model))
        if received.path.endswith("/completions"):
            return await self._complete(body, str(model), scope, held)
        if received.path == "/v1/audio/speech":
            return Response(
                b"RIFF\x00\xff" + str(body.get("input")).encode(), media_type="audio/wav"
            )
        usage = {"prompt_tokens": 3, "total_tokens": 3}
        vector = {"object": "embedding", "index": 0, "embedding": [0.25, -0.5]}
        answers: dict[str, Json] = {
            "/v1/embeddings": {"object": "list", "model": model, "data": [vector], "usage": usage},
            "/v1/rerank": {"model": model, "results": [{"index": 0, "relevance_score": 1}]},
        }
        return _json(200, answers.get(received.path, {"text": "simulated", "data": []}))

    async def _complete(
        self, body: Json, model: str, scope: Scope, held: contextlib.ExitStack
    ) -> Response:
        dialect = self.dialect
        prompt = len(tokenize(self.template(body)))
        limits = (body.get(name) for name in dialect.limit_fields)
        limit = next((n for n in limits if n is not None and n >= 0), None)
        is_over = dialect.needs(prompt, limit) > self.window
        if is_over and (refusal := dialect.overflow(prompt, limit or 0, self.window)):
            if self.engine == "llamacpp-python" and body.get("stream"):
                await self.cut_connection(scope)
            return _json(400, refusal)
        if self.shared_pool and self._pool_used + prompt > self.window:
            return _json(500, dialect.error(500, "Context size has been exceeded.", "server_error"))
        self._use_pool(prompt)
        held.callback(self._use_pool, -prompt)
        *_, last = messages = body.get("messages", [{}])
        continues = dialect.continues_unasked or body.get("continue_final_message")
        prefill = last if last.get("role") == "assistant" and continues else {}
        if prefill and self.engine == "llamacpp" and messages[-2]["role"] == "assistant":
            return _json(
                400, dialect.error(400, "Cannot have 2 or more assistant messages at the end")
            )
        closed = prefill.get("content") or body.get("continue_final_message") == "content"
        script = self.script(body) if callable(self.script) else self.script
        if self.engine != "ollama":  # Ollama runs past its window.
            limit = min(self.window - prompt, self.window if limit is None else limit)
        thinks = "messages" in body and dialect.thinks(body) and not closed
        generation = generate(script, thinks=thinks, prefill=prefill, limit=limit)

        async def before_token(position: int) -> None:
            if position == script.pause_at:
                await self.gate.wait()
            if position == script.die_at:
                await self.cut_connection(scope)
            if script.seconds_per_token:
                await asyncio.sleep(script.seconds_per_token)

        seen = min(prompt, self.window)
        reply = SimulatedReply(
            dialect, body, model, seen, self.read_prompt(body), generation, prefill, before_token
        )
        if body.get("stream"):
            return StreamingResponse(reply.stream(), media_type="text/event-stream")
        return _json(200, await reply.whole())

    def read_prompt(self, body: Json) -> int:
        """Returns how many of its tokens were cached."""
        if not self.keeps_last_prompt:
            return 0
        earlier = self._last_prompt
        self._last_prompt = tokenize(self.template(body))
        return sum(takewhile(bool, map(eq, earlier, self._last_prompt[:-1])))

    def _use_pool(self, tokens: int) -> None:
        self._pool_used += tokens
