"""What usage, limits, a cluster and a second Turnout cost: python -m tests.bench.team"""

import asyncio
import contextlib
import os
import random
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import uvloop

from proxy.config.values import DAY
from proxy.state.folder import StateFolder
from proxy.usage.daily_totals import DailyTotals
from proxy.usage.database import UsageDatabase, record_row
from tests.bench import load, measures, proxies
from tests.support.client import Client
from tests.support.isolation import enter_loopback_only
from tests.support.valkey import ValkeyServer

ROUNDS = int(os.environ.get("ROUNDS", 7))
RECORDS, REPLICAS = 1_000_000, 10
LIMITS = {"max_concurrent": 1000, "limits": {"requests": "9M/min", "tokens": "900B/day"}}
LIMITED = {"clients": {"anonymous": LIMITS}, "slots": 1000}


def valkeys_work(valkey):
    """Calls from replicas, commands with those inside scripts, and seconds of CPU."""
    calls = {name: each["calls"] for name, each in valkey.call("INFO", "commandstats").items()}
    cpu = proxies.Running(valkey.program.process.pid, 0, 0).cpu_seconds()
    return calls.get("cmdstat_evalsha", 0), sum(calls.values()), cpu


async def valkey_a_request(valkey, running, callers):
    group = [each for proxy in running for each in await load.callers(proxy.port, callers)]
    await load.repeat(group, load.chat(1000), 1)
    before = valkeys_work(valkey)
    count = len(await load.repeat(group, load.chat(1000), 5))
    calls, commands, cpu = (
        (b - a) / count for a, b in zip(before, valkeys_work(valkey), strict=True)
    )
    load.hang_up(group)
    return f"| {len(running)} | {callers} | {calls:.2f} | {commands:.1f} | {cpu * 1e6:.0f} µs |"


async def costs(folder, backends, valkey):
    setups = {
        "`state: off`": {"state": "off"},
        "`state`, the default": {},
        "With limits and slots": LIMITED,
        "With those and `cluster`": LIMITED | {"cluster": valkey.url},
    }
    cpu, first_token = defaultdict(list), defaultdict(list)
    async with contextlib.AsyncExitStack() as stack:
        running = {
            name: await stack.enter_async_context(
                proxies.running(proxies.turnout, folder, backends, **options)
            )
            for name, options in setups.items()
        }
        for _ in range(ROUNDS):
            for name, proxy in running.items():
                with proxies.paused(other for other in running.values() if other is not proxy):
                    cpu[name].append(await measures.cpu_a_request(proxy, 1000))
                    first_token[name].append((await measures.first_token(proxy.port))[0])
    print("| Set-up | CPU a request | First token |\n|---|---|---|")
    for name in setups:
        (spent, least), (wait, shortest) = (
            [median(each[n]) for n in (name, "`state: off`")] for each in (cpu, first_token)
        )
        print(f"| {name} | {spent:.0f} µs ({spent / least:.2f}×) ", end="")
        print(f"| {wait:.2f} ms ({wait / shortest:.2f}×) |", flush=True)


async def second_turnout(folder, backends):
    async with (
        proxies.running(proxies.turnout, folder, backends) as machine,
        proxies.running(proxies.turnout, folder, [machine.port]) as front,
    ):
        os.sched_setaffinity(machine.pid, proxies.OTHER_CORES)  # Machines share no core.
        pairs = [
            [await measures.first_token(each.port) for each in (machine, front)]
            for _ in range(ROUNDS)
        ]
    usual, slow = (median(two[n] - one[n] for one, two in pairs) for n in (0, 1))
    print(f"\nA second Turnout adds {usual:.2f} ms to the first token, and {slow:.2f} ms at p99")
    assert usual < 3


async def replicas(folder, backends, valkey):
    print(
        "\n| Replicas | Callers on each | Calls | Commands | Valkey's CPU |\n|---|---|---|---|---|"
    )
    async with contextlib.AsyncExitStack() as stack:
        running = []
        while len(running) < REPLICAS:
            start = proxies.running(
                proxies.turnout, folder, backends, cluster=valkey.url, **LIMITED
            )
            running.append(await stack.enter_async_context(start))
            for callers in {2: (1, 32), REPLICAS: (1, 6)}.get(len(running), ()):
                print(await valkey_a_request(valkey, running, callers), flush=True)
        before = valkeys_work(valkey)
        await asyncio.sleep(5)
        calls, _, cpu = ((b - a) / 5 for a, b in zip(before, valkeys_work(valkey), strict=True))
        print(f"Idle, {REPLICAS} replicas make {calls:.0f} calls a second: {cpu:.1%} of a core")


def fill(state):
    """A week of twenty clients with five users each, on five models and four backends."""
    chance, totals, now = random.Random(1), DailyTotals("run"), time.time()
    with contextlib.closing(UsageDatabase(StateFolder(state))) as file:
        for start in range(0, RECORDS, 10_000):
            records = []
            for number in range(start, start + 10_000):
                ended = now - 7 * DAY * (1 - number / RECORDS) + 600
                keys = [f"name-{chance.randrange(count)}" for count in (20, 5, 4, 5)]
                figures = (1, 0, 0, chance.randrange(9000), 0, chance.randrange(900))
                totals.add((int(ended // DAY), *keys), figures)
                records.append(record_row(ended, f"{number:016x}", keys, figures, "x" * 400))
            file.write(records, totals.take_changes(), [])


async def weeks_report(folder, backends):
    fill(state := folder / "week")
    options = {"state": str(state), "limits": {"records": "2GiB"}}
    async with proxies.running(proxies.turnout, folder, backends, **options) as proxy:
        client = Client(f"http://127.0.0.1:{proxy.port}")
        for by in ("client", "day,client,model,user"):
            began = time.monotonic()
            rows = (await client.usage(by=by))["rows"]
            took, requests = time.monotonic() - began, sum(row["requests"] for row in rows)
            assert requests >= RECORDS
            print(f"A week of {requests:,} requests by {by}: {len(rows):,} rows in {took:.2f} s")
        await client.aclose()


async def main(folder):
    async with (
        proxies.instant_backends(folder, 2) as backends,
        ValkeyServer(folder).running() as valkey,
    ):
        await costs(folder, backends, valkey)
        await second_turnout(folder, backends)
        valkey.call("FLUSHALL")  # or the replica that was just killed would still count
        await replicas(folder, backends, valkey)
        await weeks_report(folder, backends)


if __name__ == "__main__":
    enter_loopback_only()
    os.sched_setaffinity(0, proxies.OTHER_CORES)
    with tempfile.TemporaryDirectory() as scratch:
        uvloop.run(main(Path(scratch)))
