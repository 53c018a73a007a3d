import asyncio

import pytest
from starlette.responses import Response

from proxy.simulator.model import Script
from proxy.simulator.side_routes import side_answer
from tests.support.cards import GIB
from tests.support.waiting import until

LEFT = {"on": ["left"]}
both_engines = pytest.mark.parametrize("engine", ["vllm", "sglang"])


async def outsider(box, engine, gib=22, kept=1.5, **settings):
    """A server on the left card that Turnout did not start, and its section."""

    def on_sleep(asleep):
        box.sysfs.hold("card1", 1, int((gib - kept) * GIB) * (-1 if asleep else 1))
        assert box.used("card1") <= 24

    box.sysfs.hold("card1", 1, int((kept if settings.get("asleep") else gib) * GIB))
    server = await box.lab.server(engine, models=["big"], on_sleep=on_sleep, **settings)
    return server, {"url": server, "gpus": "left", "vram": f"{gib}GiB", "sleep": True}


async def state_of(proxy, name):
    backends = (await proxy.http.get("/admin/status")).json()["backends"]
    return next(each["state"] for each in backends if each["name"] == name)


async def until_state(proxy, name, state):
    async def reached():
        return await state_of(proxy, name) == state

    await until(reached)


@both_engines
@pytest.mark.parametrize("gib", [22, 23.5])
async def test_a_server_that_turnout_did_not_start_makes_room_and_comes_back(box, engine, gib):
    server, big = await outsider(box, engine, gib)
    proxy = await box.proxy({"big": big, "coder": box.backend("coder", 18, **LEFT)})
    for _ in range(2):
        assert (await proxy.chat(model="coder")).content == "I am coder"
        await until_state(proxy, "big", "asleep")
        assert await proxy.metric("backend_up", backend="big") == 1
        assert (await proxy.chat(model="big")).content == "Paris."
        assert box.used("card1") == gib
    assert await proxy.metric("backend_sleeps_total", backend="big", reason="evicted") == 2
    assert server.misuses == []


@both_engines
async def test_one_that_turnout_started_sleeps_and_keeps_its_process(box, engine):
    big = box.backend("big", 20, "--engine", engine, sleep=True, **LEFT)
    proxy = await box.proxy({"big": big, "coder": box.backend("coder", 18, **LEFT)})
    for name in ("big", "coder", "big"):
        assert (await proxy.chat(model=name)).content == f"I am {name}"
    assert box.placements == [("big", "card1"), ("coder", "card1")]


@pytest.mark.parametrize(("flags", "gib"), [(["--sleepless"], 18), ([], 22.5)])
async def test_it_is_stopped_if_it_cannot_sleep_or_keeps_too_much(box, flags, gib):
    big = box.backend("big", 20, "--engine", "vllm", *flags, sleep=True, **LEFT)
    proxy = await box.proxy({"big": big, "coder": box.backend("coder", gib, **LEFT)})
    for name in ("big", "coder"):
        assert (await proxy.chat(model=name)).content == f"I am {name}"
    assert await state_of(proxy, "big") == "stopped"


async def test_it_starts_on_another_card_if_its_own_stays_taken(box):
    big = box.backend("big", 20, "--engine", "vllm", sleep=True)
    coder = box.backend("coder", 18, pinned=True, **LEFT)
    box.sysfs.hold("card3", 1, GIB)
    proxy = await box.proxy({"big": big, "coder": coder})
    for name in ("big", "coder", "big"):
        assert (await proxy.chat(model=name)).content == f"I am {name}"
    assert box.placements == [("big", "card1"), ("coder", "card1"), ("big", "card3")]


async def test_it_stays_asleep_if_no_other_card_has_room_either(box):
    big = box.backend("big", 20, "--engine", "vllm", sleep=True)
    coder = box.backend("coder", 18, pinned=True, **LEFT)
    box.sysfs.hold("card3", 1, 10 * GIB)
    proxy = await box.proxy({"big": big, "coder": coder})
    statuses = [(await proxy.chat(model=name)).status for name in ("big", "coder", "big")]
    assert (statuses, await state_of(proxy, "big")) == ([200, 200, 503], "asleep")


@pytest.mark.parametrize(
    ("engine", "fix"), [("vllm", "VLLM_SERVER_DEV_MODE=1"), ("sglang", "--enable-memory-saver")]
)
async def test_one_without_the_flags_stays_awake_and_the_log_names_them(box, engine, fix, caplog):
    server, big = await outsider(box, engine, can_sleep=False)
    proxy = await box.proxy({"big": big, "coder": box.backend("coder", 18, **LEFT)})
    assert "left has 2.0 GiB free" in (await proxy.chat(model="coder")).error["message"]
    assert fix in caplog.text
    assert (await proxy.chat(model="big")).status == 200
    assert not server.asleep


async def test_one_that_gives_nothing_back_can_still_be_woken(box, caplog):
    _, big = await outsider(box, "vllm", kept=22)
    proxy = await box.proxy({"big": big, "coder": box.backend("coder", 18, **LEFT)})
    assert (await proxy.chat(model="coder")).status == 503
    assert "--enable-sleep-mode" in caplog.text
    assert (await proxy.chat(model="big")).status == 200


