"""Side calls to one server: probes and counting, never a client's own request."""

import base64
from urllib.parse import unquote, urlsplit

import httpx

from proxy import jsonio
from proxy.jsonio import Json

_LONGEST_ANSWER = 64 << 20
_REMEMBERED_PATHS = 32
_TIMEOUT = {"timeout": {"connect": 5}}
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
        self.headers = {"accept-encoding": "identity", "user-agent": "turnout"}
        self.secrets = [secret for secret in (api_key, parts.password) if secret]
        if api_key:
            self.headers["authorization"] = f"Bearer {api_key}"
        elif parts.username:
            login = unquote(f"{parts.username}:{parts.password or ''}").encode()
            self.headers["authorization"] = f"Basic {base64.b64encode(login).decode()}"

    def address(self, path: str) -> tuple[httpx.URL, _Headers]:
        """The URL and the constant headers of a request."""
        found = self._addresses.get(path)
        if found is None:
            url = httpx.URL(self.url + path)
            headers = {"host": url.netloc.decode(), **self.headers}
            found = url, tuple((name.encode(), value.encode()) for name, value in headers.items())
            if len(self._addresses) < _REMEMBERED_PATHS:
                self._addresses[path] = found
        return found

    async def get_text(self, path: str) -> str:
        return (await self._call("GET", path, b"")).decode(errors="replace")

    async def get(self, path: str) -> Json:
        return _parsed(path, await self._call("GET", path, b""))

    async def post(self, path: str, body: Json) -> Json:
        return _parsed(path, await self._call("POST", path, jsonio.dumps(body, mend_text=True)))

    async def _call(self, method: str, path: str, body: bytes) -> bytes:
        """Not through a client, whose replies keep their request alive until a collection."""
        url, headers = self.address(path)
        if body:
            headers += (
                (b"content-type", b"application/json"),
                (b"content-length", b"%d" % len(body)),
            )
        request = httpx.Request(
            method, url, headers=headers, stream=httpx.ByteStream(body), extensions=_TIMEOUT
        )
        response, content = await self._http.handle_async_request(request), bytearray()
        try:
            async for data in response.aiter_bytes():
                content += data
                if len(content) > _LONGEST_ANSWER:
                    raise BadAnswer(path, 200, b"")
        finally:
            await response.aclose()
        if response.status_code != 200:
            raise BadAnswer(path, response.status_code, bytes(content))
        return bytes(content)


def _parsed(path: str, content: bytes) -> Json:
    try:
        value = jsonio.loads(content)
    except ValueError:
        raise BadAnswer(path, 200, content) from None
    return value if isinstance(value, dict) else {"data": value}
