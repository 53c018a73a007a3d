"""Remembering which backend holds each conversation's prefix."""

from collections.abc import Mapping
from dataclasses import dataclass

from proxy import jsonio
from proxy.jsonio import Json

_SESSION_HEADERS = (
    *("x-session-affinity", "x-session-id", "x-opencode-session-id", "x-openwebui-chat-id"),
    *("x-claude-code-session-id", "session-id", "thread-id"),
)


@dataclass(frozen=True, slots=True)
class Conversation:
    key: int
    # A first turn has no prefix to return to, even if another conversation opened the same way.
    is_new: bool = False


def conversation_of(headers: Mapping[str, str], body: Json) -> Conversation | None:
    session = next((headers[name] for name in _SESSION_HEADERS if headers.get(name)), None)
    if session := session or body.get("prompt_cache_key"):
        return Conversation(hash(str(session)))
    messages = jsonio.objects_in(body.get("messages"))
    if not messages:
        return None
    replies = (n for n, message in enumerate(messages) if message.get("role") == "assistant")
    first_reply = next(replies, len(messages))
    # Not whole messages: clients move their cache marks from turn to turn.
    opening = tuple(_text_hash(message.get("content")) for message in messages[:first_reply])
    return Conversation(hash(opening), is_new=first_reply == len(messages))


def _text_hash(content: object) -> int:
    if isinstance(content, str):
        return hash((content,))
    return hash(tuple(str(part.get("text")) for part in jsonio.objects_in(content)))
