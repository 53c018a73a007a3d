"""Time and memory at ten times a usual prompt and reply: python -m tests.soak.tenfold

The proxy runs in this process, and its backend in another.
"""

import asyncio
import json
import tempfile
import time
import tracemalloc
from pathlib import Path
from statistics import median

import uvloop

from tests.bench import load
from tests.bench.proxies import instant_backends
from tests.support.client import CHAT, assistant, tool, user
from tests.support.lab import Lab

USUAL_TURNS, USUAL_TOKENS, REPEATS = 10, 1000, 9
TURN = [user("Some words of a question. " * 80), assistant("Some words of an answer. " * 80)]
# The backend sends `opening`, and then words until the limit.
CASES = {
    "Chat": (CHAT, {"opening": ""}),
    "Chat with think tags and tools": (
        CHAT,
        {"opening": "<think>", "tools": [tool("f")], "ignore_eos": True},
    ),
    "A long call inside the reasoning": (
        CHAT,
        {"opening": "<think><function=f><parameter=a>", "tools": [tool("f")], "ignore_eos": True},
    ),
    "JSON": (CHAT, {"opening": '{"a": "', "response_format": {"type": "json_object"}}),
    "Messages": ("/v1/messages", {"opening": ""}),
    "Responses": ("/v1/responses", {"opening": ""}),
}


def request_of(path, fields, scale):
    messages = [*TURN * (USUAL_TURNS * scale), user("Go on.")]
    body = {**fields, "stream": True, "max_tokens": USUAL_TOKENS * scale}
    content = json.dumps(body | {"input" if "responses" in path else "messages": messages}).encode()
    return b"POST %b HTTP/1.1\r\ncontent-length: %d\r\n\r\n%b" % (
        path.encode(),
        len(content),
        content,
    )


async def seconds_for(caller, requests):
    began = time.process_time()
    for request in requests:
        await caller.ask(request)
    return time.process_time() - began


async def bytes_for(caller, request):
    tracemalloc.start()
    await caller.ask(request)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


async def main(folder):
    async with instant_backends(folder, 1) as (port,), Lab(folder) as lab:
        proxy = await lab.proxy(f"127.0.0.1:{port}", poll="1h", log="error")
        (caller,) = await load.callers(int(proxy.url.rpartition(":")[2]), 1)
        for name, (path, fields) in CASES.items():
            usual, large = (request_of(path, fields, scale) for scale in (1, 10))
            # Equal work on each side, so that a busy moment on the machine hits both alike.
            ratios = [
                10 * await seconds_for(caller, [large]) / await seconds_for(caller, [usual] * 10)
                for _ in range(REPEATS)
            ]
            memory = await bytes_for(caller, large) / await bytes_for(caller, usual)
            print(f"| {name} | {median(ratios):.1f}× | {memory:.1f}× |", flush=True)
        load.hang_up([caller])
        await asyncio.sleep(0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        uvloop.run(main(Path(scratch)))
