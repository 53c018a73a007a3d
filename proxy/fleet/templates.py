"""What is known of the templates of one backend's models, and the side calls that find it out."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from proxy.chat.history import rewrite_history
from proxy.chat.templates.examination import Refused, examine
from proxy.chat.templates.facts import UNKNOWN_TEMPLATE, Template
from proxy.chat.thinking import OFF, Thinking
from proxy.config.model_settings import ReasoningSettings
from proxy.core.jsonio import Json
from proxy.core.log import logger
from proxy.core.tasks import spawn, timeout_unless_busy, wait_at_most
from proxy.engines.base import Engine, ModelFacts, Partial
from proxy.engines.failures import Cause, failure_from_response
from proxy.upstream.peer import PEER_ERRORS, BadAnswer, Peer

ModelKey = tuple[str, str]  # its name upstream, and its fingerprint

_RENDER_TIMEOUT = 2.0
# A request waits this long for a whole examination that keeps making progress.
_LONGEST_WAIT = 15.0
_FIRST_PAUSE = 2.0
_LONGEST_PAUSE = 600.0
_NO_SUCH_ROUTE = (200, 404, 405, 501)  # With 200, the answer held no prompt.
_AS_SENT = ReasoningSettings()


class _NoLongerWanted(Exception):
    """No request holds the model any more, and a rendering could load it again."""


@dataclass
class EngineRenderer:
    """The engine's side of one examination."""

    engine: Engine
    peer: Peer
    model: str
    facts: ModelFacts
    # It applies to the first call, if the request has yet to wake the model.
    loading_timeout: float
    may_ask: Callable[[], bool] = lambda: True

    def __post_init__(self) -> None:
        self._timeout = _RENDER_TIMEOUT if self.facts.loaded else self.loading_timeout

    async def prompt(self, body: Json, thinking: bool | None = None) -> str:
        messages = rewrite_history(body["messages"], _AS_SENT, self.engine.history_field)
        body = {**body, "model": self.model, "messages": messages}
        if thinking is False:
            self.engine.apply_thinking(body, OFF, self.facts)
        elif thinking:
            body["chat_template_kwargs"] = {"enable_thinking": True, "thinking": True}
        return await self._rendered(body, tries=2)

    async def at_effort(self, body: Json, level: str) -> str:
        body = {**body, "reasoning_effort": level}
        self.engine.apply_thinking(body, Thinking(effort=level), self.facts)
        return await self.prompt(body)

    async def _rendered(self, body: Json, tries: int) -> str:
        if not self.may_ask():
            raise _NoLongerWanted
        try:
            async with timeout_unless_busy(self._timeout):
                prompt = await self.engine.render(self.peer, body)
        except BadAnswer as error:
            failure = failure_from_response(error.status, error.body)
            if error.status not in (400, 422, 500) or failure.cause is Cause.LOST_GPU:
                raise
            if failure.cause is Cause.ERROR and tries > 1:  # It may be no fault of the request's.
                return await self._rendered(body, tries - 1)
            raise Refused(failure.message) from None
        self._timeout = _RENDER_TIMEOUT
        return prompt

    async def continued(self, body: Json, thought: str) -> str | None:
        if not self.engine.continues_thinking:
            return None
        return await self.prompt(self.engine.continuation(body, Partial(thought, "")))


@dataclass
class Replies:
    """What a model's replies have shown, which no rendering does."""

    splits_reasoning: bool = False  # Its server sends the thinking in a field.
    begins_in_thought: bool = False  # This counts only where the template is not examined.

    def note(self, had_reasoning_field: bool, thought_was_opened: bool | None) -> None:
        self.splits_reasoning |= had_reasoning_field
        if thought_was_opened is not None:
            self.begins_in_thought = thought_was_opened


@dataclass
class _Entry:
    template: Template = UNKNOWN_TEMPLATE
    examination: asyncio.Task[None] | None = None
    failures: int = 0
    due: float = 0.0  # It is examined at this time, on the monotonic clock.
    replies: Replies = field(default_factory=Replies)


class Templates:
    """Owns the facts of each model's template, and the examinations that are under way.

    A template is examined when a request has been given its model, so that nothing is woken or
    loaded for the examination's sake. Until that has succeeded, the template counts as unknown.
    """

    def __init__(self, on_discovery: Callable[[], None]) -> None:
        self._on_discovery = on_discovery
        self._entries: dict[ModelKey, _Entry] = defaultdict(_Entry)

    def of(self, model: ModelKey) -> Template:
        entry = self._entries.get(model)
        return entry.template if entry else UNKNOWN_TEMPLATE

    def replies_of(self, model: ModelKey) -> Replies:
        return self._entries[model].replies

    def is_due(self, model: ModelKey) -> bool:
        """Whether `examine` would start an examination, or wait for one."""
        entry = self._entries[model]
        return entry.examination is not None or entry.due <= time.monotonic()

    async def examine(self, model: ModelKey, renderer: EngineRenderer) -> None:
        """Waits for a first examination. After a failure, the next ones run in the background."""
        entry = self._entries[model]
        if entry.examination is None and entry.due <= time.monotonic():
            purpose = f"examining the template of {renderer.model}"
            entry.examination = spawn(purpose, self._run(entry, renderer))
        if entry.examination and not entry.failures:
            loading = 0 if renderer.facts.loaded else renderer.loading_timeout
            await wait_at_most(_LONGEST_WAIT + loading, asyncio.wait([entry.examination]))

    async def _run(self, entry: _Entry, renderer: EngineRenderer) -> None:
        entry.due = math.inf
        try:
            entry.template = await examine(renderer)
            self._on_discovery()
        except _NoLongerWanted:
            entry.due = 0.0
        except (Refused, TimeoutError, *PEER_ERRORS) as error:
            logger.debug("the template of %s could not be examined: %r", renderer.model, error)
            if not (isinstance(error, BadAnswer) and error.status in _NO_SUCH_ROUTE):
                pause = _FIRST_PAUSE * 2 ** min(entry.failures, 10)
                entry.due = time.monotonic() + min(pause, _LONGEST_PAUSE)
            entry.failures += 1
        finally:
            entry.examination = None

    def forget(self) -> None:
        entries = self._entries
        self._entries = defaultdict(_Entry)
        for entry in entries.values():
            if entry.examination:
                entry.examination.cancel()
        if entries:
            self._on_discovery()
