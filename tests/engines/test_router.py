"""llama.cpp's router mode, in which each model is a server of its own."""

import asyncio

from proxy.simulator.model import Script
from tests.support.waiting import until
from tests.support.wire import Recording

MODELS = {"is_router": True, "models": ["sim", "other"]}


async def windows(proxy):
    return {name: entry.get("context_length") for name, entry in (await proxy.models()).items()}


async def test_the_recorded_router_is_recognised(lab):
    server = await lab.server("openai")
    server.replaced_routes["/v1/models"] = Recording("router/models").app()
    server.replaced_routes["/props"] = Recording("router/props_of_model").app()
    assert await windows(await lab.proxy(server)) == {"sim": 512, "other": None}


async def test_probes_load_nothing_and_a_window_outlasts_the_unloading(lab):
    server, proxy = await lab.pair(**MODELS, unloaded={"sim", "other"}, window=512)
    assert await windows(proxy) == {"sim": None, "other": None}
    assert (await proxy.chat()).content == "Paris."
    await proxy.fleet.probe_afresh(proxy.backend())
    assert server.unloaded == {"other"}
    server.unloaded.add("sim")
    await proxy.fleet.probe_afresh(proxy.backend())
    assert (await windows(proxy), len(server.unloaded)) == ({"sim": 512, "other": None}, 2)


async def test_each_model_has_slots_of_its_own(lab):
    server, proxy = await lab.pair("llamacpp", Script(pause_at=0), **MODELS, slots=1)
    asked = [asyncio.create_task(proxy.chat(model=name)) for name in ("sim", "sim", "other")]
    await proxy.until_queued(1)
    await until(lambda: server.active == 2)
    assert sorted(request.body["model"] for request in server.requests) == ["other", "sim"]
    server.gate.set()
    assert [reply.status for reply in await asyncio.gather(*asked)] == [200] * 3
