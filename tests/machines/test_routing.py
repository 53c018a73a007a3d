"""The front routes by what each machine reports."""

import asyncio
import os

import pytest
from starlette.responses import JSONResponse

from proxy.simulator.model import Script
from tests.support.cards import GIB
from tests.support.client import bearer
from tests.support.waiting import until

ORDERED = {"strategy": "ordered"}


def offer_of(front, backend="a"):
    return front.backend(backend).facts.machine.models[0]


async def beside_a_spare(box, **settings):
    """The first machine would start its server on its left card."""
    back = await box.proxy({"sim": box.backend("sim", 16, on=["left"], **settings)})
    spare = await box.lab.proxy(await box.lab.server("ollama", unloaded={"sim"}))
    return back, await box.lab.proxy(back, spare, model=ORDERED)


async def test_asking_for_the_report_starts_nothing_and_keeps_nothing_loaded(box):
    back, front = await beside_a_spare(box, idle_stop="5s")
    await box.pass_time(1)
    assert (offer_of(front).is_loaded, offer_of(front).load_seconds, box.starts) == (
        False,
        None,
        [],
    )
    assert (await front.chat()).backend == "a"
    await until(lambda: offer_of(front).is_loaded)
    await until(lambda: back.backend("sim").state == "stopped", 60)
    await until(lambda: not offer_of(front).is_loaded)
    assert offer_of(front).load_seconds == back.backend("sim").lifecycle.measurements.load_seconds


@pytest.mark.parametrize("how", ["full", "taken back", "taken back while loaded"])
async def test_a_machine_that_cannot_start_the_model_is_passed_over_unasked(box, how):
    back, front = await beside_a_spare(box)
    if how == "taken back while loaded":
        await back.admin("models/sim/load")
    if how == "full":
        box.sysfs.hold("card1", os.getpid(), 20 * GIB)
    else:
        await back.admin("gpus/left/disable")
    await until(lambda: offer_of(front).obstacle)
    reply = await front.chat()
    assert (reply.backend, await back.metric("requests_total")) == ("b", 0)
    words = "left has 4.0 GiB free" if how == "full" else "left is disabled"
    assert words in await front.timeline_of(reply)
    shown = (await front.http.get("/admin/status")).json()["backends"][0]
    assert (shown["trouble"], words in shown["reason"]) == ("cannot serve", True)


async def test_with_no_other_way_the_machine_answers_for_itself(box):
    back = await box.proxy({"sim": box.backend("sim", 16, on=["left"])})
    await back.admin("gpus/left/disable")
    front = await box.lab.proxy(back, poll="1h")
    refusal = await front.chat()
    assert (refusal.status, refusal.error["code"]) == (503, "no_backend")
    assert "left is disabled" in refusal.error["message"]
    await back.admin("gpus/left/enable")
    assert (await front.chat()).status == 200


async def test_a_machine_that_has_the_model_loaded_comes_first(lab):
    cold = await lab.proxy(await lab.server("ollama", unloaded={"sim"}))
    front = await lab.proxy(cold, await lab.proxy(await lab.server()))
    assert {(await front.chat(f"{n}")).backend for n in range(5)} == {"b"}


async def test_free_vram_counts_across_machines(box):
    box.sysfs.hold("card1", os.getpid(), 10 * GIB)
    lab = box.lab
    machines = [
        await box.proxy({"a": {"url": await lab.server(), "gpus": card}})
        for card in ("left", "right")
    ]
    front = await lab.proxy(*machines, model={"strategy": "free_vram"})
    assert [offer_of(front, name).free_vram_bytes for name in "ab"] == [14 * GIB, 24 * GIB]
    assert {(await front.chat(f"{n}")).backend for n in range(3)} == {"b"}


@pytest.mark.parametrize("strategy", ["ordered", "balanced"])
async def test_a_machine_that_its_own_users_fill_is_passed_over(lab, strategy):
    busy, idle = await lab.server(slots=1), await lab.server(models=["other"], slots=1)
    back = await lab.proxy(busy, idle)
    second = await lab.proxy(await lab.server(), await lab.server(models=["other"]))
    models = {name: {"strategy": strategy} for name in ("sim", "other")}
    front = await lab.proxy(back, second, models=models)
    busy.script = Script(pause_at=0)
    own = [asyncio.create_task(back.chat()) for _ in range(3)]
    await until(lambda: (offer_of(front).running, offer_of(front).waiting) == (1, 2))
    assert {(await front.chat(f"{n}")).backend for n in range(4)} == {"b"}
    assert (await front.chat(model="other")).backend == "a"
    assert await front.metric("machine_queue_depth", backend="a") == 2
    busy.gate.set()
    await asyncio.gather(*own)


