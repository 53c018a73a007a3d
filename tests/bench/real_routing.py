"""More agents than slots, on two real llama-servers: python -m tests.bench.real_routing"""

import asyncio
import os
import random
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from tests.bench import proxies
from tests.bench.paired import print_table
from tests.support.client import Client, assistant, user
from tests.support.engines import RECENT, llama_server
from tests.support.isolation import enter_loopback_only

AGENTS, TURNS, ROUNDS = 5, 6, int(os.environ.get("ROUNDS", 2))
OPENING, STEP = 900, 20  # words
WORDS = ("river", "stone", "lamp", "garden", "window", "copper", "bridge", "winter", "orchard")
# A conversation takes about 25 MB, so a server with one slot keeps three of them, or all.
CACHES = {"60 MiB": 60, "8 GiB, the default": 8192}
ROUTERS = {
    "Turnout": partial(proxies.turnout, model_defaults={"reasoning": "off"}),
    "smg `cache_aware`": proxies.smg_with("cache_aware"),
    "Rotation": proxies.smg_with("round_robin"),
}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


async def agent(client, seed, seconds, usages):
    chance, history = random.Random(seed), []
    for turn in range(TURNS):
        history.append(user(" ".join(chance.choices(WORDS, k=STEP if turn else OPENING))))
        began = time.monotonic()
        reply = await client.chat(
            history, max_tokens=20, ignore_eos=True, temperature=0, **NO_THINKING
        )
        assert reply.status == 200, reply.error
        seconds.append(time.monotonic() - began)
        usages.append(reply.usage)
        history.append(assistant(reply.content))
        await asyncio.sleep(chance.uniform(0, 1))  # A tool runs meanwhile.


async def measure(folder, router, cache, seed):
    """The mean seconds of a turn, and the cached share of all prompts."""
    start = partial(llama_server, folder, "-c", 4096, "-np", 1, "--cache-ram", cache, build=RECENT)
    seconds, usages = [], []
    async with start() as first, start() as second:
        ports = [each.url.rpartition(":")[2] for each in (first, second)]
        ready = partial(proxies.until_all_are_up, len(ports))
        async with proxies.running(router, folder, ports, ready) as proxy:
            client = Client(f"http://127.0.0.1:{proxy.port}")
            client.http.timeout = 300
            client.http.headers["content-type"] = "application/json"  # smg insists on it.
            agents = (agent(client, f"{seed}.{n}", seconds, usages) for n in range(AGENTS))
            await asyncio.gather(*agents)
            await client.aclose()
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    return statistics.mean(seconds), cached / sum(usage["prompt_tokens"] for usage in usages)


async def row(folder, cache):
    rounds = []
    for seed in range(ROUNDS):
        rounds.append([await measure(folder, each, cache, seed) for each in ROUTERS.values()])
        print(cache, rounds[-1], file=sys.stderr, flush=True)
    means = (map(statistics.mean, zip(*each, strict=True)) for each in zip(*rounds, strict=True))
    ratios = ", ".join(f"{ours[0] / smg[0]:.2f}×" for ours, smg, _ in rounds)
    return *(f"{seconds:.2f} s, {cached:.0%}" for seconds, cached in means), ratios


async def main(folder):
    rows = [(name, *await row(folder, cache)) for name, cache in CACHES.items()]
    print_table(("`--cache-ram`", *ROUTERS, "Ratio to smg in each round"), rows)


if __name__ == "__main__":
    enter_loopback_only()
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(Path(scratch)))
