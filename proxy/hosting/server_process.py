"""One run of a backend's command."""

import asyncio
import logging
import os
import re
import shutil
import signal
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from proxy.config.flags import CONTEXT, INSTALLING_LLAMA_SERVER, is_llama_server
from proxy.config.schema import DEFAULT_MARGIN
from proxy.config.values import file_path
from proxy.core.log import logger
from proxy.core.tasks import spawn, wait_at_most
from proxy.core.threads import on_own_thread
from proxy.fleet.fleet import Fleet
from proxy.hosting import gpu_env, server_keys
from proxy.hosting.child_process import Child, Spawn
from proxy.hosting.containers import container_in
from proxy.hosting.server_log import OUT_OF_MEMORY, ServerLog, causes_among, last_among
from proxy.hosting.snapshot import NamedCard
from proxy.hosting.start_notices import shown_command

_STOP_COMMAND_SECONDS = 60.0
_LONGEST_LINE = 1 << 13
_LONGEST_QUOTE = 300
_NOT_RUN = 127
_SIGNALLED = 128  # The reaper, shells and Docker all add the signal's number to this.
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


def environment_of(name: str, fleet: Fleet, named: Sequence[NamedCard]) -> dict[str, str]:
    cards = [card.reading for card in named]
    settings = fleet.config.backends[name]
    inherited = fleet.secrets.environment_for(fleet.config, name, os.environ)
    own = {
        key: text.replace("{gpus}", gpu_env.handles(cards)) for key, text in settings.env.items()
    }
    handed = gpu_env.with_cards(inherited, cards, settings.command or ())
    if cards and not own.keys().isdisjoint(("ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")):
        handed.pop("HIP_VISIBLE_DEVICES", None)  # It would overrule the operator's choice.
    return handed | own


