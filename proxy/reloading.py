"""Putting a saved config file into force, or saying why not."""

from collections.abc import Callable
from pathlib import Path

from proxy.config.changes import describe_changes
from proxy.config.loading import load_config
from proxy.config.problems import ConfigError
from proxy.config.schema import Config
from proxy.config.watching import saves
from proxy.fleet.fleet import Fleet
from proxy.gpus.listing import list_cards, names_an_index
from proxy.log import logger
from proxy.metrics import Metrics

_NEEDS_RESTART = ("listen",)


class Reloader:
    def __init__(
        self, path: Path, fleet: Fleet, metrics: Metrics, apply: Callable[[Config], None]
    ) -> None:
        self.path = path
        self.problems: list[str] = []  # of the saved file, while it is rejected
        self._fleet = fleet
        self._metrics = metrics
        self._apply = apply

    async def watch(self, loaded: bytes) -> None:
        async for _ in saves(self.path, loaded):
            self.reload()

    def reload(self) -> list[str]:
        """Returns what changed. A rejected file changes nothing, and fills `problems`."""
        try:
            config = load_config(self.path)
        except ConfigError as error:
            self._reject(error)
            return []
        changes = [
            f"{change} (this needs a restart)" if change.startswith(_NEEDS_RESTART) else change
            for change in describe_changes(self._fleet.config, config)
        ]
        self._apply(config)
        self._record([])
        logger.info("reloaded %s: %s", self.path, "; ".join(changes) or "nothing changed")
        return changes

    def _reject(self, error: ConfigError) -> None:
        cards = [card for _, card in self._fleet.gpus.cards()]
        self._record(error.lines + (list_cards(cards) if names_an_index(error) else []))
        for line in self.problems:
            logger.error("%s", line)
        logger.error("%s was not applied; the previous config keeps serving", self.path)

    def _record(self, problems: list[str]) -> None:
        self.problems = problems
        self._metrics.config_valid.set(not problems)
        self._metrics.config_reloads.labels("rejected" if problems else "ok").inc()
