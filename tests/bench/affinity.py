"""Interleaved conversations on two real llama-servers: how much of each prompt is cached."""

import asyncio
import random
import tempfile
from pathlib import Path

from tests.support.client import assistant, user
from tests.support.engines import llama_server
from tests.support.lab import Lab

CONVERSATIONS, TURNS = 4, 6
WORDS = ("river", "stone", "lamp", "garden", "window", "copper", "bridge", "winter", "orchard")
# Each server keeps two conversations in its slots, and none in main memory.
FLAGS = ("-c", "4096", "-np", "2", "--cache-ram", "0", "--slot-prompt-similarity", "0.5")


async def run(folder: Path, affinity: bool):
    chance = random.Random(7)
    async with (
        llama_server(folder, *FLAGS) as first,
        llama_server(folder, *FLAGS) as second,
        Lab(folder) as lab,
    ):
        proxy = await lab.proxy(first, second, model={"affinity": affinity, "reasoning": "off"})
        histories = [[{"role": "system", "content": "Be brief."}] for _ in range(CONVERSATIONS)]
        homes, returns = {}, []
        for _ in range(TURNS):
            for n in chance.sample(range(CONVERSATIONS), CONVERSATIONS):
                histories[n].append(user(" ".join(chance.choices(WORDS, k=60))))
                reply = await proxy.chat(histories[n], max_tokens=8, temperature=0)
                histories[n].append(assistant(reply.content))
                if n in homes:
                    returns.append(homes[n] == reply.backend)
                homes[n] = reply.backend
        cached = await proxy.metric("cached_tokens_total") / await proxy.metric(
            "prompt_tokens_total"
        )
    return cached, sum(returns) / len(returns)


async def main():
    print("| Routing | Prompt tokens served from cache | Later turns on the same backend |")
    print("|---|---|---|")
    for name, affinity in (("Affinity", True), ("Plain rotation", False)):
        with tempfile.TemporaryDirectory() as folder:
            cached, returned = await run(Path(folder), affinity)
        print(f"| {name} | {cached:.0%} | {returned:.0%} |")
        assert returned >= 0.9 or not affinity


asyncio.run(main())
