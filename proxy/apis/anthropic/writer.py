"""Events as an Anthropic message."""

from collections.abc import Set

from proxy.apis.blocks import Block, BlockWriter, arguments_as_object, new_id
from proxy.chat.events import Usage
from proxy.core import jsonio
from proxy.core.errors import ApiError
from proxy.core.jsonio import Json

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_SIGNATURE = "unsigned"  # Some clients drop a thought that has none from the history.
_STOP_REASONS = {"length": "max_tokens", "content_filter": "refusal"}


def _error_fields(error: ApiError) -> Json:
    usual = "invalid_request_error" if error.status < 500 else "api_error"
    kind = _ERROR_TYPES.get(error.status, usual)
    details = {"message": error.public_message, "param": error.public_param, "code": error.code}
    more = {"details": error.details} if error.details else {}
    return {"error": {"type": kind, **details, **more}, "request_id": error.request_id}


def error_body(error: ApiError) -> bytes:
    return jsonio.dumps({"type": "error", **_error_fields(error)})


def _content(block: Block, text: str) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if text else ""}
    arguments = arguments_as_object(text)
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


def _usage(usage: Usage) -> Json:
    """In Anthropic's usage, the input tokens leave out the cached ones."""
    return {
        "input_tokens": max(usage.prompt - usage.cached, 0),
        "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion,
    }


class MessagesWriter(BlockWriter):
    def __init__(self, model: str, earlier_call_ids: Set[str]) -> None:
        super().__init__(model, earlier_call_ids)
        self._head = {"id": new_id("msg"), "type": "message", "role": "assistant", "model": model}

    def _stop(self) -> Json:
        finish = self._finish
        # vLLM and SGLang say which sequence matched. The others do not tell it from a turn's end.
        matched = finish.extra.get("stop_reason") or finish.extra.get("matched_stop")
        reason = _STOP_REASONS.get(finish.reason or "") or ("tool_use" if self._calls else None)
        if reason is None and isinstance(matched, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": matched}
        return {"stop_reason": reason or "end_turn", "stop_sequence": None}

    def _begin(self) -> None:
        so_far: Json = {
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(Usage()),
        }
        self._emit("message_start", message={**self._head, **so_far})

    def _keep_alive(self) -> None:
        self._emit("ping")

    def _open(self, block: Block) -> None:
        self._emit("content_block_start", index=block.index, content_block=_content(block, ""))

    def _extend(self, block: Block, text: str) -> None:
        if block.kind != "call":
            self._add(block, text)

    def _add(self, block: Block, text: str) -> None:
        kind, field = _DELTAS[block.kind]
        self._emit("content_block_delta", index=block.index, delta={"type": kind, field: text})

    def _close(self, block: Block) -> None:
        # A call is held until it is whole, since the SDK takes broken JSON for a smaller call.
        if block.kind == "call":
            self._add(block, jsonio.dumps(_content(block, block.text)["input"]).decode())
        elif block.kind == "reasoning":
            signed = {"type": "signature_delta", "signature": _SIGNATURE}
            self._emit("content_block_delta", index=block.index, delta=signed)
        self._emit("content_block_stop", index=block.index)

    def _conclude(self, usage: Usage) -> None:
        self._emit("message_delta", delta=self._stop(), usage=_usage(usage))
        self._emit("message_stop")

    def _report(self, error: ApiError) -> None:
        self._emit("error", **_error_fields(error))

    def _as_whole(self, usage: Usage) -> Json:
        content = [_content(block, block.text) for block in self._blocks]
        return {**self._head, "content": content, **self._stop(), "usage": _usage(usage)}
