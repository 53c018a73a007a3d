import asyncio

import pytest

from proxy.fleet.health import Health, State
from proxy.fleet.prober import Prober
from proxy.simulator.model import Script
from tests.support.client import words
from tests.support.waiting import until
from tests.support.wire import HANG, Recording, failing, raw


def healthy():
    health = Health()
    health.probe_succeeded()
    return health


def test_only_failures_in_a_row_eject():
    health = healthy()
    for succeeded in (False, False, True, False, False):
        health.request_succeeded() if succeeded else health.request_failed("x")
    assert health.state is State.UP
    health.request_failed("x")
    assert health.state is State.DOWN


def test_a_backend_that_passes_probes_but_fails_requests_is_left_alone_for_longer_each_time():
    health, pauses = healthy(), []
    for _ in range(5):
        for _ in range(3):
            health.request_failed("x")
        pauses.append(health.pause_before_probe(2))
        health.probe_succeeded()
        assert (health.state, health.pause_before_probe(2)) == (State.UP, 2)
    assert pauses == [4, 8, 16, 30, 30]


@pytest.mark.parametrize(("busy", "state"), [(True, State.UP), (False, State.DOWN)])
def test_slow_probes_count_only_against_an_idle_backend(busy, state):
    health = healthy()
    for _ in range(3):
        health.probe_was_slow(busy=busy)
    assert health.state is state


async def test_a_busy_backend_whose_probes_hang_stays_routable(lab):
    server, proxy = await lab.pair(script=Script(pause_at=1))
    async with proxy.open_stream() as running:
        server.replaced_routes["/v1/models"] = raw(HANG)
        for _ in range(4):
            await Prober(proxy.backend()).probe(timeout=0.02)
        server.gate.set()
        assert (await proxy.chat()).status == 200
        await running.aread()


@pytest.mark.parametrize("known_wording", [True, False])
async def test_a_clients_own_mistake_never_ejects_and_its_message_arrives(lab, known_wording):
    a, b = await lab.server(), await lab.server()
    proxy = await lab.proxy(a, b, poll="1h")
    recorded = Recording("llamacpp/error_image_unsupported").app()
    for server in (a, b):
        server.next_replies.extend([recorded if known_wording else failing(500, "odd image")] * 8)
    for _ in range(8):
        reply = await proxy.chat()
        assert reply.status == (400 if known_wording else 502)
        assert "image" in reply.error["message"]
    assert await proxy.metric("backend_up") == 2


async def test_a_backend_that_fails_what_others_serve_is_ejected_and_returns(lab, caplog):
    a, b = await lab.server(), await lab.server()
    proxy = await lab.proxy(a, b, model={"strategy": "ordered"})
    a.next_replies.extend([failing(500, "CUDA error")] * 3)
    assert [(await proxy.chat()).backend for _ in range(3)] == ["b"] * 3
    assert "is down: 3 requests in a row failed (HTTP 500)" in caplog.text
    await proxy.until_metric("backend_up", 1, backend="a")
    assert (await proxy.chat()).backend == "a"


async def test_a_request_waits_for_a_backend_that_is_loading(lab):
    server, proxy = await lab.pair(loading=True, model={})
    waiting = asyncio.create_task(proxy.chat())
    await proxy.until_queued(1)
    server.loading = False
    assert (await waiting).content == "Paris."


async def test_neither_probes_nor_counting_wake_a_server_that_is_not_picked(lab):
    sleeper = await lab.server(asleep=True, models=["big"], window=1000)
    awake = await lab.server(window=1000)
    proxy = await lab.proxy(sleeper, awake, model={"strategy": "ordered"})
    assert (await proxy.chat(words(500))).backend == "b"
    await until(lambda: len(sleeper.side_requests) > 10)
    assert sleeper.asleep
    assert await proxy.metric("backend_up") == 2

    await awake.stop()
    assert (await proxy.chat(words(500))).backend == "a"
    assert sleeper.requests[-1].body["max_tokens"] == 1000 - 505


async def test_timeouts_do_not_eject_a_backend_whose_other_replies_flow(lab):
    def script(body):
        flowing = Script(answer=words(3000), seconds_per_token=0.01)
        return flowing if "flow" in str(body) else Script(pause_at=0)

    config = {"timeouts": {"first_token": "1s"}, "poll": "1h"}
    _, proxy = await lab.pair(script=script, config=config)
    async with proxy.open_stream("flow"):
        replies = await asyncio.gather(*(proxy.chat(stream=True) for _ in range(3)))
        assert [reply.status for reply in replies] == [504] * 3
        assert proxy.backend().state is State.UP


async def test_what_only_another_engine_can_do_ejects_nobody(lab):
    a, b = await lab.server(), await lab.server("vllm")
    proxy = await lab.proxy(a, b, model={"strategy": "ordered"}, poll="1h")
    for _ in range(3):
        a.next_replies.append(failing(500, "tools param requires --jinja flag"))
        assert (await proxy.chat()).backend == "b"
    assert proxy.backend().state is State.UP


def test_a_burst_of_refused_requests_does_not_delay_the_next_probe():
    health = Health()
    health.probe_succeeded()
    for _ in range(20):
        health.request_was_refused("connection refused")
    assert (health.state, health.pause_before_probe(2)) == (State.DOWN, 2)
