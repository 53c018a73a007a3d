"""A timed engine on a socket. One that tells its slots answers like llama.cpp, else like vLLM."""

import orjson
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

_WINDOW = 1 << 20


def _envelope(kind, choices, **fields):
    head = {"id": "chatcmpl-1", "object": kind, "created": 1, "model": "sim"}
    return {**head, "choices": choices, **fields}


def _chunk(delta, finish=None, **fields):
    choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": finish}]
    return b"data: %b\n\n" % orjson.dumps(_envelope("chat.completion.chunk", choices, **fields))


class TimedServer:
    def __init__(self, engine):
        self.engine = engine

    async def __call__(self, scope, receive, send):
        if scope["path"] == "/v1/chat/completions":
            response = await self._reply(orjson.loads(await Request(scope, receive).body()))
        else:
            response = self._facts(scope["path"])
        await response(scope, receive, send)

    def _facts(self, path):
        owner = "llamacpp" if self.engine.tells_slots else "vllm"
        model = {"id": "sim", "object": "model", "owned_by": owner, "max_model_len": _WINDOW}
        facts = {
            "/health": {},
            "/v1/models": {"object": "list", "data": [model | {"meta": {"n_ctx": _WINDOW}}]},
            "/props": {"total_slots": self.engine.slots},
        }
        return JSONResponse(facts[path]) if path in facts else Response(status_code=404)

    async def _reply(self, body):
        """The reply's length comes as the seed, since a limit would give it away to the router."""
        generation = self.engine.start(body["messages"], body["seed"])
        if body.get("stream"):
            return StreamingResponse(self._stream(generation), media_type="text/event-stream")
        await generation.ended.wait()
        message = {"role": "assistant", "content": " word" * generation.output}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        return JSONResponse(_envelope("chat.completion", [choice], usage=self._usage(generation)))

    async def _stream(self, generation):
        """The first token when it is due, and the others with the last."""
        await generation.begun.wait()
        yield _chunk({"role": "assistant", "content": " word"})
        await generation.ended.wait()
        yield _chunk({"content": " word" * (generation.output - 1)}, "stop")
        yield _chunk(None, usage=self._usage(generation)) + b"data: [DONE]\n\n"

    def _usage(self, generation):
        usage = {"prompt_tokens": generation.prompt, "completion_tokens": generation.output}
        usage["total_tokens"] = generation.prompt + generation.output
        if self.engine.tells_cached:
            usage["prompt_tokens_details"] = {"cached_tokens": generation.cached}
        return usage
