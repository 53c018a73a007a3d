"""Ways to rescue an empty reply, on the real thinker: python -m tests.bench.rescue PROBLEMS

Every reply is kept in .cache/, so a run that was stopped goes on where it was.
"""

import asyncio
import contextlib
import re
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from proxy.chat import rescue
from proxy.relay import steps
from tests.bench.problems import problems
from tests.support.engines import ROOT, thinker_server
from tests.support.lab import Lab
from tests.support.recorder import Recorder
from tests.support.thinker import is_polluted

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
        patch=lambda: mock.patch.object(steps, "thought_to_continue", lambda *_: None)
    ),
    "Copy the reasoning": Way(on_empty="promote"),
    "Thinking off from the start": Way("off"),
}


class Result(NamedTuple):
    is_right: bool
    is_polluted: bool
    is_empty: bool
    is_cut: bool
    tokens: int


def final_number(text):
    """The one that the answer marks as its result, or else its last."""
    text = re.sub(r"(?<=\d),(?=\d{3})", "", text)
    marked = re.findall(r"(?:boxed\{|Answer\W)[^\d]{0,120}(\d+(?:\.\d+)?)", text)
    return float((marked or re.findall(r"\d+(?:\.\d+)?", text) or ["nan"])[-1])


def judged(reply, answer):
    assert reply.status == 200, reply.error
    text = reply.content
    return Result(
        final_number(text) == answer,
        is_polluted(text),
        not text.strip(),
        reply.finish == "length",
        reply.usage["completion_tokens"],
    )


async def measure(folder, cases):
    """A few problems at a time go through every way, so that their thoughts are still cached."""
    results = {name: [] for name in WAYS}
    async with thinker_server(folder, "-np", SLOTS) as engine, Lab(folder) as lab:
        server = await lab.serve(Recorder(REPLIES, (await lab.client(engine.url)).http))
        proxies = {}
        for on_empty in ("auto", "promote"):
            model = {"reasoning": {"on_empty": on_empty}}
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


def gain(theirs, ours):
    """How many more they got right, and the standard error of that."""
    gains = [b.is_right - a.is_right for a, b in zip(ours, theirs, strict=True)]
    return sum(gains), statistics.stdev(gains) * len(gains) ** 0.5


def report(results):
    """Whether the default was clean, and within two standard errors of every other way."""
    titles = ("Way", "Right", "Against the default", "Polluted", "Empty", "Cut", "Output tokens")
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    ours = results[DEFAULT]
    for name, theirs in results.items():
        right, polluted, empty, cut, tokens = map(sum, zip(*theirs, strict=True))
        against = "" if theirs is ours else "{:+} ± {:.1f}".format(*gain(theirs, ours))
        cells = (name, f"{right} of {len(theirs)}", against, polluted, empty, cut)
        print(f"| {' | '.join(map(str, cells))} | {tokens / len(theirs):.0f} |")
    gains = (gain(theirs, ours) for theirs in results.values())
    is_beaten = any(more > 2 * error for more, error in gains)
    return not is_beaten and not any(each.is_polluted for each in ours)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        if not report(asyncio.run(measure(Path(scratch), problems(int(sys.argv[1]))))):
            sys.exit("The default was polluted, or another way was better beyond the noise")
