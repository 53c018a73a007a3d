"""From a folder to an answer, with the real llama-server."""

import asyncio
import json
import os
import re
import subprocess

import pytest

from proxy.config.flags import LlamaFlags, read_llama_flags
from proxy.gpus.amdgpu import AmdReader
from proxy.modelfiles.headers import HeaderCache
from proxy.modelfiles.memory import from_header
from tests.support.cards import GIB, Sysfs
from tests.support.client import user, words
from tests.support.engines import RECENT, installed, llama_server
from tests.support.gguf_files import write_working_draft_head
from tests.support.processes import serving, turnout
from tests.support.waiting import until

MIB = 1 << 20


def with_llama_cpp(home):
    return {"PATH": f"{installed('llama/bin')}:{os.defpath}", "HOME": str(home)}


async def test_one_command_serves_every_kind_of_model_in_a_folder(lab):
    (models := lab.folder / "my models/Q8_0").mkdir(parents=True)
    split = [installed("llama/bin/llama-gguf-split"), "--split-max-size", "80M"]
    subprocess.run([*split, installed("smollm2.gguf"), models / "SmolLM2"], check=True)
    assert len(list(models.iterdir())) == 2
    (models.parent / "encoders").symlink_to(installed("encoders"))
    with installed("smollm2.gguf").open("rb") as whole:
        (models.parent / "half.gguf").write_bytes(whole.read(3 << 20))
    environment = with_llama_cpp(lab.folder)
    async with serving(lab.folder, "--folder", "my models", env=environment) as (program, url):
        client = await lab.client(url)
        windows = {name: entry["context_length"] for name, entry in (await client.models()).items()}
        assert windows == {"SmolLM2": 8192, "minilm": 512, "marco": 512}
        reply = await client.sdk().chat.completions.create(
            model="SmolLM2",
            messages=[user("What is the capital of France?")],
            temperature=0,
            max_tokens=20,
        )
        assert "Paris" in reply.choices[0].message.content
        texts = ["A cat sleeps.", "A kitten naps.", "Interest rates rose."]
        vectors = [
            each.embedding
            for each in (await client.sdk().embeddings.create(model="minilm", input=texts)).data
        ]
        near, far = (sum(a * b for a, b in zip(vectors[0], v, strict=True)) for v in vectors[1:])
        assert near > far + 0.3
        long = {"model": "minilm", "input": [texts[1], "A cat sleeps. " * 300]}
        short, cut = (await client.http.post("/api/embed", json=long)).json()["embeddings"]
        assert sum(a * b for a, b in zip(short, cut, strict=True)) > far + 0.2
        assert (await client.post("/api/embed", long | {"truncate": False})).status == 400
        ranking = {
            "model": "marco",
            "query": "What happened to interest rates?",
            "documents": texts,
        }
        results = (await client.http.post("/v1/rerank", json=ranking)).json()["results"]
        assert max(results, key=lambda each: each["relevance_score"])["index"] == 2
        assert {n: e["context_length"] for n, e in (await client.models()).items()} == windows
        await program.says("half.gguf is not served: it has only 2% of its bytes")


async def test_a_prompt_that_outgrows_the_window_is_answered_after_a_restart(lab, monkeypatch):
    """The card is simulated, and decides only the window."""
    monkeypatch.setenv("TURNOUT_SYSFS", str(lab.folder / "sys"))
    sysfs, taken = Sysfs(lab.folder / "sys"), 22 * GIB + 24 * MIB
    sysfs.add("card1", "0000:04:00.0", "1a2b3c4d5e6f7081")
    sysfs.hold("card1", os.getpid(), taken)
    folder = {
        "path": str(installed("smollm2.gguf")),
        "command": [str(installed("llama/bin/llama-server"))],
    }
    proxy = await lab.proxy(folders=folder, gpu_readers=lambda: [AmdReader()])
    assert (await proxy.chat(model="smollm2", max_tokens=1)).status == 200
    assert proxy.backend("smollm2").lifecycle.measurements.context == 4096
    sysfs.hold("card1", os.getpid(), -taken)
    await until(lambda: proxy.backend("smollm2").lifecycle.window.after_a_restart)
    reply = await proxy.chat(words(4200), model="smollm2", max_tokens=1)
    assert (reply.error, reply.usage["prompt_tokens"] > 4200) == (None, True)


@pytest.mark.parametrize("is_whole", [True, False])
async def test_a_draft_head_is_used_and_one_that_fails_is_left_out(lab, is_whole):
    (folder := lab.folder / "models").mkdir()
    (model := folder / "smol-Q8_0.gguf").symlink_to(installed("smollm2.gguf"))
    write_working_draft_head(folder / "eagle3-smol-F32.gguf", model, is_whole=is_whole)
    command = [str(installed(f"{RECENT}/bin/llama-server"))]
    proxy = await lab.proxy(folders={"path": str(folder), "command": command})
    question = "What is the capital of France?"
    reply = await proxy.chat(question, model="smol-Q8_0", temperature=0, max_tokens=12)
    assert "Paris" in reply.content
    assert bool(reply.response.json()["timings"].get("draft_n")) is is_whole


@pytest.mark.parametrize("cache", ["f16", "q8_0"])
@pytest.mark.parametrize("window", [1024, 8192, 32768])
async def test_the_estimate_is_within_5_percent_of_what_is_allocated(tmp_path, window, cache):
    model, flags = str(installed("smollm2.gguf")), ["-c", str(window), "-ctk", cache, "-ctv", cache]
    async with llama_server(tmp_path, *flags, "-lv", "4", "-fit", "off") as server:
        buffers = re.findall(r"buffer size = +([\d.]+) MiB", server.program.output)
    allocated = sum(map(float, buffers)) * MIB
    result = turnout(
        "fit", model, "--json", "--", *flags, cwd=tmp_path, env=with_llama_cpp(tmp_path)
    )
    by_the_tool = json.loads(result.stdout)
    header = HeaderCache().of([model])[model]
    by_the_header = from_header(header, LlamaFlags(read_llama_flags(flags, {})), on_cards=False)
    assert by_the_tool["source"] == "llama-fit-params"
    assert [by_the_tool["total_bytes"], by_the_header.total] == pytest.approx(
        [allocated] * 2, rel=0.05
    )


async def test_a_damaged_model_fails_with_its_cause_and_check_says_so_first(lab):
    with installed("smollm2.gguf").open("rb") as whole:
        (path := lab.folder / "half.gguf").write_bytes(whole.read(3 << 20))
    command = [str(installed("llama/bin/llama-server")), "-m", str(path), "--port", "{port}"]
    proxy = await lab.proxy(backends={"sim": {"command": command}})
    message = (await proxy.chat()).error["message"]
    assert re.search(r"exited with status 1: [^|]*model is corrupted or incomplete\)", message), (
        message
    )
    checked = await asyncio.to_thread(turnout, "check", "-c", proxy.path, "--url", proxy.url)
    assert "half.gguf is unusable: it has only 2% of its bytes" in checked.stderr
