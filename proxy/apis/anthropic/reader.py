"""Anthropic's Messages API, read as a chat request."""

from proxy.apis.anthropic.writer import MessagesWriter, error_body
from proxy.apis.api import Api, Reading, Upload, required_objects
from proxy.apis.chat_request import ChatRequest, Image, Part, schema_format
from proxy.apis.fields import Fields, given
from proxy.apis.limit_headers import as_anthropic
from proxy.core import jsonio
from proxy.core.errors import ApiError
from proxy.core.jsonio import Json, as_object

# Claude Code puts this first, and changes it between conversations.
_BILLING_LINE = "x-anthropic-billing-header:"
_TOOL_CHOICES = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
_OWN_FIELDS = frozenset(
    (
        *("system", "stop_sequences", "thinking", "output_config", "output_format"),
        *("metadata", "cache_control", "context_management", "container", "mcp_servers"),
        *("service_tier", "speed", "inference_geo", "diagnostics", "thread", "billing_policy"),
        *("fallbacks", "fallback_credit_token", "server_timeout_minutes"),
    )
)
_PARTS = ("image", "document", "search_result", "tool_reference")
_UNSUPPORTED = {
    "compaction": "ask the model for a summary in a message",
    "resumption": "send the request again",
}
_ABOUT_BASH = "Runs a command in a bash shell, which keeps its state from one call to the next."
_BASH_PARAMETERS = {
    "type": "object",
    "properties": {
        "command": {"type": "string"},
        "restart": {"type": "boolean", "description": "Start a new shell, and run nothing."},
    },
}


