"""`turnout service`. Stand-ins take the place of the service managers, which cannot run here.

The real `systemd-analyze` reads the unit, and Turnout is then started as that has understood it.
"""

import asyncio
import os
import plistlib
import re
import shlex
import subprocess

import pytest

from proxy.cli.services.launchd import Launchd
from proxy.cli.services.manager import Service
from tests.support.gguf_files import write_model
from tests.support.processes import TURNOUT, Program, free_port, turnout
from tests.support.waiting import until


@pytest.fixture
def calls(lab, monkeypatch):
    (folder := lab.folder / 'my 100% "own" $bin').mkdir()
    (log := lab.folder / "calls").touch()
    for name in ("systemctl", "loginctl", "launchctl"):
        (folder / name).write_text(f'#!/bin/sh\necho {name} "$@" >> {log}\n')
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.defpath}")
    monkeypatch.setenv("HOME", str(lab.folder))
    for name in ("XDG_CONFIG_HOME", "SUDO_USER"):
        monkeypatch.delenv(name, raising=False)
    return log


def as_systemd_reads(unit):
    """Returns its command, variables and folder."""
    environment = os.environ | {"SYSTEMD_LOG_LEVEL": "debug", "XDG_RUNTIME_DIR": str(unit.parent)}
    command = ["systemd-analyze", "--user", "verify", unit]
    dump = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert f"{unit}:" not in dump.stderr
    variables = dict(re.findall(r"^\s+Environment: (\w+)=(.*)", dump.stdout, re.MULTILINE))
    words = shlex.split(re.search("Command Line: (.*)", dump.stdout)[1].replace("\\$\\$", "$"))
    return words, variables, re.search("WorkingDirectory: (.*)", dump.stdout)[1]


async def test_the_unit_runs_this_set_up_and_uninstall_undoes_all(lab, calls, monkeypatch):
    (work := lab.folder / "set-up 50% $HOME").mkdir()
    write_model(work / "models/own.gguf")
    address = f"127.0.0.1:{free_port()}"
    (work / "routes.yaml").write_text(
        f"listen: {address}\nfolders: models\nclients:\n  me: ${{MINE}}"
    )
    given = os.environ | {"MINE": 'a%b"c\\d$e', "UNRELATED": "secret"}
    unit = lab.folder / ".config/systemd/user/turnout.service"
    with Program([*TURNOUT, "service", "install"], lab.folder / "log", given, work) as installing:
        await until(lambda: "restart turnout.service" in calls.read_text(), 60)
        command, variables, folder = as_systemd_reads(unit)
        with Program(command, lab.folder / "served", variables | {"HOME": str(lab.folder)}, folder):
            assert await installing.exit_status() == 0, installing.output
            client = await lab.client(f"http://{address}")
            listed = await client.http.get("/v1/models", headers={"x-api-key": given["MINE"]})
    assert [each["id"] for each in listed.json()["data"]] == ["own"]
    assert (variables["PATH"], "UNRELATED" in variables) == (os.environ["PATH"], False)
    assert (unit.stat().st_mode & 0o77, "will start at boot" in installing.output) == (0, True)
    assert (await asyncio.to_thread(turnout, "service", "uninstall")).returncode == 0
    assert re.search(r"enable-linger.*disable --now.*disable-linger", calls.read_text(), re.DOTALL)
    assert not unit.exists()


def test_a_unit_that_was_written_by_hand_is_left_alone(lab, calls):
    (unit := lab.folder / ".config/systemd/user/turnout.service").parent.mkdir(parents=True)
    unit.write_text("[Service]\n")
    for verb in ("install", "uninstall"):
        assert "written by hand" in turnout("service", verb, cwd=lab.folder).stderr
    assert (unit.read_text(), calls.read_text()) == ("[Service]\n", "")


def test_launchd_is_given_the_same(lab, calls):
    launchd, service = Launchd(), Service(["python", "<a & b>"], lab.folder, {"PATH": "/x"}, 200)
    launchd.install(service)
    job = plistlib.loads(launchd.file.read_bytes())
    assert (job["ProgramArguments"], job["EnvironmentVariables"]) == (
        service.command,
        {"PATH": "/x"},
    )
    launchd.uninstall()
    assert re.findall(r"launchctl (\w+)", calls.read_text()) == ["bootout", "bootstrap", "bootout"]
    assert not launchd.file.exists()
