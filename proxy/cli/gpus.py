"""turnout gpus"""

from pathlib import Path

import click

from proxy.cli.common import (
    DEFAULT_CONFIG,
    CommandError,
    config_option,
    json_option,
    optional_config,
    print_json,
    print_table,
    run,
)
from proxy.cli.inspection import probed, read_gpus
from proxy.config.schema import Config
from proxy.config.values import format_size
from proxy.core.jsonio import Json
from proxy.core.log import printable
from proxy.fleet.backend import Backend
from proxy.fleet.machine_cards import cards_of_machines
from proxy.gpus.cards import Holder
from proxy.gpus.listing import card_as_json, describe_holders


def _size(size: int | None) -> str:
    return "unknown" if size is None else format_size(size)


def _held_by(card: Json) -> str:
    if card.get("machine"):
        return ", ".join(f"{p['name']} ({format_size(p['bytes'])})" for p in card["portions"])
    return describe_holders(Holder(h["pid"], h["name"], h["bytes"]) for h in card["holders"])


def _may_report_cards(backend: Backend) -> bool:
    settings = backend.settings
    return settings.enabled and settings.engine in ("auto", "turnout") and not settings.command


def print_cards(cards: list[Json]) -> None:
    print_table(
        ("NAME", "CARD", "UUID", "PCI", "DRM", "INDEX", "FREE", "TOTAL", "HELD BY"),
        (
            (
                c["name"],
                (c["product"] or c["vendor"]) + (" (unified memory)" if c["unified"] else ""),
                *(c["uuid"], c["pci"], c["drm_card"], c["index"]),
                *map(_size, (c["free_bytes"], c["total_bytes"])),
                _held_by(c) or None,
            )
            for c in cards
        ),
    )


@click.command()
@config_option
@json_option
def gpus(path: Path | None, as_json: bool) -> None:
    """List the cards, their names, their free memory and who holds the rest."""
    try:
        config = optional_config(path)
    except CommandError:  # This command is how one finds out what to write there.
        name = path or DEFAULT_CONFIG
        click.echo(f"warning: {name} cannot be used; `turnout check` says why", err=True)
        config = Config()
    monitor = read_gpus(config)
    cards = [card_as_json(name, card) for name, card in monitor.cards()]
    backends = list(filter(_may_report_cards, run(probed(config.own_backends, _may_report_cards))))
    cards += cards_of_machines(backends)
    for each in backends:
        if not each.health.is_up and (each.settings.wake or each.settings.admin_key):
            why = "it is asleep" if each.is_away else each.health.reason
            click.echo(printable(f"The cards of {each.name} cannot be listed: {why}."), err=True)
    for warning in monitor.warnings():
        click.echo(f"warning: {warning}", err=True)
    if as_json:
        print_json(cards)
    elif not cards:
        click.echo("No cards were found. Turnout works without them, but cannot route by VRAM.")
    else:
        print_cards(cards)
        for card in (each for each in cards if each.get("enabled") is False):
            click.echo(printable(f"{card['name']} is disabled."))
