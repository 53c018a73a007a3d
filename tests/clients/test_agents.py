"""The real command lines, each in a throwaway home, with only loopback. `make test-clients`."""

import json
import re

from proxy.simulator.model import Script
from tests.clients.stage import Home, recipe
from tests.support.engines import installed
from tests.support.isolation import on_loopback_only

NOTE, ANSWER = "the gate code is 4711", "Rescued: the note gives a code."


def program(pattern):
    return next(installed("clients/node_modules").glob(pattern))


class Stage(Home):
    """A model that calls one tool, and then only thinks."""

    def __init__(self, lab):
        super().__init__(lab)
        self.note = self.work / "note.txt"
        self.note.write_text(NOTE)

    async def start(self, call, window=131072):
        def script(body):
            if body.get("tools") and not any(m["role"] == "tool" for m in body["messages"]):
                return Script("I should read it.", "", calls=[call])
            return Script("The note has a code.", "", pressed_answer=ANSWER)

        self.server = await self.lab.server(script=script, window=window)
        models = {"qwen": {"backends": "a", "aliases": "claude-*"}}
        self.proxy = await self.lab.proxy(self.server, models=models, clients={"me": "KEY"})
        return self.proxy.url

    def assert_round_trip(self, result):
        assert (result.returncode, ANSWER in result.stdout) == (0, True)
        sent = [r.body["messages"] for r in self.server.requests if r.body.get("tools")]
        first, last = sent[0], sent[-1]
        assert NOTE in next(m["content"] for m in last if m["role"] == "tool")
        calling = next(m for m in last if m.get("tool_calls"))
        assert calling.get("reasoning_content") == "I should read it."
        assert [m["role"] for m in last].count("system") == 1
        assert last[: len(first)] == first, "the engine's cache would be lost"
        assert "billing" not in json.dumps(last)


async def claude(stage, url, prompt, *flags):
    variables = dict(re.findall(r"^export (\w+)=(\S+)", recipe("Claude Code", "sh", url), re.M))
    command = program("@anthropic-ai/claude-code-*/claude"), "-p", prompt, *flags
    return await stage.run(*command, **variables)


async def codex(stage, url, prompt, *flags):
    (stage.home / ".codex").mkdir(exist_ok=True)
    (stage.home / ".codex/config.toml").write_text(recipe("Codex", "toml", url))
    command = (program("@openai/codex-*/vendor/*/bin/codex"), "exec", "--skip-git-repo-check")
    return await stage.run(*command, "-s", "read-only", *flags, prompt, TURNOUT_KEY="KEY")


@on_loopback_only
async def test_claude_code(lab):
    stage = Stage(lab)
    url = await stage.start(("Read", {"file_path": str(stage.note)}))
    stage.assert_round_trip(await claude(stage, url, "What does the note say?"))


@on_loopback_only
async def test_codex(lab):
    stage = Stage(lab)
    url = await stage.start(("exec_command", {"cmd": "cat note.txt"}))
    stage.assert_round_trip(await codex(stage, url, "What does the note say?"))


@on_loopback_only
async def test_claude_code_learns_that_there_is_no_web_search(lab):
    stage = Stage(lab)
    url = await stage.start(("WebSearch", {"query": "the weather in Oslo"}))
    result = await claude(stage, url, "How is the weather?", "--allowedTools", "WebSearch")
    assert (result.returncode, ANSWER in result.stdout) == (0, True)
    sent = [m for r in stage.server.requests for m in r.body["messages"] if m["role"] == "tool"]
    assert "nothing was searched" in sent[-1]["content"]


@on_loopback_only
async def test_codex_goes_on_from_a_compaction_by_the_server(lab):
    stage = Stage(lab)
    url = await stage.start(("exec_command", {"cmd": "cat note.txt"}))
    reading = stage.server.script

    def script(body):
        if "replaced by your summary" in str(body["messages"][-1]):
            return Script(answer="The note was read.")
        return Script(answer=ANSWER) if "The note was read." in str(body) else reading(body)

    stage.server.script = script
    # It leaves that to the server only for a provider of this name.
    flags = (
        "-c",
        "model_providers.turnout.name=OpenAI",
        "-c",
        "model_auto_compact_token_limit=500",
    )
    result = await codex(stage, url, "What does the note say?", *flags)
    assert (result.returncode, ANSWER in result.stdout) == (0, True)
    last = str(stage.server.requests[-1].body["messages"])
    assert ("replaced by this summary" in last, NOTE in last) == (True, False)


@on_loopback_only
async def test_opencode(lab):
    stage = Stage(lab)
    url = await stage.start(("read", {"filePath": str(stage.note)}))
    (stage.work / "opencode.json").write_text(recipe("OpenCode", "json", url))
    command = (program("opencode-linux-*/bin/opencode"), "run", "What does the note say?")
    stage.assert_round_trip(await stage.run(*command, OPENCODE_DISABLE_MODELS_FETCH="1"))


@on_loopback_only
async def test_both_recognise_an_overflow(lab):
    stage = Stage(lab)
    url = await stage.start(("none", {}), window=1000)
    assert "too long" in (await claude(stage, url, "Hello")).stdout
    assert "ran out of room" in (await codex(stage, url, "Hello")).stderr


_PROVIDERS = {
    "anthropic": 'import { createAnthropic as create } from "@ai-sdk/anthropic";',
    "openai": 'import { createOpenAI as create } from "@ai-sdk/openai";',
}


async def run_ai_sdk(stage, url, provider, *arguments):
    opening = recipe("Vercel AI SDK", "js", url)
    if provider in _PROVIDERS:
        settings = json.dumps({"baseURL": f"{url}/v1", "apiKey": "KEY"})
        opening = f'{_PROVIDERS[provider]}\nconst model = create({settings})("qwen");\n'
    return await stage.run_script("agent.mjs", opening, *arguments)


@on_loopback_only
async def test_vercel_ai_sdk(lab):
    stage = Stage(lab)
    url = await stage.start(("read", {"path": "note.txt"}))
    for provider in ("openai-compatible", *_PROVIDERS):
        for way in ("whole", "stream"):
            stage.server.requests.clear()
            stage.assert_round_trip(await run_ai_sdk(stage, url, provider, way))


@on_loopback_only
async def test_the_agents_sdk_goes_on_by_previous_response_id(lab):
    stage = Stage(lab)
    url = await stage.start(("read", {"path": "note.txt"}))
    opening = recipe("OpenAI's Agents SDK", "python", url)
    stage.assert_round_trip(await stage.run_script("with_agents_sdk.py", opening))
    last = stage.server.requests[-1].body["messages"]
    assert [m["content"] for m in last if m["role"] == "user"][1:] == ["Sure?", "Thanks."]
    assert [m["role"] for m in last].count("tool") == 1
