"""Who is calling, from where, and what they may do."""

import asyncio
import ipaddress
import sys
from collections import defaultdict
from collections.abc import Mapping
from hashlib import sha256
from urllib.parse import urlsplit

from starlette.types import Scope

from proxy.config.schema import ANONYMOUS, ClientSettings, Config
from proxy.core.errors import ApiError
from proxy.store.slots import Slots

_ANYONE = ClientSettings()
_FORWARDING_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip", "via")
_Headers = Mapping[str, str]


def _digest(key: str) -> bytes:
    """Keys are compared by these, so that the time taken tells nothing about a key."""
    return sha256(key.encode()).digest()


def _presented_keys(headers: _Headers) -> list[bytes]:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    keys = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return [_digest(key.strip()) for key in keys if key]


class Gate:
    def __init__(self) -> None:
        self._running: dict[str, Slots] = defaultdict(Slots)
        self._counting: dict[tuple[str, int], asyncio.Semaphore] = {}
        self.configure(Config())

    def configure(self, config: Config) -> None:
        self._config = config
        clients = config.clients.items()
        self._holders = {
            _digest(client.api_key): name for name, client in clients if client.api_key
        }

    def identify(self, scope: Scope, headers: _Headers) -> tuple[str, ClientSettings]:
        clients = self._config.clients
        presented = _presented_keys(headers) if clients else []
        if name := next(filter(None, map(self._holders.get, presented)), None):
            return name, clients[name]
        if "origin" in headers and not self._may_call_without_a_key(scope, headers):
            raise ApiError(
                403,
                "origin_not_allowed",
                "a web page at this origin may not use Turnout without a key; "
                "send a key, or add the origin to `cors_origins`",
            )
        # Most clients insist on sending some key, so an unknown one is anonymous too.
        anonymous = clients.get(ANONYMOUS) if clients else _ANYONE
        if anonymous and anonymous.api_key is None:
            return ANONYMOUS, anonymous
        problem = "this API key is not known" if presented else "an API key is required"
        message = f"{problem}; send one as `Authorization: Bearer KEY`"
        raise ApiError(401, "invalid_api_key", message)

    def is_a_key(self, text: str) -> bool:
        return _digest(text) in self._holders or self._has_admin_key({"x-api-key": text})

    def take_slot(self, name: str, client: ClientSettings) -> Slots:
        """Before the body is read, so that `max_concurrent` also bounds a client's uploads."""
        slots = self._running[name]
        if not slots.has_room(client.max_concurrent):
            message = f"client {name} may run {client.max_concurrent} requests at a time"
            raise ApiError(429, "too_many_requests", message, retry_after=1)
        slots.take()
        return slots

    def turn_to_count(self, name: str, client: ClientSettings) -> asyncio.Semaphore:
        """Agents count dozens of prompts at once, so those wait their turn and are not refused."""
        limit = client.max_concurrent or sys.maxsize
        return self._counting.setdefault((name, limit), asyncio.Semaphore(limit))

    def require_admin(self, scope: Scope, headers: _Headers) -> None:
        if self._config.admin_key is None:
            if not _is_local(scope, headers):
                message = "without `admin_key` in the config, this route answers only direct "
                raise ApiError(403, "admin_only", message + "local callers")
        elif not self._has_admin_key(headers):
            message = "this route needs the admin key, sent as `Authorization: Bearer KEY`"
            raise ApiError(401, "invalid_api_key", message)

    def _has_admin_key(self, headers: _Headers) -> bool:
        key = self._config.admin_key
        return key is not None and _digest(key) in _presented_keys(headers)

    def _may_call_without_a_key(self, scope: Scope, headers: _Headers) -> bool:
        """Any page can make a browser send a request here, but none can hide its origin."""
        origin = headers["origin"].lower()
        if origin != "null" and not origin.startswith(("http:", "https:")):
            return True  # an extension, or a desktop app
        host = _host_in(origin.partition("//")[2])
        # A page can point its own name at this machine, but never an address.
        own = ((scope.get("server") or ("",))[0], _host_in(headers.get("host", "")))
        return (
            not {origin, "*"}.isdisjoint(self._config.cors_origins)
            or is_loopback(host)
            or host.endswith(".localhost")
            or (_address(host) is not None and _address(host) in map(_address, own))
            or self._has_admin_key(headers)
        )


def _host_in(authority: str) -> str:
    try:
        return urlsplit(f"//{authority}").hostname or ""
    except ValueError:
        return ""


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host == "localhost"


def _is_local(scope: Scope, headers: _Headers) -> bool:
    """A web page in the operator's browser also calls from loopback, but cannot hide its origin."""
    host, caller = headers.get("host", ""), (scope.get("client") or ("",))[0]
    origin = headers["origin"].partition("//")[2] if "origin" in headers else host
    forwarded = any(name in headers for name in _FORWARDING_HEADERS)
    return is_loopback(caller) and is_loopback(_host_in(host)) and origin == host and not forwarded