class ServerProcess:
    """Owns one run of a command: its port, key, variables and output.

    It knows nothing of phases. Its `StartedServer` says when it starts and stops.
    """

    def __init__(
        self, name: str, fleet: Fleet, cards: Sequence[NamedCard], log: ServerLog, context: int
    ) -> None:
        self._name = name
        self.settings = settings = fleet.config.backends[name]
        self._secrets = fleet.secrets
        self._variables = environment_of(name, fleet, cards)
        self._vulkan_warning = gpu_env.vulkan_warning(name, settings)
        self._fillings = {
            "{port}": str(_free_port()),
            "{gpus}": gpu_env.handles([card.reading for card in cards]),
            CONTEXT: str(context),
        }
        self._words = settings.command or ()
        self.has_optional_flags = bool(settings.optional_flags)
        self._log = log
        self._lines_before = log.count
        self._child: Child | None = None
        self._reading: asyncio.Task[None] | None = None
        self._stop_command: list[str] = []
        self._key_file: IO[bytes] | None = None
        self.key = server_keys.key_for(settings)
        self.url = self._filled(settings.url)

    def leave_free(self, sizes: list[int]) -> None:
        """Each card has a size. llama-server keeps layers on the CPU to leave its margin."""
        if any(size != DEFAULT_MARGIN for size in sizes):
            self._variables["LLAMA_ARG_FIT_TARGET"] = ",".join(str(size >> 20) for size in sizes)

    def leave_out_optional_flags(self) -> None:
        if self.has_optional_flags:
            self._words = self._words[: -len(self.settings.optional_flags)]
            self.has_optional_flags = False

    @property
    def last_line(self) -> str:
        return "".join(map(self._quoted, last_among(self._log.after(self._lines_before)[-1:])))

    @property
    def has_ended(self) -> bool:
        return self._child is not None and self._child.status is not None

    @property
    def ran_out_of_memory(self) -> bool:
        return any(map(OUT_OF_MEMORY.search, causes_among(self._log.after(self._lines_before))))

    def owns(self, pid: int) -> bool:
        return self._child is not None and self._child.owns(pid)

    async def start(self, spawn_child: Spawn, cache_folder: Path | None) -> None:
        self._spawn_child = spawn_child
        if cache_folder:
            self._fillings["{cache}"] = str(cache_folder)
        command = self._command(self._words)
        logger.info("backend %s runs: %s", self._name, self._secrets.hide(shown_command(command)))
        self._stop_command = self._command(self.settings.stop_command)
        if container := container_in(command, server_keys.key_variables(self.settings, self.key)):
            command = container.command
            self._stop_command = self._stop_command or container.stop_command
        elif self.key and server_keys.takes_a_key_file(command):
            self._key_file = await asyncio.to_thread(server_keys.key_file, self.key)
            command += ["--config", self._key_file.name]
        self._child = await spawn_child(command, self._environment(), self._stop_command)
        self._reading = spawn("reading a server's output", self._read_output(self._child))

    async def stop(self) -> None:
        if self._child is None or self._reading is None:
            return
        if self._key_file:
            self._key_file.close()
        # A container outlives the client that started it.
        has_run = not self._stop_command or await self._run_stop_command()
        await self._child.end(with_stop_command=not has_run)
        # If the reaper itself was killed, a worker may be left that holds the pipe open.
        await asyncio.wait([self._reading], timeout=1)
        self._reading.cancel()

    async def _run_stop_command(self) -> bool:
        """Returns False if it could not be started, as when no file descriptor is left."""
        try:
            stopper = await self._spawn_child(self._stop_command, self._environment(), ())
        except OSError:
            return False
        await wait_at_most(_STOP_COMMAND_SECONDS, self._read_output(stopper))
        if status := await stopper.end():
            logger.warning("the stop_command of backend %s exited with %d", self._name, status)
        return True

    async def last_words(self) -> str:
        """How it ended, with the lines of its output that best say why."""
        if self._reading and self.has_ended:
            await asyncio.wait([self._reading], timeout=1)
        status = self._child.status if self._child else None
        number = 0 if status is None else max(-status, status - _SIGNALLED)
        if number in _SENT_BY_OTHERS:  # Nothing that it printed is the cause.
            return f"it was killed by signal {number} ({_SENT_BY_OTHERS[number]})"
        ending = "it said" if status is None else f"it exited with status {status}"
        if number in signal.valid_signals():
            ending = f"it was ended by signal {number} ({signal.strsignal(number)})"
        output = self._log.after(self._lines_before)
        lines = causes_among(output)
        if output and not lines:
            lines = last_among(output)
            if status is not None:
                ending += " and named no cause; its last lines were"
        words = f"{ending}: {' | '.join(map(self._quoted, lines)) or 'nothing'}"
        program = self._command(self.settings.command)[0]
        if status == _NOT_RUN and is_llama_server(program):
            path = self._variables.get("PATH")
            if not await on_own_thread(shutil.which, program, os.X_OK, path):
                return f"{words}. {INSTALLING_LLAMA_SERVER}"
        return words

    def _quoted(self, line: str) -> str:
        """A line is cut only after the keys are hidden, or half of one could stay."""
        return self._secrets.hide(line)[:_LONGEST_QUOTE]

    def _filled(self, text: str) -> str:
        for placeholder, value in self._fillings.items():
            text = text.replace(placeholder, value)
        return text

    def _command(self, words: Sequence[str] | None) -> list[str]:
        # The name of a folder's file is never a placeholder.
        filled = (w if w.lower().endswith(".gguf") else self._filled(w) for w in words or ())
        return [str(file_path(word)) if word.startswith("~/") else word for word in filled]

    def _environment(self) -> dict[str, str]:
        own = {name: self._filled(self._variables[name]) for name in self.settings.env}
        return self._variables | server_keys.key_variables(self.settings, self.key) | own

    async def _read_output(self, child: Child) -> None:
        rest = b""
        while data := await child.output.read(1 << 16):
            *lines, rest = re.split(rb"[\r\n]", rest[:_LONGEST_LINE] + data)
            self._remember(lines)
        self._remember([rest])

    def _remember(self, lines: list[bytes]) -> None:
        for line in filter(None, map(bytes.strip, lines)):
            text = line[:_LONGEST_LINE].decode(errors="replace")
            self._log.add(text)
            if self._vulkan_warning and gpu_env.SECOND_VULKAN_DEVICE.search(text):
                logger.warning("%s", self._vulkan_warning)
                self._vulkan_warning = None
            if logger.isEnabledFor(logging.DEBUG):
                logger.debug("%s: %s", self._name, self._quoted(text))
