"""OpenAI's Responses API, read as a chat request."""

import base64
import contextlib
import re
from collections.abc import Callable

from proxy.apis.api import Api, Reading, Upload, required_objects
from proxy.apis.chat_request import ChatRequest, Image, Part, schema_format
from proxy.apis.fields import Fields, given
from proxy.apis.openai.errors import error_body
from proxy.apis.responses import compaction
from proxy.apis.responses.history import Conversation
from proxy.apis.responses.store import ResponseStore
from proxy.apis.responses.tools import CUSTOM_INPUT, SEARCH, ResponsesTools, flat_name
from proxy.apis.responses.writer import CompactionWriter, ResponsesWriter
from proxy.chat.calls.normalize import as_an_object
from proxy.chat.events import Writer
from proxy.core import jsonio
from proxy.core.jsonio import Json

_NOT_STORED = "send the conversation in `input`, or use `previous_response_id`"
_NO_LOGPROBS = "ask /v1/chat/completions for logprobs"
_UNSUPPORTED = {
    **dict.fromkeys(("conversation", "prompt", "background"), _NOT_STORED),
    "moderation": "nothing is moderated here",
    "messages": "send the conversation in `input`",
    "top_logprobs": _NO_LOGPROBS,
}
_VERBOSITY = {"low": "Keep your answers short.", "high": "Give full and detailed answers."}
_TEXT_FILE = re.compile(r"data:(?:text/[\w.+-]+|application/(?:json|xml))[^,]{0,60};base64,")
# This is OpenAI's ciphertext. Between another provider's agents, the field holds plain text.
_CIPHERTEXT = re.compile(r"gAAAAA[\w=-]+")
_OWN_FIELDS = frozenset(
    (
        *("input", "instructions", "max_output_tokens", "text", "reasoning", *_UNSUPPORTED),
        *("store", "include", "metadata", "client_metadata", "truncation", "max_tool_calls"),
        *("parallel_tool_calls", "service_tier", "context_management"),
        *(
            "previous_response_id",
            "prompt_cache_retention",
            "prompt_cache_options",
            "safety_identifier",
        ),
    )
)


