import uuid

import pytest

from proxy.config.schema import Config
from proxy.engines.base import ModelFacts, ServerFacts
from proxy.fleet.backend import Backend
from proxy.fleet.catalog import resolve
from tests.support.client import words
from tests.support.waiting import until
from tests.support.wire import Recording, as_json, failing


@pytest.mark.parametrize(
    ("engine", "window", "slots"),
    [
        ("llamacpp", 4096, 3),
        ("vllm", 4096, None),
        ("sglang", 4096, 3),
        ("ollama", 4096, None),
        ("llamacpp-python", None, 1),
        ("openai", None, None),
    ],
)
async def test_each_engine_is_recognised_with_what_it_reports(lab, engine, window, slots, caplog):
    _, proxy = await lab.pair(engine, window=4096, slots=3)
    assert (proxy.backend().engine.name, proxy.backend().slots) == (engine, slots)
    entry = (await proxy.models())["sim"]
    assert entry.get("context_length") == entry.get("max_model_len") == window
    assert ("reports no window" in caplog.text) == (window is None)
    assert (await proxy.chat()).content == "Paris."


@pytest.mark.parametrize(
    ("engine", "recordings", "windows"),
    [
        ("llamacpp", ["models", "props"], {"smollm2": 1024}),
        ("ollama", ["models", "root", "api_ps"], {"smollm2:latest": 512, "thinker:latest": None}),
    ],
)
async def test_the_recorded_engines_are_recognised(lab, engine, recordings, windows):
    server = await lab.server("openai")
    for recording in (Recording(f"{engine}/{name}") for name in recordings):
        server.replaced_routes[recording.path] = recording.app()
    proxy = await lab.proxy(server)
    assert proxy.backend().engine.name == engine
    assert {name: e.get("context_length") for name, e in (await proxy.models()).items()} == windows


async def test_an_ollama_with_no_models_is_still_ollama(lab):
    server = await lab.server("ollama")
    server.replaced_routes["/v1/models"] = as_json({"object": "list", "data": None})
    assert (await lab.proxy(server)).backend().engine.name == "ollama"


async def test_a_server_with_no_model_list_serves_the_models_named_for_it(lab):
    server = await lab.server("openai")
    server.replaced_routes["/v1/models"] = failing(404, "Not Found")
    assert (await (await lab.proxy(server, model={})).chat()).content == "Paris."


async def test_a_backend_that_is_down_at_first_joins_when_it_comes_up(lab):
    server = await lab.server()
    await server.stop()
    proxy = await lab.proxy(server)
    assert (await proxy.http.get("/ready")).status_code == 503
    assert (await proxy.http.get("/health")).status_code == 200
    assert "have not listed theirs yet: a" in (await proxy.chat()).error["message"]
    await server.start()
    await proxy.until_metric("backend_up", 1)
    assert (await proxy.http.get("/ready")).status_code == 200
    assert (await proxy.chat()).content == "Paris."


async def test_the_window_is_read_again_after_a_restart(lab):
    server, proxy = await lab.pair(window=4096)
    await server.stop()
    server.window = 8192
    await server.start()

    async def published():
        return (await proxy.models())["sim"]["context_length"] == 8192

    await until(published)


async def test_sglang_is_never_asked_for_its_health_which_would_generate(lab):
    server, _ = await lab.pair("sglang")
    await until(lambda: len(server.side_requests) > 8)
    paths = [request.path for request in server.side_requests]
    assert "/health" not in paths
    assert paths.count("/server_info") == 1


async def test_a_vllm_whose_engine_died_is_down_though_it_lists_models(lab):
    server, proxy = await lab.pair("vllm")
    server.replaced_routes["/health"] = failing(503, "dead")
    await proxy.until_metric("backend_up", 0)
    assert "/health answered HTTP 503" in (await proxy.chat()).error["message"]


async def test_a_wrong_key_is_named_as_the_cause(lab, caplog):
    await lab.pair(api_key="right")
    assert "/props answered HTTP 401; check its api_key" in caplog.text


@pytest.mark.parametrize(
    ("listed", "command", "sent"),
    [
        (["org/a", "org/b", "/models/mine"], None, "/models/mine"),
        (["org/a"], "mlx_lm.server --port {port} --model org/mine", "org/mine"),
        (["org/a"], "python -m mlx_lm server --model=./mine --port {port}", "./mine"),
        (["org/a", "org/b"], None, "chat"),
    ],
)
def test_mlx_lm_is_asked_for_the_model_that_it_was_started_with(listed, command, sent):
    section = {"command": command} if command else {"url": "127.0.0.1:1"}
    config = Config.model_validate({"backends": {"a": section}, "models": {"chat": "a"}})
    backend = Backend("a", config.backends["a"], None)
    backend.learn(ServerFacts(dict.fromkeys(listed, ModelFacts())))
    assert resolve(config, {"a": backend}).models["chat"].targets[0].upstream_name == sent


async def test_a_llama_swap_that_has_the_model_loaded_is_preferred(lab):
    servers = [await lab.server("openai") for _ in range(2)]
    for server, status in zip(servers, ("unloaded", "loaded"), strict=True):
        entry = {"id": "sim", "owned_by": "llama-swap", "status": {"value": status}}
        server.replaced_routes["/v1/models"] = as_json({"data": [entry]})
    proxy = await lab.proxy(*servers)
    assert {(await proxy.chat(f"Topic {n}")).backend for n in range(6)} == {"b"}


async def test_an_unknown_server_gets_a_uuid_whatever_id_the_client_chose(lab):
    server, proxy = await lab.pair("openai")
    own = str(uuid.uuid4())
    for chosen in ("", "trace-1", own):
        reply = await proxy.chat(headers={"x-request-id": chosen})
        sent = server.requests[-1].headers["x-request-id"]
        assert str(uuid.UUID(sent)) == sent
        assert chosen in ("", reply.headers["x-request-id"])
    assert sent == own


async def test_ollama_is_asked_for_no_setting_that_would_reload_the_model(lab):
    server, proxy = await lab.pair("ollama", window=512)
    assert (await proxy.chat(words(480), max_tokens=1)).status == 200
    trials = [each.body for each in server.side_requests if each.path == "/api/chat"]
    assert sum("_debug_render_only" not in each for each in trials) == 1
    for each in trials:
        assert ("shift" in each, each["options"]) == (False, {"num_predict": 1})
