"""The real command lines, each in a throwaway home, with only loopback. `make test-clients`."""

import asyncio
import json
import re
import subprocess

from proxy.simulator.model import Script
from tests.support.engines import ROOT, clean_environment, installed
from tests.support.isolation import on_loopback_only

NOTE, ANSWER = "the gate code is 4711", "Rescued: the note gives a code."


def recipe(heading, language, url):
    """The tests run the very lines that the manual gives."""
    page = (ROOT / "docs/clients.md").read_text().partition(f"## {heading}\n")[2]
    text = re.search(rf"```{language}\n(.*?)```", page, re.DOTALL)[1]
    return text.replace("http://127.0.0.1:4000", url)


def program(pattern):
    return next(installed("clients/node_modules").glob(pattern))


class Stage:
    """A model that calls one tool, and then only thinks."""

    def __init__(self, lab):
        self.lab, self.home, self.work = lab, lab.folder / "home", lab.folder / "work"
        self.home.mkdir()
        self.work.mkdir()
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

    async def run(self, *command, **environment):
        result = await asyncio.to_thread(
            subprocess.run,
            command,
            cwd=self.work,
            env=clean_environment(self.home) | environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=200,
        )
        print(result.stdout, result.stderr)
        return result

    def assert_round_trip(self, result, thought="I should read it."):
        assert (result.returncode, ANSWER in result.stdout) == (0, True)
        sent = [r.body["messages"] for r in self.server.requests if r.body.get("tools")]
        first, last = sent[0], sent[-1]
        assert NOTE in next(m["content"] for m in last if m["role"] == "tool")
        assert next(m for m in last if m.get("tool_calls")).get("reasoning_content") == thought
        assert [m["role"] for m in last].count("system") == 1
        assert last[: len(first)] == first, "the engine's cache would be lost"
        assert "billing" not in json.dumps(last)


async def claude(stage, url, prompt):
    variables = dict(re.findall(r"^export (\w+)=(\S+)", recipe("Claude Code", "sh", url), re.M))
    return await stage.run(program("@anthropic-ai/claude-code-*/claude"), "-p", prompt, **variables)


async def codex(stage, url, prompt):
    (stage.home / ".codex").mkdir(exist_ok=True)
    (stage.home / ".codex/config.toml").write_text(recipe("Codex", "toml", url))
    command = (program("@openai/codex-*/vendor/*/bin/codex"), "exec", "--skip-git-repo-check")
    return await stage.run(*command, "-s", "read-only", prompt, TURNOUT_KEY="KEY")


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
    if not (modules := stage.work / "node_modules").exists():
        modules.symlink_to(installed("clients/node_modules"))
    (stage.work / "agent.mjs").write_text(opening + (ROOT / "tests/clients/agent.mjs").read_text())
    return await stage.run(installed("node/bin/node"), "agent.mjs", *arguments)


@on_loopback_only
async def test_vercel_ai_sdk(lab):
    stage = Stage(lab)
    url = await stage.start(("read", {"path": "note.txt"}))
    for provider in ("openai-compatible", *_PROVIDERS):
        for way in ("whole", "stream"):
            stage.server.requests.clear()
            thought = None if provider == "openai" else "I should read it."
            stage.assert_round_trip(await run_ai_sdk(stage, url, provider, way), thought)
    assert "store: false" in (await run_ai_sdk(stage, url, "openai", "whole", "stored")).stderr
