"""A backend's machine is woken when a request needs it, and never otherwise."""

import asyncio
import json
import sys
import tempfile

import pytest

from proxy.config.loader import Startup
from proxy.config.problems import ConfigError
from proxy.simulator.model import Script
from tests.support.comfyui import with_comfyui
from tests.support.sleeper import PACKET, network_card
from tests.support.waiting import until

SECONDS_TO_WAKE = 0.12


async def status_of(proxy, name="pc"):
    backends = (await proxy.http.get("/admin/status")).json()["backends"]
    return next(each for each in backends if each["name"] == name)


async def asleep(lab, server, others=(), wake=(), **config):
    """The front has seen the server, whose machine has then gone to sleep."""
    card = await lab.enter(network_card())
    backends = {"pc": {"url": server.url, "wake": card.wake(**dict(wake))}, **dict(others)}
    proxy = await lab.proxy(backends=backends, **config)
    await fall_asleep(server, proxy)
    return card, proxy


async def fall_asleep(server, proxy):
    await server.stop()
    await until(lambda: proxy.backend("pc").state == "asleep")


async def woken_by(card, server, asking):
    task = asyncio.create_task(asking)
    await until(card.heard.is_set)
    card.heard.clear()
    await asyncio.sleep(SECONDS_TO_WAKE)
    await server.start()
    return await task


@pytest.mark.parametrize("engine", ["ollama", "openai", "llamacpp"])
@pytest.mark.parametrize("stream", [False, True])
async def test_a_request_wakes_the_only_machine_that_has_its_model(lab, engine, stream):
    server = await lab.server(engine)
    card, proxy = await asleep(lab, server)
    assert (list(await proxy.models()), card.packets) == (["sim"], [])
    assert await proxy.metric("backend_up", backend="pc") == 1

    many = asyncio.gather(*(proxy.chat(stream=stream) for _ in range(3)))
    replies = await woken_by(card, server, asyncio.wait_for(many, 30))
    assert [each.content for each in replies] == ["Paris."] * 3
    assert set(card.packets) == {PACKET}
    assert await proxy.metric("backend_starts_total", backend="pc", result="ok") == 1
    found = await proxy.http.get(f"/admin/requests/{replies[0].headers['x-request-id']}")
    assert "Waiting for pc to wake" in [each["text"] for each in found.json()["timeline"]]
    assert (await status_of(proxy))["can_unload"] is False


async def test_nothing_but_a_request_wakes_it_or_holds_a_connection(lab):
    server = await lab.server("ollama")
    card, proxy = await asleep(lab, server)
    for path in ("/v1/models", "/v1/machine", "/api/tags", "/api/ps", "/metrics", "/ready"):
        assert (await proxy.http.get(path)).status_code == 200
    await proxy.http.get("/admin/explain", params={"model": "sim"})
    await proxy.post("/v1/messages/count_tokens", proxy.body())
    await server.start()  # Someone switches it on.
    await until(lambda: proxy.backend("pc").state == "up")
    assert ((await proxy.chat()).content, card.packets) == ("Paris.", [])
    assert {each.headers["connection"] for each in server.side_requests} == {"close"}


async def test_a_stream_has_heartbeats_and_no_queue_timeout_while_it_waits(lab):
    server = await lab.server()
    card, proxy = await asleep(lab, server, heartbeat="50ms", timeouts={"queue": "1s"})
    async with proxy.open_stream() as response:
        lines = (line async for line in response.aiter_lines() if line)
        beats = [json.loads((await anext(lines))[6:]) for _ in range(26)]
        assert not any(each["choices"][0]["delta"].get("content") for each in beats)
        await server.start()
        assert "Paris" in "".join([line async for line in lines])
    assert card.heard.is_set()


async def test_a_machine_that_stays_away_fails_over_with_the_cause(lab):
    server, spare = await lab.server(), await lab.server(models=["small"])
    models = {"sim": {"backends": "pc", "fallback": "small"}, "small": "spare", "alone": "pc"}
    card, proxy = await asleep(lab, server, {"spare": spare}, {"within": "300ms"}, models=models)
    reply = await proxy.chat()
    assert reply.backend == "spare"
    assert "did not come up within 0.3 s of the magic packet" in await proxy.timeline_of(reply)
    assert "could not be woken" in (await status_of(proxy))["reason"]
    assert await proxy.metric("backend_up", backend="pc") == 0
    alone = await proxy.chat(model="alone")
    assert (alone.status, "could not be woken" in alone.error["message"]) == (503, True)

    # It is passed over for a while, except by a request that has no other way.
    card.heard.clear()
    assert ((await proxy.chat()).backend, card.heard.is_set()) == ("spare", False)
    await proxy.save(backends={"pc": {"url": server.url, "wake": card.wake()}, "spare": spare})
    assert (await woken_by(card, server, proxy.chat(model="alone"))).backend == "pc"
    assert ((await proxy.chat()).backend, (await status_of(proxy))["reason"]) == ("pc", None)


