"""Keys, caps, counts and fields, where only the real llama-server can show that they hold."""

import base64
import math
import os
import re
import shutil

import pytest

from proxy.modelfiles.headers import Header, HeaderCache
from tests.real.test_llamacpp_routes import MARKS
from tests.relay.test_cache_privacy import TEAM, cached_in
from tests.relay.test_images import part, picture
from tests.support.client import assistant, bearer, user, words
from tests.support.engines import RECENT, installed, llama_command, llama_server
from tests.support.gguf_files import write_working_projector

both_builds = pytest.mark.parametrize("build", ["llama", RECENT])


@both_builds
@pytest.mark.parametrize("is_router", [False, True])
async def test_only_turnout_can_use_a_server_that_it_starts(lab, build, is_router, caplog):
    command = list(map(str, llama_command("{port}", build=build)))
    if is_router:
        (lab.folder / "sim.gguf").symlink_to(installed("smollm2.gguf"))
        command[1:5] = ["--models-dir", str(lab.folder)]
    backend = {"command": command, "env": {"HOME": str(lab.folder)}}
    proxy = await lab.proxy(backends={"sim": backend}, **TEAM)
    assert (await proxy.chat(headers=bearer("hers"), max_tokens=2)).status == 200
    stranger = await lab.client(proxy.backend("sim").peer.url)
    assert (await stranger.chat(headers={"origin": "http://page.example"})).status == 401
    assert (await stranger.http.get("/slots")).status_code == 401
    assert "did not take the key" not in caplog.text


@both_builds
async def test_what_a_client_is_told_and_charged(lab, build):
    flags = ("-c", "8192", "-np", "4", "-kvu", "--override-kv", MARKS)
    engine = await lab.enter(llama_server(lab.folder, *flags, build=build))
    proxy = await lab.proxy(engine.url, model={"context": {"limit": 1024}}, **TEAM)
    replies = [await proxy.chat(words(90), bearer(k), max_tokens=1) for k in ("hers", "his", "his")]
    assert [cached_in(reply.response.text) > 0 for reply in replies] == [False, False, True]

    async def figures_for(guess):
        await proxy.chat("The code is 4 8 1 5, so hush", bearer("hers"), max_tokens=1)
        fields = dict.fromkeys(("stream", "return_progress", "timings_per_token"), True)
        reply = await proxy.chat(f"The code is {guess}", bearer("his"), max_tokens=1, **fields)
        names = "prompt_n|cache_n|cache|processed|cached_tokens"
        return set(re.findall(f'"(?:{names})":\\d+', reply.response.text))

    assert await figures_for("4 8 1 7") == await figures_for("7 7 7 7")

    proxy.http.headers.update(bearer("hers"))
    batch = {"prompt": [words(20), words(50)], "n": 2, "max_tokens": 5, "ignore_eos": True}
    usage = (await proxy.post("/v1/completions", batch)).usage
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (70, 20)

    around = {"input_prefix": words(20_000), "input_suffix": words(5000), "n_predict": 8}
    around["input_extra"] = [{"filename": "a.py", "text": words(300)}]
    (filled,) = (await proxy.post("/infill", around)).chunks
    assert 900 < filled["tokens_evaluated"] + filled["tokens_predicted"] <= 1024

    as_json = {"response_format": {"type": "json_object"}, "max_tokens": 4, "prompt": "Once"}
    assert (await proxy.post("/v1/completions", as_json)).choices()[0]["text"].startswith("{")


@both_builds
async def test_embeddings_have_the_dimensions_asked_for_and_fit_the_batch(lab, build):
    flags = ("-c", "2048", "-np", "1", "--embeddings", "--pooling", "mean")
    proxy = await lab.proxy(await lab.enter(llama_server(lab.folder, *flags, build=build)))
    create = proxy.sdk().embeddings.create  # which asks for base64
    whole = (await create(model="sim", input="A cat")).data[0].embedding
    short = (await create(model="sim", input="A cat", dimensions=64)).data[0].embedding
    assert short == pytest.approx([each / math.hypot(*whole[:64]) for each in whole[:64]], abs=1e-3)
    (cut,) = (await proxy.post("/api/embed", {"model": "sim", "input": words(900)})).chunks
    assert cut["prompt_eval_count"] == 511


@both_builds
async def test_a_webp_is_seen_and_a_broken_image_blocks_nothing(lab, build):
    write_working_projector(projector := lab.folder / "mmproj.gguf")
    flags = ("-c", "2048", "--mmproj", projector)
    proxy = await lab.proxy(await lab.enter(llama_server(lab.folder, *flags, build=build)))
    png, webp = [await proxy.chat([user([picture(k)])], max_tokens=1) for k in ("PNG", "WEBP")]
    assert webp.usage["prompt_tokens"] == png.usage["prompt_tokens"], webp.error
    broken = part(f"data:image/png;base64,{base64.b64encode(bytes(50)).decode()}")
    history = [user([broken]), assistant("Hm."), user("And now?")]
    assert (await proxy.chat(history, max_tokens=1)).status == 200


def test_real_models_are_whole_and_an_unfinished_download_of_one_is_not(tmp_path):
    real = [installed("smollm2.gguf"), *installed("encoders").glob("*.gguf")]
    shutil.copy(real[0], unfinished := tmp_path / "unfinished.gguf")
    os.truncate(unfinished, 8 << 20)
    os.truncate(unfinished, real[0].stat().st_size)
    *whole, last = HeaderCache().of(map(str, [*real, unfinished])).values()
    assert [type(each) for each in whole] == [Header] * 3
    assert "unfinished download" in last.why
