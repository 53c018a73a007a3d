"""turnout usage"""

import contextlib
import csv
import sys
from pathlib import Path

import click

from proxy.cli.common import (
    DEFAULT_CONFIG,
    CommandError,
    json_option,
    print_json,
    print_table,
    print_warnings,
)
from proxy.cli.remote import NoAnswer, RunningProxy, proxy_options, way_in
from proxy.config.loader import Startup
from proxy.core.errors import ApiError
from proxy.core.jsonio import Json
from proxy.core.log import printable
from proxy.state.folder_lookup import state_folder_of
from proxy.usage.daily_totals import FIGURES
from proxy.usage.database import UsageDatabase
from proxy.usage.report import GROUPS, UsageQuery, report

_FORMULA_SIGNS = ("=", "+", "-", "@")


def _as_text(cell: object) -> object:
    """A spreadsheet would run a name such as `=SUM(A1)`, and turn `007` or `1e5` into a number."""
    if not isinstance(cell, str):
        return cell
    text = printable(cell)
    is_numeric = text[:1].isdigit() and not any(
        c.isalpha() for c in text.lower().replace("e", "", 1)
    )
    return f"'{text}" if is_numeric or text.lstrip().startswith(_FORMULA_SIGNS) else text


def _print_csv(answer: Json) -> None:
    columns = [*answer["by"], *FIGURES]
    # Text is quoted, so that no name is split where the separator is a semicolon.
    writer = csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    click.echo(",".join(columns))
    for row in answer["rows"]:
        writer.writerow(row[name] if name == "day" else _as_text(row[name]) for name in columns)


def _print_table(answer: Json) -> None:
    by = answer["by"]
    rows = answer["rows"]
    click.echo(f"From {answer['since']} to {answer['until']}\n")
    if not rows:
        click.echo("There were no requests.")
        return
    total = {name: sum(row[name] for row in rows) for name in FIGURES} | dict.fromkeys(by, "")
    rows = rows + [total | {by[0]: "(all)"}] * (len(rows) > 1)
    print_table(
        (name.removesuffix("_tokens").upper() for name in (*by, *FIGURES)),
        ([*(row[name] for name in by), *(f"{row[name]:,}" for name in FIGURES)] for row in rows),
    )


def _from_the_state_folder(path: Path, query: UsageQuery) -> Json | None:
    file = UsageDatabase(state_folder_of(Startup(way_in(path), path)))
    if not (file.path and file.path.exists()):
        return None
    with contextlib.closing(file):
        warning = f"no Turnout is running, so this was read from {file.path}"
        return report(file, query, [warning])


def _answer(
    url: str | None, path: Path | None, since: str, until: str | None, by: tuple[str, ...]
) -> Json:
    query = UsageQuery.of(since, until, by)
    try:
        return RunningProxy(url, path).call(
            "GET", "/admin/usage", since=since, until=until or "", by=by
        )
    except NoAnswer:
        if url or not (answer := _from_the_state_folder(path or DEFAULT_CONFIG, query)):
            raise
        return answer


@click.command()
@click.option("--since", default="7d", metavar="TIME", help="A time ago, or a date.  [default: 7d]")
@click.option("--until", metavar="TIME", help="Likewise. A date includes that day.")
@click.option(
    "--by", multiple=True, metavar="KEYS", help=f"Any of {','.join(GROUPS)}.  [default: client]"
)
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@json_option
@proxy_options
def usage(
    since: str,
    until: str | None,
    by: tuple[str, ...],
    as_csv: bool,
    as_json: bool,
    url: str | None,
    path: Path | None,
) -> None:
    """Show who used how much. Days are in UTC."""
    if as_csv and as_json:
        raise click.UsageError("give either --csv or --json, not both")
    try:
        answer = _answer(url, path, since, until, by)
    except ApiError as error:
        raise CommandError(printable(error.message)) from None
    (print_json if as_json else _print_csv if as_csv else _print_table)(answer)
    print_warnings(answer)
