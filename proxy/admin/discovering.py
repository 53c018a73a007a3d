"""Keeps the config in force in step with its folders, the names that it follows, and the clock."""

import asyncio
import time
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import NamedTuple

from proxy.admin.advice import about_keys, about_starts, about_the_cluster
from proxy.config.schema import Config
from proxy.core.log import logger
from proxy.core.tasks import spawn
from proxy.fleet.fleet import Fleet
from proxy.fleet.lineup import line_up
from proxy.fleet.replicas import Addresses, followed_names, look_up, with_replicas
from proxy.gpus.monitor import GpuMonitor
from proxy.modelfiles.headers import Header, Unusable
from proxy.modelfiles.survey import Survey, Surveyor

_PATIENCE_WITH_CARDS, _PATIENCE_WITH_NAMES = 3.0, 2.0
_REST_AFTER_A_LOOK, _LONGEST_REST = 20, 30.0  # times its length; and seconds


class Look(NamedTuple):
    config: Config
    survey: Survey
    warnings: list[str]


def look_at(file: Config, surveyor: Surveyor, gpus: GpuMonitor, addresses: Addresses) -> Look:
    """It blocks."""
    survey, cards = surveyor.survey(file), [card for _, card in gpus.cards()]
    config = line_up(with_replicas(file, addresses), survey, cards, datetime.now(UTC))
    advice = (*about_starts(file, survey), *about_the_cluster(file), *about_keys(file))
    return Look(config, survey, [*survey.warnings, *advice])


class Discovery:
    def __init__(
        self, fleet: Fleet, apply: Callable[[Config, Mapping[str, Header | Unusable]], None]
    ) -> None:
        self._fleet = fleet
        self._apply = apply
        self.surveyor = Surveyor()
        self._turn = asyncio.Lock()
        self.file = Config()  # as it was saved
        self.latest = Look(self.file, Survey(), [])
        self._addresses: dict[str, tuple[str, ...]] = {}
        self._lookups: dict[str, asyncio.Task[None]] = {}
        self._failing: set[str] = set()  # names

    async def begin(self, file: Config) -> None:
        self._fleet.gpus.configure(file.cards(), file.poll)
        if file.folders or any(each.command and each.cards for each in file.backends.values()):
            await asyncio.to_thread(self._fleet.gpus.wait_for_first_readings, _PATIENCE_WITH_CARDS)
        await self.put_in_force(file)

    async def put_in_force(self, file: Config) -> None:
        async with self._turn:
            if lookups := self._look_up(followed_names(file) - self._addresses.keys()):
                await asyncio.wait(lookups, timeout=_PATIENCE_WITH_NAMES)
            look = await asyncio.to_thread(self._look_at, file)
            self.file = file
            self._take(look)

    async def watch(self) -> None:
        rest = 0.0
        while True:
            await asyncio.sleep(max(self.file.poll, min(rest, _LONGEST_REST)))
            if lookups := self._look_up(names := followed_names(self.file)):
                await asyncio.wait(lookups, timeout=_PATIENCE_WITH_NAMES)
            async with self._turn:
                file, began = self.file, time.process_time()
                is_timed = any(each.disabled_until for each in self.latest.config.switchables())
                if file.folders or is_timed or names or self.latest.survey.headers:
                    if look := await asyncio.to_thread(self._look_for_changes):
                        _announce_returns(self.latest.config, look.config)
                        self._take(look)
                    rest = _REST_AFTER_A_LOOK * (time.process_time() - began)

    def _look_for_changes(self) -> Look | None:
        return None if (look := self._look_at(self.file)) == self.latest else look

    def _look_at(self, file: Config) -> Look:
        return look_at(file, self.surveyor, self._fleet.gpus, self._addresses)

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

    def _take(self, look: Look) -> None:
        before, self.latest = self.latest, look
        self._apply(look.config, look.survey.headers)
        for folder, models in look.survey.models.items():
            known = before.survey.models.get(folder, {})
            for verb, names in (
                ("has", models.keys() - known),
                ("no longer has", known.keys() - models),
            ):
                if names:
                    logger.info("the folder %s %s %s", folder, verb, ", ".join(sorted(names)))
        for warning in (each for each in look.warnings if each not in before.warnings):
            logger.warning("%s", self._fleet.secrets.hide(warning))


def _announce_returns(before: Config, after: Config) -> None:
    for then, now in ((before.gpus, after.gpus), (before.backends, after.backends)):
        for name in then.keys() & now.keys():
            if now[name].enabled and not then[name].enabled:
                logger.info("%s is back in service, since its `disabled_until` has passed", name)
