"""A llama-server's slots, on disk while it is stopped. Whatever fails costs only the cache."""

import asyncio
import contextlib
import os
import tempfile
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from proxy.caching.recent_turns import MOST_TURNS, RecentTurns
from proxy.caching.turn import Turn
from proxy.core.log import logger
from proxy.core.threads import on_own_thread
from proxy.engines.failures import failure_from_response
from proxy.fleet.backend import Backend
from proxy.fleet.fleet import Fleet
from proxy.state.folder import StateFolder, digest
from proxy.state.stamps import stamp_of_files
from proxy.upstream.client import UpstreamError
from proxy.upstream.peer import BadAnswer

_FOLDER = "caches"
_FILES = "slot-*.bin"
_TIMEOUT = 60.0
_TIME_TO_FETCH = 5.0  # A prompt that takes longer is being read, so it was not in main memory.
_MOST_MISSES = 2
_SOON_READ = 1000  # To read so many tokens again costs too little to count as a miss.
_SAME_LENGTH = 4  # A slot holds a turn if their tokens differ by no more than this.


@dataclass
class SlotFiles:
    """Where one run of a server keeps its slots."""

    folder: Path
    is_kept: bool  # Otherwise the folder is there only so that the server starts.
    # It is the same only for the same model and settings, and is known once the server is up.
    label: str = ""

    def file(self, slot: int | str) -> Path:
        return self.folder / _FILES.replace("*", f"{slot}-{self.label}")

    def parked(self, age: int) -> Path:
        """This is for a conversation that was in main memory. The latest of those has age 1."""
        return self.file(f"parked{age}")


