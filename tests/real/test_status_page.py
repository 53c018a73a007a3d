import asyncio
import os

from playwright.async_api import expect

from proxy.gpus.amdgpu import AmdReader
from proxy.simulator.model import Script
from tests.support.browser import browser_page
from tests.support.cards import GIB, Sysfs
from tests.support.isolation import on_loopback_only

MARKUP = "<img src=x onerror=alert(1)>"
expect.set_options(timeout=20_000)


@on_loopback_only
async def test_it_is_live_works_by_keyboard_and_keeps_names_as_text(lab, monkeypatch):
    monkeypatch.setenv("TURNOUT_SYSFS", str(lab.folder / "sys"))
    sysfs = Sysfs(lab.folder / "sys")
    sysfs.add("card1", "0000:04:00.0")
    sysfs.hold("card1", os.getpid(), 6 * GIB)
    script = Script("hm", "", pressed_answer="Yes.", pause_at=0)
    server = await lab.server(script=script, models=[MARKUP], slots=1)
    proxy = await lab.proxy(backends={"a/b #1": server}, gpu_readers=lambda: [AmdReader()])
    async with browser_page() as page:
        urls, faults = [], []
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda error: faults.append(error))
        await page.goto(proxy.url)
        await expect(page.get_by_role("meter")).to_have_attribute("aria-valuenow", "25")
        await expect(page.locator("#cards")).to_contain_text(f"(pid {os.getpid()}): 6.0 GiB")

        replies = asyncio.gather(proxy.chat(model=MARKUP), proxy.chat(model=MARKUP))
        await expect(page.locator("#queue")).to_contain_text("all 1 of its slots are busy")
        server.gate.set()
        await replies
        await expect(page.locator("#recent")).to_contain_text("asked for the answer")
        await expect(page.locator("#backends")).to_contain_text(MARKUP)
        assert await page.locator("img").count() == 0

        await page.keyboard.press("Tab")
        for enabled in (False, True):  # the focus must outlast the refreshes between
            await page.keyboard.press("Space")
            await expect(page.get_by_role("switch")).to_be_checked(checked=enabled)
            assert proxy.backend("a/b #1").enabled == enabled

        proxy.path.write_text("bakends: {}")
        await expect(page.locator("#problems")).to_contain_text("did you mean `backends`?")
        await page.keyboard.press("Space")
        await expect(page.locator("#refusal")).to_contain_text("fix the file first")

        await page.set_viewport_size({"width": 360, "height": 700})
        assert await page.evaluate("document.documentElement.scrollWidth") <= 360
        backgrounds = set()
        for scheme in ("light", "dark"):
            await page.emulate_media(color_scheme=scheme)
            backgrounds.add(await page.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert (len(backgrounds), faults) == (2, [])
        assert all(url.startswith(proxy.url) for url in urls)


@on_loopback_only
async def test_it_asks_for_the_admin_key_and_says_when_turnout_is_gone(lab):
    _, proxy = await lab.pair(config={"admin_key": "boss"})
    async with browser_page() as page:
        await page.goto(f"{proxy.url}/ui/")
        await page.get_by_label("Admin key").fill("wrong")
        await page.keyboard.press("Enter")
        await expect(page.locator("#connection")).to_have_text("That is not the admin key.")
        await page.get_by_label("Admin key").fill("boss")
        await page.keyboard.press("Enter")
        await expect(page.locator("#summary")).to_contain_text("1 of 1 backends up")
        proxy.turnout.server.abort()
        await expect(page.locator("#connection")).to_have_text("Turnout does not answer.")
