"""Takes the README's picture of the status page: python -m tests.real.screenshot FOLDER"""

import asyncio
import os
import sys
import tempfile
from pathlib import Path

from proxy.gpus import host
from proxy.gpus.amdgpu import AmdReader
from proxy.simulator.model import Script
from tests.support.browser import browser_page
from tests.support.cards import GIB, Sysfs
from tests.support.client import words
from tests.support.lab import Lab

VIEWS = {"light": (1200, "light"), "dark": (1200, "dark"), "phone": (390, "dark")}


def simulate_cards(folder):
    os.environ["TURNOUT_SYSFS"], host.PROC = str(folder / "sys"), folder / "proc"
    sysfs = Sysfs(folder / "sys")
    for card, pci, uuid, pid, name, gib in (
        ("card1", "0000:04:00.0", "1a2b3c4d5e6f7081", 4172, "llama-server", 21.6),
        ("card3", "0000:07:00.0", "8accafcdfee6fc4f", 2210, "python3 ComfyUI/main.py", 6.7),
    ):
        (sysfs.add(card, pci, uuid) / "product_name").write_text("Simulated card")
        sysfs.hold(card, pid, int(gib * GIB))
        (host.PROC / str(pid)).mkdir(parents=True)
        (host.PROC / str(pid) / "comm").write_text(name)


def script(body):
    if "story" in str(body):
        return Script(answer=words(900), seconds_per_token=0.02)
    return Script(words(30), "", pressed_answer=words(20), seconds_per_token=0.02)


async def main(output, folder):
    simulate_cards(folder)
    async with Lab(folder) as lab:
        fast = await lab.server(script=script, models=["qwen"], window=8192, slots=1)
        long = await lab.server("vllm", script, models=["qwen"], window=131072)
        coder = {"command": "llama-server --port {port}", "place_on": "xfx", "vram": "12GiB"}
        proxy = await lab.proxy(
            gpus={"sapphire": "04:00.0", "xfx": "07:00.0"},
            backends={
                "fast": {"url": fast, "gpus": "sapphire"},
                "long": {"url": long, "slots": 2},
                "coder": coder,
            },
            models={"qwen": {"backends": ["fast", "long"], "strategy": "ordered"}},
            clients={"hermes": "h", "webui": "w"},
            gpu_readers=lambda: [AmdReader()],
        )

        def ask(key, prompt, **fields):
            return proxy.chat(prompt, {"x-api-key": key}, model="qwen", stream=True, **fields)

        await ask("h", words(2400), max_tokens=65536)
        await ask("w", words(21000))
        running = asyncio.gather(*(ask("w", "story") for _ in range(4)))
        await proxy.until_queued(1)
        await asyncio.sleep(5)  # for the speeds to settle
        async with browser_page() as page:
            await page.goto(proxy.url)
            await page.locator("#recent td").first.wait_for()
            for name, (width, scheme) in VIEWS.items():
                await page.set_viewport_size({"width": width, "height": 600})
                await page.emulate_media(color_scheme=scheme)
                await page.screenshot(path=output / f"status-{name}.png", full_page=True)
        await running


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(Path(sys.argv[1]), Path(scratch)))
