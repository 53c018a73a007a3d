"""How reasoning and answer reach the client in each mode."""

from proxy.chat.events import Event, Reasoning, Text
from proxy.config.model_settings import Mode

# Text that was held back goes out in pieces, as clients with small read buffers expect.
_LONGEST_DELTA = 256


class Presenter:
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
