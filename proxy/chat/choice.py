"""One choice of a reply, from what the backend wrote to what the client gets."""

import secrets
from dataclasses import dataclass, field

from proxy.chat.events import Event, Finish, Promotion, Reasoning, Text, ToolCall
from proxy.chat.json_answer import JsonFilter, json_within, only_json
from proxy.chat.splitter import Piece, Splitter, without_markers
from proxy.chat.trapped_calls import Call, CallTrap
from proxy.config.marker_families import Markers
from proxy.config.schema import Mode
from proxy.core import jsonio
from proxy.core.jsonio import Json

# A model that stopped inside its thinking takes the question as answered. Without this closing
# thought it goes on with a sign-off, such as "I hope this helps".
CLOSING_THOUGHT = "The user cannot see this, so I will now give the whole answer."
# Text that was held back goes out in pieces, as clients with small read buffers expect.
_LONGEST_DELTA = 256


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


class _Presenter:
    """How reasoning and answer reach the client in each mode."""

    def __init__(self, choice: int, mode: Mode) -> None:
        self._choice = choice
        self._mode = mode
        self._thinking_in_content = False

    def reasoning(self, text: str, out: list[Event]) -> None:
        if self._mode == "separate":
            self._emit(Reasoning, text, out)
        elif self._mode in ("inline", "content"):
            if self._mode == "inline" and not self._thinking_in_content:
                text = f"<think>{text}"
            self._thinking_in_content = True
            self._emit(Text, text, out)

    def answer(self, text: str, out: list[Event]) -> None:
        if self._thinking_in_content:
            self._thinking_in_content = False
            text = f"</think>{text}" if self._mode == "inline" else f"\n\n{text}"
        self._emit(Text, text, out)

    def close(self, out: list[Event]) -> None:
        """No text follows the reasoning: a tool call does, or the end."""
        if self._thinking_in_content and self._mode == "inline":
            self.answer("", out)

    def _emit(self, kind: type[Reasoning | Text], text: str, out: list[Event]) -> None:
        if len(text) <= _LONGEST_DELTA:
            out.append(kind(self._choice, text))
        else:
            starts = range(0, len(text), _LONGEST_DELTA)
            out.extend(kind(self._choice, text[at : at + _LONGEST_DELTA]) for at in starts)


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
        self._presenter = _Presenter(index, self._mode)
        self._space = ""  # white space that counts only if more reasoning follows
        self._blank_answer = ""  # white space that counts only if an answer follows
        self._reasoning = GrowingText()
        self._answer = GrowingText()
        self.written_reasoning = GrowingText()  # both untrimmed, as the backend sent them
        self.written_content = GrowingText()
        self.following_up = False
        self._holds_content = False
        self.has_calls = False
        self._freed_calls = False
        self.finish: Finish | None = None
        self._first_finish: Finish | None = None  # from before a follow-up

    @property
    def finish_reason(self) -> str | None:
        return self.finish.reason if self.finish else None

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

    def start_follow_up(self) -> None:
        """Only an answer is wanted now. More reasoning would be an echo, or a second monologue."""
        self.following_up = True
        self._first_finish, self.finish = self.finish, None
        # A template that opens the block by itself may have no switch to stop that, and then
        # only the end tells. A small model may also repeat the closing thought.
        self._holds_content = self._treatment.opened and self.uses_markers
        markers = (*self._treatment.markers, Markers((), (CLOSING_THOUGHT,)))
        self._splitter = Splitter(markers, after_reasoning=True)
        self.written_content = GrowingText()

    def end_follow_up(self) -> None:
        if not self.has_answer:
            self.finish = self._first_finish

    def settle(self, on_empty: str, out: list[Event]) -> str | None:
        """No more requests will be made. Returns what was done, if the choice was empty."""
        if self._freed_calls:
            return "tool_call"
        if not self.is_empty:
            return "follow_up" if self.following_up else None
        if self.shows_reasoning_as_content:
            return "promote"
        stopped = self.finish_reason in ("stop", None)  # half a thought is no answer
        wanted = on_empty == "promote" or (on_empty == "auto" and stopped)
        return "promote" if wanted and not self._raw and self.promote(out) else "keep"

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
            self._freed_calls = True
            self.finish = Finish(self.index, "tool_calls", self.finish.extra if self.finish else {})
