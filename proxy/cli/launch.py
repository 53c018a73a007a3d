"""turnout launch"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

import click

from proxy.agents import AGENTS, KEY_VARIABLE, Connection, shell_lines
from proxy.cli.common import CommandError, optional_file_config
from proxy.cli.launching import model_choice
from proxy.cli.launching.own_settings import settings_for
from proxy.cli.model_controls import loading, with_progress
from proxy.cli.remote import NotAdmitted, RunningProxy, proxy_options, route
from proxy.cli.setup import own_file_here
from proxy.config.keys import is_hashed
from proxy.core.log import printable

_NO_KEY = "none"
_SIGNALLED = 128


def _written_key(name: str, path: Path | None) -> str | None:
    """A client that is named after the agent has the limits that are meant for it."""
    with contextlib.suppress(CommandError):  # The running Turnout may have other variables.
        if client := optional_file_config(path).clients.get(name):
            return next((key for key in client.api_key or () if not is_hashed(key)), None)
    return None


@contextlib.contextmanager
def _key_for(name: str, proxy: RunningProxy, path: Path | None) -> Iterator[tuple[str, bool]]:
    """Gives a key, and whether it ends with this run. An agent never gets the admin's."""
    given = os.environ.get(KEY_VARIABLE, "").strip()
    key = given or _written_key(name, path) or _NO_KEY
    if proxy.as_client(key).admits():
        yield key, False
        return
    if given:
        raise CommandError(f"{proxy.url} does not know the key in {KEY_VARIABLE}")
    try:
        lent = proxy.call("POST", route("keys"))
    except NotAdmitted:
        raise CommandError(
            f"{proxy.url} needs a key. Put yours in {KEY_VARIABLE}; its operator makes one with "
            "`turnout key add NAME`"
        ) from None
    try:
        yield lent["key"], True
    finally:
        with contextlib.suppress(CommandError):  # A Turnout that has stopped has forgotten it.
            proxy.call("POST", route("keys", lent["id"], "revoke"))


def _load(proxy: RunningProxy, client: RunningProxy, name: str) -> None:
    """A failure is easier to read here than inside the agent, and the window is then certain."""
    click.echo(printable(f"Loading {name}."), err=True)
    try:
        with_progress(
            lambda: client.wait_for("/api/generate", {"model": name, "stream": False}),
            lambda: loading(proxy, name),
        )
    except CommandError as error:
        lines = (
            f"{name} could not be loaded, so the agent was not started.",
            error.message,
            "`turnout models` lists the models and their states. Choose another with --model.",
        )
        raise CommandError("\n".join(map(printable, lines))) from None


def _run(name: str, program: str, to: Connection, arguments: tuple[str, ...]) -> int:
    with tempfile.TemporaryDirectory(prefix="turnout-") as folder:
        settings = settings_for(name, to, Path(folder))
        for file, text in settings.files.items():
            file.write_text(text, encoding="utf-8")
        environment = os.environ | {KEY_VARIABLE: to.key} | settings.variables
        environment.pop("TURNOUT_ADMIN_KEY", None)
        # A proxy for the web cannot reach this machine, and must not see the prompts.
        bypassed = (
            os.environ.get("no_proxy") or os.environ.get("NO_PROXY"),
            urlsplit(to.url).hostname,
        )
        environment |= dict.fromkeys(("no_proxy", "NO_PROXY"), ",".join(filter(None, bypassed)))
        try:
            process = subprocess.Popen([program, *settings.arguments, *arguments], env=environment)
        except OSError as error:
            raise CommandError(printable(f"{program} cannot be run: {error.strerror}")) from None
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The terminal sends it to the agent too.
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda received, _: process.send_signal(received))
        status = process.wait()
    return status if status >= 0 else _SIGNALLED - status


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("name", metavar="hermes|claude|codex|opencode", type=click.Choice(list(AGENTS)))
@click.argument("arguments", metavar="[-- ARGS]", nargs=-1)
@click.option(
    "--model", metavar="MODEL", help="Its model.  [default: the newest that suits the agent]"
)
@click.option("--print", "only_print", is_flag=True, help="Show the settings, and run nothing.")
@proxy_options
def launch(
    name: str,
    arguments: tuple[str, ...],
    model: str | None,
    only_print: bool,
    url: str | None,
    path: Path | None,
) -> None:
    """Run an agent against Turnout, which is started if none answers."""
    if sys.platform == "win32":
        raise CommandError("this command needs Linux, macOS or WSL")
    from proxy.cli.launching import own_turnout

    agent = AGENTS[name]
    if not (program := shutil.which(name)) and not only_print:
        raise CommandError(
            f"{agent.title} is not installed: the PATH has no `{name}`. Install it with: "
            + agent.installing
        )
    path = path if url else own_file_here(path)
    proxy = RunningProxy.of_a_file(url, path)
    with (
        own_turnout.running(proxy, path, may_start=not url) as was_started,
        _key_for(name, proxy, path) as (key, is_lent),
    ):
        client = proxy.as_client(key)
        chosen = model_choice.described(
            client, model or model_choice.best_for(agent, client, proxy)
        )
        model_choice.check_the_window(agent, chosen)
        if not only_print:
            _load(proxy, client, chosen.name)
            chosen = model_choice.described(client, chosen.name)
            model_choice.check_the_window(agent, chosen)
        if remark := model_choice.remark_on(agent, chosen):
            click.echo(printable(f"warning: {remark}"), err=True)
        if only_print and is_lent:
            click.echo("Replace KEY with a key from `turnout key add NAME`.", err=True)
            key = "KEY"
        to = Connection(proxy.url, key, chosen.name, chosen.window, "vision" in chosen.capabilities)
        if program and not only_print:
            raise SystemExit(_run(name, program, to, arguments))
        settings = settings_for(name, to, Path(f"turnout-{name}"))
        click.echo("\n".join(shell_lines(name, key, settings, arguments)))
        if was_started:
            click.echo(
                "That Turnout stops now. Run `turnout serve` before you use these.", err=True
            )
