"""OpenAI's Responses API, read as a chat request."""

from proxy.apis.chat_request import ChatRequest, Image, Part, schema_format
from proxy.apis.fields import Fields, given
from proxy.apis.openai.errors import error_body
from proxy.apis.reading import Api, Reading, Upload, required_objects
from proxy.apis.responses.storing import Conversation
from proxy.apis.responses.writer import CUSTOM_INPUT, ResponsesWriter, Tool
from proxy.core import jsonio
from proxy.core.jsonio import Json
from proxy.store.responses import ResponseStore

_NEED_STORAGE = ("conversation", "prompt", "background")
_NOT_STORED = "is not supported; send the conversation in `input`, or use `previous_response_id`"
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {
        CUSTOM_INPUT: {"type": "string", "description": "The tool's input, as plain text."}
    },
    "required": [CUSTOM_INPUT],
}
_OWN_FIELDS = frozenset(
    (
        *("input", "instructions", "max_output_tokens", "text", "reasoning", *_NEED_STORAGE),
        *("store", "include", "metadata", "client_metadata", "truncation", "max_tool_calls"),
        *("parallel_tool_calls", "top_logprobs", "service_tier", "context_management"),
        *(
            "previous_response_id",
            "prompt_cache_retention",
            "prompt_cache_options",
            "safety_identifier",
        ),
    )
)


