"""turnout load, unload and logs"""

import contextlib
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import click

from proxy.cli.common import CommandError, json_option, print_json, print_warnings
from proxy.cli.remote import RunningProxy, proxy_options, route
from proxy.core.jsonio import Json
from proxy.core.log import printable

_POLL = 0.3


def with_progress(call: Callable[[], Json], describe: Callable[[], str]) -> Json:
    """On a terminal, a line shows what it is waiting for."""
    if not sys.stderr.isatty():
        return call()
    from rich.console import Console
    from rich.text import Text

    done = threading.Event()
    began = time.monotonic()

    def keep_up() -> None:
        while not done.is_set():
            with contextlib.suppress(CommandError):  # The call itself will say what is wrong.
                line = printable(f"{time.monotonic() - began:.0f} s  {describe()}")
                status.update(Text(line[: console.width - 3]))
            done.wait(_POLL)

    with (console := Console(stderr=True)).status("") as status:
        threading.Thread(target=keep_up, daemon=True).start()
        try:
            return call()
        finally:
            done.set()


def _backends_of(name: str | None, status: Json) -> list[Json]:
    models = (each for each in status["models"] if name in (each["name"], *each["aliases"]))
    names = next((each["backends"] for each in models), [name])
    return [each for each in status["backends"] if name is None or each["name"] in names]


def loading(proxy: RunningProxy, name: str) -> str:
    status = proxy.call("GET", "/admin/status")
    for backend in _backends_of(name, status):
        if backend["state"] in ("starting", "waking"):
            where = f" on {', '.join(backend['gpus'])}" if backend["gpus"] else ""
            lines = []
            if backend["state"] == "starting":
                lines = proxy.call("GET", route("backends", backend["name"], "log"))["lines"]
            return ": ".join([f"{backend['state']} {backend['name']}{where}", *lines[-1:]])
    own = {each["name"] for each in _backends_of(name, status)}
    reasons = (
        f"{n}: {why}" for w in status["queue"] for n, why in w["reasons"].items() if n in own
    )
    return next(reasons, f"loading {name}")


def _unloading(proxy: RunningProxy, name: str | None) -> str:
    backends = _backends_of(name, proxy.call("GET", "/admin/status"))
    if replies := sum(each["in_flight"] for each in backends):
        return f"waiting for running replies to finish: {replies}"
    return f"stopping {name or 'every server'}"


@click.command()
@click.argument("model")
@proxy_options
@json_option
def load(model: str, url: str | None, path: Path | None, as_json: bool) -> None:
    """Load a model now, and return when it is ready."""
    proxy = RunningProxy(url, path)
    answer = with_progress(
        lambda: proxy.wait_for(route("models", model, "load")), lambda: loading(proxy, model)
    )
    if as_json:
        print_json(answer)
        return
    if answer["model"] is None:
        click.echo(printable(f"{answer['backend']} is awake, after {answer['seconds']:.1f} s."))
        return
    word = "on" if "machine" in answer else "as"
    where = f" {word} {answer['backend']}" * (answer["backend"] != answer["model"])
    where += f" on {', '.join(answer['gpus'])}" * bool(answer["gpus"])
    click.echo(printable(f"{answer['model']} is loaded{where}, after {answer['seconds']:.1f} s."))


@click.command()
@click.argument("model", required=False)
@click.option("--all", "everything", is_flag=True, help="Every server that Turnout can unload.")
@proxy_options
@json_option
def unload(
    model: str | None, everything: bool, url: str | None, path: Path | None, as_json: bool
) -> None:
    """Let a model's replies finish, and stop its servers."""
    if (model is None) != everything:
        raise click.UsageError("give either a model or --all")
    proxy = RunningProxy(url, path)
    address = route("unload") if model is None else route("models", model, "unload")
    answer = with_progress(lambda: proxy.wait_for(address), lambda: _unloading(proxy, model))
    if as_json:
        print_json(answer)
        return
    if names := ", ".join(answer["unloaded"]):
        click.echo(printable(f"Unloaded {names}."))
    elif not answer.get("warnings"):
        click.echo(printable(f"{model} was not loaded." if model else "Nothing was loaded."))
    print_warnings(answer)


@click.command()
@click.argument("backend")
@click.option("-f", "--follow", is_flag=True, help="Go on printing, until Ctrl-C.")
@proxy_options
def logs(backend: str, follow: bool, url: str | None, path: Path | None) -> None:
    """Print what a server that Turnout started has written, even after it has exited."""
    proxy = RunningProxy(url, path)
    after = 0
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            answer = proxy.call("GET", route("backends", backend, "log"), after=str(after))
            for line in answer["lines"]:
                click.echo(printable(line.expandtabs()))
            backend = answer["backend"]
            after = answer["next"]
            if not follow:
                if not after:
                    click.echo(printable(f"{backend} has written nothing yet."), err=True)
                return
            time.sleep(_POLL)
