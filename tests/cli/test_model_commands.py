"""The commands for models and cards, as real processes."""

import asyncio
import json
import os
import signal

import pytest

from tests.support.cards import GIB
from tests.support.processes import TURNOUT, Program, free_port, turnout
from tests.support.waiting import until


@pytest.fixture
def run(box, monkeypatch):
    box.install_llama_server(monkeypatch)

    async def run(*arguments, status=0):
        result = await asyncio.to_thread(turnout, *arguments, cwd=box.lab.folder)
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout + result.stderr

    return run


async def test_from_a_folder_to_a_card_that_is_taken_back(box, run):
    box.model("m", 8)
    assert "holds m\nWrote routes.yaml with 1 backend and 2 cards" in await run(
        "init", "--folder", "models"
    )
    path, folder = box.lab.folder / "routes.yaml", box.lab.folder
    text = path.read_text().replace(":4000", f":{free_port()}")
    text += "profiles:\n  short: {folders: {context: 8K}}  # for games\n"
    path.write_text(text)
    with Program([*TURNOUT, "serve"], folder / "log", cwd=folder) as program:
        await program.says("serving at")
        with Program([*TURNOUT, "logs", "m", "-f"], folder / "followed", cwd=folder) as follower:
            assert (await run("load", "m")).startswith("m is loaded on amd-1, after")
            await follower.says("m is loading")
            follower.process.send_signal(signal.SIGINT)
            assert await follower.exit_status() == 0

        assert "amd-1 is disabled until" in await run("disable", "amd-1", "--for", "1h", "--wait")
        assert (box.used("card1"), "disabled_until" in path.read_text()) == (0, True)
        cards = json.loads(await run("fit", "m", "--json"))["gpus"]
        assert [each["enabled"] for each in cards] == [False, True]
        assert "The profile short is in force." in await run("profile", "short")
        assert await run("profile") == "* short\n"
        assert json.loads(await run("load", "m", "--json"))["gpus"] == ["amd-2"]
        assert box.starts[-1]["context"] == 8192

        assert await run("unload", "--all") == "Unloaded m.\n"
        assert await run("logs", "m") == "m is loading\n" * 2
        refusal = await run("disable", "mm", status=1)
        assert "choose from: m\n" in refusal
        assert "no card is named `mm`" in refusal
        await run("enable", "amd-1")
        assert path.read_text().replace("profile: short\n", "") == text


async def test_fit_says_where_a_file_or_a_backend_fits(box, run):
    model = box.model("m", 12)
    box.sysfs.hold("card3", os.getpid(), 10 * GIB)
    answer = json.loads(await run("fit", model, "--context", "32K", "--json"))
    assert (answer["weights_bytes"], answer["kv_bytes"]) == (12 * GIB, 4 * GIB)
    assert 16 * GIB < answer["total_bytes"] < 16.5 * GIB
    fits = [(each["fits"], each["fits_when_empty"]) for each in answer["gpus"]]
    assert fits == [(True, True), (False, True)]
    assert [each["largest_context"] for each in answer["gpus"]] == [81920, None]

    command = f"llama-server -m {model} -c 32768 -ctk q4_0 -ctv q4_0 --port {{port}}"
    (box.lab.folder / "routes.yaml").write_text(f'backends: {{coder: {{command: "{command}"}}}}')
    assert json.loads(await run("fit", "coder", "--json"))["kv_bytes"] == 4 * GIB * 18 // 64
    assert "trained for only 131,072" in await run("fit", "coder", "--", "-c", "200000")
    assert "did you mean `coder`" in await run("fit", "codr", status=1)
    assert "after `--`" in await run("fit", model, "-ctk", "q8_0", status=1)
    assert "no cache type" in await run("fit", model, "--", "-ctk", "q9_0", status=1)
    assert f"such as {model}" in await run("fit", "models", status=1)


async def test_check_warns_of_what_can_never_work(box, run):
    box.model("minilm", 0.1)
    (box.lab.folder / "routes.yaml").write_text(
        """
        backends:
          typo: {command: "lama-server --port {port}"}
          gone: {command: "llama-server -m gone.gguf --port {port}"}
          huge: {command: "sleep {port}", place_on: ["04:00.0"], vram: 30GiB}
          qwen: {command: "sleep {port}"}
          renamed: {command: "sleep {port}"}
        models:
          qwen-nothink: {backends: [qwen], reasoning: off}
          chat: {backends: [renamed]}
        folders: {path: models, exclude: [minlm]}
        profiles: {short: {folders: {path: modles, context: 4K}}}
        clients:
          ann: {api_key: secret, models: [hug, "g*"]}
        """
    )
    warnings = (await run("check")).splitlines()[1:]
    expected = [
        "`exclude` has `minlm`",
        "names the folder modles",
        "`lama-server` is not a program",
        "gone.gguf does not exist",
        "no card can ever hold backend huge",
        "add `qwen: {backends: [qwen]}`",
        "may use `hug`, which matches no model; did you mean `huge`",
    ]
    assert len(warnings) == len(expected), warnings
    assert [w for w, line in zip(expected, warnings, strict=True) if w not in line] == []


async def test_an_edit_that_makes_a_name_vanish_is_warned_of_before_and_after(box, run, caplog):
    server = await box.lab.server(models=["qwen"])
    proxy = await box.proxy({"main": server})
    edited = {"backends": {"main": server.url}, "models": {"terse": {"backends": "main"}}}
    (box.lab.folder / "routes.yaml").write_text(json.dumps(edited))
    warning = "`qwen` is no longer served, because the model `terse` uses it"
    assert warning in await run("check", "--url", proxy.url)
    await proxy.save(models=edited["models"])
    await until(lambda: warning in caplog.text)


async def test_the_probe_uses_the_server_of_a_running_proxy(box, run):
    proxy = await box.proxy({"sim": box.backend("sim", 20, on=["left"])})
    await proxy.chat()
    report = await run("check", "--probe", "-c", proxy.path, "--url", proxy.url)
    assert "sim on sim\n  Answers" in report
    assert (len(box.starts), proxy.backend("sim").phase) == (1, "running")
