import json
import os
import sys

import pytest

from proxy.gpus.amdgpu import AmdReader
from tests.support.cards import GIB, Sysfs
from tests.support.engines import ROOT
from tests.support.gguf_files import write_model
from tests.support.processes import Program


class Box:
    """A machine with two 24 GiB Radeons, `left` and `right`."""

    def __init__(self, lab):
        self.lab = lab
        self.sysfs = Sysfs(lab.folder / "sys")
        self.sysfs.add("card1", "0000:04:00.0", "1a2b3c4d5e6f7081")
        self.sysfs.add("card3", "0000:07:00.0", "8accafcdfee6fc4f")

    def backend(self, name, gib, *flags, on=("left", "right"), **settings):
        command = [sys.executable, "-m", "tests.support.gpu_server", name, "--port", "{port}"]
        cards = {"place_on": list(on), "vram": f"{gib}GiB"} if on else {}
        return {"command": [*command, "--gib", str(gib), *flags], **cards, **settings}

    def install_llama_server(self, monkeypatch):
        """One that takes its file's size, 128 KiB for each token of its window, and 300 MiB."""
        program = self.lab.folder / "bin/llama-server"
        program.parent.mkdir()
        program.write_text(
            f'#!/bin/sh\nexec {sys.executable} -m tests.support.gpu_server "" "$@"\n'
        )
        program.chmod(0o755)
        monkeypatch.setenv("PATH", f"{program.parent}:{os.defpath}")

    def model(self, name, gib, **fields):
        return write_model(self.lab.folder / "models" / f"{name}.gguf", int(gib * GIB), **fields)

    async def proxy(self, backends, left=(), right=(), **config):
        gpus = {
            "left": {"pci": "04:00.0", **dict(left)},
            "right": {"pci": "07:00.0", **dict(right)},
        }
        return await self.lab.proxy(
            backends=backends, gpus=gpus, gpu_readers=lambda: [AmdReader()], **config
        )

    @property
    def starts(self):
        path = self.sysfs.root / "starts"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    @property
    def placements(self):
        return [(start["name"], *start["cards"]) for start in self.starts]

    def used(self, card):
        return self.sysfs.read(card, "mem_info_vram_used") / GIB

    def flag(self, name):
        """While this file exists, that server is `loading` or its replies are `paused`."""
        (self.sysfs.root / name).touch()
        return self.sysfs.root / name


@pytest.fixture
def box(lab, monkeypatch):
    monkeypatch.setenv("TURNOUT_SYSFS", str(lab.folder / "sys"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    return Box(lab)


@pytest.fixture
def holder(tmp_path):
    with Program(["sleep", "600"], tmp_path / "holder.log") as program:
        yield program.process
