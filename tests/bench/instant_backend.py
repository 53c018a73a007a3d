"""Servers that answer like vLLM and cost almost nothing: python -m ... PORT...

A stream's first token comes at once, and the rest at 50 a second up to `max_tokens`.
With `slow: true` they come at 5 a second.
If the request begins with the field `opening`, that text and all the tokens come at once,
and with `packed: true` they come gzipped. If it begins with `strict`, a `pattern` is refused.
"""

import asyncio
import gzip
import itertools
import random
import re
import sys

import httptools
import orjson
import uvloop

WINDOW = 262_144
SECONDS_PER_TOKEN = 0.02
_LIMIT = re.compile(rb'"max_tokens": ?(\d+)')
_OPENING = re.compile(rb'{"opening":("(?:[^"\\]|\\.)*")')
_STREAM = re.compile(rb'"stream": ?true')
_STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
)


def whole(value, status=b"200 OK"):
    body = orjson.dumps(value)
    head = b"HTTP/1.1 %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
    return head % (status, len(body)) + body


def envelope(kind):
    return {"id": "chatcmpl-8f14e45fceea167a5a36dedd", "object": kind, "created": 1, "model": "sim"}


def usage(output):
    return {
        "usage": {"prompt_tokens": 250, "completion_tokens": output, "total_tokens": 250 + output}
    }


def piece(data):
    frame = b"data: %b\n\n" % data
    return b"%x\r\n%b\r\n" % (len(frame), frame)


def chunk(delta, finish=None, **fields):
    choices = [{"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}]
    return piece(orjson.dumps({**envelope("chat.completion.chunk"), "choices": choices, **fields}))


def ending(tokens):
    return chunk({}, "length", **usage(tokens)) + piece(b"[DONE]") + b"0\r\n\r\n"


MODEL = {"id": "sim", "object": "model", "owned_by": "vllm", "root": "sim", "max_model_len": WINDOW}
MESSAGE = {
    "role": "assistant",
    "content": "A short answer, of some twenty words. " * 3,
    "tool_calls": [],
}
CHOICE = {
    "index": 0,
    "message": MESSAGE,
    "logprobs": None,
    "finish_reason": "stop",
    "stop_reason": None,
}
REPLIES = {
    b"/health": whole({}),
    b"/v1/models": whole({"object": "list", "data": [MODEL]}),
    b"/v1/chat/completions": whole(
        {**envelope("chat.completion"), "choices": [CHOICE], **usage(24)}
    ),
}
NOT_FOUND = whole({"detail": "Not Found"}, b"404 Not Found")
BAD_PATTERN = whole({"error": {"message": "invalid pattern"}}, b"400 Bad Request")
WORDS = random.Random(1).choices([" word", " words"], k=4096)  # one alone would be a loop
TOKENS = [chunk({"content": word}) for word in WORDS]
# As vLLM sends them to a caller that asks for running usage, which Turnout does.
COUNTED_TOKENS = [chunk({"content": word}, **usage(n)) for n, word in enumerate(WORDS, 1)]


class Connection(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.parser = transport, httptools.HttpRequestParser(self)

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_url(self, url):
        self.path, self.parts = url, []

    def on_body(self, data):
        self.parts.append(data)

    def on_message_complete(self):
        body = b"".join(self.parts)
        if (opening := _OPENING.match(body)) and self.path.endswith(b"/completions"):
            self.send_at_once(orjson.loads(opening[1]), body)
            return
        if body.startswith(b'{"strict"') and b'"pattern"' in body:
            self.transport.write(BAD_PATTERN)
            return
        if self.path == b"/tokenize":
            self.transport.write(whole({"count": len(body) // 4}))
            return
        if len(body) > 10_000 or not _STREAM.search(body):
            self.transport.write(REPLIES.get(self.path, NOT_FOUND))
            return
        self.limit, self.counts = int(_LIMIT.search(body)[1]), b"continuous_usage_stats" in body
        self.transport.write(_STREAM_HEAD + chunk({"role": "assistant", "content": ""}))
        self.pause = SECONDS_PER_TOKEN * (10 if b'"slow":true' in body else 1)
        self.send_token(0)

    def send_at_once(self, opening, body):
        pieces = (chunk({"content": opening[at : at + 20]}) for at in range(0, len(opening), 20))
        tokens = itertools.islice(itertools.cycle(TOKENS), int(_LIMIT.search(body)[1]))
        stream = b"".join([*pieces, *tokens, ending(1)])
        if b'"packed":true' not in body:
            self.transport.write(_STREAM_HEAD + stream)
            return
        packed = gzip.compress(b"".join(stream.split(b"\r\n")[1::2]), 1)
        head = _STREAM_HEAD[:-2] + b"content-encoding: gzip\r\n\r\n"
        self.transport.write(head + b"%x\r\n%b\r\n0\r\n\r\n" % (len(packed), packed))

    def send_token(self, number):
        if self.transport.is_closing():
            return
        self.transport.write((COUNTED_TOKENS if self.counts else TOKENS)[number])
        if number + 1 < self.limit:
            asyncio.get_running_loop().call_later(self.pause, self.send_token, number + 1)
        else:
            self.transport.write(ending(self.limit))


async def main(ports):
    for port in ports:
        await asyncio.get_running_loop().create_server(Connection, "127.0.0.1", port, backlog=4096)
    print("ready", flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(main(map(int, sys.argv[1:])))
