"""Giving a started server a key that only Turnout knows, and that no list of processes shows."""

import asyncio
import contextlib
import re
import tempfile
from collections.abc import Sequence
from typing import IO

from proxy.config.schema import BackendSettings
from proxy.config.secrets import basic_login, new_server_key
from proxy.core import jsonio
from proxy.fleet.backend import Backend
from proxy.fleet.fleet import Fleet
from proxy.upstream.peer import PEER_ERRORS, BadAnswer, Peer

# These start a llama-server of their own, which would inherit the key and shut them out.
_RUNS_ITS_OWN_SERVERS = re.compile(r"(?:^|[\s/])(?:ollama|lemonade[\w-]*|lms)(?:\s|:|$)")
_RUNS_SGLANG = re.compile(r"(?:^|[\s/])sglang(?: serve|\.launch_server)\s")
_TIMEOUT = 2.0


def key_for(settings: BackendSettings) -> str | None:
    return settings.api_key or (None if basic_login(settings.url) else new_server_key())


def key_variables(settings: BackendSettings, key: str | None) -> dict[str, str]:
    """A script may start any engine, so it gets the variables of them all."""
    command = " ".join(settings.command or ())
    if not key or settings.engine == "ollama" or _RUNS_ITS_OWN_SERVERS.search(command):
        return {}
    names = ["LLAMA_API_KEY", "VLLM_API_KEY"]
    if "llama_cpp" in command or settings.engine == "llamacpp-python":
        names.append("API_KEY")
    return dict.fromkeys(names, key)


def takes_a_key_file(command: Sequence[str]) -> bool:
    """SGLang reads no variable, but it reads one file of flags."""
    has_its_own = any(word.startswith(("--config", "--api-key")) for word in command)
    return _RUNS_SGLANG.search(" ".join(command)) is not None and not has_its_own


def key_file(key: str) -> IO[bytes]:
    """Only its owner can read it, and closing deletes it."""
    file = tempfile.NamedTemporaryFile(prefix="turnout-", suffix=".yaml", buffering=0)  # noqa: SIM115
    file.write(jsonio.dumps({"api-key": key}))
    return file


async def warn_if_open(backend: Backend, fleet: Fleet) -> None:
    if fleet.config.has_keys and await _is_open(backend.peer_without_a_key()):
        fleet.hints.give(
            f"backend {backend.name} did not take the key that Turnout gave it, so whoever can "
            "reach its port needs no key. Give it one in its own way, and set its `api_key`"
        )


async def _is_open(keyless: Peer) -> bool:
    """llama-server may list its models for anyone, but it guards a path that it does not know."""
    with contextlib.suppress(TimeoutError, *PEER_ERRORS):
        async with asyncio.timeout(_TIMEOUT):
            for path in ("/v1/models", "/v1/key-check"):
                try:
                    await keyless.get_text(path)
                except BadAnswer as refusal:
                    if refusal.status in (401, 403):
                        return False
            return True
    return False
