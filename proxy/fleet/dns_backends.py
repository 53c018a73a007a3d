"""`replicas: true`: one backend for each address of a name."""

import asyncio
import socket
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from proxy.config.schema import BackendSettings, Config

Addresses = Mapping[str, tuple[str, ...]]  # by host name


class AddressBackend(BackendSettings):
    """Its URL keeps the name, which the server's certificate and its Host header go by."""

    of: str
    at: str

    @property
    def address(self) -> str | None:
        return self.at


def _host_of(backend: BackendSettings) -> str:
    return urlsplit(backend.url).hostname or ""


def followed_names(file: Config) -> set[str]:
    return {_host_of(each) for each in file.backends.values() if each.replicas}


async def look_up(name: str) -> tuple[str, ...]:
    """Raises OSError. A server with an address of both kinds must not count as two."""
    found = await asyncio.get_running_loop().getaddrinfo(name, None, type=socket.SOCK_STREAM)
    older = [each for each in found if each[0] == socket.AF_INET]
    return tuple(sorted({str(each[4][0]) for each in older or found}))


def with_address_backends(file: Config, addresses: Addresses) -> Config:
    """A name that has never had an address stays one backend, which is down."""
    backends: dict[str, BackendSettings] = {}
    members: dict[str, list[str]] = {}
    for name, backend in file.backends.items():
        shared: dict[str, Any] = dict(backend, replicas=False)
        own: dict[str, BackendSettings] = {
            f"{name}@{at}": AddressBackend.model_construct(
                backend.model_fields_set, **shared, of=name, at=at
            )
            for at in (addresses.get(_host_of(backend), ()) if backend.replicas else ())
        }
        backends |= own or {name: backend}
        if own:
            members[name] = list(own)
    if not members:
        return file
    models = {}
    for name, model in file.models.items():
        entries = tuple(
            entry.model_copy(update={"backend": each})
            for entry in model.backends
            for each in members.get(entry.backend, [entry.backend])
        )
        models[name] = model.model_copy(update={"backends": entries})
    return file.model_copy(update={"backends": backends, "models": models})
