"""The things in a request that some template leaves out, and whether a request has them."""

from collections.abc import Callable
from enum import StrEnum, auto
from itertools import dropwhile, pairwise

from proxy.chat.history import reasoning_in
from proxy.chat.repairs.messages import Messages, calls_of, has_text
from proxy.chat.repairs.past_calls import has_orphan_results, has_unanswered_calls
from proxy.chat.repairs.roles import ROLES
from proxy.core.jsonio import Json


class Trait(StrEnum):
    SYSTEM = auto()
    TOOLS = auto()
    SYSTEM_BESIDE_TOOLS = auto()
    CALLS = auto()
    RESULTS = auto()
    SYSTEM_BEFORE_A_RESULT = auto()
    DEVELOPER = auto()
    SECOND_SYSTEM = auto()
    LATE_SYSTEM = auto()
    LATE_SECOND_SYSTEM = auto()
    ONLY_SYSTEM = auto()
    OTHER_ROLE = auto()
    REPEATED_ROLE = auto()
    ASSISTANT_FIRST = auto()
    CALL_FIRST = auto()
    PARTS = auto()
    SEVERAL_SYSTEM_PARTS = auto()
    SEVERAL_USER_PARTS = auto()
    USER_PARTS_BESIDE_TOOLS = auto()
    SEVERAL_ASSISTANT_PARTS = auto()
    RESULT_IN_PARTS = auto()
    SEVERAL_RESULT_PARTS = auto()
    TEXT_BESIDE_THOUGHT = auto()
    PARALLEL_CALLS = auto()
    TEXT_BESIDE_CALLS = auto()
    EARLIER_TEXT_BESIDE_CALLS = auto()
    TEXT_AND_THOUGHT_BESIDE_CALLS = auto()
    PARTS_BESIDE_CALLS = auto()
    ORPHAN_RESULTS = auto()
    REPEATED_CALL_IDS = auto()
    UNANSWERED_CALLS = auto()


def _is_system(message: Json) -> bool:
    return message["role"] in ("system", "developer")


def _turns(messages: Messages) -> Messages:
    return list(dropwhile(_is_system, messages))


def _is_in_parts(message: Json) -> bool:
    return isinstance(message.get("content"), list)


def _has_text_beside_calls(message: Json) -> bool:
    return bool(calls_of(message)) and has_text(message)


def _has_earlier_text_beside_calls(messages: Messages) -> bool:
    """Only turns count that the model has since ended with an answer."""
    later = dropwhile(lambda message: not _has_text_beside_calls(message), messages)
    return any(each["role"] == "assistant" and not calls_of(each) for each in later)


def _repeats_a_role(messages: Messages) -> bool:
    return any(a["role"] == b["role"] in ("user", "assistant") for a, b in pairwise(messages))


def _has_a_late_second_system(messages: Messages) -> bool:
    return any(map(_is_system, _turns(messages))) and sum(map(_is_system, messages)) > 1


def _repeats_a_call_id(messages: Messages) -> bool:
    ids = [str(each.get("tool_call_id")) for each in messages if each["role"] == "tool"]
    return len(set(ids)) < len(ids)


def _several_parts(*roles: str) -> Callable[[Messages], bool]:
    return _any(lambda m: m["role"] in roles and _is_in_parts(m) and len(m["content"]) > 1)


def _any(test: Callable[[Json], object]) -> Callable[[Messages], bool]:
    return lambda messages: any(map(test, messages))


_IN_MESSAGES: dict[Trait, Callable[[Messages], bool]] = {
    Trait.SYSTEM: lambda messages: _is_system(messages[0]),
    Trait.TOOLS: lambda messages: True,
    Trait.SYSTEM_BESIDE_TOOLS: lambda messages: _is_system(messages[0]),
    Trait.CALLS: _any(calls_of),
    Trait.RESULTS: _any(lambda m: m["role"] == "tool"),
    Trait.SYSTEM_BEFORE_A_RESULT: lambda ms: _is_system(ms[0]) and ms[-1]["role"] == "tool",
    Trait.DEVELOPER: _any(lambda m: m["role"] == "developer"),
    Trait.SECOND_SYSTEM: lambda messages: len(messages) > 1 and all(map(_is_system, messages[:2])),
    Trait.LATE_SYSTEM: lambda messages: any(map(_is_system, _turns(messages))),
    Trait.LATE_SECOND_SYSTEM: _has_a_late_second_system,
    Trait.ONLY_SYSTEM: lambda messages: all(map(_is_system, messages)),
    Trait.OTHER_ROLE: _any(lambda m: m["role"] not in ROLES),
    Trait.REPEATED_ROLE: _repeats_a_role,
    Trait.ASSISTANT_FIRST: lambda ms: any(m["role"] == "assistant" for m in _turns(ms)[:1]),
    Trait.CALL_FIRST: lambda messages: any(map(calls_of, _turns(messages)[:1])),
    Trait.PARTS: _any(_is_in_parts),
    Trait.SEVERAL_SYSTEM_PARTS: _several_parts("system", "developer"),
    Trait.SEVERAL_USER_PARTS: _several_parts("user"),
    Trait.USER_PARTS_BESIDE_TOOLS: _several_parts("user"),
    Trait.SEVERAL_ASSISTANT_PARTS: _several_parts("assistant"),
    Trait.SEVERAL_RESULT_PARTS: _several_parts("tool"),
    Trait.TEXT_BESIDE_THOUGHT: _any(lambda m: reasoning_in(m) and has_text(m)),
    Trait.RESULT_IN_PARTS: _any(lambda m: m["role"] == "tool" and _is_in_parts(m)),
    Trait.PARALLEL_CALLS: _any(lambda m: len(calls_of(m)) > 1),
    Trait.TEXT_BESIDE_CALLS: _any(_has_text_beside_calls),
    Trait.EARLIER_TEXT_BESIDE_CALLS: _has_earlier_text_beside_calls,
    Trait.TEXT_AND_THOUGHT_BESIDE_CALLS: _any(
        lambda m: _has_text_beside_calls(m) and reasoning_in(m)
    ),
    Trait.PARTS_BESIDE_CALLS: _any(lambda m: calls_of(m) and _is_in_parts(m)),
    Trait.REPEATED_CALL_IDS: _repeats_a_call_id,
    Trait.ORPHAN_RESULTS: has_orphan_results,
    Trait.UNANSWERED_CALLS: has_unanswered_calls,
}


_ONLY_WITH_TOOLS = (
    Trait.TOOLS,
    Trait.SYSTEM_BESIDE_TOOLS,
    Trait.USER_PARTS_BESIDE_TOOLS,
    Trait.CALL_FIRST,
)


def has_trait(body: Json, trait: Trait) -> bool:
    if trait in _ONLY_WITH_TOOLS and not body.get("tools"):
        return False
    return _IN_MESSAGES[trait](body["messages"])
