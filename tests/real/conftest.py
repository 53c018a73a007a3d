"""Real engines on loopback. `make test-real` installs them; a missing one is a failure."""

import contextlib

import pytest

from tests.support.engines import llama_server, ollama_server


@pytest.fixture
async def start_llama(tmp_path):
    async with contextlib.AsyncExitStack() as stack:
        yield lambda *flags, **how: stack.enter_async_context(llama_server(tmp_path, *flags, **how))


@pytest.fixture
async def ollama(tmp_path):
    async with ollama_server(tmp_path) as engine:
        yield engine
