"""A command that runs under the reaper, so that none of its processes can outlive Turnout."""

import asyncio
import contextlib
import json
import os
import signal
import sys
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol

from proxy.gpus.procfs import parent_of
from proxy.hosting import reaper


class Child(Protocol):
    @property
    def output(self) -> asyncio.StreamReader: ...

    @property
    def status(self) -> int | None:
        """It is None while the command runs."""

    def owns(self, pid: int) -> bool:
        """Whether that process is the command's, or descends from it."""

    async def end(self, *, with_stop_command: bool = False) -> int:
        """Ends all of its processes, and gives its status."""


# It takes a command, its environment, and the stop command to run if Turnout is killed.
Spawn = Callable[[list[str], dict[str, str], Sequence[str]], Awaitable[Child]]


class _Reaped:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdout is not None
        self._reaper = process
        self._known = {process.pid}  # A reading can still name a process that has ended.
        self.output = process.stdout

    @property
    def status(self) -> int | None:
        return self._reaper.returncode

    def owns(self, pid: int) -> bool:
        ancestor = pid
        while ancestor > 1 and ancestor not in self._known:
            ancestor = parent_of(ancestor)
        if ancestor in self._known:
            self._known.add(pid)
        return pid in self._known

    async def end(self, *, with_stop_command: bool = False) -> int:
        process = self._reaper
        assert process.stdin is not None
        if process.returncode is None and not (with_stop_command or process.stdin.is_closing()):
            process.stdin.write(reaper.STOP_COMMAND_HAS_RUN)
        process.stdin.close()
        while process.returncode is None:  # `wait` would also wait for whoever holds the pipe.
            await asyncio.sleep(0.02)
        if process.returncode < 0:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
        return process.returncode


async def spawn_under_reaper(
    command: list[str], environment: dict[str, str], stop_command: Sequence[str]
) -> Child:
    interpreter = (sys.executable, "-I", "-S")
    process = await asyncio.create_subprocess_exec(
        *interpreter,
        reaper.__file__,
        json.dumps(stop_command),
        *command,
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        env=environment,
        start_new_session=True,  # Ctrl-C must reach only Turnout, which lets replies finish first.
    )
    return _Reaped(process)
