"""One client must not stall the others: python -m tests.soak.neighbours [CASE]...

Each case runs against a fresh `turnout serve`, at a usual size and at ten times that, while
another client streams. The run fails if CPU or memory grows over 15-fold, or that stream waits.
"""

import asyncio
import contextlib
import json
import os
import re
import resource
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import httpx
import uvloop
from ruamel.yaml import YAML

from tests.bench import load
from tests.bench.proxies import OTHER_CORES, PROXY_CORE, Running, instant_backends
from tests.support.client import CHAT, Client, assistant, tool, user
from tests.support.engines import ROOT
from tests.support.processes import TURNOUT, WITH_A_DEAD_MOUNT, free_port
from tests.support.waiting import until

MOST_GROWTH, LONGEST_GAP, RUNS = 15, 0.25, 3
LEAST_MEGABYTES = 4  # smaller growth is the allocator's noise
CASES = {}


def case(title, usual, config=lambda size, url: {}):
    def register(work):
        CASES[work.__name__] = (title, usual, config, work)

    return register


def post(body, key=load.KEY, path=CHAT):
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nx-api-key: {key}\r\ncontent-length: {len(content)}\r\n\r\n"
    return head.encode() + content


def chat(key=load.KEY, **fields):
    return post({**fields, "model": fields.get("model", "sim"), "messages": [user("Hi")]}, key)


def clients(count):
    return {"clients": {"anonymous": {}} | {f"c{n}": f"key-{n}" for n in range(count)}}


@dataclass
class Scene:
    client: Client
    proxy: Running
    folder: Path

    async def in_turn(self, requests):
        (caller,) = await load.callers(self.proxy.port, 1)
        for request in requests:
            await caller.ask(request)
        load.hang_up([caller])

    async def status_of(self, request):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.proxy.port)
        with contextlib.closing(writer):
            writer.write(request)
            return int((await reader.readline())[9:12])


@case("Requests, with a log pipe that nobody reads", 2000)
async def log(scene, size):
    await scene.in_turn([chat()] * size)
    assert size < 12_000 or await scene.client.metric("log_lines_dropped_total") > 0


