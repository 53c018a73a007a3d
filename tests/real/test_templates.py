"""The chat templates of about seventy real models, as the recent llama-server renders them."""

import json
import random

import pytest
from starlette.requests import Request
from starlette.responses import Response

from tests.support.agent_histories import AGENTS, TOOLS
from tests.support.client import CHAT
from tests.support.engines import RECENT, installed, llama_server
from tests.support.histories import AWKWARD, any_history, lost_from, varied, with_distinct_words
from tests.support.wire import whole

TEMPLATES = sorted(installed(f"{RECENT}/templates").glob("*.jinja"))
RANDOM_HISTORIES = 12


class PromptReader:
    """Stands before llama-server, and has it render each chat request in place of answering it."""

    def __init__(self, http):
        self.http, self.prompt = http, None

    async def __call__(self, scope, receive, send):
        path, content = scope["path"], await Request(scope, receive).body()
        path = "/apply-template" if path == CHAT else path
        real = await self.http.request(scope["method"], path, content=content)
        answer = Response(real.content, real.status_code, media_type="application/json")
        if scope["path"] == CHAT and real.is_success:
            self.prompt, answer = real.json()["prompt"], whole(content="Yes.")
        await answer(scope, receive, send)


def chat_bodies(seed):
    chance = random.Random(seed)
    histories = [*AWKWARD.values()]
    histories += (varied(chance, any_history(chance, n % 6 + 2)) for n in range(RANDOM_HISTORIES))
    for number, messages in enumerate(map(with_distinct_words, histories)):
        yield {"model": "sim", "messages": messages} | ({"tools": TOOLS} if number % 3 else {})


def test_there_are_templates():
    assert len(TEMPLATES) >= 70


@pytest.mark.parametrize("template", TEMPLATES, ids=lambda path: path.stem)
async def test_every_part_reaches_the_model_and_what_is_whole_is_left_alone(lab, template):
    flags = ("--chat-template-file", template, "-c", "8192", "-np", "1", "--no-warmup")
    async with llama_server(lab.folder, *flags, "--fit", "off", build=RECENT) as engine:
        reader = PromptReader((await lab.client(engine.url)).http)
        server = await lab.serve(reader)
        direct, proxy = await lab.client(server.url), await lab.proxy(server, poll="1h")
        broken = [*AGENTS.values()]
        # These go first, since a repair that a refusal has taught is made from then on.
        for body in chat_bodies(template.stem):
            is_refused = (await direct.post(CHAT, body)).status != 200
            has_wordless_call = '"arguments": ""' in json.dumps(body)  # Its loss would not show.
            if is_refused or has_wordless_call or lost_from(reader.prompt, body):
                broken.append((CHAT, body))
                continue
            reply = await proxy.post(CHAT, body)
            assert (reply.status, reply.headers.get("x-turnout-repaired")) == (200, None), body
        for path, body in broken:
            reply = await proxy.post(path, body)
            assert reply.status == 200, (reply.response.text, json.dumps(body))
            assert not lost_from(reader.prompt, body), (json.dumps(body), reader.prompt)
