"""What clients of Ollama's and llama.cpp's routes can load, unload and see."""

import asyncio

from tests.support.client import user
from tests.support.gguf_files import write_gguf
from tests.support.waiting import until


async def post(proxy, route, **body):
    return (await proxy.http.post(f"/api/{route}", json={"model": "sim", **body})).json()


async def running(proxy):
    models = (await proxy.http.get("/api/ps")).json()["models"]
    return {each["name"]: each["size_vram"] >> 30 for each in models}


async def test_an_empty_prompt_loads_and_no_keep_alive_unloads_what_nobody_uses(box):
    backends = {"sim": box.backend("sim", 8), "kept": box.backend("kept", 2, pinned=True)}
    proxy = await box.proxy(backends, models={"sim": "sim"})
    assert (await post(proxy, "generate"))["done_reason"] == "load"
    assert (await post(proxy, "chat", model="kept", messages=[]))["done_reason"] == "load"
    assert await running(proxy) == {"sim:latest": 8, "kept:latest": 2}

    paused = box.flag("sim.paused")
    other = asyncio.create_task(proxy.chat(stream=True))
    await until(lambda: proxy.backend("sim").in_flight)
    await post(proxy, "generate", keep_alive=0)
    paused.unlink()
    assert ((await other).content, (await proxy.chat()).status, len(box.starts)) == (
        "I am sim",
        200,
        2,
    )

    for name in ("sim", "kept"):
        assert (await post(proxy, "generate", model=name, keep_alive="0s"))[
            "done_reason"
        ] == "unload"
    assert await running(proxy) == {"kept:latest": 2}
    reply = await post(proxy, "chat", messages=[user("Hi")], stream=False, keep_alive=0)
    assert reply["message"]["content"] == "I am sim"
    await proxy.until_metric("backend_stops_total", 2, reason="unloaded")


async def test_props_loads_only_a_model_that_is_named(box):
    proxy = await box.proxy({"sim": box.backend("sim", 8)})
    for query, site in (
        ("", "none"),
        ("model=sim&autoload=false", "none"),
        ("model=sim", "cross-site"),
    ):
        response = await proxy.http.get(f"/props?{query}", headers={"sec-fetch-site": site})
        assert (response.status_code, box.starts) == (400, [])
    assert (await proxy.http.get("/props?model=sim")).json()["total_slots"] == 2


async def test_a_folders_files_tell_what_their_models_can_do_before_they_run(box, monkeypatch):
    box.install_llama_server(monkeypatch)
    template = "{% if tools %}{% endif %}<think>" + " " * 5000
    box.model(
        "coder", 1, **{"tokenizer.chat_template": template, "tokenizer.ggml.fim_pre_token_id": 3}
    )
    box.model("bge", 0.1, architecture="bert")
    eyes = box.model("vl/eyes", 1)
    fields = {"general.architecture": "clip", "clip.has_vision_encoder": True}
    write_gguf(eyes.with_name("mmproj-F16.gguf"), fields, {"mm.0.weight": 1 << 20})
    folder = str(box.lab.folder / "models")
    proxy = await box.proxy({}, folders=folder, models={"coder": {"fallback": "eyes"}, "eyes": {}})
    assert {name: entry["capabilities"] for name, entry in (await proxy.models()).items()} == {
        "coder": ["tools", "vision", "thinking", "infill"],
        "eyes": ["vision"],
        "bge": ["embedding"],
    }
    assert (await post(proxy, "show", model="bge"))["capabilities"] == ["embedding"]
    assert "only makes embeddings" in (await proxy.chat(model="bge")).error["message"]
    assert "makes no embeddings" in (await post(proxy, "embed", model="coder", input="a"))["error"]
    image = user([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}])
    assert (await proxy.chat([image], model="coder")).content == "I am eyes"
    assert [name for name, _ in box.placements] == ["eyes"]
