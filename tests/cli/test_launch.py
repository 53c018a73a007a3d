"""`turnout launch`, with a program that only records how it was run."""

import asyncio
import json
import os
import subprocess
import sys
import time

import pytest

from tests.support.client import bearer
from tests.support.gguf_files import write_model
from tests.support.processes import TURNOUT, Program, free_port, serving, turnout
from tests.support.waiting import until

AGENT = f"""#!{sys.executable} -IS
import json, os, sys
print(json.dumps({{"arguments": sys.argv[1:], **os.environ}}), flush=True)
if "wait" in sys.argv:
    open(sys.argv[-1]).read()
sys.exit(7)
"""


@pytest.fixture(autouse=True)
def agents(lab, monkeypatch):
    (folder := lab.folder / "bin").mkdir()
    for name in ("claude", "hermes"):
        (folder / name).write_text(AGENT)
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.defpath}")
    monkeypatch.setenv("HOME", str(lab.folder))


def launch(lab, *arguments, **variables):
    return asyncio.to_thread(turnout, "launch", *arguments, cwd=lab.folder, env=variables)


async def held(lab, name, *flags):
    """Returns the launch, what its agent was given, and a pipe that ends it when it is written."""
    os.mkfifo(pipe := lab.folder / name)
    command = [*TURNOUT, "launch", "claude", *flags, "--", "wait", pipe]
    program = Program(command, lab.folder / f"{name}.log", cwd=lab.folder)
    return program, json.loads((await program.says(r"\{.*\}"))[0]), pipe


async def test_the_agent_gets_the_real_window_its_arguments_and_no_other_key(lab):
    _, proxy = await lab.pair(window=100_000)
    own = {"ANTHROPIC_API_KEY": "paid", "TURNOUT_ADMIN_KEY": "boss", "no_proxy": "corp"}
    result = await launch(lab, "claude", "--url", proxy.url, "-p", "Hi there", **own)
    given = json.loads(result.stdout)
    assert (result.returncode, given["arguments"][-2:]) == (7, ["-p", "Hi there"])
    assert given["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "100000"
    assert (given["ANTHROPIC_DEFAULT_HAIKU_MODEL"], given["NO_PROXY"]) == ("sim", "corp,127.0.0.1")
    assert {"paid", "boss"}.isdisjoint(each for each in given.values() if isinstance(each, str))
    assert not os.path.exists(given["arguments"][1])  # noqa: PTH110


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["codex"], "Codex is not installed"),
        (["hermes"], "8,192 tokens, which is too short for Hermes"),
        (["hermes", "--model", "nope"], "the models are: sim"),
    ],
)
async def test_it_says_beforehand_why_the_agent_could_not_work(lab, arguments, words):
    _, proxy = await lab.pair(window=8192)
    result = await launch(lab, *arguments, "--url", proxy.url)
    assert (result.returncode, result.stdout, words in result.stderr) == (1, "", True)


async def test_print_shows_the_settings_and_warns_of_a_short_window(lab):
    _, proxy = await lab.pair(window=32768)
    result = await launch(lab, "codex", "--print", "--url", proxy.url)
    assert "-c model_context_window=32768" in result.stdout
    assert "is short for Codex" in result.stderr
    lines = (await launch(lab, "claude", "--print", "--url", proxy.url)).stdout
    ran = subprocess.run(["sh"], input=lines, cwd=lab.folder, capture_output=True, text=True)
    settings = lab.folder / json.loads(ran.stdout)["arguments"][1]
    assert json.loads(settings.read_text())["env"]["ANTHROPIC_BASE_URL"] == proxy.url


async def test_a_key_is_borrowed_for_the_run_unless_the_agent_has_its_own(lab):
    proxy = await lab.proxy(await lab.server(window=65536), clients={"hermes": "its-own"})
    own = await launch(lab, "hermes", "--url", proxy.url, "-c", proxy.path)
    assert json.loads(own.stdout)["TURNOUT_KEY"] == "its-own"
    wrong = await launch(lab, "hermes", "--url", proxy.url, TURNOUT_KEY="stale")
    assert "does not know the key in TURNOUT_KEY" in wrong.stderr
    program, given, pipe = await held(lab, "one", "--url", proxy.url)
    with program:
        key = bearer(given["ANTHROPIC_AUTH_TOKEN"])
        assert (await proxy.chat("Hi", key)).status == 200
        assert (await proxy.http.post("/admin/keys", headers=key)).status_code == 401
        pipe.write_text("")
        assert await program.exit_status() == 7
    assert (await proxy.chat("Hi", key)).status == 401


async def test_its_own_turnout_lasts_until_the_last_launch_has_gone(lab):
    server, address = await lab.server(window=65536), f"127.0.0.1:{free_port()}"
    (lab.folder / "routes.yaml").write_text(f"listen: {address}\nbackends: {{a: '{server.url}'}}")
    client = await lab.client(f"http://{address}")

    async def is_gone():
        return (
            "no Turnout answers"
            in (await asyncio.to_thread(turnout, "status", cwd=lab.folder)).stderr
        )

    first, _, pipe = await held(lab, "one")
    with first, (await held(lab, "two"))[0]:
        pipe.write_text("")
        assert await first.exit_status() == 7
        assert (await client.chat()).status == 200
    await until(is_gone)
    with (lab.folder / "routes.yaml").open("a") as file:
        file.write("\nclients: {ann: hers}")
    fresh = str(lab.folder / "state with no admin key yet")
    assert (await launch(lab, "claude", XDG_STATE_HOME=fresh)).returncode == 7
    assert await is_gone()


@pytest.mark.parametrize(
    "text",
    ["folders: {path: ., command: ./run}", "backends: {a: {url: a.example, enabled: false}}"],
)
async def test_a_config_that_may_have_come_with_a_project_is_used_only_on_purpose(lab, text):
    _, proxy = await lab.pair()
    (file := lab.folder / "routes.yaml").write_text(text)

    async def is_used(*flags):
        arguments = ("models", "--url", proxy.url, *flags)
        result = await asyncio.to_thread(turnout, *arguments, cwd=lab.folder)
        assert "sim" in result.stdout
        return "it is not used" not in result.stderr

    for mode in (0o644, 0o600):
        file.chmod(mode)
        assert not await is_used()
    assert await is_used("-c", file)
    async with serving(lab.folder):
        assert await is_used()


async def test_another_program_on_the_port_is_not_taken_for_turnout(lab):
    other = await lab.server()
    (lab.folder / "routes.yaml").write_text(f"listen: {other.url[7:]}\nfolders: models")
    assert "another program answers" in (await launch(lab, "claude")).stderr
    assert (await asyncio.to_thread(turnout, "models", cwd=lab.folder)).returncode == 0


async def test_a_file_of_ones_own_is_preferred_to_a_server_of_unknown_whereabouts(lab):
    for age, name in ((200, "older"), (100, "pulled"), (300, "old"), (50, "off")):
        os.utime(write_model(lab.folder / f"models/{name}.gguf"), (time.time() - age,) * 2)
    backends = {"a": await lab.server(window=65536), "off": {"enabled": False}}
    proxy = await lab.proxy(backends=backends, folders=str(lab.folder / "models"))
    assert "Taking pulled." in (await launch(lab, "claude", "--print", "--url", proxy.url)).stderr
