"""A prompt's size, and checksums of its beginnings, by which an engine's cache is followed."""

import sys
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from typing import NamedTuple
from zlib import crc32

from proxy.chat.history import texts_of
from proxy.core import jsonio
from proxy.core.jsonio import Json, objects_in

_SESSION_HEADERS = (
    *("x-session-affinity", "x-session-id", "x-opencode-session-id", "x-openwebui-chat-id"),
    *("x-claude-code-session-id", "session-id", "thread-id"),
)
_INPUT_FIELDS = (
    "input_extra",
    "input_prefix",
    "prompt",
    "input_suffix",
    "input",
    "query",
    "documents",
    "texts",
)
_MEDIA_BYTES = 4096  # An image or a sound costs about as much as this much text.
_BYTES_A_TOKEN = 4
_SHORTEST_HASHED = 256
_LONGEST_MARKED = 8 << 20
_TURNS_HASHED = 2


def _steps() -> list[int]:
    """Each is a sixteenth further on, so a long prompt has few more hashes than a short one."""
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
    hashes: tuple[int, ...] = ()  # from the shortest beginning to the whole
    opening: int = 0  # the mark after the tools and the system prompt
    conversation: int | None = None
    # The client has named its conversation. Otherwise the first turn identifies it.
    is_named: bool = False
    is_first_turn: bool = True

    @property
    def rough_tokens(self) -> int:
        return -(-self.size // _BYTES_A_TOKEN)

    @property
    def is_another_conversation(self) -> bool:
        """Whether it is none of the remembered conversations, even one that opened alike."""
        return self.conversation is None or (self.is_first_turn and not self.is_named)


def prefixes_of(body: Json, headers: Mapping[str, str], scope: str = "") -> Prefixes:
    """Prompts of two scopes never match, or the choice of a backend would tell on a client."""
    hashes = []
    turns = []
    opening = None
    size = 0
    checksum = seed = crc32(_bytes(scope))
    step = next(steps := iter(_STEPS))
    for role, piece in _pieces(body):
        if opening is None and role not in ("system", "developer"):
            opening = size << 32 | checksum
        if role == "assistant":  # An earlier request of this conversation ended just before it.
            turns.append(size << 32 | checksum)
        start = size
        end = size + len(piece)
        while step < end:
            checksum = crc32(piece[size - start : step - start], checksum)
            size = step
            hashes.append(size << 32 | checksum)
            step = next(steps, sys.maxsize)
        checksum = crc32(piece[size - start :], checksum)
        size = end
    whole = size << 32 | checksum
    opening = whole if opening is None else opening
    first_turn = turns[0] if turns else whole
    hashes = sorted({opening, first_turn, *turns[-_TURNS_HASHED:], *hashes, whole})
    kept = tuple(hashes[bisect_left(hashes, _SHORTEST_HASHED << 32) :])
    session = next(filter(None, map(headers.get, _SESSION_HEADERS)), None)
    conversation = first_turn if "messages" in body else None
    if session := session or body.get("prompt_cache_key"):
        conversation = crc32(_bytes(str(session)), seed)
    return Prefixes(size, kept, opening, conversation, bool(session), not turns)


def _pieces(body: Json) -> Iterator[tuple[object, bytes]]:
    """The prompt's text, piece by piece, each with the role that it comes from."""
    if tools := body.get("tools"):
        yield "system", jsonio.dumps(tools)
    for message in (messages := objects_in(body.get("messages"))):
        role = message.get("role")
        # Most messages are of this kind, and a long prompt has many.
        if len(message) == 2 and type(content := message.get("content")) is str:
            yield role, f"{role}\n{content}".encode("utf-8", "replace")
        else:
            yield role, _written(role, message)
    if not tools and not messages:
        yield "user", b"".join(_inputs(body))


def _bytes(text: str) -> bytes:
    return text.encode("utf-8", "replace")


def _written(role: object, message: Json) -> bytes:
    """Only the content counts, since clients move their cache marks from turn to turn."""
    content = message.get("content")
    media = (part.get(str(part.get("type"))) for part in objects_in(content) if "text" not in part)
    stand_ins = (str(crc32(jsonio.dumps(each))).ljust(_MEDIA_BYTES) for each in media)
    return _bytes("".join([f"{role}\n", *texts_of(message), *stand_ins]))


def _inputs(body: Json) -> Iterator[bytes]:
    for value in filter(None, map(body.get, _INPUT_FIELDS)):
        yield _bytes(value) if isinstance(value, str) else jsonio.dumps(value)
