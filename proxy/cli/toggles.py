"""turnout reload, enable, disable and profile"""

import time
from datetime import datetime
from pathlib import Path
from typing import Any

import click

from proxy.cli.common import CommandError, counted, json_option, print_json, print_warnings
from proxy.cli.remote import NotFound, RunningProxy, proxy_options, route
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
        print_warnings(answer)


def _toggle(proxy: RunningProxy, name: str, action: str, **query: Any) -> Json:
    """Where a backend and a card have one name, the backend is meant."""
    try:
        return proxy.call("POST", route("backends", name, action), **query)
    except NotFound as no_backend:
        try:
            return proxy.call("POST", route("gpus", name, action), **query)
        except NotFound as no_card:
            has_cards = not no_card.message.endswith("none is defined")
            raise CommandError(no_backend.message + f"\n{no_card.message}" * has_cards) from None


def _report(answer: Json, as_json: bool) -> None:
    if as_json:
        print_json(answer)
        return
    line = f"{answer.get('backend') or answer['gpu']} is "
    line += "enabled" if answer["enabled"] else "disabled"
    if until := answer.get("disabled_until"):
        line += f" until {datetime.fromisoformat(until).astimezone():%Y-%m-%d %H:%M:%S %Z}"
    if answer["in_flight"] and not answer["enabled"]:
        line += f", and is finishing {counted(answer['in_flight'], 'request')}"
    click.echo(printable(f"{line}."))
    print_warnings(answer)


def _wait_until_drained(proxy: RunningProxy, answer: Json) -> None:
    section, name = ("gpus", answer["gpu"]) if "gpu" in answer else ("backends", answer["backend"])
    while True:
        status = proxy.call("GET", "/admin/status")
        meant = [each for each in status[section] if each.get("entry", each["name"]) == name]
        entry = max(meant, key=lambda each: each.get("state") == "draining", default=None)
        if entry is None and section == "gpus":  # It gives no reading.
            entry = {"enabled": False}
        if entry is None or entry["enabled"]:
            raise CommandError(
                printable(f"{name} was enabled again or removed before it had drained")
            )
        if entry.get("state") == "disabled" or (section == "gpus" and not entry.get("backends")):
            return
        time.sleep(_DRAIN_POLL)


@click.command()
@click.argument("name", metavar="BACKEND|CARD")
@proxy_options
@json_option
def enable(name: str, url: str | None, path: Path | None, as_json: bool) -> None:
    """Put a backend or a card back in service, by editing the config file."""
    _report(_toggle(RunningProxy(url, path), name, "enable"), as_json)


@click.command()
@click.argument("name", metavar="BACKEND|CARD")
@click.option("--for", "duration", metavar="TIME", help="Bring it back after this long, as in 1h.")
@click.option("--wait", is_flag=True, help="Return once its running replies have finished.")
@proxy_options
@json_option
def disable(
    name: str, duration: str | None, wait: bool, url: str | None, path: Path | None, as_json: bool
) -> None:
    """Take a backend or a card out of service, by editing the config file."""
    proxy = RunningProxy(url, path)
    answer = _toggle(proxy, name, "disable", **({} if duration is None else {"for": duration}))
    if wait:
        _wait_until_drained(proxy, answer)
        answer["in_flight"] = 0
    _report(answer, as_json)


@click.command()
@click.argument("name", required=False)
@proxy_options
@json_option
def profile(name: str | None, url: str | None, path: Path | None, as_json: bool) -> None:
    """List the profiles, or put one in force by editing the config file. `none` ends that."""
    proxy = RunningProxy(url, path)
    if name is None:
        config = proxy.call("GET", "/admin/status")["config"]
        answer = {key: config[key] for key in ("profile", "profiles")}
        lines = [f"{'*' if n == answer['profile'] else ' '} {n}" for n in answer["profiles"]]
    else:
        answer = proxy.call("POST", route("profiles", name))
        chosen = f"The profile {name}" if answer["profile"] else "No profile"
        lines = [f"{chosen} is in force.", *(f"  {each}" for each in answer["changes"])]
    if as_json:
        print_json(answer)
    else:
        click.echo("\n".join(map(printable, lines)) or "The config has no `profiles`.")
        print_warnings(answer)
