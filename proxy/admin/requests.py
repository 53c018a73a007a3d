"""The answers about single requests: the list, one request, and cancelling one."""

import asyncio
import contextlib
import math
import time
from dataclasses import dataclass
from urllib.parse import quote

from starlette.requests import Request

from proxy.admin import captures, machines
from proxy.apis.openai import chat
from proxy.config.values import did_you_mean
from proxy.core.errors import CANCELLED, CANCELLED_CODE, ApiError, bad_request
from proxy.core.jsonio import Json
from proxy.fleet.fleet import Fleet
from proxy.telemetry.record_json import NOT_FAILED, OUTCOMES
from proxy.telemetry.request_log import RequestLog
from proxy.telemetry.timeline import story_of
from proxy.upstream.peer import via_in
from proxy.usage.database import RequestFilter
from proxy.web.access import Gate, Role

_USUAL_COUNT = 50
_MOST = 1000
_MOST_RUNNING = 100


def name_in(request: Request) -> str:
    """A browser cannot put a name such as `..` in a path, so the query may hold it."""
    name: str = request.query_params.get("name") or request.path_params["name"]
    return name


def address_seen_by(request: Request) -> str:
    """Behind a reverse proxy only the page knows Turnout's address, so the query may hold it."""
    return (request.query_params.get("base") or str(request.base_url)).rstrip("/")


def _number(request: Request, name: str, default: float) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (number := float(request.query_params.get(name) or default)) < math.inf:
            return number
    raise bad_request(f"`{name}` must be a number that is not negative", name)


def _outcomes(request: Request) -> tuple[str, ...]:
    known = (*OUTCOMES, "failed")
    word = request.query_params.get("outcome", "").lower()
    if word and word not in known:
        raise bad_request(f"there is no outcome `{word}`; {did_you_mean(word, known)}", "outcome")
    if word == "failed" or request.query_params.get("failed") in ("true", "1"):
        return tuple(each for each in OUTCOMES if each not in NOT_FAILED)
    return (word,) if word else ()


def _named_by(request: Request) -> RequestFilter:
    return RequestFilter(name_in(request) or "\0", _number(request, "began", 0))


@dataclass(frozen=True)
class Requests:
    request_log: RequestLog
    fleet: Fleet
    gate: Gate

    async def listed(self, request: Request) -> Json:
        query = request.query_params
        now = time.time()
        request_log = self.request_log
        search = RequestFilter(
            client=query.get("client", ""),
            model=query.get("model", ""),
            outcomes=_outcomes(request),
            after=_number(request, "after", 0),
            before=_number(request, "before", RequestFilter().before),
        )
        most = int(min(_number(request, "limit", _USUAL_COUNT), _MOST))
        records = [] if "before" in query else request_log.running_records(search)
        running = list(request_log.describe_running(records[:_MOST_RUNNING]))
        past = await request_log.past(search, most + 1)
        counts = {"running": len(records), "has_more": len(past) > most, "now": now}
        return {"requests": running[::-1] + past[:most], **counts}

    async def one(self, request: Request) -> Json:
        request_log = self.request_log
        search = _named_by(request)
        running = list(request_log.describe_running(request_log.running_records(search)[-1:]))
        await asyncio.sleep(0)  # One that has just ended is reported in the next turn.
        if not (found := running or await request_log.past(search, 1)):
            raise ApiError(404, "request_not_found", self._why_missing(search.id))
        answer = found[0] | story_of(found[0])
        front = via_in(request.headers)
        answer["notes"] += await machines.notes_from_machines(answer, self.fleet, front)
        bodies = None
        if request.state.role is Role.ADMIN and (capture := request_log.capture_of(answer)):
            path = answer["path"].replace("/admin/playground", chat.PATH)
            hiders = self.fleet.secrets.hide, self.gate.is_a_key
            url = address_seen_by(request) + quote(path, errors="replace")
            bodies = await asyncio.to_thread(captures.shown, capture, url, *hiders)
            if line := bodies["changed_line"]:
                answer["notes"].append(f"The line of its prompt that changed now reads: {line}")
        return answer | {"capture": bodies}

    def _why_missing(self, identity: str) -> str:
        where = (
            "Only requests to a model are kept. Older ones are in `state` for as long as "
            "`timeouts.record` says, unless their key was refused"
        )
        if self.fleet.config.cluster:
            where = "Each replica keeps its own, so ask the others too"
        return f"no request with the id `{identity}` is known. {where}"

    async def cancel(self, request: Request) -> Json:
        search = _named_by(request)
        records = self.request_log.running_records(search)
        if len(records) > 1:
            message = f"{len(records)} running requests have that id; give the `began` of one"
            raise ApiError(409, "ambiguous_id", message)
        if not (records and records[0].interrupt):
            if not await self.request_log.past(search, 1):
                raise ApiError(404, "request_not_found", self._why_missing(search.id))
            raise ApiError(409, "not_running", f"the request {search.id} has ended already")
        records[0].interrupt(
            ApiError(CANCELLED, CANCELLED_CODE, "an operator cancelled this request")
        )
        return {"cancelled": search.id}
