"""Real Chromium, kept from calling anything but the page."""

import contextlib
import shutil

from playwright.async_api import async_playwright

_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--no-proxy-server"]
_ON_LOOPBACK = "--host-resolver-rules=MAP *.test 127.0.0.1"


@contextlib.asynccontextmanager
async def browser_page(**options):
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "chromium is not on the PATH"
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=program, args=[*_QUIET, _ON_LOOPBACK]
        )
        page = await browser.new_page(**options)
        page.set_default_timeout(20_000)
        yield page
        await browser.close()
