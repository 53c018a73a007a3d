import json

import httpx
import pytest
from starlette.requests import Request

from proxy.simulator.model import Script
from tests.support.client import CHAT, Reply, user
from tests.support.wire import DONE, Recording, as_json, frame, raw


@pytest.mark.parametrize("stream", [False, True])
async def test_a_reply_carries_the_name_that_was_asked_for(lab, stream):
    server = await lab.server("vllm", models=["org/big-27b", "other"])
    entry = {
        "backends": [{"backend": "a", "model": "org/big-27b"}],
        "aliases": ["gpt-4o", "claude-*"],
    }
    proxy = await lab.proxy(server, models={"qwen": entry})
    for name in ("qwen", "gpt-4o", "claude-opus-5"):
        reply = await proxy.chat(model=name, stream=stream)
        assert {chunk["model"] for chunk in reply.chunks} == {name}
        assert server.requests[-1].body["model"] == "org/big-27b"
    assert list(await proxy.models()) == ["qwen", "gpt-4o", "other"]


@pytest.mark.parametrize(
    ("listed", "sent"), [(["only"], "only"), (["x", "sim"], "sim"), (["x", "y"], "sim")]
)
async def test_the_name_sent_upstream(lab, listed, sent):
    server, proxy = await lab.pair("vllm", models=listed, model={})
    await proxy.chat()
    assert server.requests[-1].body["model"] == sent


async def test_discovery(lab):
    ollama = await lab.server("ollama", models=["sim:latest", "org/tiny:q4"])
    hidden = await lab.server(models=["hidden"])
    proxy = await lab.proxy(backends={"a": ollama, "b": {"url": hidden, "discover": False}})
    assert list(await proxy.models()) == ["sim:latest", "org/tiny:q4"]
    assert (await proxy.chat(model="sim")).status == 200
    assert (await proxy.http.get("/v1/models/org/tiny:q4")).json()["context_length"] == 32768
    assert (await proxy.http.get("/v1/models/hidden")).status_code == 404


async def test_an_entry_without_backends_takes_those_that_list_it(lab):
    servers = [await lab.server(models=[name]) for name in ("other", "sim")]
    proxy = await lab.proxy(*servers, models={"sim": {"aliases": "x"}})
    assert {(await proxy.chat(model="x")).backend for _ in range(2)} == {"b"}


async def test_unknown_is_404_and_down_is_503_and_neither_goes_elsewhere(lab):
    down, healthy = await lab.server(), await lab.server(models=["other"])
    await down.stop()
    proxy = await lab.proxy(down, healthy, models={"sim": {"backends": "a", "aliases": "quick"}})
    unknown, known = await proxy.chat(model="typo"), await proxy.chat(model="quick")
    assert (unknown.status, known.status) == (404, 503)
    assert "the models are: sim, quick, other" in unknown.error["message"]
    assert "a: down (connection refused)" in known.error["message"]
    assert not healthy.requests


async def test_defaults_and_overrides(lab):
    model = {
        "defaults": {"temperature": 0.7, "top_p": 0.9, "seed": 1, "max_tokens": 50, "kw": {"a": 1}},
        "overrides": {"top_k": 20, "user": None, "kw": {"b": 2, "gone": None}},
    }
    server, proxy = await lab.pair(model=model)
    await proxy.chat(
        top_p=0.1, seed=None, top_k=1, user="me", max_completion_tokens=99, kw={"c": 3, "gone": 1}
    )
    assert server.requests[-1].body == {
        **proxy.body(temperature=0.7, top_p=0.1, seed=1, top_k=20, max_tokens=99),
        "kw": {"a": 1, "b": 2, "c": 3},
    }


