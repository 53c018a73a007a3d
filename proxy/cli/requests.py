"""turnout requests"""

from datetime import datetime
from pathlib import Path
from typing import Any

import click

from proxy.cli.common import CommandError, json_option, print_json, print_table
from proxy.cli.remote import RunningProxy, proxy_options, route
from proxy.core.errors import UNKNOWN_MODEL
from proxy.core.jsonio import Json
from proxy.core.log import printable

_MARKS = {
    "empty_reply": "only reasoning",
    "repaired": "repaired",
    "retried": "retried",
    "reread": "read again",
}


def _began(request: Json) -> str:
    began = request.get("began") or request["ended"] - request["seconds"]
    return f"{datetime.fromtimestamp(began).astimezone():%Y-%m-%d %H:%M:%S}"


def _model(request: Json) -> str:
    served = request["model"]
    asked = request.get("asked_for", request["model"])
    return str(served) if asked == served else f"{asked} -> {served}"


def _row(request: Json) -> tuple[object, ...]:
    marks = [words for field, words in _MARKS.items() if field in request]
    if progress := request.get("prompt_progress"):
        marks.append(f"has read {progress['read']:,} of {progress['total']:,} prompt tokens")
    return (
        *(request["id"], _began(request), request["client"], _model(request), request["backend"]),
        "waiting" if "waiting" in request else request["outcome"],
        f"{request['seconds']:.2f}",
        f"{request['waiting_seconds'] + request['loading_seconds']:.2f}",
        *(request.get("prompt_tokens"), request.get("completion_tokens"), ", ".join(marks)),
    )


def _print_list(answer: Json) -> None:
    if not answer["requests"]:
        click.echo("There are no such requests.")
        return
    columns = ("ID", "BEGAN", "CLIENT", "MODEL", "BACKEND", "OUTCOME", "SECONDS", "WAITED")
    print_table((*columns, "IN", "OUT", ""), map(_row, answer["requests"]))
    if unlisted := answer["running"] - sum(each["ended"] is None for each in answer["requests"]):
        click.echo(f"\n{unlisted} more are running.")
    more = "There are older ones; raise --limit to see them. " * answer["has_more"]
    click.echo(f"\n{more}`turnout requests ID` shows one request's timeline.")


def _print_body(title: str, text: str) -> None:
    click.secho(f"\n{printable(title)}", bold=True)
    click.echo("\n".join(map(printable, text.rstrip().split("\n"))))


def _print_one(request: Json, with_bodies: bool) -> None:
    model = "no known model" if request["model"] == UNKNOWN_MODEL else _model(request)
    what = f"{request['client']} asked for {model} at {_began(request)}"
    click.echo(printable(f"{request['id']}: {what}, and the outcome is {request['outcome']}."))
    if spans := request["timeline"]:
        click.echo()
        rows = (
            (f"{s['began']:.2f} s", f"{s['ended'] - s['began']:.2f} s", s["text"]) for s in spans
        )
        print_table(("AT", "TOOK", ""), rows)
    click.echo("\n" + "\n".join(map(printable, request["notes"])))
    if capture := request["capture"]:
        if not with_bodies:
            click.echo("\nIts bodies were captured; --bodies shows them, and --curl repeats it.")
            return
        _print_body("From the client", capture["request"])
        for each in capture["attempts"]:
            _print_body(f"Attempt {each['number']}: sent to {each['path']}", each["sent"])
            _print_body(f"Attempt {each['number']}: from the backend", each["received"])
        _print_body("To the client", capture["reply"])


def _show(proxy: RunningProxy, identity: str, as_json: bool, bodies: bool, curl: bool) -> None:
    request = proxy.call("GET", route("requests", identity), base=proxy.url)
    if (bodies or curl) and not request["capture"]:
        fix = (
            "The admin can see them while `capture` is on, until a restart or newer ones need room"
        )
        raise CommandError(f"its bodies are not there. {fix}")
    if curl and not request["capture"]["curl"]:
        raise CommandError("its body is too large or is not plain text, so it cannot be a command")
    if curl:
        click.echo(request["capture"]["curl"])
    elif as_json:
        print_json(request)
    else:
        _print_one(request, bodies)


@click.command()
@click.argument("identity", metavar="[ID]", required=False)
@click.option("--client", default="", metavar="NAME", help="Only this client's.")
@click.option("--model", default="", metavar="NAME", help="Only this model's.")
@click.option("--outcome", default="", metavar="WORD", help="Such as running, ok or timeout.")
@click.option("--failed", is_flag=True, help="Only those that ended in an error.")
@click.option("--limit", default=20, type=click.IntRange(1, 1000), help="How many.  [default: 20]")
@click.option("--bodies", is_flag=True, help="With an ID: also print what was captured.")
@click.option("--curl", is_flag=True, help="With an ID: print a command that repeats it.")
@click.option("--cancel", is_flag=True, help="With an ID: cancel it.")
@json_option
@proxy_options
def requests(
    identity: str | None,
    bodies: bool,
    curl: bool,
    cancel: bool,
    as_json: bool,
    url: str | None,
    path: Path | None,
    **search: Any,
) -> None:
    """List running and past requests, or show what happened to one."""
    if (bodies or curl or cancel) and not identity:
        raise click.UsageError("give the ID of a request; `turnout requests` lists them")
    proxy = RunningProxy(url, path)
    if not identity:
        answer = proxy.call("GET", "/admin/requests", **search)
        (print_json if as_json else _print_list)(answer)
    elif not cancel:
        _show(proxy, identity, as_json, bodies, curl)
    else:
        answer = proxy.call("POST", route("requests", identity, "cancel"))
        print_json(answer) if as_json else click.echo("It was cancelled.")
