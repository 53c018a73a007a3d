"""One measurement each, of a proxy that is running."""

import asyncio
import statistics

from tests.bench import load


async def cpu_a_request(proxy, size, seconds=1.5):
    """In microseconds, for whole replies to 64 callers."""
    group, request = await load.callers(proxy.port, 64), load.chat(size)
    await load.repeat(group, request, 0.3)
    before = proxy.cpu_seconds()
    count = len(await load.repeat(group, request, seconds))
    spent = proxy.cpu_seconds() - before
    load.hang_up(group)
    return spent / count * 1e6


async def streaming(proxy, streams=256, tokens=100, **fields):
    """Microseconds a chunk, with each stream's own set-up shared out, and the peak megabytes."""
    group, before = await load.callers(proxy.port, streams), proxy.cpu_seconds()
    request = load.chat(1000, stream=True, max_tokens=tokens, **fields)
    replies, peak = asyncio.create_task(load.spread_out(group, request, 0.5)), 0
    while not replies.done():
        await asyncio.wait([replies], timeout=0.5)
        peak = max(peak, proxy.megabytes())
    await replies
    spent = proxy.cpu_seconds() - before
    assert [caller.tokens for caller in group] == [tokens] * streams
    load.hang_up(group)
    return spent / (streams * tokens) * 1e6, peak


async def first_token(port, seconds=1):
    """Milliseconds at p50 and p99, for one caller."""
    group, request = await load.callers(port, 1), load.chat(1000, stream=True, max_tokens=1)
    await load.repeat(group, request, 0.3)
    cuts = statistics.quantiles(
        await load.repeat(group, request, seconds), n=100, method="inclusive"
    )
    load.hang_up(group)
    return cuts[49] * 1e3, cuts[98] * 1e3


async def idle_share(proxy, seconds=10):
    before = proxy.cpu_seconds()
    await asyncio.sleep(seconds)
    return (proxy.cpu_seconds() - before) / seconds
