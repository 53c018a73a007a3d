"""Pulling for a running Turnout. A process does the work, so that it can be ended at any moment."""

import asyncio
import sys
from collections.abc import AsyncGenerator

from pydantic import TypeAdapter

from proxy.config.schema import Config
from proxy.config.values import file_path
from proxy.core.tasks import wait_at_most
from proxy.core.threads import on_own_thread
from proxy.fleet.fleet import Fleet
from proxy.fleet.folder_backends import FolderBackend
from proxy.fleet.folder_cards import FolderCards
from proxy.gpus.monitor import GpuMonitor
from proxy.modelfiles.hub_names import HubName
from proxy.pulling.job import Progress, PullError, PullJob, folder_among

SECONDS_UNTIL_SERVED = 60.0  # A large folder is looked at only every half minute.
_POLL = 0.1


def job_for(name: HubName, config: Config, gpus: GpuMonitor, folder: str | None) -> PullJob:
    place_on = config.folders[0].place_on if config.folders else None
    cards = FolderCards.of(place_on, config, [card for _, card in gpus.cards()])
    return PullJob(name, cards.room(), folder)


def served_folders(config: Config) -> list[str]:
    return [str(file_path(each.path).absolute()) for each in config.folders if each.enabled]


async def pull_for(fleet: Fleet, name: HubName) -> AsyncGenerator[Progress]:
    """It ends when the model is served, and raises PullError."""
    if not (served := served_folders(fleet.config)):
        raise PullError(
            "this Turnout serves no folder, so it could not run the model. Add `folders: ~/models` "
            "to its config file"
        )
    job = job_for(name, fleet.config, fleet.gpus, await on_own_thread(folder_among, served))
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "proxy.pulling.pull", TypeAdapter(PullJob).dump_json(job)),
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
    )
    assert process.stdout is not None
    adapter = TypeAdapter(Progress)
    path = None
    try:
        async for line in process.stdout:
            progress = adapter.validate_json(line)
            if progress.error:
                raise PullError(progress.error)
            if not (path := progress.path):
                yield progress
        await process.wait()
    finally:
        if process.returncode is None:
            process.kill()
    if not path:
        raise PullError("the download was ended; Turnout's log may say why. Pull again to go on")
    await wait_at_most(SECONDS_UNTIL_SERVED, _until_served(fleet, path))
    if not (model := _name_of(fleet, path)):
        raise PullError(f"{path} was downloaded, but is not served; `turnout status` says why")
    yield Progress(f"It is served as {model}.")


async def _until_served(fleet: Fleet, path: str) -> None:
    while not _name_of(fleet, path):
        await asyncio.sleep(_POLL)


def _name_of(fleet: Fleet, path: str) -> str | None:
    backends = fleet.config.backends.items()
    own = (n for n, each in backends if isinstance(each, FolderBackend) and each.model.path == path)
    return next(own, None)
