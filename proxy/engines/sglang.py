"""SGLang."""

import contextlib
from dataclasses import replace
from typing import ClassVar

from proxy.config.capabilities import known
from proxy.core.jsonio import Json, as_object, objects_in, positive_int
from proxy.engines.base import CannotSleep, ServerFacts
from proxy.engines.ignored_fields import VLLM_GRAMMARS
from proxy.engines.vllm import VllmDialect
from proxy.upstream.peer import BadAnswer, Peer


async def _info(peer: Peer, about: str = "server") -> Json:
    for path in (f"/{about}_info", f"/get_{about}_info"):
        with contextlib.suppress(BadAnswer):
            return await peer.get(path)
    return {}


def _run_of(info: Json) -> str:
    """It draws a new seed at each start, unless it is given one."""
    return str(info.get("random_seed"))


class Sglang(VllmDialect):
    name = "sglang"
    history_field = "reasoning_content"
    ignored_fields = VllmDialect.ignored_fields | VLLM_GRAMMARS
    sleep_flags = "--enable-memory-saver and --enable-weights-cpu-backup"
    load_metrics: ClassVar = (
        "sglang:num_running_reqs",
        "sglang:num_queue_reqs",
        "sglang:token_usage",
    )

    async def inspect(self, peer: Peer, listing: list[Json], previous: ServerFacts) -> ServerFacts:
        # Its /health generates a token, so the model list is the only probe.
        models = (await super().inspect(peer, listing, previous)).models
        if models == {n: replace(each, capabilities={}) for n, each in previous.models.items()}:
            return previous
        server = await _info(peer)
        model = await _info(peer, "model")
        capabilities = known(
            vision=model.get("has_image_understanding"),
            audio=model.get("has_audio_understanding"),
            completion=model.get("is_generation"),
            embedding=model.get("is_generation") is False or None,
            tools=bool(server.get("tool_call_parser")) or None,
            thinking=bool(server.get("reasoning_parser")) or None,
        )
        models = {name: replace(each, capabilities=capabilities) for name, each in models.items()}
        return ServerFacts(models, positive_int(server.get("max_running_requests")))

    def _set_budget(self, body: Json, tokens: int) -> None:
        body["custom_params"] = {**as_object(body.get("custom_params")), "thinking_budget": tokens}

    async def is_busy(self, peer: Peer) -> bool:
        """It crashes if it is told to sleep while it works, and its metrics can lag."""
        try:
            loads = objects_in((await peer.get("/v1/loads?include=core")).get("loads"))
        except BadAnswer:
            return await super().is_busy(peer)
        return any(each.get("num_running_reqs") or each.get("num_waiting_reqs") for each in loads)

    async def prepare_to_sleep(self, peer: Peer) -> str:
        info = await _info(peer)
        # With no copy of its weights, it would wake and write nonsense.
        if False in (info.get("enable_memory_saver"), info.get("enable_weights_cpu_backup")):
            raise CannotSleep(f"start it with {self.sleep_flags}")
        return _run_of(info)

    async def sleep(self, peer: Peer) -> None:
        await peer.tell("/release_memory_occupation")

    async def is_asleep(self, peer: Peer, mark: str | None) -> bool:
        """It does not tell, and it crashes if it is woken while it is awake."""
        if mark is None:
            return False
        info = await _info(peer)
        return not info or mark == _run_of(info)

    async def wake(self, peer: Peer) -> None:
        await peer.tell("/resume_memory_occupation")
