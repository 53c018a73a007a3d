"""Routers on timed engines, through sockets: python -m tests.bench.routing RELEASE [FILE]

The file is a trace in Mooncake's format, or agents' sessions in that of kv-cache-tester.
"""

import contextlib
import os
import resource
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import orjson
import uvloop

from proxy.web.server import HttpServer, bind
from tests.bench import load, proxies
from tests.bench.timed_server import TimedServer
from tests.support import workloads
from tests.support.engines import installed
from tests.support.isolation import enter_loopback_only
from tests.support.workloads import AGENTS, CHATS, OTHERS, PROGRAMS, Workload

TRACE_SPEED = float(os.environ.get("SPEED", 10))  # of its clock, and of the engines
THROUGH_MACHINES = 1.05  # This is the goal with a Turnout in front of each engine as well.
HEAD = (
    b"POST /v1/chat/completions HTTP/1.1\r\nhost: 127.0.0.1\r\n"
    b"content-type: application/json\r\ncontent-length: %d\r\n\r\n"
)


ROUTERS = {
    "Turnout": proxies.turnout,
    "smg `cache_aware`": proxies.smg_with("cache_aware"),
    "Rotation": proxies.smg_with("round_robin"),
    f"Turnout {sys.argv[1]}": partial(
        proxies.turnout, python=installed(f"release-{sys.argv[1]}/bin/python")
    ),
}


async def measure(folder, workload, router, through_machines=False):
    """The mean seconds of a request, the cached share of all prompts, and the 95th percentile."""
    engines, seconds = workload.make_engines(), []
    listeners = [bind("127.0.0.1", 0) for _ in engines]
    ports = [listener.getsockname()[1] for listener in listeners]
    async with contextlib.AsyncExitStack() as stack:
        for engine, listener in zip(engines, listeners, strict=True):
            await stack.enter_async_context(HttpServer(TimedServer(engine), listener).running())
        ready = partial(proxies.until_all_are_up, len(ports))
        if through_machines:
            machines = (proxies.running(proxies.turnout, folder, [each], ready) for each in ports)
            ports = [(await stack.enter_async_context(each)).port for each in machines]
        proxy = await stack.enter_async_context(proxies.running(router, folder, ports, ready))

        async def ask(messages, output):
            fields = {"model": "sim", "seed": output, "stream": workload.streamed}
            body, began = orjson.dumps({**fields, "messages": messages}), time.monotonic()
            (caller,) = await load.callers(proxy.port, 1)
            await caller.ask(HEAD % len(body) + body)
            seconds.append(time.monotonic() - began)
            load.hang_up([caller])

        await workload.traffic(ask)
    cached = sum(e.cached_tokens for e in engines) / sum(e.prompt_tokens for e in engines)
    return statistics.mean(seconds), cached, statistics.quantiles(seconds, n=20)[-1]


async def row(folder, workload, goal, alone=None, scale=1):
    """Whether Turnout met the goal, which is a ratio to smg or to that one engine alone."""
    results = [await measure(folder, workload, router) for router in ROUTERS.values()]
    baseline, against = results[1][0], "smg"
    if alone is not None:
        single = Workload("", workload.traffic, [alone])
        baseline = (await measure(folder, single, proxies.turnout))[0]
        against = "the fast card"
    ratio = results[0][0] / baseline
    cells = [f"{mean * scale:.2f} s, {cached:.0%}" for mean, cached, _ in results]
    detour = (await measure(folder, workload, proxies.turnout, True))[0] / results[0][0]
    cells += (f"{ratio:.2f}× {against}", f"{detour:.2f}×")
    print(f"| {workload.name} | {' | '.join(cells)} |", flush=True)
    return ratio <= goal and detour <= THROUGH_MACHINES


async def sessions_row(folder, sessions, share, goal):
    traffic = partial(workloads.replay_sessions, sessions=sessions, speed=TRACE_SPEED)
    workload = Workload("", traffic, workloads.for_sessions(sessions, share, TRACE_SPEED), True)
    ours, smg = [await measure(folder, workload, each) for each in list(ROUTERS.values())[:2]]
    cells = (
        f"{mean * TRACE_SPEED:.1f} s, {cached:.0%} | {slow * TRACE_SPEED:.0f} s"
        for mean, cached, slow in (ours, smg)
    )
    print(f"| {share:.0%} | {' | '.join(cells)} | {ours[0] / smg[0]:.2f}× |", flush=True)
    return ours[0] <= goal * smg[0] and ours[2] <= smg[2]


async def main(folder, trace):
    if sessions := trace and workloads.read_sessions(trace):
        titles = "Caches hold | Turnout | Its 95th percentile | smg | Its 95th percentile | Ratio"
        print(f"| {titles} |\n{'|---' * 6}|", flush=True)
        goals = ((1, 1), (1 / 2, 0.75), (1 / 4, 0.75))
        return all([await sessions_row(folder, sessions, *each) for each in goals])
    titles = ("Workload", *ROUTERS, "Turnout's ratio", "Through machines")
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|", flush=True)
    if trace:
        traffic = partial(workloads.replay, path=trace, speed=TRACE_SPEED)
        workload = Workload("The trace", traffic, workloads.for_a_trace(TRACE_SPEED))
        return await row(folder, workload, 0.85, scale=TRACE_SPEED)
    cases = [(AGENTS, 1.1), (PROGRAMS, 1.2), (CHATS, 1.35, CHATS.engines[1])]
    cases += [(workload, 1.05) for workload in OTHERS]
    return all([await row(folder, *case) for case in cases])


if __name__ == "__main__":
    enter_loopback_only()
    os.sched_setaffinity(0, proxies.OTHER_CORES or [proxies.PROXY_CORE])
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with tempfile.TemporaryDirectory() as scratch:
        if not uvloop.run(main(Path(scratch), "".join(sys.argv[2:]))):
            sys.exit("Turnout missed a goal")
