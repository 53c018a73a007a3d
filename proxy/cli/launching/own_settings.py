"""Turnout's settings for an agent, laid over those on this machine that they would replace."""

import json
import os
from dataclasses import replace
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from proxy.agents import AGENTS, Connection, Settings
from proxy.cli.common import CommandError
from proxy.config.section import merged
from proxy.core import jsonio
from proxy.core.jsonio import as_object

_OPENCODE = "OPENCODE_CONFIG_CONTENT"


def settings_for(name: str, to: Connection, folder: Path) -> Settings:
    settings = AGENTS[name].settings(to, folder)
    if name == "hermes":
        return _over_the_policy(settings, folder)
    if ours := settings.variables.get(_OPENCODE):
        earlier = jsonio.object_or_none(os.environ.get(_OPENCODE, "").encode()) or {}
        return replace(
            settings, variables={_OPENCODE: json.dumps(merged(earlier, json.loads(ours)))}
        )
    return settings


def _over_the_policy(settings: Settings, folder: Path) -> Settings:
    """Hermes reads only one managed folder, and an administrator may have set one up."""
    files = {}
    config = json.loads(settings.files[folder / "config.yaml"])
    policy = Path(os.environ.get("HERMES_MANAGED_DIR") or "/etc/hermes")
    try:
        if (file := policy / "config.yaml").exists():
            config = merged(as_object(YAML(typ="safe").load(file)), config)
        if (file := policy / ".env").exists():
            files[folder / ".env"] = file.read_text()
    except (OSError, ValueError, YAMLError) as error:
        raise CommandError(f"Hermes's managed settings in {policy} are unusable: {error}") from None
    files[folder / "config.yaml"] = json.dumps(config, indent=2, ensure_ascii=False, default=str)
    return replace(settings, files=files)
