"""Replacing a file's content while it stays the same file to its owner."""

import contextlib
import errno
import io
import os
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from proxy.config.loader import read_file
from proxy.config.text_edits import NotEditable


def change_file(path: Path, change: Callable[[bytes], bytes]) -> bytes:
    """Returns the new content. Raises ConfigError, NotEditable or OSError."""
    with _alone_with(path):
        edited = change(content := read_file(path))
        if read_file(path) != content:
            raise NotEditable("someone else saved it at the same moment")
        if edited != content:
            save(path, edited)
    return edited


@contextlib.contextmanager
def _alone_with(path: Path) -> Iterator[None]:
    """Locks out Turnout's other processes.

    The lock is on the folder, since a save replaces the file.
    """
    with contextlib.ExitStack() as held:
        if sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError):  # Not every file system has locks.
                held.callback(os.close, folder := os.open(path.resolve().parent, os.O_RDONLY))
                fcntl.flock(folder, fcntl.LOCK_EX)
        yield


def save(path: Path, content: bytes) -> None:
    """Atomically where a rename can keep the file's mode, owner and links.

    Raises OSError, and the file is then as it was.
    """
    path = path.resolve(strict=True)
    facts = path.stat()
    # A rename would get past the file's own mode, and so would root.
    if not facts.st_mode & 0o222 or not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, "it is read-only")
    if facts.st_nlink == 1:
        try:
            _replace(path, content, facts)
            return
        except OSError as error:
            # The folder may not be ours, or the file may be mounted by itself.
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EBUSY, errno.EROFS):
                raise
    _rewrite(path, content)


def _rewrite(path: Path, content: bytes) -> None:
    """The file grows first, so that a full disk is met before anything is overwritten."""
    with path.open("r+b", buffering=0) as file:
        old = file.readall()
        try:
            _write(file, content[len(old) :], at=len(old))
            _write(file, content[: len(old)], at=0)
            file.truncate(len(content))
        except OSError:
            file.truncate(len(old))
            if path.read_bytes() != old:
                _write(file, old, at=0)
            raise


def _write(file: io.FileIO, data: bytes, at: int) -> None:
    file.seek(at)
    while data:  # A write can take part of the data, and fail only at the next call.
        data = data[file.write(data) :]
    os.fsync(file.fileno())


def _replace(path: Path, content: bytes, facts: os.stat_result) -> None:
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    draft = Path(name)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        if (draft.stat().st_uid, draft.stat().st_gid) != (facts.st_uid, facts.st_gid):
            os.chown(draft, facts.st_uid, facts.st_gid)
        draft.chmod(stat.S_IMODE(facts.st_mode))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
