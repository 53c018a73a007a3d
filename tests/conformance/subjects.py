"""The real servers that the suite runs against. Each serves the model `sim`."""

import contextlib
import shlex
from dataclasses import dataclass, field
from functools import partial

from tests.support.engines import (
    REAL,
    RECENT,
    ROOT,
    RealEngine,
    clean_environment,
    installed,
    llama_server,
    ollama_server,
    until_answers,
)
from tests.support.processes import Program, free_port

WINDOW = 512
CORES = ROOT / "tests/conformance/cores"
_MEMORY_CAP = f"--data={8 << 30}"


@contextlib.asynccontextmanager
async def _running(folder, program, arguments, **variables):
    port = free_port()
    values = {"cache": ROOT / ".cache", "cores": CORES, "template": REAL / "thinking.jinja"}
    words = [w.format(window=WINDOW, folder=folder, **values) for w in shlex.split(arguments)]
    command = ["prlimit", _MEMORY_CAP, installed(program), *words]
    command += ["--host", "127.0.0.1", "--port", port]
    environment = clean_environment(folder) | {"HF_HUB_OFFLINE": "1", **variables}
    with Program(command, folder / "engine.log", environment, folder) as running:
        await until_answers(running, f"http://127.0.0.1:{port}/v1/models", timeout=300)
        yield RealEngine(running, f"http://127.0.0.1:{port}")


def _llamacpp(folder, build="llama"):
    return llama_server(folder, "-c", 2 * WINDOW, "-np", "2", "-t", "2", "--metrics", build=build)


def _router(folder):
    model = f"model = {installed('smollm2.gguf')}\nchat-template-file = {REAL / 'thinking.jinja'}"
    presets = f"[sim]\n{model}\nc = {2 * WINDOW}\nnp = 2\n\n[other]\n{model}\nc = 256\nnp = 1\n"
    (folder / "presets.ini").write_text(presets)
    return _running(
        folder, "llama/bin/llama-server", "--models-preset presets.ini -t 2 --metrics --offline"
    )


def _llamacpp_python(folder):
    return _running(
        folder,
        "llama-cpp-python/bin/python",
        "-m llama_cpp.server --model {cache}/smollm2.gguf --model_alias sim --n_ctx {window}"
        " --n_threads 2 --n_threads_batch 2",
        PYTHONUNBUFFERED="1",
    )


def _vllm(folder):
    return _running(
        folder,
        "front-vllm/bin/python",
        "{cores}/vllm_core.py serve {cache}/parrot --served-model-name sim --enforce-eager"
        " --worker-cls vllm_core.Worker --max-model-len {window} --max-num-seqs 2 --block-size 16"
        " --chat-template {template} --reasoning-parser qwen3 --tool-call-parser hermes"
        " --enable-auto-tool-choice --enable-log-requests --no-async-scheduling",
        PYTHONPATH=str(CORES),
        VLLM_TARGET_DEVICE="cpu",
        VLLM_CPU_KVCACHE_SPACE="1",
        VLLM_NO_USAGE_STATS="1",
        VLLM_SERVER_DEV_MODE="1",
        VLLM_HOST_IP="127.0.0.1",
        VLLM_CPU_OMP_THREADS_BIND="nobind",
    )


def _sglang(folder):
    return _running(
        folder,
        "front-sglang/bin/python",
        "{cores}/sglang_on_cpu.py sglang.launch_server"
        " --model-path {cache}/smollm2 --served-model-name sim --device cpu"
        " --attention-backend torch_native --dtype float32 --disable-overlap-schedule"
        " --context-length {window} --max-total-tokens 4096 --max-running-requests 2"
        " --chat-template {template} --reasoning-parser qwen3 --tool-call-parser qwen"
        " --enable-metrics --skip-server-warmup --log-level debug",
        SGLANG_USE_CPU_ENGINE="1",
    )


@dataclass(frozen=True)
class Subject:
    title: str
    engine: str
    start: object
    says_cancelled: str
    seen_on: str = "Real"
    simulated: dict = field(default_factory=dict)  # the settings of its stand-in


SUBJECTS = {
    "llamacpp": Subject("llama.cpp 9222", "llamacpp", _llamacpp, "cancel task"),
    "llamacpp-recent": Subject(
        "llama.cpp, recent", "llamacpp", partial(_llamacpp, build=RECENT), "cancel task"
    ),
    "router": Subject(
        "Router mode of 9222", "llamacpp", _router, "cancel task", simulated={"is_router": True}
    ),
    # It logs no cancellation, but the next request finds far fewer tokens than a whole count has.
    "ollama": Subject("Ollama 0.24.0", "ollama", ollama_server, r"cache=\d\d prompt=14 "),
    "llamacpp-python": Subject(
        "llama-cpp-python 0.3.16", "llamacpp-python", _llamacpp_python, "isconnected"
    ),
    "vllm": Subject("vLLM 0.35.0", "vllm", _vllm, "Aborted request", "Front end"),
    "sglang": Subject("SGLang 1.0.1", "sglang", _sglang, "Abort running request"),
}
