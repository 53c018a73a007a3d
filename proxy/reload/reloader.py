"""Putting a saved config file into force, or saying why not."""

import asyncio
import contextlib
from collections.abc import Callable

from proxy.config.atomic_save import change_file
from proxy.config.loader import Startup, parse_config, read_file
from proxy.config.problems import ConfigError, Problem
from proxy.config.schema import Config
from proxy.config.sources import Contents, Sources
from proxy.config.text_edits import NotEditable
from proxy.config.tls import tls_context
from proxy.core.descriptors import SHORTAGE, is_shortage
from proxy.core.errors import ApiError
from proxy.core.log import logger
from proxy.core.tasks import spawn
from proxy.core.threads import on_own_thread
from proxy.fleet.fleet import Fleet
from proxy.gpus.listing import list_cards, names_an_index
from proxy.reload.changes import NEEDS_RESTART, describe_changes
from proxy.reload.config_warnings import about_vanished
from proxy.reload.effective_config import EffectiveConfig
from proxy.reload.file_watch import saves
from proxy.reload.revoked_keys import without_deleted_keys
from proxy.telemetry.metrics import Metrics

_NEW_BACKENDS_TIMEOUT = 1.0

# It changes the file's content, and the config that this means.
Change = Callable[[bytes, Config], tuple[bytes, Config]]


class Reloader:
    """Owns the file as it was last read.

    Each version is read, and its keys apply at once. The rest applies in a second turn, since it
    may have to wait for a name or a disk.
    """

    def __init__(
        self,
        startup: Startup,
        fleet: Fleet,
        metrics: Metrics,
        effective: EffectiveConfig,
        apply_keys: Callable[[Config], None],
    ) -> None:
        assert startup.path is not None
        self.path = startup.path
        self.problems: list[str] = []  # These are the saved file's problems, while it is rejected.
        self.warnings: list[str] = []  # about the latest change
        self._fleet = fleet
        self._metrics = metrics
        self._effective = effective
        self._apply_keys = apply_keys
        self._started_with = self._accepted = startup.config
        # This is the accepted config, less any keys that a rejected file has lost.
        self._latest = startup.config
        self._last_read = startup.files
        self._reading = asyncio.Lock()
        self._applying = asyncio.Lock()
        metrics.config_valid.set_function(lambda: not self.problems)

    async def watch(self) -> None:
        async for _ in saves(self.path, lambda: self._last_read):
            # Otherwise the change may be a toggle that is being written.
            if not self._reading.locked():
                spawn("reloading", self.reload_if_possible())

    def awaiting_restart(self) -> list[str]:
        now = self._fleet.config
        then = self._started_with
        changed = (key for key in NEEDS_RESTART if getattr(now, key) != getattr(then, key))
        return [f"`{key}` has changed in the file, which needs a restart" for key in changed]

    async def reload_if_possible(self) -> None:
        with contextlib.suppress(ApiError):  # The watcher tries again if the file has changed.
            await self.reload()

    async def reload(self) -> list[str]:
        """Returns what changed. A rejected file can only take keys away, and fills `problems`."""
        rejection: ConfigError | None = None
        async with self._reading:
            content = None
            sources = Sources()
            try:
                content = await on_own_thread(read_file, self.path)
                config = await on_own_thread(self._parsed, content, sources)
            except ConfigError as error:
                _refuse_if_short_of_descriptors(error)
                left = await asyncio.to_thread(without_deleted_keys, self._accepted, content or b"")
                rejection = error
                config = left or self._latest
            else:
                self._accepted = config
            self._take(sources.files | {self.path: content}, config)
        if rejection is None:
            return await self._put_in_force(config)
        await self._reject(rejection, config)
        return []

    async def edit(self, change: Change, by_hand: str) -> list[str]:
        """Edit the file, which stays the only configuration, and apply it. Raises ApiError."""
        async with self._reading:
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
            self._accepted = config
            self._take(files, config)
        return await self._put_in_force(config)

    def _take(self, files: Contents, config: Config) -> None:
        self._last_read = files
        self._latest = config
        self._apply_keys(config)

    def _parsed(self, content: bytes, sources: Sources) -> Config:
        try:
            config = parse_config(content, str(self.path), sources)
            # A bad certificate must be refused now, or the next start would fail.
            tls_context(config, str(self.path))
        except ConfigError:
            raise
        except Exception as error:  # Otherwise the same file would be tried again and again.
            _refuse_if_short_of_descriptors(error)
            logger.exception("reading %s met a fault in Turnout", self.path)
            problem = Problem("Turnout failed to read it; its log has the details")
            raise ConfigError(str(self.path), [problem]) from error
        return config

    def _edited(self, change: Change) -> tuple[Contents, Config]:
        sources = Sources()
        config = self._accepted

        def edit(content: bytes) -> bytes:
            nonlocal config
            content, config = change(content, self._parsed(content, sources))
            return content

        content = change_file(self.path, edit)
        return sources.files | {self.path: content}, config

    async def _put_in_force(self, config: Config) -> list[str]:
        async with self._applying:
            before = self._effective.file
            served = list(self._fleet.catalog.names)
            changes = await asyncio.to_thread(describe_changes, before, config)
            await self._effective.put_in_force(config)
            self._record([])
            logger.info("reloaded %s: %s", self.path, "; ".join(changes) or "nothing changed")
            await self._warn_of_vanished(served)
        return changes

    async def _warn_of_vanished(self, served: list[str]) -> None:
        fleet = self._fleet
        self.warnings = []
        if not all(map(fleet.catalog.find, served)):
            # The new backends may list the names that are missing.
            await fleet.wait_for_first_probes(_NEW_BACKENDS_TIMEOUT)
            vanished = [name for name in served if not fleet.catalog.find(name)]
            self.warnings = list(about_vanished(vanished, fleet.catalog))
        for warning in self.warnings:
            logger.warning("%s", warning)

    async def _reject(self, error: ConfigError, config: Config) -> None:
        """`config` is the accepted one, without the keys that the rejected file has lost."""
        accepted = self._accepted
        losers = [f"client {n}" for n, c in config.clients.items() if c != accepted.clients[n]]
        losers += ["the viewer"] * (config.viewer_key != accepted.viewer_key)
        withdrawn = [f"a key of {n} is gone from the file, so it no longer works" for n in losers]
        async with self._applying:
            if config != self._effective.file:
                await self._effective.put_in_force(config)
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
    """A shortage of descriptors says nothing about the file."""
    if is_shortage(error):
        raise ApiError(503, "out_of_descriptors", SHORTAGE, retry_after=1) from None
