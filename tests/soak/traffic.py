"""Requests of every kind, each with its own mark, and the judging of their replies."""

import asyncio
import json
import re
from collections import Counter, defaultdict

from proxy.simulator.model import Script
from proxy.upstream.client import Pool
from proxy.upstream.peer import Peer
from tests.support.client import CHAT, user, words

WINDOW = 4000
TOLD_ALL = "told all"  # the end user whose requests are neither cancelled nor broken off
KINDS = {CHAT: 10, "/v1/messages": 3, "/v1/responses": 3, "/v1/completions": 1, "/api/chat": 3}
ODDITIES = {
    "none": 16,
    "silent": 2,
    "tags": 1,
    "counted": 1,
    "slow": 2,
    "too long": 0.3,
    "wrong": 0.3,
}


def answer_to(mark):
    return f"Answer {mark} 雨{words(6)} ends {mark}."


def script(body):
    mark, oddity = re.search(r"#(\d+) (\w+)", json.dumps(body)).groups()
    answer, thought = answer_to(mark), f"Thinking of {mark}."
    if "messages" not in body:
        return Script(answer=answer)
    if oddity == "silent":
        return Script(thought, "", pressed_answer=answer)
    if oddity == "tags":
        return Script("", f"<think>{thought}</think>{answer}")
    return Script(thought, answer, seconds_per_token=0.01 if oddity == "slow" else 0)


def _events(text):
    lines = (line.removeprefix("data: ") for line in text.split("\n"))
    return [json.loads(line) for line in lines if line.startswith("{")]


def _read_stream(path, text):
    """Its answer, and whether it ended as a finished reply does."""
    events = _events(text)
    if path == "/v1/messages":
        parts = [event.get("delta", {}).get("text", "") for event in events]
        return "".join(parts), events[-1]["type"] == "message_stop"
    if path == "/v1/responses":
        parts = [e["delta"] for e in events if e["type"] == "response.output_text.delta"]
        return "".join(parts), events[-1]["type"] == "response.completed"
    if path == "/api/chat":
        parts = [event["message"]["content"] for event in events if "message" in event]
        return "".join(parts), events[-1].get("done_reason") == "stop"
    choices = [choice for event in events for choice in event.get("choices", ())]
    parts = [
        choice.get("text") or choice.get("delta", {}).get("content") or "" for choice in choices
    ]
    return "".join(parts), text.endswith("data: [DONE]\n\n") and choices[-1][
        "finish_reason"
    ] == "stop"


def _read_whole(path, reply):
    if path == "/v1/messages":
        return reply["content"][-1]["text"]
    if path == "/v1/responses":
        return reply["output"][-1]["content"][0]["text"]
    if path == "/api/chat":
        return reply["message"]["content"]
    return reply["choices"][0].get("text") or reply["choices"][0]["message"]["content"]


def _tokens_told(text):
    """The prompt and the output, from the last event that has them, in any API's words."""
    last = next(
        event.get("response", event).get("usage") or event
        for event in reversed(_events(text))
        if event.get("response", event).get("usage") or event.get("done")
    )
    prompt = ("prompt_tokens", "input_tokens", "cache_read_input_tokens", "prompt_eval_count")
    output = ("completion_tokens", "output_tokens", "eval_count")
    return {
        "prompt_tokens": sum(last.get(name) or 0 for name in prompt),
        "completion_tokens": sum(last.get(name) or 0 for name in output),
    }


def _error_in(status, text):
    errors = [json.loads(text)] if status != 200 else _events(text)[-2:]
    error = next((each["error"] for each in errors if each.get("error")), None)
    return error["message"] if isinstance(error, dict) else error


class Traffic:
    def __init__(self, url, chance):
        self._chance, self._pool = chance, Pool()
        self._proxy = Peer(self._pool, url, None)
        self.told = defaultdict(Counter)  # by end user

    def close(self):
        self._pool.close()

    def _pick(self, weights):
        return self._chance.choices(list(weights), list(weights.values()))[0]

    async def _post(self, path, body, end_user):
        content, header = json.dumps(body).encode(), f"x-openwebui-user-name: {end_user}\r\n"
        with await self._proxy.send(self._pool, path, content, header, 5) as answer:
            return answer.status, (await answer.read_all(1 << 20)).decode()

    async def one(self, mark):
        """Returns the outcome, or raises if the reply is wrong. Only `shaky` may ever fail."""
        chance, path, oddity = self._chance, self._pick(KINDS), self._pick(ODDITIES)
        model, stream = chance.choice(("steady", "shaky")), chance.random() < 0.6
        text = f"#{mark} {oddity}" + words(
            {"counted": WINDOW // 2, "too long": WINDOW}.get(oddity, 0)
        )
        field = {"/v1/responses": "input", "/v1/completions": "prompt"}.get(path)
        body = {"model": model, "stream": stream} | (
            {field: text} if field else {"messages": [user(text)]}
        )
        body |= {"stream": "maybe"} if oddity == "wrong" else {"max_tokens": 200}
        if stream and path.endswith("completions"):
            body["stream_options"] = {"include_usage": True}
        timeout = chance.random() * 0.2 if chance.random() < 0.1 else None
        end_user = TOLD_ALL if model == "steady" and timeout is None else "at risk"
        self.told[end_user]["requests"] += timeout is None
        try:
            async with asyncio.timeout(timeout):
                status, reply = await self._post(path, body, end_user)
        except TimeoutError:
            return "cancelled"
        about = (mark, model, path, oddity, status, reply)
        if error := _error_in(status, reply):
            # On a busy machine a heartbeat can begin the stream before the prompt is counted.
            is_late = stream and status == 200 and oddity == "too long" and "too long" in error
            if status == 400 or is_late:
                assert {"too long": "prompt is too long", "wrong": "`stream`"}[oddity] in error, (
                    about
                )
                return "refused"
            assert model == "shaky" and status in (200, 502, 503) and "backend" in error, about
            assert status != 200 or answer_to(mark).startswith(_read_stream(path, reply)[0]), about
            return "failed properly"
        self.told[end_user].update(_tokens_told(reply))
        got = _read_stream(path, reply) if stream else (_read_whole(path, json.loads(reply)), True)
        if (model, oddity, got) == ("shaky", "silent", (f"Thinking of {mark}.", True)):
            return "promoted"  # its backend died during the follow-up
        assert got == (answer_to(mark), True) and oddity not in ("too long", "wrong"), about
        return "whole"
