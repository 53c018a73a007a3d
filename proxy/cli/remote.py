"""Calling the admin routes of a running proxy."""

import contextlib
import copy
import os
import ssl
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit

import click
import httpx
from pydantic import ValidationError

from proxy.cli.common import DEFAULT_CONFIG, CommandError, config_option, optional_config, page_link
from proxy.config.document import read_document
from proxy.config.keys import is_hashed
from proxy.config.loader import read_file
from proxy.config.problems import ConfigError
from proxy.config.schema import Config
from proxy.config.values import Address, file_path, parse_url
from proxy.core import jsonio
from proxy.core.addresses import base_url, is_loopback
from proxy.core.jsonio import Json, as_object
from proxy.state import admin_key

_url_option = click.option(
    "--url", metavar="URL", help="The running proxy.  [default: `listen` in the config]"
)
_ClickCommand = TypeVar("_ClickCommand", bound=Callable[..., None])


def proxy_options(command: _ClickCommand) -> _ClickCommand:
    return _url_option(config_option(command))


class NotFound(CommandError):
    pass


class NotAdmitted(CommandError):
    pass


class NoAnswer(CommandError):
    pass


class NotTurnout(CommandError):
    pass


def route(*steps: str) -> str:
    """Dots are escaped too, or a name such as `..` would be taken for a step back."""
    quoted = (quote(step, safe="", errors="replace").replace(".", "%2E") for step in steps)
    return "/admin/" + "/".join(quoted)


def _trusting_only(cert: str) -> ssl.SSLContext:
    """The certificate names the public host, and not the address that the proxy listens on."""
    try:
        context = ssl.create_default_context(cafile=file_path(cert))
    except OSError:
        raise CommandError(f"the certificate {cert} cannot be read; use --url instead") from None
    context.check_hostname = False
    context.verify_flags = ssl.VERIFY_X509_PARTIAL_CHAIN
    return context


def way_in(path: Path | None) -> Config:
    """The keys that say where the proxy is, even from a file that is broken elsewhere."""
    if path is None and not DEFAULT_CONFIG.exists():
        return Config()
    try:
        data = read_document(read_file(path or DEFAULT_CONFIG)).data
        if not isinstance(data, dict):  # A guess could reach another proxy.
            return optional_config(path)
        config = Config.model_validate({key: data.get(key) for key in ("listen", "tls", "state")})
    except (ConfigError, ValidationError):
        return optional_config(path)
    key = str(data.get("admin_key") or "")
    return config.model_copy(update={"admin_key": key}) if key and not is_hashed(key) else config


