import pytest

from proxy.config.flags import read_llama_flags
from proxy.config.loader import parse_config
from proxy.config.schema import BackendSettings, Config
from proxy.fleet.backend import Backend
from proxy.modelfiles.survey import Survey
from proxy.reload.config_warnings import about_starts


@pytest.mark.parametrize(
    ("command", "told"),
    [
        ("llama-server -m m.gguf -c 2048", (2048, 4)),
        ("/opt/llama-server -m m.gguf --ctx-size 2048 -np 4", (512, 4)),
        ("llama-server -m m.gguf -c 2048 --parallel 2 --kv-unified", (2048, 2)),
        ("llama-server -m m.gguf -c 1000 -np 3", (512, 3)),
        ("llama-server -hf org/repo -c 1024 -c 4096 -np -1", (4096, 4)),
        ("llama-server -m m.gguf -c 0 -np 1", (None, 1)),
        ("llama serve -hf org/repo -c 2048 -np 2", (1024, 2)),
        ("llama cli -hf org/repo -c 2048", (None, None)),
        ("llama-server -m m.gguf -c 131072 -np 4 -kvu --kv-unified-per-slot 32768", (32768, 4)),
        ("llama-server -m m.gguf -np 2 -kvu --kv-unified-per-slot 4096", (4096, 2)),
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
    assert backend.command.limits == told


def test_so_do_its_variables():
    settings = BackendSettings(command="llama-server -m m", env={"LLAMA_ARG_CTX_SIZE": "8192"})
    backend = Backend("a", settings, None)
    backend.read_command({})
    assert backend.command.limits == (8192, 4)


def test_a_variable_may_say_the_opposite_of_a_flag_and_the_flag_wins():
    names = ("KV_OFFLOAD", "MMPROJ_OFFLOAD", "MMPROJ_AUTO", "SPEC_DRAFT_MODEL", "SLOT_SAVE_PATH")
    assert read_llama_flags(["--mmproj-auto"], {f"LLAMA_ARG_{name}": "0" for name in names}) == {
        "--no-kv-offload": "on",
        "--no-mmproj-offload": "on",
        "--no-mmproj": "off",
        "--model-draft": "0",
    }


def test_settings_in_llamacpps_own_file_are_warned_of(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "llama.cpp").mkdir()
    (tmp_path / "llama.cpp/config.ini").write_text("[*]\ntemp = 1\nctx-size = 512\n")
    warnings = about_starts(Config.model_validate({"folders": str(tmp_path)}), Survey())
    assert any("config.ini sets ctx-size, which" in each for each in warnings)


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
