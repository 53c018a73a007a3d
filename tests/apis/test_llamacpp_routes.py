import asyncio

import pytest

from tests.support.client import words
from tests.support.waiting import until
from tests.support.wire import HANG, as_json, failing, frame, raw

END = {"content": "", "stop": True, "model": "x.gguf", "tokens_predicted": 2, "tokens_evaluated": 9}


def sent_to(server, path):
    return [each.body for each in server.side_requests if each.path == path]


@pytest.mark.parametrize("path", ["/completion", "/infill"])
async def test_a_stream_passes_in_its_own_shape_and_is_counted(lab, path):
    server, proxy = await lab.pair(model={"aliases": "coder"})
    pieces = [{"content": text, "stop": False} for text in "ab"]
    server.replaced_routes[path] = raw(*map(frame, [*pieces, END]))
    reply = await proxy.post(
        path, {"model": "coder", "prompt": "x", "stream": True, "n_predict": 5}
    )
    assert (reply.chunks, "[DONE]" in reply.frames) == ([*pieces, END | {"model": "coder"}], False)
    assert sent_to(server, path)[0]["max_tokens"] == 5
    assert [await proxy.metric(f"{n}_tokens_total") for n in ("prompt", "completion")] == [9, 2]


async def test_an_editor_that_asks_for_a_few_fields_is_still_counted(lab):
    server, proxy = await lab.pair()
    timings = {"prompt_n": 4, "predicted_n": 3}
    server.replaced_routes["/infill"] = as_json({"content": "a", "stop": True, "timings": timings})
    asked = {"input_prefix": "x", "response_fields": ["content", "timings/prompt_n", "no/such"]}
    assert (await proxy.post("/infill", asked)).chunks == [{"content": "a", "timings/prompt_n": 4}]
    assert "response_fields" not in sent_to(server, "/infill")[0]
    assert [await proxy.metric(f"{n}_tokens_total") for n in ("prompt", "completion")] == [4, 3]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_cancelled_completion_frees_its_slot_for_the_next(lab, stream):
    server, proxy = await lab.pair(slots=1)
    server.replaced_routes["/infill"] = raw(HANG, content_type="application/json")
    first = asyncio.create_task(proxy.post("/infill", {"input_prefix": "x", "stream": stream}))
    await until(lambda: sent_to(server, "/infill"))
    server.replaced_routes["/infill"] = as_json(END)
    second = asyncio.create_task(proxy.post("/infill", {"input_prefix": "xy"}))
    await proxy.until_queued(1)
    first.cancel()
    assert (await second).status == 200


async def test_only_llamacpp_gets_them_and_the_error_says_so(lab):
    other, own = await lab.server("vllm"), await lab.server(window=500)
    proxy = await lab.proxy(other, own, models={"sim": {}, "v": "a"}, clients={"me": "my-key"})
    assert (await proxy.post("/tokenize", {"model": "sim"})).error["code"] == 401
    proxy.http.headers["authorization"] = "Bearer my-key"
    for _ in range(3):
        reply = await proxy.post("/tokenize", {"model": "sim", "content": "a cat"})
        assert (reply.backend, reply.chunks) == ("b", [{"tokens": [1, 4]}])
    props = (await proxy.http.get("/props?model=sim")).json()
    assert (props["default_generation_settings"], props["total_slots"]) == ({"n_ctx": 500}, 4)
    too_long = await proxy.post("/completion", {"model": "sim", "prompt": words(600)})
    assert "prompt is too long" in too_long.error["message"]
    refusals = [(await proxy.post("/infill", {"model": "v"})).error]
    refusals.append((await proxy.http.get("/props?model=v")).json()["error"])
    assert all("model v is not served by llama.cpp" in each["message"] for each in refusals)
    own.replaced_routes["/infill"] = failing(501, "Infill is not supported by this model")
    refusal = (await proxy.post("/infill", {"model": "sim"})).error
    assert (refusal["code"], "not supported by this model" in refusal["message"]) == (400, True)


async def test_an_unknown_server_is_tried_and_its_404_is_explained(lab):
    proxy = await lab.proxy(backends={"a": {"url": await lab.server("sglang"), "engine": "openai"}})
    for response in (await proxy.http.post("/infill", json={}), await proxy.http.get("/props")):
        assert (response.status_code, "llama.cpp's route" in response.text) == (404, True)


async def test_an_unknown_path_does_not_blame_the_base_url(lab):
    _, proxy = await lab.pair()
    message = (await proxy.http.get("/slots")).json()["error"]["message"]
    assert ("no such route" in message, "base URL" in message) == (True, False)
