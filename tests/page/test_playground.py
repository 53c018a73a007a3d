"""The playground."""

import io
import re

from PIL import Image
from playwright.async_api import expect

from proxy.simulator.model import Script
from tests.page.browser import MARKUP, ask, button, opened
from tests.support.client import words
from tests.support.isolation import on_loopback_only
from tests.support.recorder import Recorder
from tests.support.waiting import until
from tests.thinker.conftest import RECORDING
from tests.thinker.test_replies import QUESTION

MARKDOWN = f"""# Plan

1. **Bold**, `code` and {MARKUP}
2. ![leak](http://elsewhere.test/a.png) [bad](javascript:alert(1)) [own](#key=x)

\\( a_1 \\{{x\\}} b_2 \\) costs $5 or *$6*.

| a | b |
|---|--:|
| 1 | 2 |

```python
def f(): return "{MARKUP}"
```"""


def status_of(page):
    return page.locator("#turns [role=status]").last


@on_loopback_only
async def test_the_playground_streams_rescues_and_stops_under_any_host_name(lab):
    thinks = Script(MARKUP, "", pressed_answer="Yes, it is.", seconds_per_token=0.02)
    stalls = Script(answer=words(50), pause_at=5)
    server = await lab.server(script=lambda body: stalls if "story" in str(body) else thinks)
    proxy = await lab.proxy(server, admin_key="boss", clients={"ann": "hers"})
    async with opened(proxy.url.replace("127.0.0.1", "gpu-box.test"), "#/playground") as page:
        await page.get_by_label("Admin key").fill("boss")
        await page.keyboard.press("Enter")
        await page.get_by_label("Message").fill("Is it?")
        await page.keyboard.press("Control+Enter")
        facts = re.compile("asked for the answer · on a · first token after.*tokens a second")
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
async def test_the_real_thinkers_reply_is_rendered_and_truly_described(lab):
    recorder = Recorder(RECORDING)
    proxy = await lab.proxy(await lab.serve(recorder), model={"defaults": {"temperature": 0}})
    async with opened(proxy.url, "#/playground") as page:
        await button(page, "Options").click()
        await page.get_by_label("Output limit").fill("100")
        await ask(page, QUESTION)
        await expect(status_of(page)).to_contain_text(re.compile("asked for the answer.*tokens"))
        await expect(page.locator(".answer")).to_contain_text("1.6")
        await expect(page.locator(".answer")).not_to_contain_text("**")
        await expect(page.locator(".answer strong").first).to_be_visible()
        await expect(page.locator(".thinking")).to_be_hidden()
        await page.get_by_text("Thinking", exact=True).click()
        await expect(page.locator(".thinking")).to_be_visible()
    assert not recorder.missing


@on_loopback_only
async def test_markdown_is_rendered_while_markup_stays_text_and_nothing_is_fetched(lab):
    _, proxy = await lab.pair(script=Script(answer=MARKDOWN))
    allowed = ["clipboard-read", "clipboard-write"]
    async with opened(proxy.url, "#/playground", permissions=allowed) as page:
        await ask(page, MARKUP)
        await expect(status_of(page)).to_contain_text("tokens")
        answer = page.locator(".answer")
        await expect(answer.locator("ol li").first).to_have_text(f"Bold, code and {MARKUP}")
        await expect(answer.locator("> p")).to_have_text(r"\( a_1 \{x\} b_2 \) costs $5 or $6.")
        await expect(answer.locator("td").last).to_have_css("text-align", "right")
        await expect(answer.locator("pre code")).to_have_css("font-family", re.compile("mono"))
        await expect(answer.locator(".hljs-keyword").first).to_have_text("def")
        await expect(answer.locator("a, img")).to_have_text(["leak"])
        await button(page, "Copy").click()
        await expect(button(page, "Copied")).to_be_visible()
        copied = await page.evaluate("navigator.clipboard.readText()")
        assert copied == f'def f(): return "{MARKUP}"'


