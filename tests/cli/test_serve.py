import asyncio
import json
import shlex
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from proxy.simulator.model import Script
from tests.support.lab import config_text
from tests.support.processes import TURNOUT, Program, serving, turnout
from tests.support.waiting import until


async def test_the_demo_shows_the_rescue_and_its_curl_line_and_config_work(lab):
    with Program([*TURNOUT, "demo", "--listen", "127.0.0.1:0"], lab.folder / "log") as demo:
        await demo.says("Serving until")
        direct, through = demo.output.split("through Turnout")
        assert "simulated" in direct
        assert 'content:           ""' in direct
        assert 'content:           "The capital of France is Paris."' in through
        curl = [*shlex.split((await demo.says("curl -i .*"))[0]), "--noproxy", "*"]
        assert "x-turnout-backend: right" in subprocess.check_output(curl, text=True)

        path = Path((await demo.says("save it: (.*)"))[1])
        assert "simulated-left" in turnout("gpus", "-c", path).stdout
        path.write_text(path.read_text().replace("true   #", "false #"))
        await demo.says("reloaded")
        assert "x-turnout-backend: left" in subprocess.check_output(curl, text=True)
        assert "would go to left" in turnout("explain", "demo", "-c", path).stdout

        demo.process.send_signal(signal.SIGINT)
        assert await demo.exit_status() == 0
        assert not path.exists()


async def test_serve_needs_no_file(lab):
    server = await lab.server()
    async with serving(lab.folder, "--backend", f"127.0.0.1:{server.port}/v1") as (_, url):
        assert (await (await lab.client(url)).chat()).content == "Paris."


async def test_sighup_reloads_and_the_log_can_be_json(lab):
    config = {"backends": {"a": await lab.server()}, "log": {"format": "json"}}
    (lab.folder / "routes.yaml").write_text(config_text(config))
    async with serving(lab.folder) as (program, url):
        await (await lab.client(url)).chat("a private matter")
        program.process.send_signal(signal.SIGHUP)
        await program.says("nothing changed")
    entries = [json.loads(line) for line in program.output.splitlines()]
    assert [entry["outcome"] for entry in entries if entry["message"] == "request"] == ["ok"]
    assert "private" not in program.output


@pytest.mark.parametrize("in_time", [True, False])
async def test_sigterm_takes_no_more_work_and_lets_replies_finish_within_the_drain(lab, in_time):
    server = await lab.server(script=Script(pause_at=1))
    config = {"backends": {"a": server}, "timeouts": {"drain": "1m" if in_time else "1s"}}
    (lab.folder / "routes.yaml").write_text(config_text(config))
    async with serving(lab.folder) as (program, url):
        running = asyncio.create_task((await lab.client(url)).chat(stream=True))
        await until(lambda: server.active)
        program.process.send_signal(signal.SIGTERM)

        def port_is_closed():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", int(url.rpartition(":")[2]))) != 0

        await until(port_is_closed)
        if in_time:
            server.gate.set()
        reply = await running
        assert reply.content == "Paris." if in_time else reply.error["code"] == "shutting_down"
        assert await program.exit_status() == 0
    assert "Traceback" not in program.output


def test_a_taken_port_gets_one_clear_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        result = turnout("serve", "--backend", address, "--listen", address)
    assert (result.returncode, result.stderr) == (
        1,
        f"cannot listen on {address}: Address already in use. "
        "If that is a Turnout, `turnout status` shows it. "
        "Choose another address with --listen HOST:PORT\n",
    )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["check"], "there is no routes.yaml here"),
        (["serve", "-c", "."], ".: cannot be read: Is a directory"),
        (["check", "-c", "nope.yaml"], "nope.yaml: cannot be read: No such file"),
        (["serve", "--backend", "ftp://x"], "--backend: this is not a usable URL"),
    ],
)
def test_bad_starts_get_one_clear_line(tmp_path, arguments, words):
    result = turnout(*arguments, cwd=tmp_path)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, words in line) == (1, True)


async def test_check_only_warns_about_what_is_absent(lab):
    server = await lab.server()
    await server.stop()
    config = {"backends": {"a": {"url": server, "gpus": "fe:1f.7"}}}
    (lab.folder / "routes.yaml").write_text(config_text(config))
    result = turnout("check", cwd=lab.folder)
    assert (result.returncode, result.stdout) == (
        0,
        "routes.yaml is valid: 1 backend, 0 named models\n",
    )
    assert "card `fe:1f.7` was not found" in result.stderr
    assert "connection refused" in result.stderr


async def test_explain_gives_a_reason_for_every_other_backend(lab):
    short, long = await lab.server(window=1000), await lab.server(window=9000)
    backends = {"short": short, "long": long, "off": {"url": long, "enabled": False}}
    proxy = await lab.proxy(backends=backends, model={}, admin_key="root")
    arguments = ("explain", "sim", "--tokens", "2K", "--url", proxy.url)
    refused = await asyncio.to_thread(turnout, *arguments)
    assert (refused.returncode, "TURNOUT_ADMIN_KEY" in refused.stderr) == (1, True)
    result = await asyncio.to_thread(turnout, *arguments, env={"TURNOUT_ADMIN_KEY": "root"})
    assert [" ".join(line.split()) for line in result.stdout.splitlines()] == [
        "A request for sim would go to long (balanced).",
        "",
        "MODEL BACKEND CAP SLOTS VERDICT",
        "sim short 1000 0/4 2048 tokens and 250 for the reply do not fit its cap of 1000",
        "sim long 9000 0/4 picked",
        "sim off 9000 0/4 disabled",
    ]
    assert not long.requests


@pytest.mark.parametrize(
    ("given", "words"), [("../models", "not a usable URL"), ("models", "is a file or folder")]
)
def test_init_refuses_a_path_in_place_of_an_address(tmp_path, given, words):
    (tmp_path / "models").mkdir()
    result = turnout("init", given, cwd=tmp_path)
    assert (result.returncode, words in result.stderr, result.stderr.count("\n")) == (1, True, 1)
    assert not (tmp_path / "routes.yaml").exists()
