"""A chat request, put together in the one shape that every chat template accepts.

That is: one system message at the start, then roles that alternate, with each call's result
straight after it. A longer conversation must also begin as the shorter one did, or the
engine's cache is lost.
"""

from dataclasses import dataclass, field

from proxy.apis.fields import Fields, given
from proxy.chat.parts import IMAGE_FOLLOWS, left_out
from proxy.chat.request import Kind, Request
from proxy.core.jsonio import Json, as_object

_MOST_KINDS_NAMED = 20
_LONGEST_KIND = 60
# These mean something else to a chat completion, or would bring replies that cannot be shown.
_NEVER_PASSED_ON = frozenset(("messages", "n", "tools", "tool_choice", "stream_options"))


@dataclass(frozen=True, slots=True)
class Image:
    url: str


Part = str | Image


@dataclass(slots=True)
class _Turn:
    role: str
    parts: list[Part] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    answers_call: str | None = None

    def as_message(self) -> Json:
        texts = [part for part in self.parts if isinstance(part, str)]
        between = "" if self.role == "assistant" else "\n\n"  # citations split a reply mid-sentence
        content: str | list[Json] = between.join(filter(None, texts))
        if len(texts) < len(self.parts):
            content = [
                {"type": "text", "text": part}
                if isinstance(part, str)
                else {"type": "image_url", "image_url": {"url": part.url}}
                for part in self.parts
                if part
            ]
        return given(
            role=self.role,
            content=content,
            reasoning_content="\n\n".join(self.thoughts) or None,
            tool_calls=self.calls or None,
            tool_call_id=self.answers_call,
        )


class ChatRequest:
    def __init__(self) -> None:
        self._system = _Turn("system")
        self._turns: list[_Turn] = []
        self._tools: list[Json] = []
        self.call_ids: set[str] = set()
        self._omitted: dict[str, None] = {}  # the kinds of thing that were left out, in order

    def leave_out(self, kind: str) -> None:
        self._omitted[kind] = None

    def placeholder_for(self, kind: str) -> str:
        """Refusing would break the conversation for good, and silence would mislead the model."""
        self.leave_out(kind)
        return left_out(kind)

    def add_system(self, parts: list[Part]) -> None:
        texts = [part if isinstance(part, str) else self.placeholder_for("image") for part in parts]
        if not self._turns:
            self._system.parts += filter(None, texts)
        elif text := "\n\n".join(filter(None, texts)):
            # Never a user turn after a result: templates then drop the reasoning that came before.
            turn = self._turns[-1] if self._turns[-1].role == "tool" else self._turn_of("user")
            turn.parts.append(f"<system-message>\n{text}\n</system-message>")

    def add(self, role: str, parts: list[Part]) -> None:
        if parts:
            self._turn_of(role).parts += parts

    def add_reasoning(self, text: str) -> None:
        if text:
            self._turn_of("assistant").thoughts.append(text)

    def add_call(self, identity: str, name: str, arguments: str) -> None:
        self.call_ids.add(identity)
        function = {"name": name, "arguments": arguments}
        call = {"id": identity, "type": "function", "function": function}
        self._turn_of("assistant").calls.append(call)

    def add_result(self, identity: str, parts: list[Part]) -> None:
        """Its images follow in a user message, the only place where templates take them."""
        images: list[Part] = [part for part in parts if isinstance(part, Image)]
        texts: list[Part] = [part if isinstance(part, str) else IMAGE_FOLLOWS for part in parts]
        turns, at = self._turns, len(self._turns)
        if at > 1 and turns[-1].role == "user" and (turns[-2].calls or turns[-2].role == "tool"):
            at -= 1
        turns.insert(at, _Turn("tool", texts, answers_call=identity))
        self.add("user", images)

    def add_tool(
        self, name: str, about: str | None, parameters: Json | None, strict: bool | None = None
    ) -> None:
        parameters = parameters or {"type": "object", "properties": {}}
        function = given(
            name=name, description=about or "", parameters=parameters, strict=strict or None
        )
        self._tools.append({"type": "function", "function": function})

    def has_tool(self, name: str) -> bool:
        return any(tool["function"]["name"] == name for tool in self._tools)

    def messages(self) -> list[Json]:
        turns = [self._system, *self._turns] if self._system.parts else self._turns
        return [turn.as_message() for turn in turns]

    def tool_fields(self, choice: str, only: list[str] | None, parallel: bool) -> Json:
        """A named tool becomes the only one, since not every engine obeys a name."""
        tools = [t for t in self._tools if only is None or t["function"]["name"] in only]
        if not tools:
            return {}
        return {"tools": tools, "tool_choice": choice, "parallel_tool_calls": parallel}

    def as_request(self, asked: Fields, own_fields: frozenset[str], fields: Json) -> Request:
        """Any field that is not the API's own, such as `min_p`, is taken to be for the engine."""
        asked.optional("model", str)
        asked.optional("stream", bool)
        dropped = own_fields | _NEVER_PASSED_ON
        body = given(**{k: v for k, v in asked.values.items() if k not in dropped}) | fields
        last = body["messages"][-1]
        if last["role"] == "assistant" and last["content"] and "tool_calls" not in last:
            body |= {"continue_final_message": True, "add_generation_prompt": False}
        kinds = [kind[:_LONGEST_KIND] for kind in self._omitted][:_MOST_KINDS_NAMED]
        user = asked.values.get("safety_identifier")
        user = user or as_object(asked.values.get("metadata")).get("user_id")
        return Request(Kind.CHAT, "/v1/chat/completions", body, omitted=", ".join(kinds), user=user)

    def _turn_of(self, role: str) -> _Turn:
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role))
        return self._turns[-1]


def schema_format(schema: Json, name: str = "output", strict: bool | None = None) -> Json:
    return {"type": "json_schema", "json_schema": given(name=name, schema=schema, strict=strict)}
