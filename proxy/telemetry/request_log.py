"""Finding requests: those that run, the latest in memory, and older ones in the state folder."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice

from proxy.config.schema import Config
from proxy.core.errors import CANCELLED
from proxy.core.jsonio import Json
from proxy.relay.capture import Capture
from proxy.relay.record import Record
from proxy.scheduling.scheduler import Scheduler
from proxy.telemetry.record_json import RUNNING, details, log_fields, outcome_of
from proxy.telemetry.running_requests import RunningRequests
from proxy.usage.database import RequestFilter
from proxy.usage.recorder import UsageRecorder

_REMEMBERED = 200
_OVERHEAD_OF_A_CAPTURE = 2000
_SIGNS_OF_TROUBLE = frozenset(("retried", "empty_reply", "repaired", "looped", "follow_ups"))


def _suits(search: RequestFilter, record: Record) -> bool:
    served = record.attempts[-1].model.name if record.attempts else record.model
    return (
        search.id in ("", record.id)
        and search.began in (0, record.arrived)
        and search.client in ("", record.client)
        and search.model in ("", record.model, served)
        and (not search.outcomes or outcome_of(record) in search.outcomes)
    )


def _described(ended: float | None, fields: Json, record: Record) -> Json:
    code = {"code": record.error.code} if record.error else {}
    return {"ended": ended, **fields, **code, **details(record, fields["outcome"])}


class RequestLog:
    """Owns the latest requests and their captures. It reads the running ones and the usage file."""

    def __init__(
        self, running: RunningRequests, recorder: UsageRecorder, scheduler: Scheduler
    ) -> None:
        self._recorder = recorder
        self._scheduler = scheduler
        self._running = running
        self._latest = deque[tuple[float, Json, Record]](maxlen=_REMEMBERED)
        self._started = time.time()
        self._captures: dict[tuple[str, float], tuple[Capture, int]] = {}  # with its size
        self._captured = 0
        self._config = Config()

    def configure(self, config: Config) -> None:
        self._config = config
        self._make_room()

    def add(self, ended: float, fields: Json, record: Record) -> None:
        self._latest.appendleft((ended, fields, record))
        if capture := record.capture:
            record.capture = None
            went_badly = (
                fields["status"] not in (200, CANCELLED) or _SIGNS_OF_TROUBLE & fields.keys()
            )
            if capture.asked.size and (went_badly or self._config.capture == "all"):
                size = capture.kept + _OVERHEAD_OF_A_CAPTURE
                self._captured += size
                self._captures[record.id, record.arrived] = (capture, size)
                self._make_room()

    def _make_room(self) -> None:
        room = 0 if self._config.capture == "off" else self._config.limits.captures
        while self._captures and self._captured > room:
            self._captured -= self._captures.pop(next(iter(self._captures)))[1]

    def capture_of(self, request: Json) -> Capture | None:
        if self._config.capture == "off":
            return None
        key = request["id"], request.get("began", 0)
        if kept := self._captures.get(key):
            return kept[0]
        return next((r.capture for r in self._running if (r.id, r.arrived) == key), None)

    def recent(self, most: int) -> list[Json]:
        return [_described(*each) for each in islice(self._latest, most)]

    def running_records(self, search: RequestFilter) -> list[Record]:
        """Returns those that suit the search, the oldest first."""
        return [record for record in self._running if not record.ended and _suits(search, record)]

    def describe_running(self, records: Iterable[Record]) -> Iterator[Json]:
        waiters = {waiter.claim.wait: waiter for waiter in self._scheduler.waiting()}
        for record in records:
            live: Json = {"status": None}
            if record.waits and (waiter := waiters.get(record.waits[-1])):
                live["waiting"] = self._scheduler.why_waiting(waiter)
            yield _described(None, log_fields(record), record) | live

    async def past(self, search: RequestFilter, most: int) -> list[Json]:
        """Newest first. Memory has more of a request than the disk does, such as its error."""
        latest = self._latest
        in_time = (each for each in latest if search.after < each[0] < search.before)
        suited = (each for each in in_time if _suits(search, each[2]))
        found = [_described(*each) for each in islice(suited, most)]
        known_since = latest[-1][0] if len(latest) == _REMEMBERED else self._started
        # Another run on the same state folder may have ended some since, as during a restart.
        known_since = max(known_since, self._recorder.others_wrote_at)
        if len(found) == most:
            search = search._replace(after=found[-1]["ended"])
        elif search.id:
            known_since = search.before
        on_disk = self._recorder.keeps_records and search.outcomes != (RUNNING,)
        if on_disk and search.after < known_since:
            older = search._replace(before=min(search.before, known_since))
            known = {each["ended"] for each in found}
            stored = await self._recorder.records(older, most)
            found += [each for each in stored if each["ended"] not in known]
            found.sort(key=lambda each: -each["ended"])
        return found[:most]