class _Reader:
    """Translates one Responses request, with any stored history, into a chat.

    It lives only while the body is read, and stores nothing itself.
    """

    def __init__(self, upload: Upload, store: ResponseStore) -> None:
        self._request = Fields(upload.json())
        self._chat = ChatRequest()
        self._is_compact_route = upload.path.endswith("/compact")
        if self._is_compact_route:
            self._request.values.update(stream=False, store=False)
        self._conversation = Conversation(store, upload, self._request)
        self._limits = upload.limits
        self._tools = ResponsesTools(self._chat)
        self._compacts = False
        self._users_messages: list[Json] = []
        self._reasoning = self._request.section("reasoning")
        self._text = self._request.section("text")

    def read(self) -> Reading:
        request = self._request
        chat = self._chat
        self._refuse_the_unsupported()
        chat.add_system([request.optional("instructions", str) or ""])
        if switch := _VERBOSITY.get(self._text.optional("verbosity", str) or ""):
            chat.add_system([switch])
        for tool in request.each("tools"):
            self._tools.declare(tool, is_new=True)
        for item in self._conversation.items(self._own_items()):
            self._compacts = item.optional("type", str) == "compaction_trigger"
            if not self._compacts:
                self._read_item(item)
        compacts = self._compacts or self._is_compact_route
        if compacts:
            chat.add("user", [compaction.REQUEST])
        if not (messages := chat.messages()):
            raise request.complaint("input", "has no content")
        fields = given(
            messages=messages,
            max_tokens=request.optional("max_output_tokens", int),
            reasoning_effort=self._reasoning.optional("effort", str),
        )
        if compacts:  # The tools stay in the prompt, so that its cache holds.
            fields |= chat.tool_fields("none", None, parallel=True)
        else:
            fields |= self._tools.as_fields(request)
            fields |= given(response_format=_response_format(self._text.section("format")))
        # A conversation that no longer fits could otherwise never be compacted.
        may_truncate = compacts or request.optional("truncation", str) == "auto"
        translated = chat.as_request(request, _OWN_FIELDS, fields)
        return translated._replace(may_truncate=may_truncate), self._writers(compacts)

    def _writers(self, compacts: bool) -> Callable[[str, str], Writer]:
        """It holds none of the history, which would otherwise stay in memory twice."""
        parts = (
            self._chat.call_ids,
            self._request.values,
            self._tools.declared,
            self._conversation,
        )
        kept = self._users_messages if self._is_compact_route else None
        if compacts:
            return lambda model, _: CompactionWriter(model, *parts, kept)
        return lambda model, _: ResponsesWriter(model, *parts)

    def _refuse_the_unsupported(self) -> None:
        request = self._request
        request.refuse(_UNSUPPORTED)
        if "message.output_text.logprobs" in (request.optional("include", list) or ()):
            raise request.complaint("include", f"cannot have logprobs; {_NO_LOGPROBS}")

    def _own_items(self) -> list[Fields]:
        request = self._request
        given_input = self._request.values.get("input")
        if isinstance(given_input, str):
            return [Fields({"role": "user", "content": given_input})]
        if given_input in (None, []) and request.values.get("previous_response_id"):
            return []
        if not isinstance(given_input, list):
            raise request.complaint("input", "must be a string or an array")
        required_objects(request.values, "input", self._limits.messages)
        return list(request.each("input"))

    def _read_item(self, item: Fields) -> None:
        chat = self._chat
        kind = item.optional("type", str) or "message"
        if kind == "message":
            self._read_message(item)
        elif kind == "agent_message":
            chat.add("user", self._parts(item, "content"))
        elif kind == "reasoning":
            parts = list(item.each("content")) or list(item.each("summary"))
            if not parts and item.values.get("encrypted_content"):
                chat.leave_out("encrypted_content")
            chat.add_reasoning("\n\n".join(part.required("text", str) for part in parts))
        elif kind in ("function_call", "custom_tool_call"):
            chat.add_call(item.required("call_id", str), _name_of(item), _arguments(item, kind))
        elif kind in ("function_call_output", "custom_tool_call_output"):
            self._read_output(item)
        elif kind == "tool_search_call" and (identity := item.optional("call_id", str)):
            chat.add_call(identity, SEARCH, _arguments(item, kind))
        elif kind in ("tool_search_output", "additional_tools"):
            self._read_more_tools(item)
        elif kind == "configuration_update":
            self._read_update(item)
        elif kind in ("compaction", "compaction_summary", "context_compaction"):
            if summary := compaction.summary_in(item.optional("encrypted_content", str) or ""):
                chat.add_summary(summary)
            else:
                chat.add("user", [chat.placeholder_for(kind)])
        else:
            chat.add_as_text(kind, item.values)

    def _read_message(self, item: Fields) -> None:
        role = item.one_of("role", "user", "assistant", "system", "developer")
        if item.values.get("tool_calls"):
            raise item.complaint("tool_calls", "is not supported; send `function_call` items")
        if role in ("system", "developer"):
            self._chat.add_system(self._parts(item, "content"))
        else:
            self._chat.add(role, self._parts(item, "content"))
        if role == "user" and self._is_compact_route:
            content = [
                part.values | {"type": "input_text"}
                if part.values["type"] == "text"
                else part.values
                for part in item.parts("content")
            ]
            self._users_messages.append({**item.values, "type": "message", "content": content})

    def _read_output(self, item: Fields) -> None:
        parts = self._parts(item, "output")
        if identity := item.optional("call_id", str):
            self._chat.add_result(identity, parts)
        else:  # No call comes before it, so it cannot be a result.
            name = _name_of(item) if item.optional("name", str) else "a tool"
            self._chat.add("user", [f"Output from {name}:", *parts])

    def _read_more_tools(self, item: Fields) -> None:
        names = [n for tool in item.each("tools") for n in self._tools.declare(tool, is_new=False)]
        identity = item.optional("call_id", str)
        if identity and identity in self._chat.call_ids:
            found = f"You can now call: {', '.join(names)}." if names else "No tool was found."
            self._chat.add_result(identity, [found])
        self._chat.end_turn()

    def _read_update(self, item: Fields) -> None:
        self._tools.update(item.section("tools"))
        if item.values.get("reasoning"):
            self._reasoning = item.section("reasoning")
        if item.values.get("text"):
            self._text = item.section("text")
        self._chat.end_turn()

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
        if kind == "input_file" and (content := _text_of(part.optional("file_data", str) or "")):
            return f"{part.optional('filename', str) or ''}\n{content}".lstrip("\n")
        text = part.optional(kind, str) if kind == "encrypted_content" else None
        if text is not None and not _CIPHERTEXT.fullmatch(text):
            return text
        return self._chat.placeholder_for(kind)


def _text_of(file: str) -> str | None:
    if label := _TEXT_FILE.match(file):
        with contextlib.suppress(ValueError):
            return base64.b64decode(file[label.end() :]).decode(errors="replace")
    return None


def _name_of(item: Fields) -> str:
    return flat_name(item.required("name", str), item.optional("namespace", str))


def _arguments(call: Fields, kind: str) -> str:
    if kind == "custom_tool_call":
        return jsonio.dumps({CUSTOM_INPUT: call.required("input", str)}).decode()
    if kind == "tool_search_call" and not isinstance(call.values.get("arguments"), str):
        return jsonio.dumps(call.optional("arguments", dict) or {}).decode()
    return as_an_object(call.required("arguments", str).strip() or "{}")


def _response_format(wanted: Fields) -> Json | None:
    kind = wanted.one_of("type", "text", "json_object", "json_schema") if wanted.values else "text"
    if kind == "json_schema":
        name = wanted.optional("name", str) or "output"
        return schema_format(wanted.required("schema", dict), name, wanted.optional("strict", bool))
    return {"type": kind} if kind == "json_object" else None


def _may_recall(content: bytes) -> bool:
    return any(prefix in content for prefix in (b'"resp_', b'"msg_', b'"rs_', b'"fc_', b'"cmp_'))


def responses_api(store: ResponseStore) -> Api:
    return Api(
        lambda upload: _Reader(upload, store).read(),
        error_body,
        is_slow_to_read=_may_recall,
        before_the_end=store.until_kept,
    )
