"""Telling which engine answers at a URL."""

from proxy.core.jsonio import Json, objects_in, well_formed
from proxy.engines.base import Engine
from proxy.engines.llamacpp import LlamaCpp
from proxy.engines.llamacpp_python import LlamaCppPython
from proxy.engines.ollama import Ollama
from proxy.engines.sglang import Sglang
from proxy.engines.turnout import Turnout, report_from
from proxy.engines.vllm import Vllm
from proxy.upstream.peer import BadAnswer, Peer

_KINDS = (Engine, LlamaCpp, LlamaCppPython, Vllm, Sglang, Ollama, Turnout)
ENGINES = {kind.name: kind() for kind in _KINDS}


async def list_models(peer: Peer) -> list[Json]:
    try:
        listing = await peer.get("/v1/models")
    except BadAnswer as error:
        if error.status in (404, 405):  # Speech and image servers often list nothing.
            return []
        raise
    named = (each for each in objects_in(listing.get("data")) if isinstance(each.get("id"), str))
    # A name with half of a surrogate pair could not be written into the metrics.
    return [each for each in named if each["id"] == well_formed(each["id"])]


def owners(listing: list[Json]) -> frozenset[str]:
    return frozenset(str(entry.get("owned_by")) for entry in listing)


def makers(listing: list[Json]) -> frozenset[str]:
    """The engine stays the same while these do. A Turnout that has restarted may be newer."""
    starts = (str(each.get("created")) for each in listing if each.get("owned_by") == "turnout")
    return owners(listing).union(starts)


async def detect(peer: Peer, listing: list[Json]) -> Engine:
    for name in ("llamacpp", "vllm", "sglang"):
        if name in owners(listing):
            return ENGINES[name]
    # Another Turnout also speaks Ollama's API, so it is looked for first.
    if owners(listing) <= {"turnout"}:
        try:
            await report_from(peer)
            return ENGINES["turnout"]
        except BadAnswer as error:
            if listing and error.status >= 500:
                raise
    if "turnout" in owners(listing):  # Version 0.2 gives no report.
        return ENGINES["openai"]
    # Ollama's owner is the model's namespace, and other servers imitate its /api paths.
    try:
        is_ollama = (await peer.get_text("/")).startswith("Ollama is running")
    except BadAnswer:
        is_ollama = False
    if is_ollama:
        return ENGINES["ollama"]
    return ENGINES["llamacpp-python" if owners(listing) == {"me"} else "openai"]
