"""Real programs, started and ended by their own process id."""

import contextlib
import logging
import multiprocessing
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from proxy.cli import main
from tests.support.waiting import until

TURNOUT = [sys.executable, "-m", "proxy"]
WITH_A_DEAD_MOUNT = [sys.executable, "-P", str(Path(__file__).with_name("dead_mount.py"))]
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    ["pytest", "proxy.cli.probe", "proxy.cli.init", "rich.table", __name__]
)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def turnout(*arguments, cwd=None, env=None):
    """Runs one command in a process of its own.

    The process is forked from one that has done the imports, which take most of a command's time.
    `serving` and `TURNOUT` start a fresh interpreter.
    """
    arguments = list(map(str, arguments))
    environment = os.environ | (env or {})
    if "LD_LIBRARY_PATH" in (env or {}):  # Only a fresh process reads it.
        command = [*TURNOUT, *arguments]
        return subprocess.run(
            command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=100
        )
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        setting = (environment, cwd or Path.cwd(), outputs)
        process = _FORKS.Process(target=_run_command, args=(arguments, *setting))
        process.start()
        process.join(100)
        process.kill()
        assert process.exitcode is not None, f"turnout {arguments} did not end"
        texts = [each.read_text() for each in outputs]
    return subprocess.CompletedProcess(arguments, process.exitcode, *texts)


def _run_command(arguments, environment, cwd, outputs):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    try:
        main(arguments, prog_name="turnout")
    finally:
        logging.shutdown()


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
