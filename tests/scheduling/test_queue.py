import asyncio
from collections import Counter

import pytest

from proxy.scheduling import balancer
from proxy.simulator.model import Script
from tests.support.client import assistant, user, words
from tests.support.waiting import until

HELD = Script(pause_at=0)


async def line_up(proxy, server, *requests):
    """Fill the only slot, then queue these in order."""
    tasks = [asyncio.create_task(proxy.chat("first", {"x-api-key": "x"}))]
    await until(lambda: server.active)
    for key, prompt in requests:
        tasks.append(asyncio.create_task(proxy.chat(prompt, {"x-api-key": key})))
        await proxy.until_queued(len(tasks) - 1)
    return tasks


async def test_no_backend_gets_more_than_its_slots(lab):
    script = Script(seconds_per_token=0.005)
    a, b = await lab.server(script=script, slots=2), await lab.server("vllm", script)
    proxy = await lab.proxy(backends={"a": a, "b": {"url": b, "slots": 1}})
    replies = await asyncio.gather(*(proxy.chat(stream=n % 2 == 0) for n in range(30)))
    assert {reply.content for reply in replies} == {"Paris."}
    assert (a.most_active, b.most_active) == (2, 1)


async def test_priority_goes_first_and_equal_clients_take_turns(lab):
    clients = {"x": "x", "y": "y", "z": "z", "boss": {"api_key": "boss", "priority": 1}}
    server, proxy = await lab.pair(script=HELD, slots=1, config={"clients": clients})
    prompts = ["x1", "x2", "x3", "y1", "y2", "z1"]
    tasks = await line_up(proxy, server, *((p[0], p) for p in prompts), ("boss", "boss"))
    server.gate.set()
    await asyncio.gather(*tasks)
    order = [request.body["messages"][0]["content"] for request in server.requests]
    assert order == ["first", "boss", "y1", "z1", "x1", "y2", "x2", "x3"]


async def test_a_waiter_takes_the_first_slot_that_frees_and_blocks_no_other(lab):
    a, b = [await lab.server(script=HELD, slots=1) for _ in range(2)]
    models = {"sim": {"backends": ["a", "b"], "strategy": "ordered"}, "only-a": "a"}
    proxy = await lab.proxy(a, b, models=models)
    tasks = [asyncio.create_task(proxy.chat()) for _ in range(2)]
    await until(lambda: a.active and b.active)
    tasks.append(asyncio.create_task(proxy.chat(model="only-a")))
    await proxy.until_queued(1)
    flexible = asyncio.create_task(proxy.chat())
    await proxy.until_queued(2)
    b.gate.set()
    assert (await flexible).backend == "b"
    a.gate.set()
    await asyncio.gather(*tasks)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"limits": {"max_queued": 0}}, "the queue is full"),
        ({"timeouts": {"queue": "100ms"}, "heartbeat": "10ms"}, "no slot came free within 0.1 s"),
    ],
)
async def test_a_full_queue_or_a_long_wait_is_a_real_429_even_for_a_stream(lab, config, words):
    server, proxy = await lab.pair(script=HELD, slots=1, config=config)
    tasks = await line_up(proxy, server)
    reply = await proxy.chat(stream=True)
    assert (reply.status, reply.headers["retry-after"]) == (429, "5")
    assert words in reply.error["message"]
    server.gate.set()
    await asyncio.gather(*tasks)


@pytest.mark.parametrize("configured", [True, False])
async def test_long_prompts_take_turns_in_a_shared_pool(lab, configured, caplog):
    server = await lab.server(script=HELD, window=4000, shared_pool=True)
    proxy = await lab.proxy(backends={"a": {"url": server, "shared_context": configured}})
    tasks = [asyncio.create_task(proxy.chat(words(2500), max_tokens=50)) for _ in range(2)]
    await proxy.until_queued(1)
    server.gate.set()
    assert [reply.status for reply in await asyncio.gather(*tasks)] == [200, 200]
    assert len(server.requests) == (2 if configured else 3)
    assert ("set `shared_context: true`" in caplog.text) != configured


async def test_short_prompts_run_together_in_a_shared_pool(lab):
    server = await lab.server(script=HELD, window=8000, shared_pool=True)
    proxy = await lab.proxy(backends={"a": {"url": server, "shared_context": True}})
    tasks = [asyncio.create_task(proxy.chat(words(1200), max_tokens=200)) for _ in range(4)]
    await until(lambda: server.active == 4)
    server.gate.set()
    assert {reply.status for reply in await asyncio.gather(*tasks)} == {200}


async def converse(proxy, openings, turns=3, headers=lambda opening: None):
    """Returns the backends that each conversation visited."""
    histories = {opening: [{"role": "system", "content": "Be brief."}] for opening in openings}
    visited = {opening: set() for opening in openings}
    for turn in range(turns):
        for opening, history in histories.items():
            history.append(user("Go on." if turn or headers(opening) else opening))
            reply = await proxy.chat(history, headers(opening))
            history.append(assistant(reply.content))
            visited[opening].add(reply.backend)
    return list(visited.values())


