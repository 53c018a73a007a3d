import pytest

from tests.support.client import assistant, user, words
from tests.support.waiting import until
from tests.support.wire import as_json, failing

IMAGE = user([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}])
SOUND = user([{"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}])
OLD_IMAGE = [IMAGE, assistant("A cat."), user("And now?")]
REFUSAL = "image input is not supported - hint: you may need to provide the mmproj"


async def llamacpp(lab, *, vision, name="sim", **settings):
    server = await lab.server(models=[name], **settings)
    props = {"modalities": {"vision": vision, "audio": False}, "chat_template": "<think>"}
    props["chat_template_caps"] = {"supports_tools": True}
    server.replaced_routes["/props"] = as_json(props)
    return server


def has_an_image(request):
    return b"image_url" in request.content


async def test_they_come_from_each_engine_or_from_the_config(lab):
    sglang, ollama = (
        await lab.server("sglang", models=["s"]),
        await lab.server("ollama", models=["o"]),
    )
    sglang.replaced_routes["/model_info"] = as_json({"has_audio_understanding": True})
    ollama.replaced_routes["/api/show"] = as_json({"capabilities": ["completion", "insert"]})
    servers = (
        await llamacpp(lab, vision=True),
        sglang,
        ollama,
        await lab.server("vllm", models=["v"]),
    )
    models = {
        "sim": {},
        "v": {"fallback": "sim"},
        "told": {"backends": "d", "capabilities": ["Tools"]},
    }
    proxy = await lab.proxy(*servers, models=models)
    assert {name: entry["capabilities"] for name, entry in (await proxy.models()).items()} == {
        "sim": ["tools", "vision", "thinking"],
        "s": ["audio"],
        "o": ["infill"],
        "v": ["vision"],
        "told": ["tools"],
    }
    assert "cannot see images" in (await proxy.chat([IMAGE], model="told")).error["message"]


@pytest.mark.parametrize("messages", [[IMAGE], OLD_IMAGE])
@pytest.mark.parametrize("by_fallback", [False, True])
async def test_an_image_goes_where_it_can_be_seen(lab, messages, by_fallback):
    blind, seeing = await llamacpp(lab, vision=False), await llamacpp(lab, vision=True)
    models = {"sim": {"backends": ["a", "b"], "strategy": "ordered"}}
    if by_fallback:
        models = {"sim": {"backends": "a", "fallback": "eyes"}, "eyes": "b"}
    proxy = await lab.proxy(blind, seeing, models=models)
    assert [(await proxy.chat(messages)).backend, (await proxy.chat()).backend] == ["b", "a"]
    assert has_an_image(seeing.requests[0])


async def test_an_old_image_is_dropped_only_when_nothing_that_sees_can_serve(lab):
    blind, seeing = await llamacpp(lab, vision=False), await llamacpp(lab, vision=True, window=2000)
    proxy = await lab.proxy(blind, seeing, model={})
    too_long = await proxy.chat([user(words(3000)), IMAGE])
    assert "maximum context length is 2000" in too_long.error["message"]
    await seeing.stop()
    await until(lambda: proxy.backend("b").state == "down")
    blind.next_replies.append(failing(500, REFUSAL))
    reply = await proxy.chat(OLD_IMAGE)
    assert (reply.content, reply.headers["x-turnout-repaired"]) == ("Paris.", "old_images")
    refused = await proxy.chat([IMAGE])
    assert (refused.status, "a: its model cannot see" in refused.error["message"]) == (503, True)


@pytest.mark.parametrize(("message", "text"), [(IMAGE, "see images"), (SOUND, "hear audio")])
async def test_a_new_one_that_nothing_can_take_is_refused_and_nothing_is_sent(lab, message, text):
    proxy = await lab.proxy(server := await llamacpp(lab, vision=False))
    reply = await proxy.chat([message], stream=True)
    assert (reply.status, reply.error["code"], len(server.requests)) == (
        400,
        "model_not_capable",
        0,
    )
    assert f"model sim cannot {text}" in reply.error["message"]


@pytest.mark.parametrize(("messages", "listed"), [([IMAGE], ["vision"]), (OLD_IMAGE, None)])
async def test_what_is_unknown_is_tried_and_a_refusal_is_learned(lab, messages, listed):
    unknown, seeing = await lab.server("vllm"), await llamacpp(lab, vision=True)
    models = {"sim": {"backends": "a", "fallback": "eyes", "capabilities": listed}, "eyes": "b"}
    proxy = await lab.proxy(unknown, seeing, models=models)
    unknown.next_replies.append(failing(400, "this server does not support image/avif"))
    assert (await proxy.chat([IMAGE])).status == 400
    assert (await proxy.chat(messages)).backend == "a"
    quoted = "this is not a multimodal model"
    unknown.next_replies.append(failing(400, f"bad field: {quoted}"))
    await proxy.chat([IMAGE], user=quoted)
    assert (await proxy.chat(messages)).backend == "a"
    unknown.next_replies.append(failing(400, "sim is not a multimodal model"))
    assert [(await proxy.chat(messages)).backend for _ in range(2)] == ["b", "b"]
    assert (len(unknown.requests), all(map(has_an_image, seeing.requests))) == (5, True)


async def test_an_ollama_that_fails_to_describe_a_model_is_not_asked_at_every_probe(lab):
    server = await lab.server("ollama", models=["a", "b"])
    server.replaced_routes["/api/show"] = failing(500, "no such file")
    await lab.proxy(server)

    def asked(path):
        return sum(each.path == path for each in server.side_requests)

    await until(lambda: asked("/api/ps") > 3)
    assert asked("/api/show") == 2
