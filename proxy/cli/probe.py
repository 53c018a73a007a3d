"""turnout check --probe: which Turnout tries each model, and showing the cards as they fill."""

import contextlib
import sys
from collections.abc import AsyncIterator, Container
from dataclasses import dataclass

import click
import httpx

from proxy.app import Turnout
from proxy.cli.common import CommandError, print_json
from proxy.cli.remote import RunningProxy
from proxy.config.loader import Startup
from proxy.config.schema import Config
from proxy.config.values import did_you_mean
from proxy.core import jsonio, log
from proxy.core.jsonio import Json
from proxy.core.log import printable
from proxy.report_card import wording
from proxy.report_card.findings import Check, ReportCard
from proxy.report_card.probe import pairs_in, try_models
from proxy.web.server import bind


@dataclass(frozen=True)
class _Printer:
    """Progress goes to standard error. On a terminal, each step replaces the one before."""

    as_json: bool

    def _progress(self, text: str) -> None:
        if sys.stderr.isatty():
            click.echo(f"\r\x1b[K{printable(text)}", err=True, nl=False)
        elif text:
            click.echo(printable(text), err=True)

    def _print(self, *lines: str, bold: bool = False) -> None:
        self._progress("")
        if not self.as_json:
            click.secho("\n".join(map(printable, lines)), bold=bold)

    def begin(self, card: ReportCard) -> None:
        self._print("", f"{card.model} on {card.backend}", bold=True)
        self._progress(f"Loading {card.model} on {card.backend}…")

    def checking(self, card: ReportCard, check: Check) -> None:
        self._progress(f"{wording.progress_of(card, check)}…")

    def checked(self, card: ReportCard, check: Check) -> None:
        self._print(*wording.lines_of(check, card.checks[check]))

    def end(self, card: ReportCard) -> None:
        self._print(*wording.closing_lines(card))


@contextlib.asynccontextmanager
async def _private_copy(
    config: Config, backends: Container[str]
) -> AsyncIterator[tuple[httpx.AsyncClient, Json]]:
    """A Turnout in this process that uses only these backends. Yields a client and its status."""
    log.configure("error", "text")
    sections = {
        name: each.model_copy(
            update={"preload": False, "sleep": False, "enabled": each.enabled and name in backends}
        )
        for name, each in config.backends.items()
    }
    closed = dict.fromkeys(("admin_key", "viewer_key", "tls", "cluster"))
    own = config.model_copy(update={"backends": sections, "folders": (), "clients": {}, **closed})
    turnout = Turnout(Startup(own), bind("127.0.0.1", 0))
    async with (
        turnout.running(),
        httpx.AsyncClient(base_url=turnout.server.url, trust_env=False, timeout=None) as http,
    ):
        await turnout.fleet.wait_for_first_probes(5)
        yield http, jsonio.loads((await http.get("/admin/status")).content)


def _left_to_a_private_copy(config: Config, status: Json | None) -> list[str]:
    """A second copy of a running Turnout's server would fight it for the card."""
    theirs = {each["server"] for each in status["backends"]} if status else set()
    names = []
    for name, each in config.backends.items():
        if not each.enabled or each.server_digest in theirs:
            continue
        if each.sleep and not each.command:  # Only the Turnout that put it to sleep may wake it.
            click.echo(printable(f"Backend {name} is not tried, since it may be asleep."), err=True)
        else:
            names.append(name)
    return names


async def probe_models(
    config: Config | None,
    proxy: RunningProxy,
    status: Json | None,
    model: str | None,
    as_json: bool,
) -> None:
    """`status` is the running Turnout's, if there is one. With no `config`, all of it is tried."""
    printer = _Printer(as_json)
    cards = list[ReportCard]()
    names = list[str]()

    def is_wanted(entry: Json) -> bool:
        own = [entry["name"], entry["name"].removesuffix(":latest"), *entry["aliases"]]
        names.append(entry["name"])
        return model is None or model in own

    if status:
        pairs = pairs_in(status, is_wanted)
        if config:
            ours = {each.server_digest for each in config.backends.values() if each.enabled}
            shared = {each["name"] for each in status["backends"] if each["server"] in ours}
            pairs = [pair for pair in pairs if pair[1] in shared]
        async with proxy.client() as http:
            cards += await try_models(http, pairs, printer)
            with contextlib.suppress(httpx.HTTPError):  # The page shows them too, if it can.
                await http.post("/admin/probes", json={"cards": list(map(wording.as_json, cards))})
    if config and (rest := _left_to_a_private_copy(config, status)):
        async with _private_copy(config, rest) as (http, own_status):
            cards += await try_models(http, pairs_in(own_status, is_wanted), printer)
    if as_json:
        print_json({"models": list(map(wording.as_json, cards))})
    if not cards and model and names and model not in names:
        raise CommandError(printable(f"there is no model `{model}`; {did_you_mean(model, names)}"))
    if not cards:
        click.echo(printable(f"\nNo enabled backend lists {model or 'a model'}."), err=True)
    if not cards or any(card.error for card in cards):
        raise CommandError("\nNot every model could be tried.")
