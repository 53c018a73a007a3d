import asyncio
import json
import subprocess

from starlette.requests import Request
from starlette.responses import Response

from tests.support.client import CHAT, Reply
from tests.support.engines import REAL, installed
from tests.support.isolation import on_loopback_only

QUESTION = "What is the capital of France?"
ANSWER = "The capital of France is Paris."


def hermes(url):
    """It exits 0 on most failures, so only its text tells."""
    environment = {
        "PATH": "/usr/bin:/bin",
        "HERMES_BIN": str(installed("hermes/bin/hermes")),
        "MODEL_YAML": "  context_length: 65536",
    }
    command = ["bash", REAL / "run_hermes.sh", f"{url}/v1", "sim", QUESTION]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    return result.stdout + result.stderr


class Ventriloquist:
    """Stands before llama-server and gives each chat request a grammar.

    The tiny model drowns in Hermes's prompt, so its words are fixed. The template, the think block,
    the finish reason and the continuation are all the real server's.
    """

    def __init__(self, http):
        self.http = http
        self.thought = ""
        self.first_finishes = []

    async def __call__(self, scope, receive, send):
        body = json.loads(await Request(scope, receive).body() or "null")
        is_chat = scope["path"] == CHAT
        if is_chat:
            text = ANSWER if "continue_final_message" in body else self.thought
            body |= {"grammar": f'root ::= "{text}"', "tools": None}  # it refuses the two together
        fresh = {"connection": "close"}  # llama-server closes its socket after a stream, unasked
        response = await self.http.request(scope["method"], scope["path"], json=body, headers=fresh)
        if is_chat and "continue_final_message" not in body:
            self.first_finishes.append((Reply(response).content, Reply(response).finish))
        kind = response.headers["content-type"]
        await Response(response.content, response.status_code, media_type=kind)(
            scope, receive, send
        )


@on_loopback_only
async def test_hermes_gets_an_answer_from_a_server_that_only_thinks(lab, start_llama):
    engine = await start_llama("-c", "8192", "-np", "1", "-t", "2")
    voice = Ventriloquist((await lab.client(engine.url)).http)
    server, model = await lab.serve(voice), {"context": {"max_output": 40}}
    proxy = await lab.proxy(server, model=model, poll="2s")
    for finish, thought in (("stop", "I know this."), ("length", "Let me think. " * 30)):
        voice.thought, voice.first_finishes = thought, []
        assert (await asyncio.to_thread(hermes, proxy.url)).strip() == ANSWER
        assert voice.first_finishes[0] == ("", finish)

    voice.thought = "I know this."
    assert ANSWER not in await asyncio.to_thread(hermes, server.url)
