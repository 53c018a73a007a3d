"""Calling the admin routes of a running proxy."""

import os
from pathlib import Path

import click
import httpx

from proxy import jsonio
from proxy.cli.common import Refusal, optional_config
from proxy.config.values import parse_url
from proxy.fleet.probing import describe_connection_error
from proxy.jsonio import Json, as_object
from proxy.server import base_url

url_option = click.option(
    "--url", metavar="URL", help="The running proxy.  [default: `listen` in the config]"
)


class RunningProxy:
    """Its admin key comes from TURNOUT_ADMIN_KEY, or else from the config file."""

    def __init__(self, url: str | None, path: Path | None) -> None:
        self._key = os.environ.get("TURNOUT_ADMIN_KEY")
        if url is None or path is not None:
            config = optional_config(path)
            url = url or base_url(*config.listen)
            self._key = self._key or config.admin_key
        try:
            self.url = parse_url(url).removesuffix("/v1")
        except ValueError as error:
            raise Refusal(f"--url: {error}") from None

    def call(self, method: str, path: str, **query: str) -> Json:
        headers = {"authorization": f"Bearer {self._key}"} if self._key else {}
        try:
            response = httpx.request(
                method, self.url + path, params=query, headers=headers, trust_env=False, timeout=30
            )
        except httpx.HTTPError as error:
            problem = f"no Turnout answers at {self.url} ({describe_connection_error(error)})"
            raise Refusal(f"{problem}. Start it, or say where it is with --url") from None
        answer = jsonio.object_or_none(response.content)
        if answer is not None and response.is_success:
            return answer
        message = as_object(as_object(answer).get("error")).get("message")
        if response.status_code == 401:
            message = "the admin key is missing or wrong; set TURNOUT_ADMIN_KEY, or use -c FILE"
        raise Refusal(message or f"{self.url} is not Turnout (HTTP {response.status_code})")
