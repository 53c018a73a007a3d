"""turnout explain"""

from pathlib import Path

import click

from proxy.cli.common import json_option, print_json, print_table
from proxy.cli.remote import RunningProxy, proxy_options
from proxy.core.log import printable


@click.command()
@click.argument("model")
@click.option("--tokens", default="1", metavar="N", help="The size of the prompt, such as 40K.")
@proxy_options
@json_option
def explain(model: str, tokens: str, url: str | None, path: Path | None, as_json: bool) -> None:
    """Show which backend would get a request now, and why not the others."""
    answer = RunningProxy(url, path).call("GET", "/admin/explain", model=model, tokens=tokens)
    if as_json:
        print_json(answer)
        return
    verdict = {
        "send": f"would go to {answer['backend']}",
        "wait": "would wait for a slot or a start",
        "refuse": "has no backend that can take it",
    }[answer["verdict"]]
    click.echo(
        printable(f"A request for {answer['model']} {verdict} ({answer['strategy']}).") + "\n"
    )
    print_table(
        ("MODEL", "BACKEND", "CAP", "SLOTS", "VERDICT"),
        (
            (
                *(row["model"], row["backend"], row["cap"]),
                f"{row['in_flight']}/{row['slots'] or 'any'}",
                row["reason"] or "picked",
            )
            for row in answer["candidates"]
        ),
    )
