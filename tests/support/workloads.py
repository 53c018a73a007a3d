"""Traffic for judging a router. Each takes `ask(messages, output)`, and makes its requests."""

import asyncio
import gzip
import json
import random
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import takewhile
from pathlib import Path

from tests.support.timed_engine import BYTES_PER_TOKEN, TimedEngine

LIVE_SESSIONS, WINDOW, LONGEST_PAUSE = 32, 131072, 60


def text(name, tokens):
    size = tokens * BYTES_PER_TOKEN
    return (f"{name} " * size)[:size]


def message(role, name, tokens):
    return {"role": role, "content": text(name, tokens)}


async def agents(ask, count=5, turns=10, opening=4000, shared=0, step=20, output=20, pause=0):
    """All at once. `shared` is a system prompt that they have in common."""

    async def agent(number):
        chance = random.Random(number)
        await asyncio.sleep(0.01 * number)
        history = [message("system", "rules", shared)] if shared else []
        for turn in range(turns):
            history.append(message("user", f"{number}.{turn}", step if turn else opening))
            await ask(history, chance.randint(*output) if isinstance(output, tuple) else output)
            history.append(message("assistant", "yes", 20))
            await asyncio.sleep(chance.uniform(0, 2 * pause))

    await asyncio.gather(*map(agent, range(count)))


async def programs(ask, count=2, conversations=40, callers=1):
    """Each starts conversations with its own system prompt, in no fixed order."""
    chance = random.Random(1)
    starts = iter([(chance.randrange(count), n) for n in range(conversations)])

    async def caller():
        for program, n in starts:
            await ask([message("system", f"p{program}", 4000), message("user", n, 20)], 20)

    await asyncio.gather(*(caller() for _ in range(callers)))


async def chats(ask, count=30, turns=1):
    for number in range(count):
        history = []
        for turn in range(turns):
            history.append(message("user", f"{number}.{turn}", 30))
            await ask(history, 20)
            history.append(message("assistant", "yes", 20))


async def strangers(ask, count=80, per_second=4):
    """Prompts of any size with nothing in common, arriving at random."""
    chance, asked = random.Random(2), []
    for number in range(count):
        prompt = message("user", number, int(chance.lognormvariate(5.7, 1)))
        asked.append(asyncio.create_task(ask([prompt], chance.randint(5, 80))))
        await asyncio.sleep(chance.expovariate(per_second))
    await asyncio.gather(*asked)


async def replay(ask, path, speed=1):
    """A trace in Mooncake's format, in which each of `hash_ids` is a block of 512 tokens."""
    with (gzip.open if Path(path).suffix == ".gz" else open)(path, "rt") as lines:
        rows = sorted(map(json.loads, filter(str.strip, lines)), key=lambda row: row["timestamp"])
    now, asked = asyncio.get_running_loop().time, []
    began = now() - rows[0]["timestamp"] / 1000 / speed
    for row in rows:
        await asyncio.sleep(began + row["timestamp"] / 1000 / speed - now())
        blocks = "".join(text(block, 512) for block in row["hash_ids"])
        prompt = {"role": "user", "content": blocks[: row["input_length"] * BYTES_PER_TOKEN]}
        asked.append(asyncio.create_task(ask([prompt], max(row["output_length"], 1))))
    await asyncio.gather(*asked)


def read_sessions(path):
    """Each is the requests of one agent, as far as its prompts fit a local model's window."""
    with (gzip.open if Path(path).suffix == ".gz" else open)(path, "rt") as lines:
        sessions = [
            each for each in map(json.loads, filter(str.strip, lines)) if "requests" in each
        ]
    for each in sessions:
        requests = (request for request in each["requests"] if "hash_ids" in request)
        each["requests"] = list(takewhile(lambda request: request["in"] <= WINDOW, requests))
    return [each for each in sessions if len(each["requests"]) > 1]


