"""Another Turnout, which owns its machine's cards and servers, and mends its models' replies."""

import math

from pydantic import ValidationError

from proxy.chat.thinking import Thinking
from proxy.config.capabilities import Capability
from proxy.core.jsonio import Json
from proxy.engines.base import Engine, ModelFacts, Partial, ServerFacts, with_template_arguments
from proxy.engines.machine_report import PATH, MachineReport, Offer
from proxy.upstream.peer import BadAnswer, Peer


async def report_from(peer: Peer) -> MachineReport:
    try:
        return MachineReport.model_validate(await peer.get(PATH))
    except ValidationError:
        raise BadAnswer(PATH, 200, b"") from None


def _facts(name: str, offer: Offer) -> ModelFacts:
    told = offer.capabilities
    return ModelFacts(
        offer.window,
        offer.is_loaded,
        slots=offer.slots,
        capabilities={each: told[each] for each in Capability if each in told},
        size=offer.size_bytes,
        alias_of="" if name == offer.name else offer.name,
        comes_back=offer.comes_back,
    )


class Turnout(Engine):
    name = "turnout"
    is_turnout = True
    default_completion_limit = None
    refuses_long_output = False
    takes_any_request_id = True

    async def inspect(self, peer: Peer, listing: list[Json], previous: ServerFacts) -> ServerFacts:
        report = await report_from(peer)
        models = {name: _facts(name, offer) for name, offer in report.offers.items()}
        return ServerFacts(models, has_slots_by_model=True, machine=report)

    def apply_thinking(self, body: Json, thinking: Thinking, facts: ModelFacts) -> None:
        """A budget goes with the request's wishes, and the machine spells it for its engine."""
        if thinking.off:
            with_template_arguments(body, enable_thinking=False)

    def respell(self, body: Json, window: int | None) -> None:
        body.pop("keep_alive", None)  # It goes with the wishes, as other APIs' spellings do.

    async def keep_alive(self, peer: Peer, model: str, seconds: float, *, embeds: bool) -> None:
        request = {"model": model, "keep_alive": -1 if seconds == math.inf else seconds}
        await peer.post("/api/generate", request | {"stream": False})

    def continuation(self, body: Json, partial: Partial) -> Json:
        """The machine takes the message off again, and asks its engine in that one's way."""
        message = {"role": "assistant", "content": partial.answer}
        message["reasoning_content"] = partial.reasoning
        return {**body, "messages": [*body["messages"], message], "continue_final_message": True}
