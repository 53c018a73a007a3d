"""Callers that cost almost nothing, and that check every reply."""

import asyncio
import itertools
import secrets
import time

import httptools
import orjson

_PARAGRAPH = 'The function "parse" reads each line, and returns {name: value} for it.\n'
KEY = f"sk-{secrets.token_hex(32)}"  # LiteLLM insists on one
_serials = itertools.count()


def chat(size, **fields):
    """Returns what makes the next request: a conversation of this size, in 2 kB messages."""
    text = (_PARAGRAPH * 27)[: min(size, 2000) - 130]
    roles = itertools.cycle(("user", "assistant"))
    turns = [{"role": next(roles), "content": text} for _ in range(size // 1900 | 1)]
    messages = [{"role": "system", "content": "Conversation 00000000."}, *turns]
    body = orjson.dumps({"model": "sim", "max_tokens": 256, **fields, "messages": messages})
    head = (
        b"POST /v1/chat/completions HTTP/1.1\r\nhost: 127.0.0.1\r\n"
        b"content-type: application/json\r\n"
        b"authorization: Bearer %b\r\nuser-agent: bench\r\ncontent-length: %d\r\n\r\n"
    )
    before, after = (head % (KEY.encode(), len(body)) + body).split(b"00000000")
    return lambda: b"%b%08d%b" % (before, next(_serials), after)  # so that no cache can help


class Caller(asyncio.Protocol):
    @classmethod
    async def connect(cls, port):
        return (await asyncio.get_running_loop().create_connection(cls, "127.0.0.1", port))[1]

    def connection_made(self, transport):
        self.transport, self.parser = transport, httptools.HttpResponseParser(self)
        self.reply, self.tokens = None, 0

    def connection_lost(self, error):
        if self.reply and not self.reply.done():
            self.reply.set_exception(ConnectionError("the proxy hung up"))

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_body(self, data):
        self.latest = data
        if found := data.count(b" word"):
            self.tokens += found
            self.first_token = self.first_token or time.perf_counter()

    def on_message_complete(self):
        if self.parser.get_status_code() == 200 and self.first_token:
            self.reply.set_result(self.first_token - self.sent)
        else:
            self.reply.set_exception(ConnectionError(self.latest[:300]))

    def ask(self, request):
        """The seconds to the first token, once the whole reply is in."""
        self.reply, self.first_token, self.latest = asyncio.Future(), 0, b""
        self.sent = time.perf_counter()
        self.transport.write(request)
        return self.reply


async def callers(port, count):
    return [await Caller.connect(port) for _ in range(count)]


async def repeat(group, request, seconds):
    """Each caller asks again as soon as it is answered. Returns each time to the first token."""
    end, waits = time.monotonic() + seconds, []

    async def keep_asking(caller):
        while time.monotonic() < end:
            waits.append(await caller.ask(request()))

    await asyncio.gather(*map(keep_asking, group))
    return waits


async def spread_out(group, request, seconds):
    """Start one request on each, evenly over this time, as independent users would."""

    async def later(position, caller):
        await asyncio.sleep(seconds * position / len(group))
        await caller.ask(request())

    await asyncio.gather(*itertools.starmap(later, enumerate(group)))


def hang_up(group):
    for caller in group:
        caller.reply = None
        caller.transport.abort()
