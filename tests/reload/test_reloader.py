import asyncio

import pytest

from proxy.reload import file_watch, reloader
from proxy.simulator.model import Script
from tests.support.client import assistant, user, words
from tests.support.lab import config_text
from tests.support.waiting import until
from tests.support.wire import raw


def in_place(path, text):
    path.write_text(text)


def by_rename(path, text):
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").replace(path)


def by_swapped_link(path, text):
    path.with_suffix(".v2").write_text(text)
    path.with_suffix(".link").symlink_to(path.with_suffix(".v2"))
    path.with_suffix(".link").replace(path)


@pytest.mark.parametrize("save", [in_place, by_rename, by_swapped_link])
async def test_disabling_a_backend_moves_new_requests_and_lets_running_ones_finish(
    lab, save, caplog
):
    first = await lab.server(script=Script(answer="one two three", pause_at=1))
    second = await lab.server()
    proxy = await lab.proxy(first, second, model={"strategy": "ordered"})
    running = asyncio.create_task(proxy.chat(stream=True))
    await until(lambda: first.active)

    backends = {"a": {"url": first, "enabled": False}, "b": second}
    save(proxy.path, config_text(proxy.config | {"backends": backends}))
    await proxy.until_metric("backend_enabled", 0, backend="a")

    assert (await proxy.chat()).backend == "b"
    first.gate.set()
    assert (await running).content == "one two three"
    assert "backends.a.enabled is now false" in caplog.text


async def test_a_stream_outlives_the_removal_of_its_backend_and_a_broken_file(lab, caplog):
    old = await lab.server(script=Script(answer="one two three", pause_at=1))
    new = await lab.server()
    proxy = await lab.proxy(old)
    running = asyncio.create_task(proxy.chat(stream=True))
    await until(lambda: old.active)

    await proxy.save(backends={"new": new})
    proxy.path.write_text("backends:\n  new:\n    urll: x\n")
    await proxy.until_metric("config_valid", 0)

    assert ":3: backends.new.urll: unknown key" in caplog.text
    assert (await proxy.chat()).backend == "new"
    old.gate.set()
    assert (await running).content == "one two three"
    await proxy.save()
    assert await proxy.metric("config_valid") == 1
    assert await proxy.metric("config_reloads_total", result="rejected") == 1


async def test_a_deleted_file_keeps_the_old_config(lab):
    _, proxy = await lab.pair()
    proxy.path.unlink()
    await proxy.until_metric("config_valid", 0)
    assert (await proxy.chat()).content == "Paris."


async def test_a_waiting_request_never_starts_on_a_backend_that_was_disabled(lab):
    server, proxy = await lab.pair(script=Script(pause_at=0), slots=1)
    running = asyncio.create_task(proxy.chat())
    await until(lambda: server.active)
    waiting = asyncio.create_task(proxy.chat())
    await proxy.until_queued(1)

    await proxy.save(backends={"a": {"url": server, "enabled": False}})

    assert "a: disabled" in (await waiting).error["message"]
    server.gate.set()
    assert (await running).status == 200
    assert len(server.requests) == 1


async def test_a_change_of_address_is_said_to_need_a_restart(lab, caplog):
    _, proxy = await lab.pair()
    await proxy.save(listen="127.0.0.1:1")
    assert "listen changed (this needs a restart)" in caplog.text
    await proxy.save(poll="1s")
    (warning,) = (await proxy.http.get("/admin/status")).json()["warnings"]
    assert "`listen` has changed" in warning
    await proxy.save(tls={"cert": "nowhere.pem"})
    assert await proxy.metric("config_valid") == 0


async def test_a_file_that_is_restored_right_after_a_toggle_applies(lab):
    _, proxy = await lab.pair()
    original = proxy.path.read_bytes()
    await proxy.http.post("/admin/backends/a/disable")
    proxy.path.write_bytes(original)
    await until(lambda: proxy.backend().enabled)


