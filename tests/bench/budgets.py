"""Ways to end a thought at its budget, on the real thinker: python -m tests.bench.budgets PROBLEMS

Every reply is kept in .cache/, so a run that was stopped goes on where it was.
"""

import asyncio
import sys
import tempfile
from pathlib import Path

from tests.bench.answers import judged, print_results
from tests.bench.paired import gain
from tests.bench.problems import problems
from tests.support.engines import ROOT, thinker_server
from tests.support.lab import Lab
from tests.support.recorder import Recorder

BUDGET, LIMIT, SLOTS = 400, 3000, 4
REPLIES = ROOT / ".cache/bench-budgets.jsonl.gz"
OFF, BARE = "Thinking off", "A bare cut, by llama-server alone"
DEFAULT = "The default: a closing sentence"
WITH_BUDGET = {"thinking_budget_tokens": BUDGET}
# Each way is a client, and the fields of its requests. The second shares the first's thought.
WAYS = {
    "No limit": ("straight", {}),
    "The default on a server with no budget: the thought is handed back": ("unknown", {}),
    DEFAULT: ("llamacpp", WITH_BUDGET),
    BARE: ("straight", WITH_BUDGET),
    "A cut after only a line break": ("straight", WITH_BUDGET | {"reasoning_budget_message": "\n"}),
    OFF: ("straight", {"chat_template_kwargs": {"enable_thinking": False}}),
}


async def _clients(lab, server):
    timeouts = dict.fromkeys(("first_token", "idle"), "2h")
    unknown = {"a": {"url": server, "engine": "openai"}}
    model = {"reasoning": {"budget": BUDGET}}
    clients = {
        "straight": await lab.client(server.url),
        "llamacpp": await lab.proxy(server, timeouts=timeouts),
        "unknown": await lab.proxy(backends=unknown, model=model, timeouts=timeouts),
    }
    for client in clients.values():
        client.http.timeout = None
    return clients


async def measure(folder, cases):
    results = {name: {} for name in WAYS}
    flags = ("-np", SLOTS, "-c", 4096 * SLOTS)
    async with thinker_server(folder, *flags) as engine, Lab(folder) as lab:
        server = await lab.serve(Recorder(REPLIES, (await lab.client(engine.url)).http))
        clients = await _clients(lab, server)
        waiting = iter(cases)

        async def work():
            for question, answer in waiting:
                for name, (client, fields) in WAYS.items():
                    reply = await clients[client].chat(
                        question, stream=True, temperature=0, max_tokens=LIMIT, **fields
                    )
                    results[name][question] = judged(reply, answer)
                print(f"{len(results[OFF])} of {len(cases)} problems", file=sys.stderr, flush=True)

        await asyncio.gather(*(work() for _ in range(SLOTS)))
    return {name: [each[question] for question, _ in cases] for name, each in results.items()}


def report(results):
    """Whether the default was clean, and no worse than thinking off or a bare cut."""
    ours = results[DEFAULT]
    print_results(results, ours)
    is_beaten = any(gain(results[name], ours)[0] > 0 for name in (OFF, BARE))
    return not is_beaten and not any(each.is_polluted for each in ours)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        if not report(asyncio.run(measure(Path(scratch), problems(int(sys.argv[1]))))):
            sys.exit("The default was polluted, or worse than thinking off or a bare cut")
