"""One run of a backend's command."""

import asyncio
import contextlib
import json
import logging
import os
import re
import signal
import socket
import sys
from collections.abc import Sequence
from typing import IO

from proxy.config.flags import INSTALLING_LLAMA_SERVER, is_llama_server
from proxy.config.schema import DEFAULT_MARGIN, Config
from proxy.config.secrets import Secrets
from proxy.config.values import file_path
from proxy.core.log import logger
from proxy.core.tasks import spawn, wait_at_most
from proxy.gpus.cards import Card
from proxy.hosting import gpu_env, reaper, server_keys
from proxy.hosting.containers import container_in
from proxy.hosting.server_log import ServerLog, causes_among, last_among

_STOP_COMMAND_SECONDS = 60.0
_LONGEST_LINE = 1 << 13
_LONGEST_QUOTE = 300
_SIGNALLED = 128  # The keeper, shells and Docker all add the signal's number to this.
_SENT_BY_OTHERS = {
    9: "SIGKILL, which the system also sends when main memory runs out",
    15: "SIGTERM",
    2: "SIGINT",
    1: "SIGHUP",
}


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port: int = probe.getsockname()[1]
        return port


async def _keep(
    command: list[str], environment: dict[str, str], stop_command: Sequence[str] = ()
) -> asyncio.subprocess.Process:
    return await asyncio.create_subprocess_exec(
        *(sys.executable, "-I", "-S", reaper.__file__, json.dumps(stop_command), *command),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        env=environment,
        start_new_session=True,  # so that Ctrl-C reaches only Turnout, which drains first
    )


def environment_of(
    name: str, config: Config, secrets: Secrets, cards: Sequence[Card]
) -> dict[str, str]:
    settings = config.backends[name]
    inherited = secrets.environment_for(config, name, os.environ)
    own = {
        key: text.replace("{gpus}", gpu_env.handles(cards)) for key, text in settings.env.items()
    }
    handed = gpu_env.with_cards(inherited, cards, settings.command or ())
    if cards and not own.keys().isdisjoint(("ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")):
        handed.pop("HIP_VISIBLE_DEVICES", None)  # It would overrule the operator's choice.
    return handed | own


