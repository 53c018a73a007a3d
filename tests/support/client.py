"""Talking to a proxy as a client does."""

import json
from dataclasses import dataclass

import httpx
from prometheus_client.parser import text_string_to_metric_families

from proxy.state import admin_key
from tests.support.waiting import until

CHAT = "/v1/chat/completions"


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def words(count):
    """Text of exactly this many of the simulator's tokens."""
    return " word" * count


def events_in(text):
    """Of a stream whose events are named, each after its own type."""
    events = []
    for block in filter(None, text.removesuffix("data: [DONE]\n\n").split("\n\n")):
        name, data = block.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


@dataclass
class Reply:
    """A whole reply or a stream, read the same way."""

    response: httpx.Response

    @property
    def status(self):
        return self.response.status_code

    @property
    def headers(self):
        return self.response.headers

    @property
    def backend(self):
        return self.headers.get("x-turnout-backend")

    @property
    def frames(self):
        return [block.removeprefix("data: ") for block in self.response.text.split("\n\n") if block]

    @property
    def chunks(self):
        if not self.headers["content-type"].startswith("text/event-stream"):
            return [self.response.json()]
        # A slow llama-server fills its silences with comments.
        return [json.loads(f) for f in self.frames if f != "[DONE]" and not f.startswith(":")]

    def choices(self, index=0):
        return [c for chunk in self.chunks for c in chunk.get("choices", ()) if c["index"] == index]

    def messages(self, index=0):
        return [c.get("delta") or c.get("message") or {} for c in self.choices(index)]

    def text(self, field, index=0):
        return "".join(message.get(field) or "" for message in self.messages(index))

    @property
    def content(self):
        return self.text("content")

    @property
    def reasoning(self):
        return self.text("reasoning_content")

    @property
    def finish(self):
        (reason,) = [c["finish_reason"] for c in self.choices() if c["finish_reason"]] or [None]
        return reason

    @property
    def usage(self):
        return self.chunks[-1].get("usage")

    @property
    def error(self):
        return self.chunks[-1].get("error")

    @property
    def calls(self):
        calls = []
        for fragment in (f for message in self.messages() for f in message.get("tool_calls") or ()):
            if fragment.get("id"):
                calls.append([fragment["function"]["name"], ""])
            calls[-1][1] += fragment["function"].get("arguments", "")
        return [(name, json.loads(arguments)) for name, arguments in calls]


class Client:
    def __init__(self, url, model="sim"):
        self.url = url
        self.model = model
        limits = httpx.Limits(max_connections=None)
        self.http = httpx.AsyncClient(
            base_url=url, trust_env=False, timeout=100, limits=limits, verify=False
        )
        self.is_the_operator = True
        self.http.event_hooks["request"].append(self._sign)
        self._sdks = []  # one left open would close itself later, in another test's event loop

    async def _sign(self, request):
        """As the commands do, it sends the key that Turnout made, unless a test gives another."""
        has_a_key = "authorization" in request.headers or "x-api-key" in request.headers
        is_for_operators = self.is_the_operator and request.url.path.startswith("/admin/")
        if is_for_operators and not has_a_key and (key := admin_key.saved()):
            request.headers.update(bearer(key))

    async def aclose(self):
        await self.http.aclose()
        for sdk in self._sdks:
            await sdk.close()

    def sdk(self):
        import openai  # Each SDK takes seconds to import, and some tests run in a fresh process.

        return self._open(openai, openai.AsyncOpenAI, f"{self.url}/v1")

    def anthropic(self):
        import anthropic

        return self._open(anthropic, anthropic.AsyncAnthropic, self.url)

    def _open(self, library, kind, url):
        http = library.DefaultAsyncHttpxClient(verify=False)  # Loading certificates is slow.
        self._sdks.append(kind(base_url=url, api_key="unused", max_retries=0, http_client=http))
        return self._sdks[-1]

    def body(self, prompt="Hello", **fields):
        messages = [user(prompt)] if isinstance(prompt, str) else prompt
        if fields.get("stream"):
            fields.setdefault("stream_options", {"include_usage": True})
        return {"model": self.model, "messages": messages, **fields}

    async def chat(self, prompt="Hello", headers=None, **fields):
        return await self.post(CHAT, self.body(prompt, **fields), headers)

    async def post(self, path, body, headers=None):
        return Reply(await self.http.post(path, content=json.dumps(body), headers=headers))

    def open_stream(self, prompt="Hello", headers=None, **fields):
        body = self.body(prompt, stream=True, **fields)
        return self.http.stream("POST", CHAT, json=body, headers=headers)

    async def admin(self, path, status=200, **query):
        response = await self.http.post(f"/admin/{path}", params=query)
        assert response.status_code == status, response.text
        return response.json()

    async def usage(self, headers=None, **query):
        response = await self.http.get("/admin/usage", params=query, headers=headers)
        assert response.status_code == 200, response.text
        return response.json()

    async def samples(self, name=""):
        lines = (await self.http.get("/metrics")).text.splitlines(keepends=True)
        page = "".join(line for line in lines if line.startswith(name))  # Parsing is slow.
        return [s for family in text_string_to_metric_families(page) for s in family.samples]

    async def metric(self, name, **labels):
        return sum(
            sample.value
            for sample in await self.samples(f"turnout_{name}")
            if sample.name == f"turnout_{name}" and labels.items() <= sample.labels.items()
        )

    async def until_metric(self, name, value, **labels):
        async def reached():
            return await self.metric(name, **labels) == value

        await until(reached, 60)

    async def models(self, **headers):
        listing = (await self.http.get("/v1/models", headers=headers)).json()
        return {entry["id"]: entry for entry in listing["data"]}