@pytest.mark.parametrize("by_header", [False, True])
async def test_conversations_return_home_and_new_ones_spread(lab, equal_speeds, by_header):
    proxy = await lab.proxy(await lab.server(), await lab.server())
    headers = (lambda opening: {"x-session-id": opening}) if by_header else (lambda opening: None)
    assert await converse(proxy, "pqr", headers=headers) == [{"a"}, {"b"}, {"a"}]


async def test_without_affinity_they_rotate(lab, equal_speeds):
    proxy = await lab.proxy(await lab.server(), await lab.server(), model={"affinity": False})
    assert await converse(proxy, "pqr") == [{"a", "b"}] * 3


async def test_affinity_forgets_the_oldest_conversations(lab, equal_speeds, monkeypatch):
    monkeypatch.setattr(balancer, "_REMEMBERED_CONVERSATIONS", 2)
    proxy = await lab.proxy(await lab.server(), await lab.server())
    assert await converse(proxy, "pqr") == [{"a", "b"}] * 3


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("load", [{"others_waiting": 3}, {"kv_used": 0.9}])
async def test_load_from_other_callers_counts(lab, equal_speeds, engine, load):
    proxy = await lab.proxy(await lab.server(engine, **load), await lab.server(engine))
    assert Counter([(await proxy.chat()).backend for _ in range(4)]) == {"b": 4}


async def test_llamacpps_load_is_read_only_while_it_has_our_requests(lab):
    server, proxy = await lab.pair(script=HELD, others_waiting=2)
    await until(lambda: len(server.side_requests) > 6)
    assert "/metrics" not in {request.path for request in server.side_requests}
    running = asyncio.create_task(proxy.chat())
    await until(lambda: proxy.backend().others_load.waiting == 2)
    server.gate.set()
    await running


async def test_prompts_that_queued_before_the_window_was_known_still_take_turns(lab):
    script = Script(answer=words(5), seconds_per_token=0.01)
    server = await lab.server(script=script, window=1000, loading=True, shared_pool=True)
    proxy = await lab.proxy(backends={"a": {"url": server, "shared_context": True}}, model={})
    waiting = [asyncio.create_task(proxy.chat(words(600))) for _ in range(2)]
    await proxy.until_queued(2)
    server.loading = False
    assert [reply.status for reply in await asyncio.gather(*waiting)] == [200, 200]
    assert server.most_active == 1


async def test_a_waiter_that_an_older_config_keeps_off_a_backend_does_not_block_it(lab):
    a, b = await lab.server(script=HELD, slots=1), await lab.server(slots=1)
    floored = {"url": b, "gpus": "04:00.0", "min_free_vram": "1GiB"}
    proxy = await lab.proxy(backends={"a": a, "b": floored}, model={"strategy": "ordered"})
    proxy.fleet.gpus.free_on_tightest = lambda cards: 1
    earlier = [asyncio.create_task(proxy.chat()) for _ in range(2)]
    await proxy.until_queued(1)
    await proxy.save(backends={"a": a, "b": b})
    assert (await proxy.chat()).backend == "b"
    a.gate.set()
    await asyncio.gather(*earlier)


@pytest.mark.parametrize("strategy", ["balanced", "ordered", "free_vram"])
async def test_many_backends_all_fill_before_anyone_waits(lab, strategy):
    server = await lab.server(script=HELD)
    backends = {f"b{n}": {"url": server, "slots": 1} for n in range(12)}
    proxy = await lab.proxy(backends=backends, model={"strategy": strategy}, poll="1h")
    requests = [asyncio.create_task(proxy.chat()) for _ in range(13)]
    await proxy.until_queued(1)
    await until(lambda: server.active == 12)
    server.gate.set()
    assert {reply.backend for reply in await asyncio.gather(*requests)} == backends.keys()


async def test_among_many_backends_the_usual_preferences_hold(lab, equal_speeds):
    short, long = await lab.server(window=1000), await lab.server()
    backends = {f"b{n}": long if n == 9 else short for n in range(12)}
    proxy = await lab.proxy(backends=backends, model={}, poll="1h")
    assert (await proxy.chat(words(2000))).backend == "b9"
    assert (await proxy.chat(max_tokens=4000)).backend == "b9"
    homes = [(await proxy.chat(headers={"session-id": s}, max_tokens=9)).backend for s in "xyxyx"]
    assert homes[0] == homes[2] == homes[4] != homes[1] == homes[3]


async def test_a_request_goes_to_the_faster_backend_and_waits_for_it_only_for_a_while(lab):
    slow = await lab.server(script=Script(answer=words(10), seconds_per_token=0.1), slots=1)
    fast = await lab.server(script=Script(answer=words(10), pause_at=0), slots=1)
    proxy = await lab.proxy(backends={"slow": slow, "fast": fast})
    fast.gate.set()
    await asyncio.gather(proxy.chat("one"), proxy.chat("two"))
    assert [(await proxy.chat(f"chat {n}")).backend for n in range(6)][2:] == ["fast"] * 4
    fast.gate.clear()
    stuck = asyncio.create_task(proxy.chat("stuck"))
    await until(lambda: fast.active)
    waiting = asyncio.create_task(proxy.chat("next"))
    await proxy.until_queued(1)
    assert not slow.active
    assert (await waiting).backend == "slow"
    fast.gate.set()
    await stuck
