"""Remembering which backend holds each conversation's prefix."""

from collections.abc import Mapping
from dataclasses import dataclass

from proxy import jsonio
from proxy.jsonio import Json

_SESSION_HEADERS = (
    *("x-session-affinity", "x-session-id", "x-opencode-session-id", "x-openwebui-chat-id"),
    *("x-claude-code-session-id", "session-id", "thread-id"),
)


@dataclass(slots=True)
class Conversation:
    key: int
    # A first turn has no prefix to return to, even if another conversation opened the same way.
    is_new: bool = False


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
            break
        # Not whole messages: clients move their cache marks from turn to turn.
        if isinstance(content := message.get("content"), str):
            opening.append(content)
        else:
            opening += [str(part.get("text")) for part in jsonio.objects_in(content)]
    else:
        return Conversation(hash(tuple(opening)), is_new=True)
    return Conversation(hash(tuple(opening)))
