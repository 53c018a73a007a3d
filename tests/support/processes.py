"""Real programs, started and ended by their own process id."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

from tests.support.waiting import until

TURNOUT = [sys.executable, "-m", "proxy"]
WITH_A_DEAD_MOUNT = [sys.executable, "-P", str(Path(__file__).with_name("dead_mount.py"))]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def turnout(*arguments, cwd=None, env=None):
    return subprocess.run(
        [*TURNOUT, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=100,
    )


class Program:
    def __init__(self, command, log: Path, env=None, cwd=None):
        self.log = log
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=env,
                cwd=cwd,
                start_new_session=True,
            )

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    async def says(self, pattern, timeout=60):
        def found():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.output)
            assert match or not ended, self.output
            return match

        return await until(found, timeout)

    async def exit_status(self):
        await until(lambda: self.process.poll() is not None, 30)
        return self.process.returncode

    def kill(self):
        if self.process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.kill()


@contextlib.asynccontextmanager
async def serving(folder, *arguments, env=None, command=TURNOUT):
    """`turnout serve` on a free port. Yields the program and its URL."""
    line = [*command, "serve", "--listen", "127.0.0.1:0", *arguments]
    with Program(line, folder / "turnout.log", os.environ | (env or {}), folder) as program:
        yield program, (await program.says(r"serving at (https?://[\d.:]+)/v1"))[1]
