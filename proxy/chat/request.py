"""What a client asked, in the form that engines take, and who asked it."""

from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import NamedTuple

from proxy.config.schema import ANONYMOUS, ModelSettings, ReasoningSettings
from proxy.core.jsonio import JSON, Json, objects_in

_SESSION_HEADERS = (
    *("x-session-affinity", "x-session-id", "x-opencode-session-id", "x-openwebui-chat-id"),
    *("x-claude-code-session-id", "session-id", "thread-id"),
)
_HIDDEN = ReasoningSettings(mode="hide")


class Kind(Enum):
    CHAT = auto()
    COMPLETION = auto()
    PLAIN = auto()  # embeddings and rerank
    MEDIA = auto()  # audio and images, whose replies may be sound, text or events


class Conversation(NamedTuple):
    key: int
    # A first turn has no prefix to return to, even if another conversation opened the same way.
    is_new: bool = False


class Request(NamedTuple):
    # An API's reader gives these.
    kind: Kind
    path: str  # upstream
    body: Json
    content_type: str = JSON
    encode_form: Callable[[Json], bytes] | None = None  # for a body that is not JSON
    omitted: str = ""  # the kinds of thing that a translation left out
    expects_thinking: bool = True
    # The endpoint adds these.
    model: str = ""  # as the client spelt it
    client: str = ANONYMOUS
    priority: int = 0
    reasoning: ReasoningSettings = ReasoningSettings()  # from the header and the client's entry
    conversation: Conversation | None = None

    @property
    def streamed(self) -> bool:
        """For media `stream: true` may mean raw audio, so there the reply's type decides."""
        return self.kind is not Kind.MEDIA and self.body.get("stream") in (True, "true", "True")

    def reasoning_on(self, model: ModelSettings) -> ReasoningSettings:
        settings = self.reasoning.over(model.reasoning)
        if self.expects_thinking or "mode" in self.reasoning.model_fields_set:
            return settings
        # A program that asked for no thinking takes the first block to be the answer.
        return _HIDDEN.over(settings) if settings.mode == "separate" else settings


def conversation_of(headers: Mapping[str, str], body: Json) -> Conversation | None:
    session = next(filter(None, map(headers.get, _SESSION_HEADERS)), None)
    if session := session or body.get("prompt_cache_key"):
        return Conversation(hash(str(session)))
    messages = body.get("messages")
    if not isinstance(messages, list):
        return None
    opening: list[object] = []
    for message in messages:
        if not isinstance(message, dict) or message.get("role") == "assistant":
            return Conversation(hash(tuple(opening)))
        # Not whole messages: clients move their cache marks from turn to turn.
        if isinstance(content := message.get("content"), str):
            opening.append(content)
        else:
            opening += [str(part.get("text")) for part in objects_in(content)]
    return Conversation(hash(tuple(opening)), is_new=True)
