import pytest

from proxy.config.loading import parse_config
from proxy.config.schema import BackendSettings
from proxy.fleet.backend import Backend


@pytest.mark.parametrize(
    ("command", "told"),
    [
        ("llama-server -m m.gguf -c 2048", (2048, 4)),
        ("/opt/llama-server -m m.gguf --ctx-size 2048 -np 4", (512, 4)),
        ("llama-server -m m.gguf -c 2048 --parallel 2 --kv-unified", (2048, 2)),
        ("llama-server -m m.gguf -c 1000 -np 3", (512, 3)),
        ("llama-server -hf org/repo -c 1024 -c 4096 -np -1", (4096, 4)),
        ("llama-server -m m.gguf -c 0 -np 1", (None, 1)),
        ("taskset -c 3 llama-server -m m.gguf", (None, 4)),
        ("docker run -c 512 ghcr.io/ggml-org/llama.cpp:server-cuda -m /m.gguf -c 8192", (8192, 4)),
        ("./run.sh --model m.gguf -c 8192 -np 2", (4096, 2)),
        ("llama-server --models-dir models -c 8192", (None, None)),
        ("python -m llama_cpp.server --model m.gguf -c 8192", (None, None)),
        ("sh -c 8192", (None, None)),
        ("vllm serve m --max-model-len 32K --max-num-seqs=2", (32768, 2)),
        ("docker run vllm/vllm-openai:latest --max_model_len=25.6k", (25600, None)),
        ("vllm serve m.gguf --max-model-len -1", (None, None)),
    ],
)
def test_a_command_tells_its_window_and_slots(command, told):
    backend = Backend("a", BackendSettings(command=command), None)
    backend.read_command({})
    assert backend.told == told


def test_so_do_its_variables():
    settings = BackendSettings(command="llama-server -m m", env={"LLAMA_ARG_CTX_SIZE": "8192"})
    backend = Backend("a", settings, None)
    backend.read_command({})
    assert backend.told == (8192, 4)


@pytest.mark.parametrize("style", ["|", ">", ">-"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_comments_in_a_command(style, line_end):
    text = f"""backends:
  a:
    command: {style}
      # it's ${{UNSET}} && old
      run --port {{port}} \\
        #-c 4096
      --stop '# kept' --colour #fff  # why
      --last
    stop_command: {style}
      stop
      # not this
      now
"""
    backend = parse_config(text.replace("\n", line_end).encode(), "").backends["a"]
    assert backend.command == (
        "run",
        "--port",
        "{port}",
        "--stop",
        "# kept",
        "--colour",
        "#fff",
        "--last",
    )
    assert backend.stop_command == ("stop", "now")
