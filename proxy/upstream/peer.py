"""One server: its address and key, and the side calls that probe it and count prompts."""

import re
from collections.abc import Awaitable, Mapping, Sequence
from functools import cached_property
from urllib.parse import quote, urlsplit

from proxy.config.secrets import basic_login
from proxy.core import jsonio
from proxy.core.jsonio import JSON, Json
from proxy.upstream.client import Connection, Origin, Pool, UpstreamError

_LONGEST_ANSWER = 64 << 20
_CONNECT_TIMEOUT = 5
_VIA = "x-turnout-via"
_TURNOUT_ID = re.compile("[0-9a-f]{12}")
_MOST_HOPS = 32


def via_in(headers: Mapping[str, str]) -> tuple[str, ...]:
    """Returns the ids of the Turnouts that a request has come through."""
    return tuple(_TURNOUT_ID.findall(headers[_VIA])[:_MOST_HOPS]) if _VIA in headers else ()


class BadAnswer(Exception):
    """The server answered, but not with what was asked for."""

    def __init__(self, path: str, status: int, body: bytes) -> None:
        detail = "something that is not JSON" if status == 200 else f"HTTP {status}"
        super().__init__(f"{path} answered {detail}")
        self.status = status
        self.body = body


PEER_ERRORS = (BadAnswer, UpstreamError)


class Peer:
    """Callers set their own deadlines.

    `own_id` is this Turnout's, by which it knows a request that comes back. With `hangs_up`, no
    connection stays open after a side call, since one can keep a machine from falling asleep.
    """

    def __init__(
        self,
        http: Pool,
        url: str,
        api_key: str | None,
        at: str | None = None,
        *,
        own_id: str = "",
        hangs_up: bool = False,
    ) -> None:
        self._http = http
        self._own_id = own_id
        self._side_headers = "connection: close\r\n" * hangs_up
        self._at = at
        self._parts = parts = urlsplit(url)
        self._address = parts.netloc.rpartition("@")[2]
        self.url = parts._replace(netloc=self._address).geturl()
        self._root = quote(parts.path, safe="/%:@!$&'()*+,;=")
        host = self._address if self._address.isascii() else self._address.encode("idna").decode()
        self._headers = f"host: {host}\r\naccept-encoding: identity\r\nuser-agent: turnout\r\n"
        if api_key or (login := basic_login(url)):
            credentials = f"Bearer {api_key}" if api_key else f"Basic {login}"
            self._headers += f"authorization: {credentials}\r\n"

    @cached_property
    def _origin(self) -> Origin:
        """It is made late, since a server's port is a placeholder until the server is started."""
        parts = self._parts
        uses_tls = self._parts.scheme == "https"
        return Origin(
            parts.hostname or "", parts.port or (443 if uses_tls else 80), uses_tls, self._at
        )

    def send(
        self,
        http: Pool,
        path: str,
        content: bytes,
        headers: str,
        timeout: float,
        via: Sequence[str] = (),
    ) -> Awaitable[Connection]:
        """A POST if there is content, else a GET. `headers` are whole lines."""
        if self._own_id:
            headers += f"{_VIA}: {' '.join((*via, self._own_id))}\r\n"
        length = f"content-length: {len(content)}\r\n" if content else ""
        line = f"{'POST' if content else 'GET'} {self._root}{path} HTTP/1.1\r\n"
        head = f"{line}{self._headers}{headers}{length}\r\n"
        return http.send(self._origin, head.encode(), content, timeout)

    async def get_text(self, path: str) -> str:
        return (await self._call(path)).decode(errors="replace")

    async def get(self, path: str) -> Json:
        return _parsed(path, await self._call(path))

    async def post(self, path: str, body: Json) -> Json:
        return _parsed(path, await self._call(path, jsonio.dumps(body, mend_text=True)))

    async def tell(self, path: str) -> None:
        """A POST whose answer says nothing."""
        await self._call(path, b"{}")

    async def _call(self, path: str, body: bytes = b"") -> bytes:
        headers = self._side_headers + (f"content-type: {JSON}\r\n" if body else "")
        with await self.send(self._http, path, body, headers, _CONNECT_TIMEOUT) as answer:
            content = await answer.read_all(_LONGEST_ANSWER)
        if answer.status != 200:
            raise BadAnswer(path, answer.status, content)
        return content


def _parsed(path: str, content: bytes) -> Json:
    try:
        value = jsonio.loads(content)
    except ValueError:
        raise BadAnswer(path, 200, content) from None
    return value if isinstance(value, dict) else {"data": value}
