"""Takes the manual's pictures of the page, from the demo: python -m tests.real.screenshot FOLDER"""

import asyncio
import sys
import tempfile
from pathlib import Path

from tests.support.browser import browser_page
from tests.support.isolation import enter_loopback_only
from tests.support.processes import TURNOUT, Program

SECONDS_OF_HISTORY = 60


async def main(output, folder):
    with Program([*TURNOUT, "demo"], folder / "log") as demo:
        url = (await demo.says(r"Status page: (.*)"))[1]
        await asyncio.sleep(SECONDS_OF_HISTORY)
        async with browser_page(viewport={"width": 1200, "height": 900}) as page:
            await page.goto(url)
            await page.get_by_label("Message").fill("What is the capital of France?")
            await page.get_by_role("button", name="Send").click()
            await page.locator("#turns").get_by_text("tokens a second").wait_for()
            await page.locator("#queue td").first.wait_for(timeout=60_000)
            await page.evaluate("scrollTo(0, 0)")
            await page.screenshot(path=output / "status-page.png", full_page=True)
            await page.get_by_label("Model", exact=True).select_option("writer")
            await (
                page.locator("#recent [data-state=ok]", has_text="writer")
                .locator("button")
                .first.click()
            )
            await page.locator("#notes li").first.wait_for()
            await page.locator("#request").screenshot(path=output / "timeline.png")
            await page.keyboard.press("Escape")
            await page.set_viewport_size({"width": 390, "height": 800})
            await page.emulate_media(color_scheme="dark")
            await page.evaluate("scrollTo(0, 0)")
            await page.screenshot(path=output / "phone.png", full_page=True)


if __name__ == "__main__":
    enter_loopback_only()
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(Path(sys.argv[1]), Path(scratch)))