class RunningProxy:
    """Its admin key comes from TURNOUT_ADMIN_KEY, the config file, or where Turnout saved it."""

    def __init__(self, url: str | None, path: Path | None, config: Config | None = None) -> None:
        self._given_key = os.environ.get("TURNOUT_ADMIN_KEY")
        self._trust: ssl.SSLContext | None = None
        has_no_url = url is None
        if has_no_url or path is not None:
            config = config or way_in(path)
            self._given_key = self._given_key or config.admin_key
            if url is None:
                url = base_url(*config.listen, "https" if config.tls else "http")
                self._trust = _trusting_only(config.tls.cert) if config.tls else None
        assert url is not None
        try:
            self.url = parse_url(url).removesuffix("/v1")
        except ValueError as error:
            raise CommandError(f"--url: {error}") from None
        self._may_use_the_saved_key = has_no_url or self.is_local

    @property
    def _key(self) -> str | None:
        """A Turnout that is only now starting may have yet to save one."""
        key = self._given_key or (admin_key.saved() if self._may_use_the_saved_key else None)
        if key and not (key.isascii() and key.isprintable()):
            raise CommandError("the key must be printable ASCII")
        return key

    @classmethod
    def of_a_file(
        cls, url: str | None, path: Path | None, listen: Address | None = None
    ) -> "RunningProxy":
        """It does not look for a file in the current folder."""
        config = way_in(path) if path else Config()
        return cls(url, path, config.model_copy(update={"listen": listen or config.listen}))

    @property
    def is_local(self) -> bool:
        return is_loopback(urlsplit(self.url).hostname or "")

    def as_client(self, key: str) -> "RunningProxy":
        client = copy.copy(self)
        client._given_key = key
        return client

    def answers(self, *, must_be: bool = False) -> bool:
        """Raises CommandError if another program answers, or if none does but one `must_be`."""
        try:
            headers = self._send("GET", "/v1/models", {}).headers
        except NoAnswer:
            if must_be:
                raise
            return False
        if "request-id" not in headers or "x-request-id" not in headers:
            raise NotTurnout(
                f"another program answers at {self.url}. Give Turnout another port, as `listen` in "
                "its config file, or name the right one with --url"
            )
        return True

    def admits(self) -> bool:
        try:
            self.call("GET", "/v1/models")
        except NotAdmitted:
            return False
        return True

    def status_if_running(self, *, must_be: bool) -> Json | None:
        try:
            return self.call("GET", "/admin/status") if self.answers(must_be=must_be) else None
        except (NotTurnout, NotAdmitted):
            if must_be:
                raise
        click.echo(f"Whatever runs at {self.url} is not a Turnout of yours.", err=True)
        return None

    def page_link(self, status: Json) -> str:
        """The link holds the admin key if Turnout made it, which the operator does not know."""
        return page_link(self.url, self._key if status["uses_own_admin_key"] else None)

    @cached_property
    def _context(self) -> ssl.SSLContext:
        return self._trust or ssl.create_default_context()

    @property
    def _headers(self) -> dict[str, str]:
        return {"authorization": f"Bearer {self._key}"} if self._key else {}

    def client(self) -> httpx.AsyncClient:
        """Gives a client for long calls, which the proxy's own timeouts bound."""
        return httpx.AsyncClient(
            base_url=self.url,
            headers=self._headers,
            trust_env=False,
            timeout=httpx.Timeout(None, connect=30),
            verify=self._context,
        )

    def serves(self, path: Path) -> bool:
        """Whether its config file has this one's name. Two folders may hold the same file."""
        served = self.call("GET", "/admin/status", timeout=3)["config"]["path"]
        return bool(served) and Path(served).name == path.name

    def has_rejected_its_file(self) -> bool:
        """Whether it has rejected its config file, as far as can be seen with no key."""
        with contextlib.suppress(httpx.HTTPError):
            page = httpx.get(f"{self.url}/metrics", trust_env=False, verify=self._context).text
            return "\nturnout_config_valid 0" in page
        return False

    def wait_for(self, path: str, body: Json | None = None) -> Json:
        """A POST that is answered when its work is done, which the proxy's own timeouts bound."""
        return self.call("POST", path, timeout=None, body=body)

    def lines_of(self, path: str, body: Json) -> Iterator[Json]:
        """Gives the objects of a streamed answer, and ends early if the connection breaks."""
        with (
            contextlib.suppress(httpx.HTTPError),
            httpx.Client(trust_env=False, timeout=None, verify=self._context) as http,
            http.stream("POST", self.url + path, json=body, headers=self._headers) as answer,
        ):
            yield from filter(
                None, (jsonio.object_or_none(x.encode()) for x in answer.iter_lines())
            )

    def _send(
        self,
        method: str,
        path: str,
        headers: dict[str, str],
        timeout: float | None = 30,
        **more: Any,
    ) -> httpx.Response:
        try:
            return httpx.request(
                method,
                self.url + path,
                headers=headers,
                trust_env=False,
                timeout=httpx.Timeout(timeout, connect=timeout or 30),
                verify=self._context,
                **more,
            )
        except httpx.HTTPError as error:
            reason = "connection refused" if "refused" in str(error) else error
            problem = f"no Turnout answers at {self.url} ({reason})"
            fix = "Start it, or give the address that it was started with as --url"
            if "CERTIFICATE" in str(error):
                fix = "Use -c FILE without --url, which trusts the certificate in the config"
            raise NoAnswer(f"{problem}. {fix}") from None

    def call(
        self,
        method: str,
        path: str,
        /,
        timeout: float | None = 30,
        body: Json | None = None,
        **query: Any,
    ) -> Json:
        response = self._send(method, path, self._headers, timeout, params=query, json=body)
        answer = jsonio.object_or_none(response.content)
        if answer is not None and response.is_success:
            return answer
        refusal = as_object(answer).get("error")  # Ollama's routes give only the message.
        message = refusal if isinstance(refusal, str) else as_object(refusal).get("message")
        if response.status_code == 401:
            raise NotAdmitted(
                "the admin key is missing or wrong; it comes from TURNOUT_ADMIN_KEY, else -c FILE. "
                f"With no `admin_key` in its file, Turnout keeps one in {admin_key.path()}, or "
                "in the same place of the user that runs it"
            )
        if response.status_code == 404 and path == "/admin/status":  # Every Turnout has this.
            message = None
        kind = NotFound if response.status_code == 404 and message else CommandError
        raise kind(message or f"{self.url} is not Turnout (HTTP {response.status_code})")
