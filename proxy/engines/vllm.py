"""vLLM."""

from typing import ClassVar

from proxy.chat.thinking import Thinking
from proxy.config.capabilities import Capability
from proxy.core.jsonio import Json, objects_in, positive_int
from proxy.engines import ignored_fields as fields
from proxy.engines.base import (
    CannotSleep,
    Engine,
    ModelFacts,
    Partial,
    ServerFacts,
    spell_as,
    text_from,
    with_template_arguments,
)
from proxy.upstream.peer import BadAnswer, Peer


class VllmDialect(Engine):
    """What vLLM and SGLang have in common."""

    limit_field = "max_tokens"
    needs_well_formed_text = True
    takes_any_request_id = True
    counts_tokens = True
    renders_prompts = True
    # These fields of a request change its prompt.
    prompt_fields: ClassVar[tuple[str, ...]] = (
        *("model", "messages", "prompt", "tools", "tool_choice", "response_format", "documents"),
        *("reasoning_effort", "chat_template_kwargs", "chat_template", "continue_final_message"),
    )
    reads_ahead = True
    has_budget = True
    constrains_output = True
    lacks: ClassVar[tuple[Capability, ...]] = (Capability.LLAMACPP_ROUTES,)
    ignored_fields = frozenset(("grammar",)) | fields.HOSTED | fields.OLD_TOOLS
    takes_cache_salt = True
    continues_answers = True
    stream_options: ClassVar = {"include_usage": True, "continuous_usage_stats": True}

    async def count(self, peer: Peer, body: Json) -> int:
        if count := positive_int((await self._tokenized(peer, body)).get("count")):
            return count
        raise BadAnswer("/tokenize", 200, b"")

    async def render(self, peer: Peer, body: Json) -> str:
        """It gives a prompt only as tokens. The two engines name the text differently."""
        if not (tokens := (await self._tokenized(peer, body)).get("tokens")):
            raise BadAnswer("/tokenize", 200, b"")
        request = {"model": body["model"], "tokens": tokens, "skip_special_tokens": False}
        answer = await peer.post("/detokenize", request)
        return text_from("/detokenize", answer.get("prompt", answer.get("text")))

    async def _tokenized(self, peer: Peer, body: Json) -> Json:
        request = {key: body[key] for key in self.prompt_fields if key in body}
        return await peer.post("/tokenize", request)

    def apply_thinking(self, body: Json, thinking: Thinking, facts: ModelFacts) -> None:
        if thinking.off:
            self._switch_off(body)
            return
        if thinking.budget:
            self._set_budget(body, thinking.budget)
        if thinking.effort == "minimal":
            body["reasoning_effort"] = thinking.level

    def respell(self, body: Json, window: int | None) -> None:
        spell_as(body, "repetition_penalty", "repeat_penalty")
        if body.get("top_k") == 0:  # This is how Ollama and llama.cpp switch it off.
            body["top_k"] = -1

    def continuation(self, body: Json, partial: Partial) -> Json:
        continued = {
            **body,
            "messages": [*body["messages"], {"role": "assistant", "content": partial.answer}],
            "continue_final_message": True,
            "add_generation_prompt": False,
        }
        self._switch_off(continued)  # Otherwise its parser would file the rest under reasoning.
        return continued

    @staticmethod
    def _switch_off(body: Json) -> None:
        # DeepSeek and Kimi templates read `thinking`. Older versions refuse the effort `none`.
        with_template_arguments(body, enable_thinking=False, thinking=False)
        body.pop("reasoning_effort", None)
        body.pop("thinking_token_budget", None)

    def _set_budget(self, body: Json, tokens: int) -> None:
        body["thinking_token_budget"] = tokens


class Vllm(VllmDialect):
    name = "vllm"
    lacks = (*VllmDialect.lacks, Capability.INFILL)
    ignored_fields = VllmDialect.ignored_fields | fields.LLAMACPP_GRAMMARS | fields.SGLANG_GRAMMARS
    history_field = "reasoning"
    # SGLang's chat ignores these, though its /tokenize does not.
    prompt_fields = (*VllmDialect.prompt_fields, "add_generation_prompt", "add_special_tokens")
    sleep_flags = "--enable-sleep-mode, and VLLM_SERVER_DEV_MODE=1 in its environment"
    load_metrics: ClassVar = (
        "vllm:num_requests_running",
        "vllm:num_requests_waiting",
        "vllm:kv_cache_usage_perc",
        "vllm:gpu_cache_usage_perc",
    )

    async def inspect(self, peer: Peer, listing: list[Json], previous: ServerFacts) -> ServerFacts:
        try:
            await peer.get_text("/health")  # It goes on listing models after its engine has died.
        except BadAnswer as error:
            if error.status >= 500:
                raise
        return await super().inspect(peer, listing, previous)

    async def _tokenized(self, peer: Peer, body: Json) -> Json:
        """Its /tokenize loses the calls of a message with no content. Its chat does not."""
        if "messages" in body:
            messages = [
                message | {"content": ""} if message.get("content") is None else message
                for message in objects_in(body["messages"])
            ]
            body = body | {"messages": messages}
        return await super()._tokenized(peer, body)

    async def sleep(self, peer: Peer) -> None:
        try:
            await peer.tell("/sleep?level=1")
        except BadAnswer as error:
            raise CannotSleep(f"{error}; start it with {self.sleep_flags}") from None

    async def is_asleep(self, peer: Peer, mark: str | None) -> bool:
        try:
            return (await peer.get("/is_sleeping")).get("is_sleeping") is True
        except BadAnswer as error:
            if error.status >= 500:
                raise
            return False

    async def wake(self, peer: Peer) -> None:
        await peer.tell("/wake_up")
