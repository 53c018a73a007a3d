"""The admin key that Turnout makes for a config that has keys, but no `admin_key`.

There is one for each user, so that the commands find it from any folder.
"""

import contextlib
from pathlib import Path

from proxy.config.keys import new_key
from proxy.state.folder import StateFolder, usual_root

_FILE = "admin.key"


def path() -> Path:
    return usual_root() / _FILE


def saved() -> str | None:
    with contextlib.suppress(OSError):
        return path().read_text(errors="replace").strip() or None
    return None


def saved_or_made() -> str:
    """Returns the admin key. One that cannot be saved lasts for this run."""
    if key := saved():
        return key
    key = new_key()
    with contextlib.suppress(OSError):
        StateFolder(usual_root()).write(_FILE, f"{key}\n".encode())
    return saved() or key
