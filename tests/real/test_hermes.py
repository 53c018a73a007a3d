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

    def __init__(self, http, fields_for):
        self.http, self.fields_for = http, fields_for
        self.chats = []  # each body, and its reply

    async def __call__(self, scope, receive, send):
        body = json.loads(await Request(scope, receive).body() or "null")
        if is_chat := scope["path"] == CHAT:
            body |= self.fields_for(body) | {"tools": None}  # it refuses them beside a grammar
        fresh = {"connection": "close"}  # llama-server closes its socket after a stream, unasked
        response = await self.http.request(scope["method"], scope["path"], json=body, headers=fresh)
        self.chats += [(body, Reply(response))] * is_chat
        kind = response.headers["content-type"]
        await Response(response.content, response.status_code, media_type=kind)(
            scope, receive, send
        )


def saying(text):
    return {"grammar": f"root ::= {json.dumps(text)}"}


@on_loopback_only
async def test_hermes_gets_an_answer_from_a_server_that_only_thinks(lab, start_llama):
    engine = await start_llama("-c", "8192", "-np", "1", "-t", "2")
    thought = ""

    def fields_for(body):
        is_follow_up = "continue_final_message" in body or "chat_template_kwargs" in body
        return saying(ANSWER if is_follow_up else thought)

    voice = Ventriloquist((await lab.client(engine.url)).http, fields_for)
    server, model = await lab.serve(voice), {"context": {"max_output": 40}}
    proxy = await lab.proxy(server, model=model, poll="2s")
    for finish, repeats in (("length", 30), ("stop", 1)):
        thought, voice.chats = "Let me think. " * repeats, []
        assert (await asyncio.to_thread(hermes, proxy.url)).strip() == ANSWER
        assert (voice.chats[0][1].content, voice.chats[0][1].finish) == ("", finish)
    assert ANSWER not in await asyncio.to_thread(hermes, server.url)


@on_loopback_only
async def test_hermes_runs_a_call_that_the_server_leaves_in_its_text(lab, start_llama):
    engine = await start_llama("-c", "8192", "-np", "1", "-t", "2")
    todos = json.dumps([{"id": "1", "content": "Find the capital", "status": "pending"}])
    call = f"<|tool_call>call:todo{{todos:{todos}}}<tool_call|>"

    def results_in(body):
        return [each["content"] for each in body["messages"] if each["role"] == "tool"]

    def fields_for(body):
        text = ANSWER if results_in(body) else f"Let me plan.\n{call}"
        return saying(text) | {"chat_template_kwargs": {"enable_thinking": False}}

    voice = Ventriloquist((await lab.client(engine.url)).http, fields_for)
    server = await lab.serve(voice)
    proxy = await lab.proxy(server, poll="2s")
    assert (await asyncio.to_thread(hermes, proxy.url)).strip() == ANSWER
    (_, first), (second, _), *_ = voice.chats
    assert (first.content.endswith(call), first.calls, first.finish) == (True, [], "stop")
    assert json.loads(results_in(second)[0])["todos"] == json.loads(todos)
    assert ANSWER not in await asyncio.to_thread(hermes, server.url)