def _flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class _Reader:
    def __init__(self, upload: Upload, store: ResponseStore) -> None:
        self._request, self._chat = Fields(upload.json()), ChatRequest()
        self._conversation = Conversation(store, upload, self._request)
        self._limits = upload.limits
        self._tools: dict[str, Tool] = {}

    def read(self) -> Reading:
        request, chat, conversation, tools = (
            self._request,
            self._chat,
            self._conversation,
            self._tools,
        )
        for name in _NEED_STORAGE:
            if request.values.get(name):
                raise request.complaint(name, _NOT_STORED)
        chat.add_system([request.optional("instructions", str) or ""])
        for tool in request.each("tools"):
            self._read_tool(tool)
        for item in conversation.items(self._own_items()):
            self._read_item(item)
        if not (messages := chat.messages()):
            raise request.complaint("input", "has no content")
        fields = self._tool_fields() | given(
            messages=messages,
            max_tokens=request.optional("max_output_tokens", int),
            reasoning_effort=request.section("reasoning").optional("effort", str),
            response_format=_response_format(request.section("text").section("format")),
        )
        call_ids = chat.call_ids
        return (
            chat.as_request(request, _OWN_FIELDS, fields),
            lambda model, _: ResponsesWriter(model, call_ids, request.values, tools, conversation),
        )

    def _own_items(self) -> list[Fields]:
        request, given_input = self._request, self._request.values.get("input")
        if isinstance(given_input, str):
            return [Fields({"role": "user", "content": given_input})]
        if given_input in (None, []) and request.values.get("previous_response_id"):
            return []
        if not isinstance(given_input, list):
            raise request.complaint("input", "must be a string or an array")
        required_objects(request.values, "input", self._limits.messages)
        return list(request.each("input"))

    def _read_item(self, item: Fields) -> None:
        chat, kind = self._chat, item.optional("type", str) or "message"
        if kind == "message":
            role = item.one_of("role", "user", "assistant", "system", "developer")
            if role in ("system", "developer"):
                chat.add_system(self._parts(item, "content"))
            else:
                chat.add(role, self._parts(item, "content"))
        elif kind == "reasoning":
            parts = list(item.each("content")) or list(item.each("summary"))
            chat.add_reasoning("\n\n".join(part.required("text", str) for part in parts))
        elif kind in ("function_call", "custom_tool_call"):
            name = _flat_name(item.required("name", str), item.optional("namespace", str))
            chat.add_call(item.required("call_id", str), name, _arguments(item, kind))
        elif kind in ("function_call_output", "custom_tool_call_output"):
            chat.add_result(item.required("call_id", str), self._parts(item, "output"))
        else:
            chat.leave_out(kind)

    def _parts(self, holder: Fields, name: str) -> list[Part]:
        return [self._part(part) for part in holder.parts(name)]

    def _part(self, part: Fields) -> Part:
        kind = part.required("type", str)
        if kind in ("input_text", "output_text", "text"):
            return part.required("text", str)
        if kind == "refusal":
            return part.required("refusal", str)
        if kind == "input_image" and (url := part.optional("image_url", str)):
            return Image(url)
        return self._chat.placeholder_for(kind)

    def _read_tool(self, tool: Fields, within: Fields | None = None) -> None:
        kind = tool.required("type", str)
        if kind == "namespace" and within is None:
            for member in tool.each("tools"):
                self._read_tool(member, tool)
            return
        if kind not in ("function", "custom"):
            self._chat.leave_out(kind)
            return
        name, namespace = (
            tool.required("name", str),
            within.required("name", str) if within else None,
        )
        descriptions = (each.optional("description", str) for each in (within, tool) if each)
        about = "\n\n".join(filter(None, descriptions))
        flat = _flat_name(name, namespace)
        if flat in self._tools:
            raise tool.complaint("name", "is the name of another tool too")
        self._tools[flat] = Tool(name, namespace, is_custom=kind == "custom")
        if kind == "function":
            self._chat.add_tool(
                flat, about, tool.optional("parameters", dict), tool.optional("strict", bool)
            )
            return
        if grammar := tool.section("format").optional("definition", str):
            about = f"{about}\n\nThe input must follow this grammar:\n{grammar}".lstrip()
        self._chat.add_tool(flat, about, _CUSTOM_PARAMETERS)

    def _tool_fields(self) -> Json:
        request = self._request
        mode, only = "auto", None
        if isinstance(request.values.get("tool_choice"), str):
            mode = request.one_of("tool_choice", "auto", "none", "required")
        elif (choice := request.section("tool_choice")).values:
            if choice.required("type", str) == "allowed_tools":
                mode = choice.one_of("mode", "auto", "required")
                only = [flat for each in choice.each("tools") for flat in self._chosen(each)]
            elif only := self._chosen(choice):
                mode = "required"
            else:
                raise request.complaint(
                    "tool_choice", "must name one of the function or custom tools"
                )
        parallel = request.optional("parallel_tool_calls", bool) is not False
        return self._chat.tool_fields(mode, only, parallel)

    def _chosen(self, choice: Fields) -> list[str]:
        name, namespace = choice.optional("name", str), choice.optional("namespace", str)
        return [
            flat
            for flat, tool in self._tools.items()
            if tool.name == name and namespace in (None, tool.namespace)
        ]


def _arguments(call: Fields, kind: str) -> str:
    if kind == "custom_tool_call":
        return jsonio.dumps({CUSTOM_INPUT: call.required("input", str)}).decode()
    text = call.required("arguments", str).strip() or "{}"
    # Engines refuse a history with broken arguments, and a client would resend it for good.
    is_whole = jsonio.object_or_none(text) is not None
    return text if is_whole else jsonio.dumps({"invalid_json": text}).decode()


def _response_format(wanted: Fields) -> Json | None:
    kind = wanted.one_of("type", "text", "json_object", "json_schema") if wanted.values else "text"
    if kind == "json_schema":
        name = wanted.optional("name", str) or "output"
        return schema_format(wanted.required("schema", dict), name, wanted.optional("strict", bool))
    return {"type": kind} if kind == "json_object" else None


def _may_recall(content: bytes) -> bool:
    return any(prefix in content for prefix in (b'"resp_', b'"msg_', b'"rs_', b'"fc_'))


def responses_api(store: ResponseStore) -> Api:
    return Api(
        lambda upload: _Reader(upload, store).read(),
        error_body,
        is_slow_to_read=_may_recall,
        before_the_end=store.until_kept,
    )