class Process:
    def __init__(
        self, name: str, config: Config, secrets: Secrets, cards: Sequence[Card], output: ServerLog
    ) -> None:
        self._name = name
        self.settings = settings = config.backends[name]
        self._secrets = secrets
        self._variables = environment_of(name, config, secrets, cards)
        self._vulkan_warning = gpu_env.vulkan_warning(name, settings)
        self.fillings = {"{port}": str(_free_port()), "{gpus}": gpu_env.handles(cards)}
        self._output, self._lines_before = output, output.count
        self._keeper: asyncio.subprocess.Process | None = None
        self._reading: asyncio.Task[None] | None = None
        self._stop_command: list[str] = []
        self._key_file: IO[bytes] | None = None
        self.key = server_keys.key_for(settings)
        self.url = self._filled(settings.url)

    def leave_free(self, sizes: list[int]) -> None:
        """On each card. llama-server keeps layers on the CPU so as to leave its own margin."""
        if any(size != DEFAULT_MARGIN for size in sizes):
            self._variables["LLAMA_ARG_FIT_TARGET"] = ",".join(str(size >> 20) for size in sizes)

    @property
    def has_ended(self) -> bool:
        return self._keeper is not None and self._keeper.returncode is not None

    def pids(self) -> set[int]:
        return reaper.descendants(self._keeper.pid) if self._keeper else set()

    async def start(self) -> None:
        command = self._command(self.settings.command)
        self._stop_command = self._command(self.settings.stop_command)
        if container := container_in(command, server_keys.key_variables(self.settings, self.key)):
            command = container.command
            self._stop_command = self._stop_command or container.stop_command
        elif self.key and server_keys.takes_a_key_file(command):
            self._key_file = await asyncio.to_thread(server_keys.key_file, self.key)
            command += ["--config", self._key_file.name]
        self._keeper = await _keep(command, self._environment(), self._stop_command)
        self._reading = spawn("reading a server's output", self._read_output(self._keeper))

    async def stop(self) -> None:
        if self._keeper is None or self._reading is None:
            return
        if self._key_file:
            self._key_file.close()
        if self._stop_command:  # a container outlives the client that started it
            stopper = await _keep(self._stop_command, self._environment())
            await wait_at_most(_STOP_COMMAND_SECONDS, self._read_output(stopper))
            if status := await _end(stopper):
                logger.warning("the stop_command of backend %s exited with %d", self._name, status)
        if self._keeper.stdin and self._keeper.returncode is None:
            self._keeper.stdin.write(reaper.STOP_COMMAND_HAS_RUN)
        await _end(self._keeper)
        # If the keeper itself was killed, a worker may be left that holds the pipe open.
        await asyncio.wait([self._reading], timeout=1)
        self._reading.cancel()

    async def last_words(self) -> str:
        """How it ended, with the lines of its output that best say why."""
        if self._reading and self.has_ended:
            await asyncio.wait([self._reading], timeout=1)
        status = self._keeper.returncode if self._keeper else None
        number = 0 if status is None else max(-status, status - _SIGNALLED)
        if number in _SENT_BY_OTHERS:  # Nothing that it printed is the cause.
            return f"it was killed by signal {number} ({_SENT_BY_OTHERS[number]})"
        ending = "it said" if status is None else f"it exited with status {status}"
        if number in signal.valid_signals():
            ending = f"it was ended by signal {number} ({signal.strsignal(number)})"
        output = self._output.after(self._lines_before)
        lines = causes_among(output)
        if output and not lines:
            lines = last_among(output)
            if status is not None:
                ending += " and named no cause; its last lines were"
        words = f"{ending}: {' | '.join(map(self._quoted, lines)) or 'nothing'}"
        program = (self.settings.command or ("",))[0]
        is_missing = f"cannot run {program}: No such file" in words
        return (
            f"{words}. {INSTALLING_LLAMA_SERVER}"
            if is_missing and is_llama_server(program)
            else words
        )

    def _quoted(self, line: str) -> str:
        """Cut only after the keys are hidden, or half of one could stay."""
        return self._secrets.hide(line)[:_LONGEST_QUOTE]

    def _filled(self, text: str) -> str:
        for placeholder, value in self.fillings.items():
            text = text.replace(placeholder, value)
        return text

    def _command(self, words: Sequence[str] | None) -> list[str]:
        # The name of a folder's file is never a placeholder.
        filled = (w if w.lower().endswith(".gguf") else self._filled(w) for w in words or ())
        return [str(file_path(word)) if word.startswith("~/") else word for word in filled]

    def _environment(self) -> dict[str, str]:
        own = {name: self._filled(self._variables[name]) for name in self.settings.env}
        return self._variables | server_keys.key_variables(self.settings, self.key) | own

    async def _read_output(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdout is not None
        rest = b""
        while data := await process.stdout.read(1 << 16):
            *lines, rest = re.split(rb"[\r\n]", rest[:_LONGEST_LINE] + data)
            self._remember(lines)
        self._remember([rest])

    def _remember(self, lines: list[bytes]) -> None:
        for line in filter(None, map(bytes.strip, lines)):
            text = line[:_LONGEST_LINE].decode(errors="replace")
            self._output.add(text)
            if self._vulkan_warning and gpu_env.SECOND_VULKAN_DEVICE.search(text):
                logger.warning("%s", self._vulkan_warning)
                self._vulkan_warning = None
            if logger.isEnabledFor(logging.DEBUG):
                logger.debug("%s: %s", self._name, self._quoted(text))


async def _end(process: asyncio.subprocess.Process) -> int:
    assert process.stdin is not None
    process.stdin.close()
    while process.returncode is None:  # `wait` would also wait for whoever holds the pipe
        await asyncio.sleep(0.02)
    if process.returncode < 0:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
    return process.returncode
