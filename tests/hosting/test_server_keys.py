"""Only Turnout can use a server that it starts, and no container outlives it."""

import asyncio
import json
import os
import signal
import sys
from pathlib import Path

import pytest

from proxy.hosting.containers import container_in
from tests.hosting.test_processes import is_alive
from tests.support.client import bearer
from tests.support.lab import config_text
from tests.support.processes import Program, serving
from tests.support.waiting import until

# As with Docker, the server inherits only what `--env` names, and is no child of the command.
DOCKER = """#!{python}
import json, os, pathlib, signal, sys, time
command, *words = sys.argv[1:]
folder = pathlib.Path(__file__).parent
if command == "stop":
    os.kill(int((folder / words[0]).read_text()), signal.SIGTERM)
    sys.exit()
flags = list(zip(words, words[1:]))
variables = {{name: os.environ[name] for flag, name in flags if flag == "--env"}}
asked = [dict(flags)["--name"], words[words.index("image") + 1 :], variables]
(folder / "draft").write_text(json.dumps(asked))
(folder / "draft").rename(folder / "asked")
time.sleep(600)
"""


async def test_it_gets_a_key_that_nobody_else_can_see(real_box, caplog):
    proxy = await real_box.proxy({"sim": real_box.backend("sim", 8)}, clients={"ann": "hers"})
    assert (await proxy.chat(headers=bearer("hers"))).content == "I am sim"
    (start,), stranger = real_box.starts, await real_box.lab.client(proxy.backend("sim").peer.url)
    assert [(await stranger.chat(headers=h)).status for h in ({}, bearer("hers"))] == [401, 401]
    command_line = Path(f"/proc/{start['pid']}/cmdline").read_text()
    status = (await proxy.http.get("/admin/status")).text
    assert start["key"] not in command_line + status + caplog.text
    assert "did not take the key" not in status + caplog.text


async def test_one_that_ignores_its_key_is_warned_of(box, caplog):
    backend = box.backend("sim", 8, env={"LLAMA_API_KEY": ""})
    proxy = await box.proxy({"sim": backend}, clients={"ann": "hers"})
    assert (await proxy.chat(headers=bearer("hers"))).status == 200
    await until(lambda: "backend sim did not take the key" in caplog.text)


async def test_sglang_gets_it_in_a_file_that_lasts_as_long_as_it_runs(box):
    backend = box.backend("sim", 8, "--engine", "sglang", "--note", "sglang.launch_server")
    backend["command"] += ["--sleepless"]
    proxy = await box.proxy({"sim": backend})
    assert (await proxy.chat()).status == 200
    file = Path(box.starts[0]["arguments"][-1])
    assert json.loads(file.read_text()) == {"api-key": box.starts[0]["key"]}
    assert file.stat().st_mode & 0o077 == 0
    await proxy.stop()
    assert not file.exists()


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
async def test_a_container_gets_its_key_and_ends_with_turnout(box, ending):
    (docker := box.lab.folder / "docker").write_text(DOCKER.format(python=sys.executable))
    docker.chmod(0o755)
    backend = box.backend("sim", 0, on=[])
    backend["command"] = [str(docker), "run", "--rm", "image", *backend["command"]]
    (box.lab.folder / "routes.yaml").write_text(config_text({"backends": {"sim": backend}}))
    async with serving(box.lab.folder) as (program, url):
        asking = asyncio.create_task((await box.lab.client(url)).chat())
        await until((box.lab.folder / "asked").exists)
        name, command, variables = json.loads((box.lab.folder / "asked").read_text())
        with Program(
            command, box.lab.folder / "container.log", os.environ | variables
        ) as container:
            (box.lab.folder / name).write_text(str(container.process.pid))
            assert ((await asking).content, bool(box.starts[0]["key"])) == ("I am sim", True)
            program.process.send_signal(ending)
            await until(lambda: not is_alive(container.process.pid))


@pytest.mark.parametrize(
    "opening",
    ["sudo -E /usr/bin/docker", "docker --context run", "podman --remote", "docker -H=x container"],
)
def test_a_container_is_stopped_in_the_way_that_it_was_started(opening):
    command, stop = container_in(f"{opening} run --name=big image".split(), ["KEY"])
    assert " ".join(command) == f"{opening} run --env KEY --name=big image"
    assert " ".join(stop) == f"{opening} stop big"


@pytest.mark.parametrize("command", ["docker model run a", "docker compose run a", "docker", "run"])
def test_other_commands_are_left_alone(command):
    assert container_in(command.split(), ["KEY"]) is None
