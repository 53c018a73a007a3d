"""Keeping the config's keys out of text from other programs, and out of their environment."""

import base64
import json
import re
import secrets
from collections.abc import Iterator, Mapping
from urllib.parse import unquote, urlsplit

from proxy.config.schema import Config

# A shorter key, such as `1` or `none`, also turns up by chance.
_DISTINCTIVE_LENGTH = 8
_SERVER_KEY = "turnout-server-"


def new_server_key() -> str:
    """Makes a key for one run of a server that Turnout starts. Its form lets the log hide it."""
    return _SERVER_KEY + secrets.token_hex(16)


def basic_login(url: str) -> str | None:
    """The `user:password@` of a URL, as basic authentication sends it."""
    parts = urlsplit(url)
    login = unquote(f"{parts.username}:{parts.password or ''}")
    return base64.b64encode(login.encode()).decode() if parts.username else None


def _upstream_secrets(config: Config) -> Iterator[str | None]:
    cards = config.gpus.values()
    for backend in config.backends.values():
        yield from (backend.api_key, backend.admin_key)
    for url in (
        *(backend.url for backend in config.backends.values()),
        *(card.exporter for card in cards if card.exporter),
        *(card.comfyui.url for card in cards if card.comfyui),
        config.cluster or "",
    ):
        if password := urlsplit(url).password:
            yield from (password, unquote(password), basic_login(url))


class Secrets:
    """Keeps the secrets of every config so far, since a server can outlive its own config."""

    def __init__(self, *callers_keys: str) -> None:
        self._longest_first: list[str] = []
        self._callers_keys = set(callers_keys)
        self._key_variables = {"TURNOUT_ADMIN_KEY"}

    def add_those_of(self, config: Config) -> None:
        of_clients = (key for client in config.clients.values() for key in client.api_key or ())
        self._callers_keys.update(filter(None, (config.admin_key, config.viewer_key, *of_clients)))
        self._key_variables |= config.key_variables()
        found = {*self._callers_keys, *filter(None, _upstream_secrets(config))}
        found |= {json.dumps(secret)[1:-1] for secret in found}
        self._longest_first = sorted(found.union(self._longest_first), key=len, reverse=True)

    def hide(self, text: str) -> str:
        for secret in filter(text.__contains__, self._longest_first):
            pattern = re.escape(secret)
            if len(secret) < _DISTINCTIVE_LENGTH:
                pattern = rf"(?<!\w){pattern}(?!\w)"
            text = re.sub(pattern, "[key]", text)
        return re.sub(f"{_SERVER_KEY}[0-9a-f]{{32}}", "[key]", text)

    def environment_for(
        self, config: Config, backend: str, inherited: Mapping[str, str]
    ) -> dict[str, str]:
        """Leaves out the variables that hold a caller's key, unless the backend uses them."""
        settings = config.backends[backend]
        words = (*(settings.command or ()), *(settings.stop_command or ()), *settings.env.values())
        words += (settings.wake.command or ()) if settings.wake else ()
        used = config.variables_in("backends", backend).union(re.findall(r"\w+", " ".join(words)))

        keys = [key for key in self._callers_keys if len(key) >= _DISTINCTIVE_LENGTH]
        return {
            name: value
            for name, value in inherited.items()
            if name in used or not (name in self._key_variables or any(k in value for k in keys))
        }
