"""Waking the machine that a backend is on, by a magic packet or a command."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from typing import IO

from proxy.config.schema import WakeSettings
from proxy.core.threads import on_own_thread
from proxy.fleet.backend import Backend
from proxy.fleet.fleet import Fleet
from proxy.fleet.prober import Prober

_BETWEEN_PACKETS = 3.0  # One may be lost, or may come while the machine is still falling asleep.
_BETWEEN_LOOKS = 0.2
_LAST_WORDS = 1000


class CannotWake(Exception):
    """The message gives the cause."""


def _send_magic_packet(wake: WakeSettings) -> None:
    assert wake.mac is not None
    try:
        family, kind, _, _, address = socket.getaddrinfo(*wake.to, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as sender:
            sender.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
            sender.sendto(b"\xff" * 6 + bytes.fromhex(wake.mac) * 16, address)
    except OSError as error:
        problem = f"the magic packet could not be sent to {wake.to.host} ({error.strerror})"
        raise CannotWake(f"{problem}; check `to` under its `wake`") from None


def _start(
    command: tuple[str, ...], env: dict[str, str], log: IO[bytes]
) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(
            [os.path.expanduser(command[0]), *command[1:]],  # noqa: PTH111
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=env,
            start_new_session=True,
        )
    except OSError as error:
        raise CannotWake(f"its command {command[0]} could not be run ({error.strerror})") from None


@contextlib.contextmanager
def _running(
    command: tuple[str, ...], backend: Backend, fleet: Fleet
) -> Iterator[Callable[[], None]]:
    """Gives a check that raises CannotWake once the command has failed."""
    env = fleet.secrets.environment_for(fleet.config, backend.name, os.environ)
    with tempfile.TemporaryFile() as log:
        process = _start(command, env, log)

        def check() -> None:
            if process.poll():
                log.seek(max(log.seek(0, os.SEEK_END) - _LAST_WORDS, 0))
                last = log.read().decode(errors="replace").strip().rpartition("\n")[2]
                ending = f"its command ended with status {process.returncode}"
                raise CannotWake(f"{ending}: {last}" if last else ending)

        try:
            yield check
        finally:  # After a success it is left alone, since it may hold a tunnel open.
            if process.poll() is None and not backend.health.is_up:
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)


def _is_yet_to_come(model: str, backend: Backend) -> bool:
    """After a boot, a Turnout may answer before the server that has the model does."""
    report = backend.facts.machine
    offer = report.offers.get(model) if report else None
    return bool(model and report and report.is_starting and (offer is None or offer.obstacle))


async def _until_up(
    backend: Backend, wake: WakeSettings, model: str, check: Callable[[], None]
) -> None:
    prober = Prober(backend)
    now = asyncio.get_running_loop().time
    next_packet = now()
    while True:
        if wake.mac and now() >= next_packet:
            await on_own_thread(_send_magic_packet, wake)
            next_packet = now() + _BETWEEN_PACKETS
        await prober.probe()
        if backend.health.is_up and not _is_yet_to_come(model, backend):
            return
        if backend.health.wants_a_key:
            raise CannotWake(backend.health.reason)
        if not backend.enabled or backend.settings.wake != wake:
            raise CannotWake("its settings were changed meanwhile")
        check()
        await asyncio.sleep(_BETWEEN_LOOKS)


async def wake_machine(backend: Backend, model: str, fleet: Fleet) -> None:
    """Returns once the backend answers. Raises CannotWake."""
    if (wake := backend.settings.wake) is None or backend.removed:
        raise CannotWake("the config no longer says how")
    calling = (
        _running(wake.command, backend, fleet)
        if wake.command
        else contextlib.nullcontext(lambda: None)
    )
    with calling as check:
        try:
            async with asyncio.timeout(wake.within):
                await _until_up(backend, wake, model, check)
        except TimeoutError:
            if backend.health.is_up:
                return
            check()
            how = "its command" if wake.command else f"the magic packet to {wake.to.host}"
            problem = f"it did not come up within {wake.within:g} s of {how}"
            raise CannotWake(f"{problem} ({backend.health.reason})") from None
