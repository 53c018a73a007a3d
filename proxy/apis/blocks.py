"""Events as a sequence of blocks, each closed before the next opens, as both APIs want them."""

import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Set
from dataclasses import dataclass, field
from typing import Literal

from proxy.chat.events import Event, Extra, Finish, Promotion, Reasoning, Text, ToolCall, Usage
from proxy.chat.history import reasoning_in
from proxy.core import jsonio
from proxy.core.errors import ApiError
from proxy.core.jsonio import Json, as_object
from proxy.upstream.sse import Frame

BlockKind = Literal["reasoning", "text", "call"]

_USABLE_CALL_ID = re.compile(r"[\w-]{1,64}", re.ASCII)


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


def arguments_as_object(text: str) -> Json:
    """Broken arguments keep their text, so that the tool can say what is wrong with them."""
    arguments = jsonio.object_or_none(text.strip() or "{}")
    return {"invalid_json": text} if arguments is None else arguments


@dataclass(eq=False, slots=True)
class Block:
    kind: BlockKind
    pieces: list[str] = field(default_factory=list)  # They make up its text, or a call's arguments.
    name: str = ""
    call_id: str = ""
    index: int = -1  # It stays -1 until the block is opened.
    sent: int = 0  # So many of the pieces have been sent.
    is_cut: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def may_grow(self) -> bool:
        """Engines can send the fragments of parallel calls in turns."""
        if self.kind != "call":
            return False
        could_be_whole = "".join(self.pieces[-4:]).rstrip().endswith("}")
        return not could_be_whole or jsonio.object_or_none(self.text) is None


class BlockWriter(ABC):
    """Owns the blocks of one reply, for the APIs that send one block after another.

    It decides when a block opens and closes. A subclass says how its API spells each of those.
    """

    def __init__(self, model: str, earlier_call_ids: Set[str]) -> None:
        self._model = model
        self._call_ids = set(earlier_call_ids)
        self._blocks: list[Block] = []
        self._closed = 0  # So many blocks have been closed.
        self._calls: dict[int, Block] = {}
        self._space = ""  # White space waits here, since it is not worth a block of its own.
        self._frames: list[bytes] = []
        self._has_begun = False
        self._finish = Finish(0, None)

    def write(self, events: list[Event], envelope: Json) -> bytes:
        self._take(events)
        self._advance(final=False)
        return self._flushed()

    def heartbeat(self) -> bytes:
        self._begin_once()
        self._keep_alive()
        return self._flushed()

    def end(self, events: list[Event], envelope: Json, usage: Usage | None) -> bytes:
        self._take(events)
        self._advance(final=True)
        self._conclude(usage or Usage())
        return self._flushed()

    def whole(self, events: list[Event], envelope: Json, usage: Usage | None) -> bytes:
        # Otherwise the promoted text would show twice.
        if any(isinstance(event, Promotion) for event in events):
            events = [event for event in events if not isinstance(event, Reasoning)]
        self._take(events)
        return jsonio.dumps(self._as_whole(usage or Usage()))

    def fail(self, error: ApiError) -> bytes:
        self._begin_once()
        self._report(error)
        return self._flushed()

    def _emit(self, kind: str, **fields: object) -> None:
        self._frames.append(Frame(jsonio.dumps({"type": kind, **fields}), kind.encode()).encode())

    def _flushed(self) -> bytes:
        data = b"".join(self._frames)
        self._frames = []
        return data

    def _begin_once(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._begin()

    def _take(self, events: list[Event]) -> None:
        for event in events:
            if event.choice:  # Only an override of `n` can bring more than one.
                continue
            if isinstance(event, Text | Reasoning):
                self._add_text("text" if isinstance(event, Text) else "reasoning", event.text)
            elif isinstance(event, ToolCall):
                self._add_fragment(event)
            elif isinstance(event, Extra):
                # The mode `raw` leaves the reasoning in its field.
                self._add_text("reasoning", reasoning_in(event.of_message))
                self._add_text("text", str(event.of_message.get("refusal") or ""))
            elif isinstance(event, Finish):
                self._finish = event
                if self._blocks:
                    last = self._blocks[-1]
                    last.is_cut = event.reason == "length" and (
                        last.kind != "call" or last.may_grow
                    )

    def _add_text(self, kind: BlockKind, text: str) -> None:
        if not self._blocks or self._blocks[-1].kind != kind:
            if not text.strip():
                self._space += text if kind == "text" else ""
                return
            self._blocks.append(Block(kind))
            text = self._space + text if kind == "text" else text
            self._space = ""
        if text:
            self._blocks[-1].pieces.append(text)

    def _add_fragment(self, call: ToolCall) -> None:
        block = self._calls.get(call.position)
        if block is None:
            block = self._calls[call.position] = Block("call", call_id=self._unique(call.fragment))
            self._blocks.append(block)
            self._space = ""
        function = as_object(call.fragment.get("function"))
        block.name += str(function.get("name") or "")
        if arguments := function.get("arguments"):
            block.pieces.append(
                arguments if isinstance(arguments, str) else jsonio.dumps(arguments).decode()
            )

    def _unique(self, fragment: Json) -> str:
        """The engine's own id is kept where possible, since some templates insist on its form."""
        identity = str(fragment.get("id") or "")
        if identity in self._call_ids or not _USABLE_CALL_ID.fullmatch(identity):
            identity = new_id("call")
        self._call_ids.add(identity)
        return identity

    def _advance(self, *, final: bool) -> None:
        self._begin_once()
        while self._closed < len(self._blocks):
            block = self._blocks[self._closed]
            if block.index < 0:
                if not final and not block.pieces:  # A call's name may be unfinished.
                    return
                block.index = self._closed
                self._open(block)
            if block.sent < len(block.pieces):
                self._extend(block, "".join(block.pieces[block.sent :]))
                block.sent = len(block.pieces)
            if not final and (block is self._blocks[-1] or block.may_grow):
                return
            self._close(block)
            self._closed += 1

    @abstractmethod
    def _begin(self) -> None: ...

    @abstractmethod
    def _keep_alive(self) -> None: ...

    @abstractmethod
    def _open(self, block: Block) -> None: ...

    @abstractmethod
    def _extend(self, block: Block, text: str) -> None: ...

    @abstractmethod
    def _close(self, block: Block) -> None: ...

    @abstractmethod
    def _conclude(self, usage: Usage) -> None: ...

    @abstractmethod
    def _report(self, error: ApiError) -> None: ...

    @abstractmethod
    def _as_whole(self, usage: Usage) -> Json: ...
