"""Stands in front of a real server and keeps its answers, or replays them with no server."""

import gzip
import hashlib
import json
import re

from starlette.requests import Request
from starlette.responses import Response

# These differ from run to run, and no prompt holds them.
_CALL_ID = re.compile(r"(?:call|toolu|fc)_\w{8,}")


def _key(method, path, content):
    request = json.loads(content or "null")
    if request and request.get("cache_prompt"):  # That is llama-server's default.
        del request["cache_prompt"]
    if request:
        request.pop("return_progress", None)
    body = _CALL_ID.sub("ID", json.dumps(request, sort_keys=True))
    return f"{method} {path} {hashlib.sha256(body.encode()).hexdigest()[:16]}"


class Recorder:
    """An ASGI app. Each request is put to the server once, so equal ones share one reply."""

    def __init__(self, file, http=None):
        self._file, self._http = file, http
        self._answers = {}
        self.requests, self.missing = [], []
        if file.exists():
            with gzip.open(file, "rt") as lines:
                self._answers = {each["request"]: each for each in map(json.loads, lines)}

    async def __call__(self, scope, receive, send):
        method, path, content = scope["method"], scope["path"], await Request(scope, receive).body()
        if path.startswith("/v1/chat"):
            self.requests.append(json.loads(content))
        if (key := _key(method, path, content)) not in self._answers and self._http:
            await self._record(key, method, path, content)
        if answer := self._answers.get(key):
            response = Response(answer["body"], answer["status"], media_type=answer["type"])
        else:
            self.missing += [f"{path} {content.decode()}"] * (method == "POST")
            response = Response("This request was not recorded.", 404)
        await response(scope, receive, send)

    async def _record(self, key, method, path, content):
        headers = {"connection": "close"}
        real = await self._http.request(
            method, path, content=content, headers=headers, timeout=None
        )
        answer = {"request": key, "status": real.status_code, "type": real.headers["content-type"]}
        # The server names the files that it was started with, which are nobody else's business.
        answer["body"] = re.sub(r'"/[^"]*/([^"/]+\.gguf)"', r'"\1"', real.text)
        self._answers[key] = answer
        self._file.parent.mkdir(parents=True, exist_ok=True)
        with gzip.open(self._file, "at") as lines:
            print(json.dumps(answer), file=lines)