@on_loopback_only
async def test_it_follows_a_reply_until_the_reader_scrolls_up_and_stop_stays_put(lab):
    lines = "".join(f"Line {n}\n\n" for n in range(3000))
    _, proxy = await lab.pair(script=Script(answer=lines, seconds_per_token=0.005))
    async with opened(proxy.url, "#/playground", viewport={"width": 390, "height": 700}) as page:
        await expect(button(page, "Send")).to_be_enabled()
        place = await button(page, "Stop").bounding_box()
        await ask(page, "Count")
        await expect(page.locator(".answer p").nth(60)).to_be_attached()
        await expect(status_of(page)).to_be_in_viewport()
        await page.locator("#turns").hover()
        await page.mouse.wheel(0, -5)  # A touchpad begins this gently.
        await expect(status_of(page)).not_to_be_in_viewport()
        await expect(button(page, "Jump to the end")).to_be_visible()
        await page.mouse.wheel(0, -100_000)
        await expect(page.locator(".question")).to_be_in_viewport()
        count = await page.locator(".answer p").count()
        await expect(page.locator(".answer p").nth(count + 20)).to_be_attached()
        await expect(page.locator(".question")).to_be_in_viewport()
        await button(page, "Jump to the end").click()
        await expect(status_of(page)).to_be_in_viewport()
        await page.mouse.click(place["x"] + 5, place["y"] + 5)
        await expect(status_of(page)).to_contain_text("Stopped")
        await ask(page, "Once more")
        await expect(page.locator(".answer").nth(1)).to_contain_text("Line 1")
        await page.reload()
        await expect(status_of(page)).to_have_text("Stopped, since the page was reloaded")
        await page.get_by_role("link", name="Timeline").last.click()
        await expect(page.locator("#notes")).to_contain_text("The client closed the connection")


@on_loopback_only
async def test_two_models_keep_their_own_histories_with_options_and_an_image_over_a_reload(lab):
    servers = [await lab.server("vllm", Script(answer=f"I am {n}"), models=[n]) for n in "xy"]
    proxy = await lab.proxy(*servers)
    Image.new("RGB", (4000, 20), "red").save(png := io.BytesIO(), "PNG")
    async with opened(proxy.url, "#/playground") as page:
        await page.get_by_label("beside").select_option("y")
        await button(page, "Options").click()
        await page.get_by_label("System prompt").fill("Be brief.")
        await page.get_by_label("Output limit").fill("50")
        for content in (b"not an image", png.getvalue()):
            file = {"name": "a.png", "mimeType": "image/png", "buffer": content}
            await page.locator("#picture").set_input_files(file)
            await expect(page.locator("#notices")).to_contain_text("a.png is not an image")
        await expect(page.get_by_alt_text("The attached image")).to_be_visible()
        await ask(page, "Who?")
        await expect(page.locator(".reply[data-state=ended] .answer")).to_have_text(
            ["I am x", "I am y"]
        )
        left, right = [await each.bounding_box() for each in await page.locator(".reply").all()]
        assert left["y"] == right["y"]
        await page.reload()
        await expect(page.get_by_alt_text("The image that was sent")).to_be_visible()
        await ask(page, "Again?")
        await expect(page.locator(".reply[data-state=ended]")).to_have_count(4)
        await button(page, "New chat").click()
        await page.reload()
        await expect(button(page, "Options (2 set)")).to_be_visible()
        await expect(page.locator(".reply")).to_have_count(0)
    for name, server in zip("xy", servers, strict=True):
        body = [each.body for each in server.requests if each.body.get("stream")][-1]
        system, first, answer, _ = (each["content"] for each in body["messages"])
        assert (system, answer, body["max_tokens"]) == ("Be brief.", f"I am {name}", 50)
        assert first[0]["image_url"]["url"].startswith("data:image/jpeg;base64,")


@on_loopback_only
async def test_the_status_line_tells_a_loop_a_limit_and_a_fallback_apart(lab):
    server = await lab.server(script=Script(answer="and so on " * 5000), window=100_000)
    backends = {"a": server, "off": {"url": server, "enabled": False}}
    models = {"sim": {"backends": "a"}, "big": {"backends": "off", "fallback": "sim"}}
    proxy = await lab.proxy(backends=backends, models=models)
    async with opened(proxy.url, "#/playground") as page:
        await ask(page, "Go on")
        await expect(status_of(page)).to_contain_text("kept repeating itself")
        await expect(status_of(page)).not_to_contain_text("cut off")
        await page.get_by_role("link", name="Timeline").click()
        await expect(page.locator("#notes")).to_contain_text("kept repeating itself")
        await expect(page.locator("#notes")).not_to_contain_text("cut off")
        await page.keyboard.press("Escape")
        await page.get_by_label("Ask", exact=True).select_option("big")
        await button(page, "Options").click()
        await page.get_by_label("Output limit").fill("5")
        await ask(page, "Once more")
        told = "Answered by sim, since big could not serve · cut off by the output limit"
        await expect(status_of(page)).to_contain_text(told)
        await proxy.save(models={"sim": models["sim"]})
        await expect(page.locator("#asked option:checked")).to_have_text("big (gone)")