async def test_a_half_written_file_is_not_announced(monkeypatch, tmp_path):
    contents = [b"", b"backends:", b"backends: whole", b"backends: whole"]
    monkeypatch.setattr(file_watch, "_INTERVAL", 0)
    monkeypatch.setattr(file_watch, "_content", lambda *_: contents.pop(0))
    applied = {tmp_path: b"old"}
    await anext(file_watch.saves(tmp_path, lambda: applied))
    assert contents == []


@pytest.mark.parametrize("models", [{}, {"sim": {}}, {"sim": "new"}])
async def test_requests_follow_their_model_to_another_backend(lab, models):
    old, proxy = await lab.pair(script=Script(pause_at=0), slots=1)
    requests = [asyncio.create_task(proxy.chat()) for _ in range(2)]
    await proxy.until_queued(1)
    new, listing = await lab.server(), asyncio.Event()
    new.replaced_routes["/props"] = raw(listing, b"{}")
    await proxy.save(backends={"new": new}, models=models)
    requests.append(asyncio.create_task(proxy.chat()))
    await proxy.http.get("/health")
    listing.set()
    old.gate.set()
    assert sorted(reply.backend for reply in await asyncio.gather(*requests)) == ["a", "new", "new"]


async def test_a_waiting_request_is_not_moved_to_a_model_that_took_its_name_as_an_alias(lab):
    old, proxy = await lab.pair(script=Script(pause_at=0), slots=1)
    requests = [asyncio.create_task(proxy.chat()) for _ in range(2)]
    await proxy.until_queued(1)
    models = {"big": {"backends": "new", "aliases": "sim"}}
    await proxy.save(backends={"new": await lab.server()}, models=models)
    old.gate.set()
    assert sorted(reply.status for reply in await asyncio.gather(*requests)) == [200, 503]


@pytest.mark.parametrize("cert", ["~certs/a.pem", "a\0b", "x" * 5000])
async def test_the_file_is_still_watched_after_a_path_that_cannot_be_opened(lab, cert):
    _, proxy = await lab.pair()
    await proxy.save(tls={"cert": cert})
    assert await proxy.metric("config_valid") == 0
    await proxy.save(tls=None)
    assert await proxy.metric("config_valid") == 1


async def test_a_fault_in_reading_the_file_rejects_it_and_is_logged(lab, monkeypatch, caplog):
    _, proxy = await lab.pair()
    with monkeypatch.context() as patch:
        patch.setattr(reloader, "tls_context", lambda *_: 1 / 0)
        await proxy.save(poll="60ms")
    assert (await proxy.metric("config_valid"), "ZeroDivisionError" in caplog.text) == (0, True)
    caplog.clear()
    await proxy.save(poll="70ms")
    assert await proxy.metric("config_valid") == 1


async def test_toggles_at_the_same_moment_all_apply(lab):
    server = await lab.server()
    proxy = await lab.proxy(*[server] * 4)
    await asyncio.gather(*(proxy.http.post(f"/admin/backends/{n}/disable") for n in "abc"))
    assert [proxy.backend(name).enabled for name in "abcd"] == [False, False, False, True]
    assert proxy.path.read_text().count('"enabled": false') == 3


@pytest.mark.parametrize("clients", [{"anonymous": {}}, {"me": "my-key", "anonymous": {}}])
async def test_a_reload_that_opens_the_proxy_warns_every_time(lab, caplog, clients):
    _, proxy = await lab.pair(config={"clients": {"me": "my-key"}})
    for each in (clients, {"me": "my-key"}, clients):
        await proxy.save(clients=each)
    warnings = [r.getMessage() for r in caplog.records if r.levelname == "WARNING"]
    assert sum("no key is required any more" in warning for warning in warnings) == 2


@pytest.mark.parametrize("models", [{}, {"sim": {}}, {"sim": {"backends": ["a", "b"]}}])
async def test_waiting_requests_take_a_backend_that_a_reload_adds_in_their_order(lab, models):
    busy, proxy = await lab.pair(script=Script(pause_at=0), slots=1)
    running, waiting = asyncio.create_task(proxy.chat()), []
    await until(lambda: busy.active)
    for prompt in "123":
        waiting.append(asyncio.create_task(proxy.chat(prompt)))
        await proxy.until_queued(len(waiting))
    new = await lab.server("vllm", models=["sim"])
    await proxy.save(backends={"a": busy, "b": {"url": new, "slots": 1}}, models=models)
    assert [reply.backend for reply in await asyncio.gather(*waiting)] == ["b"] * 3
    assert [request.body["messages"][0]["content"] for request in new.requests] == list("123")
    busy.gate.set()
    await running


