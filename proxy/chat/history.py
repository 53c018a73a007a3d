"""Earlier assistant turns, put into the form that an engine reads."""

from proxy.chat.splitter import first_characters, split
from proxy.config.marker_families import THINK
from proxy.config.model_settings import ReasoningSettings
from proxy.core.jsonio import Json, as_object, objects_in

REASONING_FIELDS = ("reasoning_content", "reasoning")


def reasoning_in(message: Json) -> str:
    """Some vLLM versions send the same text under both names, so they are never joined."""
    text = message.get("reasoning_content") or message.get("reasoning")
    return text if isinstance(text, str) else ""


def texts_of(message: Json) -> list[str]:
    content = message.get("content")
    if isinstance(content, str):
        texts = [content]
    else:
        texts = [p["text"] for p in objects_in(content) if isinstance(p.get("text"), str)]
    if len(message) > 2 or "content" not in message:
        texts += [reasoning_in(message), str(message.get("name") or "")]
        for call in objects_in(message.get("tool_calls")):
            function = as_object(call.get("function"))
            # A template may give each argument tags of its own.
            texts += [f"<call>{function.get('name')}</call>", str(function.get("arguments"))]
    return texts


def is_blank(message: Json) -> bool:
    content = message.get("content")
    texts = content if isinstance(content, list) else [{"text": content or ""}]
    return not (message.get("tool_calls") or message.get("function_call")) and all(
        isinstance(text := as_object(part).get("text"), str) and not text.strip() for part in texts
    )


def without_empty_tail(body: Json) -> list[Json]:
    """Clients leave these after an empty reply, and engines refuse them or continue them."""
    messages: list[Json] = body["messages"]
    end = len(messages)
    if not body.get("continue_final_message"):
        while end > 1 and messages[end - 1].get("role") == "assistant":
            if not is_blank(messages[end - 1]):
                break
            end -= 1
    return messages[:end]


def is_continuation(messages: list[Json]) -> bool:
    return messages[-1].get("role") == "assistant"


def has_soft_switch(messages: list[Json]) -> bool:
    """Some templates stop thinking for a word in the system prompt or the latest question."""
    said = (each for each in (messages[0], messages[-1]) if each["role"] in ("system", "user"))
    texts = (text for message in said for text in texts_of(message))
    return any(word in text for text in texts for word in ("/no_think", "/nothink"))


def remove_repeated_prefill(choices: list[Json], messages: list[Json]) -> None:
    """Leave only what was added to the message that the client began."""
    prefill = messages[-1].get("content") if is_continuation(messages) else None
    for message in (as_object(choice.get("message")) for choice in choices):
        if isinstance(prefill, str) and isinstance(message.get("content"), str):
            message["content"] = message["content"].removeprefix(prefill)


def rewrite_history(
    messages: list[Json], settings: ReasoningSettings, field: str | None
) -> list[Json]:
    """Only assistant messages change, and not a final one, which is there to be continued."""
    rewritten = messages.copy()
    openers = first_characters(settings.markers)
    for position, message in enumerate(messages[:-1]):
        if message["role"] == "assistant" and _may_hold_reasoning(message, openers):
            rewritten[position] = _rewrite(message, settings, field)
    return rewritten


def _may_hold_reasoning(message: Json, openers: frozenset[str]) -> bool:
    """This is a quick test that nearly every ordinary answer fails."""
    if "reasoning_content" in message or "reasoning" in message:
        return True
    content = message.get("content")
    if not isinstance(content, str):
        return content is not None
    first = content[:1]
    return first == "<" or first in openers or first.isspace()


def _leading_text(content: object) -> str | None:
    text = as_object(content[0]).get("text") if isinstance(content, list) and content else content
    return text if isinstance(text, str) else None


def _with_leading_text(content: object, text: str) -> object:
    if not isinstance(content, list) or not content:
        return text
    if _leading_text(content) is None:
        return [{"type": "text", "text": text}, *content]
    return [{**content[0], "text": text}, *content[1:]]


def _rewrite(message: Json, settings: ReasoningSettings, field: str | None) -> Json:
    reasoning = reasoning_in(message)
    text = _leading_text(message.get("content"))
    markers = (THINK, *settings.markers) if settings.mode == "inline" else settings.markers
    parts = split(text, markers) if text and settings.mode != "raw" else None
    if not parts and not reasoning:
        return message
    if parts:
        reasoning = reasoning or parts[0]
        text = parts[1]
    # The two are equal if the reasoning was promoted to the answer.
    if settings.history == "drop" or reasoning == text:
        reasoning = ""
    rewritten = {key: value for key, value in message.items() if key not in REASONING_FIELDS}
    if reasoning and settings.history == "inline":
        family = (settings.markers or (THINK,))[0]
        text = f"{family.opens[0]}\n{reasoning}\n{family.closes[0]}\n\n{text or ''}"
    elif reasoning:
        as_sent = [name for name in REASONING_FIELDS if message.get(name)]
        names = [field] if field else as_sent or ["reasoning_content"]
        rewritten |= dict.fromkeys(names, reasoning)
    if text is not None:
        rewritten["content"] = _with_leading_text(message.get("content"), text)
    return rewritten
