"""Keeps the config in force in step with its folders, the names that it follows, and the clock."""

import asyncio
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from typing import NamedTuple

from proxy.config.schema import Config
from proxy.core.log import logger
from proxy.core.tasks import spawn
from proxy.core.threads import on_own_thread
from proxy.fleet.dns_backends import Addresses, followed_names, look_up, with_address_backends
from proxy.fleet.fleet import Fleet
from proxy.fleet.folder_backends import with_folder_backends
from proxy.gpus.monitor import GpuMonitor
from proxy.modelfiles.headers import Header, Unusable
from proxy.modelfiles.names import Named
from proxy.modelfiles.survey import Survey, Surveyor
from proxy.reload.config_warnings import about_keys, about_starts, about_the_cluster

_CARDS_TIMEOUT = 3.0
_DNS_TIMEOUT = 2.0
_REST_AFTER_A_SCAN = 20
_LONGEST_REST = 30.0  # The rest after a scan is a multiple of its length, up to this many seconds.
# A config waits this long for the disk at the start, if it names other files, and if it does not.
_FIRST_SURVEY = 15.0
_NEW_SURVEY = 5.0
_SAME_SURVEY = 0.5
_STALLED_SECONDS = 15.0
_STALLED = (
    "the models' files are slow to answer, or do not answer at all, so Turnout goes by what it "
    "last saw of them. Check the disks and mounts that they are on"
)


class ResolvedConfig(NamedTuple):
    config: Config
    survey: Survey
    warnings: list[str]
    is_stalled: bool = False


def survey_of(file: Config, surveyor: Surveyor) -> Survey:
    """It reads all that is needed from the disk, and may block there for ever."""
    survey = surveyor.survey(file)
    return replace(survey, warnings=[*survey.warnings, *about_starts(file, survey)])


def resolve_config(
    file: Config, survey: Survey, gpus: GpuMonitor, addresses: Addresses
) -> ResolvedConfig:
    """It reads nothing, but takes long for many models."""
    cards = [card for _, card in gpus.cards()]
    config = with_folder_backends(
        with_address_backends(file, addresses), survey, cards, datetime.now(UTC)
    )
    return ResolvedConfig(
        config, survey, [*survey.warnings, *about_the_cluster(file), *about_keys(file)]
    )


def _files_named_by(file: Config) -> object:
    folders = [(each.path, each.exclude) for each in file.folders]
    commands = (each.command or each.args for each in file.backends.values())
    return folders, list(filter(None, commands))


class _Scan(NamedTuple):
    """A survey that is under way, or was the latest."""

    files: object
    began: float
    task: asyncio.Task[None]