async def test_a_short_wait_for_a_slot_does_not_wake_it_and_a_long_queue_does(lab):
    script = Script(answer="a b c d e f g h i j", seconds_per_token=0.02)
    server, here = await lab.server(script=script), await lab.server(script=script, slots=1)
    card, proxy = await asleep(lab, server, {"here": here})
    for _ in range(2):
        replies = await asyncio.gather(*(proxy.chat(f"{n}") for n in range(3)))
        assert ({each.backend for each in replies}, card.packets) == ({"here"}, [])

    crowd = [asyncio.create_task(proxy.chat(f"{n}")) for n in range(250)]
    await until(card.heard.is_set)
    await server.start()
    await until(lambda: server.requests)
    for each in crowd:
        each.cancel()


async def test_only_one_of_two_sleeping_machines_is_woken(lab):
    first, second = await lab.server(), await lab.server()
    other = await lab.enter(network_card())
    card, proxy = await asleep(lab, first, {"mac": {"url": second.url, "wake": other.wake()}})
    await second.stop()
    await until(lambda: proxy.backend("mac").state == "asleep")
    replies = await woken_by(
        card, first, asyncio.wait_for(asyncio.gather(proxy.chat(), proxy.chat()), 30)
    )
    assert ([each.backend for each in replies], other.packets) == (["pc", "pc"], [])


async def test_requests_that_it_falls_asleep_on_wake_it_again(lab):
    server = await lab.server(script=Script(pause_at=0))
    card = await lab.enter(network_card())
    proxy = await lab.proxy(backends={"pc": {"url": server.url, "wake": card.wake()}}, poll="1h")
    asking = asyncio.gather(*(proxy.chat() for _ in range(4)))
    await until(lambda: server.active == 4)
    await server.stop()
    server.gate.set()
    replies = await woken_by(card, server, asyncio.wait_for(asking, 30))
    assert [each.status for each in replies] == [200] * 4


async def test_its_models_and_its_time_to_wake_outlast_a_restart(lab):
    server = await lab.server("vllm", window=4096)
    card, proxy = await asleep(lab, server, state="state")
    await woken_by(card, server, proxy.chat())
    took = proxy.backend("pc").lifecycle.measurements.wake_seconds
    await fall_asleep(server, proxy)
    await proxy.stop()

    again = await lab.proxy(**proxy.config)
    assert (await again.models())["sim"]["context_length"] == 4096
    explained = (await again.http.get("/admin/explain", params={"model": "sim"})).text
    assert again.backend("pc").lifecycle.measurements.wake_seconds == took > 0, explained
    assert (await woken_by(card, server, again.chat())).content == "Paris."


async def test_load_wakes_a_turnout_and_has_it_load(lab):
    server = await lab.server("ollama", unloaded={"sim"})
    back = await lab.proxy(server)
    card = await lab.enter(network_card())
    front = await lab.proxy(backends={"pc": {"url": back.url, "wake": card.wake()}})
    await fall_asleep(back, front)
    loading = asyncio.create_task(front.admin("models/sim/load"))
    await until(card.heard.is_set)
    await lab.proxy(server, port=int(back.url.rpartition(":")[2]))
    assert ((await loading)["backend"], server.unloaded) == ("pc", set())


async def test_a_command_wakes_it_and_one_that_fails_says_why(lab):
    server = await lab.server()
    mark = lab.folder / "woken"
    backends = {"pc": {"url": server.url, "wake": {"command": ["touch", str(mark)]}}}
    proxy = await lab.proxy(backends=backends)
    await fall_asleep(server, proxy)
    assert not mark.exists()
    asking = asyncio.create_task(proxy.chat())
    await until(mark.exists)
    await server.start()
    assert (await asking).content == "Paris."

    failing = [sys.executable, "-c", "exit('the plug says no')"]
    await proxy.save(backends={"pc": {"url": server.url, "wake": {"command": failing}}})
    await fall_asleep(server, proxy)
    message = (await proxy.chat()).error["message"]
    assert "its command ended with status 1: the plug says no" in message


async def test_a_machine_that_answers_is_not_taken_to_be_asleep(lab):
    server, card = await lab.server("vllm", api_key="right"), await lab.enter(network_card())
    backends = {"pc": {"url": server.url, "api_key": "wrong", "wake": card.wake()}}
    proxy = await lab.proxy(backends=backends, models={"sim": "pc"})
    assert "check its api_key" in (await proxy.chat()).error["message"]
    assert ((await status_of(proxy))["state"], card.packets) == ("down", [])