async def replay_sessions(ask, sessions, speed=1):
    """So many are live at once. Each sends its next request after the reply and a pause."""
    waiting = iter(enumerate(sessions))

    async def agent(delay):
        await asyncio.sleep(delay / speed)
        for number, session in waiting:
            block = cache(lambda each, n=number, s=session: text(f"{n}.{each}", s["block_size"]))
            opening = len(session["requests"][0]["hash_ids"])
            for request in session["requests"]:
                await asyncio.sleep(min(request.get("think_time") or 0, LONGEST_PAUSE) / speed)
                blocks = list(map(block, request["hash_ids"]))
                history = [{"role": "user", "content": "".join(blocks[:opening])}]
                if later := "".join(blocks[opening:]):
                    history += [message("assistant", "yes", 1), {"role": "user", "content": later}]
                await ask(history, max(request["out"], 1))

    await asyncio.gather(*(agent(5 * n) for n in range(LIVE_SESSIONS)))


def for_sessions(sessions, share, speed=1):
    """Three cards with speeds of 4 to 2 to 1, whose caches hold that share of what is live.

    With a share of 1, each has room for all of it, wherever it is sent.
    """
    live = LIVE_SESSIONS * statistics.mean(r["in"] for each in sessions for r in each["requests"])
    tokens = int(live * share / 3) if share < 1 else LIVE_SESSIONS * WINDOW
    rates = ({"prefill": 2000 * each * speed, "decode": 30 * each * speed} for each in (4, 2, 1))
    return [batching(1, cache_tokens=tokens, **each) for each in rates]


@dataclass
class Workload:
    name: str
    traffic: Callable
    engines: list[dict]
    streamed: bool = False

    def make_engines(self):
        return [TimedEngine(**settings) for settings in self.engines]


def batching(speed, **settings):
    """Like vLLM as it comes: it tells neither its slots nor what it had cached."""
    quiet = {"tells_slots": False, "tells_cached": False, "slots": 32, "cache_tokens": 60_000}
    return {"prefill": 8000 * speed, "decode": 150 * speed, **quiet, **settings}


def for_a_trace(speed):
    """Four cards, the fastest three times the slowest, with a million tokens of cache each."""
    sizes = {"slots": 64, "cache_tokens": 1_000_000}
    rates = ({"prefill": 8000 * each * speed, "decode": 40 * each * speed} for each in (3, 2, 1, 1))
    return [batching(1, **sizes, **each) for each in rates]


SLOW = {"prefill": 1000, "decode": 50}
QUIET = {"tells_cached": False}
AGENTS = Workload("Five agents; engines keep three", agents, [{}, {}])
PROGRAMS = Workload("Two programs; engines keep one", programs, [{"conversations": 1}] * 2)
CHATS = Workload("Short chats; one card four times as fast", chats, [SLOW, {}])
OTHERS = [
    Workload(
        "Five agents; engines keep nothing",
        partial(agents, turns=4, opening=2000),
        [{"conversations": 0}] * 2,
    ),
    Workload("Five agents; engines do not report their cache", agents, [QUIET] * 2, True),
    Workload(
        "Eight agents that pause; engines keep three",
        partial(agents, count=8, turns=6, opening=2000, output=(5, 60), pause=0.5),
        [{}, {}],
    ),
    Workload(
        "Six agents with one system prompt",
        partial(agents, count=6, shared=4000, opening=200, step=100, output=(5, 40)),
        [{}, {}],
        True,
    ),
    Workload(
        "Three programs, three callers; engines keep two",
        partial(programs, count=3, conversations=60, callers=3),
        [{"conversations": 2}] * 2,
    ),
    Workload(
        "Four agents; one card four times as fast",
        partial(agents, count=4, opening=2000),
        [SLOW, {}],
    ),
    Workload(
        "Sixteen agents; equal batching engines",
        partial(agents, count=16, turns=8, step=200, output=(10, 80), pause=0.2),
        [batching(1)] * 2,
        True,
    ),
    Workload(
        "Sixteen agents; unequal batching engines",
        partial(agents, count=16, turns=8, step=200, output=(10, 80), pause=0.2),
        [batching(0.5), batching(1), batching(2)],
    ),
    Workload("Unrelated prompts; equal engines", strangers, [{}, {}]),
    Workload(
        "Unrelated prompts; engines hide their one slot",
        strangers,
        [{"tells_slots": False, **QUIET}] * 2,
        True,
    ),
]
