"""turnout status"""

from collections import Counter
from pathlib import Path

import click

from proxy.cli.common import counted, json_option, print_json, print_table
from proxy.cli.gpus import print_cards
from proxy.cli.remote import RunningProxy, proxy_options
from proxy.core.jsonio import Json
from proxy.core.log import printable


def _backend_row(backend: Json) -> tuple[object, ...]:
    running = backend["in_flight"] + backend["in_flight_elsewhere"]
    trouble = backend["trouble"]
    return (
        *(backend["name"], backend["state"] + f" ({trouble})" * bool(trouble), backend["engine"]),
        f"{running}/{backend['slots'] or 'any'}",
        f"{backend['tokens_per_second']:g}",
        *(", ".join(backend["gpus"]) or None, backend["url"], backend["reason"] or ""),
    )


@click.command()
@proxy_options
@json_option
def status(url: str | None, path: Path | None, as_json: bool) -> None:
    """Show the backends, models, cards and queue of a running proxy."""
    proxy = RunningProxy(url, path)
    answer = proxy.call("GET", "/admin/status")
    if as_json:
        print_json(answer)
        return
    columns = ("BACKEND", "STATE", "ENGINE", "SLOTS", "TOKENS/S", "CARDS", "URL", "")
    print_table(columns, map(_backend_row, answer["backends"]))
    click.echo()
    print_table(
        ("MODEL", "BACKENDS", "CAP", "ALIASES"),
        (
            (m["name"], ", ".join(m["backends"]) or None, m["cap"], ", ".join(m["aliases"]) or None)
            for m in answer["models"]
        ),
    )
    if answer["gpus"]:
        click.echo()
        print_cards(answer["gpus"])
    for each in (*answer["gpus"], *answer["backends"]):
        until = each["disabled_until"]
        if until or ("vendor" in each and not each["enabled"]):
            click.echo(
                printable(f"{each['name']} is disabled{f' until {until}' if until else ''}.")
            )
    if profile := answer["config"]["profile"]:
        click.echo("\n" + printable(f"Profile: {profile}"))
    if (cluster := answer["cluster"]) and cluster["connected"]:
        click.echo(f"\nCluster: {counted(cluster['replicas'], 'replica')}")
    waiting = Counter(f"{w['client']} for {w['model']}" for w in answer["queue"])
    who = ", ".join(f"{count} of {name}" for name, count in waiting.items())
    click.echo("\n" + printable(f"Queued: {answer['queued']}" + (f" ({who})" if who else "")))
    click.echo(f"Page: {proxy.page_link(answer)}")
    for warning in answer["warnings"]:
        click.echo(printable(f"warning: {warning}"))
    for problem in answer["config"]["problems"]:
        click.echo(printable(f"not applied: {problem}"))
