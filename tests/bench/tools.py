"""Tool calls of the real thinker, with thinking off: python -m tests.bench.tools CASES RELEASE

Every reply is kept in .cache/, so equal requests share one, and a run that was stopped goes on
where it was.
"""

import asyncio
import contextlib
import json
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from jsonschema import Draft202012Validator

from tests.bench import bfcl
from tests.bench.paired import gain, print_table
from tests.support.engines import (
    ROOT,
    clean_environment,
    installed,
    thinker_server,
    until_answers,
)
from tests.support.isolation import enter_loopback_only
from tests.support.lab import Lab, config_text
from tests.support.processes import Program, free_port
from tests.support.recorder import Recorder

LIMIT, SLOTS = 400, 4
REPLIES = ROOT / ".cache/bench-tools.jsonl.gz"
RESULTS = ROOT / ".cache/bench-tools.json"
STRAIGHT, FORGE, RELEASE, OURS = "Straight", "forge", f"Turnout {sys.argv[2]}", "Turnout"
# Turnout sends both switches, so with both here the first requests are the same.
THINKING_OFF = {"enable_thinking": False, "thinking": False}


class Result(NamedTuple):
    case: str
    wants_a_call: bool
    is_right: bool
    calls: int
    valid_calls: int
    requests: int
    repaired: str
    message: dict


@contextlib.asynccontextmanager
async def _program(folder, name, command, port):
    home = folder / str(port)
    home.mkdir()
    with Program(command, folder / f"{name}.log", clean_environment(home), home) as program:
        await until_answers(program, f"http://127.0.0.1:{port}/v1/models")
        yield f"http://127.0.0.1:{port}"


def _forge(folder, server):
    command = [installed("peer-forge/bin/python"), "-m", "forge.proxy", "--no-serialize"]
    command += ["--backend-url", server.url, "--backend-timeout", 7200]
    return _program(folder, "forge", [*command, "--port", port := free_port()], port)


def _turnout(folder, server, python):
    config = folder / f"routes-{(port := free_port())}.yaml"
    settings = {"backends": {"a": server}, "timeouts": {"whole_reply": "2h"}, "state": "off"}
    if python == sys.executable:  # It would only add requests that nobody waits for.
        settings["model_defaults"] = {"read_ahead": False}
    config.write_text(config_text(settings))
    command = [python, "-m", "proxy", "serve", "--config", config, "--listen", f"127.0.0.1:{port}"]
    return _program(folder, config.stem, command, port)


def _calls_in(message):
    calls = []
    for function in (each["function"] for each in message.get("tool_calls") or ()):
        try:
            calls.append((function["name"], json.loads(function["arguments"])))
        except ValueError:
            calls.append((function["name"], None))
    return calls


def judged(case, reply, requests):
    """An error counts as a reply with no call."""
    (message,) = reply.messages() if reply.status == 200 else [{"error": reply.response.text}]
    calls = _calls_in(message)
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in case.tools}
    valid = sum(
        name in schemas and Draft202012Validator(schemas[name]).is_valid(arguments)
        for name, arguments in calls
    )
    asked = sum(each["messages"][0] == case.messages[0] for each in requests)
    repaired = reply.headers.get("x-turnout-repaired", "")
    wants = case.answers is not None
    return Result(
        case.id, wants, case.is_met_by(calls), len(calls), valid, asked, repaired, message
    )


async def measure(folder, cases):
    """Each case goes through every way in turn, so that its prompt is still cached."""
    flags = ("-np", SLOTS, "-c", 4096 * SLOTS)
    async with thinker_server(folder, *flags) as engine, Lab(folder) as lab:
        http = (await lab.client(engine.url)).http
        recorder = Recorder(REPLIES, http)
        server = await lab.serve(recorder)
        released = installed(f"release-{sys.argv[2]}/bin/python")
        urls = {
            STRAIGHT: server.url,
            FORGE: await lab.enter(_forge(folder, server)),
            RELEASE: await lab.enter(_turnout(folder, server, released)),
            OURS: await lab.enter(_turnout(folder, server, sys.executable)),
        }
        clients = {name: await lab.client(url) for name, url in urls.items()}
        results = {name: {} for name in clients}
        waiting = iter(cases)

        async def work():
            for case in waiting:
                for name, client in clients.items():
                    client.http.timeout = None
                    before = len(recorder.requests)
                    reply = await client.chat(
                        case.messages,
                        tools=case.tools,
                        temperature=0,
                        max_tokens=LIMIT,
                        chat_template_kwargs=THINKING_OFF,
                    )
                    results[name][case.id] = judged(case, reply, recorder.requests[before:])
                RESULTS.write_text(json.dumps(results))
                print(f"{len(results[OURS])} of {len(cases)} cases", file=sys.stderr, flush=True)

        await asyncio.gather(*(work() for _ in range(SLOTS)))
    return {name: [each[case.id] for case in cases] for name, each in results.items()}


def _right(results, *, wants_a_call):
    chosen = [each for each in results if each.wants_a_call is wants_a_call]
    return sum(each.is_right for each in chosen), len(chosen)


def _valid(results):
    return sum(each.valid_calls for each in results), sum(each.calls for each in results)


def report(results):
    """Returns the targets that were missed."""
    ours = results[OURS]
    titles = ("Way", "Right", "Against Turnout", "Right where a call is wanted")
    titles += ("Right where none is", "Valid calls", "Requests")
    rows = []
    for name, theirs in results.items():
        shares = [_right(theirs, wants_a_call=each) for each in (True, False)] + [_valid(theirs)]
        right = f"{sum(each.is_right for each in theirs)} of {len(theirs)}"
        against = "" if theirs is ours else "{:+} ± {:.1f}".format(*gain(theirs, ours))
        requests = sum(each.requests for each in theirs)
        rows.append((name, right, against, *("{} of {}".format(*s) for s in shares), requests))
    print_table(titles, rows)
    valid, calls = _valid(ours)
    spoilt = [
        our.case
        for name in (STRAIGHT, RELEASE)
        for their, our in zip(results[name], ours, strict=True)
        if their.wants_a_call and their.is_right and not our.is_right
    ]
    is_as_quiet = _right(ours, wants_a_call=False) >= _right(results[RELEASE], wants_a_call=False)
    targets = {
        "99% of calls are valid": valid >= 0.99 * calls > 0,
        f"no right call becomes wrong ({', '.join(spoilt)})": not spoilt,
        "the cases that want no call are no worse than in the release": is_as_quiet,
        "no other way is more often right": all(gain(r, ours)[0] <= 0 for r in results.values()),
    }
    return [target for target, is_met in targets.items() if not is_met]


if __name__ == "__main__":
    enter_loopback_only()
    with tempfile.TemporaryDirectory() as scratch:
        missed = report(asyncio.run(measure(Path(scratch), bfcl.cases(int(sys.argv[1])))))
    sys.exit(f"Missed: {'; '.join(missed)}" if missed else 0)
