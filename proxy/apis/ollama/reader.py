"""Ollama's chat, generate and embed, read as the requests that every engine takes."""

import base64
import re
from collections import OrderedDict, deque

from proxy.apis.api import Api, Reading, Upload, required_objects
from proxy.apis.chat_request import ChatRequest, Image, Part, schema_format
from proxy.apis.fields import Fields, given
from proxy.apis.keep_alive import keep_alive_in
from proxy.apis.ollama.writer import (
    EmbedWriter,
    GenerateWriter,
    OllamaChatWriter,
    TextWriter,
    error_body,
)
from proxy.chat.request import Kind, Request
from proxy.config.capabilities import Capability
from proxy.core import jsonio
from proxy.core.jsonio import Json, as_object, positive_int
from proxy.upstream.sse import LINES_OF_JSON

# The rest, such as num_ctx and num_gpu, are settings of a launch.
_SAMPLING_OPTIONS = (
    *("temperature", "top_p", "top_k", "min_p", "typical_p", "seed", "stop", "repeat_last_n"),
    *("presence_penalty", "frequency_penalty", "repeat_penalty"),
    *("mirostat", "mirostat_tau", "mirostat_eta"),
)
_UNSUPPORTED = {
    "template": "fill it in yourself, and send the prompt with `raw`",
    "context": "send the earlier turns to /api/chat",
    "logprobs": "ask /v1/chat/completions for them",
}
_OWN_FIELDS = frozenset(
    (
        *("options", "format", "think", "keep_alive", "truncate", "shift", "name", "top_logprobs"),
        *("prompt", "system", "suffix", "raw", "images", *_UNSUPPORTED),
    )
)
_IMAGE_TYPES = {
    rb"\x89PNG": "png",
    rb"\xff\xd8": "jpeg",
    rb"GIF8": "gif",
    rb"RIFF....WEBP": "webp",
    rb"BM": "bmp",
}


def _keep_alive(request: Fields) -> float | None:
    return keep_alive_in(request.values.get("keep_alive"))


def _load(request: Fields) -> Request:
    body = given(model=request.optional("model", str))
    return Request(Kind.LOAD, "", body, keep_alive=_keep_alive(request))


def _images(holder: Fields) -> list[Part]:
    images: list[Part] = []
    for position, data in enumerate(holder.optional("images", list) or ()):
        if isinstance(data, str) and data.startswith("data:"):
            images.append(Image(data))
        elif isinstance(data, str) and (kind := _type_of_image(data)):
            images.append(Image(f"data:image/{kind};base64,{''.join(data.split())}"))
        else:
            problem = "must be a PNG, JPEG, GIF, WebP or BMP image in base64"
            raise holder.complaint(f"images[{position}]", problem)
    return images


def _type_of_image(data: str) -> str | None:
    try:
        start = base64.b64decode(data[:16])
    except ValueError:
        return None
    return next((kind for mark, kind in _IMAGE_TYPES.items() if re.match(mark, start, re.S)), None)


def _sampling(request: Fields) -> Json:
    options = request.section("options")
    return given(
        **{name: options.values.get(name) for name in _SAMPLING_OPTIONS},
        repetition_penalty=options.values.get("repeat_penalty") or None,  # as vLLM spells it
        max_tokens=positive_int(int(options.optional("num_predict", int) or 0)),
        stream=request.optional("stream", bool) is not False,
    )


def _format(request: Fields) -> Json:
    wanted = request.values.get("format")
    if wanted == "json":  # Llama.cpp enforces nothing without a schema.
        wanted = {"type": "object"}
    if wanted and not isinstance(wanted, dict):
        raise request.complaint("format", 'must be "json" or a JSON schema')
    return {"response_format": schema_format(wanted)} if wanted else {}


def _thinking(request: Fields) -> Json:
    think = request.values.get("think")
    if not isinstance(think, bool | str | None):
        raise request.complaint("think", "must be true, false, or a level such as `low`")
    if isinstance(think, bool):
        template = as_object(request.values.get("chat_template_kwargs"))
        return {"chat_template_kwargs": {**template, "enable_thinking": think}}
    return {"reasoning_effort": think} if think else {}


def _as_chat(request: Fields, chat: ChatRequest, fields: Json) -> Request:
    request.refuse(_UNSUPPORTED)
    if request.section("options").values.get("num_ctx"):
        chat.leave_out("num_ctx")
    fields |= {"messages": chat.messages() or [{"role": "user", "content": ""}]}
    fields |= _sampling(request) | _format(request) | _thinking(request)
    translated = chat.as_request(request, _OWN_FIELDS, fields)
    return translated._replace(is_from_ollama=True, keep_alive=_keep_alive(request))


