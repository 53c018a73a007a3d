"""What the translated APIs share."""

from abc import abstractmethod

from proxy.api.dialect import Dialect
from proxy.api.translated.blocks import BlockWriter
from proxy.api.translated.chat_request import ChatRequest
from proxy.api.translated.fields import Fields
from proxy.config.schema import Limits
from proxy.errors import ApiError
from proxy.fleet.catalog import Route
from proxy.jsonio import Json
from proxy.relay.call import Call
from proxy.relay.chat_job import ChatJob
from proxy.relay.job import Job

_MOST_KINDS_NAMED = 20
_LONGEST_KIND = 60
# These mean something else to a chat completion, or would bring replies that cannot be shown.
_NEVER_PASSED_ON = frozenset(("messages", "n", "tools", "tool_choice", "stream_options"))


class Translated(Dialect):
    # The API's own fields. Any other, such as `min_p`, is taken to be meant for the engine.
    own_fields: frozenset[str]
    _writer: BlockWriter | None = None

    def translate(self, body: Json, limits: Limits) -> Json:
        self.upstream_path = "/v1/chat/completions"
        self._request, self._chat = Fields(body), ChatRequest()
        self._request.optional("model", str)
        self._request.optional("stream", bool)
        dropped = self.own_fields | _NEVER_PASSED_ON
        chat = {k: v for k, v in body.items() if k not in dropped and v is not None}
        chat |= self.chat_fields(limits)
        last = chat["messages"][-1]
        if last["role"] == "assistant" and last["content"] and "tool_calls" not in last:
            chat |= {"continue_final_message": True, "add_generation_prompt": False}
        if kinds := [kind[:_LONGEST_KIND] for kind in self._chat.omitted][:_MOST_KINDS_NAMED]:
            self.channel.headers["x-turnout-omitted"] = self.meter.notes["omitted"] = ", ".join(
                kinds
            )
        return chat

    @abstractmethod
    def chat_fields(self, limits: Limits) -> Json: ...

    @abstractmethod
    def writer(self, model: str) -> BlockWriter: ...

    def job(self, call: Call, route: Route) -> Job:
        self._writer = self._writer or self.writer(call.model)
        return ChatJob(call, route, self.channel, self.meter, self._writer, self.hints)

    def error_frame(self, error: ApiError) -> bytes:
        assert self._writer is not None
        return self._writer.fail(error)
