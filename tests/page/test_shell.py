"""What holds in every view: addresses, notices, the keyboard and signing in."""

import asyncio
import contextlib
import re

from playwright.async_api import expect

from proxy.simulator.model import Script
from tests.page.browser import LONG_NAME, MARKUP, ask, button, go_to, opened
from tests.support.isolation import on_loopback_only
from tests.support.lab import config_text
from tests.support.processes import TURNOUT, Program, free_port


@on_loopback_only
async def test_it_is_live_works_by_keyboard_and_in_the_dark_and_keeps_names_as_text(lab):
    script = Script(MARKUP, "", pressed_answer=MARKUP, pause_at=0)
    server = await lab.server(script=script, models=[MARKUP], slots=1)
    proxy = await lab.proxy(backends={"..": server}, capture="all")
    async with opened(proxy.url, permissions=["clipboard-read", "clipboard-write"]) as page:
        replies = asyncio.gather(*(proxy.chat(MARKUP, model=MARKUP, user=MARKUP) for _ in "12"))
        await expect(page.locator("#queue")).to_contain_text("all 1 of its slots are busy")
        server.gate.set()
        await replies
        await expect(page.locator("#backends")).to_contain_text(MARKUP)

        await expect(page.locator("#queue .empty")).to_be_visible()
        await page.get_by_role("link", name="Connect", exact=True).focus()
        await page.keyboard.press("Tab")
        for enabled in (False, True):  # the focus must outlast the refreshes between
            await page.keyboard.press("Space")
            await expect(page.get_by_role("switch")).to_be_checked(checked=enabled)
            assert proxy.backend("..").enabled == enabled

        good = proxy.path.read_text()
        proxy.path.write_text("bakends: {}")
        await expect(page.locator("#notices")).to_contain_text("did you mean backends?")
        await page.keyboard.press("Space")
        await expect(refusal := page.get_by_text("fix the file first")).to_be_visible()
        await go_to(page, "Requests")
        await expect(refusal).to_be_in_viewport(ratio=1)
        proxy.path.write_text(good)
        await expect(page.locator("#notices li")).to_have_count(0)

        await expect(page.locator("#recent [data-state=ok]")).to_have_count(2)
        await page.locator("#recent td a").first.press("Enter")
        await expect(page.locator("#notes")).to_contain_text("asked it again for the answer")
        await page.get_by_text("Attempt 2: from the backend").press("Enter")
        await expect(page.locator("#bodies details[open]")).to_contain_text(MARKUP)
        await button(page, "Copy as curl").press("Enter")
        await expect(button(page, "Copied")).to_be_visible()
        assert f"curl -N {proxy.url}/v1/chat" in await page.evaluate(
            "navigator.clipboard.readText()"
        )
        await page.keyboard.press("Escape")

        await go_to(page, "Usage")
        await page.get_by_label("By", exact=True).select_option("user")
        await expect(page.locator("#usage tbody tr")).to_contain_text(["Total2", f"{MARKUP}2"])
        backgrounds = set()
        for scheme in ("light", "dark"):
            await page.emulate_media(color_scheme=scheme)
            backgrounds.add(await page.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert len(backgrounds) == 2


@on_loopback_only
async def test_a_key_that_is_typed_during_a_restart_is_kept_and_the_viewer_only_looks(lab):
    server, address = await lab.server(), f"127.0.0.1:{free_port()}"
    config = {
        "backends": {"a": server},
        "listen": address,
        "admin_key": "boss",
        "viewer_key": "eye",
    }
    (lab.folder / "routes.yaml").write_text(config_text(config))
    with contextlib.ExitStack() as stack:

        async def start():
            program = Program([*TURNOUT, "serve"], lab.folder / "log", cwd=lab.folder)
            await stack.enter_context(program).says("serving at")
            return program

        program = await start()
        async with opened(f"http://{address}") as page:
            await page.get_by_label("Admin key").fill("wrong")
            await page.keyboard.press("Enter")
            await expect(page.locator("#notices")).to_contain_text("That is not the admin key.")
            program.kill()
            await expect(page.locator("#notices")).to_contain_text("Turnout does not answer.")
            await page.get_by_label("Admin key").fill("eye")
            await page.keyboard.press("Enter")
            await start()
            await expect(page.locator("#summary")).to_contain_text("Backends: 1 up")
            await expect(page.locator("#notices li")).to_have_count(0)
            await expect(page.get_by_role("switch")).to_be_disabled()
            await page.goto(f"http://{address}/ui#/playground")
            await expect(page.locator("#summary")).to_be_visible()
            await expect(page.get_by_role("link", name="Playground")).to_be_hidden()


@on_loopback_only
async def test_signing_out_forgets_the_key_and_the_chat(lab):
    proxy = await lab.proxy(await lab.server(), admin_key="boss")
    async with opened(proxy.url, "#key=boss") as page:
        await go_to(page, "Playground")
        await ask(page, "A secret")
        await expect(page.locator(".answer")).to_have_text("Paris.")
        await button(page, "Sign out").click()
        await expect(page.get_by_label("Admin key")).to_be_visible()
        kept = await page.evaluate("JSON.stringify(sessionStorage) + document.body.textContent")
        assert "boss" not in kept and "A secret" not in kept


@on_loopback_only
async def test_each_view_and_request_has_an_address_that_back_and_reload_keep(lab):
    _, proxy = await lab.pair()
    identity = (await proxy.chat()).headers["x-request-id"]
    async with opened(proxy.url, "#/usage") as page:
        await expect(page.locator("#covered")).to_have_text(re.compile(r"^From .*\d{4}.* to "))
        await go_to(page, "Requests")
        await page.locator("#recent td a").click()
        await expect(page.locator("#notes")).to_contain_text("finished by itself")
        await page.reload()
        await expect(page.get_by_role("dialog")).to_contain_text(identity)
        await page.go_back()
        await expect(page.get_by_role("dialog")).to_be_hidden()
        await page.go_back()
        await expect(page).to_have_title("Usage · Turnout")
        await expect(page.locator("#recent")).to_be_hidden()


@on_loopback_only
async def test_on_a_phone_notices_are_seen_and_dismissed_and_nothing_covers_the_focus(lab):
    server = await lab.server("vllm", models=[LONG_NAME])
    proxy = await lab.proxy(backends={f"{LONG_NAME}-{n}": server for n in range(6)})
    await proxy.chat(model=LONG_NAME)
    is_uncovered = """() => {
        const { x, y, width, height } = document.activeElement.getBoundingClientRect();
        const topmost = document.elementFromPoint(x + width / 2, y + height / 2);
        return document.activeElement.contains(topmost);
    }"""
    async with opened(proxy.url, viewport={"width": 390, "height": 700}) as page:
        await expect(notices := page.locator("#notices li")).to_have_count(6)
        await page.get_by_role("switch").last.focus()
        for key in ["Shift+Tab"] * 8 + ["Tab"] * 12:
            await page.keyboard.press(key)
            assert await page.evaluate(is_uncovered)
        await page.reload()
        await expect(notices.first).to_be_in_viewport(ratio=1)
        await button(page, "Dismiss").first.click()
        await page.reload()
        await expect(notices).to_have_count(5)
        await button(page, "Show 1 dismissed").click()
        await expect(notices).to_have_count(6)
