"""The cards, the backends and their controls."""

import asyncio
import os
import re
import signal

from playwright.async_api import expect
from starlette.responses import HTMLResponse

from proxy.gpus.amdgpu import AmdReader
from tests.page.browser import LONG_NAME, MARKUP, button, go_to, hosted, one_card, opened, row
from tests.support.cards import GIB
from tests.support.gguf_files import write_model
from tests.support.isolation import on_loopback_only
from tests.support.processes import TURNOUT, Program, serving
from tests.support.waiting import until


@on_loopback_only
async def test_a_card_is_pictured_shared_and_taken_back(lab, monkeypatch):
    sysfs = one_card(lab, monkeypatch)
    sysfs.hold("card1", os.getpid(), 3 * GIB)

    backends = {"one": hosted("one", 12), "two": hosted("two", 10)}
    backends["huge"] = hosted("huge", 30, preload=True)
    backends["own"] = {"url": await lab.server(), "gpus": "xfx", "min_free_vram": "22GiB"}
    backends["site"] = await lab.serve(HTMLResponse("<h1>Not Found</h1>", 404))
    proxy = await lab.proxy(
        backends=backends,
        gpus={"xfx": {"pci": "04:00.0", "reserve": "2GiB"}},
        gpu_readers=lambda: [AmdReader()],
    )
    async with opened(proxy.url) as page:
        await expect(row(page, "huge")).to_contain_text(re.compile("no room.*it needs 30"))
        await expect(row(page, "own")).to_contain_text("short of memory")
        await expect(row(page, "site")).to_contain_text("its url may be wrong")
        await expect(page.locator("#backends [data-state=up]")).to_have_count(0)

        await button(page, "Load one").click()
        parts = ["one: 12.0 GiB", "own: about 3.0 GiB", "free: 7.0 GiB", "reserve: 2.0 GiB"]
        await expect(page.locator(".legend li")).to_have_text(parts)
        await button(page, "Log of one").click()
        await expect(page.locator("#log pre")).to_contain_text("one is loading")
        await page.keyboard.press("Escape")

        (pause := sysfs.root / "one.paused").touch()
        holding = asyncio.create_task(proxy.chat(model="one"))
        await until(lambda: proxy.backend("one").in_flight)
        waiting = asyncio.create_task(proxy.chat(model="two"))
        await expect(page.locator("#queue")).to_contain_text("the card xfx, held by one (replying)")
        pause.unlink()
        await holding
        await go_to(page, "Requests")
        await page.get_by_label("Request id").fill((await waiting).headers["x-request-id"])
        await page.keyboard.press("Enter")
        await expect(page.locator("#request ol")).to_contain_text(
            re.compile("Waiting for the card xfx, held by one.*load its model", re.DOTALL)
        )
        await page.keyboard.press("Escape")

        await go_to(page, "Overview")
        await button(page, "Take back: xfx").click()
        await expect(page.locator("#cards")).to_contain_text("taken back until")
        for name in ("own", "two"):
            await expect(row(page, name)).to_contain_text("no requests while xfx is taken back")
        await expect(button(page, "Load two")).to_be_hidden()
        await expect(page.get_by_role("meter")).to_have_attribute("aria-valuenow", "13")
        await button(page, "Give to Turnout: xfx").click()
        await button(page, "Load two").click()
        await expect(row(page, "two")).to_have_attribute("data-state", "up")
        await button(page, "Unload two").click()
        await expect(row(page, "two")).to_have_attribute("data-state", "stopped")


@on_loopback_only
async def test_another_machines_cards_and_models_are_shown_under_its_name(lab, monkeypatch):
    one_card(lab, monkeypatch).hold("card1", os.getpid(), 6 * GIB)
    server = await lab.server("ollama", models=["sim", MARKUP], unloaded={MARKUP})
    back = await lab.proxy(server, gpus={"rx": "04:00.0"}, gpu_readers=lambda: [AmdReader()])
    wake = {"mac": "02:00:00:aa:bb:cc", "to": "127.0.0.1"}
    front = await lab.proxy(backends={"pc": {"url": back.url, "wake": wake}})
    async with opened(front.url) as page:
        card = page.locator("#cards li.panel")
        await expect(card).to_contain_text(re.compile("pc/rx.*18.0 GiB free", re.DOTALL))
        await expect(card.get_by_role("button")).to_have_count(0)
        await expect(row(page, "pc")).to_contain_text(f"sim (loaded), {MARKUP}")
        await go_to(page, "Models")
        await button(page, f"Load {MARKUP}").click()
        await expect(page.locator("#notices")).to_contain_text(f"{MARKUP} is loaded on pc.")
        await go_to(page, "Overview")
        await back.stop()
        await expect(row(page, "pc")).to_contain_text("asleep")
        await expect(button(page, "Wake pc")).to_be_visible()
        await expect(card).to_contain_text("free memory unknown")


