"""A model server for Turnout to start. It takes memory on the cards of a sysfs tree."""

import argparse
import asyncio
import json
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

from starlette.responses import JSONResponse

from proxy.core.tasks import wait_at_most
from proxy.simulator.model import Script
from proxy.simulator.server import SimulatedServer
from tests.support.cards import GIB, Sysfs


def slot_route(options, server, slot, stopping):
    """The first slot holds a token for each request that the server has had, in 1,000 bytes."""

    async def answer(scope, receive, send):
        file = Path(options.cache, server.side_requests[-1].body["filename"])
        if options.slots_fail == "never":
            response = JSONResponse({"error": {"message": "not supported by multimodal"}}, 501)
        elif options.slots_fail == scope["query_string"].decode().removeprefix("action="):
            file.write_bytes(b"half")
            response = JSONResponse({"error": {"message": "no space left"}}, 500)
        elif scope["query_string"] == b"action=save":
            tokens = len(server.requests) if slot == 0 else 0
            file.write_bytes(b"x" * (20 + 1000 * tokens))
            response = JSONResponse({"n_saved": tokens})
        elif options.slots_fail == "crash":
            stopping.set()
            await asyncio.Event().wait()
        else:
            response = JSONResponse({"n_restored": file.stat().st_size // 1000})
        await response(scope, receive, send)

    return answer


async def serve(arguments, environment, pid, say, stopping):
    """Returns its exit status. It runs as a process, or as a task that stands in for one."""
    options = parser.parse_known_args(arguments)[0]
    sysfs, size = Sysfs(Path(environment["TURNOUT_SYSFS"])), int(options.gib * GIB)
    cards = [
        sysfs.card_with(uuid)
        for uuid in environment.get("ROCR_VISIBLE_DEVICES", "").split(",")
        if uuid
    ]
    if options.model:
        options.name = Path(options.model).stem
        size = size or Path(options.model).stat().st_size + options.context * (128 << 10) + (
            300 << 20
        )
        size //= len(cards) or 1
        for card in cards if not options.layers else ():  # the rest stays on the CPU
            size = min(
                size, sysfs.free(card) - (int(environment.get("LLAMA_ARG_FIT_TARGET", 1024)) << 20)
            )
    detached = options.detach and subprocess.Popen(["sleep", "600"], start_new_session=True)
    record = {"name": options.name, "pid": pid, "cards": cards, "note": options.note}
    record["variables"] = {k: v for k, v in environment.items() if "VISIBLE" in k or k == "EXTRA"}
    record |= {"arguments": arguments[1:], "context": options.context, "gib": size / GIB}
    record |= {"detached": detached and detached.pid, "key": environment.get("LLAMA_API_KEY")}
    with (sysfs.root / "starts").open("a") as starts:
        print(json.dumps(record), file=starts)
    if options.spec_type == "draft-dspark":  # Older builds do not know this kind.
        say("error: unknown speculative type")
        return 1
    for card in cards:
        if sysfs.free(card) < size or card == options.fail_on:
            say("cudaMalloc failed: out of memory\nerror loading model\nmain: exiting")
            return 1
    for card in cards:
        sysfs.hold(card, pid, size)
    held = size

    def follow_the_pause():
        paused = (sysfs.root / f"{options.name}.paused").exists()
        server.gate.clear() if paused else server.gate.set()

    def script(body):
        follow_the_pause()  # or a request could slip through before the next look
        return Script(answer=f"I am {options.name}", pause_at=1)

    def on_sleep(asleep):
        nonlocal held
        change = (GIB if asleep else size) - held
        held += change
        for card in cards:
            sysfs.hold(card, pid, change)

    server = SimulatedServer(
        options.engine, script=script, port=options.port, slots=2, loading=True, on_sleep=on_sleep
    )
    if options.context:
        server.slots, server.window = options.slots or 4, options.context // (options.slots or 1)
    server.can_sleep, server.api_key = not options.sleepless, record["key"]
    if (fault := sysfs.root / f"{options.name}.fails").exists():  # for this run of it alone
        server.replaced_routes["/v1/chat/completions"] = JSONResponse(
            {"error": {"code": 500, "message": fault.read_text()}}, 500
        )
        fault.unlink()
    if options.cache:
        assert Path(options.cache).is_dir()
        server.replaced_routes = {
            f"/slots/{n}": slot_route(options, server, n, stopping) for n in (0, 1)
        }
    say(f"{options.name} is loading")
    may_doze = options.engine == "llamacpp"
    async with server.running():
        while not stopping.is_set():  # files steer it
            server.loading = (sysfs.root / f"{options.name}.loading").exists()
            if (
                server.asleep != (dozes := (sysfs.root / f"{options.name}.dozes").exists())
                and may_doze
            ):
                server.asleep = dozes  # as after --sleep-idle-seconds
                on_sleep(dozes)
            follow_the_pause()
            await wait_at_most(0.05, stopping.wait())
        for card in cards:
            sysfs.hold(card, pid, -held)
        await server.stop()
    return 0


async def main():
    stopping = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    say = partial(print, flush=True)
    os._exit(await serve(sys.argv[1:], os.environ, os.getpid(), say, stopping))


parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("name")
parser.add_argument("--port", type=int)
parser.add_argument("--gib", type=float, default=0)
parser.add_argument("--fail-on")
parser.add_argument("--note")
parser.add_argument("--engine", default="llamacpp")
parser.add_argument("--sleepless", action="store_true")
parser.add_argument("--cache")
parser.add_argument("--slots-fail", choices=["save", "restore", "crash", "never"])
parser.add_argument("--detach", action="store_true")
parser.add_argument("-m", dest="model")
parser.add_argument("-c", dest="context", type=int, default=0)
parser.add_argument("-np", dest="slots", type=int)
parser.add_argument("-ngl", dest="layers")
for flag in ("-ctk", "-ctv", "--spec-type"):
    parser.add_argument(flag)
if __name__ == "__main__":
    asyncio.run(main())
