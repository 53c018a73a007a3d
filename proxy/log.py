"""The log: one line an event, as text or JSON."""

import json
import logging
import sys
from datetime import UTC, datetime
from typing import Any

logger = logging.getLogger("turnout")

_MAX_REMEMBERED_WARNINGS = 4096


def printable(text: str) -> str:
    """Escape what could start a new line or steer a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _text_value(value: object) -> str:
    text = str(value)
    plain = text and not any(c in text for c in ' "=')
    return text if plain else json.dumps(text, ensure_ascii=False)


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    return getattr(record, "fields", {})


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        when = self.formatTime(record, "%Y-%m-%d %H:%M:%S")
        pairs = "".join(f" {key}={_text_value(value)}" for key, value in _fields(record).items())
        line = printable(f"{when} {record.levelname:<7} {record.getMessage()}{pairs}")
        return f"{line}\n{self.formatException(record.exc_info)}" if record.exc_info else line


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **_fields(record),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def configure(level: str, style: str) -> None:
    """Send Turnout's log, and its libraries' errors, to standard error."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_JsonFormatter() if style == "json" else _TextFormatter())
    logging.basicConfig(level=logging.ERROR, handlers=[handler], force=True)
    logger.setLevel(level.upper())


class Hints:
    """Warnings that are worth reading once, not on every request or poll."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def give(self, message: str) -> None:
        if message not in self._given and len(self._given) < _MAX_REMEMBERED_WARNINGS:
            self._given.add(message)
            logger.warning("%s", message)
