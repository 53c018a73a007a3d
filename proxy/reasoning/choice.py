"""One choice of a reply, from what the backend wrote to what the client gets."""

import secrets
from dataclasses import dataclass, field

from proxy import jsonio
from proxy.config.marker_families import Markers
from proxy.config.schema import Mode
from proxy.events import Event, Promotion, ToolCall
from proxy.jsonio import Json
from proxy.reasoning.json_answer import JsonFilter, json_within, only_json
from proxy.reasoning.presenting import Presenter
from proxy.reasoning.splitter import Piece, Splitter, without_markers
from proxy.reasoning.trapped_calls import Call, CallTrap


@dataclass(slots=True)
class Treatment:
    """What the config and the request together ask of a reply."""

    mode: Mode = "separate"
    markers: tuple[Markers, ...] = ()
    opened: bool = False
    tools: dict[str, Json] = field(default_factory=dict)
    wants_json: bool = False


class GrowingText(bytearray):
    """A list of tokens would take fifteen times the memory, in every open stream."""

    __slots__ = ()

    def add(self, text: str) -> None:
        self.extend(text.encode("utf-8", "surrogatepass"))

    @property
    def text(self) -> str:
        return self.decode("utf-8", "surrogatepass")


class Choice:
    """Each method appends to `out` the events that the client should now get."""

    def __init__(self, index: int, treatment: Treatment) -> None:
        self.index = index
        self._treatment = treatment
        self._raw = treatment.mode == "raw"
        self._splitter = Splitter(() if self._raw else treatment.markers, opened=treatment.opened)
        self._trap = CallTrap(treatment.tools) if treatment.tools and not self._raw else None
        self._json = JsonFilter() if treatment.wants_json and not self._raw else None
        mixes = treatment.mode in ("inline", "content")
        self._mode: Mode = "separate" if mixes and self._json else treatment.mode
        self._presenter = Presenter(index, self._mode)
        self._space = ""  # white space that counts only if more reasoning follows
        self._blank_answer = ""  # white space that counts only if an answer follows
        self._reasoning = GrowingText()
        self._answer = GrowingText()
        self.written_reasoning = GrowingText()  # both untrimmed, as the backend sent them
        self.written_content = GrowingText()
        self.following_up = False
        self._holds_content = False
        self.has_calls = False
        self.freed_calls = False
        self.finish_reason: str | None = None
        self.finished = False

    @property
    def reasoning(self) -> str:
        return self._reasoning.text

    @property
    def answer(self) -> str:
        return self._answer.text

    @property
    def has_reasoning(self) -> bool:
        return bool(self._reasoning)

    @property
    def has_answer(self) -> bool:
        return bool(self._answer) or self.has_calls

    @property
    def is_empty(self) -> bool:
        return self.has_reasoning and not self.has_answer

    @property
    def shows_reasoning_as_content(self) -> bool:
        return self._mode == "content"

    @property
    def uses_markers(self) -> bool:
        return self._splitter.found_markers

    def add_reasoning(self, text: str, out: list[Event]) -> None:
        if not self._raw:
            self._splitter.server_has_split()
        self.written_reasoning.add(text)
        self._think(text, out)

    def add_content(self, text: str, out: list[Event]) -> None:
        self.written_content.add(text)
        if self._splitter.passes_all:
            self._say(text, out)
        elif not self._holds_content:
            self._route(self._splitter.feed(text), out)

    def add_call(self, position: int, fragment: Json, out: list[Event]) -> None:
        if not self.has_calls:
            self._end_content(out)
            self._stop_musing(out)
            self._presenter.close(out)
            self.has_calls = True
        out.append(ToolCall(self.index, position, fragment))

    def end_attempt(self, out: list[Event]) -> None:
        """The backend has finished this choice: nothing stays held back."""
        self._end_content(out)
        if self._trap and not self.has_answer:
            rest, calls = self._trap.end()
            self._show_reasoning(rest, out)
            self._add_freed_calls(calls, out)
        self._stop_musing(out)
        if self._json and (text := self._json.end()):
            self._presenter.answer(text, out)

    def break_off(self, out: list[Event]) -> None:
        """The reply ends in an error. A call that it was writing must not be run."""
        if not self._holds_content:
            self._end_content(out)
        if self._json and (text := self._json.end()):
            self._presenter.answer(text, out)
        self.close(out)

    def _end_content(self, out: list[Event]) -> None:
        if self._holds_content:
            self._holds_content = False
            text, markers = self.written_content.text, self._treatment.markers
            if any(closer in text for family in markers for closer in family.closes):
                self._splitter = Splitter(markers, opened=True)
            self._route(self._splitter.feed(text), out)
        if not self._splitter.passes_all:
            self._route(self._splitter.end(), out)

    def start_follow_up(self, nudge: str, *, may_be_open: bool) -> None:
        """Only an answer is wanted now. More reasoning would be an echo, or a second monologue.

        A small model may also repeat the `nudge`. If a block `may_be_open`, only the end tells.
        """
        self.following_up = True
        self.finished = False
        self._holds_content = may_be_open
        markers = (*self._treatment.markers, Markers((), (nudge,)))
        self._splitter = Splitter(markers, after_reasoning=True)
        self.written_content = GrowingText()

    def reasoning_is_the_json(self) -> bool:
        return self._json is not None and only_json(self.reasoning) is not None

    def promote(self, out: list[Event]) -> bool:
        """Make the reasoning the answer. Prose cannot stand in for JSON."""
        thought = without_markers(self.reasoning, self._treatment.markers)
        text = only_json(thought) or json_within(thought) if self._json else thought
        if not text:
            return False
        if text == thought:
            out.append(Promotion(self.index))
        self._answer.add(text)
        self._presenter.answer(text, out)
        return True

    def close(self, out: list[Event]) -> None:
        if self._blank_answer and not self._answer and not self._reasoning:
            self._presenter.answer(self._blank_answer, out)
        self._presenter.close(out)

    def _route(self, pieces: list[Piece], out: list[Event]) -> None:
        for piece in pieces:
            if piece.is_reasoning:
                self._think(piece.text, out)
            else:
                self._say(piece.text, out)

    def _think(self, text: str, out: list[Event]) -> None:
        self._show_reasoning(self._trap.feed(text) if self._trap else text, out)

    def _show_reasoning(self, text: str, out: list[Event]) -> None:
        if self.following_up:
            return
        text = self._space + text if self._reasoning else text.lstrip()
        shown = text.rstrip()
        self._space = text[len(shown) :]
        if shown:
            self._reasoning.add(shown)
            self._presenter.reasoning(shown, out)

    def _stop_musing(self, out: list[Event]) -> None:
        if self._trap:
            self._show_reasoning(self._trap.give_up(), out)

    def _say(self, text: str, out: list[Event]) -> None:
        if not self._answer and not self._raw:
            if text.isspace():
                self._blank_answer += text
                return
            text = self._blank_answer + text
            self._stop_musing(out)
        self._answer.add(text)
        if shown := self._json.feed(text) if self._json else text:
            self._presenter.answer(shown, out)

    def _add_freed_calls(self, calls: list[Call], out: list[Event]) -> None:
        for position, call in enumerate(calls):
            function = {"name": call.name, "arguments": jsonio.dumps(call.arguments).decode()}
            identity = f"call_{secrets.token_hex(12)}"
            self.add_call(position, {"id": identity, "type": "function", "function": function}, out)
        if calls:
            self.freed_calls = True
            self.finish_reason = "tool_calls"