@on_loopback_only
async def test_the_demo_has_something_in_every_part(lab):
    with Program([*TURNOUT, "demo", "--listen", "127.0.0.1:0"], lab.folder / "log") as demo:
        async with opened(*(await demo.says("Status page: (.*)/ui(#key=.*)")).groups()) as page:
            for part in ("#queue tbody tr", "#profiles button"):
                await expect(page.locator(part).first).to_be_visible(timeout=60_000)
            await expect(page.locator(".legend").last).to_contain_text("coder")
            for chart in await page.locator("#charts svg").all():
                label = re.compile(r"at most [0.]*[1-9]")
                await expect(chart).to_have_attribute("aria-label", label, timeout=60_000)
                await expect(chart.locator(".line")).to_have_attribute(
                    "d", re.compile(r"^M[\d.]+ ")
                )
            assert await page.locator("#charts svg").count() == 4
            assert "key" not in page.url
            scale = page.locator("figure", has_text="Cached share")
            await expect(scale.locator(".scale span")).to_have_text(["100%", "50%", "0%"])
            await expect(scale.locator(".times span")).to_have_text([re.compile(r"\d:\d\d")] * 2)
            for view, part in {
                "Usage": "#usage tbody tr",
                "Requests": "[data-state=overflow]",
            }.items():
                await go_to(page, view)
                await expect(page.locator(part).first).to_be_visible(timeout=60_000)
        demo.process.send_signal(signal.SIGINT)
        assert await demo.exit_status() == 0


@on_loopback_only
async def test_loads_that_wait_say_why_leave_the_page_alive_and_can_be_cancelled(lab, monkeypatch):
    sysfs = one_card(lab, monkeypatch)
    names = [f"m{n}" for n in range(7)]
    backends = {name: hosted(name, 14) for name in ("one", *names)}
    proxy = await lab.proxy(
        backends=backends, gpus={"xfx": "04:00.0"}, gpu_readers=lambda: [AmdReader()]
    )
    (pause := sysfs.root / "one.paused").touch()
    holding = asyncio.create_task(proxy.chat(model="one"))
    await until(lambda: proxy.backend("one").in_flight, 60)
    async with opened(proxy.url) as page:
        await row(page, "m0").locator(".load").click(click_count=6)
        for name in names[1:]:
            await button(page, f"Load {name}").click()
        await expect(page.locator("#summary")).to_contain_text("7 queued")
        await page.reload()
        await expect(row(page, "m0")).to_contain_text(re.compile("held by one.*Loading…", re.S))
        await go_to(page, "Models")
        await expect(row(page, "m0", "models")).to_contain_text("Loading…")
        await go_to(page, "Overview")
        for name in names[1:]:
            await button(page, f"Cancel loading {name}").click()
        await expect(page.locator("#summary")).to_contain_text("1 queued")
        pause.unlink()
        await holding
        await expect(page.locator("#notices")).to_contain_text("m0 is loaded.", timeout=60_000)


@on_loopback_only
async def test_the_profile_in_force_is_shown_and_a_switch_says_that_it_edits_it(lab):
    profiles = {"render": {"backends": {"a": {"enabled": False}}}, "day": {}}
    proxy = await lab.proxy(await lab.server(), await lab.server(), profiles=profiles)
    async with opened(proxy.url) as page:
        await expect(page.get_by_text("Turnout is ready.")).to_be_visible()
        in_force = page.locator("#profiles [aria-pressed=true]")
        await button(page, "render").click()
        await expect(in_force).to_have_text("render")
        await expect(row(page, "a")).to_contain_text("This edits the profile render.")
        await expect(row(page, "b")).not_to_contain_text("profile")
        await row(page, "a").get_by_role("switch").click()
        await expect(page.locator("#notices")).to_contain_text("change was made in that profile")
        proxy.path.write_text("bakends: {}")
        await expect(page.locator("#notices")).to_contain_text("was not applied")
        await button(page, "day").click()
        await expect(page.locator("#notices")).to_contain_text("That was refused")
        await expect(in_force).to_have_text("render")


@on_loopback_only
async def test_with_no_config_file_nothing_is_offered_that_needs_one(lab, monkeypatch):
    one_card(lab, monkeypatch)
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    write_model(lab.folder / f"models/{LONG_NAME}.gguf")
    async with serving(lab.folder, "--folder", "models") as (_, url), opened(url) as page:
        await expect(page.locator("#cards")).to_contain_text("free of 24.0 GiB")
        await expect(page.get_by_text("needs a config file")).to_be_visible()
        await expect(page.locator("#cards").get_by_role("button")).to_have_count(0)
        await expect(page.get_by_role("switch")).to_have_count(0)
        await expect(page.locator("#notices")).to_contain_text("llama-server")
        await expect(page.get_by_text("Turnout is ready.")).to_be_hidden()
        await button(page, f"Load {LONG_NAME}").click()
        await expect(page.locator("#notices")).to_contain_text(f"Loading {LONG_NAME} failed")
        await expect(row(page, LONG_NAME).locator(".state")).to_have_text("failed to start")
