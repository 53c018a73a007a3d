"""The prompt tokens that are read while an agent's user waits: python -m tests.bench.cache"""

import asyncio
import contextlib
import io
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from starlette.requests import Request
from starlette.responses import Response

from tests.bench.agent_requests import AGENTS, ANSWER, WINDOW, record, script_for
from tests.bench.paired import print_table
from tests.support.client import CHAT, assistant
from tests.support.engines import RECENT, installed, llama_server
from tests.support.isolation import enter_loopback_only
from tests.support.lab import Lab

TEMPLATES = {
    "Qwen3.5": "Qwen3.5-4B",
    "Qwen3-Coder": "Qwen3-Coder",
    "gpt-oss": "openai-gpt-oss-120b",
    "Gemma 4": "google-gemma-4-31B-it",
    "GLM-4.7": "GLM-4.7-Flash",
}
SETTINGS = ({"read_ahead": False}, {}, {"steady_prompt": True})
MOST_BEYOND_THE_NEW, MOST_FOR_A_CONVERSATION = 20, 400


def write_tiny_model(path):
    """It has SmolLM2's tokenizer, and one layer of random weights that reads a prompt at once."""
    width, writer, chance = 32, gguf.GGUFWriter(path, "llama"), np.random.default_rng(1)
    fields = gguf.GGUFReader(installed("smollm2.gguf")).fields
    for name, field in fields.items():
        if name.startswith("tokenizer.ggml."):
            writer.add_key_value(name, field.contents(), *field.types)
    sizes = {"embedding_length": width, "feed_forward_length": width, "context_length": WINDOW}
    for name, size in (sizes | {"block_count": 1, "attention.head_count": 1}).items():
        writer.add_uint32(f"llama.{name}", size)
    writer.add_float32("llama.attention.layer_norm_rms_epsilon", 1e-5)
    squares = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    shapes = {f"blk.0.{name}": (width, width) for name in squares}
    shapes |= dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), (width,))
    shapes["token_embd"] = (len(fields["tokenizer.ggml.tokens"].data), width)
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", chance.normal(0, 0.1, shape).astype(np.float32))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()


class Count(NamedTuple):
    read: int
    new: int  # These follow the last answer.


class ScriptedWriter:
    """Stands before a real server, which renders, caches and reads every prompt.

    Only the replies are scripted, since the recorded requests quote them. The real server is
    given each answer to hold, as it would after writing it.
    """

    def __init__(self, real, scripted):
        self._real, self._scripted, self.counts = real, scripted, []

    async def __call__(self, scope, receive, send):
        request = Request(scope, receive)
        server = self._real
        if scope["path"] == CHAT:
            await self._read(await request.json())
            server = self._scripted
        answer = await server.request(request.method, scope["path"], content=await request.body())
        kind = answer.headers.get("content-type")
        await Response(answer.content, answer.status_code, media_type=kind)(scope, receive, send)

    async def _post(self, path, body):
        answer = await self._real.post(path, json=body)
        assert answer.status_code == 200, answer.text
        return answer.json()

    async def _read(self, body):
        prompt = (await self._post("/apply-template", body))["prompt"]
        read = await self._post("/completion", {"prompt": prompt, "n_predict": 0})
        new = await self._post("/tokenize", {"content": prompt.rpartition(ANSWER)[2]})
        script = SCRIPT(body)
        if script.reasoning:
            self.counts.append(Count(read["timings"]["prompt_n"], len(new["tokens"])))
        if script.answer:
            turn = assistant(script.answer, reasoning_content=script.reasoning)
            going_on = {"continue_final_message": True, "add_generation_prompt": False}
            written = body | going_on | {"messages": [*body["messages"], turn]}
            held = (await self._post("/apply-template", written))["prompt"]
            await self._post("/completion", {"prompt": held, "n_predict": 0})


SCRIPT = script_for(str)


async def replay(folder, engine, runs, settings):
    """Returns the counts of the first request of each run."""
    async with Lab(folder) as lab:
        simulated = await lab.server(script=SCRIPT, window=WINDOW, keeps_last_prompt=True)
        scripted = await lab.client(simulated.url)
        writer = ScriptedWriter((await lab.client(engine.url)).http, scripted.http)
        model = {"backends": "a", "aliases": "claude-*", **settings}
        proxy = await lab.proxy(await lab.serve(writer), models={"qwen": model}, poll="1h")
        firsts = []
        for run in runs:
            writer.counts.clear()
            for sent in run:
                answer = await proxy.http.post(
                    sent.path, headers=sent.headers, content=sent.content
                )
                assert answer.status_code == 200, answer.text
            firsts.append(writer.counts[0])
            await proxy.until_read_ahead(100)
        return firsts


async def row(folder, template, runs):
    results = []
    for settings in SETTINGS:
        file = installed(f"{RECENT}/templates/{template}.jinja")
        flags = ("-m", folder / "tiny.gguf", "-c", WINDOW, "--chat-template-file", file)
        async with llama_server(folder, *flags, build=RECENT) as engine:
            results.append(await replay(folder, engine, runs, settings))
    without, default, steady = results
    turn, conversation = default[1], steady[-1].read
    is_met = turn.read <= turn.new + MOST_BEYOND_THE_NEW and conversation <= MOST_FOR_A_CONVERSATION
    cells = (default[0].read, turn.new, without[1].read, turn.read, default[-1].read, conversation)
    return [f"{each:,}" for each in cells], is_met


async def main(folder):
    write_tiny_model(folder / "tiny.gguf")
    rows, verdicts = [], []
    for agent, run in AGENTS.items():
        (own := folder / agent.replace(" ", "-")).mkdir()
        with contextlib.redirect_stdout(io.StringIO()):
            runs = await record(own, run)
        for name, template in TEMPLATES.items():
            cells, is_met = await row(folder, template, runs)
            rows.append((agent, name, *cells))
            verdicts.append(is_met)
            print(*rows[-1], file=sys.stderr, flush=True)
    titles = ("Agent", "Template", "First prompt", "New in a turn", "Read without `read_ahead`")
    print_table((*titles, "Read with it", "New conversation", "With `steady_prompt`"), rows)
    return all(verdicts)


if __name__ == "__main__":
    enter_loopback_only()
    with tempfile.TemporaryDirectory() as scratch:
        if not asyncio.run(main(Path(scratch))):
            sys.exit("Turnout missed a goal")
