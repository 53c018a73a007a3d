"""Events as an OpenAI response."""

import itertools
import time
from collections.abc import Set

from proxy.apis.blocks import Block, BlockWriter, arguments_as_object, new_id
from proxy.apis.fields import given
from proxy.apis.openai.errors import error_fields
from proxy.apis.responses import compaction
from proxy.apis.responses.history import Conversation
from proxy.apis.responses.tools import CUSTOM_INPUT, SEARCH, Tool
from proxy.chat.events import Event, Text, Usage
from proxy.core import jsonio
from proxy.core.errors import ApiError
from proxy.core.jsonio import Json
from proxy.upstream.sse import DONE, Frame

_ECHOED: Json = {
    **dict.fromkeys(("instructions", "max_output_tokens", "max_tool_calls", "reasoning")),
    **dict.fromkeys(("safety_identifier", "prompt_cache_key", "user", "previous_response_id")),
    # These may not be null, so they have OpenAI's defaults. An engine's own may differ.
    **dict.fromkeys(("temperature", "top_p"), 1.0),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "top_logprobs"), 0),
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "text": {"format": {"type": "text"}},
    "metadata": {},
}
_WHY_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


def _part(block: Block, text: str) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _custom_input(arguments: str) -> str:
    text = (jsonio.object_or_none(arguments) or {}).get(CUSTOM_INPUT)
    return text if isinstance(text, str) else arguments


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt,
        "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
        "output_tokens": usage.completion,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning},
        "total_tokens": usage.prompt + usage.completion,
    }


class ResponsesWriter(BlockWriter):
    """Writes one reply's blocks as the items of a response, and numbers its events."""

    def __init__(
        self,
        model: str,
        earlier_call_ids: Set[str],
        request: Json,
        tools: dict[str, Tool],
        conversation: Conversation,
    ) -> None:
        super().__init__(model, earlier_call_ids)
        self._tools = tools
        self._conversation = conversation
        self._numbers = itertools.count()
        self._item_ids: dict[Block, str] = {}
        self._head = {
            "id": new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "store": conversation.is_kept,
            "background": False,
            "truncation": "disabled",
            "service_tier": "default",
            "completed_at": None,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **{k: usual if request.get(k) is None else request[k] for k, usual in _ECHOED.items()},
        }

    def _emit(self, kind: str, **fields: object) -> None:
        super()._emit(kind, sequence_number=next(self._numbers), **fields)

    def _emit_within(self, block: Block, kind: str, **fields: object) -> None:
        if block.kind != "call":
            fields["content_index"] = 0
        if kind.startswith("output_text"):
            fields["logprobs"] = []
        self._emit(
            f"response.{kind}", item_id=self._id_of(block), output_index=block.index, **fields
        )

    def _id_of(self, block: Block) -> str:
        if block not in self._item_ids:
            self._item_ids[block] = new_id(_ID_PREFIXES[block.kind])
        return self._item_ids[block]

    def _tool_of(self, block: Block) -> Tool:
        return self._tools.get(block.name) or Tool(block.name)

    def _item(self, block: Block, *, done: bool = True) -> Json:
        status = "in_progress" if not done else "incomplete" if block.is_cut else "completed"
        item: Json = {"id": self._id_of(block), "status": status}
        if block.kind != "call":
            item["content"] = [_part(block, block.text)] if done else []
            if block.kind == "reasoning":
                return {"type": "reasoning", **item, "summary": []}
            return {"type": "message", **item, "role": "assistant"}
        tool = self._tool_of(block)
        if tool.kind == SEARCH:
            item |= {"call_id": block.call_id, "execution": "client"}
            arguments = arguments_as_object(block.text) if done else {}
            return {"type": "tool_search_call", **item, "arguments": arguments}
        item |= given(call_id=block.call_id, name=tool.name, namespace=tool.namespace)
        if tool.kind == "custom":
            return {
                "type": "custom_tool_call",
                **item,
                "input": _custom_input(block.text) if done else "",
            }
        return {"type": "function_call", **item, "arguments": (block.text or "{}") if done else ""}

    def _response(self, status: str, blocks: list[Block], **fields: object) -> Json:
        return {**self._head, "status": status, "output": list(map(self._item, blocks)), **fields}

    def _begin(self) -> None:
        self._emit("response.created", response=self._response("in_progress", []))
        self._keep_alive()

    def _keep_alive(self) -> None:
        """This sends a real event, since a comment does not reset a client's stall timer."""
        self._emit("response.in_progress", response=self._response("in_progress", []))

    def _open(self, block: Block) -> None:
        self._emit(
            "response.output_item.added",
            output_index=block.index,
            item=self._item(block, done=False),
        )
        if block.kind != "call":
            self._emit_within(block, "content_part.added", part=_part(block, ""))

    def _extend(self, block: Block, text: str) -> None:
        if block.kind != "call":
            self._emit_within(block, f"{_part(block, '')['type']}.delta", delta=text)
        elif self._tool_of(block).kind == "function":  # Other input is known only at the end.
            self._emit_within(block, "function_call_arguments.delta", delta=text)

    def _close(self, block: Block) -> None:
        item = self._item(block)
        if block.kind != "call":
            (part,) = item["content"]
            self._emit_within(block, f"{part['type']}.done", text=part["text"])
            self._emit_within(block, "content_part.done", part=part)
        elif "input" in item:
            self._emit_within(block, "custom_tool_call_input.delta", delta=item["input"])
            self._emit_within(block, "custom_tool_call_input.done", input=item["input"])
        elif item["type"] == "function_call":
            if not block.pieces:
                self._extend(block, item["arguments"])
            self._emit_within(
                block,
                "function_call_arguments.done",
                name=item["name"],
                arguments=item["arguments"],
            )
        self._emit("response.output_item.done", output_index=block.index, item=item)

    def _conclude(self, usage: Usage) -> None:
        response = self._as_whole(usage)
        self._emit(f"response.{response['status']}", response=response)
        self._frames.append(Frame(DONE).encode())

    def _report(self, error: ApiError) -> None:
        """The SDK raises on the first event, and Codex reads only the second."""
        fields = error_fields(error)
        self._emit("error", **{k: v for k, v in fields.items() if k != "type"}, error=fields)
        self._emit(
            "response.failed",
            response=self._response("failed", self._blocks[: self._closed], error=fields),
        )
        self._frames.append(Frame(DONE).encode())

    def _as_whole(self, usage: Usage) -> Json:
        reason = _WHY_INCOMPLETE.get(self._finish.reason or "")
        response = self._response(
            "incomplete" if reason else "completed",
            self._blocks,
            incomplete_details=reason and {"reason": reason},
            completed_at=None if reason else int(time.time()),
            usage=_usage(usage),
        )
        return response | {"store": self._conversation.keep(response)}


