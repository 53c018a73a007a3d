"""Tools that a provider would run itself, such as web search. A local engine has none of them."""

from collections.abc import Iterable
from itertools import islice

from proxy.chat.repairs.messages import after_the_system_prompt
from proxy.core.errors import ApiError
from proxy.core.jsonio import Json, objects_in

_MOST_NAMED = 20
_LONGEST_NAME = 60


def _listed(kinds: Iterable[str]) -> str:
    return ", ".join(kind[:_LONGEST_NAME] for kind in islice(dict.fromkeys(kinds), _MOST_NAMED))


def note_about(kinds: Iterable[str]) -> str:
    return f"These tools are not available here: {_listed(kinds)}. Never pretend to have used them."


def refusal_of(kinds: Iterable[str]) -> ApiError:
    """Refuses a request with no other tool, since the model would make up what these had found."""
    message = (
        f"this server has no tool of the type {_listed(kinds)}, so nothing was searched, fetched "
        "or run. Only tools that come with a schema, and that the client runs itself, work here"
    )
    return ApiError(400, "unsupported_tool", message, param="tools")


def _is_hosted(tool: Json) -> bool:
    return tool.get("type") not in (None, "function", "custom") and "function" not in tool


def kinds_in(body: Json) -> list[str]:
    return [str(tool["type"]) for tool in objects_in(body.get("tools")) if _is_hosted(tool)]


def has_no_others(body: Json) -> bool:
    tools = objects_in(body.get("tools"))
    return bool(tools) and all(map(_is_hosted, tools)) and body.get("tool_choice") != "none"


def replace_by_a_note(body: Json) -> None:
    """Replaces the hosted tools in a chat's body by a note that says they are missing."""
    if not (kinds := kinds_in(body)):
        return
    body["tools"] = [tool for tool in objects_in(body["tools"]) if not _is_hosted(tool)]
    body["messages"] = after_the_system_prompt(note_about(kinds), body["messages"])
