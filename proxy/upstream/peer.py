"""One server: its address and key, and the side calls that probe it and count prompts."""

from urllib.parse import urlsplit

import httpx

from proxy.config.secrets import basic_login
from proxy.core import jsonio
from proxy.core.jsonio import Json
from proxy.upstream.pool import body_of, collect

_LONGEST_ANSWER = 64 << 20
_REMEMBERED_PATHS = 32
_CONNECT_TIMEOUT = 5
_JSON = ((b"content-type", b"application/json"),)
_Headers = tuple[tuple[bytes, bytes], ...]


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

    def __init__(self, http: httpx.AsyncBaseTransport, url: str, api_key: str | None) -> None:
        parts = urlsplit(url)
        self._http = http
        self._addresses: dict[str, tuple[httpx.URL, _Headers]] = {}
        self.url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        self._headers = {"accept-encoding": "identity", "user-agent": "turnout"}
        if api_key or (login := basic_login(url)):
            self._headers["authorization"] = f"Bearer {api_key}" if api_key else f"Basic {login}"

    def request(
        self, method: str, path: str, content: bytes, own: _Headers, connect_timeout: float
    ) -> httpx.Request:
        if (found := self._addresses.get(path)) is None:
            url = httpx.URL(self.url + path)
            usual = {"host": url.netloc.decode(), **self._headers}
            found = url, tuple((name.encode(), value.encode()) for name, value in usual.items())
            if len(self._addresses) < _REMEMBERED_PATHS:
                self._addresses[path] = found
        url, headers = found
        if content:
            headers = (*headers, *own, (b"content-length", b"%d" % len(content)))
        stream = httpx.ByteStream(content)  # as `content`, httpx would work out the headers again
        extensions = {"timeout": {"connect": connect_timeout}}
        return httpx.Request(method, url, headers=headers, stream=stream, extensions=extensions)

    async def get_text(self, path: str) -> str:
        return (await self._call("GET", path, b"")).decode(errors="replace")

    async def get(self, path: str) -> Json:
        return _parsed(path, await self._call("GET", path, b""))

    async def post(self, path: str, body: Json) -> Json:
        return _parsed(path, await self._call("POST", path, jsonio.dumps(body, mend_text=True)))

    async def _call(self, method: str, path: str, body: bytes) -> bytes:
        """Not through a client, whose replies keep their request alive until a collection."""
        request = self.request(method, path, body, _JSON, _CONNECT_TIMEOUT)
        response = await self._http.handle_async_request(request)
        try:
            encoding = response.headers.get("content-encoding", "").encode()
            content = await collect(body_of(response, encoding), _LONGEST_ANSWER)
        finally:
            await response.aclose()
        if response.status_code != 200:
            raise BadAnswer(path, response.status_code, content)
        return content


def _parsed(path: str, content: bytes) -> Json:
    try:
        value = jsonio.loads(content)
    except ValueError:
        raise BadAnswer(path, 200, content) from None
    return value if isinstance(value, dict) else {"data": value}
