"""Which runs of Turnout are using a state folder. Each holds a lock until it ends."""

import contextlib
from pathlib import Path

from filelock import FileLock, Timeout

from proxy.state.folder import StateFolder

_FOLDER = "runs"
_NO_LOCKS = (OSError, NotImplementedError)


class RunLocks:
    """Every call blocks. Where the disk has no locks, this run takes itself to be alone."""

    def __init__(self, state: StateFolder, run: str) -> None:
        self._state = state
        self._path = state.path / _FOLDER / f"{run}.lock"
        self._lock = FileLock(self._path, mode=0o600, thread_local=False)

    @property
    def is_seen(self) -> bool:
        """Whether the others can tell that this one is alive."""
        return self._lock.is_locked

    def others(self) -> set[str] | None:
        """Returns the other runs that are alive, or None if that cannot be told now."""
        with contextlib.suppress(*_NO_LOCKS):
            if not (self.is_seen and self._path.exists()):
                self._lock.release(force=True)
                self._state.folder(_FOLDER)
                self._lock.acquire(blocking=False)
            paths = (path for path in self._path.parent.glob("*.lock") if path != self._path)
            return {path.stem for path in paths if _is_held(path)}
        return None

    def close(self) -> None:
        with contextlib.suppress(*_NO_LOCKS):
            self._path.unlink(missing_ok=True)
            self._lock.release(force=True)


def _is_held(path: Path) -> bool:
    try:
        with FileLock(path, mode=0o600).acquire(blocking=False):
            path.unlink(missing_ok=True)
    except Timeout:
        return True
    return False
