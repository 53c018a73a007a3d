"""The list of models, pulling, the probe's findings and the clients' settings."""

import asyncio
import re

from playwright.async_api import expect

from tests.page.browser import LONG_NAME, button, go_to, opened, row
from tests.support.gguf_files import write_model
from tests.support.hub import hub_in_use
from tests.support.isolation import on_loopback_only
from tests.support.processes import serving, turnout


@on_loopback_only
async def test_an_empty_turnout_leads_to_a_pull_which_outlasts_a_reload(lab, monkeypatch):
    hub = await hub_in_use(lab, monkeypatch)
    write_model(hub.root / f"acme/M-GGUF/{LONG_NAME}.gguf", 2 << 20, shape={"block_count": 2})
    hub.stalls_after = (1 << 20) + 1
    async with serving(lab.folder) as (_, url), opened(url) as page:
        await page.get_by_role("link", name="Pull one").click()
        await page.get_by_label("Repository").fill("acme/missing")
        await page.keyboard.press("Enter")
        await expect(page.locator("#notices")).to_contain_text("Pulling acme/missing failed")
        await page.get_by_label("Repository").fill("acme/M-GGUF")
        await page.keyboard.press("Enter")
        await expect(page.locator("#pulls li")).to_contain_text("Taking")
        await page.reload()
        await expect(page.locator("#pulls li")).to_contain_text("1 MiB of 2 MiB")
        await button(page, "Cancel pulling acme/M-GGUF").click()
        await expect(page.locator("#notices")).to_contain_text("was cancelled")
        await page.get_by_label("Repository").fill("acme/M-GGUF")
        await page.keyboard.press("Enter")
        await expect(page.locator("#notices")).to_contain_text(f"It is served as {LONG_NAME}")
        figures = re.compile(r"stopped\s+2 MiB\s+131,072")
        await expect(row(page, LONG_NAME, "models")).to_contain_text(figures)


@on_loopback_only
async def test_the_findings_of_the_button_and_of_the_command_are_shown(lab):
    servers = [await lab.server(models=[name]) for name in "xy"]
    proxy = await lab.proxy(*servers, admin_key="boss")
    async with opened(proxy.url, "#key=boss") as page:
        await go_to(page, "Models")
        await expect(page.locator("#pulls")).to_contain_text("serves no folder")
        await button(page, "Probe x").click()
        await row(page, "x", "models").get_by_role("button", name="passed").click()
        calls = page.locator('#findings tr[data-key="Calls a tool"] .state')
        await expect(calls).to_have_text("no")
        await page.keyboard.press("Escape")
        await expect(row(page, "y", "models")).to_contain_text("not probed yet")
        command = ("check", "--probe", "y", "--url", proxy.url)
        await asyncio.to_thread(
            turnout, *command, cwd=lab.folder, env={"TURNOUT_ADMIN_KEY": "boss"}
        )
        await expect(row(page, "y", "models")).to_contain_text("passed")
        await button(page, "Chat with y").click()
        await expect(page.get_by_label("Ask", exact=True)).to_have_value("y")


@on_loopback_only
async def test_an_agents_settings_are_those_that_launch_prints(lab):
    _, proxy = await lab.pair(window=16_000)
    command = ("launch", "codex", "--print", "--url", proxy.url)
    printed = await asyncio.to_thread(turnout, *command, cwd=lab.folder)
    async with opened(proxy.url, "#/connect") as page:
        await expect(page.locator("#urls pre")).to_have_text([f"{proxy.url}/v1", proxy.url])
        launch = f"turnout launch codex --url {proxy.url} --model sim"
        await expect(page.locator("[data-key=codex] pre")).to_have_text([launch, printed.stdout])
        await expect(page.locator("[data-key=hermes]")).to_contain_text("is too short")
        await expect(page.locator("[data-key=codex]")).not_to_contain_text("is too short")
