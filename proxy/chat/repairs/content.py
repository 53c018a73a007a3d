"""The fields and parts of single messages."""

from collections.abc import Callable, Container
from functools import partial

from proxy.chat.parts import ATTACHMENTS, AUDIO, IMAGE_FOLLOWS, IMAGES, VIDEOS, left_out
from proxy.chat.repairs.messages import (
    Messages,
    calls_of,
    content_from,
    is_text,
    joined,
    parts_of,
    runs,
    said_by,
    text_part,
)
from proxy.core.jsonio import Json

_MEDIA = {IMAGES: "An image", VIDEOS: "A video", AUDIO: "A recording"}
_TEXT_KEYS = ("text", "thinking", "refusal", "content")
_USUAL_FIELDS = frozenset(("role", "content", "tool_calls", "tool_call_id"))


def null_fields(messages: Messages) -> Messages:
    def filled(message: Json) -> Json:
        kept = {key: value for key, value in message.items() if value is not None}
        if not kept.get("tool_calls"):
            kept.pop("tool_calls", None)
        if message.get("content") is None:
            kept["content"] = None if calls_of(kept) else ""
        return kept

    return list(map(filled, messages))


def unusual_fields(messages: Messages) -> list[str]:
    return sorted({key for message in messages for key in message} - _USUAL_FIELDS)


def extra_fields(messages: Messages, refused: Container[str]) -> Messages:
    return [{k: v for k, v in message.items() if k not in refused} for message in messages]


def with_parts(message: Json, mend: Callable[[Json], Json]) -> Json:
    if not isinstance(message.get("content"), list):
        return message
    parts = list(map(mend, parts_of(message)))
    return message if parts == message["content"] else {**message, "content": content_from(parts)}


def _kind_of(part: Json) -> str:
    is_bare_url = part.get("type") == "image_url" and isinstance(part.get("image_url"), str)
    return "bare image_url" if is_bare_url else str(part.get("type"))


def unusual_parts(messages: Messages) -> list[str]:
    """Returns the kinds of the unusual parts. Those least likely to be understood come first."""
    kinds = {_kind_of(part) for message in messages for part in parts_of(message)}
    unusual = kinds - {"text", "image_url", "input_audio"}
    return sorted(unusual, key=lambda kind: (kind in ATTACHMENTS, kind))


def unknown_parts(messages: Messages, refused: Container[str]) -> Messages:
    def known(is_new: bool, part: Json) -> Json:
        kind = _kind_of(part)
        image = part.get("image_url")
        if kind not in refused:
            return part
        if isinstance(image, str):
            return {"type": "image_url", "image_url": {"url": image}}
        if is_new and kind in ATTACHMENTS:
            return part  # Whoever has just sent it should be told.
        texts = (part[key] for key in _TEXT_KEYS if isinstance(part.get(key), str))
        return text_part(next(texts, left_out(kind)))

    newest = newest_turn(messages)
    return [with_parts(m, partial(known, n >= newest)) for n, m in enumerate(messages)]


def newest_turn(messages: Messages) -> int:
    """Where the user's latest words begin. A tool's image only looks like the user's."""
    start = len(messages)
    while start and messages[start - 1]["role"] == "user":
        start -= 1
    follows_a_result = 0 < start < len(messages) and messages[start - 1]["role"] == "tool"
    return start + (follows_a_result and not any(map(is_text, parts_of(messages[start]))))


def old_media(messages: Messages, kinds: tuple[str, ...], allowed: int) -> Messages:
    """A note stands for the oldest ones, but never for what the user has just sent."""
    newest = newest_turn(messages)
    excess = sum(part.get("type") in kinds for m in messages for part in parts_of(m)) - allowed
    note = text_part(f"[{_MEDIA[kinds]} was left out here: this model cannot take it.]")

    def within_limit(part: Json) -> Json:
        nonlocal excess
        excess -= (is_media := part.get("type") in kinds)
        return note if is_media and excess >= 0 else part

    return [*(with_parts(m, within_limit) for m in messages[:newest]), *messages[newest:]]


def misplaced_images(messages: Messages) -> Messages:
    """Images move to a user's message, the one place where every template takes them."""

    def pointer(part: Json) -> Json:
        return text_part(IMAGE_FOLLOWS) if part.get("type") in IMAGES + VIDEOS else part

    mended: Messages = []
    for run in runs(messages):
        parts = (part for message in run if message["role"] != "user" for part in parts_of(message))
        if images := [part for part in parts if part.get("type") in IMAGES + VIDEOS]:
            mended += [*(with_parts(m, pointer) for m in run), said_by("user", images)]
        else:
            mended += run
    return mended


def images_after_results(messages: Messages) -> Messages:
    """They join any user's message that follows, so that the roles still alternate."""
    moved = runs(misplaced_images(messages))
    return [each for run in moved for each in ([joined(run)] if run[0]["role"] == "user" else run)]


def text_parts(messages: Messages) -> Messages:
    return [
        {**message, "content": content_from(parts_of(message))}
        if isinstance(message.get("content"), list)
        else message
        for message in messages
    ]
