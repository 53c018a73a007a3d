"""Mixed traffic through `turnout serve` while clients leave, backends die and the config changes.

python -m tests.soak.long_day [REQUESTS]
"""

import asyncio
import contextlib
import random
import re
import signal
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import uvloop

from tests.bench.proxies import Running
from tests.soak.traffic import TOLD_ALL, WINDOW, Traffic, script
from tests.support.engines import ROOT
from tests.support.lab import Lab, config_text
from tests.support.processes import serving
from tests.support.waiting import until

CALLERS = 32
LONGEST_RUN = 7200
OBSERVED = [sys.executable, "-m", "tests.soak.observed"]


@dataclass
class Report:
    outcomes: Counter = field(default_factory=Counter)
    reloads: int = 0
    kills: int = 0
    at_rest: list = field(default_factory=list)  # tasks and descriptors, before and after
    megabytes: list = field(default_factory=list)  # after each fifth
    usage: dict = field(default_factory=dict)  # by end user: as told, and as counted


def _tasks_in(log, seen):
    with log.open("rb") as file:
        file.seek(seen)
        return re.search(rb"tasks=(\d+)", file.read())


class Day:
    def __init__(self, lab, steady, shaky):
        self.lab, self.steady, self.shaky = lab, steady, shaky
        self.chance, self.report = random.Random(1), Report()
        self.ended = asyncio.Event()

    def save(self, *, calm=False):
        """`steady` always has a backend, though perhaps none that it had a moment ago."""
        chance, backends = self.chance, {}
        kept = chance.choice(self.steady)
        for number, server in enumerate(self.steady):
            name = f"steady-{number}" + ("" if calm else chance.choice(("", "", "-renamed")))
            enabled = calm or server is kept or chance.random() < 0.5
            backends[name] = {
                "url": server,
                "enabled": enabled,
                "slots": chance.randint(2, 6),
                "context": WINDOW,
            }
        models = {
            "steady": {
                "backends": list(backends),
                "strategy": chance.choice(("balanced", "ordered")),
            },
            "shaky": {
                "backends": ["shaky-0", "shaky-1"],
                "reasoning": chance.choice(("hide", "separate")),
            },
        }
        backends |= {f"shaky-{number}": server for number, server in enumerate(self.shaky)}
        config = {"backends": backends, "models": models, "poll": "200ms", "heartbeat": "100ms"}
        limits = {"requests": "1M/min", "tokens": ["1B/hour", "9B/month"]}
        config |= {"state": "state", "clients": {"anonymous": {"limits": limits}}}
        # So that both stores are full, and turning over, by the end of the warm-up.
        text = config_text(config | {"limits": {"stored_responses": "256KiB", "records": "4MiB"}})
        draft = self.lab.folder / "draft"
        draft.write_text(text if calm or chance.random() < 0.9 else text[: len(text) // 2])
        draft.replace(self.lab.folder / "routes.yaml")

    async def ends_within(self, seconds):
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.ended.wait(), seconds)
        return self.ended.is_set()

    async def keep_reloading(self, program):
        while not await self.ends_within(self.chance.random() * 0.5):
            self.save()
            program.process.send_signal(signal.SIGHUP)
            self.report.reloads += 1

    async def keep_killing(self):
        async def restart(server):
            uptime = 1
            while not await self.ends_within(uptime):
                await server.stop()
                self.report.kills += 1
                await asyncio.sleep(self.chance.random() * 0.5)
                await server.start()
                uptime = 1 + self.chance.random() * 8

        await asyncio.gather(*map(restart, self.shaky))

    async def at_rest(self, program, client):
        """The fewest tasks and descriptors seen over a while: probes come and go."""
        await client.until_metric("backend_up", 5)
        await client.until_metric("requests_in_flight", 0)
        assert await client.metric("queue_depth") == 0
        tasks, descriptors = [], []
        for _ in range(10):
            seen = program.log.stat().st_size
            program.process.send_signal(signal.SIGUSR1)
            found = await until(lambda seen=seen: _tasks_in(program.log, seen))
            tasks.append(int(found[1]))
            descriptors.append(len(list(Path(f"/proc/{program.process.pid}/fd").iterdir())))
            await asyncio.sleep(0.05)
        return min(tasks), min(descriptors)

    async def work(self, url, proxy, requests):
        traffic, marks = Traffic(url, self.chance), iter(range(requests))

        async def caller():
            for mark in marks:
                self.report.outcomes[outcome := await traffic.one(mark)] += 1
                if outcome == "failed properly":  # or outages would be most of the day
                    await asyncio.sleep(0.1)
                if (mark + 1) % (requests // 5) == 0:
                    self.report.megabytes.append(proxy.megabytes())

        await asyncio.gather(*(caller() for _ in range(CALLERS)))
        traffic.close()
        return traffic.told

    async def check_usage(self, client, told):
        """A caller that left, or whose reply broke off, used tokens that it was never told of."""
        for row in (await client.usage(by="user"))["rows"]:
            counted = {name: row[name] for name in told[row["user"]]}
            self.report.usage[row["user"]] = (dict(told[row["user"]]), counted)
            assert Counter(counted) >= told[row["user"]], self.report.usage
        assert self.report.usage[TOLD_ALL][1] == told[TOLD_ALL], self.report.usage
        assert await client.metric("records_dropped_total") == 0


async def long_day(lab, requests):
    settings = {"script": script, "window": WINDOW, "slots": 8}
    steady = [await lab.server(engine, **settings) for engine in ("llamacpp", "vllm", "sglang")]
    shaky = [await lab.server(**settings) for _ in range(2)]
    day = Day(lab, steady, shaky)
    day.save(calm=True)
    environment = {"PYTHONPATH": str(ROOT)}
    async with serving(lab.folder, command=OBSERVED, env=environment) as (program, url):
        client = await lab.client(url)
        before = await day.at_rest(program, client)
        mischief = asyncio.gather(day.keep_reloading(program), day.keep_killing())
        try:
            async with asyncio.timeout(LONGEST_RUN):
                told = await day.work(url, Running(program.process.pid, 0, 0), requests)
        finally:
            day.ended.set()
            await mischief
        day.save(calm=True)
        program.process.send_signal(signal.SIGHUP)

        async def is_as_before():
            day.report.at_rest = [before, await day.at_rest(program, client)]
            return all(now <= then for then, now in zip(*day.report.at_rest, strict=True))

        await until(is_as_before, 40)
        await day.check_usage(client, told)
        assert "Traceback" not in program.output, program.output.partition("Traceback")[2][:3000]
    return day.report


async def main(folder, requests):
    async with Lab(folder) as lab:
        report = await long_day(lab, requests)
    warm, *_, last = report.megabytes
    print(f"{requests:,} requests: {dict(report.outcomes)}")
    print(f"{report.reloads} reloads, {report.kills} kills")
    print("tasks and descriptors: {} before, {} after".format(*report.at_rest))
    for end_user, (told, counted) in report.usage.items():
        print(f"{end_user}: told {told}, counted {counted}")
    sizes = ", ".join(f"{each:.1f}" for each in report.megabytes)
    print(f"memory after each fifth: {sizes} MB ({last / warm - 1:+.1%})")
    assert last < warm * 1.1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        uvloop.run(main(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else 50_000))
