"""A scripted language model: what it writes for a request, token by token."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from proxy.core import jsonio
from proxy.core.jsonio import Json, as_object, objects_in

_TOKEN = re.compile(r" ?[A-Za-z]+|\s+|.", re.DOTALL)
_CLOSER = "¶"  # It ends a thought.


def tokenize(text: str) -> list[str]:
    return _TOKEN.findall(text)


def render(body: Json) -> str:
    """The prompt as a chat template would write it."""
    if "messages" not in body:
        return str(body.get("prompt", body.get("content", "")))
    lines = [jsonio.dumps(body["tools"]).decode()] if body.get("tools") else []
    for message in body["messages"]:
        content = message.get("content") or ""
        parts = [part.get("text", "") for part in objects_in(content)]
        thought = message.get("reasoning_content") or message.get("reasoning") or ""
        calls = [str(call["function"]["arguments"]) for call in message.get("tool_calls") or ()]
        lines.append("".join([f"{message['role']}:", thought, *(parts or [content]), *calls]))
    if continues := body.get("continue_final_message"):
        return "\n".join(lines) + _CLOSER * (continues == "content" and not content)
    switch = as_object(body.get("chat_template_kwargs")).get("enable_thinking", body.get("think"))
    is_off = switch is False or body.get("reasoning_effort") == "none"
    return "\n".join([*lines, "assistant:" + _CLOSER * is_off])


@dataclass
class Script:
    reasoning: str = ""
    answer: str = "Paris."
    # What it says once it is kept from thinking, if that differs from `answer`.
    pressed_answer: str | None = None
    calls: list[tuple[str, Json]] = field(default_factory=list)
    seconds_per_token: float = 0.0
    # Before this token it waits for the server's `gate`, or dies.
    pause_at: int | None = None
    die_at: int | None = None


class Token(NamedTuple):
    kind: str  # reasoning, content, or the name of the tool whose arguments this is part of
    text: str
    call: int = -1


@dataclass
class Generation:
    tokens: list[Token]
    finish: str

    def text(self, kind: str) -> str:
        return "".join(token.text for token in self.tokens if token.kind == kind)

    def calls(self) -> list[tuple[str, str]]:
        names = {token.call: token.kind for token in self.tokens if token.call >= 0}
        return [
            (name, "".join(token.text for token in self.tokens if token.call == position))
            for position, name in names.items()
        ]


def generate(script: Script, *, thinks: bool, prefill: Json, limit: int | None) -> Generation:
    """`prefill` is a final assistant message to go on from, or is empty."""
    reasoning = script.reasoning if thinks else ""
    answer = script.answer
    if not thinks and script.pressed_answer is not None:
        answer = script.pressed_answer
    reasoning = reasoning.removeprefix(prefill.get("reasoning_content") or "")
    answer = answer.removeprefix(prefill.get("content") or "")
    tokens = [Token("reasoning", text) for text in tokenize(reasoning)]
    tokens += [Token("content", text) for text in tokenize(answer)]
    for position, (name, arguments) in enumerate(script.calls):
        tokens += [Token(name, t, position) for t in tokenize(jsonio.dumps(arguments).decode())]
    if limit is not None and len(tokens) > limit:
        return Generation(tokens[:limit], "length")
    return Generation(tokens, "tool_calls" if script.calls else "stop")
