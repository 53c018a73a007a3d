"""Ollama's own clients, in front of real llama-servers that Turnout starts."""

import json
import re

import pytest

from tests.clients.stage import Home, before_real_llama_servers, recipe
from tests.support.engines import installed
from tests.support.isolation import on_loopback_only

HEADING = "Ollama's clients"


@on_loopback_only
async def test_the_libraries(lab):
    home, proxy = Home(lab), await before_real_llama_servers(lab)
    for script, language in (("with_ollama.py", "python"), ("with_ollama.mjs", "js")):
        result = await home.run_script(script, recipe(HEADING, language, proxy.url))
        seen = json.loads(result.stdout)
        assert seen["names"] == ["qwen:latest", "caller:latest", "minilm:latest"]
        assert seen["capabilities"] == ["completion", "tools", "thinking"]
        assert seen["thought_parts"] > 3
        assert "" not in (seen["answer"].strip(), seen["after_call"].strip())
        assert (seen["call"]["name"], seen["call"]["arguments"]) == ("weather", {"city": "Paris"})
        assert seen["json"] == {"city": "Paris"}
        assert (seen["width"], seen["running"], seen["missing"]) == (384, 3, 404)


@on_loopback_only
async def test_the_command_line(lab):
    home, proxy = Home(lab), await before_real_llama_servers(lab)
    variables = dict(re.findall(r"^export (\w+)=(\S+)", recipe(HEADING, "sh", proxy.url), re.M))

    async def ollama(*arguments, status=0):
        result = await home.run(installed("ollama/bin/ollama"), *arguments, **variables)
        assert result.returncode == status
        return result.stderr if status else result.stdout

    assert re.search(r"qwen:latest +\w{12} +143 MB", await ollama("list"))
    assert re.search(r"architecture +llama\s+context length +4096", await ollama("show", "qwen"))
    question = "What is the capital of France?"
    assert "Paris" in await ollama("run", "qwen", "--think=false", question)
    thinking, _, answer = (await ollama("run", "qwen", "--think", question)).partition("...done")
    assert thinking.startswith("Thinking...")
    assert len(answer.split()) > 2
    as_json = await ollama(
        "run", "qwen", "--nowordwrap", "--think=false", "--format", "json", "Say {}"
    )
    assert re.match(r'\{\s*["}]', as_json)  # so small a model may not get to its end
    vector = json.loads(await ollama("run", "minilm", "A cat."))
    assert sum(each**2 for each in vector) == pytest.approx(1)
    assert re.search(r"qwen:latest .* 4096 +14 minutes from now", await ollama("ps"))
    await ollama("stop", "qwen")
    assert "qwen" not in await ollama("ps")
    assert "not the name of a repository" in await ollama("run", "llama3", "Hi", status=1)