class EffectiveConfig:
    """Owns the config file's meaning at this moment, and hands each new one to `apply`.

    The disk is surveyed apart from that. While a survey hangs, the one before it stands.
    """

    def __init__(
        self, fleet: Fleet, apply: Callable[[Config, Mapping[str, Header | Unusable]], None]
    ) -> None:
        self._fleet = fleet
        self._apply = apply
        self.surveyor = Surveyor()
        self._turn = asyncio.Lock()
        self.file = Config()  # This is the config as it was saved.
        self.latest = ResolvedConfig(self.file, Survey(), [])
        self._survey = Survey()
        self._scan: _Scan | None = None
        self._rest = 0.0
        self._addresses: dict[str, tuple[str, ...]] = {}
        self._lookups: dict[str, asyncio.Task[None]] = {}
        self._failing: set[str] = set()  # These host names could not be looked up.

    async def begin(self, file: Config, model_names: Mapping[str, Named]) -> None:
        self.surveyor = Surveyor(model_names)
        self._fleet.gpus.configure(file.cards(), file.poll)
        if file.folders or any(each.command and each.cards for each in file.backends.values()):
            await asyncio.to_thread(self._fleet.gpus.wait_for_first_readings, _CARDS_TIMEOUT)
        await self.put_in_force(file)

    async def put_in_force(self, file: Config) -> None:
        async with self._turn:
            if lookups := self._look_up(followed_names(file) - self._addresses.keys()):
                await asyncio.wait(lookups, timeout=_DNS_TIMEOUT)
            await self._survey_for_a_new(file)
            resolved = await asyncio.to_thread(self._resolve, file)
            self.file = file
            self._take(resolved)

    async def _survey_for_a_new(self, file: Config) -> None:
        scan = self._scan
        timeout = _FIRST_SURVEY
        if scan and scan.files != _files_named_by(file):
            timeout = _NEW_SURVEY
        elif scan and not scan.task.done() and time.monotonic() - scan.began > _SAME_SURVEY:
            return  # Another would only wait for the same disk.
        elif scan:
            timeout = _SAME_SURVEY
        await asyncio.wait([self._begin_scan(file)], timeout=timeout)

    def _begin_scan(self, file: Config) -> asyncio.Task[None]:
        def timed_survey() -> tuple[Survey, float]:
            return survey_of(file, self.surveyor), time.thread_time()

        async def scan() -> None:
            self._survey, seconds = await on_own_thread(timed_survey)
            self._rest = min(_REST_AFTER_A_SCAN * seconds, _LONGEST_REST)

        if self._scan:
            self._scan.task.cancel()
        task = spawn("reading the models' files", scan())
        self._scan = _Scan(_files_named_by(file), time.monotonic(), task)
        return task

    async def watch(self) -> None:
        try:
            while True:
                await asyncio.sleep(self.file.poll)
                await self._look_for_changes()
        finally:
            if self._scan:
                self._scan.task.cancel()

    async def _look_for_changes(self) -> None:
        if lookups := self._look_up(names := followed_names(self.file)):
            await asyncio.wait(lookups, timeout=_DNS_TIMEOUT)
        scan = self._scan
        has_files = bool(self.file.folders or self._survey.headers)
        is_due = scan and scan.task.done() and time.monotonic() - scan.began >= self._rest
        if has_files and is_due and not self._turn.locked():
            await asyncio.wait([self._begin_scan(self.file)], timeout=_SAME_SURVEY)
        async with self._turn:
            is_timed = any(each.disabled_until for each in self.latest.config.switchables())
            is_stale = self._survey is not self.latest.survey
            if is_timed or names or is_stale or self._is_stalled != self.latest.is_stalled:
                resolved = await asyncio.to_thread(self._resolve, self.file)
                if await asyncio.to_thread(resolved.__ne__, self.latest):
                    _announce_returns(self.latest.config, resolved.config)
                    self._take(resolved)
                else:
                    self.latest = self.latest._replace(survey=resolved.survey)

    @property
    def _is_stalled(self) -> bool:
        scan = self._scan
        is_running = scan is not None and not scan.task.done()
        return bool(scan and is_running and time.monotonic() - scan.began >= _STALLED_SECONDS)

    def _resolve(self, file: Config) -> ResolvedConfig:
        resolved = resolve_config(file, self._survey, self._fleet.gpus, self._addresses)
        if self._is_stalled:
            return resolved._replace(warnings=[*resolved.warnings, _STALLED], is_stalled=True)
        return resolved

    def _look_up(self, names: set[str]) -> list[asyncio.Task[None]]:
        """One that hangs is not asked again meanwhile."""
        for name in names - self._lookups.keys():
            self._lookups[name] = spawn(f"looking up {name}", self._follow(name))
        return [self._lookups[name] for name in names]

    async def _follow(self, name: str) -> None:
        try:
            found = await look_up(name)
        except OSError as error:
            if name not in self._failing:
                kept = ", so its last addresses are kept" * (name in self._addresses)
                logger.warning("the name %s cannot be looked up (%s)%s", name, error.strerror, kept)
            self._failing.add(name)
        else:
            if found != self._addresses.get(name):
                logger.info("the name %s stands for %s", name, ", ".join(found))
            self._addresses[name] = found
            self._failing.discard(name)
        finally:
            del self._lookups[name]

    def _take(self, resolved: ResolvedConfig) -> None:
        before = self.latest
        self.latest = resolved
        self._apply(resolved.config, resolved.survey.headers)
        for folder, models in resolved.survey.models.items():
            known = before.survey.models.get(folder, {})
            for verb, names in (
                ("has", models.keys() - known),
                ("no longer has", known.keys() - models),
            ):
                if names:
                    logger.info("the folder %s %s %s", folder, verb, ", ".join(sorted(names)))
        for warning in (each for each in resolved.warnings if each not in before.warnings):
            logger.warning("%s", self._fleet.secrets.hide(warning))


def _announce_returns(before: Config, after: Config) -> None:
    for then, now in ((before.gpus, after.gpus), (before.backends, after.backends)):
        for name in then.keys() & now.keys():
            if now[name].enabled and not then[name].enabled:
                logger.info("%s is back in service, since its `disabled_until` has passed", name)