class SavedKvCaches:
    """Owns the `caches` folder. A started server calls it after a start and before a stop."""

    def __init__(self, state: StateFolder | None, fleet: Fleet, turns: RecentTurns) -> None:
        self._state = state
        self._turns = turns
        self._fleet = fleet
        self._unable: set[str] = set()  # the stamps of servers that said that they cannot save

    @cached_property
    def _scratch(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="turnout-")

    def close(self) -> None:
        if "_scratch" in vars(self):
            self._scratch.cleanup()

    async def files_for(self, backend: Backend) -> SlotFiles:
        reason = "`state` is off"
        if self._state:
            try:
                folder = await on_own_thread(self._state.folder, _FOLDER, digest(backend.name))
                return SlotFiles(folder, is_kept=True)
            except OSError as error:
                reason = f"{self._state.path} cannot be used ({error.strerror})"
        self._fleet.hints.give(f"the cache of backend {backend.name} is not kept, since {reason}")
        return SlotFiles(Path(self._scratch.name), is_kept=False)

    async def restore(self, backend: Backend, files: SlotFiles) -> bool:
        """False if the server may have been harmed. The files are gone then, so it is only once."""
        engine = backend.engine
        peer = backend.peer
        if not (files.is_kept and engine.saves_slots and backend.facts.slots):
            return True
        tokens = 0
        is_in_doubt = False
        async with self._guarded(backend, "restored"):
            settings, model = await engine.describe_slots(peer)
            model_stamp = await on_own_thread(stamp_of_files, model)
            files.label = digest(backend.lifecycle.measurements.stamp, settings, model_stamp)
            saved = await on_own_thread(set[Path], files.folder.glob(_FILES))
            is_in_doubt = True
            for file in filter(saved.__contains__, map(files.parked, range(MOST_TURNS, 0, -1))):
                tokens += await engine.restore_slot(peer, 0, file.name)
                await engine.park_slots(peer)
                await _erase_slots(backend)
            for slot in (n for n in range(backend.facts.slots) if files.file(n) in saved):
                tokens += await engine.restore_slot(peer, slot, files.file(slot).name)
            is_in_doubt = False
        if tokens:
            logger.info("restored %d cached tokens to backend %s", tokens, backend.name)
        try:
            await on_own_thread(_keep_newest, files.folder, _FILES, 0)
        except OSError:
            return True
        return not is_in_doubt

    async def save(self, backend: Backend, files: SlotFiles) -> None:
        limit = self._fleet.config.limits.cache_disk
        held: list[int] = []
        # Saving would wake one that has put itself to sleep, which has lost its cache anyway.
        is_loaded = all(model.loaded for model in backend.facts.models.values())
        if (
            not (files.label and limit and is_loaded)
            or backend.lifecycle.measurements.stamp in self._unable
        ):
            return
        async with self._guarded(backend, "saved"):
            for slot in range(backend.facts.slots or 0):
                held.append(await self._save_slot(backend, slot, files.file(slot)))
            parked = _not_in_slots(self._turns.on(backend), held)
            async for tokens in self._save_parked(backend, files, parked if any(held) else []):
                held.append(tokens)
        if any(held):
            logger.info("saved %d cached tokens of backend %s", sum(held), backend.name)

    async def _save_slot(self, backend: Backend, slot: int, file: Path, age: int = 0) -> int:
        """Returns how many tokens were kept."""
        limit = self._fleet.config.limits.cache_disk
        held = 0
        try:
            held = await backend.engine.save_slot(backend.peer, slot, file.name)
        finally:
            is_kept = await on_own_thread(_settle, file, held, limit, age)
        if held and not is_kept and not age:
            self._fleet.hints.give(
                f"a slot of backend {backend.name} is larger than `limits.cache_disk`, "
                "so it was not kept"
            )
        return held * is_kept

    async def _save_parked(
        self, backend: Backend, files: SlotFiles, turns: list[Turn]
    ) -> AsyncIterator[int]:
        """Only a slot can be saved, so each conversation in main memory is fetched into one."""
        misses = 0
        for age, turn in enumerate(turns, 1):
            await _erase_slots(backend)
            body = await asyncio.to_thread(turn.body)
            try:
                async with asyncio.timeout(_TIME_TO_FETCH):
                    reading = await turn.have_read(body, turn.read_ahead)
            except TimeoutError:
                return
            for slot in range(backend.facts.slots or 0):
                if tokens := await self._save_slot(backend, slot, files.parked(age), age):
                    break
            yield tokens
            misses += reading.read > max(reading.cached, _SOON_READ)
            if misses == _MOST_MISSES or not tokens:
                return

    @contextlib.asynccontextmanager
    async def _guarded(self, backend: Backend, done: str) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(_TIMEOUT):
                yield
            return
        except TimeoutError:
            reason = f"it took more than {_TIMEOUT:g} s"
        except BadAnswer as error:
            reason = failure_from_response(error.status, error.body).message
            if error.status == 501:  # Older builds answer so when they have a projector.
                self._unable.add(backend.lifecycle.measurements.stamp)
                reason += ". It is not asked again"
        except (UpstreamError, OSError) as error:
            reason = str(error)
        reason = self._fleet.secrets.hide(reason)
        logger.warning("the cache of backend %s was not %s: %s", backend.name, done, reason)


def _not_in_slots(turns: list[Turn], slots: list[int]) -> list[Turn]:
    """Each slot holds the latest turn that has about as many tokens."""
    left = list(turns)
    for tokens in slots:
        for turn in [each for each in left if abs(each.held_tokens - tokens) <= _SAME_LENGTH][:1]:
            left.remove(turn)
    return left


async def _erase_slots(backend: Backend) -> None:
    for slot in range(backend.facts.slots or 0):
        await backend.engine.erase_slot(backend.peer, slot)


def _settle(file: Path, tokens: int, limit: int, age: int) -> bool:
    """Returns whether the file stays. An older conversation's is dated back, so it goes first."""
    if not tokens:
        file.unlink(missing_ok=True)
        return False
    with contextlib.suppress(PermissionError):  # A container's root wrote it; the folder guards it.
        file.chmod(0o600)
        os.utime(file, (time.time() - age * _TIMEOUT,) * 2)
    _keep_newest(file.parents[1], f"*/{_FILES}", limit)
    return file.exists()


def _keep_newest(folder: Path, pattern: str, room: int) -> None:
    files = []
    for path in folder.glob(pattern):
        with contextlib.suppress(FileNotFoundError):  # Another server is being stopped too.
            facts = path.stat()
            files.append((facts.st_mtime_ns, max(facts.st_size, 1), path))
    for _, size, path in sorted(files, reverse=True):
        if size <= room:
            room -= size
        else:
            path.unlink(missing_ok=True)
