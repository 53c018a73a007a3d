"""Who is calling, from where, and whether they may."""

from collections.abc import Mapping
from enum import StrEnum
from urllib.parse import urlsplit

from starlette.types import Scope

from proxy.config.keys import digest, digest_of_written
from proxy.config.schema import ANONYMOUS, PLAYGROUND, ClientSettings, Config
from proxy.core.addresses import ip_address, is_loopback
from proxy.core.errors import ApiError

WRONG_KEY = "invalid_api_key"
_ANYONE = ClientSettings()
_FORWARDING_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip", "via")
_Headers = Mapping[str, str]


class Role(StrEnum):
    ADMIN = "admin"
    VIEWER = "viewer"


def _presented_keys(headers: _Headers) -> list[str]:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    keys = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return [digest(key.strip()) for key in keys if key]


def caller_of(scope: Scope, headers: _Headers) -> dict[str, str]:
    """For the log. Anyone can claim to have been forwarded, so only addresses are taken."""
    caller = (scope.get("client") or ("",))[0]
    claimed = (each.strip() for each in headers.get("x-forwarded-for", "").split(",")[-3:])
    forwarded = ",".join(str(each) for each in map(ip_address, claimed) if each)[:140]
    return {"caller": str(ip_address(caller) or caller)} | (
        {"forwarded_for": forwarded} if forwarded else {}
    )


class Gate:
    def __init__(self) -> None:
        self.configure(Config())

    def configure(self, config: Config) -> None:
        self._config = config
        self._holders = {
            digest_of_written(key): name
            for name, client in config.clients.items()
            for key in client.api_key or ()
        }
        operators = ((config.admin_key, Role.ADMIN), (config.viewer_key, Role.VIEWER))
        self._roles = {digest_of_written(key): role for key, role in operators if key}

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
        raise ApiError(401, WRONG_KEY, message)

    def identify_admin(self, scope: Scope, headers: _Headers) -> tuple[str, ClientSettings]:
        self.require(Role.ADMIN, scope, headers)
        return PLAYGROUND, _ANYONE

    def is_a_key(self, text: str) -> bool:
        return digest(text) in self._holders or digest(text) in self._roles

    def require(self, needed: Role, scope: Scope, headers: _Headers) -> Role:
        """Returns the caller's, which may be the higher one."""
        role = self._role_by_key(headers)
        if role is Role.VIEWER and needed is Role.ADMIN:
            raise ApiError(403, "admin_only", "the viewer's key only looks; use the admin key")
        if role:
            return role
        has_admin_key = self._config.admin_key is not None
        if not has_admin_key and _is_local(scope, headers):
            return Role.ADMIN
        if has_admin_key or (needed is Role.VIEWER and self._config.viewer_key):
            key = "admin key" if has_admin_key else "viewer's key"
            message = f"this route needs the {key}, sent as `Authorization: Bearer KEY`"
            raise ApiError(401, WRONG_KEY, message)
        message = "without `admin_key` in the config, this route answers only direct local callers"
        raise ApiError(403, "admin_only", message)

    def _role_by_key(self, headers: _Headers) -> Role | None:
        return next(filter(None, map(self._roles.get, _presented_keys(headers))), None)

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
            or (ip_address(host) is not None and ip_address(host) in map(ip_address, own))
            or self._role_by_key(headers) is Role.ADMIN
        )


def _host_in(authority: str) -> str:
    try:
        return urlsplit(f"//{authority}").hostname or ""
    except ValueError:
        return ""


def _is_local(scope: Scope, headers: _Headers) -> bool:
    """A web page in the operator's browser also calls from loopback, but cannot hide its origin."""
    host, caller = headers.get("host", ""), (scope.get("client") or ("",))[0]
    origin = headers["origin"].partition("//")[2] if "origin" in headers else host
    forwarded = any(name in headers for name in _FORWARDING_HEADERS)
    return is_loopback(caller) and is_loopback(_host_in(host)) and origin == host and not forwarded
