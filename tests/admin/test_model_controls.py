import os
import signal

from tests.support.client import bearer
from tests.support.waiting import until


async def test_one_backend_is_unloaded_though_a_model_has_its_name(box):
    backends = {name: box.backend(name, 2) for name in ("qwen", "long")}
    proxy = await box.proxy(backends, models={"qwen": {"backends": ["qwen", "long"]}})
    for name in backends:
        await proxy.http.post(f"/admin/models/qwen/load?backend={name}")
    answer = await proxy.http.post("/admin/models/-/unload?name=qwen&backend=qwen")
    assert answer.json() == {"unloaded": ["qwen"]}


async def test_only_the_admin_sees_the_last_words_of_a_server_that_crashed(real_box):
    proxy = await real_box.proxy(
        {"sim": real_box.backend("sim", 2)}, admin_key="boss", viewer_key="eye"
    )
    await proxy.chat()
    os.kill(real_box.starts[0]["pid"], signal.SIGABRT)
    await until(lambda: proxy.backend("sim").lifecycle.trouble)
    for key, is_told in (("boss", True), ("eye", False)):
        (backend,) = (await proxy.http.get("/admin/status", headers=bearer(key))).json()["backends"]
        assert (backend["trouble"], "is loading" in backend["reason"]) == ("crashed", is_told)
