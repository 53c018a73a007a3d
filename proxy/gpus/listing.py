"""Cards described for people and for programs."""

from collections.abc import Iterable

from proxy.config.card_ids import INDEX_REFUSAL
from proxy.config.problems import ConfigError
from proxy.config.values import format_size
from proxy.core.jsonio import Json
from proxy.gpus.cards import Card, Holder

_MOST_HOLDERS_SHOWN = 5


def names_an_index(error: ConfigError) -> bool:
    return any(INDEX_REFUSAL in problem.message for problem in error.problems)


def list_cards(cards: list[Card]) -> list[str]:
    if not cards:
        return ["no cards were found on this machine"]
    lines = ["the cards found are:"]
    for card in cards:
        number = card.drm_card or f"index {card.index}"
        names = (f"uuid: {card.uuid}" if card.uuid else "", f"pci: {card.pci}" if card.pci else "")
        lines.append(
            f"  {'  '.join(filter(None, names))}  ({card.product or card.vendor}, {number})"
        )
    return lines


def card_as_json(name: str | None, card: Card) -> Json:
    return {
        "name": name,
        "vendor": card.vendor,
        "product": card.product,
        "uuid": card.uuid,
        "pci": card.pci,
        "drm_card": card.drm_card,
        "index": card.index,
        "remote": card.exporter is not None,
        "machine": None,
        "free_bytes": card.free,
        "total_bytes": card.total,
        "unified": card.unified,
        "holders": [{"pid": h.pid, "name": h.name, "bytes": h.size} for h in card.holders],
    }


def describe_holders(holders: Iterable[Holder]) -> str:
    largest = sorted(holders, key=lambda holder: -(holder.size or 0))[:_MOST_HOLDERS_SHOWN]
    return ", ".join(
        f"{h.name} (pid {h.pid}{f', {format_size(h.size)}' if h.size else ''})" for h in largest
    )
