"""Ways to rescue an empty reply, on real llama-servers: python -m tests.bench.rescue RELEASE"""

import asyncio
import contextlib
import re
import statistics
import sys
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from starlette.requests import Request
from starlette.responses import Response

from proxy.relay import steps
from tests.bench import proxies
from tests.bench.questions import QUESTIONS
from tests.support.engines import installed, llama_server, until_answers
from tests.support.lab import Lab

RELEASE = sys.argv[1]
MODELS = {"135M": "smollm2.gguf", "360M": "smollm2-360M.gguf"}
SLOTS = 4
# With the first the thinking mostly stops, and with the second it is mostly cut.
PROMPTS = {"%s": 100, "%s Think it through step by step.": 24}
POLLUTION = re.compile(r"</?think|<\|\w+|user (cannot|can't|can not) see|whole answer", re.I)


class Result(NamedTuple):
    is_right: bool
    is_polluted: bool
    is_empty: bool
    extra_tokens: int


class Replay:
    """Asks the server each thing once, so that every way starts from the same first reply."""

    def __init__(self, http):
        self.http, self.answers = http, {}

    async def __call__(self, scope, receive, send):
        key = (scope["path"], body := await Request(scope, receive).body())
        if not body or key not in self.answers:
            self.answers[key] = await self.http.request(
                scope["method"], scope["path"], content=body, headers={"connection": "close"}
            )
        answer = self.answers[key]
        response = Response(
            answer.content, answer.status_code, None, answer.headers["content-type"]
        )
        await response(scope, receive, send)


async def replies_of(client):
    slots = asyncio.Semaphore(SLOTS)

    async def ask(prompt, **fields):
        async with slots:
            reply = await client.chat(prompt, temperature=0, **fields)
        assert reply.status == 200, reply.error
        return reply

    return await asyncio.gather(
        *(
            ask(prompt % question, max_tokens=limit, stream=number % 2 == 1)
            for prompt, limit in PROMPTS.items()
            for number, question in enumerate(QUESTIONS)
        )
    )


@contextlib.asynccontextmanager
async def this_turnout(lab, server, on_empty="auto", thought=steps.thought_to_continue):
    with mock.patch.object(steps, "thought_to_continue", thought):
        proxy = await lab.proxy(server, model={"reasoning": {"on_empty": on_empty}}, poll="1h")
        yield proxy


@contextlib.asynccontextmanager
async def the_release(lab, server):
    async with proxies.running(
        partial(proxies.turnout, python=installed(f"release-{RELEASE}/bin/python")),
        *(lab.folder, [server.url.rpartition(":")[2]]),
        lambda program, port: until_answers(program, f"http://127.0.0.1:{port}/ready"),
    ) as running:
        yield await lab.client(f"http://127.0.0.1:{running.port}")


WAYS = {
    "The default": this_turnout,
    "Ask again with thinking off": partial(this_turnout, thought=lambda *_: None),
    "Continue": partial(this_turnout, thought=lambda choice, *_: choice.reasoning),
    f"Continue after a sentence ({RELEASE})": the_release,
    "Copy the reasoning": partial(this_turnout, on_empty="promote"),
}


async def measure(folder, file):
    """Results by way and by how the thinking ended."""
    flags = ("-m", installed(file), "-c", "2048", "-np", SLOTS, "-t", "2", "--cache-ram", "0")
    results = defaultdict(list)
    async with llama_server(folder, *flags) as engine, Lab(folder) as lab:
        server = await lab.serve(Replay((await lab.client(engine.url)).http))
        async with this_turnout(lab, server, "keep") as client:
            firsts = await replies_of(client)
        for way, running in WAYS.items():
            async with running(lab, server) as client:
                replies = await replies_of(client)
            answers = [*QUESTIONS.values()] * len(PROMPTS)
            for first, reply, answer in zip(firsts, replies, answers, strict=True):
                if not first.content:
                    results[way, first.finish].append(judged(first, reply, answer))
    return results


def judged(first, reply, answer):
    is_polluted = bool(POLLUTION.search(reply.content))
    return Result(
        not is_polluted and bool(re.search(rf"\b({answer})\b", reply.content, re.IGNORECASE)),
        is_polluted,
        not reply.content.strip(),
        reply.usage["completion_tokens"] - first.usage["completion_tokens"],
    )


def show(model, ending, way, results):
    right, polluted, empty, extra = map(sum, zip(*results, strict=True))
    cells = (f"{right} of {len(results)}", polluted, empty, round(extra / len(results)))
    print(f"| {' | '.join(map(str, (model, ending, way, *cells)))} |", flush=True)


def is_better(theirs, ours):
    """By more than two standard errors."""
    gains = [b.is_right - a.is_right for a, b in zip(ours, theirs, strict=True)]
    return sum(gains) > 2 * statistics.stdev(gains) * len(gains) ** 0.5


async def main(folder):
    """Whether the default was clean, and over all cases as good as any other way."""
    totals = defaultdict(list)
    print(f"| Model | Thinking | Way | Right | Polluted | Empty | Extra tokens |\n{'|---' * 7}|")
    for model, file in MODELS.items():
        results = await measure(folder, file)
        for finish, ending in (("stop", "stopped"), ("length", "was cut")):
            for way in WAYS:
                show(model, ending, way, results[way, finish])
                totals[way] += results[way, finish]
    for way in WAYS:
        show("Both", "either", way, totals[way])
    ours = totals["The default"]
    is_beaten = any(is_better(theirs, ours) for theirs in totals.values())
    return not is_beaten and not any(each.is_polluted for each in ours)


with tempfile.TemporaryDirectory() as scratch:
    if not asyncio.run(main(Path(scratch))):
        sys.exit("The default was polluted, or another way was better beyond the noise")