async def test_a_turnout_that_boots_before_its_engine_is_waited_for(lab):
    server = await lab.server()
    back = await lab.proxy(server)
    card = await lab.enter(network_card())
    front = await lab.proxy(backends={"pc": {"url": back.url, "wake": card.wake()}})
    await server.stop()
    await fall_asleep(back, front)
    asking = asyncio.create_task(front.chat())
    await until(card.heard.is_set)
    await lab.proxy(server, port=int(back.url.rpartition(":")[2]))
    await until(lambda: front.backend("pc").facts.machine.is_starting)
    assert list(await front.models()) == ["sim"]
    await server.start()
    assert (await asking).content == "Paris."


async def test_load_wakes_a_machine_that_was_never_seen(lab):
    server, card = await lab.server(), await lab.enter(network_card())
    await server.stop()
    proxy = await lab.proxy(backends={"pc": {"url": server.url, "wake": card.wake()}})
    assert "`turnout load pc` wakes" in (await proxy.chat()).error["message"]
    assert "never answered (connection refused)" in (await status_of(proxy))["reason"]
    await woken_by(card, server, proxy.admin("models/pc/load"))
    assert list(await proxy.models()) == ["sim"]


async def test_it_is_woken_while_comfyui_has_the_card_here(box, holder):
    server, card = await box.lab.server(), await box.lab.enter(network_card())
    backends = {"sim": box.backend("sim", 20, on=["left"])}
    backends["pc"] = {"url": server.url, "wake": card.wake()}
    _, proxy = await with_comfyui(box, holder, backends, 1, {"models": {"sim": ["sim", "pc"]}})
    await fall_asleep(server, proxy)
    assert (await woken_by(card, server, proxy.chat())).backend == "pc"


async def test_a_request_tries_each_dead_machine_once(lab):
    first, second = await lab.server(), await lab.server()
    other = await lab.enter(network_card())
    mac = {"url": second.url, "wake": other.wake(within="200ms")}
    _, proxy = await asleep(lab, first, {"mac": mac}, {"within": "200ms"})
    await second.stop()
    await until(lambda: proxy.backend("mac").state == "asleep")
    for failures in (2, 4):
        assert (await proxy.chat()).error["message"].count("could not be woken") == 2
        assert await proxy.metric("backend_starts_total", result="failed") == failures


async def test_a_fault_on_this_machine_ends_the_waking(lab, monkeypatch):
    server = await lab.server()
    proxy = await lab.proxy(backends={"pc": {"url": server.url, "wake": {"command": "true"}}})
    await fall_asleep(server, proxy)
    monkeypatch.setattr(tempfile, "tempdir", str(lab.folder / "missing"))
    assert "No such file" in (await proxy.chat()).error["message"]


async def test_a_machine_with_which_tls_fails_is_not_asleep(lab):
    server, card = await lab.server(), await lab.enter(network_card())
    url = server.url.replace("http", "https")
    proxy = await lab.proxy(backends={"pc": {"url": url, "wake": card.wake()}})
    assert (await status_of(proxy))["state"] == "down"


def wake_in(tmp_path, written, more=""):
    path = tmp_path / "routes.yaml"
    path.write_text(f"backends:\n  pc:\n    url: pc:11434\n    wake: {written}\n{more}")
    return Startup.from_file(path).config.backends["pc"].wake


@pytest.mark.parametrize(
    "written",
    [
        "02:00:00:11:2e:33",
        "02-00-00-11-2E-33",
        "0200.0011.2e33",
        "020000112e33",
        "'02:00:00:11:2e:33 '",
    ],
)
def test_a_mac_address_is_read_as_each_system_shows_it(tmp_path, written):
    wake = wake_in(tmp_path, written)
    assert (wake.mac, wake.to, wake.within) == ("020000112e33", ("255.255.255.255", 9), 180)


@pytest.mark.parametrize(
    ("written", "address"),
    [
        ("10.0.0.255", ("10.0.0.255", 9)),
        ("PC.lan:7", ("pc.lan", 7)),
        ("'[fd00::1]:7'", ("fd00::1", 7)),
    ],
)
def test_the_packets_port_may_be_left_out(tmp_path, written, address):
    assert wake_in(tmp_path, f"{{mac: '02:00:00:11:22:33', to: {written}}}").to == address


@pytest.mark.parametrize(
    ("written", "more", "message"),
    [
        ("true", "", "not a MAC address"),
        ("02:00:00:11:22", "", "not a MAC address"),
        ("{within: 3m}", "", "give either"),
        ("{mac: '02:00:00:11:22:33', command: wake-pc}", "", "give either"),
        ("{mac: '02:00:00:11:22:33', to: 9}", "", "not an address"),
        ("{mac: '02:00:00:11:22:33', to: 10.0.0.2555}", "", "not an address"),
        ("{command: wake-pc, to: pc}", "", "needs `mac`"),
        ("02:00:00:11:22:33", "    command: serve\n", "another machine"),
        ("02:00:00:11:22:33", "    replicas: true\n", "stands for several"),
    ],
)
def test_a_wrong_wake_is_refused_with_the_fix(tmp_path, written, more, message):
    with pytest.raises(ConfigError, match=message):
        wake_in(tmp_path, written, more)
