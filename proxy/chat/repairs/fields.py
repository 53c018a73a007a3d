"""A request's own fields, beside its messages."""

import re
from collections.abc import Sequence

from proxy.chat.request import forces_tool_call
from proxy.config.model_settings import EFFORTS
from proxy.core.jsonio import Json, as_object, objects_in

_LEVELS = ("none", *EFFORTS)
_LIST_OF_LEVELS = re.compile(
    r"(?:supported \w+(?: are|:)|must be|should be|expected one of)(.*?)(?:\bgot\b|$)",
    re.IGNORECASE | re.MULTILINE,
)
_NO_LEVELS = re.compile(r"for this model|does not support thinking|Model settings are not")
_EFFORT_PLACES = {"reasoning": "effort", "chat_template_kwargs": "reasoning_effort"}


def _without(body: Json, *names: str) -> Json:
    return {name: value for name, value in body.items() if name not in names}


def accepted_levels(refusal: str, refused: Json, known: Sequence[str] | None) -> tuple[str, ...]:
    """Returns the levels that the refusal lists, or else all but the one that was sent."""
    sent = [refused.get("reasoning_effort")]
    sent += [as_object(refused.get(outer)).get(key) for outer, key in _EFFORT_PLACES.items()]
    listed = set(re.findall(r"\w+", " ".join(_LIST_OF_LEVELS.findall(refusal)))) & {*_LEVELS}
    possible = () if _NO_LEVELS.search(refusal) else listed or (_LEVELS if known is None else known)
    return tuple(level for level in _LEVELS if level in possible and level not in sent)


def effort_level(body: Json, accepted: Sequence[str]) -> Json:
    """The nearest level, and the higher of two. Thinking is never switched on or off by this."""

    def mended(holder: Json, key: str) -> Json:
        level = holder.get(key)
        if level is None or level in accepted:
            return holder
        others = [each for each in reversed(accepted) if each != "none"]
        if level not in _LEVELS[1:] or not others:
            return _without(holder, key)
        rank = _LEVELS.index
        return {**holder, key: min(others, key=lambda each: abs(rank(each) - rank(level)))}

    inner = {o: mended(body[o], k) for o, k in _EFFORT_PLACES.items() if as_object(body.get(o))}
    return mended(body, "reasoning_effort") | inner


def template_arguments(body: Json) -> Json:
    return _without(body, "chat_template_kwargs")


def thinking_budget(body: Json) -> Json:
    """Turnout keeps the budget by itself then."""
    return _without(body, "thinking_token_budget")


def stream_options(body: Json) -> Json:
    return body if body.get("stream") else _without(body, "stream_options")


def empty_tools(body: Json) -> Json:
    """A call that is demanded, with no tool to call, stays the client's mistake."""
    if body.get("tools") or forces_tool_call(body):
        return body
    return _without(body, "tools", "tool_choice", "parallel_tool_calls")


def named_tool_choice(body: Json) -> Json:
    """The tools that it names become the only ones."""
    choice = as_object(body.get("tool_choice"))
    allowed = as_object(choice.get("allowed_tools"))
    named = objects_in(allowed.get("tools")) or [choice]
    names = {str(as_object(each.get("function") or each).get("name")) for each in named}
    tools = objects_in(body.get("tools")) if choice else []
    kept = [tool for tool in tools if str(as_object(tool.get("function")).get("name")) in names]
    return {**body, "tools": kept, "tool_choice": allowed.get("mode", "required")} if kept else body


def json_format(body: Json) -> Json:
    """The spelling of a schema that llama-cpp-python knows."""
    wanted = as_object(body.get("response_format"))
    if wanted.get("type") != "json_schema":
        return body
    schema = as_object(wanted.get("json_schema")).get("schema") or {}
    return {**body, "response_format": {"type": "json_object", "schema": schema}}
