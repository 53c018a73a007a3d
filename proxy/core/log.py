"""The log: one line an event, as text or JSON. Writing it never makes the caller wait."""

import contextlib
import json
import logging
import os
import queue
import re
import select
import threading
import time
from datetime import UTC, datetime

logger = logging.getLogger("turnout")

_MAX_REMEMBERED_WARNINGS = 4096
_MOST_WAITING_LINES = 10_000
_GATHERING_SECONDS = 0.02  # This pause lets a busy proxy wake the writer once for many lines.
_FLUSH_TIMEOUT = 1.0
_STDERR = 2
_NEEDS_QUOTES = re.compile(r'[ "=]').search


def printable(text: str) -> str:
    """Escape what could start a new line or steer a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _pairs(fields: dict[str, object]) -> str:
    pairs = ""
    for name, value in fields.items():
        needs_quotes = isinstance(value, str) and (not value or _NEEDS_QUOTES(value))
        pairs += f" {name}={json.dumps(value, ensure_ascii=False) if needs_quotes else value}"
    return pairs


class _AsText(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        moment = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(record.created))
        pairs = _pairs(getattr(record, "fields", {}))
        line = printable(f"{moment} {record.levelname:<7} {record.getMessage()}{pairs}")
        return f"{line}\n{self.formatException(record.exc_info)}" if record.exc_info else line


class _AsJson(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


class _QueuedOutput(logging.Handler):
    """A thread writes to standard error. While nobody reads that, new lines are dropped."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.SimpleQueue[logging.LogRecord | threading.Event] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._keep_writing, name="log", daemon=True)
        self._overflowed = self._unwritten = 0  # Each is counted by only one thread.

    @property
    def dropped(self) -> int:
        return self._overflowed + self._unwritten

    def start(self) -> None:
        if not self._writer.is_alive():
            self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() < _MOST_WAITING_LINES:
            self._lines.put(record)
        else:
            self._overflowed += 1

    def flush(self) -> None:
        if self._writer.is_alive():
            self._lines.put(written := threading.Event())
            written.wait(_FLUSH_TIMEOUT)

    def _line(self, record: logging.LogRecord) -> str:
        try:
            return self.format(record) + "\n"
        except Exception as error:  # No fault may end this thread.
            return f"a line of the log could not be formatted: {error!r}\n"

    def _keep_writing(self) -> None:
        reported = 0
        while True:
            batch = [self._lines.get()]
            batch += [self._lines.get() for _ in range(self._lines.qsize())]
            lines = [self._line(each) for each in batch if isinstance(each, logging.LogRecord)]
            if not _write("".join(lines)):
                self._unwritten += len(lines)
            elif (dropped := self.dropped) > reported:
                logger.warning("%d lines of this log could not be written", dropped - reported)
                reported = dropped
            for written in batch:
                if isinstance(written, threading.Event):
                    written.set()
            time.sleep(_GATHERING_SECONDS)


def _write(text: str) -> bool:
    """It avoids `sys.stderr`, since a thread stuck holding its lock would crash the exit."""
    data = memoryview(text.encode(errors="backslashreplace"))
    with contextlib.suppress(OSError):  # The disk may be full.
        while data:
            try:
                data = data[os.write(_STDERR, data) :]
            except BlockingIOError:
                select.select([], [_STDERR], [])
    return not data


output = _QueuedOutput()


def configure(level: str, style: str) -> None:
    """Send Turnout's log, and its libraries' errors, to standard error."""
    output.setFormatter(_AsJson() if style == "json" else _AsText())
    output.start()
    logging.root.handlers = [output]
    logging.root.setLevel(logging.ERROR)
    logging.captureWarnings(True)
    # No line shows where it was logged. The manual of `logging` names these switches for that.
    logging._srcfile = None
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    logger.setLevel(level.upper())
    # Turnout cuts a reply on purpose where it has no way to tell of an error, and logs that itself.
    logging.getLogger("uvicorn.error").filters = [
        lambda r: "ASGI callable returned" not in str(r.msg)
    ]


class Hints:
    """Warnings that are worth reading once, not on every request or poll."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def give(self, message: str) -> None:
        if message not in self._given and len(self._given) < _MAX_REMEMBERED_WARNINGS:
            self._given.add(message)
            logger.warning("%s", message)
