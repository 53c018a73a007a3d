"""The real scheduler over timed engines, on a clock that jumps. So each run gives the same."""

import asyncio
import functools
import selectors
import statistics

from proxy.chat.prefixes import prefixes_of
from proxy.config.schema import Config
from proxy.fleet.backend import Backend
from proxy.fleet.catalog import resolve
from proxy.gpus.monitor import GpuMonitor
from proxy.prediction.forecaster import Forecaster
from proxy.prediction.target_stats import Outcome
from proxy.scheduling.claim import Claim, Need
from proxy.scheduling.replicas import ReplicaSlots
from proxy.scheduling.scheduler import Scheduler
from proxy.scheduling.wait import Wait


class _Jumping(selectors.DefaultSelector):
    now = 1000.0

    def select(self, timeout=None):
        assert timeout is not None, "everything waits, and nothing is due"
        self.now += timeout
        return []


def run(coroutine):
    selector = _Jumping()
    loop = asyncio.SelectorEventLoop(selector)
    loop.time = lambda: selector.now
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        return runner.run(coroutine)


def simulated(test):
    """Runs an async test on the jumping clock."""

    @functools.wraps(test)
    def on_that_clock(**arguments):
        run(test(**arguments))

    return on_that_clock


class Router:
    """It stands in for the fleet and the relay."""

    def __init__(self, engines, streamed=False, config=None, models=None, **model):
        self.engines = {f"b{n}": engine for n, engine in enumerate(engines)}
        sections = {
            name: {"url": name, "slots": engine.slots if engine.tells_slots else None}
            for name, engine in self.engines.items()
        }
        models = models or {"sim": {"backends": list(sections), **model}}
        config = Config(backends=sections, models=models, **(config or {}))
        self.backends = {name: Backend(name, each, None) for name, each in config.backends.items()}
        for backend in self.backends.values():
            backend.health.probe_succeeded()
        self.catalog, self.gpus = resolve(config, self.backends), GpuMonitor(list)
        self.now, self.forecaster = asyncio.get_running_loop().time, Forecaster(self.gpus)
        self.scheduler = Scheduler(self, self.forecaster, ReplicaSlots(), self.now)
        self.streamed, self.seconds, self.picks = streamed, [], []

    @property
    def mean(self):
        return statistics.mean(self.seconds)

    def subscribe(self, listener):
        pass

    def claim(self, *rest, model="sim"):
        model, now = self.catalog.models[model], self.now()
        return Claim(self.catalog, model, self.need_on, lambda _: None, Wait(now), now, *rest)

    def need_on(self, target):
        return Need()

    async def ask(self, messages, output, client="me", priority=0, model="sim"):
        """Returns the backend's name."""
        prefixes, arrived = prefixes_of({"messages": messages}, {}), self.now()
        lease = await self.scheduler.acquire(self.claim(client, priority, prefixes, model=model))
        name, began = lease.target.backend.name, self.now()
        self.picks.append(name)
        generation = self.engines[name].start(messages, output)
        await generation.begun.wait()
        first_token = self.now()
        if self.streamed:
            self.scheduler.note_first_token(lease)
        await generation.ended.wait()
        decoding = (self.now() - first_token) * output / max(output - 1, 1) * self.streamed
        cached = generation.cached if self.engines[name].tells_cached else None
        took = self.now() - began
        outcome = Outcome(
            took, True, generation.prompt, cached, output, min(decoding, took) or None
        )
        self.scheduler.release(lease, outcome)
        self.seconds.append(self.now() - arrived)
        return name
