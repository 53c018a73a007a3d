"""Recording what the real agents send to Turnout. Their prompts are kept only in memory."""

import subprocess
from typing import NamedTuple

from starlette.requests import Request
from starlette.responses import Response

from proxy.simulator.model import Script
from tests.clients.stage import Home, recipe
from tests.clients.test_agents import claude, codex, program
from tests.support.engines import installed
from tests.support.lab import Lab

THOUGHT = "The user wants to know what the notes say, so I should go through them in turn. " * 6
ANSWER = "The notes tell how the river runs by the old stone bridge, and no more than that."
FIRST, SECOND = "What do the notes say?", "Is there more in them?"
NOTES = 3
WINDOW = 131072
HEADERS = ("content-type", "user-agent", "anthropic-version")


class Sent(NamedTuple):
    path: str
    headers: dict
    content: bytes


async def _claude(home, url, prompt, goes_on):
    return await claude(home, url, prompt, *["--continue"] * goes_on)


async def _codex(home, url, prompt, goes_on):
    return await codex(home, url, prompt, *["resume", "--last"] * goes_on)


async def _opencode(home, url, prompt, goes_on):
    (home.work / "opencode.json").write_text(recipe("OpenCode", "json", url))
    command = program("opencode-linux-*/bin/opencode"), "run", *["--continue"] * goes_on, prompt
    return await home.run(*command, OPENCODE_DISABLE_MODELS_FETCH="1")


async def _hermes(home, url, prompt, goes_on):
    (home.home / ".hermes").mkdir(exist_ok=True)
    offline = (
        "security: {tirith_enabled: false, allow_lazy_installs: false}\n"
        "model_catalog: {enabled: false}\n"
    )
    (home.home / ".hermes/config.yaml").write_text(recipe("Hermes Agent", "yaml", url) + offline)
    command = installed("hermes/bin/hermes"), "chat", "-Q", *["--continue"] * goes_on, "-q", prompt
    return await home.run(*command, AWS_EC2_METADATA_DISABLED="true")


AGENTS = {"Claude Code": _claude, "Codex": _codex, "OpenCode": _opencode, "Hermes": _hermes}


def script_for(folder):
    """A thinking model that reads a folder's notes one by one, and then answers."""

    def script(body):
        names = {each["function"]["name"] for each in body.get("tools") or ()}
        done = sum(each["role"] == "tool" for each in body["messages"])
        note = f"{folder()}/note{done}.txt"
        calls = {
            "Read": {"file_path": note},
            "read": {"filePath": note},
            "read_file": {"path": note},
            "exec_command": {"cmd": f"cat {note}"},
        }
        call = next((each for each in calls.items() if each[0] in names), None)
        if call and done < NOTES and FIRST in str(body["messages"]):
            return Script(THOUGHT, "", calls=[call])
        return Script(THOUGHT, ANSWER) if call else Script(answer="Notes")

    return script


def _make_a_project(folder, number):
    """Each has its own path, branch, commits and changes, as a user's projects do."""
    folder.mkdir()
    git = ("git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "-C", folder)
    subprocess.run([*git, "init", "-qb", f"work-{number}"], check=True)
    for n in range(NOTES):
        (folder / f"note{n}.txt").write_text(f"The river runs by bridge {n}.\n" * 20)
        subprocess.run([*git, "add", "."], check=True)
        subprocess.run([*git, "commit", "-qm", f"Add note {n} of {number}"], check=True)
    for n in range(number + 1):
        (folder / f"draft{number}{n}.txt").touch()


async def record(folder, run):
    """Two turns in one project, and then a new conversation in each of two others."""
    runs = []
    async with Lab(folder) as lab:
        home = Home(lab)
        server = await lab.server(script=script_for(lambda: home.work), window=WINDOW)
        proxy = await lab.proxy(
            server, models={"qwen": {"backends": "a", "aliases": "claude-*"}}, poll="1h"
        )

        async def tap(scope, receive, send):
            request = Request(scope, receive)
            headers = {name: request.headers[name] for name in HEADERS if name in request.headers}
            sent = Sent(scope["path"], headers, await request.body())
            answer = await proxy.http.request(
                request.method, sent.path, headers=headers, content=sent.content
            )
            if "x-turnout-backend" in answer.headers:
                runs[-1].append(sent)
            kind = answer.headers.get("content-type")
            # The simulator's ids are the same in each reply, and Hermes drops such calls.
            content = answer.content.replace(b'"call_0"', b'"call_%d"' % sum(map(len, runs)))
            await Response(content, answer.status_code, media_type=kind)(scope, receive, send)

        url = (await lab.serve(tap)).url
        for number, prompt in ((0, FIRST), (0, SECOND), (1, "Say hello."), (2, "Are you there?")):
            home.work = folder / f"project{number}"
            if prompt is not SECOND:
                _make_a_project(home.work, number)
            runs.append([])
            result = await run(home, url, prompt, prompt is SECOND)
            assert ANSWER[:40] in result.stdout, (result.stdout, result.stderr)
    return runs
