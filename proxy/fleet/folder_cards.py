"""The cards that a folder's models may use, and the memory that they have there."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from proxy.config.schema import Config
from proxy.gpus.cards import Card
from proxy.gpus.procfs import main_memory
from proxy.modelfiles.memory import DRIVERS_SHARE, SHORTEST_WINDOW, Room, VramEstimator


@dataclass(frozen=True)
class FolderCards:
    names: tuple[str, ...]
    is_blind: bool  # No card's memory can be read.
    _by_vendor: list[list[int]]  # What each card in service has for models, the largest first.

    @classmethod
    def of(
        cls, place_on: tuple[str, ...] | None, file: Config, present: Sequence[Card]
    ) -> "FolderCards":
        cards = _cards_for(place_on, file, present)
        rooms = defaultdict(list)
        for name, card in cards.items():
            if card and card.total and (settings := file.card(name)).enabled:
                rooms[card.vendor].append(card.total - settings.reserve - settings.margin)
        is_blind = not any(card and card.total for card in cards.values())
        return cls(tuple(cards), is_blind, [sorted(each, reverse=True) for each in rooms.values()])

    def needed_by(self, estimator: VramEstimator | None) -> int:
        """Returns the fewest cards of one vendor that hold the model, or else all of them."""
        rooms = self._by_vendor
        most = max(map(len, rooms), default=1)
        need = estimator.at(SHORTEST_WINDOW).total if estimator and most > 1 else 0
        return next((n for n in range(1, most) if any(sum(r[:n]) >= need for r in rooms)), most)

    def room(self, count: int | None = None) -> Room:
        """It is on so many cards, or else on all of one vendor."""
        largest_first = sorted(self._by_vendor, key=sum, reverse=True)
        cards = [each - DRIVERS_SHARE for each in next(iter(largest_first), ())]
        return Room(tuple(cards[:count]), main_memory() // 2)


def _cards_for(
    place_on: tuple[str, ...] | None, file: Config, cards: Sequence[Card]
) -> dict[str, Card | None]:
    """The cards go by the names that the config gives them, or else by their addresses."""
    if place_on is not None:
        return {
            name: next((card for card in cards if card.is_named_by(file.card(name))), None)
            for name in place_on
        }
    local = [card for card in cards if not card.exporter and (card.pci or card.uuid)]
    # A processor's own graphics often has the most memory, and is the slowest.
    return {
        next(
            (name for name, each in file.gpus.items() if card.is_named_by(each)),
            card.pci or str(card.uuid),
        ): card
        for card in [card for card in local if not card.unified] or local
    }
