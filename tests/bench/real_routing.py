"""More agents than slots, on two real llama-servers: python -m tests.bench.real_routing"""

import asyncio
import itertools
import random
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

from tests.bench import proxies
from tests.support.client import Client, assistant, user
from tests.support.engines import llama_server, until_answers

AGENTS, TURNS, OPENING, STEP = 5, 6, 900, 20  # the last two are in words
WORDS = ("river", "stone", "lamp", "garden", "window", "copper", "bridge", "winter", "orchard")
# One slot each. A conversation takes about 25 MB, so the first keeps three, and the second all.
CACHES = {"60 MiB": "60", "8 GiB, the default": "8192"}
# It changes how much a cached turn saves on the CPU, and so which router wins.
FLASH_ATTENTION = {"off": "off", "auto, the default": "auto"}
# Each has the path that answers once it is ready.
ROUTERS = {
    "Turnout": (partial(proxies.turnout, model_defaults={"reasoning": "off"}), "/ready"),
    "Rotation": (proxies.nginx, "/health"),
}


async def agent(client, number, seconds, usages):
    chance, history = random.Random(number), []
    for turn in range(TURNS):
        history.append(user(" ".join(chance.choices(WORDS, k=STEP if turn else OPENING))))
        began = time.monotonic()
        reply = await client.chat(history, max_tokens=20, ignore_eos=True, temperature=0)
        assert reply.status == 200, reply.error
        seconds.append(time.monotonic() - began)
        usages.append(reply.usage)
        history.append(assistant(reply.content))
        await asyncio.sleep(chance.uniform(0, 1))  # a tool runs


async def measure(folder, router, ready_path, options):
    flags = ("-c", "4096", "-np", "1", *options)
    seconds, usages = [], []
    async with llama_server(folder, *flags) as first, llama_server(folder, *flags) as second:
        ports = [each.url.rpartition(":")[2] for each in (first, second)]
        async with proxies.running(
            *(router, folder, ports),
            lambda program, port: until_answers(program, f"http://127.0.0.1:{port}{ready_path}"),
        ) as proxy:
            client = Client(f"http://127.0.0.1:{proxy.port}")
            client.http.timeout = 300
            await asyncio.gather(*(agent(client, n, seconds, usages) for n in range(AGENTS)))
            await client.aclose()
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    return statistics.mean(seconds), cached / sum(usage["prompt_tokens"] for usage in usages)


async def main(folder):
    print(f"| `--flash-attn` | `--cache-ram` | {' | '.join(ROUTERS)} | Ratio |\n{'|---' * 5}|")
    for attention, cache in itertools.product(FLASH_ATTENTION, CACHES):
        options = ("--flash-attn", FLASH_ATTENTION[attention], "--cache-ram", CACHES[cache])
        results = [await measure(folder, *router, options) for router in ROUTERS.values()]
        cells = " | ".join(f"{mean:.2f} s, {cached:.0%}" for mean, cached in results)
        ratio = results[0][0] / results[1][0]
        print(f"| {attention} | {cache} | {cells} | {ratio:.2f}× |", flush=True)


with tempfile.TemporaryDirectory() as scratch:
    asyncio.run(main(Path(scratch)))
