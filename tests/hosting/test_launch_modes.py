import asyncio
import re

import pytest

from proxy.config.document import plain_data
from tests.support.client import words
from tests.support.comfyui import StandInComfyUi
from tests.support.engines import ROOT
from tests.support.waiting import until


@pytest.fixture
async def desk(box, holder, monkeypatch):
    """The manual's file for two Radeons, with only ComfyUI's `url` and `free_after` changed."""
    monkeypatch.setenv("HOME", str(box.lab.folder))
    box.install_llama_server(monkeypatch)
    box.model("qwen", 14), box.model("coder", 16)
    page = (ROOT / "docs/cards.md").read_text()
    example = re.search(r"## Two Radeons.*?```yaml\n(.*?)```", page, re.DOTALL)
    config = plain_data(example[1].encode(), "cards.md")
    comfyui = StandInComfyUi(box, "card3", holder.pid, 10)
    url = await box.lab.serve(comfyui)
    config["gpus"]["xfx"]["comfyui"] |= {"url": url, "free_after": "500ms"}
    return comfyui, await box.proxy_with(**config)


async def mode_for(proxy, tokens):
    reply = await proxy.chat(words(tokens), model="qwen")
    assert reply.status == 200, reply.error
    return reply.backend


async def test_each_prompt_gets_the_first_mode_that_holds_it(box, desk):
    comfyui, proxy = desk
    listed = await proxy.models()
    assert (sorted(listed), listed["qwen"]["context_length"]) == (["coder", "qwen"], 131072)
    assert (box.starts, await mode_for(proxy, 100_000)) == ([], "qwen-128k")
    assert await mode_for(proxy, 10) == "qwen-128k"
    await box.pass_time(2)
    assert await mode_for(proxy, 10) == "qwen-32k"
    assert await mode_for(proxy, 40_000) == "qwen-64k"
    assert [(start["context"], *start["cards"]) for start in box.starts] == [
        (131072, "card1", "card3"),
        (32768, "card1"),
        (65536, "card1"),
    ]
    assert (len(comfyui.frees), box.used("card3")) == (1, 0)


async def test_a_short_prompt_uses_the_long_mode_while_that_is_at_work(box, desk):
    _, proxy = desk
    paused = box.flag("qwen.paused")
    long = asyncio.create_task(proxy.chat(words(40_000), model="qwen", stream=True))
    await until(lambda: proxy.backend("qwen-64k").in_flight)
    short = asyncio.create_task(mode_for(proxy, 10))
    await proxy.until_queued(1)
    paused.unlink()
    assert ((await long).backend, await short, len(box.starts)) == ("qwen-64k", "qwen-64k", 1)


async def test_comfyui_and_the_profile_take_the_second_card_back(box, desk):
    comfyui, proxy = desk
    paused, chat = box.flag("qwen.paused"), asyncio.create_task(mode_for(proxy, 10))
    await until(lambda: proxy.backend("qwen-32k").in_flight)
    assert (await proxy.chat(model="coder")).content == "I am coder"
    paused.unlink()
    await chat
    assert box.placements == [("qwen", "card1"), ("coder", "card3")]
    comfyui.jobs = 1
    await until(lambda: box.used("card3") == 0)
    assert proxy.backend("qwen-32k").phase == "running"
    comfyui.jobs = 0
    assert (await proxy.http.post("/admin/profiles/render")).json()["profile"] == "render"
    assert (await proxy.chat(model="coder")).content == "I am coder"
    assert box.placements[2:] == [("coder", "card1")]
    assert (await proxy.http.post("/admin/gpus/xfx/disable?for=1h")).status_code == 409
    (warning,) = (await proxy.http.post("/admin/gpus/xfx/enable")).json()["warnings"]
    assert "the profile render sets this" in warning


async def ordered_beside_another_model(box):
    backends = {name: box.backend(name, 20, on=["left"]) for name in ("first", "other")}
    backends["second"] = box.backend("second", 20, on=["right"])
    return await box.proxy(
        backends, models={"sim": {"backends": ["first", "second"], "strategy": "ordered"}}
    )


async def test_ordered_does_not_go_back_at_the_cost_of_another_model(box):
    proxy = await ordered_beside_another_model(box)
    await asyncio.gather(proxy.admin("models/other/load"), proxy.admin("models/second/load"))
    await box.pass_time(2)
    assert ((await proxy.chat()).backend, len(box.starts)) == ("second", 2)


async def test_ordered_does_not_wait_for_another_models_load_to_go_back(box):
    proxy = await ordered_beside_another_model(box)
    await proxy.admin("models/second/load")
    loading, other = box.flag("other.loading"), asyncio.create_task(proxy.chat(model="other"))
    await until(lambda: len(box.starts) == 2)
    await box.pass_time(2)
    assert (await proxy.chat()).backend == "second"
    loading.unlink()
    await other
