"""How each engine words things. The tests hold them to recordings of the real ones."""

import time
from collections.abc import Iterator

from proxy.core.jsonio import Json, as_object
from proxy.simulator.model import Generation, Token


def _call(position: int, name: str, arguments: str) -> Json:
    function = {"name": name, "arguments": arguments}
    return {"id": f"call_{position}", "type": "function", "function": function}


def _name_apart(delta: Json) -> list[Json]:
    """The fragment of a call in `delta`, as two if it has both the name and some arguments."""
    (call,) = delta["tool_calls"]
    name = call["function"].get("name")
    arguments = call["function"]["arguments"]
    rest = {"index": call["index"], "function": {"arguments": arguments}}
    return [call | {"function": {"name": name}}, rest] if name else [rest]


class Dialect:
    """A plain OpenAI-compatible server."""

    owner = "simulator"
    reasoning_field = "reasoning_content"
    limit_fields: tuple[str, ...] = ("max_completion_tokens", "max_tokens")
    refuses_long_output = True
    continues_unasked = False
    many_choices = True
    serves_any_name = False
    reports_usage_in_streams = True
    reports_running_usage = False
    reports_usage_at_once = False  # running usage, in the chunk before the first token
    finishes_with_last_token = False  # It does so when the limit cuts the reply.

    def needs(self, prompt: int, limit: int | None) -> int:
        """How much of the window must be free, for it to take a request."""
        return prompt + (limit if limit and self.refuses_long_output else 1)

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

    def usage(self, prompt: int, output: int, cached: int, thought: int) -> Json:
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

    def chunks_of(self, delta: Json) -> list[Json]:
        return [delta]

    def last_delta(self) -> Json:
        return {}


class LlamaCpp(Dialect):
    owner = "llamacpp"
    limit_fields = ("n_predict", "max_completion_tokens", "max_tokens")
    refuses_long_output = False
    continues_unasked = True
    serves_any_name = True

    def error(self, status: int, message: str, kind: str = "invalid_request_error") -> Json:
        return {"error": {"code": status, "message": message, "type": kind}}

    def overflow(self, prompt: int, output: int, window: int) -> Json:
        message = f"request ({prompt} tokens) exceeds the available context size ({window} tokens)"
        error = self.error(400, f"{message}, try increasing it", "exceed_context_size_error")
        error["error"] |= {"n_prompt_tokens": prompt, "n_ctx": window}
        return error

    def _model(self, name: str, window: int) -> Json:
        return {**super()._model(name, window), "meta": {"n_ctx": window, "n_ctx_train": 262144}}

    def usage(self, prompt: int, output: int, cached: int, thought: int) -> Json:
        fields = super().usage(prompt, output, cached, thought)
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


class LlamaCppPython(Dialect):
    owner = "me"
    limit_fields = ("max_tokens",)
    refuses_long_output = False
    many_choices = False
    serves_any_name = True
    reports_usage_in_streams = False

    def thinks(self, body: Json) -> bool:
        return False  # It has no parser, so whatever a model writes is content.

    def error(self, status: int, message: str, kind: str = "internal_server_error") -> Json:
        return {"error": {"message": message, "type": kind, "param": None, "code": None}}

    def overflow(self, prompt: int, output: int, window: int) -> Json:
        message = (
            f"This model's maximum context length is {window} tokens. However, you requested "
            f"{prompt + output} tokens ({prompt} in the messages, {output} in the completion)."
        )
        error = self.error(400, message, "invalid_request_error")
        error["error"] |= {"param": "messages", "code": "context_length_exceeded"}
        return error

    def _model(self, name: str, window: int) -> Json:
        return {"id": name, "object": "model", "owned_by": self.owner, "permissions": []}

    def first_delta(self) -> Json:
        return {"role": "assistant"}


class _VllmOrSglang(Dialect):
    reports_running_usage = True

    def error(self, status: int, message: str, kind: str = "") -> Json:
        kind = "NotFoundError" if status == 404 else "BadRequestError"
        return super().error(status, message, kind)

    def _model(self, name: str, window: int) -> Json:
        return {**super()._model(name, window), "root": name, "max_model_len": window}

    def usage(self, prompt: int, output: int, cached: int, thought: int) -> Json:
        fields = super().usage(prompt, output, cached, thought)
        fields["usage"]["completion_tokens_details"] = {"reasoning_tokens": thought}
        return fields


