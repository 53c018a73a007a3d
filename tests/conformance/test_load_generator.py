"""SGLang's own benchmark client, through Turnout, to the real SGLang."""

import asyncio
import json
import subprocess

import pytest

from tests.conformance.conftest import REAL
from tests.conformance.subjects import CORES
from tests.support.engines import clean_environment, installed

pytestmark = pytest.mark.skipif("sglang" not in REAL, reason="it needs ENGINES=sglang")
REQUESTS, TOKENS = 6, 12


@pytest.mark.parametrize("name", ["sglang"], indirect=True)
@pytest.mark.parametrize("api", ["sglang-oai", "sglang-oai-chat"])
async def test_bench_serving(lab, proxy, api):
    before, results = await proxy.metric("requests_total"), lab.folder / "results.jsonl"
    arguments = (
        f"sglang.benchmark.server_traffic --backend {api} --base-url {proxy.url}"
        " --served-model-name sim"
        f" --dataset-name random-ids --random-input-len 60 --random-output-len {TOKENS}"
        f" --random-range-ratio 1 --num-prompts {REQUESTS} --warmup-requests 0 --disable-tqdm"
    ).split()
    files = ["--model", installed("smollm2"), "--output-file", results]
    run = await asyncio.to_thread(
        subprocess.run,
        [installed("front-sglang/bin/python"), CORES / "sglang_on_cpu.py", *arguments, *files],
        env=clean_environment(lab.folder) | {"HF_HUB_OFFLINE": "1"},
        cwd=lab.folder,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    figures = json.loads(results.read_text())
    assert (figures["completed"], figures["total_output_tokens"]) == (REQUESTS, REQUESTS * TOKENS)
    assert await proxy.metric("requests_total") - before == REQUESTS
