"""Turnout beside other proxies, in one run: python -m tests.bench.compare CHART.svg RELEASE

Every proxy is started, and they then take short turns. On a shared machine the speed drifts,
and this way it drifts for all of them alike.
"""

import asyncio
import contextlib
import os
import resource
import sys
import tempfile
from collections import defaultdict
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median

import uvloop

from tests.bench import measures, proxies
from tests.bench.chart import chart
from tests.support.engines import installed
from tests.support.isolation import enter_loopback_only

ROUNDS = int(os.environ.get("ROUNDS", 7))
BASELINE, RELEASE = "smg", f"Turnout {sys.argv[2]}"
PROXIES = {
    "Turnout": proxies.turnout,
    "Turnout, PGO Python": partial(proxies.turnout, python=installed("pgo-python/bin/python")),
    RELEASE: partial(proxies.turnout, python=installed(f"release-{sys.argv[2]}/bin/python")),
    "nginx": proxies.nginx,
    "vllm-router": proxies.vllm_router,
    "smg": proxies.smg,
    "smg, round robin, no log": proxies.smg_with("round_robin"),
    "LiteLLM": proxies.litellm,
}
# It needs a minute for what takes the others two seconds.
SLOW = "LiteLLM"
SMALL, LARGE, CHUNK = "CPU a 1 kB request, µs", "CPU a 200 kB request, µs", "CPU a chunk, µs"
P50, P99 = "First token p50, +ms", "First token p99, +ms"
MEMORY, START = "Idle memory, MB", "Start-up, s"


def say(text):
    print(text, file=sys.stderr, flush=True)


async def one_turn(proxy, direct_port):
    direct, relayed = (
        await measures.first_token(direct_port),
        await measures.first_token(proxy.port),
    )
    return {
        SMALL: await measures.cpu_a_request(proxy, 1000),
        CHUNK: (await measures.streaming(proxy))[0],
        P50: relayed[0] - direct[0],
        P99: relayed[1] - direct[1],
        LARGE: await measures.cpu_a_request(proxy, 200_000),
    }


async def compare(folder, backends):
    samples = {title: defaultdict(list) for title in (SMALL, LARGE, CHUNK, P50, P99, MEMORY, START)}
    async with contextlib.AsyncExitStack() as stack:
        running = {}
        for name, command in PROXIES.items():
            async with proxies.running(command, folder, backends):
                pass  # so that its files are in memory
            proxy = await stack.enter_async_context(proxies.running(command, folder, backends))
            running[name] = proxy
            samples[MEMORY][name].append(proxy.megabytes())
            samples[START][name].append(proxy.start_up)
        for number in range(ROUNDS):
            say(f"round {number + 1} of {ROUNDS}")
            for name, proxy in running.items():
                if name != SLOW or number == 0:
                    with proxies.paused(other for other in running.values() if other is not proxy):
                        for title, value in (await one_turn(proxy, backends[0])).items():
                            samples[title][name].append(value)
    for other, title in product((BASELINE, RELEASE), (SMALL, LARGE, CHUNK)):
        pairs = zip(samples[title]["Turnout"], samples[title][other], strict=True)
        ratios = [ours / theirs for ours, theirs in pairs]
        spread = f"from {min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{title}: Turnout over {other} was {median(ratios):.2f}, {spread}", flush=True)
    return {
        title: {name: median(each[name]) for name in PROXIES} for title, each in samples.items()
    }


def table(figures):
    def cell(values, name):
        shown = f"{values[name]:,.0f}" if values[name] >= 10 else f"{values[name]:.2f}"
        return f"{shown} ({values[name] / values[BASELINE]:.2f}×)"

    rows = [["", *figures], ["---"] * (len(figures) + 1)]
    rows += [[name, *(cell(values, name) for values in figures.values())] for name in PROXIES]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


async def in_turns(folder, size, *setups):
    """The CPU a request of each set-up of Turnout, as a ratio to the first."""
    async with contextlib.AsyncExitStack() as stack:
        running = [
            await stack.enter_async_context(
                proxies.running(proxies.turnout, folder, ports, **options)
            )
            for ports, options in setups
        ]
        costs = [[] for _ in running]
        for _ in range(ROUNDS):
            for proxy, found in zip(running, costs, strict=True):
                with proxies.paused(other for other in running if other is not proxy):
                    found.append(await measures.cpu_a_request(proxy, size, seconds=2))
    return [f"{median(found) / median(costs[0]):.2f}×" for found in costs[1:]]


async def capacity(folder, backends):
    two = backends[:2]
    async with proxies.running(proxies.turnout, folder, two) as proxy:
        await asyncio.sleep(1)
        yield (
            "Idle",
            f"{proxy.megabytes():.0f} MB, {await measures.idle_share(proxy):.2%} of a core",
        )
        for pace, slow in (("5 tokens a second", True), ("50, more than a core can carry", False)):
            _, peak = await measures.streaming(proxy, 2000, slow=slow)
            yield f"2,000 open streams at {pace}", f"{peak:.0f} MB at the peak"
    same, own = await in_turns(
        folder, 1000, (two, {}), (backends, {}), (backends, {"own_models": True})
    )
    yield "200 backends of one model", f"{same} the CPU a request of 2 backends, probes included"
    yield "200 backends with a model each", f"{own}"
    (counted,) = await in_turns(
        folder, 200_000, (two, {}), (two, {"model_defaults": {"context": "128K"}})
    )
    yield "200 kB prompts that the engine must count", f"{counted} the CPU of ones that clearly fit"


async def main(folder, chart_path):
    async with proxies.instant_backends(folder, 200) as backends:
        figures = await compare(folder, backends[:2])
        print(table(figures), end="\n\n", flush=True)
        chart_path.write_text(chart({k: v for k, v in figures.items() if k != P99}, BASELINE))
        async for subject, finding in capacity(folder, backends):
            print(f"| {subject} | {finding} |", flush=True)


if __name__ == "__main__":
    enter_loopback_only()
    assert proxies.OTHER_CORES, "this needs two cores: one for the proxy, and one for the load"
    os.sched_setaffinity(0, proxies.OTHER_CORES)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with tempfile.TemporaryDirectory() as scratch:
        uvloop.run(main(Path(scratch), Path(sys.argv[1])))
