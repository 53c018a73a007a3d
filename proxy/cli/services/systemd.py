"""A unit of the user's own systemd."""

import contextlib
import getpass
import os
import re
from pathlib import Path

import platformdirs

from proxy.cli.common import CommandError
from proxy.cli.services.manager import MARK, Service, tell, write_privately

_UNIT = "turnout.service"
_LINGERING = "# Lingering was switched on for this unit, and goes with it."


def _quoted(text: str) -> str:
    escaped = re.sub(r"""[\\"\x00-\x1f\x7f]""", lambda found: f"\\x{ord(found[0]):02x}", text)
    return f'"{escaped.replace("%", "%%")}"'


def _unit(service: Service, *, owns_lingering: bool) -> str:
    program, *arguments = service.command
    words = [program, *(each.replace("$", "$$") for each in arguments)]
    lines = [
        f"# This file was written by `{MARK}`, and the next one replaces it.",
        *[_LINGERING] * owns_lingering,
        "[Unit]",
        "Description=Turnout, one URL in front of local model servers",
        "",
        "[Service]",
        "Type=exec",
        # The slash keeps a space or a backslash at the end of the name.
        f"WorkingDirectory={str(service.folder).replace('%', '%%')}/",
        *(f"Environment={_quoted(f'{name}={each}')}" for name, each in service.variables.items()),
        f"ExecStart={' '.join(map(_quoted, words))}",
        "ExecReload=kill -HUP $MAINPID",
        "Restart=on-failure",
        "RestartSec=5",
        "KillMode=mixed",
        f"TimeoutStopSec={service.seconds_to_stop}",
        "OOMPolicy=continue",
        "",
        "[Install]",
        "WantedBy=default.target",
    ]
    return "\n".join(lines) + "\n"


class Systemd:
    log = "journalctl --user -u turnout"

    @property
    def file(self) -> Path:
        return platformdirs.user_config_path("systemd") / "user" / _UNIT

    @property
    def _owns_lingering(self) -> bool:
        return self.file.exists() and _LINGERING.encode() in self.file.read_bytes()

    def install(self, service: Service) -> str:
        try:
            tell("systemctl", "--user", "daemon-reload")
        except CommandError as error:
            fix = "It needs systemd, and a login of this user's own, not one through su"
            raise CommandError(f"{error.message}. {fix}") from None
        user = getpass.getuser()
        owns_lingering = self._owns_lingering
        when = "at boot"
        try:  # Without lingering, a user's units run only while that user is logged in.
            if "yes" not in tell("loginctl", "show-user", user, "--property=Linger"):
                tell("loginctl", "enable-linger", user)
                owns_lingering = True
        except CommandError:
            when = f"when you log in. To start it at boot, run: sudo loginctl enable-linger {user}"
        write_privately(self.file, os.fsencode(_unit(service, owns_lingering=owns_lingering)))
        for words in (("daemon-reload",), ("enable", _UNIT), ("restart", _UNIT)):
            tell("systemctl", "--user", *words)
        return when

    def uninstall(self) -> None:
        owned_lingering = self._owns_lingering
        tell("systemctl", "--user", "disable", "--now", _UNIT)
        self.file.unlink()
        tell("systemctl", "--user", "daemon-reload")
        if owned_lingering:
            with contextlib.suppress(CommandError):
                tell("loginctl", "disable-linger", getpass.getuser())