async def test_the_queue_stays_at_the_front_and_its_own_requests_are_not_counted_twice(lab):
    server = await lab.server(script=Script(pause_at=0), slots=2)
    back = await lab.proxy(server)
    front = await lab.proxy(back)
    asking = [asyncio.create_task(front.chat(f"{n}")) for n in range(5)]
    await front.until_queued(3)
    await until(lambda: server.active == 2)
    await front.fleet.probe_afresh(front.backend())
    assert (back.scheduler.queued, offer_of(front).running) == (0, 0)
    server.gate.set()
    assert {each.status for each in await asyncio.gather(*asking)} == {200}


async def test_a_key_is_told_only_of_its_own_models(box):
    backends = {name: box.backend(name, 8, on=["left"]) for name in ("open", "secret")}
    back = await box.proxy(backends, clients={"front": {"api_key": "the-key", "models": "open"}})
    for name in backends:
        await back.admin(f"models/{name}/load")
    assert (await back.http.get("/v1/machine")).status_code == 401
    report = await back.http.get("/v1/machine", headers=bearer("the-key"))
    assert "secret" not in report.text
    portions = report.json()["cards"][0]["portions"]
    assert [each["name"] for each in portions] == ["open", "other programs"]


async def test_a_name_that_is_not_well_formed_spoils_no_report(lab):
    front = await lab.proxy(await lab.proxy(await lab.server("vllm", models=["sim", "a\ud800"])))
    assert (front.backend().engine.name, (await front.chat()).status) == ("turnout", 200)
    assert (await front.http.get("/metrics")).status_code == 200


async def test_a_turnout_that_gives_no_report_serves_until_it_is_upgraded(lab):
    old = await lab.server("openai")

    def list_as_started_at(moment):
        entry = {"id": "sim", "owned_by": "turnout", "created": moment, "context_length": 8192}
        old.replaced_routes["/v1/models"] = JSONResponse({"data": [entry]})

    list_as_started_at(1)
    front = await lab.proxy(old)
    assert ((await front.chat()).content, front.backend().engine.name) == ("Paris.", "openai")
    assert "x-turnout-wishes" not in old.requests[0].headers
    report = {"turnout": "0" * 12, "models": [{"name": "sim", "from_a_later_release": 1}]}
    old.replaced_routes["/v1/machine"] = JSONResponse(report)
    list_as_started_at(2)
    await until(lambda: front.backend().engine.name == "turnout")
    old.replaced_routes["/v1/machine"] = JSONResponse(report | {"queued": "many"})
    await until(lambda: front.backend().engine.name == "openai")


async def listing_each_other(lab, count, **config):
    """Each has a model of its own, and lists the next."""
    servers = [await lab.server(models=[f"m{n}"]) for n in range(count)]
    ring = [await lab.proxy(server) for server in servers]
    for n, each in enumerate(ring):
        onward = {"url": ring[(n + 1) % count].url, **config.get("link", {})}
        await each.save(backends={"a": servers[n], "next": onward}, models=config.get("models"))
    return ring


@pytest.mark.parametrize("count", [2, 3])
async def test_turnouts_that_list_each_other_share_their_models_and_forget_them(lab, count):
    ring = await listing_each_other(lab, count)
    names = {f"m{n}" for n in range(count)}
    await until(lambda: all(set(each.fleet.catalog.models) == names for each in ring))
    for each in ring:
        assert {(await each.chat(model=name)).status for name in names} == {200}
        assert all(len(model.targets) == 1 for model in each.fleet.catalog.models.values())
    await ring[0].save(backends={"next": ring[1]})
    await until(lambda: all("m0" not in each.fleet.catalog.models for each in ring))


@pytest.mark.parametrize("engine", ["auto", "openai"])
@pytest.mark.parametrize("count", [1, 2, 3])
async def test_a_model_that_only_goes_round_is_an_error_that_says_so(lab, count, engine):
    models = {"round": {"backends": [{"backend": "next", "model": "round"}]}}
    ring = await listing_each_other(lab, count, models=models, link={"engine": engine})
    await until(lambda: all(each.backend("next").lists("round") for each in ring))
    reply = await ring[0].chat(model="round")
    assert reply.status in (503, 508)
    assert "list each other" in reply.error["message"]
    assert sum([await each.metric("requests_total") for each in ring]) <= count + 1
