"""The real Open WebUI, with each kind of connection. `make test-open-webui`."""

import json

from tests.clients.stage import Home, before_real_llama_servers, recipe
from tests.support.client import user
from tests.support.engines import clean_environment, installed, until_answers
from tests.support.isolation import on_loopback_only
from tests.support.processes import Program, free_port


@on_loopback_only
async def test_both_kinds_of_connection(lab):
    home, proxy = Home(lab), await before_real_llama_servers(lab)
    for line in recipe("Open WebUI", "sh", proxy.url).splitlines():
        variables = dict(word.split("=", 1) for word in line.split() if "=" in word)
        is_ollama = "OLLAMA_BASE_URL" in variables
        data, port = home.home / str(is_ollama), free_port()
        data.mkdir()
        variables |= {"ENABLE_OPENAI_API" if is_ollama else "ENABLE_OLLAMA_API": "false"}
        variables |= {"WEBUI_AUTH": "false", "OFFLINE_MODE": "true", "DATA_DIR": str(data)}
        variables |= {"RAG_EMBEDDING_ENGINE": "ollama" if is_ollama else "openai"}
        command = [installed("open-webui/bin/open-webui"), "serve", "--host", "127.0.0.1"]
        environment = clean_environment(home.home) | variables
        with Program([*command, "--port", port], data / "log", environment, data) as program:
            await until_answers(program, f"http://127.0.0.1:{port}/health", 300)
            await use(await lab.client(f"http://127.0.0.1:{port}"), proxy, is_ollama)


async def use(webui, proxy, is_ollama):
    http, tag = webui.http, ":latest" * is_ollama
    session = await http.post("/api/v1/auths/signin", json={"email": "", "password": ""})
    http.headers["authorization"] = f"Bearer {session.json()['token']}"
    listed = {each["id"]: each for each in (await http.get("/api/models")).json()["data"]}
    assert listed[f"qwen{tag}"]["owned_by"] == ("ollama" if is_ollama else "openai")
    for stream in (True, False):
        body = {"model": f"qwen{tag}", "messages": [user("Name a city.")], "stream": stream}
        http.headers["content-type"] = "application/json"
        reply = await webui.post("/api/chat/completions", body)
        assert "" not in (reply.content.strip(), reply.reasoning.strip()), reply.response.text
    body = {"model": f"minilm{tag}", "input": "A cat."}
    assert len((await webui.post("/api/embeddings", body)).chunks[0]["data"][0]["embedding"]) == 384
    if is_ollama:
        assert (await http.get("/ollama/api/version")).json() == {"version": "0.24.0"}
        assert "qwen:latest" in json.dumps((await http.get("/ollama/api/ps")).json())
        unloaded = await http.post("/ollama/api/unload", json={"model": "qwen:latest"})
        assert (unloaded.status_code, proxy.backend("qwen").phase) == (200, "stopped")
