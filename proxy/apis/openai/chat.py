"""Chat completions: the reader, and the writer."""

import random
import time
from functools import partial
from itertools import starmap

from proxy.apis.api import Api, Reading, Upload, check_types, required_objects
from proxy.apis.openai.errors import error_body
from proxy.chat.events import (
    Event,
    Extra,
    Finish,
    Promotion,
    Reasoning,
    Text,
    ToolCall,
    Usage,
    joined,
)
from proxy.chat.request import Kind, Request
from proxy.config.values import LIMIT_FIELDS
from proxy.core import jsonio
from proxy.core.errors import ApiError, bad_request
from proxy.core.jsonio import Json, as_object
from proxy.upstream.sse import data_frame

_MOST_CHOICES = 128
# These are only the fields that Turnout reads. The engine judges the rest.
GENERATION_FIELDS: dict[str, type] = {
    **dict.fromkeys(("n", "n_cmpl", *LIMIT_FIELDS), int),
    "model": str,
    "stream": bool,
    "stream_options": dict,
}
_CHAT_FIELDS: dict[str, type] = {
    **GENERATION_FIELDS,
    "tools": list,
    "response_format": dict,
    "chat_template_kwargs": dict,
}
_CONTENT_TYPES = (str, list, type(None))


def _read(upload: Upload) -> Reading:
    check_types(body := upload.json(), _CHAT_FIELDS)
    for position, message in enumerate(required_objects(body, "messages", upload.limits.messages)):
        if not isinstance(message.get("role"), str):
            field = f"messages[{position}].role"
            raise bad_request(f"`{field}` must be a string, such as `user`", field)
        if not isinstance(message.get("content"), _CONTENT_TYPES):
            field = f"messages[{position}].content"
            raise bad_request(f"`{field}` must be a string or an array of parts", field)
    writer = partial(ChatWriter, as_object(body.get("stream_options")))
    return Request(Kind.CHAT, upload.path, body), writer


PATH = "/v1/chat/completions"
CHAT = Api(_read, error_body)


class ChatWriter:
    """Writes one reply's events as a chat completion, streamed or whole.

    It owns the reply's id, and knows which choices the client has been told of.
    """

    def __init__(self, stream_options: Json, model: str, reasoning_field: str) -> None:
        # Turnout makes the id, since one reply can come from several requests and Ollama's ids
        # repeat.
        self._head = {
            "id": f"chatcmpl-{random.getrandbits(96):024x}",
            "object": "chat.completion.chunk",
            "created": int(time.time()),
            "model": model,
        }
        self._reasoning_field = reasoning_field
        self._wants_usage = bool(stream_options.get("include_usage"))
        self._wants_running_usage = bool(stream_options.get("continuous_usage_stats"))
        self._introduced: set[int] = set()

    def write(self, events: list[Event], envelope: Json) -> bytes:
        usage = envelope.get("usage") if self._wants_running_usage else None
        entries = self._entries(events) or [self._entry(0, {})]
        if len(entries) == 1:
            return self._chunk(entries, envelope, usage)
        return b"".join([self._chunk([entry], envelope, usage) for entry in entries])

    def heartbeat(self) -> bytes:
        return self.write([], {})

    def end(self, events: list[Event], envelope: Json, usage: Usage | None) -> bytes:
        """The backend's closing fields, such as `timings`, go on the last chunk."""
        chunks: list[list[Json]] = [[entry] for entry in self._entries(events)]
        reported = usage.reported if usage and self._wants_usage else None
        *earlier, last = [*chunks, []] if reported else chunks
        frames = [self._chunk(choices, {}, None) for choices in earlier]
        return b"".join([*frames, self._chunk(last, envelope, reported), b"data: [DONE]\n\n"])

    def fail(self, error: ApiError) -> bytes:
        return data_frame(error_body(error))

    def _chunk(self, choices: list[Json], envelope: Json, usage: Json | None) -> bytes:
        chunk = {**envelope, **self._head, "choices": choices, "usage": usage}
        if usage is None:
            del chunk["usage"]
        return data_frame(jsonio.dumps(chunk))

    def _entry(self, choice: int, delta: Json) -> Json:
        if choice not in self._introduced:  # Accumulators would join a second role to the first.
            self._introduced.add(choice)
            delta = {"role": "assistant", **delta}
        return {"index": choice, "delta": delta, "finish_reason": None}

    def _entries(self, events: list[Event]) -> list[Json]:
        entries: list[Json] = []
        extras: dict[int, Extra] = {}
        for event in events:
            if event.choice not in self._introduced:  # The SDK needs choices to appear in order.
                missing = (
                    n for n in range(min(event.choice, _MOST_CHOICES)) if n not in self._introduced
                )
                entries += [self._entry(n, {}) for n in missing]
            if type(event) is Text:
                entry = self._entry(event.choice, {"content": event.text})
            elif type(event) is Extra:
                extras[event.choice] = event
                continue
            elif type(event) is Reasoning:
                entry = self._entry(event.choice, {self._reasoning_field: event.text})
            elif type(event) is ToolCall:
                calls = [{**event.fragment, "index": event.position}]
                entry = self._entry(event.choice, {"tool_calls": calls})
            elif type(event) is Finish:
                entry = self._entry(event.choice, {})
                entry |= {**event.extra, "finish_reason": event.reason}
            else:
                continue
            entries.append(_with_extra(entry, extras.pop(event.choice, None)) if extras else entry)
        for choice, extra in extras.items():
            entries.append(_with_extra(self._entry(choice, {}), extra))
        return entries

    def whole(self, events: list[Event], envelope: Json, usage: Usage | None) -> bytes:
        by_choice: dict[int, list[Event]] = {}
        for event in events:
            by_choice.setdefault(event.choice, []).append(event)
        choices = list(starmap(self._whole_choice, sorted(by_choice.items())))
        own = {**self._head, "object": "chat.completion", "choices": choices}
        # The answer comes first, for a person who reads it with curl.
        reply = {**own, **envelope, **own}
        if usage:
            reply["usage"] = usage.reported
        return jsonio.dumps(reply)

    def _whole_choice(self, index: int, events: list[Event]) -> Json:
        message: Json = {"role": "assistant", "content": ""}
        choice: Json = {"index": index, "message": message, "finish_reason": None}
        texts: list[str] = []
        thoughts: list[str] = []
        calls: dict[int, Json] = {}
        fields: Json = {}
        for event in events:
            if type(event) is Text:
                texts.append(event.text)
            elif type(event) is Extra:
                joined(choice, _news(event.of_choice, choice))
                joined(fields, _news(event.of_message, fields))
            elif type(event) is Finish:
                choice |= event.extra
                choice["finish_reason"] = event.reason
            elif type(event) is Reasoning:
                thoughts.append(event.text)
            elif type(event) is ToolCall:
                calls[event.position] = joined(calls.get(event.position), event.fragment)
            elif type(event) is Promotion:
                thoughts.clear()  # Chat views would otherwise show the text twice.
        message |= fields
        if calls:
            message["tool_calls"] = list(calls.values())
        if texts:
            message["content"] = "".join(texts)
        if thoughts:
            message[self._reasoning_field] = "".join(thoughts)
        return choice


def _news(fields: Json, earlier: Json) -> Json:
    """A stream may repeat a name or the like in every chunk."""
    return {k: v for k, v in fields.items() if not (isinstance(v, str) and v == earlier.get(k))}


def _with_extra(entry: Json, extra: Extra | None) -> Json:
    if extra:
        entry |= extra.of_choice
        entry["delta"] |= extra.of_message
    return entry
