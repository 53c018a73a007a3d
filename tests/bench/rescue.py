"""Ways to rescue an empty reply, on the real thinker: python -m tests.bench.rescue PROBLEMS

Every reply is kept in .cache/, so a run that was stopped goes on where it was.
"""

import asyncio
import contextlib
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from proxy.chat import rescue
from proxy.relay import follow_ups
from tests.bench.answers import judged, print_results
from tests.bench.paired import gain
from tests.bench.problems import problems
from tests.support.engines import ROOT, thinker_server
from tests.support.lab import Lab
from tests.support.recorder import Recorder

LIMIT, SLOTS = 300, 4
REPLIES = ROOT / ".cache/bench-rescue.jsonl.gz"
DEFAULT = "The default: continue after a closing sentence"


class Way(NamedTuple):
    header: str = "on"
    on_empty: str = "auto"
    patch: object = contextlib.nullcontext


WAYS = {
    DEFAULT: Way(),
    "Continue after only a line break": Way(
        patch=lambda: mock.patch.object(rescue, "CLOSING", "\n")
    ),
    "Ask again with thinking off": Way(
        patch=lambda: mock.patch.object(follow_ups, "thought_to_continue", lambda *_: None)
    ),
    "Copy the reasoning": Way(on_empty="promote"),
    "Thinking off from the start": Way("off"),
}


async def measure(folder, cases):
    """A few problems at a time go through every way, so that their thoughts are still cached."""
    results = {name: [] for name in WAYS}
    async with thinker_server(folder, "-np", SLOTS) as engine, Lab(folder) as lab:
        server = await lab.serve(Recorder(REPLIES, (await lab.client(engine.url)).http))
        proxies = {}
        for on_empty in ("auto", "promote"):
            model = {"reasoning": {"on_empty": on_empty}, "read_ahead": False}
            proxies[on_empty] = await lab.proxy(server, model=model, timeouts={"whole_reply": "2h"})
            proxies[on_empty].http.timeout = None
        for start in range(0, len(cases), SLOTS):
            questions, answers = zip(*cases[start : start + SLOTS], strict=True)
            for name, way in WAYS.items():
                chat, headers = proxies[way.on_empty].chat, {"x-turnout-reasoning": way.header}
                with way.patch():
                    replies = await asyncio.gather(
                        *(
                            chat(each, headers, temperature=0, max_tokens=LIMIT)
                            for each in questions
                        )
                    )
                results[name] += map(judged, replies, answers)
            print(f"{start + len(questions)} of {len(cases)} problems", file=sys.stderr, flush=True)
    return results


def report(results):
    """Whether the default was clean, and within two standard errors of every other way."""
    ours = results[DEFAULT]
    print_results(results, ours)
    gains = (gain(theirs, ours) for theirs in results.values())
    is_beaten = any(more > 2 * error for more, error in gains)
    return not is_beaten and not any(each.is_polluted for each in ours)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        if not report(asyncio.run(measure(Path(scratch), problems(int(sys.argv[1]))))):
            sys.exit("The default was polluted, or another way was better beyond the noise")
