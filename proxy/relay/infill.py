"""Cutting the text around an editor's cursor to a cap, as llama.cpp cuts it to its window."""

import asyncio

from proxy.context.inputs import around_the_cursor, text_of_chunk
from proxy.core.jsonio import Json, objects_in
from proxy.engines.failures import failures_of_side_call
from proxy.fleet.catalog import Target

# The markers take this many tokens, with the names that llama.cpp makes up for project and file.
_MARKERS = 24
_CHARACTERS_A_TOKEN = 32  # Text beyond that many is not worth counting.


async def fitted_infill(body: Json, target: Target, room: int) -> tuple[Json, int]:
    """The body with at most `room` tokens beside its prompt, and how many. Raises Failed."""
    room = max(room - _MARKERS, 0)
    if (most := around_the_cursor(body).upper_bound) <= room:
        return body, most + _MARKERS
    with failures_of_side_call("count the text around the cursor"):
        async with asyncio.timeout(target.timeouts.first_token):
            cut, left = await _cut(body, target, room)
    return cut, room - left + _MARKERS


async def _cut(body: Json, target: Target, room: int) -> tuple[Json, int]:
    """What is nearest to the cursor stays, with three parts before it to one after."""

    async def tokens_of(content: object) -> list[object]:
        request = {"model": body["model"], "content": content or "", "parse_special": False}
        tokens = (await target.backend.peer.post("/tokenize", request)).get("tokens")
        return tokens if isinstance(tokens, list) else []

    before = body.get("input_prefix")
    after = body.get("input_suffix")
    reach = _CHARACTERS_A_TOKEN
    reach *= room + 1
    prefix = await tokens_of(before[-reach:] if isinstance(before, str) else before)
    suffix = await tokens_of(after[:reach] if isinstance(after, str) else after)
    suffix = suffix[: max(room // 4, room - len(prefix))]
    prefix = prefix[max(len(prefix) + len(suffix) - room, 0) :]
    left = room - len(prefix) - len(suffix)
    chunks = list[Json]()
    for chunk in reversed(objects_in(body.get("input_extra"))):
        size = len(await tokens_of(text_of_chunk(chunk)[:reach]))
        if size > left or len(text_of_chunk(chunk)) > reach:
            break
        left -= size
        chunks.insert(0, chunk)
    return body | {"input_prefix": prefix, "input_suffix": suffix, "input_extra": chunks}, left
