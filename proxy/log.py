"""The log: one line an event, as text or JSON."""

import asyncio
import contextlib
import json
import logging
import re
import sys
import time
from collections import deque
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

logger = logging.getLogger("turnout")

_MAX_REMEMBERED_WARNINGS = 4096
_NEEDS_QUOTES = re.compile(r'[ "=]').search
_Fields = dict[str, Any]


def printable(text: str) -> str:
    """Escape what could start a new line or steer a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _text_value(value: object) -> str:
    text = str(value)
    return json.dumps(text, ensure_ascii=False) if not text or _NEEDS_QUOTES(text) else text


@lru_cache(maxsize=1)
def _local_time(second: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(second))


def _text_line(when: float, level: int, message: str, fields: _Fields) -> str:
    pairs = " ".join(map("%s=%s".__mod__, fields.items()))
    if pairs.count(" ") >= len(fields) or pairs.count("=") > len(fields) or '"' in pairs:
        pairs = " ".join([f"{key}={_text_value(value)}" for key, value in fields.items()])
    line = f"{_local_time(int(when))} {logging.getLevelName(level):<7} {message} {pairs}"
    return printable(line.rstrip())


def _json_line(when: float, level: int, message: str, fields: _Fields) -> str:
    moment = datetime.fromtimestamp(when, UTC).isoformat(timespec="milliseconds")
    name = logging.getLevelName(level).lower()
    return json.dumps({"time": moment, "level": name, "message": message, **fields})


class _Output(logging.Handler):
    """Standard error. The lines of one turn of the event loop go out in one write."""

    def __init__(self, style: str) -> None:
        super().__init__()
        self._is_json = style == "json"
        self._line = _json_line if self._is_json else _text_line
        self._pending: deque[str] = deque()

    def emit(self, record: logging.LogRecord) -> None:
        fields, ending = dict(getattr(record, "fields", {})), ""
        if record.exc_info:
            trace = logging.Formatter().formatException(record.exc_info)
            fields, ending = (
                (fields | {"traceback": trace}, "") if self._is_json else (fields, f"\n{trace}")
            )
        self._pending.append(
            self._line(record.created, record.levelno, record.getMessage(), fields) + ending
        )
        self.flush()

    def add_soon(self, level: int, message: str, fields: _Fields) -> None:
        if not self._pending:
            asyncio.get_running_loop().call_soon(self.flush)
        self._pending.append(self._line(time.time(), level, message, fields))

    def flush(self) -> None:
        lines = []
        try:
            while True:  # other threads log too
                lines.append(self._pending.popleft() + "\n")
        except IndexError:
            with contextlib.suppress(OSError, ValueError):  # a full disk must not fail requests
                sys.stderr.write("".join(lines))
                sys.stderr.flush()


def configure(level: str, style: str) -> None:
    """Send Turnout's log, and its libraries' errors, to standard error."""
    logging.basicConfig(level=logging.ERROR, handlers=[_Output(style)], force=True)
    logger.setLevel(level.upper())
    # Turnout cuts a reply on purpose where it has no way to tell of an error, and logs that itself.
    logging.getLogger("uvicorn.error").filters = [
        lambda r: "ASGI callable returned" not in str(r.msg)
    ]


def log_request(level: int, fields: _Fields) -> None:
    if logger.isEnabledFor(level):
        handlers = logging.root.handlers
        # A log record costs more than routing does, so none is made unless someone else listens.
        if len(handlers) == 1 and isinstance(handlers[0], _Output):
            handlers[0].add_soon(level, "request", fields)
        else:
            logger.log(level, "request", extra={"fields": fields})


class Hints:
    """Warnings that are worth reading once, not on every request or poll."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def give(self, message: str) -> None:
        if message not in self._given and len(self._given) < _MAX_REMEMBERED_WARNINGS:
            self._given.add(message)
            logger.warning("%s", message)
