"""An operator's calls that are passed on to another Turnout, with its admin key."""

import asyncio
from collections.abc import Collection
from urllib.parse import quote, urlencode

from proxy.core.errors import ApiError
from proxy.core.jsonio import Json
from proxy.engines.failures import failure_from
from proxy.fleet.backend import Backend
from proxy.fleet.fleet import Fleet
from proxy.upstream.peer import PEER_ERRORS

_QUICK = 3.0


def wrong_admin_key(machine: Backend) -> str:
    return (
        f"backend {machine.name} does not take its `admin_key`. Copy the one in that machine's "
        "config, or else in its ~/.local/state/turnout/admin.key"
    )


async def takes_its_admin_key(machine: Backend) -> bool:
    try:
        await _call(machine, "history", {}, seconds=_QUICK, posts=False)
    except ApiError as error:
        return error.code != "backend_refused"
    return True


async def _call(machine: Backend, path: str, query: Json, *, seconds: float, posts: bool) -> Json:
    if (peer := machine.admin_peer) is None:
        message = f"backend {machine.name} is another Turnout, which allows this only to its admin"
        raise ApiError(409, "not_hosted", f"{message}. Give the backend that one's `admin_key`")
    address = f"/admin/{path}?{urlencode(query, errors='replace')}"
    try:
        async with asyncio.timeout(seconds):
            return await (peer.post(address, {}) if posts else peer.get(address))
    except (TimeoutError, *PEER_ERRORS) as error:
        failure = failure_from(error, "it did not answer")
    if failure.status in (401, 403):
        raise ApiError(502, "backend_refused", wrong_admin_key(machine))
    status = failure.status if failure.code and failure.status else 502
    raise ApiError(status, failure.code or "backend_failed", f"{machine.name}: {failure.message}")


async def unload_on(machine: Backend, model: str, fleet: Fleet) -> list[str]:
    """Returns the servers that were loaded, under the machine's name."""
    seconds = fleet.config.timeouts.whole_reply  # Its replies finish first.
    answer = await _call(machine, "models/-/unload", {"name": model}, seconds=seconds, posts=True)
    await fleet.probe_afresh(machine)
    return [f"{machine.name}/{each}" for each in answer.get("unloaded", ())]


async def log_on(machine: Backend, name: str, after: int) -> Json:
    query = {"name": name, "after": after}
    answer = await _call(machine, "backends/-/log", query, seconds=_QUICK, posts=False)
    return answer | {"backend": f"{machine.name}/{answer.get('backend')}"}


async def notes_from_machines(request: Json, fleet: Fleet, front: Collection[str]) -> list[str]:
    """Gives what each Turnout that had the request says of it."""
    notes = []
    for name in dict.fromkeys(each["backend"] for each in request["attempts"]):
        machine = fleet.backends.get(name)
        report = machine.facts.machine if machine else None
        if machine is None or report is None or report.turnout in front:
            continue
        command = f"`turnout requests {request['id']}`"
        notes.append(f"{name} is another Turnout. On that machine, {command} shows its timeline.")
        if machine.admin_peer and machine.health.is_up:
            path = f"requests/{quote(request['id'], safe='')}"
            try:
                told = await _call(machine, path, {}, seconds=_QUICK, posts=False)
            except ApiError as error:
                notes.append(f"That timeline could not be read ({error.message}).")
            else:
                notes += (f"On {name}: {each}" for each in told.get("notes", ()))
    return notes
