"""A prompt's size, and checksums of its beginnings, by which an engine's cache is followed."""

from collections.abc import Iterator, Mapping
from itertools import accumulate, takewhile
from typing import NamedTuple
from zlib import crc32

from proxy.chat.history import texts_of
from proxy.core import jsonio
from proxy.core.jsonio import Json, objects_in

_SESSION_HEADERS = (
    *("x-session-affinity", "x-session-id", "x-opencode-session-id", "x-openwebui-chat-id"),
    *("x-claude-code-session-id", "session-id", "thread-id"),
)
_INPUT_FIELDS = ("prompt", "input", "query", "documents")
_MEDIA_BYTES = 4096  # an image or a sound costs about as much as this much text
_SHORTEST_MARKED = 256
_LONGEST_MARKED = 8 << 20
_TURNS_MARKED = 2


def _steps() -> list[int]:
    """Each is a sixteenth further on, so that a long prompt has few more marks than a short one."""
    steps = [512]
    while steps[-1] < _LONGEST_MARKED:
        steps.append(steps[-1] + max(512, steps[-1] // 16))
    return steps


_STEPS = _steps()


def size_at(mark: int) -> int:
    """A mark holds the length of a beginning in bytes, above its checksum."""
    return mark >> 32


class Prefixes(NamedTuple):
    size: int = 0  # in bytes
    marks: tuple[int, ...] = ()  # from the shortest beginning to the whole
    opening: int = 0  # the mark after the tools and the system prompt
    conversation: int | None = None
    is_named: bool = False  # by its client; else the conversation is known by its first turn
    is_first_turn: bool = True

    @property
    def is_another_conversation(self) -> bool:
        """Than any that is remembered, even if one of those opened the same way."""
        return self.conversation is None or (self.is_first_turn and not self.is_named)


def prefixes_of(body: Json, headers: Mapping[str, str]) -> Prefixes:
    pieces, roles = [], []
    if tools := body.get("tools"):
        pieces, roles = [jsonio.dumps(tools)], ["system"]
    for message in objects_in(body.get("messages")):
        pieces.append(_written(message))
        roles.append(str(message.get("role")))
    if not pieces:
        pieces, roles = [b"".join(_inputs(body))], ["user"]
    text, ends = memoryview(b"".join(pieces)), [0, *accumulate(map(len, pieces))]
    opening = ends[sum(1 for _ in takewhile(("system", "developer").__contains__, roles))]
    # An earlier request of this conversation ended just before one of the replies.
    turns = [ends[position] for position, role in enumerate(roles) if role == "assistant"]
    first_end = turns[0] if turns else len(text)
    steps = takewhile(len(text).__gt__, _STEPS)
    marks, checksum, reached = {}, 0, 0
    for size in sorted({opening, first_end, *turns[-_TURNS_MARKED:], *steps, len(text)}):
        checksum = crc32(text[reached : min(size, _LONGEST_MARKED)], checksum)
        marks[size], reached = size << 32 | checksum, size
    kept = tuple(mark for size, mark in marks.items() if size >= _SHORTEST_MARKED)
    session = next(filter(None, map(headers.get, _SESSION_HEADERS)), None)
    conversation = marks[first_end] if "messages" in body else None
    if session := session or body.get("prompt_cache_key"):
        conversation = crc32(_bytes(str(session)))
    return Prefixes(len(text), kept, marks[opening], conversation, bool(session), not turns)


def _bytes(text: str) -> bytes:
    return text.encode(errors="replace")


def _written(message: Json) -> bytes:
    """Not the whole message: clients move their cache marks from turn to turn."""
    content = message.get("content")
    if type(content) is str and len(message) == 2:  # the usual kind
        return _bytes(f"{message.get('role')}\n{content}")
    media = (part.get(str(part.get("type"))) for part in objects_in(content) if "text" not in part)
    stand_ins = (str(crc32(jsonio.dumps(each))).ljust(_MEDIA_BYTES) for each in media)
    return _bytes("".join([f"{message.get('role')}\n", *texts_of(message), *stand_ins]))


def _inputs(body: Json) -> Iterator[bytes]:
    for value in filter(None, map(body.get, _INPUT_FIELDS)):
        yield _bytes(value) if isinstance(value, str) else jsonio.dumps(value)
