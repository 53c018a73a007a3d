"""How to point each agent at one model, for the page. It holds no real key."""

import shlex
from pathlib import Path

from proxy.agents import AGENTS, KEY_VARIABLE, Connection, shell_lines
from proxy.config.capabilities import Capability
from proxy.core.jsonio import Json
from proxy.fleet.catalog import Model


def agent_settings(model: Model, url: str, *, needs_a_key: bool) -> Json:
    key = "KEY" if needs_a_key else "none"
    to = Connection(url, key, model.name, model.cap, Capability.VISION in model.usable)
    with_key = f"{KEY_VARIABLE}={key} " * needs_a_key
    agents = [
        {
            "name": name,
            "title": agent.title,
            "least_window": agent.least_window,
            "launch": with_key
            + shlex.join(("turnout", "launch", name, "--url", url, "--model", model.name)),
            "settings": "\n".join(
                shell_lines(name, key, agent.settings(to, Path(f"turnout-{name}")), ())
            ),
        }
        for name, agent in AGENTS.items()
    ]
    return {"window": model.cap, "agents": agents}