async def test_a_request_that_waits_for_a_fallback_returns_to_its_own_model(lab):
    own, spare = await lab.server(), await lab.server(script=Script(pause_at=0), slots=1)
    models = {"sim": {"backends": "a", "fallback": "spare"}, "spare": "b"}
    proxy = await lab.proxy(
        backends={"a": {"url": own, "enabled": False}, "b": spare}, models=models
    )
    running = asyncio.create_task(proxy.chat())
    await until(lambda: spare.active)
    waiting = asyncio.create_task(proxy.chat())
    await proxy.until_queued(1)
    await proxy.save(backends={"a": own, "b": spare})
    assert (await waiting).backend == "a"
    spare.gate.set()
    await running


@pytest.mark.parametrize("way", ["renamed", "swapped", "removed and put back"])
async def test_a_server_keeps_its_running_requests_under_any_name(lab, way):
    server, other = await lab.server(script=Script(pause_at=0), slots=1), await lab.server()
    proxy = await lab.proxy(server, other, models={"sim": "a"})
    requests = [asyncio.create_task(proxy.chat())]
    await until(lambda: server.active)
    if way == "removed and put back":
        await proxy.save(backends={"b": other}, models={"sim": "b"})
    backends = {"b": server, "a" if way == "swapped" else "c": other}
    await proxy.save(backends=backends, models={"sim": "b"})
    requests.append(asyncio.create_task(proxy.chat()))
    await proxy.until_queued(1)
    assert await proxy.metric("requests_in_flight", backend="b") == 1
    server.gate.set()
    assert [reply.backend for reply in await asyncio.gather(*requests)] == ["a", "b"]
    assert server.most_active == 1


async def test_a_waiting_request_takes_the_settings_that_came_with_its_new_backend(lab):
    old, proxy = await lab.pair(
        script=Script(pause_at=0), slots=1, model={"overrides": {"seed": 1}}
    )
    requests = [asyncio.create_task(proxy.chat()) for _ in range(2)]
    await proxy.until_queued(1)
    new = await lab.server()
    await proxy.save(
        backends={"b": new}, models={"sim": {"backends": "b", "overrides": {"seed": 2}}}
    )
    old.gate.set()
    await asyncio.gather(*requests)
    assert [server.requests[-1].body["seed"] for server in (old, new)] == [1, 2]


async def test_a_window_that_shrinks_during_the_wait_is_the_one_in_the_error(lab):
    server, proxy = await lab.pair(script=Script(pause_at=0), slots=1, window=8000)
    running = asyncio.create_task(proxy.chat())
    await until(lambda: server.active)
    waiting = asyncio.create_task(proxy.chat(words(5000)))
    await proxy.until_queued(1)
    server.window = 2000
    assert "5005 tokens > 2000 maximum" in (await waiting).error["message"]
    server.gate.set()
    await running


async def test_a_reload_leaves_those_who_wait_for_a_fallback_in_their_order(lab):
    own, spare = await lab.server(window=1000), await lab.server(script=Script(pause_at=0), slots=1)
    models = {"sim": {"backends": "a", "fallback": "spare"}, "spare": "b"}
    proxy = await lab.proxy(own, spare, models=models)
    requests = [asyncio.create_task(proxy.chat(model="spare", seed=0))]
    await until(lambda: spare.active)
    for seed, model in enumerate(("sim", "spare", "spare"), 1):
        requests.append(asyncio.create_task(proxy.chat(words(2000), model=model, seed=seed)))
        await proxy.until_queued(seed)
    await proxy.save(heartbeat="1s")
    spare.gate.set()
    await asyncio.gather(*requests)
    assert [request.body["seed"] for request in spare.requests] == [0, 1, 2, 3]


