"""Takes the manual's pictures of the page: python -m tests.page.screenshot FOLDER

The playground is pictured with the real thinker's recorded reply, and the rest with the demo.
"""

import asyncio
import sys
import tempfile
from pathlib import Path

from tests.page.browser import ask, browser_page, button, go_to
from tests.support.isolation import enter_loopback_only
from tests.support.lab import Lab
from tests.support.processes import TURNOUT, Program
from tests.support.recorder import Recorder
from tests.thinker.conftest import RECORDING
from tests.thinker.test_replies import QUESTION

SECONDS_OF_HISTORY = 100


async def of_the_demo(page, output, folder):
    with Program([*TURNOUT, "demo"], folder / "log") as demo:
        url = (await demo.says(r"Status page: (.*)"))[1]
        await asyncio.sleep(SECONDS_OF_HISTORY)
        await page.goto(url)
        await page.locator("#queue td").first.wait_for(timeout=60_000)
        await page.screenshot(path=output / "overview.png")
        await go_to(page, "Requests")
        await page.get_by_label("Model", exact=True).select_option("writer")
        await page.locator("#recent [data-state=ok]", has_text="writer").locator("a").first.click()
        await page.locator("#notes li").first.wait_for()
        await page.locator("#request").screenshot(path=output / "timeline.png")


async def of_the_playground(page, output, folder):
    async with Lab(folder) as lab:
        backends = {"llama": await lab.serve(Recorder(RECORDING))}
        models = {"SmolLM3-3B": {"backends": "llama", "defaults": {"temperature": 0}}}
        proxy = await lab.proxy(backends=backends, models=models)
        await page.set_viewport_size({"width": 1000, "height": 620})
        await page.goto(f"{proxy.url}/ui#/playground")
        await button(page, "Options").click()
        await page.get_by_label("Output limit").fill("100")
        await button(page, "Options (1 set)").click()
        await ask(page, QUESTION)
        await page.get_by_text("first token after").wait_for()
        await page.screenshot(path=output / "playground.png")


async def main(output, folder):
    async with browser_page(viewport={"width": 1200, "height": 1120}) as page:
        await of_the_demo(page, output, folder)
        await of_the_playground(page, output, folder)


if __name__ == "__main__":
    enter_loopback_only()
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(Path(sys.argv[1]), Path(scratch)))
