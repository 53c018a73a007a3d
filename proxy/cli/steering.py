"""turnout reload, enable and disable"""

import time
from pathlib import Path
from urllib.parse import quote

import click

from proxy.cli.common import Refusal, counted, json_option, print_json
from proxy.cli.remote import RunningProxy, proxy_options
from proxy.core.jsonio import Json
from proxy.core.log import printable

_DRAIN_POLL = 0.2


@click.command()
@proxy_options
@json_option
def reload(url: str | None, path: Path | None, as_json: bool) -> None:
    """Apply the config file now, and show what changed."""
    answer = RunningProxy(url, path).call("POST", "/admin/reload")
    if as_json:
        print_json(answer)
    else:
        click.echo("\n".join(map(printable, answer["changes"])) or "Nothing changed.")


def _toggle(proxy: RunningProxy, backend: str, action: str) -> Json:
    return proxy.call("POST", f"/admin/backends/{quote(backend, safe='')}/{action}")


def _report(answer: Json, as_json: bool) -> None:
    if as_json:
        print_json(answer)
        return
    line = f"{answer['backend']} is {'enabled' if answer['enabled'] else 'disabled'}"
    if answer["in_flight"] and not answer["enabled"]:
        line += f", and is finishing {counted(answer['in_flight'], 'request')}"
    click.echo(printable(f"{line}."))


def _wait_until_drained(proxy: RunningProxy, name: str) -> None:
    while True:
        backends = proxy.call("GET", "/admin/status")["backends"]
        backend = next((each for each in backends if each["name"] == name), None)
        if backend is None or backend["enabled"]:
            raise Refusal(printable(f"{name} was enabled again or removed before it had drained"))
        if backend["state"] == "disabled":
            return
        time.sleep(_DRAIN_POLL)


@click.command()
@click.argument("backend")
@proxy_options
@json_option
def enable(backend: str, url: str | None, path: Path | None, as_json: bool) -> None:
    """Put a backend back in service, by editing the config file."""
    _report(_toggle(RunningProxy(url, path), backend, "enable"), as_json)


@click.command()
@click.argument("backend")
@click.option("--wait", is_flag=True, help="Return once its running replies have finished.")
@proxy_options
@json_option
def disable(backend: str, wait: bool, url: str | None, path: Path | None, as_json: bool) -> None:
    """Take a backend out of service, by editing the config file."""
    proxy = RunningProxy(url, path)
    answer = _toggle(proxy, backend, "disable")
    if wait:
        _wait_until_drained(proxy, backend)
        answer["in_flight"] = 0
    _report(answer, as_json)
