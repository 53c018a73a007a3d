"""The list of requests, and their timelines."""

import asyncio
import os
import re
import signal

from playwright.async_api import expect

from proxy.gpus.procfs import process_name
from proxy.hosting.reaper import descendants
from proxy.simulator.model import Script
from proxy.state import admin_key
from tests.page.browser import ask, button, go_to, opened, row
from tests.support.client import bearer, words
from tests.support.engines import llama_command
from tests.support.isolation import on_loopback_only
from tests.support.lab import config_text
from tests.support.processes import TURNOUT, Program, free_port
from tests.support.waiting import until
from tests.support.wire import chunk, frame, raw


@on_loopback_only
async def test_it_shows_how_much_of_a_long_prompt_has_been_read(lab):
    server, proxy = await lab.pair()
    progress = frame({"choices": [], "prompt_progress": {"total": 3000, "processed": 2048}})
    server.next_replies.append(raw(progress, gate := asyncio.Event(), chunk("stop", content="Hi")))
    async with opened(proxy.url, "#/requests") as page:
        asking = asyncio.create_task(proxy.chat(words(3000), stream=True))
        await expect(shown := page.get_by_text("read 2,048 of 3,000 prompt tokens")).to_be_visible()
        gate.set()
        await asking
        await expect(shown).to_be_hidden()


@on_loopback_only
async def test_long_lists_are_cut_with_a_notice_and_requests_are_filtered_and_cancelled(lab):
    server = await lab.server(script=Script(pause_at=0), slots=99)
    backends = {f"b{n}": {"url": f"{server.url}", "slots": 1} for n in range(40)}
    backends["gone"] = {"url": server, "enabled": False}
    models = {"sim": {"backends": list(backends)}, "big": {"backends": ["gone"], "fallback": "sim"}}
    clients = {"ann": "hers", "anonymous": {}}
    proxy = await lab.proxy(backends=backends, models=models, clients=clients, poll="5s")
    hers = asyncio.create_task(proxy.chat(headers=bearer("hers"), model="big"))
    await until(lambda: server.active)
    others = asyncio.gather(*(proxy.chat(f"Number {n}") for n in range(149)))
    async with opened(proxy.url, f"#key={admin_key.saved()}") as page:
        await expect(page.locator("#queue .cut")).to_have_text("These are the first 100 of 110.")
        assert (await page.locator("#queue tbody tr").first.bounding_box())["height"] < 100
        await go_to(page, "Requests")
        await expect(page.locator("#recent .cut")).to_contain_text("100 of 150 running")
        await page.get_by_label("Client", exact=True).select_option("ann")
        await expect(page.locator("#recent tbody tr")).to_have_count(1)
        await expect(page.locator("#recent tbody")).to_contain_text("big, served by sim")
        await page.locator("#recent td a").click()
        await button(page, "Cancel this request").click()
        assert (await hers).error["code"] == "cancelled_by_operator"
        await expect(page.locator("#request-about")).to_contain_text("cancelled")
        await expect(page.locator("#notes")).not_to_contain_text("only backend")
        await page.keyboard.press("Escape")
        server.gate.set()
        await others
        await page.get_by_label("Client", exact=True).select_option("")
        await page.get_by_label("Outcome").select_option("ok")
        await expect(page.locator("#recent .cut")).to_contain_text("the latest 50")
        for count in (100, 149):
            await button(page, "Show older requests").click()
            await expect(page.locator("#recent [data-state=ok]")).to_have_count(count)


@on_loopback_only
async def test_a_real_llama_server_is_killed_in_mid_reply(lab):
    command = list(map(str, llama_command("{port}")))
    endless = {"overrides": {"ignore_eos": True, "max_tokens": 1500}, "loops": "keep"}
    proxy = await lab.proxy(backends={"a": {"command": command}}, model=endless | {"resume": False})
    async with opened(proxy.url, "#/playground") as page:
        await page.get_by_label("Message").fill("Tell me a long story.")
        await button(page, "Send").click()
        await expect(page.locator(".thinking")).to_have_text(
            re.compile(r"(\w+\W+){3}"), timeout=90_000
        )
        ours = filter(proxy.backend().lifecycle.owns, descendants(os.getpid()))
        (pid,) = (each for each in ours if process_name(each).startswith("llama"))
        os.kill(pid, signal.SIGKILL)
        await expect(page.locator("#turns [role=status]")).to_contain_text("backend a failed")
        await page.get_by_role("link", name="Timeline").click()
        await expect(page.locator("#request ol")).to_contain_text(
            re.compile(r"load its model.*a failed after \d+ tokens: its reply broke off", re.DOTALL)
        )
        await page.keyboard.press("Escape")
        await go_to(page, "Overview")
        await expect(row(page, "a")).to_contain_text(re.compile("crashed.*killed by signal 9"))
        await button(page, "Log of a").click()
        await expect(page.locator("#log pre")).to_contain_text("smollm2.gguf")
        await page.keyboard.press("Escape")
        await button(page, "Load a").click()
        await expect(row(page, "a")).to_have_attribute("data-state", "up", timeout=90_000)


@on_loopback_only
async def test_a_request_does_not_stay_running_when_turnout_is_killed(lab):
    server, address = await lab.server(script=Script(pause_at=0)), f"127.0.0.1:{free_port()}"
    config = {"backends": {"a": server}, "listen": address, "state": "state"}
    (lab.folder / "routes.yaml").write_text(config_text(config))
    with Program([*TURNOUT, "serve"], lab.folder / "log", cwd=lab.folder) as program:
        await program.says("serving at")
        async with opened(f"http://{address}", "#/playground") as page:
            await ask(page, "Hello")
            await go_to(page, "Requests")
            await page.locator("#recent td a").click()
            await expect(page.locator("#request-about")).to_contain_text("running")
            files = lab.folder.glob
            await until(
                lambda: any(b"turnout_killed" in f.read_bytes() for f in files("state/us*"))
            )
            program.kill()
            await expect(page.locator("#request-about")).to_be_empty()
            await expect(page.locator("#recent .state")).to_have_text("unknown")
            with Program([*TURNOUT, "serve"], lab.folder / "log2", cwd=lab.folder):
                await expect(page.locator("#notes")).to_contain_text("Turnout was killed")
                await expect(page.locator("#recent .state")).to_have_text("failed")
                await expect(page.locator("#turns [role=status]")).to_contain_text("broke")
