"""Real Chromium, kept from calling anything but the page, and what the page's tests share."""

import contextlib
import shutil
import sys

from playwright.async_api import async_playwright, expect

from tests.support.cards import Sysfs
from tests.support.engines import ROOT

MARKUP = "<img src=x onerror=alert(1)>"
LONG_NAME = "Mistral-Small-3.2-24B-Instruct-2506-UD-Q4_K_XL"
_WHAT_STICKS_OUT = """[...document.querySelectorAll("html, main, #notices, #turns, .table")]
    .filter((each) => each.scrollWidth > each.clientWidth)
    .map((each) => each.outerHTML.slice(0, 60))"""

_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--no-proxy-server"]
_ON_LOOPBACK = "--host-resolver-rules=MAP *.test 127.0.0.1"
expect.set_options(timeout=30_000)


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


@contextlib.asynccontextmanager
async def opened(url, fragment="", **options):
    """In any test, no script may fail, no text become markup, and no other host be asked.

    Every view must also fit a phone, with whatever the test has left in it.
    """
    async with browser_page(**options) as page:
        urls, faults = [], []
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda error: faults.append(error))
        await page.goto(f"{url}/ui/{fragment}")
        yield page
        await page.keyboard.press("Escape")
        await page.set_viewport_size({"width": 360, "height": 700})
        for link in await page.locator("nav a:visible").all():
            await link.click()
            await expect(link).to_have_attribute("aria-current", "page")
            assert await page.evaluate(_WHAT_STICKS_OUT) == []
        assert (faults, await page.locator("img[src=x]").count()) == ([], 0)
        assert all(each.startswith((url, "data:")) for each in urls)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def row(page, name, table="backends"):
    return page.locator(f'#{table} tr[data-key="{name}"]')


async def go_to(page, view):
    """The view changes some time after the click, and until then a locator finds the old one."""
    link = page.get_by_role("navigation").get_by_role("link", name=view)
    await link.click()
    await expect(link).to_have_attribute("aria-current", "page")


async def ask(page, question):
    await expect(button(page, "Send")).to_be_enabled()
    await page.get_by_label("Message").fill(question)
    await page.keyboard.press("Enter")


def one_card(lab, monkeypatch):
    monkeypatch.setenv("TURNOUT_SYSFS", str(lab.folder / "sys"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    sysfs = Sysfs(lab.folder / "sys")
    sysfs.add("card1", "0000:04:00.0", "1a2b3c4d5e6f7081")
    return sysfs


def hosted(name, gib, **more):
    command = [sys.executable, "-m", "tests.support.gpu_server", name, "--port", "{port}"]
    return {
        "command": [*command, "--gib", str(gib)],
        "place_on": "xfx",
        "vram": f"{gib}GiB",
        **more,
    }