class _History:
    """Most clients keep no ids, so a result is paired with its call by id, name or order."""

    def __init__(self) -> None:
        self.chat = ChatRequest()
        self._count = 0
        self._open = OrderedDict[str, None]()  # the ids of the calls that have no result
        self._by_name: dict[str, deque[str]] = {}

    def add(self, message: Fields) -> None:
        chat = self.chat
        role = message.required("role", str).lower()
        text = message.optional("content", str)
        parts: list[Part] = [*_images(message), *([text] if text else [])]
        if role == "system":
            chat.add_system(parts)
        elif role == "tool":
            chat.add_result(self._answered_by(message), parts)
        elif role == "assistant":
            chat.add_reasoning(message.optional("thinking", str) or "")
            chat.add(role, parts)
            if message.values.get("tool_calls"):
                self._open = OrderedDict()
                self._by_name = {}
            for call in message.each("tool_calls"):
                self._add_call(call)
        else:
            chat.add(role, parts or [""])

    def _new_id(self) -> str:
        """Ids are the same in every turn, so that the cache holds, and Mistral takes them."""
        self._count += 1
        return f"call{self._count:05}"

    def _add_call(self, call: Fields) -> None:
        function = call.section("function")
        identity = call.optional("id", str)
        if not identity or identity in self.chat.call_ids:
            identity = self._new_id()
        name = function.required("name", str)
        arguments = function.values.get("arguments") or {}
        text = arguments if isinstance(arguments, str) else jsonio.dumps(arguments).decode()
        self.chat.add_call(identity, name, text)
        self._open[identity] = None
        self._by_name.setdefault(name, deque()).append(identity)

    def _answered_by(self, result: Fields) -> str:
        identity = result.optional("tool_call_id", str) or ""
        name = result.optional("tool_name", str) or result.optional("name", str)
        named = self._by_name.get(name or "")
        while identity not in self._open and named:
            identity = named.popleft()
        if identity not in self._open:
            identity = next(iter(self._open), "")
        self._open.pop(identity, None)
        return identity or self._new_id()


def _read_chat(upload: Upload) -> Reading:
    request = Fields(upload.json())
    history = _History()
    if not request.optional("messages", list):
        return _load(request), lambda model, _: OllamaChatWriter(model)
    required_objects(request.values, "messages", upload.limits.messages)
    for message in request.each("messages"):
        history.add(message)
    chat = history.chat
    for function in (tool.section("function") for tool in request.each("tools")):
        about = function.optional("description", str)
        parameters = function.optional("parameters", dict)
        chat.add_tool(function.required("name", str), about, parameters)
    call_ids = chat.call_ids
    translated = _as_chat(request, chat, chat.tool_fields("auto", None, parallel=True))
    return translated, lambda model, _: OllamaChatWriter(model, call_ids)


def _read_generate(upload: Upload) -> Reading:
    request = Fields(upload.json())
    chat = ChatRequest()
    prompt = request.optional("prompt", str) or ""
    suffix = request.optional("suffix", str) or None
    images = _images(request)
    if not (prompt or suffix or images):
        return _load(request), lambda model, _: GenerateWriter(model)
    if not suffix and not request.optional("raw", bool):
        chat.add_system([request.optional("system", str) or ""])
        chat.add("user", [*images, prompt])
        return _as_chat(request, chat, {}), lambda model, _: GenerateWriter(model)
    if images:
        raise request.complaint("images", "cannot be used with `raw` or `suffix`")
    body = given(model=request.optional("model", str), prompt=prompt, suffix=suffix)
    body |= _sampling(request) | _format(request)
    request.refuse(_UNSUPPORTED)
    completion = Request(
        Kind.COMPLETION,
        "/v1/completions",
        body,
        needs=(Capability.INFILL,) * bool(suffix),
        is_from_ollama=True,
        keep_alive=_keep_alive(request),
    )
    return completion, lambda model, _: TextWriter(model)


def _read_embed(upload: Upload) -> Reading:
    request = Fields(upload.json())
    is_old_form = upload.path.endswith("embeddings")
    given_input = request.values.get(name := "prompt" if is_old_form else "input") or []
    texts = given_input if isinstance(given_input, list) and not is_old_form else [given_input]
    if given_input and not all(isinstance(each, str) for each in texts):
        raise request.complaint(
            name, "must be a string" + ", or an array of them" * (not is_old_form)
        )
    dimensions = positive_int(int(request.optional("dimensions", int) or 0))
    body = given(model=request.optional("model", str), input=texts)
    needs = (Capability.EMBEDDING,)
    cuts = request.optional("truncate", bool) is not False
    embedding = Request(
        Kind.PLAIN,
        "/v1/embeddings",
        body,
        needs=needs,
        cuts_inputs=cuts,
        keep_alive=_keep_alive(request),
    )
    return (
        embedding if given_input else _load(request),
        lambda model, _: EmbedWriter(model, dimensions, is_old_form=is_old_form),
    )


CHAT = Api(_read_chat, error_body, stream_type=LINES_OF_JSON)
GENERATE = Api(_read_generate, error_body, stream_type=LINES_OF_JSON)
EMBED = Api(_read_embed, error_body)
