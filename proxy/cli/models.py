"""turnout models"""

from pathlib import Path

import click

from proxy.admin.model_list import model_as_json
from proxy.cli.common import json_option, print_json, print_table, run
from proxy.cli.inspection import probed, read_gpus
from proxy.cli.remote import RunningProxy, proxy_options
from proxy.cli.setup import own_file_here, startup_from
from proxy.config.schema import Config
from proxy.config.values import format_size
from proxy.core.jsonio import Json
from proxy.core.log import printable
from proxy.fleet.catalog import Target, resolve
from proxy.fleet.folder_cards import FolderCards
from proxy.gpus.cards import Card
from proxy.modelfiles.memory import USEFUL_WINDOW
from proxy.modelfiles.survey import NO_MODEL_YET, Surveyor
from proxy.reload.effective_config import resolve_config, survey_of


def _likely_cap(target: Target, config: Config, cards: list[Card]) -> int | None:
    """A window that is left open is taken to have its cards to itself."""
    estimator = target.backend.command.estimator
    settings = target.backend.settings
    if estimator is None or not estimator.flags.has_open_window:
        return target.cap
    room = FolderCards.of(settings.cards, config, cards).room(settings.card_count)
    context = estimator.largest_context(room.size, target.configured_cap)
    if context is None:
        return min(estimator.longest_window(target.configured_cap), USEFUL_WINDOW)
    return context // estimator.flags.pools


def _would_be_served(file: Config) -> tuple[list[Json], list[str]]:
    """Returns the models and any warnings."""
    gpus = read_gpus(file)
    resolved = resolve_config(file, survey_of(file, Surveyor()), gpus, {})
    config = resolved.config
    backends = run(probed(config.backends, only=lambda b: b.enabled and not b.settings.command))
    for backend in backends:
        backend.read_command(resolved.survey.headers)
    cards = [card for _, card in gpus.cards()]
    listed = []
    for model in resolve(config, {each.name: each for each in backends}).models.values():
        caps = (_likely_cap(target, config, cards) for target in model.targets)
        listed.append(model_as_json(model, config) | {"cap": max(filter(None, caps), default=None)})
    return listed, resolved.warnings


def _row(model: Json) -> tuple[object, ...]:
    size = model["size_bytes"] and format_size(model["size_bytes"])
    capabilities = ", ".join(model["capabilities"]) or None
    return model["name"], size, model["window"], model["state"], capabilities


@click.command()
@proxy_options
@json_option
def models(url: str | None, path: Path | None, as_json: bool) -> None:
    """List the models that are served, or that would be."""
    path = own_file_here(path)
    if status := RunningProxy.of_a_file(url, path).status_if_running(must_be=bool(url)):
        listed, notes = status["models"], []
    else:
        listed, warnings = _would_be_served(startup_from(path).config)
        notes = [f"warning: {each}" for each in warnings if each != NO_MODEL_YET]
        notes += ["No Turnout is running. `turnout serve` would serve these."] * bool(listed)
    listed = [each | {"window": each["cap"]} for each in listed]
    if as_json:
        print_json({"models": [{k: v for k, v in each.items() if k != "cap"} for each in listed]})
    elif listed:
        print_table(("MODEL", "SIZE", "WINDOW", "STATE", "CAPABILITIES"), map(_row, listed))
    else:
        click.echo(NO_MODEL_YET)
    for note in notes:
        click.echo(printable(note), err=True)
