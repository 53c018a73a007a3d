"""One choice of a reply, with no I/O: text in, what the client gets out."""

import json
from typing import NamedTuple

from hypothesis import strategies as st

from proxy.chat.choice import Choice
from proxy.chat.events import Reasoning, Text, ToolCall
from proxy.chat.reply_options import ReplyOptions
from proxy.config.model_settings import ReasoningSettings

points = st.lists(st.integers(0, 999), max_size=12)


class Result(NamedTuple):
    reasoning: str
    content: str
    calls: tuple = ()


def run(pieces, family="auto", mode="separate", as_field=False, opened=False, **options):
    markers = ReasoningSettings(markers=family).markers
    choice, out = Choice(0, ReplyOptions(mode, markers, **options), opened=opened), []
    for piece in filter(None, pieces):
        (choice.add_reasoning if as_field else choice.add_content)(piece, out)
    choice.end_attempt(out)
    choice.close(out)
    functions = [event.fragment["function"] for event in out if isinstance(event, ToolCall)]
    return Result(
        "".join(event.text for event in out if isinstance(event, Reasoning)),
        "".join(event.text for event in out if isinstance(event, Text)),
        tuple((f["name"], json.loads(f["arguments"])) for f in functions),
    )


def every_way(text, **options):
    """The one result of the whole text, of single characters, and of each cut in two."""
    result = run([text], **options)
    for pieces in (text, *([text[:n], text[n:]] for n in range(len(text)))):
        assert run(pieces, **options) == result, pieces
    return result


def soup(markers):
    halves = [half for m in markers for half in (m[: len(m) // 2], m[len(m) // 2 :])]
    return st.lists(st.sampled_from([*markers, *halves, "x", "雨", " ", "\n"]), max_size=10).map(
        "".join
    )
