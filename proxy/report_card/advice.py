"""The words for what a user could change, which depend on the engine."""

from proxy.chat.repairs.traits import Trait
from proxy.core.jsonio import Json

OWN_TEMPLATE = "Start the server with the model's own chat template, or a corrected one."
FILE_OR_TEMPLATE = (
    "Check that the model's file is whole, and that the server uses its own template."
)
TEMPLATE_WITH_TOOLS = "Start the server with a chat template that has a place for tools."
BETTER_MODEL = "For agents, use a larger model, or one that was trained to call tools."
TEMPLATE_OR_MODEL = f"Check that its template shows calls and results. {BETTER_MODEL}"
SERVER_WITH_SCHEMAS = (
    "Use a server that enforces `response_format`, and check that nothing on the way removes it."
)
LESS_THOUGHT = (
    "Set `reasoning: {budget: N}` or `reasoning: off` on the model, to spare that request."
)
ALL_REPAIRS = "Remove `repair` from the model's settings, which rules out some repairs."

_PARTS = {
    Trait.SYSTEM: "the system prompt",
    Trait.TOOLS: "the tools",
    Trait.SYSTEM_BESIDE_TOOLS: "the system prompt when there are tools",
    Trait.CALLS: "earlier calls",
    Trait.RESULTS: "the results of calls",
    Trait.SYSTEM_BEFORE_A_RESULT: "the system prompt during a tool loop",
    Trait.DEVELOPER: "developer messages",
    Trait.SECOND_SYSTEM: "a second system message",
    Trait.LATE_SYSTEM: "a late system message",
    Trait.LATE_SECOND_SYSTEM: "all but one of several system messages",
    Trait.ONLY_SYSTEM: "a system prompt with no question",
    Trait.OTHER_ROLE: "messages in unusual roles",
    Trait.REPEATED_ROLE: "a second message in the same role",
    Trait.ASSISTANT_FIRST: "an opening by the assistant",
    Trait.CALL_FIRST: "a call that opens the history",
    Trait.PARTS: "text that comes in parts",
    Trait.SEVERAL_SYSTEM_PARTS: "the later parts of a system prompt",
    Trait.SEVERAL_USER_PARTS: "the later parts of a question",
    Trait.USER_PARTS_BESIDE_TOOLS: "the tools when a question comes in parts",
    Trait.SEVERAL_ASSISTANT_PARTS: "the later parts of an earlier answer",
    Trait.SEVERAL_RESULT_PARTS: "the later parts of a result",
    Trait.TEXT_BESIDE_THOUGHT: "an earlier answer that has its thinking",
    Trait.PARTS_BESIDE_CALLS: "words in parts beside a call",
    Trait.REPEATED_CALL_IDS: "a result whose id was used before",
    Trait.RESULT_IN_PARTS: "a result that comes in parts",
    Trait.PARALLEL_CALLS: "parallel calls",
    Trait.TEXT_BESIDE_CALLS: "words beside a call",
    Trait.EARLIER_TEXT_BESIDE_CALLS: "words beside the calls of earlier turns",
    Trait.TEXT_AND_THOUGHT_BESIDE_CALLS: "words beside a thought and a call",
    Trait.ORPHAN_RESULTS: "a result whose call is gone",
    Trait.UNANSWERED_CALLS: "a call with no result",
}


def listed(lost: list[Json]) -> str:
    *others, last = (_PARTS[each["part"]] for each in lost)
    return f"{', '.join(others)} and {last}" if others else last


def allow(repairs: list[str]) -> str:
    return f"Allow {', '.join(f'`{each}`' for each in repairs)} under `repair` on the model."


def reasoning_parser(engine: str | None) -> str | None:
    if engine in ("vllm", "sglang"):
        return "With `--reasoning-parser`, the server would do that itself."
    return None


def tool_parser(engine: str | None, is_unseen: bool = False) -> str:
    if engine == "vllm":
        return "Start the server with `--enable-auto-tool-choice` and its `--tool-call-parser`."
    if engine == "sglang" and not is_unseen:
        return "Start the server with this model's `--tool-call-parser`."
    if is_unseen:
        return "If the model was trained to call tools, a template with a place for them is better."
    return "A template that shows earlier calls usually lets the server read them itself."


def budget(engine: str | None) -> str:
    if engine in ("llamacpp", "vllm", "sglang"):
        return "Set `reasoning: {budget: N}` on the model, or use a template that has the switch."
    return "Use a template that has the switch, or a model that does not think."


def cache_report(engine: str | None) -> str | None:
    flag = {"vllm": "--enable-prompt-tokens-details", "sglang": "--enable-cache-report"}
    return f"Start the server with `{flag[engine]}` to see it." if engine in flag else None


def cache(engine: str | None) -> str:
    flag = {
        "llamacpp": "--no-cache-prompt",
        "vllm": "--no-enable-prefix-caching",
        "sglang": "--disable-radix-cache",
    }
    template = "that the template writes nothing that varies, such as the time, before the history"
    if engine in flag:
        return f"Check that the server runs without `{flag[engine]}`, and {template}."
    return f"Check that the server's prompt cache is on, and {template}."
