"""The output that the manual shows. Each piece comes from a run over a simulated server."""

import asyncio
import re

from proxy.simulator.model import Script
from tests.support.cards import GIB, Sysfs
from tests.support.client import bearer, words
from tests.support.gguf_files import write_model
from tests.support.lab import config_text
from tests.support.processes import serving, turnout

_BLOCK = re.compile(r"(<!-- output: (\w+) -->\n```\w*\n).*?```", re.DOTALL)
_THINKS = Script("The user wants a capital.", "", "Paris.", seconds_per_token=0.05)


async def outputs(lab):
    sysfs = Sysfs(lab.folder / "sys")
    sysfs.add("card1", "0000:04:00.0", "1a2b3c4d5e6f7081")
    variables = {"TURNOUT_SYSFS": str(sysfs.root), "PATH": "/usr/bin:/bin"}
    write_model(lab.folder / "coder.gguf", 13 * GIB)
    server = await lab.server(script=_THINKS, models=["qwen"], window=2000)
    config = {"backends": {"main": server}, "clients": {"ann": "hers", "bo": "his"}}
    config |= {"state": "state", "model_defaults": {"read_ahead": False}}
    (lab.folder / "routes.yaml").write_text(config_text(config))

    async def command(line, *more):
        done = await asyncio.to_thread(turnout, *line.split(), *more, cwd=lab.folder, env=variables)
        assert done.returncode == 0, done.stderr
        return f"$ turnout {line}\n{done.stdout}"

    async with serving(lab.folder, env=variables) as (program, url):
        client = await lab.client(url)
        asked = {"model": "qwen", "stream": True}
        await client.chat("What is the capital of France?", bearer("his"), **asked)
        reply = await client.chat("And of Spain?", bearer("hers"), **asked)
        overflow = await client.chat(words(3000), bearer("hers"), model="qwen")
        identity = reply.headers["x-request-id"]
        return {
            "log": (await program.says(f".*id={identity}\n"))[0],
            "overflow": f"{overflow.response.text}\n",
            "usage": await command("usage", "--url", url),
            "fit": await command("fit coder.gguf --context 32K"),
        }


def with_outputs(page, found):
    return _BLOCK.sub(lambda block: f"{block[1]}{found[block[2]]}```", page)


def shape_of(page):
    """Times, ids and the widths of columns differ from run to run, and so does a short wait."""
    return re.sub(r"(?:\b[0-9a-f]{16}\b|queued=[\d.]+|[\d ])+", " ", page)
