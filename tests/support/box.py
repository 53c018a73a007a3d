"""A machine for Turnout to start servers on. Its clock skips, so long pauses take no time."""

import asyncio
import itertools
import json
import os
import sys
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest

from proxy.gpus import amd_holders
from proxy.gpus.amdgpu import AmdReader
from proxy.gpus.monitor import GpuMonitor
from proxy.hosting.child_process import spawn_under_reaper
from tests.support import gpu_server
from tests.support.cards import GIB, Sysfs
from tests.support.engines import ROOT
from tests.support.gguf_files import write_model
from tests.support.processes import Program
from tests.support.skipping_clock import SkippingClock

SERVER = [sys.executable, "-m", "tests.support.gpu_server"]
_UNREAL_PIDS = itertools.count(1 << 23)  # Linux gives out none so high.


class StandInProcess:
    """The model server of `gpu_server.py`, as a task."""

    def __init__(self, arguments, environment):
        self.pid = next(_UNREAL_PIDS)
        self.output = asyncio.StreamReader()
        self._stopping = asyncio.Event()
        serving = gpu_server.serve(arguments, environment, self.pid, self._say, self._stopping)
        self._task = asyncio.create_task(serving)
        self._task.add_done_callback(lambda _: self.output.feed_eof())

    def _say(self, text):
        self.output.feed_data(f"{text}\n".encode())

    @property
    def status(self):
        return self._task.result() if self._task.done() else None

    def owns(self, pid):
        return pid == self.pid

    async def end(self, with_stop_command=False):
        self._stopping.set()
        return await asyncio.shield(self._task)


class _Readings:
    """The cards as the driver shows them, or as an exporter showed them `lag` seconds ago."""

    error, stale = None, False

    def __init__(self, clock, exporter=None, lag=0):
        self._clock, self._exporter, self._lag = clock, exporter, lag
        self.reader, self.tried, self.interval = AmdReader(), threading.Event(), 0
        self.tried.set()
        self._samples = []
        self.read()

    def read(self):
        self.last_try, cards = self._clock(), self.reader.read(urgent=True)
        if self._exporter:
            cards = [replace(each, exporter=self._exporter, holders=()) for each in cards]
        self._samples.append((self.last_try, cards))
        while len(self._samples) > 1 and self._samples[1][0] <= self.last_try - self._lag:
            del self._samples[0]

    def cards(self):
        if self._clock() >= self.last_try + self.interval:
            self.read()
        return self._samples[0][1]

    def stop(self):
        pass


class _MonitorOnTheLoop(GpuMonitor):
    """Threads would go by the real clock."""

    def __init__(self, clock, exporter_lag):
        super().__init__()
        self._local = [_Readings(clock)]
        self._clock, self._exporter_lag = clock, exporter_lag

    def configure(self, cards, interval):
        for url in {card.exporter for card in cards.values() if card.exporter} - {*self._remote}:
            self._remote[url] = _Readings(self._clock, url, self._exporter_lag)
        super().configure(cards, interval)

    async def refresh(self):
        for source in self._sources():
            source.read()


class Box:
    """A machine with two 24 GiB Radeons, `left` and `right`."""

    def __init__(self, lab, monkeypatch):
        self.lab = lab
        self._monkeypatch = monkeypatch
        self.clock = None
        self.has_real_processes = False
        self.exporter_lag = 0
        self.sysfs = Sysfs(lab.folder / "sys")
        self.sysfs.add("card1", "0000:04:00.0", "1a2b3c4d5e6f7081")
        self.sysfs.add("card3", "0000:07:00.0", "8accafcdfee6fc4f")

    def backend(self, name, gib, *flags, on=("left", "right"), **settings):
        command = [*SERVER, name, "--port", "{port}"]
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
        return await self.proxy_with(backends=backends, **{"gpus": gpus, **config})

    async def proxy_with(self, cards=True, **config):
        """The config names no card unless it says so, and without `cards` none is found either."""
        self.clock = self.clock or SkippingClock(self._monkeypatch)
        self._monkeypatch.setattr(amd_holders, "_drm_clients", lambda _: ())  # Its scan is slow.
        gpus = _MonitorOnTheLoop(self.clock, self.exporter_lag) if cards else GpuMonitor(list)
        parts = {"gpus": gpus, "clock": self.clock, "spawn": self._spawn}
        return await self.lab.proxy(parts=parts, **{"poll": "500ms", **config})

    async def _spawn(self, command, environment, stop_command):
        if not self.has_real_processes:
            if command[:3] == SERVER:
                return StandInProcess(command[3:], environment)
            if command[0] == "llama-server" and (self.lab.folder / "bin/llama-server").exists():
                return StandInProcess(["", *command[1:]], environment)
        # The clock must not skip while the process is being made, either.
        self.clock.real_processes.append(making := SimpleNamespace(status=None))
        try:
            self.clock.real_processes.append(
                child := await spawn_under_reaper(command, environment, stop_command)
            )
        finally:
            making.status = 0
        return child

    async def pass_time(self, seconds):
        """The clock skips over it, so no test waits."""
        await asyncio.sleep(seconds)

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
    return Box(lab, monkeypatch)


@pytest.fixture
def real_box(box):
    """Its servers are real processes, so its clock cannot skip while one of them runs."""
    box.has_real_processes = True
    return box


@pytest.fixture
def holder(tmp_path):
    with Program(["sleep", "600"], tmp_path / "holder.log") as program:
        yield program.process
