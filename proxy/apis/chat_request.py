"""A chat request, put together in the one shape that every chat template accepts.

That is: one system message at the start, then roles that alternate, with each call's result
straight after it. A longer conversation must also begin as the shorter one did, or the
engine's cache is lost.
"""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field

from proxy.apis.fields import Fields, given
from proxy.chat import hosted_tools
from proxy.chat.parts import as_system_text, left_out
from proxy.chat.request import Kind, Request
from proxy.core import jsonio
from proxy.core.jsonio import Json, as_object

_MOST_KINDS_NAMED = 20
_LONGEST_KIND = 60
# These hold ciphertext, pixels or ids, which would only fill the window.
_UNREADABLE_FIELDS = ("encrypted_", "signature", "cache_control", "fingerprint")
_LONGEST_WORD = 2000
_SUMMARY = "The earlier conversation has been replaced by this summary of it:"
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
        # Citations split a reply mid-sentence.
        between = "" if self.role == "assistant" else "\n\n"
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
    """Owns the turns and tools of a chat that another API's reader is building.

    It keeps a list of whatever had to be left out, so that the client can be told.
    """

    def __init__(self) -> None:
        self._system = _Turn("system")
        self._turns: list[_Turn] = []
        self._tools: dict[str, Json] = {}
        self._switched_off: dict[str, Json] = {}  # A later item may bring these tools back.
        self._lacking: dict[str, None] = {}  # The model cannot be given these tools.
        self._may_continue = True
        self._has_result_images = False
        self.call_ids: set[str] = set()
        self._omitted: dict[str, None] = {}  # the kinds of thing that were left out, in order

    def leave_out(self, kind: str) -> None:
        self._omitted[kind] = None

    def placeholder_for(self, kind: str) -> str:
        """Refusing would break the conversation for good, and silence would mislead the model."""
        self.leave_out(kind)
        return left_out(kind)

    def add_as_text(self, kind: str, item: Json, role: str = "system") -> None:
        """Adds an item that has no counterpart in a chat, such as the work of a hosted tool."""
        fields = {name: value for name, value in item.items() if name not in ("type", "id")}
        text = f"[{kind[:_LONGEST_KIND]}: {jsonio.dumps(_readable(fields)).decode()}]"
        if role == "system":
            self.add_system([text])
        else:
            self.add(role, [f"{text}\n"])
        self.end_turn()

    def add_summary(self, summary: str) -> None:
        self.add("user", [f"{_SUMMARY}\n\n{summary}"])

    def end_turn(self) -> None:
        """The last item was no message, so the assistant's before it is not continued."""
        self._may_continue = False

    def add_system(self, parts: list[Part]) -> None:
        texts = [part if isinstance(part, str) else self.placeholder_for("image") for part in parts]
        if not self._turns:
            self._system.parts += filter(None, texts)
        elif text := "\n\n".join(filter(None, texts)):
            # No user turn may follow a result, or templates drop the reasoning that came before.
            turn = self._turns[-1] if self._turns[-1].role == "tool" else self._turn_of("user")
            turn.parts.append(as_system_text(text))

    def add(self, role: str, parts: list[Part]) -> None:
        if parts:
            self._turn_of(role).parts += parts
            self._may_continue = True

    def add_reasoning(self, text: str) -> None:
        if text:
            self._turn_of("assistant").thoughts.append(text)

    def add_call(self, identity: str, name: str, arguments: str) -> None:
        self.call_ids.add(identity)
        function = {"name": name, "arguments": arguments}
        call = {"id": identity, "type": "function", "function": function}
        self._turn_of("assistant").calls.append(call)

    def add_result(self, identity: str, parts: list[Part]) -> None:
        self._has_result_images |= any(isinstance(part, Image) for part in parts)
        turns = self._turns
        at = len(self._turns)
        if at > 1 and turns[-1].role == "user" and (turns[-2].calls or turns[-2].role == "tool"):
            at -= 1
        turns.insert(at, _Turn("tool", list(parts), answers_call=identity))

    def add_tool(
        self, name: str, about: str | None, parameters: Json | None, strict: bool | None = None
    ) -> None:
        parameters = parameters or {"type": "object", "properties": {}}
        function = given(
            name=name, description=about or "", parameters=parameters, strict=strict or None
        )
        self._tools[name] = {"type": "function", "function": function}

    def lacks_tool(self, kind: str) -> None:
        self.leave_out(kind)
        self._lacking[kind] = None

    def switch_tools(self, names: Iterable[str], *, on: bool) -> None:
        source, goal = (
            (self._switched_off, self._tools) if on else (self._tools, self._switched_off)
        )
        goal |= {name: source.pop(name) for name in sorted(names) if name in source}

    def switch_off_all_tools(self) -> None:
        self.switch_tools(list(self._tools), on=False)

    def messages(self) -> list[Json]:
        """Call it once the tools are known, since the model is told which it does not have."""
        system = self._system
        turns = self._turns
        if self._lacking:
            system = _Turn("system", [*system.parts, hosted_tools.note_about(self._lacking)])
        if turns and turns[-1].role == "assistant" and not (self._may_continue or turns[-1].calls):
            turns = [*turns, _Turn("user", ["Continue."])]
        return [turn.as_message() for turn in ([system, *turns] if system.parts else turns)]

    def tool_fields(self, choice: str, only: Container[str] | None, parallel: bool) -> Json:
        """A named tool becomes the only one, since not every engine obeys a name."""
        tools = [tool for name, tool in self._tools.items() if only is None or name in only]
        if tools:
            return {"tools": tools, "tool_choice": choice, "parallel_tool_calls": parallel}
        if self._lacking and choice != "none":
            raise hosted_tools.refusal_of(self._lacking)
        return {}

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
        return Request(
            Kind.CHAT,
            "/v1/chat/completions",
            body,
            omitted=", ".join(kinds),
            user=user,
            has_result_images=self._has_result_images,
        )

    def _turn_of(self, role: str) -> _Turn:
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role))
        return self._turns[-1]


def _readable(value: object) -> object:
    if isinstance(value, dict):
        kept = (name for name in value if not name.startswith(_UNREADABLE_FIELDS))
        return {name: _readable(value[name]) for name in kept}
    if isinstance(value, list):
        return list(map(_readable, value))
    is_encoded = isinstance(value, str) and len(value) > _LONGEST_WORD and value.isascii()
    return "[data left out]" if is_encoded and " " not in str(value)[:_LONGEST_WORD] else value


def schema_format(schema: Json, name: str = "output", strict: bool | None = None) -> Json:
    return {"type": "json_schema", "json_schema": given(name=name, schema=schema, strict=strict)}
