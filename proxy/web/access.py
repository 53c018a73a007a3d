"""Who is calling, from where, and whether they may."""

import contextlib
from collections.abc import Iterable, Mapping
from enum import StrEnum
from urllib.parse import urlsplit

from starlette.types import Scope

from proxy.config.keys import digest, digest_of_written, new_key
from proxy.config.schema import ANONYMOUS, LAUNCHED, PLAYGROUND, ClientSettings, Config
from proxy.core.addresses import ip_address, is_loopback
from proxy.core.errors import ApiError
from proxy.core.log import logger
from proxy.relay.record import Record

WRONG_KEY = "invalid_api_key"
_MOST_LENT = 256
_ANYONE = ClientSettings()
_SHARED = "\0shared"  # This scope is one that no client can be named.
_FORWARDING_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip", "via")
_HttpHeaders = Mapping[str, str]


class Role(StrEnum):
    ADMIN = "admin"
    VIEWER = "viewer"


def _presented_keys(headers: _HttpHeaders) -> list[str]:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    keys = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return [digest(key.strip()) for key in keys if key]


def caller_of(scope: Scope, headers: _HttpHeaders) -> dict[str, str]:
    """Describes a caller for the log.

    Anyone can claim to be forwarded, so only addresses are taken.
    """
    caller = (scope.get("client") or ("",))[0]
    claimed = (each.strip() for each in headers.get("x-forwarded-for", "").split(",")[-3:])
    forwarded = ",".join(str(each) for each in map(ip_address, claimed) if each)[:140]
    return {"caller": str(ip_address(caller) or caller)} | (
        {"forwarded_for": forwarded} if forwarded else {}
    )


def refuse_the_shut_out(records: Iterable[Record]) -> None:
    """Call this when the keys have changed, for the requests that are already in."""
    for record in records:
        try:
            if record.check_access and not record.attempts:
                record.check_access()
        except ApiError as refusal:
            record.refuse_unless_begun(refusal.with_traceback(None))