@pytest.mark.parametrize("stream", [False, True])
async def test_unknown_fields_pass_both_ways(lab, stream):
    server, proxy = await lab.pair()
    output = {"role": "assistant", "content": "Hi", "mood": "calm"}
    choice = {
        "index": 0,
        "delta" if stream else "message": output,
        "finish_reason": "stop",
        "hit": 2,
    }
    answer = {"choices": [choice], "timings": {"n": 1}, "usage": {"prompt_tokens": 1, "odd": 3}}
    server.next_replies.append(raw(frame(answer), DONE) if stream else as_json(answer))

    reply = await proxy.chat([{**user("Hi"), "tag": 1}], stream=stream, mirostat={"tau": [5]})

    sent = server.requests[-1].body
    assert (sent["mirostat"], sent["messages"][0]["tag"]) == ({"tau": [5]}, 1)
    assert (reply.text("mood"), reply.choices()[-1]["hit"]) == ("calm", 2)
    assert (reply.chunks[-1]["timings"], reply.usage["odd"]) == ({"n": 1}, 3)


async def test_llamacpp_progress_and_timings_arrive_without_usage(lab):
    server, proxy = await lab.pair()
    server.next_replies.append(Recording("llamacpp/chat_stream_progress").app())
    reply = await proxy.chat(stream=True, stream_options=None)
    assert [c["prompt_progress"]["processed"] for c in reply.chunks[:2]] == [36, 37]
    assert "timings" in reply.chunks[-1]


async def test_only_the_backends_own_key_goes_upstream(lab):
    server = await lab.server(api_key="upstream")
    proxy = await lab.proxy(backends={"a": {"url": server, "api_key": "upstream"}})
    headers = {"authorization": "Bearer mine", "host": "example.org", "x-request-id": "trace-1"}
    reply = await proxy.chat(headers=headers)
    sent = server.requests[-1].headers
    assert (sent["authorization"], sent["host"]) == ("Bearer upstream", f"127.0.0.1:{server.port}")
    assert reply.headers["x-request-id"] == sent["x-request-id"] == "trace-1"


async def test_a_backend_name_in_any_script_fits_a_header(lab):
    proxy = await lab.proxy(backends={"快\r\n": await lab.server()})
    assert (await proxy.chat()).backend == "%E5%BF%AB%0D%0A"


@pytest.mark.parametrize("wants_usage", [False, True])
@pytest.mark.parametrize("recorded", [False, True])
async def test_streamed_completions(lab, wants_usage, recorded):
    server, proxy = await lab.pair("vllm", Script(answer=" Paris. Paris"), model={"aliases": "x"})
    if recorded:
        server.next_replies.append(Recording("llamacpp/completions_stream").app())
    body = {"model": "x", "prompt": "It is", "stream": True}
    reply = await proxy.post(
        "/v1/completions", body | {"stream_options": {"include_usage": wants_usage}}
    )
    assert "".join(choice["text"] for choice in reply.choices()) == " Paris. Paris"
    assert ({chunk["model"] for chunk in reply.chunks}, reply.frames.count("[DONE]")) == ({"x"}, 1)
    assert sum("usage" in chunk for chunk in reply.chunks) == wants_usage
    assert await proxy.metric("completion_tokens_total") == 3


async def test_the_sdk_reaches_every_other_route(lab):
    server, proxy = await lab.pair("openai", model={"aliases": "x"})
    async with proxy.sdk() as sdk:
        assert (await sdk.completions.create(model="x", prompt="It is")).choices[0].text == "Paris."
        embedded = await sdk.embeddings.create(model="x", input="hi", encoding_format="float")
        assert (embedded.model, embedded.data[0].embedding) == ("x", [0.25, -0.5])
        speech = await sdk.audio.speech.create(model="x", input="hi", voice="v")
        assert speech.content == b"RIFF\x00\xffhi"
        assert speech.response.headers["content-type"] == "audio/wav"
        assert (await sdk.images.generate(model="x", prompt="a cat")).data == []
        assert [model.id async for model in sdk.models.list()] == ["sim", "x"]
    ranked = await proxy.post("/v1/rerank", {"model": "x", "query": "q", "documents": ["d"]})
    assert ranked.response.json()["model"] == "x"
    assert {request.body["model"] for request in server.requests} == {"sim"}
    assert await proxy.metric("requests_total", outcome="ok") == 5


