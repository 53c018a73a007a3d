"""One run of a backend's command."""

import asyncio
import contextlib
import logging
import os
import re
import signal
import socket
import sys
from collections import deque
from collections.abc import Sequence

from proxy.config.schema import Config
from proxy.config.secrets import Secrets
from proxy.config.values import file_path
from proxy.core.log import logger
from proxy.core.tasks import spawn, wait_at_most
from proxy.gpus.cards import Card
from proxy.hosting import handover, keeper

_STOP_COMMAND_SECONDS = 60.0
_REMEMBERED_LINES = 60
_LONGEST_LINE = 1 << 13
_LONGEST_QUOTE = 300
_QUOTED_LINES = 3
# The first pattern that any line matches names the cause best.
_CAUSES = (
    re.compile(r"out of memory|OutOfMemory|failed to allocate|Free memory on device", re.I),
    re.compile(r"no such file|does not exist|cannot run|permission denied|already in use", re.I),
    re.compile(r"error|fail", re.I),
)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port: int = probe.getsockname()[1]
        return port


async def _keep(command: list[str], environment: dict[str, str]) -> asyncio.subprocess.Process:
    return await asyncio.create_subprocess_exec(
        *(sys.executable, "-I", "-S", keeper.__file__, *command),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        env=environment,
        start_new_session=True,  # so that Ctrl-C reaches only Turnout, which drains first
    )


class Process:
    def __init__(self, name: str, config: Config, secrets: Secrets, cards: Sequence[Card]) -> None:
        self._name = name
        self.settings = settings = config.backends[name]
        self._secrets = secrets
        self._inherited = secrets.environment_for(config, name, os.environ)
        self._cards = cards
        self._vulkan_warning = handover.vulkan_warning(name, settings)
        self._port = _free_port()
        self.cache_folder = ""
        self._lines: deque[str] = deque(maxlen=_REMEMBERED_LINES)
        self._keeper: asyncio.subprocess.Process | None = None
        self._reading: asyncio.Task[None] | None = None
        self.url = self._filled(settings.url)

    @property
    def has_ended(self) -> bool:
        return self._keeper is not None and self._keeper.returncode is not None

    def pids(self) -> set[int]:
        return keeper.descendants(self._keeper.pid) if self._keeper else set()

    async def start(self) -> None:
        self._keeper = await _keep(self._command(self.settings.command), self._environment())
        self._reading = spawn("reading a server's output", self._read_output(self._keeper))

    async def stop(self) -> None:
        if self._keeper is None or self._reading is None:
            return
        if self.settings.stop_command:  # a container outlives the client that started it
            stopper = await _keep(self._command(self.settings.stop_command), self._environment())
            await wait_at_most(_STOP_COMMAND_SECONDS, self._read_output(stopper))
            if status := await _end(stopper):
                logger.warning("the stop_command of backend %s exited with %d", self._name, status)
        await _end(self._keeper)
        # If the keeper itself was killed, a worker may be left that holds the pipe open.
        await asyncio.wait([self._reading], timeout=1)
        self._reading.cancel()

    async def last_words(self) -> str:
        """How it ended, with the lines of its output that best say why."""
        ending = "it said"
        if self._keeper and self._reading and self.has_ended:
            await asyncio.wait([self._reading], timeout=1)
            ending = f"it exited with status {self._keeper.returncode}"
        found = ([line for line in self._lines if cause.search(line)] for cause in _CAUSES)
        lines = next(filter(None, found), list(self._lines))[-_QUOTED_LINES:]
        return f"{ending}: {' | '.join(map(self._quoted, lines)) or 'nothing'}"

    def _quoted(self, line: str) -> str:
        """Cut only after the keys are hidden, or half of one could stay."""
        return self._secrets.hide(line)[:_LONGEST_QUOTE]

    def _filled(self, text: str) -> str:
        text = text.replace("{port}", str(self._port)).replace(
            "{gpus}", handover.handles(self._cards)
        )
        return text.replace("{cache}", self.cache_folder)

    def _command(self, words: Sequence[str] | None) -> list[str]:
        filled = map(self._filled, words or ())
        return [str(file_path(word)) if word.startswith("~/") else word for word in filled]

    def _environment(self) -> dict[str, str]:
        own = {name: self._filled(value) for name, value in self.settings.env.items()}
        return handover.with_cards(self._inherited, self._cards, self.settings.command or ()) | own

    async def _read_output(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdout is not None
        rest = b""
        while data := await process.stdout.read(1 << 16):
            *lines, rest = re.split(rb"[\r\n]", rest[:_LONGEST_LINE] + data)
            self._remember(lines)
        self._remember([rest])

    def _remember(self, lines: list[bytes]) -> None:
        for line in filter(None, map(bytes.strip, lines)):
            self._lines.append(line[:_LONGEST_LINE].decode(errors="replace"))
            if self._vulkan_warning and handover.SECOND_VULKAN_DEVICE.search(self._lines[-1]):
                logger.warning("%s", self._vulkan_warning)
                self._vulkan_warning = None
            if logger.isEnabledFor(logging.DEBUG):
                logger.debug("%s: %s", self._name, self._quoted(self._lines[-1]))


async def _end(process: asyncio.subprocess.Process) -> int:
    assert process.stdin is not None
    process.stdin.close()
    while process.returncode is None:  # `wait` would also wait for whoever holds the pipe
        await asyncio.sleep(0.02)
    if process.returncode < 0:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
    return process.returncode
