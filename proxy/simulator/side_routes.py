"""What a simulated server answers besides generation: health, facts, counting and loading."""

from collections.abc import Callable
from typing import Protocol

from proxy.core.jsonio import Json
from proxy.simulator.dialects import Dialect
from proxy.simulator.model import tokenize

Answer = tuple[int, Json | str]


class Settings(Protocol):
    dialect: Dialect
    models: list[str]
    window: int
    slots: int
    asleep: bool
    others_waiting: int
    kv_used: float
    vram: int
    unloaded: set[str]
    is_router: bool
    can_sleep: bool
    seed: int
    misuses: list[str]
    vocabulary: dict[str, int]
    on_sleep: Callable[[bool], None] | None

    @property
    def template(self) -> Callable[[Json], str]: ...

    @property
    def active(self) -> int: ...

    def read_prompt(self, body: Json) -> int: ...


def _metrics(values: dict[str, float]) -> Answer:
    return 200, "".join(f"{name} {value}\n" for name, value in values.items())


def _llamacpp(server: Settings, path: str, body: Json) -> Answer | None:
    if path == "/health":
        return 200, {"status": "ok"}
    if path == "/props":
        settings = {"default_generation_settings": {"n_ctx": server.window}}
        return 200, {**settings, "total_slots": server.slots, "is_sleeping": server.asleep}
    if path != "/v1/models":
        server.asleep = False
    if path == "/apply-template":
        return 200, {"prompt": server.template(body)}
    if path == "/tokenize":
        return 200, {"tokens": [len(token) for token in tokenize(body.get("content", ""))]}
    if path == "/completion" and body.get("n_predict") == 0:
        cached = server.read_prompt(body)
        timings = {"cache_n": cached, "prompt_n": len(tokenize(str(body["prompt"]))) - cached}
        return 200, {"content": "", "stop": True, "stop_type": "limit", "timings": timings}
    if path == "/metrics":
        busy = {"processing": server.active, "deferred": server.others_waiting}
        return _metrics({f"llamacpp:requests_{name}": count for name, count in busy.items()})
    return None


def _router(server: Settings, path: str, body: Json) -> Answer | None:
    """`body` includes the query."""
    if path == "/v1/models":
        listing = server.dialect.listing(server.models, server.window)
        for entry in listing["data"]:
            is_loaded = entry["id"] not in server.unloaded
            entry["status"] = {"value": "loaded" if is_loaded else "unloaded"}
            if not is_loaded:
                del entry["meta"]
        return 200, listing
    model = body.get("model")
    if model is None and path == "/props":
        return 200, {"role": "router", "default_generation_settings": {"n_ctx": 0}}
    if model is None and path == "/metrics":
        return 400, server.dialect.error(400, "model name is missing from the request")
    if model in server.unloaded and body.get("autoload") == "false":
        return 400, server.dialect.error(400, "model is not loaded")
    server.unloaded.discard(str(model))
    return _llamacpp(server, path, body)


def _llamacpp_python(server: Settings, path: str, body: Json) -> Answer | None:
    if path == "/v1/models" and server.active:
        server.misuses.append("it was asked for its models, which ends the running reply")
    return (200, "<title>llama.cpp Python API</title>") if path == "/docs" else None


def _ollama(server: Settings, path: str, body: Json) -> Answer | None:
    if path == "/":
        return 200, "Ollama is running"
    if path == "/api/version":
        return 200, {"version": "0.24.0"}
    if path == "/api/ps":
        loaded = [] if server.asleep else [m for m in server.models if m not in server.unloaded]
        return 200, {
            "models": [
                {"name": name, "context_length": server.window, "size_vram": server.vram}
                for name in loaded
            ]
        }
    if path == "/api/show":
        thinks = "plain" not in body["model"]
        return 200, {"capabilities": ["completion", "thinking"] if thinks else ["completion"]}
    if path in ("/api/generate", "/api/chat"):
        server.asleep = False
        server.unloaded.discard(body["model"])
        if body.get("_debug_render_only"):
            return 200, {"_debug_info": {"rendered_template": server.template(body)}}
        tokens = len(tokenize(server.template(body)))
        if tokens > server.window and body.get("truncate") is False:
            return 400, {"error": "the input length exceeds the context length"}
        return 200, {"done": True, "prompt_eval_count": min(tokens, server.window)}
    return None


def _set_asleep(server: Settings, asleep: bool) -> Answer:
    if asleep and (server.active or server.others_waiting):
        server.misuses.append("it was put to sleep while it worked")
    if asleep != server.asleep:
        server.asleep = asleep
        if server.on_sleep:
            server.on_sleep(asleep)
    elif server.dialect.owner == "sglang":
        server.misuses.append("it was told twice to sleep or to wake")
    return 200, ""


def _vllm(server: Settings, path: str, body: Json) -> Answer | None:
    if server.can_sleep and path == "/is_sleeping":
        return 200, {"is_sleeping": server.asleep}
    if server.can_sleep and path in ("/sleep", "/wake_up"):
        return _set_asleep(server, path == "/sleep")
    if path == "/tokenize" and "messages" in body:  # The real one loses these calls.
        kept = [
            message | {"tool_calls": []} if message.get("content") is None else message
            for message in body["messages"]
        ]
        body = body | {"messages": kept}
    return _vllm_or_sglang(server, path, body)


def _sglang(server: Settings, path: str, body: Json) -> Answer | None:
    if path == "/server_info":
        flags = dict.fromkeys(
            ("enable_memory_saver", "enable_weights_cpu_backup"), server.can_sleep
        )
        return 200, {"max_running_requests": server.slots, "random_seed": server.seed, **flags}
    if path == "/v1/loads":
        load = {"num_running_reqs": server.active, "num_waiting_reqs": server.others_waiting}
        return 200, {"loads": [load]}
    if path in ("/release_memory_occupation", "/resume_memory_occupation"):
        return _set_asleep(server, path == "/release_memory_occupation")
    return _vllm_or_sglang(server, path, body)


def _vllm_or_sglang(server: Settings, path: str, body: Json) -> Answer | None:
    is_vllm = server.dialect.owner == "vllm"
    if path == "/health":
        return 200, ""
    if path == "/tokenize":
        known = server.vocabulary
        tokens = [known.setdefault(each, len(known)) for each in tokenize(server.template(body))]
        return 200, {"count": len(tokens), "max_model_len": server.window, "tokens": tokens}
    if path == "/detokenize":
        texts = list(server.vocabulary)
        return 200, {"prompt" if is_vllm else "text": "".join(texts[n] for n in body["tokens"])}
    if path == "/metrics":
        names = (
            ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc")
            if is_vllm
            else ("sglang:num_running_reqs", "sglang:num_queue_reqs", "sglang:token_usage")
        )
        values = (server.active, server.others_waiting, server.kv_used)
        return _metrics({f'{n}{{model_name="m"}}': v for n, v in zip(names, values, strict=True)})
    return None


_BY_OWNER = {
    "llamacpp": _llamacpp,
    "me": _llamacpp_python,
    "library": _ollama,
    "vllm": _vllm,
    "sglang": _sglang,
}


def side_answer(server: Settings, path: str, body: Json) -> Answer:
    routes = _router if server.is_router else _BY_OWNER.get(server.dialect.owner)
    if answer := routes and routes(server, path, body):
        return answer
    if path == "/v1/models":
        return 200, server.dialect.listing(server.models, server.window)
    return 404, server.dialect.error(404, "File Not Found", "not_found_error")
