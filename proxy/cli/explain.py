"""turnout explain"""

from pathlib import Path

import click

from proxy.cli.common import json_option, print_json, print_table
from proxy.cli.remote import RunningProxy, proxy_options
from proxy.core.jsonio import Json
from proxy.core.log import printable

_PARTS = {
    "wait_seconds": "WAIT",
    "load_seconds": "LOAD",
    "prefill_seconds": "PROMPT",
    "decode_seconds": "OUTPUT",
    "to_others_seconds": "TO OTHERS",
    "seconds": "TOTAL",
}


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
    rows = answer["candidates"]
    parts = _PARTS if any(row.get("prediction") for row in rows) else {}
    print_table(
        ("MODEL", "BACKEND", "CAP", "SLOTS", *parts.values(), "VERDICT"),
        (
            (
                *(row["model"], row["backend"], row["cap"]),
                f"{row['in_flight']}/{row['slots'] or 'any'}",
                *(_seconds(row["prediction"], part) for part in parts),
                row["reason"] or _picked(row.get("obstacle")),
            )
            for row in rows
        ),
    )
    if any(not row["prediction"]["measured"] for row in rows if row.get("prediction")):
        click.echo("\nA time with ~ is borrowed from another backend, until this one has replied.")


def _picked(obstacle: str | None) -> str:
    return f"picked for want of another, though it says: {obstacle}" if obstacle else "picked"


def _seconds(prediction: Json | None, part: str) -> str | None:
    if prediction is None:
        return None
    is_borrowed = part == "seconds" and not prediction["measured"]
    return f"{'~' * is_borrowed}{prediction[part]:.2f} s"
