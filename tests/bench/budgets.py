"""Ways to end a thought at its budget, on the real thinker: python -m tests.bench.budgets PROBLEMS

Every reply is kept in .cache/, so a run that was stopped goes on where it was.
"""

import asyncio
import sys
import tempfile
from functools import partial
from itertools import product
from pathlib import Path

from proxy.chat.rescue import CLOSING
from tests.bench.answers import judged, print_results
from tests.bench.paired import gain
from tests.bench.problems import problems
from tests.support.client import assistant, user
from tests.support.engines import ROOT, thinker_server
from tests.support.lab import Lab
from tests.support.recorder import Recorder

BUDGET, LIMIT, SLOTS = 400, 3000, 4
REPLIES = ROOT / ".cache/bench-budgets.jsonl.gz"
OFF, BARE = "Thinking off", "A bare cut"
DEFAULT = "The default: a closing sentence that asks for a full reply"
BRIEF = "A closing sentence that asks for a brief answer"
HANDED_BACK = "The default on a server with no budget: the thought is handed back"
_GOING_ON = {"continue_final_message": "content", "add_generation_prompt": False}
_NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
_TRIMMED = 4  # The client's copy of a thought lacks the white space at its ends.


async def _clients(lab, server):
    timeouts = dict.fromkeys(("first_token", "idle"), "2h")
    unknown = {"a": {"url": server, "engine": "openai"}}
    model = {"reasoning": {"budget": BUDGET}}
    clients = {
        "straight": await lab.client(server.url),
        "llamacpp": await lab.proxy(server, model={"read_ahead": False}, timeouts=timeouts),
        "unknown": await lab.proxy(backends=unknown, model=model, timeouts=timeouts),
    }
    for client in clients.values():
        client.http.timeout = None
    return clients


async def _every_way(clients, question, answer):
    async def ask(client, *more, **fields):
        return await clients[client].chat(
            [user(question), *more], stream=True, temperature=0, max_tokens=LIMIT, **fields
        )

    async def going_on_from(thought, *more, **fields):
        """Returns None if the thought had ended by itself."""
        if (spent := await _tokens_in(clients, thought)) < BUDGET - _TRIMMED:
            return None
        result = judge(await ask("straight", *more, **fields))
        return result._replace(tokens=spent + result.tokens)

    judge = partial(judged, answer=answer, question=question)
    results = {"No limit": judge(await ask("straight"))}
    results[DEFAULT] = judge(await ask("llamacpp", thinking_budget_tokens=BUDGET))
    brief = await ask("straight", thinking_budget_tokens=BUDGET, reasoning_budget_message=CLOSING)
    results[BRIEF] = judge(brief)
    # Going on from that thought gives the text of llama-server's own cut, for fewer tokens.
    thought = brief.reasoning.removesuffix(CLOSING).strip()
    cut = assistant("", reasoning_content=f"\n{thought}")
    results[BARE] = await going_on_from(thought, cut, **_GOING_ON) or results[BRIEF]
    results[HANDED_BACK] = judge(await ask("unknown"))
    return results | {OFF: judge(await ask("straight", **_NO_THINKING))}


async def _tokens_in(clients, text):
    response = await clients["straight"].http.post("/tokenize", json={"content": text})
    return len(response.json()["tokens"])


async def measure(folder, cases):
    results = {}
    flags = ("-np", SLOTS, "-c", 4096 * SLOTS, "--flash-attn", "off")
    async with thinker_server(folder, *flags) as engine, Lab(folder) as lab:
        server = await lab.serve(Recorder(REPLIES, (await lab.client(engine.url)).http))
        clients = await _clients(lab, server)
        waiting = iter(cases)

        async def work():
            for case in waiting:
                results[case] = await _every_way(clients, *case)
                print(f"{len(results)} of {len(cases)} problems", file=sys.stderr, flush=True)

        await asyncio.gather(*(work() for _ in range(SLOTS)))
    return {name: [results[case][name] for case in cases] for name in results[cases[0]]}


def report(results):
    """Whether each default was no worse than thinking off or a bare cut."""
    print_results(results, results[DEFAULT])
    pairs = product((OFF, BARE), (DEFAULT, HANDED_BACK))
    return not any(gain(results[rival], results[ours])[0] > 0 for rival, ours in pairs)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        if not report(asyncio.run(measure(Path(scratch), problems(int(sys.argv[1]))))):
            sys.exit("A default was worse than thinking off or a bare cut")
