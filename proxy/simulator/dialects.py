"""How each engine words things. The tests hold llama.cpp and Ollama to real recordings."""

import time
from collections.abc import Iterator

from proxy.core.jsonio import Json, as_object
from proxy.simulator.model import Generation, Token


def _call(position: int, name: str, arguments: str) -> Json:
    function = {"name": name, "arguments": arguments}
    return {"id": f"call_{position}", "type": "function", "function": function}


class Dialect:
    """A plain OpenAI-compatible server."""

    owner = "simulator"
    reasoning_field = "reasoning_content"
    limit_fields: tuple[str, ...] = ("max_completion_tokens", "max_tokens")
    refuses_long_output = True
    continues_unasked = False
    many_choices = True

    def thinks(self, body: Json) -> bool:
        return as_object(body.get("chat_template_kwargs")).get("enable_thinking") is not False

    def error(self, status: int, message: str, kind: str = "invalid_request_error") -> Json:
        return {"error": {"message": message, "type": kind, "param": None, "code": status}}

    def overflow(self, prompt: int, output: int, window: int) -> Json | None:
        """None if it runs such a request all the same."""
        message = f"This model's maximum context length is {window} tokens. Please shorten it."
        return self.error(400, message)

    def listing(self, models: list[str], window: int) -> Json:
        return {"object": "list", "data": [self._model(name, window) for name in models]}

    def _model(self, name: str, window: int) -> Json:
        return {"id": name, "object": "model", "created": 1, "owned_by": self.owner}

    def envelope(self, kind: str, model: str) -> Json:
        return {
            "id": "chatcmpl-1",
            "object": kind,
            "created": int(time.time()),
            "model": model,
            "system_fingerprint": "simulated",
        }

    def usage(self, prompt: int, output: int, cached: int = 0) -> Json:
        counts = {"prompt_tokens": prompt, "completion_tokens": output}
        return {"usage": {**counts, "total_tokens": prompt + output}}

    def closing_fields(self, prompt: int, output: int) -> Json:
        return {}

    def message(self, generation: Generation, prefill: Json) -> Json:
        message: Json = {"role": "assistant", "content": generation.text("content") or None}
        if reasoning := generation.text("reasoning"):
            message[self.reasoning_field] = reasoning
        if calls := generation.calls():
            message["tool_calls"] = [_call(n, *call) for n, call in enumerate(calls)]
        return message

    def first_delta(self) -> Json | None:
        return {"role": "assistant", "content": ""}

    def deltas(self, generation: Generation) -> Iterator[Json | None]:
        """One for each token; None where a token sends nothing."""
        previous = -1
        for token in generation.tokens:
            yield self._delta(token, begins_call=token.call != previous)
            previous = token.call

    def _delta(self, token: Token, *, begins_call: bool) -> Json:
        if token.call < 0:
            return {"content" if token.kind == "content" else self.reasoning_field: token.text}
        whole = _call(token.call, token.kind, token.text)
        fragment = whole if begins_call else {"function": {"arguments": token.text}}
        return {"tool_calls": [{"index": token.call, **fragment}]}

    def last_delta(self) -> Json:
        return {}


class LlamaCpp(Dialect):
    owner = "llamacpp"
    limit_fields = ("n_predict", "max_completion_tokens", "max_tokens")
    refuses_long_output = False
    continues_unasked = True

    def error(self, status: int, message: str, kind: str = "invalid_request_error") -> Json:
        return {"error": {"code": status, "message": message, "type": kind}}

    def overflow(self, prompt: int, output: int, window: int) -> Json:
        message = f"request ({prompt} tokens) exceeds the available context size ({window} tokens)"
        error = self.error(400, f"{message}, try increasing it", "exceed_context_size_error")
        error["error"] |= {"n_prompt_tokens": prompt, "n_ctx": window}
        return error

    def _model(self, name: str, window: int) -> Json:
        return {**super()._model(name, window), "meta": {"n_ctx": window, "n_ctx_train": 262144}}

    def usage(self, prompt: int, output: int, cached: int = 0) -> Json:
        fields = super().usage(prompt, output)
        fields["usage"]["prompt_tokens_details"] = {"cached_tokens": cached}
        return fields

    def closing_fields(self, prompt: int, output: int) -> Json:
        return {"timings": {"prompt_n": prompt, "predicted_n": output}}

    def message(self, generation: Generation, prefill: Json) -> Json:
        """A whole reply repeats the message that it continues."""
        message = super().message(generation, prefill)
        message["content"] = (prefill.get("content") or "") + (message["content"] or "")
        if earlier := prefill.get("reasoning_content"):
            message["reasoning_content"] = earlier + message.get("reasoning_content", "")
        return message

    def first_delta(self) -> Json:
        return {"role": "assistant", "content": None}


class Ollama(Dialect):
    owner = "library"
    reasoning_field = "reasoning"
    limit_fields = ("max_tokens",)
    refuses_long_output = False
    continues_unasked = True
    many_choices = False

    def thinks(self, body: Json) -> bool:
        return body.get("reasoning_effort") != "none"

    def error(self, status: int, message: str, kind: str = "invalid_request_error") -> Json:
        return {"error": {"message": message, "type": kind, "param": None, "code": None}}

    def overflow(self, prompt: int, output: int, window: int) -> None:
        return None

    def message(self, generation: Generation, prefill: Json) -> Json:
        message = super().message(generation, prefill)
        for position, call in enumerate(message.get("tool_calls", ())):
            call["index"] = position
        return {**message, "content": message["content"] or ""}

    def first_delta(self) -> None:
        return None

    def deltas(self, generation: Generation) -> Iterator[Json | None]:
        """Each call comes whole, with its last token."""
        calls = self.message(generation, {}).get("tool_calls", [])
        following = [token.call for token in generation.tokens[1:]] + [-1]
        for token, next_call in zip(generation.tokens, following, strict=False):
            if token.call < 0:
                yield {**self.last_delta(), **self._delta(token, begins_call=False)}
            elif next_call != token.call:
                yield {**self.last_delta(), "tool_calls": [calls[token.call]]}
            else:
                yield None

    def last_delta(self) -> Json:
        return {"role": "assistant", "content": ""}


class Vllm(Dialect):
    owner = "vllm"
    reasoning_field = "reasoning"

    def _model(self, name: str, window: int) -> Json:
        return {**super()._model(name, window), "root": name, "max_model_len": window}


class Sglang(Vllm):
    owner = "sglang"
    reasoning_field = "reasoning_content"

    def error(self, status: int, message: str, kind: str = "invalid_request_error") -> Json:
        return {"object": "error", **super().error(status, message, kind)["error"]}

    def overflow(self, prompt: int, output: int, window: int) -> Json:
        message = f"Requested token count exceeds the model's maximum context length of {window} "
        return self.error(400, message + f"tokens: {prompt} tokens from the input messages.")

    def _delta(self, token: Token, *, begins_call: bool) -> Json:
        return {"reasoning_content": None, **super()._delta(token, begins_call=begins_call)}


DIALECTS = {
    "openai": Dialect(),
    "llamacpp": LlamaCpp(),
    "ollama": Ollama(),
    "vllm": Vllm(),
    "sglang": Sglang(),
}
