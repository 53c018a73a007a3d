"""Three Turnouts on a network of their own, with real llama-servers behind two of them."""

import asyncio
import contextlib
import os
import shlex
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

from tests.support.cards import Sysfs
from tests.support.client import bearer
from tests.support.engines import RECENT, ROOT, llama_command
from tests.support.isolation import on_loopback_only
from tests.support.lab import config_text
from tests.support.processes import TURNOUT, Program, serving
from tests.support.sleeper import MAC
from tests.support.waiting import until

KEY, ADMIN_KEY = "the-front-key", "the-admin-key"


def ip(words, *before):
    subprocess.run([*before, "ip", *words.split()], check=True)


class Machine:
    """A network namespace with a cable to the house's switch, one card and one model."""

    def __init__(self, stack, folder, name, address):
        self._stack, self.name, self.address = stack, name, address
        self.folder, self.url = folder / name, f"http://{address}:4000"
        self.folder.mkdir()
        Sysfs(self.folder / "sys").add("card1", "0000:04:00.0", "1a2b3c4d5e6f7081")
        command = llama_command("{port}", "-c", 4096, "-np", 2, build=RECENT)
        config = {
            "listen": "0.0.0.0:4000",
            "gpus": {"card": "04:00.0"},
            "backends": {"sim": {"command": list(map(str, command)), "place_on": "card"}},
            "clients": {"front": KEY},
            "admin_key": ADMIN_KEY,
            "poll": "1s",
        }
        (self.folder / "routes.yaml").write_text(config_text(config))

    async def plug_in(self):
        holder = self._run("holder", "unshare", "-n", "sh", "-c", "echo made; exec sleep 800")
        await holder.says("made")
        self._inside = ("nsenter", "-n", "-t", str(holder.process.pid))
        ip(f"link add name {self.name} type veth peer name cable netns {holder.process.pid}")
        ip(f"link set {self.name} master switch up")
        for link in ("lo", "cable"):
            ip(f"link set {link} up", *self._inside)
        # Its card must hear a broadcast while it has no address.
        for link in ("all", "cable"):
            allow = f"echo 0 > /proc/sys/net/ipv4/conf/{link}/rp_filter"
            subprocess.run([*self._inside, "sh", "-c", allow], check=True)

    def _run(self, log, *command):
        variables = {"TURNOUT_SYSFS": self.folder / "sys", "PYTHONPATH": ROOT}
        variables["XDG_STATE_HOME"] = self.folder
        environment = os.environ | {name: str(each) for name, each in variables.items()}
        program = Program(command, self.folder / f"{log}.log", environment, self.folder)
        return self._stack.enter_context(program)

    def boot(self, *before):
        script = f"ip addr add {self.address}/24 dev cable && exec {shlex.join(TURNOUT)} serve"
        self.turnout = self._run("turnout", *self._inside, *before, "sh", "-c", script)
        return self.turnout

    def lose_power(self):
        """Nobody is told, as no connection is closed."""
        ip(f"link set {self.name} nomaster")
        os.kill(self.turnout.process.pid, signal.SIGKILL)


@on_loopback_only
async def test_no_request_fails_while_one_machine_goes_and_another_is_woken(lab):
    ip("link add name switch type bridge")
    ip("addr add 10.77.0.1/24 dev switch")
    ip("link set switch up")
    ip("route add default dev switch")
    with contextlib.ExitStack() as stack:
        attic = Machine(stack, lab.folder, "attic", "10.77.0.2")
        pc = Machine(stack, lab.folder, "pc", "10.77.0.3")
        for each in (attic, pc):
            await each.plug_in()
        await pc.boot(sys.executable, "-m", "tests.support.sleeper").says("asleep")
        await attic.boot().says("serving at")
        backends = {
            "attic": {"url": attic.url, "api_key": KEY, "admin_key": ADMIN_KEY},
            "pc": {"url": pc.url, "api_key": KEY, "wake": MAC},
        }
        config = {"backends": backends, "models": {"sim": ["attic", "pc"]}, "poll": "1s"}
        Path(lab.folder, "routes.yaml").write_text(config_text(config))
        async with serving(lab.folder) as (_, url):
            await live_through_it(await lab.client(url), await lab.client(attic.url), attic, pc)


async def cut_the_power_in_mid_reply(front, attic):
    for number in range(50):
        async with front.open_stream(
            f"Count from {number}.", max_tokens=80, ignore_eos=True
        ) as reply:
            if reply.headers["x-turnout-backend"] != "attic":
                continue
            lines = (line async for line in reply.aiter_lines() if line)
            await anext(lines)
            attic.lose_power()
            *_, usage, done = [line async for line in lines]
            assert ('"usage"' in usage, done) == (True, "data: [DONE]")
            record = await front.http.get(f"/admin/requests/{reply.headers['x-request-id']}")
            steps = [(each["step"], each["backend"]) for each in record.json()["attempts"]]
            assert steps[:2] == [("begin", "attic"), ("resume", "pc")]
            return
    raise AssertionError("no reply came from the attic")


async def live_through_it(front, at_the_attic, attic, pc):
    served, failures = Counter(), []

    def switch(verb):
        return at_the_attic.http.post(f"/admin/gpus/card/{verb}", headers=bearer(ADMIN_KEY))

    async def keep_asking(stream):
        while True:
            prompt = f"Tell a story about the number {served.total()}."
            reply = await front.chat(prompt, stream=stream, max_tokens=24)
            if reply.status != 200 or reply.error or not reply.finish:
                failures.append(reply.response.text)
            served[reply.backend] += 1

    async def until_served(name, more):
        wanted = served[name] + more
        await until(lambda: failures or served[name] >= wanted, 120)
        assert failures == []

    async with asyncio.TaskGroup() as tasks:
        callers = [tasks.create_task(keep_asking(stream)) for stream in (True, False)]
        await until_served("attic", 6)
        assert (set(served), pc.turnout.output) == ({"attic"}, "asleep\n")

        assert (await switch("disable")).status_code == 200
        await until_served("pc", 6)
        assert await front.metric("backend_starts_total", backend="pc", result="ok") == 1
        assert await front.metric("machine_model_loaded", backend="attic") == 0

        await switch("enable")
        await front.admin("models/sim/load", backend="attic")
        callers += [tasks.create_task(keep_asking(stream)) for stream in (True, True, False)]
        await until_served("attic", 4)
        await cut_the_power_in_mid_reply(front, attic)
        assert await front.metric("backend_up", backend="attic") == 0
        await front.until_metric("requests_in_flight", 0, backend="attic")
        await until_served("pc", 12)
        for each in callers:
            each.cancel()
    assert await front.metric("requests_total", outcome="ok") >= served.total()