@both_engines
async def test_it_finishes_its_work_first_even_for_other_callers(box, engine):
    server, big = await outsider(box, engine, script=Script(pause_at=1), others_waiting=1)
    proxy = await box.proxy({"big": big, "coder": box.backend("coder", 18, **LEFT)})
    running = asyncio.create_task(proxy.chat(model="big"))
    await until(lambda: server.active)
    waiting = asyncio.create_task(proxy.chat(model="coder"))
    await proxy.until_queued(1)
    server.gate.set()
    assert (await running).content == "Paris."
    began = proxy.backend("big").lifecycle.phase_began
    await until(
        lambda: proxy.backend("big").lifecycle.phase_began > began
    )  # it was asked, and was busy
    assert not server.asleep
    server.others_waiting = 0
    assert (await waiting).status == 200
    assert server.misuses == []


async def test_one_that_others_keep_busy_is_not_asked_again_at_once(box):
    _, big = await outsider(box, "vllm", others_waiting=1)
    proxy = await box.proxy({"big": big, "coder": box.backend("coder", 1, on=["right"])})
    began = proxy.backend("big").lifecycle.phase_began
    await proxy.http.post("/admin/gpus/left/disable")
    await until(lambda: proxy.backend("big").lifecycle.phase_began > began)
    await until_state(proxy, "big", "up")
    asked = proxy.backend("big").lifecycle.phase_began
    await proxy.chat(model="coder")  # which takes many rounds
    assert proxy.backend("big").lifecycle.phase_began == asked


async def test_a_vllm_that_someone_else_put_to_sleep_is_woken_once(box):
    server, big = await outsider(box, "vllm", asleep=True)
    proxy = await box.proxy({"big": big})
    replies = await asyncio.gather(*(proxy.chat(model="big") for _ in range(5)))
    assert {reply.content for reply in replies} == {"Paris."}
    assert [each.path for each in server.side_requests].count("/wake_up") == 1


@both_engines
@pytest.mark.parametrize("is_restarted", [False, True])
async def test_after_a_restart_it_is_woken_only_if_it_still_sleeps(box, engine, is_restarted):
    server = await box.lab.server(engine)
    config = {"backends": {"a": {"url": server, "sleep": True, "idle_stop": "50ms"}}, "state": "s"}
    proxy = await box.proxy_with(**config)
    await until(lambda: server.asleep)
    await proxy.stop()
    if is_restarted:
        server.asleep, server.seed = False, 2
    del config["backends"]["a"]["idle_stop"]
    assert (await (await box.proxy_with(**config)).chat()).content == "Paris."
    assert server.misuses == []


async def test_an_sglang_with_a_fixed_seed_that_was_restarted_is_not_woken(box):
    server = await box.lab.server("sglang")
    proxy = await box.proxy_with(
        backends={"a": {"url": server, "sleep": True, "idle_stop": "50ms"}}
    )
    await until_state(proxy, "a", "asleep")
    await proxy.save(backends={"a": {"url": server, "sleep": True}})
    await server.stop()
    await until_state(proxy, "a", "down")
    server.asleep = False
    await server.start()
    await until_state(proxy, "a", "up")
    assert (await proxy.chat()).status == 200
    assert server.misuses == []


async def test_a_failed_waking_is_told_and_tried_again(box):
    server = await box.lab.server("vllm", asleep=True)
    server.replaced_routes["/wake_up"] = Response(status_code=500)
    proxy = await box.proxy_with(backends={"a": {"url": server, "sleep": True}})
    assert "could not be woken" in (await proxy.chat()).error["message"]
    server.replaced_routes.clear()
    await until_state(proxy, "a", "asleep")
    assert (await proxy.chat()).content == "Paris."


@pytest.mark.parametrize("state", ["s", "off"])
async def test_one_that_fills_its_card_is_woken_after_a_restart(box, state):
    _, big = await outsider(box, "vllm", 23)
    proxy = await box.proxy({"big": big | {"idle_stop": "50ms"}}, state=state)
    await until(lambda: proxy.backend("big").phase == "asleep")
    await proxy.stop()
    proxy = await box.proxy({"big": big}, state=state)
    assert (await proxy.chat(model="big")).content == "Paris."


@pytest.mark.parametrize("late", ["/release_memory_occupation", "/resume_memory_occupation"])
async def test_a_call_that_sglang_answers_too_late_is_not_repeated(box, late):
    server = await box.lab.server("sglang")

    async def does_it_and_hangs(scope, receive, send):
        side_answer(server, late, {})
        await asyncio.Event().wait()

    server.replaced_routes[late] = does_it_and_hangs
    section = {"url": server, "sleep": True, "timeouts": {"start": "1s"}}
    proxy = await box.proxy_with(backends={"a": section | {"idle_stop": "50ms"}})
    await until(lambda: proxy.backend().phase == "asleep")
    await proxy.save(backends={"a": section})

    async def answers():
        return (await proxy.chat()).status == 200

    await until(answers)
    assert server.misuses == []


async def test_whether_it_sleeps_follows_the_server_and_not_its_name(box):
    server = await box.lab.server("sglang")
    section = {"url": server, "sleep": True}
    proxy = await box.proxy_with(backends={"a": section | {"idle_stop": "50ms"}}, state="s")
    await until(lambda: server.asleep)
    for name in "ba":
        await proxy.stop()
        proxy = await box.proxy_with(backends={name: section}, state="s")
        assert (await proxy.chat()).content == "Paris."
    assert server.misuses == []


async def test_a_disabled_one_is_left_alone(box):
    server, big = await outsider(box, "vllm")
    coder = box.backend("coder", 18, **LEFT)
    proxy = await box.proxy({"big": big | {"enabled": False}, "coder": coder})
    assert ((await proxy.chat(model="coder")).status, server.asleep) == (503, False)
