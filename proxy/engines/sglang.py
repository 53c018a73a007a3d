"""SGLang. Written from its source; tested against the simulator only."""

from typing import ClassVar

from proxy.core.jsonio import Json, as_object, positive_int
from proxy.engines.base import ServerFacts
from proxy.engines.vllm import VllmDialect
from proxy.upstream.peer import BadAnswer, Peer


class Sglang(VllmDialect):
    name = "sglang"
    history_field = "reasoning_content"
    load_metrics: ClassVar = (
        "sglang:num_running_reqs",
        "sglang:num_queue_reqs",
        "sglang:token_usage",
    )

    async def inspect(self, peer: Peer, listing: list[Json], previous: ServerFacts) -> ServerFacts:
        # Its /health generates a token, so the model list is the only probe.
        models = (await super().inspect(peer, listing, previous)).models
        if models == previous.models:
            return previous
        for path in ("/server_info", "/get_server_info"):
            try:
                info = await peer.get(path)
            except BadAnswer:
                continue
            return ServerFacts(models, positive_int(info.get("max_running_requests")))
        return ServerFacts(models)

    def _set_budget(self, body: Json, tokens: int) -> None:
        body["custom_params"] = {**as_object(body.get("custom_params")), "thinking_budget": tokens}
