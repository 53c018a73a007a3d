"""Who is calling, and what they may do."""

import ipaddress
from collections.abc import Mapping
from hashlib import sha256
from hmac import compare_digest
from urllib.parse import urlsplit

from proxy.config.schema import ANONYMOUS, ClientSettings, Config
from proxy.errors import ApiError
from proxy.fleet.catalog import Route, name_pattern

_ANYONE = ClientSettings()
_FORWARDING_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip", "via")


def _presented_keys(headers: Mapping[str, str]) -> list[str]:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    keys = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return [key.strip() for key in keys if key]


def _matches(key: str | None, presented: list[str]) -> bool:
    # Digests, so that not even a key's length shows in the timing.
    wanted = sha256((key or "").encode()).digest()
    hits = [compare_digest(wanted, sha256(given.encode()).digest()) for given in presented]
    return key is not None and any(hits)


def identify(config: Config, headers: Mapping[str, str]) -> tuple[str, ClientSettings]:
    if not config.clients:
        return ANONYMOUS, _ANYONE
    presented = _presented_keys(headers)
    found = [pair for pair in config.clients.items() if _matches(pair[1].api_key, presented)]
    if found:
        return found[0]
    # Most clients insist on sending some key, so an unknown one is anonymous too.
    if (anonymous := config.clients.get(ANONYMOUS)) and anonymous.api_key is None:
        return ANONYMOUS, anonymous
    problem = "this API key is not known" if presented else "an API key is required"
    raise ApiError(401, "invalid_api_key", f"{problem}; send one as `Authorization: Bearer KEY`")


def may_use(client: ClientSettings, route: Route) -> bool:
    if client.models is None:
        return True
    names = (route.name, route.name.removesuffix(":latest"), *route.settings.aliases)
    return any(name_pattern(allowed).fullmatch(name) for allowed in client.models for name in names)


def require_access(client: ClientSettings, route: Route) -> None:
    if not may_use(client, route):
        raise ApiError(403, "model_not_allowed", f"this key may not use model {route.name}")


def is_loopback(host: str | None) -> bool:
    try:
        address = ipaddress.ip_address(host or "")
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _is_local(headers: Mapping[str, str], caller: str | None) -> bool:
    """A web page in the operator's browser also calls from loopback, but cannot hide its origin."""
    host = headers.get("host", "")
    try:
        named = urlsplit(f"//{host}").hostname
        origin = urlsplit(headers["origin"]).netloc if "origin" in headers else host
    except ValueError:
        return False
    forwarded = any(name in headers for name in _FORWARDING_HEADERS)
    return is_loopback(caller) and is_loopback(named) and origin == host and not forwarded


def require_admin(config: Config, headers: Mapping[str, str], caller: str | None) -> None:
    if config.admin_key is not None:
        if not _matches(config.admin_key, _presented_keys(headers)):
            message = "this route needs the admin key, sent as `Authorization: Bearer KEY`"
            raise ApiError(401, "invalid_api_key", message)
    elif not _is_local(headers, caller):
        message = "without `admin_key` in the config, this route answers only direct local callers"
        raise ApiError(403, "admin_only", message)
