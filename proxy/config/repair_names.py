"""The names by which the config, the log, a header and a metric know each repair, and its job."""

from enum import StrEnum, auto


class Repair(StrEnum):
    # These repair a request.
    EFFORT_LEVEL = auto()
    TEMPLATE_ARGUMENTS = auto()
    THINKING_BUDGET = auto()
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
    IMAGE_FORMAT = auto()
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
    # These repair a reply.
    CALL_IN_TEXT = auto()
    CALL_ID = auto()
    CALL_NAME = auto()
    CALL_ARGUMENTS = auto()
    ARGUMENT_TYPES = auto()
    INVALID_CALL = auto()
    REQUIRED_CALL = auto()
    FINISH_REASON = auto()
    UNPARSED_OUTPUT = auto()


ALL_REPAIRS = frozenset(Repair)

DESCRIPTIONS: dict[str, str] = {
    Repair.EFFORT_LEVEL: "The nearest level of effort that the model accepts is sent, or none.",
    Repair.TEMPLATE_ARGUMENTS: "`chat_template_kwargs` is left out for a server that refuses it.",
    Repair.THINKING_BUDGET: "Turnout keeps a thinking budget that the server refuses.",
    Repair.STREAM_OPTIONS: "`stream_options` is left out of a request that is not streamed.",
    Repair.EMPTY_TOOLS: "An empty list of tools is left out.",
    Repair.NAMED_TOOL_CHOICE: "The tool that `tool_choice` names becomes the only one, and is "
    "required.",
    Repair.JSON_FORMAT: "A `json_schema` format becomes `json_object` with that schema.",
    Repair.SCHEMA_SHAPES: "Malformed keywords in a schema are corrected or left out.",
    Repair.SCHEMA_TYPE_LISTS: "A list of types in a schema becomes its first.",
    Repair.SCHEMA_PATTERNS: "A pattern that the server cannot enforce moves to the description.",
    Repair.SCHEMA_BOUNDS: "A bound that the server cannot enforce moves to the description.",
    Repair.NULL_FIELDS: "Null fields are left out of messages.",
    Repair.EXTRA_FIELDS: "Fields that the server refuses are left out of messages.",
    Repair.UNKNOWN_PARTS: "A part of a type that the server refuses becomes text.",
    Repair.OLD_IMAGES: "A note stands for an earlier image that the model cannot take.",
    Repair.OLD_VIDEOS: "A note stands for an earlier video that the model cannot take.",
    Repair.OLD_AUDIO: "A note stands for an earlier recording that the model cannot take.",
    Repair.MISPLACED_IMAGES: "An image in a system or tool message moves to a user message.",
    Repair.IMAGE_FORMAT: "An image that the server cannot load is converted, or becomes a note.",
    Repair.INCOMPLETE_CALLS: "An earlier call gets the id, type or name that it lacks.",
    Repair.BROKEN_ARGUMENTS: "The arguments of an earlier call are made valid JSON.",
    Repair.TOOLS_IN_PROMPT: "The tools are described in the prompt, since the template has no "
    "place for them.",
    Repair.DEVELOPER_ROLE: "A `developer` message becomes a `system` message.",
    Repair.UNKNOWN_ROLE: "A message in an unknown role gets a usual one.",
    Repair.ORPHAN_RESULTS: "A tool's result moves to its call, or is quoted if the call is gone.",
    Repair.MISSING_RESULTS: "A call with no result gets one that says it was interrupted.",
    Repair.SHORT_CALL_IDS: "The ids of calls become nine letters and digits, as Mistral requires.",
    Repair.EMPTY_MESSAGES: "An empty reply is left out, and an empty question or result gets a "
    "placeholder.",
    Repair.LATE_SYSTEM: "The first system messages are joined, and a later one becomes a note in "
    "its turn.",
    Repair.SYSTEM_AS_USER: "The system prompt goes at the start of the first user message.",
    Repair.NO_USER_TURN: "A history with no user message gets a short one.",
    Repair.FINAL_ASSISTANTS: "A history that ends with several replies gets the message "
    "`Continue.`",
    Repair.PREFILL: "A last reply that the server cannot go on from gets the message `Continue.`",
    Repair.ALTERNATION: "Messages are joined or added, so that the roles alternate.",
    Repair.PARALLEL_CALLS: "Each earlier call gets a message of its own.",
    Repair.TEXT_BESIDE_CALLS: "The model's words beside a call are quoted in its result.",
    Repair.TEXT_BESIDE_THINKING: "The model's words beside a call join its thinking.",
    Repair.TOOLS_AS_TEXT: "Earlier calls and their results are written as text.",
    Repair.TEXT_PARTS: "A list of texts becomes one string.",
    Repair.CALL_IN_TEXT: "A call that the model left as text becomes a real call.",
    Repair.CALL_ID: "A call gets a unique id and a type.",
    Repair.CALL_NAME: "Markers and prefixes are taken off the name of a tool.",
    Repair.CALL_ARGUMENTS: "A call's arguments become a string of JSON.",
    Repair.ARGUMENT_TYPES: "An argument gets the type that the tool's schema declares.",
    Repair.INVALID_CALL: "The model is asked again for a call that does not match its schema.",
    Repair.REQUIRED_CALL: "The model is asked again for a call that was required.",
    Repair.FINISH_REASON: "A complete call ends with `tool_calls`, and one that was cut with "
    "`length`.",
    Repair.UNPARSED_OUTPUT: "A server that cannot parse its own model's output is asked again.",
}
