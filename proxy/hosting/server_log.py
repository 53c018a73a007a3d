"""What a backend's servers have printed, and which of it says why one failed."""

import re
from collections import deque
from itertools import islice

_REMEMBERED_LINES = 2000
_REMEMBERED_CHARACTERS = 256 << 10
_SEARCHED_LINES = 300
_QUOTED_LINES = 3
_COLOURS = re.compile(r"\x1b\[[\d;]*m")
# llama.cpp's time and level, vLLM's process and level, and the function that logged the line.
_PREFIX = re.compile(
    r"(?:\d+(?:\.\d+){3} )?(?:[DIWE] )?(?:\(\w+ pid=\d+\) )?(?:ERROR [\d :-]+\[\S+\] )?"
)
_IS_MARKED_AS_ERROR = re.compile(r"^\d+(?:\.\d+){3} E ")
_IS_MARKED_AS_HARMLESS = re.compile(
    r"\d+(?:\.\d+){3} [DIW] |(?:\(\w+ pid=\d+\) )?(?:INFO|WARNING)\b"
)
OUT_OF_MEMORY = re.compile(
    r"out of memory|OutOf(?:Device)?Memory|(?:failed|unable) to allocate|Free memory on device",
    re.I,
)
# The earlier the pattern, the better a line that matches it names the cause.
_CAUSES = (
    OUT_OF_MEMORY,
    re.compile(
        r"no such file|does not exist|cannot run|permission denied|already in use|couldn't bind"
        r"|corrupted|unknown model architecture|invalid (?:argument|magic)",
        re.IGNORECASE,
    ),
    re.compile(r"^[\w.]*(?:Error|Exception): "),
    _IS_MARKED_AS_ERROR,
    re.compile(r"error|fail", re.IGNORECASE),
)
# They only say that an earlier step has failed.
_ECHOES = re.compile(
    r"failed to load model(?:$|[, ]+'| from)|exiting due to|error while trying to fit"
    r"|failed to create context|see root cause above|^(?:raise|File \"|Traceback)",
    re.IGNORECASE,
)


class ServerLog:
    """It outlives each process, so that the log of one that has exited can be read."""

    def __init__(self) -> None:
        self._lines: deque[str] = deque()
        self._characters = 0
        self.count = 0  # This counts all the lines that it has ever had.

    def add(self, line: str) -> None:
        self._lines.append(line := _COLOURS.sub("", line))
        self._characters += len(line)
        self.count += 1
        while len(self._lines) > _REMEMBERED_LINES or self._characters > _REMEMBERED_CHARACTERS:
            self._characters -= len(self._lines.popleft())

    def after(self, count: int) -> list[str]:
        return list(islice(self._lines, max(len(self._lines) - (self.count - count), 0), None))


def causes_among(lines: list[str]) -> list[str]:
    """The few lines that best say why a server failed, the best first."""
    lines = lines[-_SEARCHED_LINES:]
    bare = {_PREFIX.sub("", line, count=1): line for line in lines}
    telling = {text: line for text, line in bare.items() if not _ECHOES.search(text)}
    serious = {
        text: line for text, line in telling.items() if not _IS_MARKED_AS_HARMLESS.match(line)
    }
    echoes = {text: line for text, line in bare.items() if text not in telling}
    for among in (serious, echoes):
        for cause in _CAUSES:
            found = [
                text for text, line in among.items() if cause.search(text) or cause.match(line)
            ]
            # Among lines that merely mention an error, the last are nearest to the end.
            if found:
                return found[-_QUOTED_LINES:] if cause is _CAUSES[-1] else found[:_QUOTED_LINES]
    return []


def last_among(lines: list[str]) -> list[str]:
    return [_PREFIX.sub("", line, count=1) for line in lines[-_QUOTED_LINES:]]
