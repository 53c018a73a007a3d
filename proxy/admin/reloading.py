"""Putting a saved config file into force, or saying why not."""

import asyncio
import contextlib
from collections.abc import Callable

from proxy.admin.advice import about_vanished
from proxy.admin.discovering import Discovery
from proxy.config.changes import describe_changes
from proxy.config.loading import Startup, parse_config, read_file
from proxy.config.problems import ConfigError, Problem
from proxy.config.saving import change_file
from proxy.config.schema import Config
from proxy.config.sources import Contents, Sources
from proxy.config.text_edits import NotEditable
from proxy.config.tls import tls_context
from proxy.config.watching import saves
from proxy.config.withdrawing import without_deleted_keys
from proxy.core.descriptors import SHORTAGE, is_shortage
from proxy.core.errors import ApiError
from proxy.core.log import logger
from proxy.core.threads import on_own_thread
from proxy.fleet.fleet import Fleet
from proxy.gpus.listing import list_cards, names_an_index
from proxy.telemetry.metrics import Metrics

_NEEDS_RESTART = ("listen", "tls", "state", "cluster")
_PATIENCE_WITH_NEW_BACKENDS = 1.0

Change = Callable[[bytes, Config], tuple[bytes, Config]]  # of the file, and of what it means


class Reloader:
    """Reading YAML is slow, so the file is handled on a thread, for one caller at a time."""

    def __init__(
        self, startup: Startup, fleet: Fleet, metrics: Metrics, discovery: Discovery
    ) -> None:
        assert startup.path is not None
        self.path = startup.path
        self.problems: list[str] = []  # of the saved file, while it is rejected
        self.warnings: list[str] = []  # about the latest change
        self._fleet = fleet
        self._metrics = metrics
        self._discovery = discovery
        self._started_with = self._accepted = startup.config
        self._last_read = startup.files
        self._turn = asyncio.Lock()
        metrics.config_valid.set_function(lambda: not self.problems)

    async def watch(self) -> None:
        async for _ in saves(self.path, lambda: self._last_read):
            if not self._turn.locked():  # else this may be the toggle that is being applied
                await self.reload_if_possible()

    def awaiting_restart(self) -> list[str]:
        now, then = self._fleet.config, self._started_with
        changed = (key for key in _NEEDS_RESTART if getattr(now, key) != getattr(then, key))
        return [f"`{key}` has changed in the file, which needs a restart" for key in changed]

    async def reload_if_possible(self) -> None:
        with contextlib.suppress(ApiError):  # the watcher tries again if the file has changed
            await self.reload()

    async def reload(self) -> list[str]:
        """Returns what changed. A rejected file can only take keys away, and fills `problems`."""
        async with self._turn:
            content, sources = None, Sources()
            try:
                content = await on_own_thread(read_file, self.path)
                config = await on_own_thread(self._parsed, content, sources)
            except ConfigError as error:
                _refuse_if_short_of_descriptors(error)
                self._last_read = sources.files | {self.path: content}
                self._reject(error, await self._withdraw_keys(content))
                return []
            return await self._put_in_force(sources.files | {self.path: content}, config)

    async def edit(self, change: Change, by_hand: str) -> list[str]:
        """Edit the file, which stays the only configuration, and apply it. Raises ApiError."""
        async with self._turn:
            try:
                files, config = await asyncio.to_thread(self._edited, change)
            except ConfigError as error:
                _refuse_if_short_of_descriptors(error)
                message = f"fix the file first: {self._fleet.secrets.hide(str(error))}"
                raise ApiError(409, "config_invalid", message) from None
            except (NotEditable, OSError) as error:
                reason = error.strerror if isinstance(error, OSError) else error
                message = f"{self.path} was not changed: {reason}. Set {by_hand} yourself"
                raise ApiError(409, "config_read_only", message) from None
            return await self._put_in_force(files, config)

    def _parsed(self, content: bytes, sources: Sources) -> Config:
        try:
            config = parse_config(content, str(self.path), sources)
            tls_context(config, str(self.path))  # or the next start would fail
        except ConfigError:
            raise
        except Exception as error:  # or the same file would be tried again and again
            _refuse_if_short_of_descriptors(error)
            logger.exception("reading %s met a fault in Turnout", self.path)
            problem = Problem("Turnout failed to read it; its log has the details")
            raise ConfigError(str(self.path), [problem]) from error
        return config

    def _edited(self, change: Change) -> tuple[Contents, Config]:
        sources, config = Sources(), self._accepted

        def edit(content: bytes) -> bytes:
            nonlocal config
            content, config = change(content, self._parsed(content, sources))
            return content

        content = change_file(self.path, edit)
        return sources.files | {self.path: content}, config

    async def _put_in_force(self, files: Contents, config: Config) -> list[str]:
        before, served = self._discovery.file, list(self._fleet.catalog.names)
        changes = [
            f"{change} (this needs a restart)" if change.startswith(_NEEDS_RESTART) else change
            for change in await asyncio.to_thread(describe_changes, before, config)
        ]
        await self._discovery.put_in_force(config)
        self._last_read, self._accepted = files, config
        self._record([])
        logger.info("reloaded %s: %s", self.path, "; ".join(changes) or "nothing changed")
        await self._warn_of_vanished(served)
        return changes

    async def _warn_of_vanished(self, served: list[str]) -> None:
        fleet, self.warnings = self._fleet, []
        if not all(map(fleet.catalog.find, served)):
            await fleet.wait_for_first_probes(_PATIENCE_WITH_NEW_BACKENDS)  # which may list them
            vanished = [name for name in served if not fleet.catalog.find(name)]
            self.warnings = list(about_vanished(vanished, fleet.catalog))
        for warning in self.warnings:
            logger.warning("%s", warning)

    async def _withdraw_keys(self, rejected: bytes | None) -> list[str]:
        """Returns a line for each caller that has lost one."""
        accepted, in_force = self._accepted, self._discovery.file
        config = (
            await asyncio.to_thread(without_deleted_keys, accepted, rejected or b"") or in_force
        )
        if config != in_force:
            await self._discovery.put_in_force(config)
        losers = [f"client {n}" for n, c in config.clients.items() if c != accepted.clients[n]]
        losers += ["the viewer"] * (config.viewer_key != accepted.viewer_key)
        return [f"a key of {each} is gone from the file, so it no longer works" for each in losers]

    def _reject(self, error: ConfigError, withdrawn: list[str]) -> None:
        cards = [card for _, card in self._fleet.gpus.cards()]
        lines = [self._fleet.secrets.hide(line) for line in error.lines]
        self._record(lines + (list_cards(cards) if names_an_index(error) else []) + withdrawn)
        for line in self.problems:
            logger.error("%s", line)
        logger.error("%s was not applied; the previous config keeps serving", self.path)

    def _record(self, problems: list[str]) -> None:
        self.problems = problems
        self._metrics.config_reloads.labels("rejected" if problems else "ok").inc()


def _refuse_if_short_of_descriptors(error: Exception) -> None:
    """That says nothing about the file."""
    if is_shortage(error):
        raise ApiError(503, "out_of_descriptors", SHORTAGE, retry_after=1) from None
