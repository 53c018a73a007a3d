"""Putting a saved config file into force, or saying why not."""

from collections.abc import Callable
from pathlib import Path

from proxy.config.changes import describe_changes
from proxy.config.loading import parse_config, read_file
from proxy.config.problems import ConfigError
from proxy.config.saving import save
from proxy.config.schema import Config
from proxy.config.tls import tls_context
from proxy.config.toggling import NotEditable, with_enabled
from proxy.config.values import did_you_mean
from proxy.config.watching import saves
from proxy.errors import ApiError
from proxy.fleet.fleet import Fleet
from proxy.gpus.listing import list_cards, names_an_index
from proxy.log import logger
from proxy.metrics import Metrics

_NEEDS_RESTART = ("listen", "tls")


class Reloader:
    def __init__(
        self, path: Path, fleet: Fleet, metrics: Metrics, apply: Callable[[Config], None]
    ) -> None:
        self.path = path
        self.problems: list[str] = []  # of the saved file, while it is rejected
        self._fleet = fleet
        self._metrics = metrics
        self._apply = apply
        self._started_with = fleet.config
        self._last_read: bytes | None = None

    async def watch(self, loaded: bytes) -> None:
        self._last_read, self._started_with = loaded, self._fleet.config
        async for _ in saves(self.path, lambda: self._last_read):
            self.reload()

    def awaiting_restart(self) -> list[str]:
        now, then = self._fleet.config, self._started_with
        changed = (key for key in _NEEDS_RESTART if getattr(now, key) != getattr(then, key))
        return [f"`{key}` has changed in the file, which needs a restart" for key in changed]

    def reload(self) -> list[str]:
        """Returns what changed. A rejected file changes nothing, and fills `problems`."""
        try:
            self._last_read = None
            self._last_read = read_file(self.path)
            config = parse_config(self._last_read, str(self.path))
            tls_context(config, str(self.path))  # or the next start would fail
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

    def set_enabled(self, name: str, enabled: bool) -> list[str]:
        """Edit the file, which stays the only state, and apply it. Raises ApiError."""
        try:
            content = read_file(self.path)
            backends = parse_config(content, str(self.path)).backends
            if name not in backends:
                message = f"no backend is named `{name}`; {did_you_mean(name, backends)}"
                raise ApiError(404, "backend_not_found", message)
            if (edited := with_enabled(content, name, enabled)) != content:
                save(self.path, edited)
        except ConfigError as error:
            raise ApiError(409, "config_invalid", f"fix the file first: {error}") from None
        except (NotEditable, OSError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            message = (
                f"{self.path} was not changed: {reason}. "
                f"Set `enabled: {str(enabled).lower()}` on backend {name} yourself"
            )
            raise ApiError(409, "config_read_only", message) from None
        return self.reload()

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
