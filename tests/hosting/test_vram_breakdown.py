import asyncio
import os

import pytest

from tests.support.cards import GIB
from tests.support.waiting import until

LEFT = {"on": ["left"]}


@pytest.mark.parametrize("vram", [{}, {"vram": "4GiB"}])
@pytest.mark.parametrize("seen", ["as a child", "as a container", "by an exporter"])
async def test_what_a_starting_server_takes_is_shown_as_its_own(box, seen, vram):
    box.sysfs.hold("card1", os.getpid(), 4 * GIB)
    is_a_container = seen == "as a container"
    backends = {"old": {"url": await box.lab.server(models=["old"]), "gpus": "left", **vram}}
    backends["new"] = box.backend("new", 0 if is_a_container else 12, vram="12GiB", **LEFT)
    left = {"exporter": "http://127.0.0.1:1/metrics"} if seen == "by an exporter" else {}
    proxy, loading = await box.proxy(backends, left=left), box.flag("new.loading")
    waiting = asyncio.create_task(proxy.chat(model="new"))
    await until(lambda: box.starts)
    box.sysfs.hold("card1", 1, 12 * GIB * is_a_container)
    await box.pass_time(1)
    cards = (await proxy.http.get("/admin/status")).json()["gpus"]
    (portions,) = (card["portions"] for card in cards if card["name"] == "left")
    assert {each["name"]: each["bytes"] / GIB for each in portions} == {"new": 12, "old": 4}
    loading.unlink()
    await waiting
