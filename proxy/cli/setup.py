"""Which set-up a command means, when there may be no config file."""

import contextlib
import os
from pathlib import Path
from urllib.parse import urlsplit

import click

from proxy.cli.common import DEFAULT_CONFIG, CommandError, read_startup
from proxy.config.loader import Startup, config_for
from proxy.config.problems import ConfigError
from proxy.config.schema import Config, UsualFolder
from proxy.core.addresses import is_loopback
from proxy.modelfiles.folders import hub_cache, usual_folders
from proxy.state.folder_lookup import served_files

_RUNNING_THINGS = ("command", "stop_command", "args", "env", "wake")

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
    folders = dict.fromkeys([*usual_folders(), Path.home() / "models", hub_cache()])
    return Startup(Config(folders=tuple(UsualFolder(path=str(each)) for each in folders)))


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
    """Agents are run in other people's projects, and a config file can run any command."""
    if path or not DEFAULT_CONFIG.exists():
        return path
    # Its owner and mode prove nothing, since a strict umask makes every cloned file private.
    if DEFAULT_CONFIG.absolute() in served_files() or _is_harmless(DEFAULT_CONFIG):
        return DEFAULT_CONFIG
    click.echo(
        "The routes.yaml here runs commands or names other machines, and you have never served "
        "it, so it is not used. If it is yours, add: -c routes.yaml",
        err=True,
    )
    return None


def which_config(path: Path | None) -> str:
    """Tells what a Turnout that is started now would serve, since that depends on the folder."""
    if path:
        return f"It reads {path.absolute()}."
    other = next((each for each in served_files() if each.exists()), None)
    fix = f"To use the one that you served last, add: -c {other}" if other else "-c FILE names one."
    return f"It has no config file, so it serves the usual folders. {fix}"


def _is_harmless(path: Path) -> bool:
    config = read_startup(path).config
    hosts = [urlsplit(each.url).hostname or "" for each in config.own_backends.values()]
    entries = (*config.backends.values(), *config.folders)
    return (
        all(map(is_loopback, (config.listen.host, *hosts)))
        and config.model_fields_set.isdisjoint(("cluster", "profiles"))
        and all(each.model_fields_set.isdisjoint(_RUNNING_THINGS) for each in entries)
    )
