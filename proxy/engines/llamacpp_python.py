"""The server of llama-cpp-python, which shares only its library with llama-server."""

import contextlib
from dataclasses import replace

from proxy.config.capabilities import Capability
from proxy.core.jsonio import Json
from proxy.engines.base import Engine, ServerFacts
from proxy.upstream.peer import BadAnswer, Peer


class LlamaCppPython(Engine):
    name = "llamacpp-python"
    limit_field = "max_tokens"
    refuses_long_output = False
    needs_well_formed_text = True
    lacks = (Capability.LLAMACPP_ROUTES,)
    listing_ends_replies = True
    hides_errors_in_streams = True

    async def inspect(self, peer: Peer, listing: list[Json], previous: ServerFacts) -> ServerFacts:
        return replace(await super().inspect(peer, listing, previous), slots=1)

    async def is_still_there(self, peer: Peer) -> bool:
        with contextlib.suppress(BadAnswer):
            return "llama.cpp Python API" in await peer.get_text("/docs")
        return False
