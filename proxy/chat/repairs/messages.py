"""What the repairs of a history have in common: making, reading and joining messages."""

from collections.abc import Iterable
from itertools import groupby

from proxy.chat.history import REASONING_FIELDS
from proxy.core.jsonio import Json, as_object, objects_in

Messages = list[Json]
_BETWEEN = "\n\n"


def said_by(role: str, content: object) -> Json:
    return {"role": role, "content": content}


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def is_text(part: Json) -> bool:
    return part.get("type") == "text" and isinstance(part.get("text"), str)


def parts_of(message: Json) -> list[Json]:
    content = message.get("content") or []
    parts = content if isinstance(content, list) else [content]
    return [text_part(part) if isinstance(part, str) else as_object(part) for part in parts]


def content_from(parts: list[Json]) -> str | list[Json]:
    """Plain text where it can be, since every template takes that."""
    if all(map(is_text, parts)):
        return _BETWEEN.join(part["text"] for part in parts if part["text"])
    return parts


def has_text(message: Json) -> bool:
    return any(is_text(part) and part["text"].strip() for part in parts_of(message))


def calls_of(message: Json) -> list[Json]:
    return objects_in(message.get("tool_calls")) if message["role"] == "assistant" else []


def as_tagged_turn(tag: str, message: Json) -> Json:
    """A user's message that quotes this one."""
    content = content_from(parts_of(message))
    if isinstance(content, str):
        return said_by("user", f"<{tag}>\n{content}\n</{tag}>")
    return said_by("user", [text_part(f"<{tag}>"), *content, text_part(f"</{tag}>")])


def joined(messages: Messages) -> Json:
    """One message, in the role of the first, with everything that they hold."""
    if len(messages) == 1:
        return messages[0]
    parts = [part for message in messages for part in parts_of(message)]
    whole = {**messages[0], "content": content_from(parts)}
    for name in REASONING_FIELDS:
        if thoughts := [each[name] for each in messages if isinstance(each.get(name), str)]:
            whole[name] = _BETWEEN.join(thoughts)
    if calls := [call for message in messages for call in calls_of(message)]:
        whole["tool_calls"] = calls
    return whole


def runs(messages: Iterable[Json]) -> list[Messages]:
    """Groups neighbouring messages that have the same role."""
    return [list(run) for _, run in groupby(messages, lambda message: message["role"])]


def after_the_system_prompt(text: str, messages: Messages) -> Messages:
    """The text becomes the system prompt if there is none."""
    note = said_by("system", text)
    if messages[0]["role"] in ("system", "developer"):
        return [joined([messages[0], note]), *messages[1:]]
    return [note, *messages]
