"""Server-sent events: bytes in, frames out, wherever the reads happen to end."""

import re
from dataclasses import dataclass

EVENT_STREAM = "text/event-stream"
LINES_OF_JSON = "application/x-ndjson"
DONE = b"[DONE]"
_UNICODE_LINE_ENDS = [(chr(code).encode(), b"\\u%04x" % code) for code in (0x85, 0x2028, 0x2029)]
# Nearly every read is one whole frame.
_ONE_WHOLE_FRAME = re.compile(rb"data: (\{.*+)\n\n").fullmatch


def as_one_line(json: bytes) -> bytes:
    for line_end, escape in _UNICODE_LINE_ENDS:  # Some clients cut lines at these too.
        json = json.replace(line_end, escape)
    return json


def data_frame(data: bytes) -> bytes:
    return b"data: %b\n\n" % (data if data.isascii() else as_one_line(data))


@dataclass(slots=True)
class Frame:
    data: bytes
    event: bytes = b""

    def encode(self) -> bytes:
        name = b"event: " + self.event + b"\n" if self.event else b""
        return name + data_frame(self.data.replace(b"\n", b"\ndata: "))


class FrameParser:
    """Works on bytes, so a character cut in two, or U+2028 in a string, is no concern."""

    def __init__(self) -> None:
        self.pending = bytearray()
        self._after_cr = False
        self._at_start = True

    def feed(self, data: bytes) -> list[Frame]:
        if self._after_cr or b"\r" in data:
            data = self._with_plain_line_ends(data)
        if not self.pending and (usual := _ONE_WHOLE_FRAME(data)):
            self._at_start = False
            return [Frame(usual[1])]
        if self.pending:
            searched = len(self.pending) - 1
            self.pending += data
            if self.pending.find(b"\n\n", searched) < 0:
                return []
            data = bytes(self.pending)
            self.pending.clear()
        *blocks, rest = data.split(b"\n\n")
        self.pending += rest
        return [frame for block in blocks if (frame := self._frame(block))]

    def end(self) -> list[Frame]:
        """A last frame that lacks its blank line."""
        return self.feed(b"\n\n") if self.pending else []

    def _with_plain_line_ends(self, data: bytes) -> bytes:
        trimmed = data.removeprefix(b"\n") if self._after_cr else data
        self._after_cr = data.endswith(b"\r") if data else self._after_cr
        return trimmed.replace(b"\r\n", b"\n").replace(b"\r", b"\n")

    def _frame(self, block: bytes) -> Frame | None:
        if self._at_start:
            block = block.removeprefix(b"\xef\xbb\xbf")
            self._at_start = False
        if block.startswith(b"data: {") and b"\n" not in block:
            return Frame(block[6:])
        # This is an error, from a server that forgot the framing.
        if block.lstrip().startswith(b"{"):
            return Frame(block.strip())
        lines = []
        event = b""
        for line in block.split(b"\n"):
            name, _, value = line.partition(b":")
            if name in (b"data", b"error"):
                lines.append(value.removeprefix(b" "))
            if name in (b"event", b"error"):
                event = value.strip() if name == b"event" else name
        data = b"\n".join(lines)
        return Frame(data, event) if data.strip() else None


class LineParser(FrameParser):
    """Each line of JSON is a frame."""

    def feed(self, data: bytes) -> list[Frame]:
        return super().feed(data.replace(b"\n", b"\n\n"))
