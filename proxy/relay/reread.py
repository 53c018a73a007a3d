"""Why an engine read again a part of a prompt that it had been sent before."""

from enum import StrEnum, auto
from typing import NamedTuple


class RereadCause(StrEnum):
    CHANGED = auto()  # The client changed a message or the tools.
    OPTIONS = auto()  # It changed a field that the template reads.
    TEMPLATE = auto()  # The template writes a turn differently once another follows.
    REPLY = auto()  # Within a turn, the last reply did not come back as it was written.
    TRUNCATED = auto()
    MOVED = auto()  # The earlier prompt went to another backend.
    RESTARTED = auto()
    DROPPED = auto()


class Change(NamedTuple):
    message: int  # They count from 1, and 0 stands for the tools.
    role: str
    line: int  # Among the tools, this is the number of the tool.


class Reread(NamedTuple):
    cause: RereadCause
    tokens: int
    seconds: float  # It is 0 if unknown.
    is_same_conversation: bool
    change: Change | None
