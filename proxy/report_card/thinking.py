"""Where a raw reply has its thinking, and what is left as its answer."""

from typing import NamedTuple

from proxy.chat.splitter import Splitter
from proxy.config.marker_families import FAMILIES
from proxy.report_card.subject import ProbeReply

_NEED_NAMING = ("harmony", "granite")


class Style(NamedTuple):
    answer: str
    place: str | None = None  # This says in words where the thinking is.
    closer: str | None = None  # It is set if the thinking is in the content.
    # Turnout needs this setting to find the thinking there, unless the template tells.
    setting: str | None = None


def style_of(sample: ProbeReply, *, is_opened: bool = False) -> Style:
    """`is_opened` says that the template is known to open the thought."""
    text = sample.content.strip()
    if sample.reasoning_field:
        return Style(text, f"in the field `{sample.reasoning_field}`")
    for name in ("auto", *_NEED_NAMING):
        for family in FAMILIES[name]:
            opened = not text.startswith(family.opens)
            closer = family.closes[0]
            if opened and (family.prose or closer not in text):
                continue
            splitter = Splitter((family,), opened=opened)
            pieces = splitter.feed(text) + splitter.end()
            answer = "".join(piece.text for piece in pieces if not piece.is_reasoning)
            if not any(piece.is_reasoning and piece.text.strip() for piece in pieces):
                return Style(answer)
            if opened:
                return Style(answer, f"in `content`, ended by {closer}", closer, "opened: true")
            place = f"in `content`, between {family.opens[0]} and {closer}"
            return Style(answer, place, closer, None if name == "auto" else f"markers: {name}")
    if is_opened and sample.finish == "length":
        return Style("", "in `content`, in a block that the template opens", "</think>")
    return Style(text)
