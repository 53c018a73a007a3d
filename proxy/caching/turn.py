"""A chat that has been answered, and what its engine holds of it."""

from dataclasses import dataclass

from proxy.chat import media
from proxy.chat.request import Request
from proxy.context.prompt import with_limit
from proxy.core.jsonio import Json
from proxy.engines.base import Reading
from proxy.fleet.catalog import Model, Target
from proxy.prediction.target_stats import Sample
from proxy.relay.draft import Draft
from proxy.relay.steps import BEGIN


@dataclass(eq=False, slots=True)
class Turn:
    request: Request
    model: Model
    target: Target
    dropped: int  # messages that were cut
    sample: Sample
    held_tokens: int
    read_ahead: str = ""  # The engine now holds this text in place of the request and its reply.

    @property
    def has_links(self) -> bool:
        """The engine would fetch their media again whenever it was sent this chat."""
        return media.has_links(self.request.body["messages"])

    def body(self, *later: Json) -> Json:
        """What the engine is sent for this chat with later messages, to write one token.

        Mending a long history is slow, so this belongs on a thread.
        """
        body = {**self.request.body, "messages": [*self.request.body["messages"], *later]}
        draft = Draft(self.request._replace(body=body), self.model, BEGIN, self.dropped)
        body = with_limit(draft.body_for(self.target), 1, self.target.engine.limit_field)
        body.pop("stream_options", None)
        return body | {"stream": False}

    async def have_read(self, body: Json, text: str = "") -> Reading:
        """The engine reads the text, or else the whole of the body's prompt."""
        target = self.target
        engine = target.engine
        peer = target.backend.peer
        if text:
            return await engine.read_text(peer, body, text)
        detour = engine.detour(body, target.facts, is_from_ollama=self.request.is_from_ollama)
        path, sent, translate = detour or (self.request.path, body, None)
        answer = await peer.post(path, sent)
        return Reading.of_reply(translate(answer) if translate else answer)
