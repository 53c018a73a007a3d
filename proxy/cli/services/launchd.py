"""An agent of the user's own launchd."""

import contextlib
import os
import plistlib
from pathlib import Path

from proxy.cli.common import CommandError
from proxy.cli.services.manager import MARK, Service, tell, write_privately

_LABEL = "local.turnout"


class Launchd:
    @property
    def file(self) -> Path:
        return Path.home() / "Library/LaunchAgents" / f"{_LABEL}.plist"

    @property
    def log(self) -> str:
        return str(Path.home() / "Library/Logs/turnout.log")

    def install(self, service: Service) -> str:
        self._stop()
        job = {
            "Label": _LABEL,
            "Comment": f"This file was written by `{MARK}`.",
            "ProgramArguments": service.command,
            "WorkingDirectory": str(service.folder),
            "EnvironmentVariables": service.variables,
            "RunAtLoad": True,
            "KeepAlive": {"SuccessfulExit": False},
            "ExitTimeOut": service.seconds_to_stop,
            "ProcessType": "Interactive",  # Otherwise it and its servers would be slowed down.
            **dict.fromkeys(("StandardOutPath", "StandardErrorPath"), self.log),
        }
        write_privately(Path(self.log), b"")
        write_privately(self.file, plistlib.dumps(job))
        tell("launchctl", "bootstrap", f"gui/{os.getuid()}", str(self.file))
        return "when you log in"

    def uninstall(self) -> None:
        self._stop()
        self.file.unlink()

    def _stop(self) -> None:
        with contextlib.suppress(CommandError):  # It may not be loaded.
            tell("launchctl", "bootout", f"gui/{os.getuid()}/{_LABEL}")
