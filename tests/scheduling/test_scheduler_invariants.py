"""Arrivals, cancellations, failures and reloads in any order, against the real scheduler."""

import time
from collections import Counter
from functools import partial

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from proxy.config.schema import BackendSettings, Config
from proxy.fleet.backend import Backend
from proxy.fleet.catalog import resolve
from proxy.fleet.health import State
from proxy.gpus.monitor import GpuMonitor
from proxy.prediction.forecaster import Forecaster
from proxy.scheduling.claim import Claim, Lease, Need, RefusalCause
from proxy.scheduling.replicas import ReplicaSlots
from proxy.scheduling.scheduler import Scheduler
from proxy.scheduling.wait import Wait

POOL = 100
PRIORITIES = {"p": 0, "q": 0, "r": 0, "boss": 1}
MODELS = {"ab": ["a", "b"], "bc": ["b", "c"], "a": ["a"], "c": ["c"]}
names = st.sampled_from("abc")
positions = st.integers(0, 99)


def backend_settings(name, slots=1, enabled=True):
    return BackendSettings(
        url="x", slots=slots, enabled=enabled, context=POOL, shared_context=name == "c"
    )


class Watched(Scheduler):
    """The machine stands in for the fleet, and checks each wait at the moment when it ends."""

    def __init__(self, machine):
        super().__init__(machine, Forecaster(machine.gpus), ReplicaSlots(), time.monotonic)
        self.machine = machine

    def _end_wait(self, waiter, outcome):
        super()._end_wait(waiter, outcome)
        if waiter in self.machine.waiting:
            self.machine.settle(waiter)


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        sections = {name: backend_settings(name, 3 if name == "c" else 1) for name in "abc"}
        self.backends = {name: Backend(name, section, None) for name, section in sections.items()}
        for backend in self.backends.values():
            backend.health.probe_succeeded()
        self.resolve()
        self.gpus = GpuMonitor(list)
        self.scheduler = Watched(self)
        self.waiting, self.leases = [], []
        self.overtaken = Counter()

    def subscribe(self, listener):
        pass

    def resolve(self):
        sections = {name: backend.settings for name, backend in self.backends.items()}
        self.catalog = resolve(Config(backends=sections, models=MODELS), self.backends)

    def claim(self, model, client, need, wait, catalog):
        renewed = partial(self.claim, model, client, need, wait)
        return Claim(
            catalog,
            catalog.models[model],
            lambda _: need,
            renewed,
            wait,
            0,
            client,
            PRIORITIES[client],
        )

    @staticmethod
    def can_use(waiter, backend):
        return backend.name in MODELS[waiter.claim.model.name]

    def settle(self, waiter):
        lease = waiter.outcome
        earlier = self.waiting[: self.waiting.index(waiter)]
        self.waiting.remove(waiter)
        backends = [self.backends[name] for name in MODELS[waiter.claim.model.name]]
        if not isinstance(lease, Lease):
            assert lease.cause is RefusalCause.NO_TARGET
            assert not any(b.enabled and b.health.state is State.UP for b in backends)
            return
        self.leases.append(lease)
        backend = lease.target.backend
        assert backend.enabled and backend.health.state is State.UP
        assert backend.in_flight <= backend.slots
        assert not backend.shares_context or backend.pool.taken <= POOL
        rivals = [other for other in self.waiting if self.can_use(other, backend)]
        assert all(other.claim.priority <= waiter.claim.priority for other in rivals)
        assert not any(
            other in earlier and other.claim.client == waiter.claim.client for other in rivals
        )
        # Nobody starves: a client waiting for this backend sees each other client there once.
        for client in {
            other.claim.client for other in rivals if other.claim.priority == waiter.claim.priority
        }:
            if client != waiter.claim.client:
                oldest = next(other for other in rivals if other.claim.client == client)
                self.overtaken[oldest, backend, waiter.claim.client] += 1
                assert self.overtaken[oldest, backend, waiter.claim.client] == 1

    @rule(
        arrivals=st.lists(
            st.tuples(
                st.sampled_from(list(MODELS)),
                st.sampled_from(list(PRIORITIES)),
                st.sampled_from([10, 30, 90]),
            ),
            max_size=4,
        )
    )
    def arrive(self, arrivals):
        for model, client, tokens in arrivals:
            claim = self.claim(model, client, Need(tokens=tokens), Wait(0), self.catalog)
            self.waiting.append(waiter := self.scheduler._submit(claim))
            if waiter.outcome:
                self.settle(waiter)

    @precondition(lambda self: self.leases)
    @rule(position=positions)
    def finish(self, position):
        self.scheduler.release(self.leases.pop(position % len(self.leases)))

    @precondition(lambda self: self.waiting)
    @rule(position=positions)
    def cancel(self, position):
        self.scheduler._withdraw(self.waiting.pop(position % len(self.waiting)))

    @rule(name=names, up=st.booleans())
    def fail_or_recover(self, name, up):
        health = self.backends[name].health
        health.probe_succeeded() if up else health.unreachable("gone")
        self.scheduler.backends_changed([self.backends[name]])

    @rule(changes=st.dictionaries(names, st.tuples(st.integers(1, 3), st.booleans())))
    def reload(self, changes):
        for name, (slots, enabled) in changes.items():
            self.backends[name].configure(name, backend_settings(name, slots, enabled))
        self.resolve()
        self.scheduler.backends_changed(list(self.backends.values()))

    @invariant()
    def the_counts_agree(self):
        assert self.scheduler.queued == len(self.waiting)
        for backend in self.backends.values():
            held = [lease for lease in self.leases if lease.target.backend is backend]
            assert (backend.in_flight, backend.pool.taken) == (
                len(held),
                sum(x.tokens for x in held),
            )

    @invariant()
    def no_slot_idles_while_someone_could_use_it(self):
        for backend in self.backends.values():
            usable = backend.enabled and backend.health.state is State.UP and backend.has_free_slot
            rivals = [waiter for waiter in self.waiting if self.can_use(waiter, backend)]
            if usable and rivals:
                needs = max(waiter.claim.need_on(None).tokens for waiter in rivals)
                assert backend.shares_context and backend.pool.taken + needs > POOL

    def teardown(self):
        while self.leases:
            self.finish(0)
        assert not self.waiting
        self.the_counts_agree()


TestScheduler = Machine.TestCase
TestScheduler.settings = settings(max_examples=2 * settings().max_examples, stateful_step_count=40)
