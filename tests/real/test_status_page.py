import asyncio
import contextlib
import os
import re
import signal
import sys

from playwright.async_api import expect
from starlette.responses import HTMLResponse

from proxy.gpus.amdgpu import AmdReader
from proxy.gpus.procfs import process_name
from proxy.hosting.reaper import descendants
from proxy.simulator.model import Script
from proxy.state import admin_key
from tests.support.browser import browser_page
from tests.support.cards import GIB, Sysfs
from tests.support.client import bearer, words
from tests.support.engines import ROOT, llama_command
from tests.support.isolation import on_loopback_only
from tests.support.lab import config_text
from tests.support.processes import TURNOUT, Program, free_port
from tests.support.waiting import until
from tests.support.wire import chunk, frame, raw

MARKUP = "<img src=x onerror=alert(1)>"
expect.set_options(timeout=30_000)


@contextlib.asynccontextmanager
async def opened(url, fragment="", **options):
    """In any test, no script may fail, no text become markup, and no other host be asked."""
    async with browser_page(**options) as page:
        urls, faults = [], []
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda error: faults.append(error))
        await page.goto(f"{url}/ui/{fragment}")
        yield page
        assert (faults, await page.locator("img").count()) == ([], 0)
        assert all(each.startswith(url) for each in urls)
        await page.set_viewport_size({"width": 360, "height": 700})
        assert await page.evaluate("document.documentElement.scrollWidth") <= 360


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def row(page, name):
    return page.locator(f'#backends tr[data-key="{name}"]')


