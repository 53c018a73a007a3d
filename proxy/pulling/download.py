"""Bringing a repository's files to the disk, so that a kill loses nothing."""

import hashlib
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from huggingface_hub import constants, hf_hub_download
from huggingface_hub.file_download import repo_folder_name

from proxy.config.values import format_size
from proxy.modelfiles.folders import hub_cache
from proxy.pulling.hub import HubFile, Repository
from proxy.pulling.job import Progress, PullError, Report

_SHA256_LENGTH = 64
_SPARE = 100 << 20


class _Watched(FileIO):
    on_write: Callable[[int], None]

    def write(self, data: Any) -> int:
        rest = memoryview(data)
        while rest:  # A full disk takes only a part, and refuses the next write.
            rest = rest[super().write(rest) :]
        self.on_write(self.tell())
        return len(data)


@dataclass(frozen=True)
class Download:
    """One file, on its way to the hub's cache or to a plain folder."""

    repository: Repository
    file: HubFile
    folder: str | None

    @property
    def _whole(self) -> Path:
        if self.folder:
            return Path(self.folder, self.repository.name, self.file.path)
        return self._blob

    @property
    def _blob(self) -> Path:
        return _in_the_cache(self.repository) / "blobs" / self.file.etag

    @property
    def _part(self) -> Path:
        return self._whole.with_name(f"{'.' * bool(self.folder)}{self.file.etag}.incomplete")

    @property
    def missing_bytes(self) -> int:
        if _size_of(self._whole) == self.file.size:
            return 0
        return max(self.file.size - _size_of(self._part), 0)

    def run(self, report: Report) -> Path:
        """Returns where the file is."""
        self._whole.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self._part.with_suffix(".lock") if self.folder else self._lock_of_the_hub())
        try:
            lock.acquire(blocking=False)
        except Timeout:
            report(Progress(f"Waiting for another download of {self.file.path}."))
            lock.acquire()
        try:
            # A file of over 50 GB is left to the library, so it cannot be resumed.
            if self.file.size <= constants.MAX_HTTP_DOWNLOAD_SIZE and not self._is_there():
                self._fetch(report)
        finally:
            lock.release()
        if self.folder and self._whole.exists():
            return self._whole
        # This links a blob into the cache. It also brings a file that is too large for plain HTTP.
        place = Path(self.folder, self.repository.name) if self.folder else None
        name, commit = self.repository.name, self.repository.commit
        return Path(
            hf_hub_download(
                name, self.file.path, revision=commit, cache_dir=hub_cache(), local_dir=place
            )
        )

    def _lock_of_the_hub(self) -> Path:
        return (
            hub_cache() / ".locks" / _in_the_cache(self.repository).name / f"{self.file.etag}.lock"
        )

    def _is_there(self) -> bool:
        """A blob is named after its content, but a folder may hold an older revision."""
        is_whole = _size_of(self._whole) == self.file.size
        return is_whole and (not self.folder or self._is_intact(self._whole))

    def _fetch(self, report: Report) -> None:
        file = self.file
        if self.folder and _size_of(self._blob) == file.size:
            report(Progress(f"Copying {file.path} from the hub's cache."))
            shutil.copyfile(self._blob, self._part)
        with _Watched(self._part, "a") as part:
            part.on_write = lambda done: report(
                Progress(file.path, f"sha256:{file.etag}", file.size, done)
            )
            part.on_write(part.tell())
            if part.tell() < file.size:
                self.repository.fetch_the_rest(file, part)
        if not self._is_intact(self._part):
            self._part.unlink()
            raise PullError(f"{file.path} arrived damaged, and was deleted. Pull it again")
        if self.folder and self._whole.exists():
            older = self._whole.replace(f"{self._whole}.old")
            report(Progress(f"The file that was there differs, and is kept as {older}"))
        self._part.replace(self._whole)

    def _is_intact(self, path: Path) -> bool:
        if len(self.file.etag) != _SHA256_LENGTH:
            return _size_of(path) == self.file.size
        with path.open("rb") as content:
            return hashlib.file_digest(content, "sha256").hexdigest() == self.file.etag


def _in_the_cache(repository: Repository) -> Path:
    return hub_cache() / repo_folder_name(repo_id=repository.name, repo_type="model")


def note_the_revision(repository: Repository) -> None:
    """Of several revisions in the cache, every tool takes the one that this file names."""
    (refs := _in_the_cache(repository) / "refs").mkdir(exist_ok=True)
    (refs / "main").write_text(repository.commit)


def _size_of(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def check_the_disk(downloads: list[Download], folder: str | None) -> None:
    place = Path(folder) if folder else hub_cache()
    needed = sum(each.missing_bytes for each in downloads)
    free = shutil.disk_usage(next(filter(Path.exists, (place, *place.parents)))).free
    if needed and needed + _SPARE > free:
        elsewhere = "serve a folder on another disk" if folder else "set HF_HOME to another disk"
        raise PullError(
            f"this takes {format_size(needed)}, but {place} has only {format_size(free)} free. "
            f"Make room, name a smaller quantisation, or {elsewhere}"
        )
