"""The names by which the config, the log, a header and a metric know each repair."""

from enum import StrEnum, auto


class Repair(StrEnum):
    # Of a request
    EFFORT_LEVEL = auto()
    TEMPLATE_ARGUMENTS = auto()
    STREAM_OPTIONS = auto()
    EMPTY_TOOLS = auto()
    NAMED_TOOL_CHOICE = auto()
    JSON_FORMAT = auto()
    SCHEMA_SHAPES = auto()
    SCHEMA_TYPE_LISTS = auto()
    SCHEMA_PATTERNS = auto()
    SCHEMA_BOUNDS = auto()
    NULL_FIELDS = auto()
    EXTRA_FIELDS = auto()
    UNKNOWN_PARTS = auto()
    OLD_IMAGES = auto()
    OLD_VIDEOS = auto()
    OLD_AUDIO = auto()
    MISPLACED_IMAGES = auto()
    INCOMPLETE_CALLS = auto()
    BROKEN_ARGUMENTS = auto()
    TOOLS_IN_PROMPT = auto()
    DEVELOPER_ROLE = auto()
    UNKNOWN_ROLE = auto()
    ORPHAN_RESULTS = auto()
    MISSING_RESULTS = auto()
    SHORT_CALL_IDS = auto()
    EMPTY_MESSAGES = auto()
    LATE_SYSTEM = auto()
    SYSTEM_AS_USER = auto()
    NO_USER_TURN = auto()
    FINAL_ASSISTANTS = auto()
    PREFILL = auto()
    ALTERNATION = auto()
    PARALLEL_CALLS = auto()
    TEXT_BESIDE_CALLS = auto()
    TEXT_BESIDE_THINKING = auto()
    TOOLS_AS_TEXT = auto()
    TEXT_PARTS = auto()
    # Of a reply
    CALL_IN_TEXT = auto()
    CALL_ID = auto()
    CALL_NAME = auto()
    CALL_ARGUMENTS = auto()
    FINISH_REASON = auto()
    UNPARSED_OUTPUT = auto()


ALL_REPAIRS = frozenset(Repair)
