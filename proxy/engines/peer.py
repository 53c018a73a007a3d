"""Side calls to one server: probes and counting, never a client's own request."""

import base64
from typing import Any
from urllib.parse import unquote, urlsplit

import httpx

from proxy import jsonio
from proxy.jsonio import Json


class BadAnswer(Exception):
    """The server answered, but not with what was asked for."""

    def __init__(self, path: str, status: int, body: bytes) -> None:
        detail = "something that is not JSON" if status == 200 else f"HTTP {status}"
        super().__init__(f"{path} answered {detail}")
        self.status = status
        self.body = body


PEER_ERRORS = (BadAnswer, httpx.HTTPError)


class Peer:
    """Callers set their own deadlines."""

    def __init__(self, http: httpx.AsyncClient, url: str, api_key: str | None) -> None:
        parts = urlsplit(url)
        self._http = http
        self.url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        self.headers = {"accept-encoding": "identity", "user-agent": "turnout"}
        self.secrets = [secret for secret in (api_key, parts.password) if secret]
        if api_key:
            self.headers["authorization"] = f"Bearer {api_key}"
        elif parts.username:
            login = unquote(f"{parts.username}:{parts.password or ''}").encode()
            self.headers["authorization"] = f"Basic {base64.b64encode(login).decode()}"

    async def get_text(self, path: str) -> str:
        return (await self._call("GET", path, None)).text

    async def get(self, path: str) -> Json:
        return self._parsed(path, await self._call("GET", path, None))

    async def post(self, path: str, body: Json) -> Json:
        content = jsonio.dumps(body, well_formed=True)
        return self._parsed(path, await self._call("POST", path, content))

    async def _call(self, method: str, path: str, body: bytes | None) -> httpx.Response:
        headers = {**self.headers, "content-type": "application/json"} if body else self.headers
        response = await self._http.request(method, self.url + path, content=body, headers=headers)
        if response.status_code != 200:
            raise BadAnswer(path, response.status_code, response.content)
        return response

    @staticmethod
    def _parsed(path: str, response: httpx.Response) -> Json:
        try:
            value: Any = jsonio.loads(response.content)
        except ValueError:
            raise BadAnswer(path, 200, response.content) from None
        return value if isinstance(value, dict) else {"data": value}
