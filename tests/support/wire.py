"""Replies given byte for byte: recordings of real engines, and ones made up to be wrong."""

import asyncio
import json
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import httpx

WIRE = Path(__file__).parent.parent / "data" / "wire"
HANG = object()


def raw(*pieces, status=200, content_type="text/event-stream", headers=(), cut_by=None):
    """An ASGI app. A piece is bytes, an Event to wait for, or HANG. `cut_by` resets at the end."""

    async def app(scope, receive, send):
        fields = [("content-type", content_type), *headers]
        encoded = [(name.encode(), value.encode()) for name, value in fields]
        await send({"type": "http.response.start", "status": status, "headers": encoded})
        for piece in pieces:
            if isinstance(piece, bytes):
                await send({"type": "http.response.body", "body": piece, "more_body": True})
                await asyncio.sleep(0)
            else:
                await (asyncio.Event() if piece is HANG else piece).wait()
        if cut_by:
            await cut_by.cut_connection(scope)
        await send({"type": "http.response.body"})

    return app


def as_json(value, status=200):
    return raw(json.dumps(value).encode(), status=status, content_type="application/json")


def failing(status, message):
    return as_json({"error": {"message": message, "code": status}}, status)


def frame(value):
    return b"data: " + json.dumps(value, ensure_ascii=False).encode() + b"\n\n"


def chunk(finish=None, **delta):
    return frame({"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]})


def whole(finish="stop", **message):
    return as_json({"choices": [{"index": 0, "message": message, "finish_reason": finish}]})


def cut(data, points):
    edges = [0, *sorted(point % (len(data) + 1) for point in points), len(data)]
    return [data[start:end] for start, end in pairwise(edges)]


DONE = b"data: [DONE]\n\n"
STOP = chunk("stop") + DONE


@dataclass
class Recording:
    name: str

    def __post_init__(self):
        self.engine = self.name.partition("/")[0].replace("router", "llamacpp")
        request = json.loads((WIRE / f"{self.name}.request.json").read_bytes())
        self.path, self.body = request["path"], request["body"]
        response = (WIRE / f"{self.name}.response.http").read_bytes()
        head, _, self.content = response.partition(b"\r\n\r\n")
        status_line, *lines = head.decode().split("\r\n")
        self.status = int(status_line.split()[1])
        headers = dict(line.lower().split(":", 1) for line in lines)
        self.content_type = headers.get("content-type", "text/plain").strip()

    def app(self):
        return raw(self.content, status=self.status, content_type=self.content_type)

    def response(self):
        headers = {"content-type": self.content_type}
        return httpx.Response(self.status, headers=headers, content=self.content)


def chat_recordings():
    paths = sorted(WIRE.glob("*/*.request.json"))
    every = [Recording(f"{p.parent.name}/{p.name.partition('.')[0]}") for p in paths]
    return [recording for recording in every if recording.path == "/v1/chat/completions"]