async def test_a_request_that_waits_for_a_fallback_returns_when_its_own_server_does(lab):
    own, spare = await lab.server(), await lab.server(script=Script(pause_at=0), slots=1)
    proxy = await lab.proxy(
        own, spare, models={"sim": {"backends": "a", "fallback": "x"}, "x": "b"}
    )
    await own.stop()
    await proxy.until_metric("backend_up", 0, backend="a")
    running, waiting = [asyncio.create_task(proxy.chat()) for _ in range(2)]
    await proxy.until_queued(1)
    await own.start()
    await until(lambda: own.requests)
    spare.gate.set()
    assert {(await running).backend, (await waiting).backend} == {"a", "b"}


async def test_a_waiting_request_is_not_served_by_a_fallback_that_was_removed(lab):
    own, spare = await lab.server(), await lab.server(script=Script(pause_at=0), slots=1)
    backends = {"a": {"url": own, "enabled": False}, "b": spare}
    models = {"sim": {"backends": "a", "fallback": "x"}, "x": "b"}
    proxy = await lab.proxy(backends=backends, models=models)
    requests = [asyncio.create_task(proxy.chat()) for _ in range(2)]
    await proxy.until_queued(1)
    await proxy.save(models={"sim": "a", "x": "b"})
    spare.gate.set()
    assert sorted(reply.status for reply in await asyncio.gather(*requests)) == [200, 503]


async def test_a_waiting_request_is_not_answered_by_the_model_that_took_its_place(lab):
    server, proxy = await lab.pair(script=Script(pause_at=0), slots=1)
    requests = [asyncio.create_task(proxy.chat()) for _ in range(2)]
    await proxy.until_queued(1)
    server.models = ["other"]
    await proxy.until_queued(0)
    server.gate.set()
    assert sorted(reply.status for reply in await asyncio.gather(*requests)) == [200, 503]


async def test_a_waiting_request_is_no_longer_cut_once_its_limit_is_lifted(lab):
    context = {"limit": 1000, "overflow": "truncate"}
    server, proxy = await lab.pair(script=Script(pause_at=0), slots=1, model={"context": context})
    running = asyncio.create_task(proxy.chat())
    await until(lambda: server.active)
    history = [user(words(2000)), assistant("Yes."), user("Go on.")]
    waiting = asyncio.create_task(proxy.chat(history))
    await proxy.until_queued(1)
    await proxy.save(models={"sim": "a"})
    server.gate.set()
    await asyncio.gather(running, waiting)
    assert server.requests[-1].body["messages"] == history


async def test_a_new_backend_that_proves_too_small_costs_nobody_their_place(lab):
    config = {"models": {"sim": "a", "only-a": "a"}}
    large, proxy = await lab.pair(script=Script(pause_at=0), slots=1, config=config)
    requests = [asyncio.create_task(proxy.chat(seed=0))]
    await until(lambda: large.active)
    for seed, model in enumerate(("sim", "only-a", "only-a"), 1):
        asking = proxy.chat(words(2000), model=model, seed=seed, max_tokens=9)
        requests.append(asyncio.create_task(asking))
        await proxy.until_queued(seed)
    small = await lab.server(window=1000)
    await proxy.save(backends={"a": large, "b": small}, models={"sim": ["a", "b"], "only-a": "a"})
    await until(lambda: any(r.path == "/tokenize" for r in small.side_requests))
    await until(lambda: proxy.scheduler.queued == 3 and not proxy.backend("b").in_flight)
    large.gate.set()
    await asyncio.gather(*requests)
    assert [request.body["seed"] for request in large.requests] == [0, 1, 2, 3]


async def test_a_reload_and_a_restart_say_only_what_is_true(lab, caplog):
    server, earlier = await lab.pair(config={"state": "state"})
    await earlier.chat()
    await earlier.save(backends={"a": {"url": server, "slots": 2}})
    assert caplog.messages[-1].endswith("yaml: backends.a.slots changed")
    await earlier.stop()
    await (await lab.proxy(server, state="state")).chat()
    assert "is down" not in caplog.text