class Vllm(_VllmOrSglang):
    owner = "vllm"
    reasoning_field = "reasoning"
    reports_usage_at_once = True
    finishes_with_last_token = True

    def error(self, status: int, message: str, kind: str = "") -> Json:
        error = super().error(status, message)
        error["error"]["param"] = "model" if status == 404 else "input_tokens"
        return error

    def needs(self, prompt: int, limit: int | None) -> int:
        """It lowers a limit that leaves no room, unless the limit alone is over the window."""
        return max(prompt + 1, limit or 0)

    def overflow(self, prompt: int, output: int, window: int) -> Json:
        if output > window:
            message = f"max_tokens={output} cannot be greater than max_model_len={window}."
        else:  # It stops counting at the window.
            message = (
                f"This model's maximum context length is {window} tokens. However, your prompt "
                f"contains at least {min(prompt, window + 1)} input tokens."
            )
        return self.error(400, message)

    def message(self, generation: Generation, prefill: Json) -> Json:
        unused = dict.fromkeys(("refusal", "audio", "function_call", "reasoning"))
        return unused | super().message(generation, prefill)

    def chunks_of(self, delta: Json) -> list[Json]:
        if "tool_calls" not in delta:
            return [delta]
        return [{"content": None, "tool_calls": [call]} for call in _name_apart(delta)]


class Sglang(_VllmOrSglang):
    owner = "sglang"
    serves_any_name = True
    _RESERVED = 6  # tokens of the window that no prompt may use

    def error(self, status: int, message: str, kind: str = "") -> Json:
        return {"object": "error", **super().error(status, message)["error"]}

    def needs(self, prompt: int, limit: int | None) -> int:
        return prompt + max(limit or 0, self._RESERVED + 1)

    def overflow(self, prompt: int, output: int, window: int) -> Json:
        longest = window - self._RESERVED
        if output > window:
            message = (
                f"max_completion_tokens is too large: {output}."
                f"This model supports at most {window} completion tokens."
            )
        elif prompt >= longest:
            message = (
                f"Input length ({prompt} tokens) exceeds the maximum allowed length ({longest} "
                f"tokens). This model's maximum context length is {longest} tokens on this server."
            )
        else:
            message = (
                f"This model's maximum context length is {window} tokens on this server. You "
                f"requested a total of {prompt + output} tokens: {prompt} tokens from the input "
                f"messages and {output} tokens for the completion."
            )
        return self.error(400, message)

    def usage(self, prompt: int, output: int, cached: int, thought: int) -> Json:
        fields = super().usage(prompt, output, cached, thought)
        fields["usage"] |= {"prompt_tokens_details": None, "reasoning_tokens": thought}
        return fields

    def message(self, generation: Generation, prefill: Json) -> Json:
        message = super().message(generation, prefill)
        for position, call in enumerate(message.get("tool_calls", ())):
            call["index"] = position
        return {"reasoning_content": None, **message, "content": message["content"] or ""}

    def first_delta(self) -> Json:
        return {"reasoning_content": None, "role": "assistant", "content": ""}

    def _delta(self, token: Token, *, begins_call: bool) -> Json:
        return self.last_delta() | super()._delta(token, begins_call=begins_call)

    def chunks_of(self, delta: Json) -> list[Json]:
        if "tool_calls" not in delta:
            return [delta]
        calls = [{"id": None, "type": "function", **call} for call in _name_apart(delta)]
        for call in calls:
            call["function"] = {"name": None, "arguments": "", **call["function"]}
        return [delta | {"role": None, "content": None, "tool_calls": [call]} for call in calls]

    def last_delta(self) -> Json:
        return {"reasoning_content": None}


DIALECTS = {
    "openai": Dialect(),
    "llamacpp": LlamaCpp(),
    "llamacpp-python": LlamaCppPython(),
    "ollama": Ollama(),
    "vllm": Vllm(),
    "sglang": Sglang(),
}
