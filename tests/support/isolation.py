"""Running a test in a network namespace that has only loopback, as other people's clients must."""

import fcntl
import os
import socket
import struct
import subprocess
import sys

import pytest

_INSIDE = "TURNOUT_TEST_ISOLATED"
_SIOCSIFFLAGS, _UP_AND_RUNNING = 0x8914, 0x41


def unshare():
    return ["unshare", "-n"] if os.geteuid() == 0 else ["unshare", "-rn"]


def bring_loopback_up():
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == []
    with socket.socket() as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH14x", b"lo", _UP_AND_RUNNING))


def enter_loopback_only():
    """For a script: run it again from the start, in such a namespace."""
    if not os.environ.get(_INSIDE):
        command = [*unshare(), *sys.orig_argv]
        os.execvpe(command[0], command, os.environ | {_INSIDE: "1"})
    bring_loopback_up()


def on_loopback_only(test):
    """The test runs again in a fresh pytest under `unshare -n`, with its servers beside it."""
    if os.environ.get(_INSIDE):
        bring_loopback_up()
        return test

    @pytest.mark.timeout(900)
    def outside(request):
        command = [
            *unshare(),
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "--show-capture=stdout",
            "--timeout=800",
            request.node.nodeid,
        ]
        result = subprocess.run(
            command, env=os.environ | {_INSIDE: "1"}, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr

    return outside
