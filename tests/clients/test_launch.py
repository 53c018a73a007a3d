"""From an empty home to an agent's answer, and each real agent through `turnout launch`."""

import json
import os
import shutil

import gguf

from tests.clients.stage import Home
from tests.clients.test_agents import ANSWER, Stage, program
from tests.support.engines import RECENT, installed
from tests.support.hub import Hub
from tests.support.isolation import on_loopback_only
from tests.support.processes import TURNOUT

QUIET = {"AWS_EC2_METADATA_DISABLED": "true", "OPENCODE_DISABLE_MODELS_FETCH": "1"}
QUESTION = "What does the note say?"


def path_with_the_agents(home):
    (folder := home.lab.folder / "bin").mkdir()
    for each in (
        installed("hermes/bin/hermes"),
        installed(f"{RECENT}/bin/llama-server"),
        program("@anthropic-ai/claude-code-*/claude"),
        program("@openai/codex-*/vendor/*/bin/codex"),
        program("opencode-linux-*/bin/opencode"),
    ):
        (folder / each.name).symlink_to(each)
    return {"PATH": f"{folder}:{os.defpath}", **QUIET}


async def hub_with_a_real_model(lab):
    """SmolLM2 was trained for 8K, and is here said to have an agent's window."""
    hub = await Hub(lab.folder / "hub").start(lab)
    (folder := hub.root / "acme/SmolLM2-GGUF").mkdir(parents=True)
    model = gguf.GGUFReader(shutil.copy(installed("smollm2.gguf"), folder / "Smol-Q8_0.gguf"), "r+")
    model.fields["llama.context_length"].parts[-1][0] = 65536
    model.data.flush()
    return hub


@on_loopback_only
async def test_two_commands_lead_from_nothing_to_an_answer(lab):
    home, hub = Home(lab), await hub_with_a_real_model(lab)
    variables = path_with_the_agents(home) | {"HF_ENDPOINT": hub.url, "LLAMA_ARG_TOP_K": "1"}
    assert (await home.run(*TURNOUT, "pull", "acme/SmolLM2-GGUF", **variables)).returncode == 0
    asking = ("--", "-t", "todo", "-z", "What is the capital of France?")
    result = await home.run(*TURNOUT, "launch", "hermes", *asking, **variables)
    (log,) = home.home.glob(".local/state/turnout/launch-*.log")
    print(log.read_text())
    assert (result.returncode, "Paris" in result.stdout) == (0, True)
    assert "with a window of 65,536 tokens" in log.read_text()
    assert "no Turnout answers" in (await home.run(*TURNOUT, "status")).stderr
    assert not (home.home / ".hermes/config.yaml").exists()


@on_loopback_only
async def test_ollamas_command_pulls_and_runs_a_model(lab):
    home, hub = Home(lab), await hub_with_a_real_model(lab)
    (folder := lab.folder / "models").mkdir()
    command = [str(installed(f"{RECENT}/bin/llama-server"))]
    defaults = {"defaults": {"temperature": 0, "max_tokens": 20}, "context": "4K"}
    os.environ.update(HF_ENDPOINT=hub.url, HOME=str(home.home))
    proxy = await lab.proxy(
        folders={"path": str(folder), "command": command}, model_defaults=defaults
    )
    name, ollama = "hub.example/acme/SmolLM2-GGUF:Q8_0", installed("ollama/bin/ollama")
    assert "success" in (await home.run(ollama, "pull", name, OLLAMA_HOST=proxy.url)).stderr
    asking = (ollama, "run", name, "What is the capital of France?")
    assert "Paris" in (await home.run(*asking, OLLAMA_HOST=proxy.url)).stdout


ELSEWHERE = "http://127.0.0.1:1"
# Each has a call, its arguments, and a file of the user's own that points it elsewhere.
AGENTS = {
    "hermes": (
        lambda note: ("read_file", {"path": note}),
        ("chat", "-Q", "-q"),
        ".hermes/config.yaml",
        f"model: {{provider: openrouter, default: other, base_url: '{ELSEWHERE}'}}\n",
    ),
    "claude": (
        lambda note: ("Read", {"file_path": note}),
        ("--model", "haiku", "-p"),
        ".claude/settings.json",
        json.dumps({"model": "other", "env": {"ANTHROPIC_BASE_URL": ELSEWHERE}}),
    ),
    "codex": (
        lambda note: ("exec_command", {"cmd": f"cat {note}"}),
        ("exec", "--skip-git-repo-check", "-c", "sandbox_mode=read-only"),
        ".codex/config.toml",
        'model = "other"\nmodel_provider = "openai"\n',
    ),
    "opencode": (
        lambda note: ("read", {"filePath": note}),
        ("run",),
        ".config/opencode/opencode.json",
        json.dumps({"$schema": "https://opencode.ai/config.json", "model": "openai/other"}),
    ),
}


async def runs_with_a_borrowed_key_and_keeps_its_settings(lab, name):
    call, arguments, file, text = AGENTS[name]
    stage = Stage(lab)
    (own := stage.home / file).parent.mkdir(parents=True)
    own.write_text(text)
    await stage.start(call(str(stage.note)))
    proxy = await lab.proxy(stage.server, clients={"me": "KEY"}, admin_key="boss")
    variables = path_with_the_agents(stage) | {"TURNOUT_ADMIN_KEY": "boss"}
    command = (*TURNOUT, "launch", name, "--url", proxy.url, "--", *arguments, QUESTION)
    result = await stage.run(*command, **variables)
    assert (result.returncode, ANSWER in result.stdout) == (0, True)
    assert await proxy.metric("requests_total", client="(launch)", outcome="ok") >= 2
    assert await proxy.metric("requests_total", outcome="rejected") == 0
    assert own.read_text() == text


@on_loopback_only
async def test_hermes(lab):
    await runs_with_a_borrowed_key_and_keeps_its_settings(lab, "hermes")


@on_loopback_only
async def test_claude(lab):
    await runs_with_a_borrowed_key_and_keeps_its_settings(lab, "claude")


@on_loopback_only
async def test_codex(lab):
    await runs_with_a_borrowed_key_and_keeps_its_settings(lab, "codex")


@on_loopback_only
async def test_opencode(lab):
    await runs_with_a_borrowed_key_and_keeps_its_settings(lab, "opencode")