class _Reader:
    """Translates one Messages request into a chat. It lives only while the body is read."""

    def __init__(self, upload: Upload) -> None:
        self._request = Fields(upload.json())
        self._chat = ChatRequest()
        self._limits = upload.limits

    def read(self) -> Reading:
        request = self._request
        chat = self._chat
        limits = self._limits
        required_objects(request.values, "messages", limits.messages)
        request.optional("max_tokens", int)
        self._refuse_the_unsupported()
        self._read_tools()
        self._read_system(request, "system")
        for message in request.each("messages"):
            self._read_message(message)
        messages = chat.messages()
        if not messages:
            raise request.complaint("messages", "has no content")
        output = request.section("output_config")
        wanted = (
            output.section("format")
            if "format" in output.values
            else request.section("output_format")
        )
        fields = given(
            messages=messages,
            stop=request.optional("stop_sequences", list) or None,
            response_format=schema_format(wanted.required("schema", dict))
            if wanted.values
            else None,
        )
        fields |= self._tool_fields() | self._thinking_fields(output)
        translated = chat.as_request(request, _OWN_FIELDS, fields)
        call_ids = chat.call_ids
        return (
            translated._replace(expects_thinking=self._asks_for_thinking),
            lambda model, _: MessagesWriter(model, call_ids),
        )

    def _refuse_the_unsupported(self) -> None:
        request = self._request
        request.refuse(_UNSUPPORTED)
        if request.section("thread").optional("type", str) not in (None, "create"):
            message = "`thread` is not supported; send the whole conversation in `messages`"
            # This code makes Claude Code send the whole conversation instead.
            details = {"error_code": "thread_unsupported_request"}
            raise ApiError(400, "invalid_request", message, param="thread", details=details)

    def _read_system(self, holder: Fields, name: str) -> None:
        blocks = (block for block in holder.parts(name) if not self._changes_tools(block))
        self._chat.add_system([_without_billing_line(self._part(block)) for block in blocks])

    def _changes_tools(self, block: Fields) -> bool:
        """Returns whether the block changes the tools, and makes the change if so."""
        if (kind := block.required("type", str)) not in ("tool_addition", "tool_removal"):
            return False
        tool = block.section("tool")
        if "definition" in tool.values:
            self._declare(tool.section("definition"))
        elif name := tool.optional("name", str):
            self._chat.switch_tools([name], on=kind == "tool_addition")
        self._chat.end_turn()
        return True

    def _read_message(self, message: Fields) -> None:
        chat = self._chat
        role = message.one_of("role", "user", "assistant", "system")
        if role == "system":
            self._read_system(message, "content")
            return
        for block in message.parts("content"):
            kind = block.required("type", str)
            if kind == "thinking":
                chat.add_reasoning(block.required("thinking", str))
            elif kind == "tool_use":
                arguments = jsonio.dumps(block.optional("input", dict) or {}).decode()
                chat.add_call(block.required("id", str), block.required("name", str), arguments)
            elif kind == "tool_result":
                parts = [self._part(part) for part in block.parts("content")]
                failed = ["The tool failed."] if block.optional("is_error", bool) else []
                chat.add_result(block.required("tool_use_id", str), [*failed, *parts])
            elif kind == "compaction":
                self._read_compaction(block)
            elif kind == "redacted_thinking":  # It holds nothing but ciphertext.
                chat.leave_out(kind)
            elif self._changes_tools(block):
                continue
            elif kind == "text" or (role == "user" and kind in _PARTS):
                chat.add(role, [self._part(block)])
            else:  # Any other block, such as the work of a hosted tool, has no counterpart.
                chat.add_as_text(kind, block.values, role)

    def _read_compaction(self, block: Fields) -> None:
        if summary := block.optional("content", str):
            self._chat.add_summary(summary)
        for change in block.each("tool_changes"):
            self._changes_tools(change)

    def _part(self, block: Fields) -> Part:
        kind = block.required("type", str)
        if kind == "text":
            return block.required("text", str)
        if kind == "tool_reference":
            return f"The tool {block.required('tool_name', str)} is available."
        if kind == "search_result":
            return self._labelled(block, self._texts(block, "content"), "title", "source")
        source = block.section("source") if kind in ("image", "document") else Fields({})
        form = source.required("type", str) if kind == "image" else source.optional("type", str)
        if kind == "image" and form == "base64":
            return Image(
                f"data:{source.required('media_type', str)};base64,{source.required('data', str)}"
            )
        if kind == "image" and form == "url":
            return Image(source.required("url", str))
        if kind == "document" and form in ("text", "content"):
            return self._labelled(
                block,
                self._texts(source, "data" if form == "text" else "content"),
                "title",
                "context",
            )
        return self._chat.placeholder_for(kind)

    @staticmethod
    def _labelled(block: Fields, texts: list[str], *labels: str) -> str:
        return "\n".join(filter(None, [*(block.optional(name, str) for name in labels), *texts]))

    def _texts(self, holder: Fields, name: str) -> list[str]:
        return [
            part.optional("text", str) or self._chat.placeholder_for(part.required("type", str))
            for part in holder.parts(name)
            if part.values.get("text") != ""
        ]

    def _read_tools(self) -> None:
        request = self._request
        for tool in request.each("tools"):
            self._declare(tool)
        for name in ("mcp_servers", "container"):
            if request.values.get(name):
                self._chat.lacks_tool(name)

    def _declare(self, tool: Fields) -> None:
        chat = self._chat
        kind = tool.optional("type", str) or "custom"
        if kind in ("custom", "function"):  # The second is OpenAI's shape, sent by mistake.
            about = tool.optional("description", str)
            schema = tool.required("input_schema", dict)
            if examples := tool.optional("input_examples", list):
                listed = f"Examples of its input: {jsonio.dumps(examples).decode()}"
                about = f"{about}\n\n{listed}" if about else listed
            chat.add_tool(tool.required("name", str), about, schema, tool.optional("strict", bool))
        elif kind.startswith("bash_2"):
            chat.add_tool(tool.optional("name", str) or "bash", _ABOUT_BASH, _BASH_PARAMETERS)
        elif not kind.startswith("tool_search_tool"):  # The model is shown every tool anyway.
            chat.lacks_tool(kind)

    def _tool_fields(self) -> Json:
        chat = self._chat
        choice = self._request.section("tool_choice")
        kind = choice.one_of("type", *_TOOL_CHOICES) if choice.values else "auto"
        only = [choice.required("name", str)] if kind == "tool" else None
        parallel = not choice.optional("disable_parallel_tool_use", bool)
        fields = chat.tool_fields(_TOOL_CHOICES[kind], only, parallel)
        if only and not fields:
            raise choice.complaint("name", "must name a tool that has an `input_schema`")
        return fields

    def _thinking_fields(self, output: Fields) -> Json:
        thinking = self._request.section("thinking")
        kind = thinking.required("type", str) if thinking.values else None
        self._asks_for_thinking = kind not in (None, "disabled")
        if kind == "disabled":
            template = as_object(self._request.values.get("chat_template_kwargs"))
            return {"chat_template_kwargs": {**template, "enable_thinking": False}}
        effort = output.optional("effort", str)
        return given(
            thinking_budget_tokens=thinking.optional("budget_tokens", int),
            reasoning_effort=effort if self._asks_for_thinking else None,
        )


def _without_billing_line(part: Part) -> Part:
    if isinstance(part, str) and part.startswith(_BILLING_LINE):
        return part.partition("\n")[2]
    return part


MESSAGES = Api(lambda upload: _Reader(upload).read(), error_body, limit_headers=as_anthropic)
COUNT_TOKENS = MESSAGES._replace(write_count=lambda count: jsonio.dumps({"input_tokens": count}))
