"""llama.cpp's own routes, and images, with the real llama-server."""

import base64
import json

from tests.support.client import user
from tests.support.engines import installed
from tests.support.gguf_files import write_working_projector
from tests.support.waiting import until

# The test model was not trained to fill in, so three spare tokens stand in for the marks.
MARKS = ",".join(
    f"tokenizer.ggml.fim_{name}_token_id=int:{n}" for n, name in enumerate(("pre", "suf", "mid"), 3)
)
PIXEL = b"GIF89a\1\0\1\0\x80\0\0\0\0\0\xff\xff\xff,\0\0\0\0\1\0\1\0\0\2\2D\1\0;"


async def test_editors_routes(lab, start_llama):
    engine = await start_llama("-c", "4096", "-np", "1", "--override-kv", MARKS)
    proxy = await lab.proxy(engine.url, models={"coder": "a"})

    async def post(path, **body):
        reply = await proxy.post(path, {"model": "coder", **body})
        assert reply.status == 200, reply.error
        return reply.chunks

    (counted,) = await post("/tokenize", content="The capital of France is")
    assert await post("/detokenize", **counted) == [{"content": "The capital of France is"}]
    assert "<|im_start|>user" in (await post("/apply-template", messages=[user("Hi")]))[0]["prompt"]
    chunks = await post("/completion", prompt=counted["tokens"], n_predict=4, stream=True)
    assert (chunks[-1]["tokens_predicted"], chunks[-1]["model"]) == (4, "coder")
    fields = ["content", "timings/prompt_n", "timings/predicted_n"]
    around = {"input_prefix": "def f(", "input_suffix": "):", "ignore_eos": True}
    (filled,) = await post("/infill", n_predict=3, response_fields=fields, **around)
    assert filled.keys() == set(fields)
    await proxy.until_metric("completion_tokens_total", 7)
    body = {"model": "coder", "prompt": "def f(", "suffix": "):", "options": {"num_predict": 2}}
    last = json.loads((await proxy.http.post("/api/generate", json=body)).text.splitlines()[-1])
    assert (last["done"], last["prompt_eval_count"] > 6) == (True, True)
    assert (await proxy.http.get("/props?model=coder")).json()["total_slots"] == 1

    endless = {"n_predict": 4000, "stream": True, **around}
    async with proxy.http.stream("POST", "/infill", json=endless) as response:
        await anext(response.aiter_bytes())
    await until(lambda: not proxy.backend().in_flight)
    await post("/infill", n_predict=1, **around)
    assert await proxy.metric("completion_tokens_total") < 500


async def test_an_image_goes_to_the_model_that_has_a_projector(lab):
    for name in ("blind", "eyes"):
        (lab.folder / "models" / name).mkdir(parents=True)
        (lab.folder / f"models/{name}/{name}.gguf").symlink_to(installed("smollm2.gguf"))
    write_working_projector(lab.folder / "models/eyes/mmproj-F32.gguf")
    command = [str(installed("llama/bin/llama-server")), "-t", "1", "--offline"]
    folders = {"path": str(lab.folder / "models"), "command": command, "context": "2K"}
    models = {"blind": {}, "eyes": {}, "either": {"backends": "blind", "fallback": "eyes"}}
    proxy = await lab.proxy(folders=folders, models=models)

    async def ask(model, *images):
        body = {"model": model, "prompt": "What?", "images": images, "options": {"num_predict": 1}}
        return await proxy.post("/api/generate", body | {"stream": False})

    image = base64.b64encode(PIXEL).decode()
    for _ in ("by the headers", "by what the servers said"):
        assert "cannot see images" in (await ask("blind", image)).error
        seen, plain = await ask("either", image), await ask("either")
        assert (seen.status, seen.backend, plain.backend) == (200, "eyes", "blind"), seen.error
        assert seen.chunks[0]["prompt_eval_count"] > plain.chunks[0]["prompt_eval_count"] + 4
    refusal = (
        await proxy.post("/infill", {"model": "blind", "input_prefix": "", "input_suffix": ""})
    ).error
    assert (refusal["code"], "Infill is not supported" in refusal["message"]) == (400, True)
