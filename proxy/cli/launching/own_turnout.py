"""A Turnout that runs for as long as any launched agent uses it.

Each launch holds a shared lock, and that Turnout stops when it can take the lock alone. So it
outlasts the launch that started it if another still runs, and a killed launch leaves none behind.
"""

import contextlib
import fcntl
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import click

from proxy.cli.common import CommandError
from proxy.cli.remote import RunningProxy
from proxy.cli.setup import which_config
from proxy.core.log import printable
from proxy.state.folder import StateFolder, digest, usual_root

_POLL = 0.1
_LAST_LINES = 5


@contextlib.contextmanager
def running(proxy: RunningProxy, path: Path | None, *, may_start: bool) -> Iterator[bool]:
    """Gives whether it had to start one."""
    lock_path = StateFolder(usual_root()).folder() / f"launch-{digest(proxy.url)}.lock"
    with lock_path.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        if proxy.answers(must_be=not may_start):
            yield False
            return
        log = lock_path.with_suffix(".log")
        for line in (f"Starting Turnout at {proxy.url}. Its log is {log}", which_config(path)):
            click.echo(printable(line), err=True)
        process = _start(path, lock_path, log)
        try:
            _wait_until_it_answers(proxy, process, log)
            yield True
        finally:
            if _is_the_last(lock):
                process.terminate()
                process.wait()


def _start(path: Path | None, lock: Path, log: Path) -> subprocess.Popen[bytes]:
    setup = ("-c", str(path)) if path else ("--usual-folders",)
    log.unlink(missing_ok=True)
    with log.open("ab") as output:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "proxy", "serve", *setup, "--while-locked", lock],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,  # Ctrl-C is meant for the agent.
        )


def _wait_until_it_answers(
    proxy: RunningProxy, process: subprocess.Popen[bytes], log: Path
) -> None:
    while True:
        has_ended = process.poll() is not None
        if proxy.answers():  # Another launch may have started one first.
            return
        if has_ended:
            lines = log.read_text(errors="replace").splitlines()[-_LAST_LINES:]
            raise CommandError("\n".join(["Turnout did not start:", *map(printable, lines)]))
        time.sleep(_POLL)


def _is_the_last(lock: IO[str]) -> bool:
    """If so, it keeps the lock alone, so that no launch joins a Turnout that is stopping."""
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
