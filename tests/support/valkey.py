"""A real valkey-server, which saves nothing."""

import contextlib

import valkey

from tests.support.engines import clean_environment, installed
from tests.support.processes import Program, free_port


class ValkeyServer:
    def __init__(self, folder, *flags):
        self._folder, self._flags, self.port = folder, flags, free_port()
        self.url = f"valkey://127.0.0.1:{self.port}"

    async def start(self):
        """After a stop, it comes back empty on the same port."""
        command = [installed("valkey/bin/valkey-server"), "--bind", "127.0.0.1", "--save", ""]
        command += ["--port", self.port, *self._flags]
        folder = self._folder
        self.program = Program(command, folder / "valkey.log", clean_environment(folder), folder)
        await self.program.says("Ready to accept connections")

    def stop(self):
        self.program.kill()

    def call(self, *command):
        with valkey.Valkey.from_url(self.url) as client:
            return client.execute_command(*command)

    @contextlib.asynccontextmanager
    async def running(self):
        try:
            await self.start()
            yield self
        finally:
            self.stop()