def one_card(lab, monkeypatch):
    monkeypatch.setenv("TURNOUT_SYSFS", str(lab.folder / "sys"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    sysfs = Sysfs(lab.folder / "sys")
    sysfs.add("card1", "0000:04:00.0", "1a2b3c4d5e6f7081")
    return sysfs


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
        await expect(page.locator("#recent [data-state=ok]")).to_have_count(2)
        await expect(page.locator("#backends")).to_contain_text(MARKUP)

        await page.get_by_role("link", name="Backends").focus()
        for key in ("Enter", "Tab"):
            await page.keyboard.press(key)
        for enabled in (False, True):  # the focus must outlast the refreshes between
            await page.keyboard.press("Space")
            await expect(page.get_by_role("switch")).to_be_checked(checked=enabled)
            assert proxy.backend("..").enabled == enabled

        good = proxy.path.read_text()
        proxy.path.write_text("bakends: {}")
        await expect(page.locator("#problems")).to_contain_text("did you mean `backends`?")
        await page.keyboard.press("Space")
        await expect(page.locator("#refusal")).to_contain_text("fix the file first")
        await page.locator("#usage").scroll_into_view_if_needed()
        await expect(page.locator("#refusal")).to_be_in_viewport(ratio=1)
        proxy.path.write_text(good)
        await expect(page.locator("#refusal")).to_be_hidden()

        await page.locator("#recent td button").first.press("Enter")
        await expect(page.locator("#notes")).to_contain_text("asked it again for the answer")
        await page.get_by_text("Attempt 2: from the backend").press("Enter")
        await expect(page.locator("#bodies details[open]")).to_contain_text(MARKUP)
        await button(page, "Copy as curl").press("Enter")
        await expect(button(page, "Copied")).to_be_visible()
        assert f"curl -N {proxy.url}/v1/chat" in await page.evaluate(
            "navigator.clipboard.readText()"
        )
        await page.keyboard.press("Escape")

        await page.get_by_label("By", exact=True).select_option("user")
        await expect(page.locator("#usage tbody tr")).to_contain_text(f"{MARKUP}2")
        backgrounds = set()
        for scheme in ("light", "dark"):
            await page.emulate_media(color_scheme=scheme)
            backgrounds.add(await page.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert len(backgrounds) == 2


@on_loopback_only
async def test_it_shows_how_much_of_a_long_prompt_has_been_read(lab):
    server, proxy = await lab.pair()
    progress = frame({"choices": [], "prompt_progress": {"total": 3000, "processed": 2048}})
    server.next_replies.append(raw(progress, gate := asyncio.Event(), chunk("stop", content="Hi")))
    async with opened(proxy.url) as page:
        asking = asyncio.create_task(proxy.chat(words(3000), stream=True))
        await expect(shown := page.get_by_text("read 2,048 of 3,000 prompt tokens")).to_be_visible()
        gate.set()
        await asking
        await expect(shown).to_be_hidden()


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
            await expect(page.locator("#connection")).to_have_text("That is not the admin key.")
            program.kill()
            await expect(page.locator("#connection")).to_have_text("Turnout does not answer.")
            await page.get_by_label("Admin key").fill("eye")
            await page.keyboard.press("Enter")
            await start()
            await expect(page.locator("#summary")).to_contain_text("1 of 1 backends up")
            await expect(page.locator("#connection")).to_be_hidden()
            await expect(page.get_by_role("switch")).to_be_disabled()
            await expect(page.locator("#playground")).to_be_hidden()


@on_loopback_only
async def test_a_card_is_pictured_shared_and_taken_back(lab, monkeypatch):
    sysfs = one_card(lab, monkeypatch)
    sysfs.hold("card1", os.getpid(), 3 * GIB)

    def hosted(name, gib, **more):
        command = [sys.executable, "-m", "tests.support.gpu_server", name, "--port", "{port}"]
        command += ["--gib", str(gib)]
        return {"command": command, "place_on": "xfx", "vram": f"{gib}GiB", **more}

    backends = {"one": hosted("one", 12), "two": hosted("two", 10)}
    backends["huge"] = hosted("huge", 30, preload=True)
    backends["own"] = {"url": await lab.server(), "gpus": "xfx", "min_free_vram": "22GiB"}
    backends["site"] = await lab.serve(HTMLResponse("<h1>Not Found</h1>", 404))
    proxy = await lab.proxy(
        backends=backends,
        gpus={"xfx": {"pci": "04:00.0", "reserve": "2GiB"}},
        profiles={"render": {"backends": {"one": {"enabled": False}}}},
        gpu_readers=lambda: [AmdReader()],
    )
    async with opened(proxy.url) as page:
        await expect(row(page, "huge")).to_contain_text(re.compile("no room.*it needs 30"))
        await expect(row(page, "own")).to_contain_text("short of memory")
        await expect(row(page, "site")).to_contain_text("its `url` may be wrong")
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
        await page.get_by_label("Request id").fill((await waiting).headers["x-request-id"])
        await page.keyboard.press("Enter")
        await expect(page.locator("#request ol")).to_contain_text(
            re.compile("Waiting for the card xfx, held by one.*load its model", re.DOTALL)
        )
        await page.keyboard.press("Escape")

        await button(page, "Take back: xfx").click()
        await expect(page.locator("#cards")).to_contain_text("disabled until")
        await expect(page.get_by_role("meter")).to_have_attribute("aria-valuenow", "13")
        await button(page, "Give to Turnout: xfx").click()
        await button(page, "Load two").click()
        await expect(row(page, "two")).to_have_attribute("data-state", "up")
        await button(page, "Unload two").click()
        await expect(row(page, "two")).to_have_attribute("data-state", "stopped")
        await page.get_by_label("Profile").select_option("render")
        await button(page, "Apply").click()
        await expect(row(page, "one")).to_have_attribute("data-state", "disabled")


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
        await expect(page.locator("#recent .cut")).to_contain_text("100 of 150 running")
        await page.get_by_label("Client").select_option("ann")
        await expect(page.locator("#recent tbody tr")).to_have_count(1)
        await expect(page.locator("#recent tbody")).to_contain_text("big, served by sim")
        await page.locator("#recent td button").click()
        await button(page, "Cancel this request").click()
        assert (await hers).error["code"] == "cancelled_by_operator"
        await expect(page.locator("#request-about")).to_contain_text("cancelled")
        await expect(page.locator("#notes")).not_to_contain_text("only backend")
        await page.keyboard.press("Escape")
        server.gate.set()
        await others
        await page.get_by_label("Client").select_option("")
        await page.get_by_label("Outcome").select_option("ok")
        await expect(page.locator("#recent .cut")).to_contain_text("the latest 50")
        for count in (100, 149):
            await button(page, "Show older requests").click()
            await expect(page.locator("#recent [data-state=ok]")).to_have_count(count)


@on_loopback_only
async def test_the_playground_streams_rescues_and_stops_under_any_host_name(lab):
    thinks = Script(MARKUP, "", pressed_answer="Yes, it is.", seconds_per_token=0.02)
    stalls = Script(answer=words(50), pause_at=5)
    server = await lab.server(script=lambda body: stalls if "story" in str(body) else thinks)
    proxy = await lab.proxy(server, admin_key="boss", clients={"ann": "hers"})
    async with opened(proxy.url.replace("127.0.0.1", "gpu-box.test")) as page:
        await page.get_by_label("Admin key").fill("boss")
        await page.keyboard.press("Enter")
        await page.get_by_label("Message").fill("Is it?")
        await page.keyboard.press("Control+Enter")
        facts = re.compile("^a · first token after.*tokens a second.*asked for the answer")
        await expect(page.locator("#turns [role=status]")).to_have_text(facts)
        await expect(page.locator(".thinking")).to_have_text(MARKUP)
        await expect(page.locator(".answer")).to_have_text("Yes, it is.")

        await page.get_by_label("Message").fill("A story")
        await button(page, "Send").click()
        await expect(page.locator(".answer").last).to_contain_text("word word")
        assert len(server.requests[-1].body["messages"]) == 3
        await button(page, "Stop").click()
        await expect(page.locator("#turns [role=status]").last).to_contain_text("Stopped")
        await until(lambda: not server.active)


@on_loopback_only
async def test_a_real_llama_server_is_killed_in_mid_reply(lab):
    command = list(map(str, llama_command("{port}")))
    endless = {"overrides": {"ignore_eos": True, "max_tokens": 1500}, "loops": "keep"}
    proxy = await lab.proxy(backends={"a": {"command": command}}, model=endless | {"resume": False})
    async with opened(proxy.url) as page:
        await page.get_by_label("Message").fill("Tell me a long story.")
        await button(page, "Send").click()
        await expect(page.locator(".thinking")).to_have_text(
            re.compile(r"(\w+\W+){3}"), timeout=90_000
        )
        ours = filter(proxy.backend().lifecycle.owns, descendants(os.getpid()))
        (pid,) = (each for each in ours if process_name(each).startswith("llama"))
        os.kill(pid, signal.SIGKILL)
        await expect(page.locator("#turns [role=status]")).to_contain_text("backend a failed")
        await expect(row(page, "a")).to_contain_text(re.compile("crashed.*killed by signal 9"))
        await button(page, "Timeline").click()
        await expect(page.locator("#request ol")).to_contain_text(
            re.compile(r"load its model.*a failed after \d+ tokens: its reply broke off", re.DOTALL)
        )
        await page.keyboard.press("Escape")
        await button(page, "Log of a").click()
        await expect(page.locator("#log pre")).to_contain_text("smollm2.gguf")
        await page.keyboard.press("Escape")
        await button(page, "Load a").click()
        await expect(row(page, "a")).to_have_attribute("data-state", "up", timeout=90_000)


@on_loopback_only
async def test_the_demo_has_something_in_every_part(lab):
    with Program([*TURNOUT, "demo", "--listen", "127.0.0.1:0"], lab.folder / "log") as demo:
        async with opened(*(await demo.says("Status page: (.*)/ui(#key=.*)")).groups()) as page:
            for part in ("#queue tbody tr", "#usage tbody tr", "[data-state=overflow]", "#profile"):
                await expect(page.locator(part).first).to_be_visible(timeout=60_000)
            await expect(page.locator(".legend").last).to_contain_text("coder")
            for chart in await page.locator("#charts svg").all():
                label = re.compile(r"at most [0.]*[1-9]")
                await expect(chart).to_have_attribute("aria-label", label, timeout=60_000)
                await expect(chart.locator("path")).to_have_attribute("d", re.compile(r"^M[\d.]+ "))
            assert await page.locator("#charts svg").count() == 4
            assert "key" not in page.url
        demo.process.send_signal(signal.SIGINT)
        assert await demo.exit_status() == 0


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
        await back.stop()
        await expect(row(page, "pc")).to_contain_text("asleep")
        await expect(card).to_contain_text("free memory unknown")