class Gate:
    """Owns the callers' keys. A reload can close a door, but opens one only by saying so."""

    def __init__(self, own_admin_key: str) -> None:
        self._own_admin_key = own_admin_key
        self._config = Config()
        self._holders: dict[str, str] = {}
        self._roles: dict[str, Role] = {}
        self._lent: dict[str, None] = {}  # These are digests, the oldest first.
        self._has_had_keys = False
        self._keeps_caches_apart = False
        self.is_open = True  # A caller with no key gets in.

    def configure(self, config: Config) -> None:
        was_open = self.is_open
        warning = self.warning
        if config.admin_key != self._config.admin_key:
            self._lent.clear()
        self._config = config
        self._has_had_keys |= config.has_keys
        self.is_open = config.is_open_to_anyone and (was_open or bool(config.clients))
        self._holders = {
            digest_of_written(key): name
            for name, client in config.clients.items()
            for key in client.api_key or ()
        }
        scopes = {_SHARED if each.share_cache else name for name, each in config.clients.items()}
        self._keeps_caches_apart = len(scopes) > 1
        admin_key = self._own_admin_key if self.uses_own_admin_key else config.admin_key
        operators = ((admin_key, Role.ADMIN), (config.viewer_key, Role.VIEWER))
        self._roles = {digest_of_written(key): role for key, role in operators if key}
        if self.warning and not warning:
            logger.warning("%s", self.warning)
        if self.is_open and not was_open:
            logger.warning(
                "no key is required any more: anyone who can reach this port can use your models. "
                "To close it, put a client with a key under `clients`, and none without"
            )

    @property
    def uses_own_admin_key(self) -> bool:
        return self._has_had_keys and self._config.admin_key is None

    @property
    def warning(self) -> str | None:
        if self.is_open or self._config.clients:
            return None
        return (
            "the file has no client left, so every request is refused. Add one with `turnout key "
            f"add NAME`, or let everyone in with `clients: {{{ANONYMOUS}: {{}}}}`. A restart with "
            "this file would let everyone in"
        )

    def identify(self, scope: Scope, headers: _HttpHeaders) -> tuple[str, ClientSettings]:
        clients = self._config.clients
        presented = _presented_keys(headers) if clients or not self.is_open else []
        if name := next(filter(None, map(self._holders.get, presented)), None):
            return name, clients[name]
        if self._lent and not self._lent.keys().isdisjoint(presented):
            return LAUNCHED, _ANYONE
        if "origin" in headers and not self._may_call_without_a_key(scope, headers):
            raise ApiError(
                403,
                "origin_not_allowed",
                "a web page at this origin may not use Turnout without a key; "
                "send a key, or add the origin to `cors_origins`",
            )
        # Most clients insist on sending some key, so an unknown one is anonymous too.
        if self.is_open:
            return ANONYMOUS, clients.get(ANONYMOUS, _ANYONE)
        problem = "this API key is not known" if presented else "an API key is required"
        message = f"{problem}; send one as `Authorization: Bearer KEY`"
        raise ApiError(401, WRONG_KEY, message)

    def identify_admin(self, scope: Scope, headers: _HttpHeaders) -> tuple[str, ClientSettings]:
        self.require(Role.ADMIN, scope, headers)
        return PLAYGROUND, _ANYONE

    def is_admin(self, scope: Scope, headers: _HttpHeaders) -> bool:
        with contextlib.suppress(ApiError):
            return self.require(Role.ADMIN, scope, headers) is Role.ADMIN
        return False

    def lend_a_key(self) -> tuple[str, str]:
        """Returns a key and its id. It is kept only in memory, and ends with the admin's key."""
        key = new_key()
        self._lent[digest(key)] = None
        if len(self._lent) > _MOST_LENT:
            del self._lent[next(iter(self._lent))]
        return key, digest(key)

    def take_back(self, key_id: str) -> None:
        self._lent.pop(key_id, None)

    def cache_scope(self, name: str, client: ClientSettings) -> str:
        if name == LAUNCHED:
            return name
        if not self._keeps_caches_apart:
            return ""
        return _SHARED if client.share_cache else name

    def is_a_key(self, text: str) -> bool:
        return any(digest(text) in each for each in (self._holders, self._roles, self._lent))

    def require(self, needed: Role, scope: Scope, headers: _HttpHeaders) -> Role:
        """Returns the caller's role, which may be higher than the one that is needed."""
        role = self._role_by_key(headers)
        if role is Role.VIEWER and needed is Role.ADMIN:
            raise ApiError(403, "admin_only", "the viewer's key only looks; use the admin key")
        if role:
            return role
        if self._has_had_keys:
            message = "this route needs the admin key, sent as `Authorization: Bearer KEY`"
            if self.uses_own_admin_key:
                message += ". On Turnout's machine, `turnout status` gives a link with that key"
            raise ApiError(401, WRONG_KEY, message)
        if _is_local(scope, headers):
            return Role.ADMIN
        message = "without `admin_key` in the config, this route answers only direct local callers"
        raise ApiError(403, "admin_only", message)

    def require_for_metrics(self, scope: Scope, headers: _HttpHeaders) -> None:
        """The metrics need a key, since they name the clients."""
        is_public = self._config.public_metrics
        if is_public is None:
            is_public = not self._has_had_keys or _is_local(scope, headers)
        if not is_public:
            self.require(Role.VIEWER, scope, headers)

    def _role_by_key(self, headers: _HttpHeaders) -> Role | None:
        return next(filter(None, map(self._roles.get, _presented_keys(headers))), None)

    def _may_call_without_a_key(self, scope: Scope, headers: _HttpHeaders) -> bool:
        """Any page can make a browser send a request here, but none can hide its origin."""
        origin = headers["origin"].lower()
        if origin != "null" and not origin.startswith(("http:", "https:")):
            return True  # The origin is a browser's extension, or a desktop app.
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


def _is_local(scope: Scope, headers: _HttpHeaders) -> bool:
    """A web page in the operator's browser also calls from loopback, but cannot hide its origin."""
    host = headers.get("host", "")
    caller = (scope.get("client") or ("",))[0]
    origin = headers["origin"].partition("//")[2] if "origin" in headers else host
    forwarded = any(name in headers for name in _FORWARDING_HEADERS)
    return is_loopback(caller) and is_loopback(_host_in(host)) and origin == host and not forwarded
