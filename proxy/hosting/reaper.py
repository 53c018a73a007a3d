"""Runs one server, and ends it and all its descendants when standard input closes.

Turnout holds the other end of that pipe, so it closes however Turnout ends, even by `kill -9`.
This file is run as a script, and imports nothing of the package. Its arguments are the stop
command as JSON, which it runs if Turnout could not, and then the server's command.
"""

import contextlib
import ctypes
import json
import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

_PROC = Path("/proc")
_GRACE_SECONDS = 10.0
_STOP_COMMAND_SECONDS = 60.0
STOP_COMMAND_HAS_RUN = b"."
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def descendants(ancestor: int) -> set[int]:
    """Returns the living descendants. There are none where there is no /proc."""
    children: dict[int, list[int]] = {}
    for stat in _PROC.glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, ValueError):
            state, parent, *_ = stat.read_bytes().rpartition(b")")[2].split()
            if state != b"Z":
                children.setdefault(int(parent), []).append(int(stat.parent.name))
    found = [ancestor]
    for pid in found:
        found += children.get(pid, ())
    return set(found[1:])


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _end_all(server: "subprocess.Popen[bytes]") -> None:
    def living() -> set[int]:
        found = descendants(os.getpid()) | ({server.pid} if server.poll() is None else set())
        with contextlib.suppress(OSError):
            if not _PROC.exists():
                os.killpg(server.pid, 0)
                return {-server.pid}  # The negative number stands for its whole process group.
        return found

    def send(number: int) -> None:
        for pid in living():
            with contextlib.suppress(OSError):
                os.kill(pid, number)

    send(signal.SIGTERM)
    deadline = time.monotonic() + _GRACE_SECONDS
    while living() and time.monotonic() < deadline:
        time.sleep(0.02)
    send(signal.SIGKILL)
    server.wait()


def main(stop_command: list[str], command: list[str]) -> int:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # Workers that detach still stay our descendants.
    # A service manager signals every process at once, but the order of stopping is Turnout's.
    signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        server = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            process_group=None if _PROC.exists() else 0,
            preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}")
        return 127
    while server.poll() is None and not select.select([sys.stdin], [], [], 0.1)[0]:
        pass
    is_orphaned = server.poll() is None and os.read(0, 1) != STOP_COMMAND_HAS_RUN
    if is_orphaned and stop_command:
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            # Nobody reads the reaper's output any more, so writing there would end the command.
            subprocess.run(stop_command, capture_output=True, timeout=_STOP_COMMAND_SECONDS)
    _end_all(server)
    return server.returncode if server.returncode >= 0 else 128 - server.returncode


if __name__ == "__main__":
    sys.exit(main(json.loads(sys.argv[1]), sys.argv[2:]))
