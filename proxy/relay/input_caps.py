"""Holding the inputs of an embedding or a ranking to the cap."""

import asyncio
import re

from proxy.chat.request import Request
from proxy.config.model_settings import ContextSettings
from proxy.context.counter import TokenCounter
from proxy.context.inputs import inputs_to_embed_or_rank
from proxy.core.jsonio import Json
from proxy.engines.failures import Cause, Failed, Failure, failures_of_side_call
from proxy.fleet.catalog import Target

_BATCH_SIZE = re.compile(r"too large to process.{0,100}batch size: (\d{1,9})")


def batch_size_in(failure: Failure | None) -> int | None:
    """llama-server takes an encoder's input in one batch, and names its size only to refuse."""
    found = _BATCH_SIZE.search(failure.message) if failure else None
    return int(found[1]) if found else None


async def fitted_inputs(
    request: Request,
    body: Json,
    target: Target,
    settings: ContextSettings,
    counter: TokenCounter,
    batch_size: int | None,
) -> Json:
    """An engine refuses what is over its window, so only a lower cap is checked. Raises Failed."""
    target = target.as_it_is_now()
    if request.cuts_inputs and (room := min(filter(None, (target.cap, batch_size)), default=0)):
        with failures_of_side_call("cut the inputs"):
            async with asyncio.timeout(target.timeouts.first_token):
                if cut := await target.engine.cut_inputs(target.backend.peer, body, room):
                    return cut
    if (cap := target.configured_cap) and cap != target.facts.window:
        inputs = await asyncio.to_thread(inputs_to_embed_or_rank, body, settings.image_tokens)
        suspects = [each for each in inputs if each.upper_bound > cap]
        if (tokens := max(await counter.count_each(suspects, target), default=0)) > cap:
            raise Failed(Failure(Cause.OVERFLOW, "an input does not fit", 400, tokens, cap))
    return body