@case(
    "Messages of 200 bytes, cut to a window of 4,096",
    4900,
    lambda size, url: {"model_defaults": {"context": {"limit": 4096, "overflow": "truncate"}}},
)
async def truncate(scene, size):
    turn = [user("Some words of a question. " * 8), assistant("Some words of an answer. " * 8)]
    body = {"model": "sim", "messages": [*turn * (size // 2), user("Go on.")]}
    for path in (CHAT, "/v1/messages"):
        assert await scene.status_of(post(body, path=path)) == 200


@case("Complete `<tool_call>` blocks in the reasoning", 100)
async def calls(scene, size):
    block = '<tool_call>{"name": "f", "arguments": {"path": "notes.txt"}}</tool_call>\n'
    fields = {"tools": [tool("f")], "stream": True, "max_tokens": 1, "ignore_eos": True}
    await scene.in_turn([chat(opening=f"<think>{block * size}", **fields)] * 3)


@case(
    "Waiting requests, each of another client",
    100,
    lambda size, url: {"backends": {"a": {"url": url, "slots": 1}}, **clients(size)},
)
async def queue(scene, size):
    blocker, *group = await load.callers(scene.proxy.port, size + 1)
    blocker.ask(chat(stream=True, max_tokens=4000))
    await until(lambda: blocker.tokens)
    replies = [caller.ask(chat(f"key-{n}")) for n, caller in enumerate(group)]

    async def all_wait():
        return (await scene.client.http.get("/admin/status")).json()["queued"] == size

    await until(all_wait)
    load.hang_up([blocker])
    await asyncio.gather(*replies)
    load.hang_up(group)


@case(
    "Requests at once, under a limit of 300 tokens a day",
    100,
    lambda size, url: {
        "backends": {"a": {"url": url, "slots": 1}},
        "clients": {"anonymous": {}, "c": {"api_key": "k", "limits": {"tokens": "300/day"}}},
    },
)
async def limit(scene, size):
    statuses = await asyncio.gather(*(scene.status_of(chat("k")) for _ in range(size)))
    assert Counter(statuses) == {200: 2, 429: size - 2}  # Each uses 274 tokens.


@case(
    "Keys revoked, each within a second, while a model folder hangs",
    3,
    lambda size, url: {
        "folders": "models",
        "clients": clients(30)["clients"] | {"anonymous": {"models": "other"}},
    },
)
async def revoke(scene, size):
    (scene.folder / "models/dead").touch()
    settings = YAML().load(path := scene.folder / "routes.yaml")
    for number in range(size):
        del settings["clients"][f"c{number}"]
        YAML().dump(settings, path)

        async def is_refused(key=f"key-{number}"):
            return await scene.status_of(chat(key)) == 403

        await until(is_refused, 1)


@case("Brackets in a tool's `pattern`, in 20 requests", 10_000)
async def pattern(scene, size):
    for _ in range(20):
        tools = [tool("f", text={"type": "string", "pattern": "[" * size})]
        assert await scene.status_of(chat(strict=True, tools=tools)) == 200


@case("Clients with keys, for 2,000 requests", 100, lambda size, url: clients(size))
async def keys(scene, size):
    await scene.in_turn([chat(f"key-{size - 1}")] * 2000)


@case(
    "Models on `/metrics`, after each of 100 clients has asked",
    10,
    lambda size, url: {"models": {f"m{n}": "a" for n in range(size)}, **clients(100)},
)
async def metrics(scene, size):
    await scene.in_turn(chat(f"key-{n}", model="m0") for n in range(100))
    for _ in range(2):
        assert f'client="c99",model="m{size - 1}"' in (await scene.client.http.get("/metrics")).text


@case(
    "Lines in the file, for two toggles",
    160,
    lambda size, url: {
        "backends": {f"b{n}": {"url": url, "slots": 2, "context": "8K"} for n in range(size // 8)},
        "models": {
            f"m{n}": {"backends": f"b{n}", "reasoning": "hide", "aliases": f"alias-{n}"}
            for n in range(size // 8)
        },
    },
)
async def toggle(scene, size):
    for action in ("disable", "enable"):
        assert (await scene.client.http.post(f"/admin/backends/b0/{action}")).is_success


@case("Kilobytes of `{}` messages, refused", 2100)
async def empty_objects(scene, size):
    assert await scene.status_of(post(b'{"messages": [%b{}]}' % (b"{}," * (size * 333)))) == 400


@case("Tokens in a gzipped stream", 10_000)
async def gzip(scene, size):
    await scene.in_turn([chat(opening="", packed=True, stream=True, max_tokens=size)])


@case(
    "Stalled uploads of 10 MB, with `max_concurrent: 2`",
    5,
    lambda size, url: {"clients": {"anonymous": {}, "c": {"api_key": "k", "max_concurrent": 2}}},
)
async def uploads(scene, size):
    most_of_it, writers = post(b" " * 10_000_000, "k")[:-1], []
    for _ in range(size):
        writers.append((await asyncio.open_connection("127.0.0.1", scene.proxy.port))[1])
        writers[-1].write(most_of_it)
        await writers[-1].drain()
    await scene.client.until_metric("requests_total", size - 2, outcome="busy")
    for writer in writers:
        writer.close()


@case("Kilobytes of headers, refused 20 times", 100)
async def headers(scene, size):
    for _ in range(20):
        with contextlib.suppress(ConnectionError):  # it may hang up before the upload ends
            request = b"GET /health HTTP/1.1\r\nx: %b\r\n\r\n" % (b"y" * size * 1000)
            assert await scene.status_of(request) == 400


@case("Requests while no file descriptor is left", 200)
async def descriptors(scene, size):
    await scene.client.http.get("/health")
    limits = resource.prlimit(scene.proxy.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(scene.proxy.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    for _ in range(size):
        assert (await scene.client.chat()).error["code"] == "out_of_descriptors"
    resource.prlimit(scene.proxy.pid, resource.RLIMIT_NOFILE, limits)
    assert (await scene.client.chat()).status == 200


@contextlib.asynccontextmanager
async def scene_for(folder, ports, size, config):
    """Nobody reads the log in any of the cases."""
    own, other = (f"127.0.0.1:{port}" for port in ports)
    settings = config(size, own)
    settings["backends"] = {"a": own, "other": other} | settings.get("backends", {})
    settings["models"] = {"sim": "a", "other": "other"} | settings.get("models", {})
    (folder := Path(tempfile.mkdtemp(dir=folder))).joinpath("models").mkdir()
    os.environ["XDG_STATE_HOME"] = str(folder)
    YAML().dump(settings, folder / "routes.yaml")
    port, program = free_port(), WITH_A_DEAD_MOUNT if "folders" in settings else TURNOUT
    command = ["taskset", "-c", str(PROXY_CORE), *program, "serve", "--listen", f"127.0.0.1:{port}"]
    client = Client(f"http://127.0.0.1:{port}")

    async def is_ready():
        with contextlib.suppress(httpx.TransportError):
            return (await client.http.get("/ready")).is_success

    with subprocess.Popen(
        command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    ) as process:
        try:
            await until(is_ready, 60)
            yield Scene(client, Running(process.pid, port, 0), folder)
            process.terminate()
            await until(lambda: process.poll() == 0)
        finally:
            process.kill()
            await client.aclose()


async def measure(folder, ports, size, config, work):
    """CPU seconds, megabytes of growth, and the other client's longest gap."""
    async with scene_for(folder, ports, size, config) as scene:
        proxy, pipes = scene.proxy, {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        bystander = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "tests.soak.bystander", str(proxy.port), cwd=ROOT, **pipes
        )

        async def longest_gap():
            bystander.stdin.write(b"\n")
            return float(await bystander.stdout.readline())

        await longest_gap()
        Path(f"/proc/{proxy.pid}/clear_refs").write_text("5")  # forgets the peak so far
        cpu, megabytes = proxy.cpu_seconds(), proxy.megabytes()
        await work(scene, size)
        cpu, gap = proxy.cpu_seconds() - cpu, await longest_gap()
        peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{proxy.pid}/status").read_text())
        bystander.stdin.close()
        await bystander.wait()
        return cpu, max(int(peak[1]) * 1024 / 1e6 - megabytes, LEAST_MEGABYTES), gap


async def main(folder, names):
    failed = []
    (apart := folder / "apart").mkdir()  # or making a large reply would hold up the other's tokens
    async with instant_backends(folder, 1) as own, instant_backends(apart, 1) as other:
        ports = own + other
        for title, usual, config, work in map(CASES.get, names):
            pairs = [
                [await measure(folder, ports, size, config, work) for size in (usual, 10 * usual)]
                for _ in range(RUNS)
            ]
            cpu, memory = (median(large[n] / small[n] for small, large in pairs) for n in (0, 1))
            gaps = [max(pair[n][2] for pair in pairs) for n in (0, 1)]
            waits = "; ".join(f"{gap * 1000:.0f} ms" for gap in gaps)
            sizes = f"{usual:,}; {10 * usual:,}"
            print(f"| {title} | {sizes} | {cpu:.1f}× | {memory:.1f}× | {waits} |", flush=True)
            if max(cpu, memory) > MOST_GROWTH or max(gaps) >= LONGEST_GAP:
                failed.append(title)
    assert not failed, failed


if __name__ == "__main__":
    os.sched_setaffinity(0, OTHER_CORES)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with tempfile.TemporaryDirectory() as scratch:
        uvloop.run(main(Path(scratch), sys.argv[1:] or list(CASES)))