async def test_an_upload_keeps_its_files_and_gets_the_upstream_name(lab):
    server, proxy = await lab.pair("openai", model={"aliases": "x", "defaults": {"language": "de"}})
    sound = bytes(range(256)) * 999 + b'\r\n--not-the-boundary\r\nname="model"\r\n\r\nx'
    async with proxy.sdk() as sdk:
        result = await sdk.audio.transcriptions.create(
            model="x", file=("雨.wav", sound), timestamp_granularities=["word", "segment"]
        )
    assert result.text == "simulated"
    sent = server.requests[-1]

    async def receive():
        return {"type": "http.request", "body": sent.content}

    headers = [(b"content-type", sent.headers["content-type"].encode())]
    async with Request({"type": "http", "headers": headers}, receive).form() as form:
        assert (form.getlist("model"), form["language"]) == (["sim"], "de")
        assert form.getlist("timestamp_granularities[]") == ["word", "segment"]
        assert (form["file"].filename, await form["file"].read()) == ("雨.wav", sound)


async def test_media_events_keep_their_names_and_a_break_becomes_an_error_event(lab):
    server, proxy = await lab.pair("openai")
    event = b'event: image.partial\ndata: {"n":1}\n\n'
    server.next_replies.append(raw(event, cut_by=server))
    reply = await proxy.post("/v1/images/generations", {"model": "sim", "stream": True})
    assert reply.response.content.startswith(event)
    assert "backend a failed" in json.loads(reply.frames[-1])["error"]["message"]


async def test_audio_that_breaks_off_is_not_passed_off_as_complete(lab):
    server, proxy = await lab.pair("openai")
    server.next_replies.append(raw(b"RIFF", content_type="audio/wav", cut_by=server))
    with pytest.raises(httpx.RemoteProtocolError):
        await proxy.post("/v1/audio/speech", {"model": "sim", "input": "hi"})


async def test_the_only_model_needs_no_name(lab):
    _, proxy = await lab.pair()
    assert (await proxy.post(CHAT, {"messages": [user("Hi")]})).content == "Paris."


@pytest.mark.parametrize(
    ("method", "path", "status", "words"),
    [
        ("POST", "/api/v1/chat/completions", 404, "ends in /v1"),
        ("GET", CHAT, 405, "does not take GET"),
        ("GET", "/slots", 404, "no such route"),
        ("POST", "/v1/audio/%2e%2e/%2e%2e/slots", 404, "no such audio or image route"),
    ],
)
async def test_other_paths(lab, method, path, status, words):
    server, proxy = await lab.pair()
    reply = Reply(await proxy.http.request(method, path, json={"model": "sim"}))
    assert reply.status == status
    assert words in reply.error["message"]
    assert reply.headers["x-request-id"]
    assert not server.requests


@pytest.mark.parametrize("base", ["", "/v1/v1", "/v1/"])
async def test_a_base_url_with_no_v1_or_two_is_served_under_the_same_keys(lab, base):
    _, proxy = await lab.pair(config={"clients": {"me": "secret"}})
    for headers, status in (({}, 401), ({"x-api-key": "secret"}, 200)):
        assert (await proxy.http.get(f"{base}/models", headers=headers)).status_code == status
        for path in ("/chat/completions", "/messages"):
            reply = await proxy.post(base + path, proxy.body(max_tokens=99), headers)
            assert (reply.status, "Paris" in reply.response.text) == (status, status == 200)


async def test_a_web_page_is_refused_at_those_paths_too(lab):
    _, proxy = await lab.pair()
    reply = await proxy.post("/chat/completions", proxy.body(), {"origin": "https://example.com"})
    assert reply.status == 403
