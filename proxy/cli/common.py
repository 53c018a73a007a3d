"""What the commands share: options, reading the config, and tables."""

import asyncio
import json
import os
import sys
from collections.abc import Coroutine, Iterable
from pathlib import Path
from typing import IO, Any, TypeVar
from urllib.parse import quote

import click

from proxy.cluster import valkey
from proxy.config.loader import Startup
from proxy.config.problems import ConfigError
from proxy.config.schema import Config
from proxy.config.tls import tls_context
from proxy.config.values import Address, file_path, parse_address
from proxy.core.jsonio import Json
from proxy.core.log import printable
from proxy.gpus.listing import list_cards, names_an_index

DEFAULT_CONFIG = Path("routes.yaml")

T = TypeVar("T")


class CommandError(click.ClickException):
    """A command raises this to print its lines on standard error and exit with status 1."""

    def show(self, file: IO[Any] | None = None) -> None:
        click.echo(self.message, err=True)


def _address(context: click.Context, option: click.Parameter, value: str | None) -> Address | None:
    try:
        return None if value is None else parse_address(value)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _folders(
    context: click.Context, option: click.Parameter, values: tuple[str, ...]
) -> tuple[str, ...]:
    for value in values:
        if not value or not os.path.exists(file_path(value)):  # noqa: PTH110
            raise CommandError(
                f"there is no folder {printable(value)}; name one that holds GGUF files"
            )
    return values


config_option = click.option(
    "-c",
    "--config",
    "path",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="The config file.  [default: routes.yaml]",
)
listen_option = click.option(
    "--listen", metavar="HOST:PORT", callback=_address, help="Where to listen."
)
folder_option = click.option(
    "--folder",
    "folders",
    metavar="DIR",
    multiple=True,
    callback=_folders,
    help="Serve the GGUF models below this folder. Repeat it for more folders.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def read_startup(path: Path | None) -> Startup:
    if path is None and not DEFAULT_CONFIG.exists():
        raise CommandError(
            "there is no routes.yaml here. Write one with `turnout init`, or name one with -c FILE"
        )
    try:
        return Startup.from_file(path or DEFAULT_CONFIG)
    except ConfigError as error:
        lines = error.lines
        if names_an_index(error):
            from proxy.cli.inspection import read_gpus  # Most commands need none of its imports.

            lines += list_cards([card for _, card in read_gpus(Config()).cards()])
        raise CommandError("\n".join(lines)) from None


def check_needs(startup: Startup) -> None:
    if startup.config.cluster and not valkey.is_installed():
        raise CommandError(valkey.NOT_INSTALLED)
    try:
        tls_context(startup.config, str(startup.path))
    except ConfigError as error:
        raise CommandError(str(error)) from None


def optional_config(path: Path | None) -> Config:
    return read_startup(path).config if path or DEFAULT_CONFIG.exists() else Config()


def optional_file_config(path: Path | None) -> Config:
    """It does not look for a file in the current folder."""
    return read_startup(path).config if path else Config()


def run(main: Coroutine[Any, Any, T]) -> T:
    if sys.platform == "win32":
        return asyncio.run(main)
    import uvloop

    return uvloop.run(main)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def print_warnings(answer: Json) -> None:
    for warning in answer.get("warnings", ()):
        click.echo(printable(f"warning: {warning}"), err=True)


def print_table(columns: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    # It is imported here, so that `serve` starts without it.
    from rich.console import Console
    from rich.table import Table

    table = Table(box=None, pad_edge=False, header_style="bold")
    for column in columns:
        table.add_column(column)
    for row in rows:
        table.add_row(*("-" if cell is None else printable(str(cell)) for cell in row))
    # The console is so wide that a UUID is never cut or folded, since people copy them.
    console = Console(markup=False, emoji=False, highlight=False, width=10_000)
    with console.capture() as captured:
        console.print(table)
    click.echo("\n".join(line.rstrip() for line in captured.get().splitlines()))


def page_link(url: str, key: str | None) -> str:
    """A browser does not send a link's fragment, so no server or proxy logs the key."""
    return f"{url}/ui#key={quote(key, safe='')}" if key else f"{url}/ui"
