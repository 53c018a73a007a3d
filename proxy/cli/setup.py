"""Which set-up a command means, when there may be no config file."""

import contextlib
import os
import subprocess
from pathlib import Path

import click

from proxy.cli.common import DEFAULT_CONFIG, CommandError, read_startup
from proxy.config.loader import Startup, config_for
from proxy.config.problems import ConfigError
from proxy.modelfiles.folders import hub_cache, usual_folders

backend_option = click.option(
    "--backend",
    "backends",
    metavar="URL",
    multiple=True,
    help="Serve this server's models, with no config file. Repeat it for more servers.",
)


def usual_startup() -> Startup:
    with contextlib.suppress(OSError):  # A model that is pulled later must be found too.
        hub_cache().mkdir(parents=True, exist_ok=True)
    return Startup(config_for((), [str(each) for each in usual_folders() or [hub_cache()]]))


def startup_from(path: Path | None) -> Startup:
    return read_startup(path) if path else usual_startup()


def startup_for(path: Path | None, backends: tuple[str, ...], folders: tuple[str, ...]) -> Startup:
    """Returns what `turnout serve` serves with these flags."""
    if not backends and not folders:
        return startup_from(path or (DEFAULT_CONFIG if os.path.lexists(DEFAULT_CONFIG) else None))
    if path:
        flag = "--backend" if backends else "--folder"
        raise click.UsageError(f"give either -c or {flag}, not both")
    try:
        return Startup(config_for(backends, folders))
    except ConfigError as error:
        raise CommandError(str(error)) from None


def own_file_here(path: Path | None) -> Path | None:
    """Agents are run in other people's repositories, and a config file can run any command."""
    if path or not DEFAULT_CONFIG.exists():
        return path
    with contextlib.suppress(OSError):
        asking = ["git", "-c", "core.fsmonitor=false", "ls-files", DEFAULT_CONFIG.name]
        if subprocess.run(asking, capture_output=True).stdout:
            click.echo(
                "The routes.yaml here came with a git repository, so it is not used. If it is "
                "yours, add: -c routes.yaml",
                err=True,
            )
            return None
    return DEFAULT_CONFIG
