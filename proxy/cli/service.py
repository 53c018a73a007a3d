"""turnout service"""

import os
import re
import sys
import time
from pathlib import Path

import click

from proxy.cli.common import CommandError, check_needs, config_option, folder_option, listen_option
from proxy.cli.remote import RunningProxy
from proxy.cli.services.launchd import Launchd
from proxy.cli.services.manager import MARK, Manager, Service
from proxy.cli.services.systemd import Systemd
from proxy.cli.setup import backend_option, startup_for
from proxy.config.loader import Startup
from proxy.config.values import Address
from proxy.core.log import printable

# These say where programs, models and state are, and steer the engines and their drivers.
_KEPT = re.compile(
    r"PATH|LANG|(?:DY)?LD_LIBRARY_PATH|XDG_(?:CACHE|CONFIG|DATA|STATE)_HOME|SSL_CERT_\w+"
    r"|(?:HF|HUGGINGFACE|LLAMA|GGML|CUDA|HIP|ROCR|ROCM|HSA|VK|VLLM|SGLANG|OTEL)_\w+"
    r"|(?i:(?:https?|no|all)_proxy)"
)
_SECONDS_FOR_SERVERS = 80  # Their caches are saved after the drain.
_SECONDS_TO_ANSWER = 30
_POLL = 0.2


def _manager() -> Manager:
    if sys.platform == "win32":
        raise CommandError("this command needs systemd or launchd. On Windows, run it in WSL")
    if os.geteuid() == 0 and os.environ.get("SUDO_USER", "root") != "root":
        raise CommandError("run this without sudo, so that Turnout runs as you, with your models")
    manager: Manager = Launchd() if sys.platform == "darwin" else Systemd()
    if manager.file.exists() and MARK.encode() not in manager.file.read_bytes():
        raise CommandError(f"{manager.file} was written by hand, so it is left alone. Move it away")
    return manager


def _service(startup: Startup, flags: list[str]) -> Service:
    used = startup.config.variables_in()
    variables = {
        name: each for name, each in os.environ.items() if name in used or _KEPT.fullmatch(name)
    }
    setup = ["-c", str(startup.path.absolute())] if startup.path else []
    return Service(
        [sys.executable, "-P", "-m", "proxy", "serve", *setup, *flags],
        Path.cwd() if startup.path or "--folder" in flags else Path.home(),
        variables,
        int(startup.config.timeouts.drain) + _SECONDS_FOR_SERVERS,
    )


def _comes_up(proxy: RunningProxy) -> bool:
    deadline = time.monotonic() + _SECONDS_TO_ANSWER
    while not (has_answered := proxy.answers()) and time.monotonic() < deadline:
        time.sleep(_POLL)
    return has_answered


@click.group()
def service() -> None:
    """Run Turnout in the background, from the machine's start."""


@service.command()
@config_option
@listen_option
@backend_option
@folder_option
def install(
    path: Path | None, listen: Address | None, backends: tuple[str, ...], folders: tuple[str, ...]
) -> None:
    """Run what `turnout serve` would run here, as this user and with this PATH."""
    manager = _manager()
    startup = startup_for(path, backends, folders)
    check_needs(startup)
    flags = [word for each in backends for word in ("--backend", each)]
    flags += [word for each in folders for word in ("--folder", each)]
    flags += ["--usual-folders"] * (not flags and not startup.path)
    if listen:
        host = f"[{listen.host}]" if ":" in listen.host else listen.host
        flags += ["--listen", f"{host}:{listen.port}"]
    proxy = RunningProxy.of_a_file(None, startup.path, listen)
    if not manager.file.exists() and proxy.answers():
        raise CommandError(f"a Turnout already runs at {proxy.url}. Stop it, and run this again")
    try:
        when = manager.install(_service(startup, flags))
    except OSError as error:
        raise CommandError(f"{error.filename} cannot be written: {error.strerror}") from None
    click.echo(printable(f"Wrote {manager.file}. Turnout will start {when}"))
    if not _comes_up(proxy):
        raise CommandError(f"It does not answer at {proxy.url}. Its log says why: {manager.log}")
    click.echo(f"It is serving at {proxy.url}/v1. Its log: {manager.log}")


@service.command()
def uninstall() -> None:
    """Stop it, and undo the installation. Models, config and history stay."""
    manager = _manager()
    if not manager.file.exists():
        click.echo("No service is installed.")
        return
    manager.uninstall()
    click.echo(printable(f"Stopped Turnout, and removed {manager.file}."))
