"""The way to Valkey. Its library is an extra, so it is imported only for a cluster."""

import importlib.util
from collections.abc import Callable
from importlib.resources import files
from typing import Any
from urllib.parse import urlsplit

PREFIX = "turnout:1:"  # The number is the version of what is stored.
TIMEOUT = 2.0
NOT_INSTALLED = "`cluster` needs the library valkey; install it: pip install 'turnout[cluster]'"


def is_installed() -> bool:
    return importlib.util.find_spec("valkey") is not None


def _source(script: str) -> str:
    return files("proxy.cluster").joinpath(f"{script}.lua").read_text()


class Valkey:
    def __init__(self, url: str) -> None:
        import valkey
        import valkey.asyncio

        self.address = urlsplit(url).netloc.rpartition("@")[2]
        self.faults = (valkey.ValkeyError, OSError)
        # By itself, the library takes a trusted certificate for any name.
        tls: dict[str, Any] = {"ssl_check_hostname": True} if url.startswith("valkeys:") else {}
        self.on_the_loop: Any = valkey.asyncio.Valkey.from_url(url, **tls)
        # Threads use this client, so that nothing large holds up the requests that ask for slots.
        self.blocking: Any = valkey.Valkey.from_url(
            url,
            socket_timeout=TIMEOUT,
            socket_connect_timeout=TIMEOUT,
            retry_on_error=[valkey.ConnectionError],
            **tls,
        )

    def script(self, name: str, *, blocks: bool) -> Callable[..., Any]:
        script = (self.blocking if blocks else self.on_the_loop).register_script(_source(name))
        return lambda *arguments: script(args=[PREFIX, *arguments])

    async def hang_up(self) -> None:
        """The next call connects afresh, perhaps to a new primary."""
        await self.on_the_loop.connection_pool.disconnect()
        self.blocking.connection_pool.disconnect(inuse_connections=False)
