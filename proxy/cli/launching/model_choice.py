"""Which model an agent gets, asked as any client of Turnout would ask."""

from typing import NamedTuple

import click

from proxy.agents import Agent
from proxy.cli.common import CommandError
from proxy.cli.remote import RunningProxy
from proxy.core.jsonio import Json
from proxy.core.log import printable

_AGENTS_WANT = 64_000
_AWAY = ("down", "disabled", "missing")


class Chosen(NamedTuple):
    name: str
    window: int | None
    capabilities: list[str]


def described(client: RunningProxy, name: str) -> Chosen:
    shown = client.call("POST", "/api/show", body={"model": name})
    info = shown["model_info"]
    window = info.get(f"{info['general.architecture']}.context_length")
    if "completion" not in shown["capabilities"]:
        raise CommandError(printable(f"{name} cannot chat. `turnout models` lists the others"))
    return Chosen(info["general.basename"], window, shown["capabilities"])


def _standings(admin: RunningProxy) -> dict[str, tuple[bool, bool]]:
    """Tells whether each model can serve, and whether Turnout starts it. Only an admin knows."""
    try:
        status = admin.call("GET", "/admin/status")
    except CommandError:
        return {}
    started = {each["name"] for each in status["backends"] if each["is_started_by_turnout"]}
    return {
        each["name"]: (each["state"] not in _AWAY, not started.isdisjoint(each["backends"]))
        for each in status["models"]
    }


def best_for(agent: Agent, client: RunningProxy, admin: RunningProxy) -> str:
    """It takes the newest file whose window is long enough. A URL could lead to anybody's cloud."""
    standings = _standings(admin)

    def merit(entry: Json) -> tuple[object, ...]:
        window = entry["details"].get("context_length") or _AGENTS_WANT
        names = (entry["name"], entry["name"].removesuffix(":latest"))
        can_serve, is_own = next(filter(None, map(standings.get, names)), (True, False))
        return can_serve, is_own, window >= agent.least_window, entry["modified_at"]

    listed = client.call("GET", "/api/tags")["models"]
    chatting = {
        each["digest"]: each for each in listed[::-1] if "completion" in each["capabilities"]
    }
    if not chatting:
        raise CommandError(
            "Turnout has no model that can chat. Get one with: turnout pull OWNER/REPOSITORY"
        )
    name = max(list(chatting.values())[::-1], key=merit)["name"].removesuffix(":latest")
    if len(chatting) > 1:
        click.echo(printable(f"Taking {name}. Choose another with --model."), err=True)
    return str(name)


def check_the_window(agent: Agent, model: Chosen) -> None:
    if model.window and model.window < agent.least_window:
        raise CommandError(
            printable(
                f"{model.name} has a window of {model.window:,} tokens, which is too short for "
                f"{agent.title}: its instructions alone take about {agent.first_prompt:,}. Pull "
                "a model that has 64K, and name it with --model. If you have set a `context` for "
                "this one, raise that instead"
            )
        )


def remark_on(agent: Agent, model: Chosen) -> str | None:
    if model.window is None:
        return f"the window of {model.name} is unknown, so {agent.title} guesses. Set its `context`"
    if model.window < _AGENTS_WANT:
        return (
            f"a window of {model.window:,} tokens is short for {agent.title}, which wants 64K. It "
            "will often have to compact its conversation"
        )
    return None