class CompactionWriter(ResponsesWriter):
    """The model's answer becomes the one item of the response. Nothing else of it is shown."""

    def __init__(
        self,
        model: str,
        earlier_call_ids: Set[str],
        request: Json,
        tools: dict[str, Tool],
        conversation: Conversation,
        kept_messages: list[Json] | None,
    ) -> None:
        """`kept_messages` are for `/v1/responses/compact`, whose output is the next input."""
        super().__init__(model, earlier_call_ids, request, tools, conversation)
        self._kept_messages = kept_messages
        self._summary: list[str] = []
        self._output: list[Json] = []

    def _take(self, events: list[Event]) -> None:
        self._summary += [each.text for each in events if type(each) is Text and not each.choice]

    def _summed_up(self) -> Json:
        if not (summary := "".join(self._summary).strip()):  # The client would lose its history.
            raise ApiError(502, "backend_failed", "the model wrote no summary. Try again")
        return compaction.as_item(summary)

    def _response(self, status: str, blocks: list[Block], **fields: object) -> Json:
        return super()._response(status, [], **fields) | {"output": self._output}

    def _conclude(self, usage: Usage) -> None:
        self._output = [self._summed_up()]
        for stage in ("added", "done"):
            self._emit(f"response.output_item.{stage}", output_index=0, item=self._output[0])
        super()._conclude(usage)

    def _as_whole(self, usage: Usage) -> Json:
        self._output = self._output or [self._summed_up()]
        self._conversation.forget_earlier_items()
        if self._kept_messages is None:
            return super()._as_whole(usage)
        head = {name: self._head[name] for name in ("id", "created_at")}
        output = [*self._kept_messages, *self._output]
        return {**head, "object": "response.compaction", "output": output, "usage": _usage(usage)}
