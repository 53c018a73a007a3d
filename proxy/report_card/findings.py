"""What a report card holds."""

from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import NamedTuple


class Check(StrEnum):
    ANSWERS = auto()
    THINKS = auto()
    STOPS_THINKING = auto()
    SEES_TOOLS = auto()
    CALLS_TOOLS = auto()
    USES_RESULTS = auto()
    KEEPS_TO_SCHEMA = auto()
    REUSES_CACHE = auto()
    READS_HISTORIES = auto()


class Verdict(StrEnum):
    OK = auto()
    REPAIRED = auto()  # It has a lack, and Turnout was seen to make up for it.
    FAILS = auto()  # A client would feel it, even through Turnout.
    UNKNOWN = auto()
    NOT_APPLICABLE = auto()


class Finding(NamedTuple):
    verdict: Verdict
    found: str
    turnout: str | None = None  # what Turnout does about a lack
    advice: str | None = None  # what the user could change


@dataclass
class ReportCard:
    model: str
    backend: str
    error: str | None = None  # why it gave no reply at all
    is_for_chat: bool = True
    engine: str | None = None
    window: int | None = None
    cap: int | None = None
    reports_slots: bool = True
    tokens_per_second: float | None = None
    template: dict[str, object] | None = None
    checks: dict[Check, Finding] = field(default_factory=dict)
