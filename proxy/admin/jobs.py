"""Slow work that the page begins, and then follows in the status.

A browser opens only six connections to one host, so the page must not wait for such work in a
request. A job also outlasts a reload of the page, and every open page sees it.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass
from secrets import token_hex
from typing import Literal

from proxy.core.errors import ApiError
from proxy.core.jsonio import Json
from proxy.core.tasks import spawn

_MOST_RUNNING = 32
_MOST_KEPT = 64


@dataclass
class Job:
    id: str
    kind: str
    name: str
    backend: str | None
    state: Literal["running", "done", "failed", "cancelled"] = "running"
    text: str = ""  # This says how far it is, or how it ended.
    completed: int | None = None
    total: int | None = None

    def as_json(self) -> Json:
        return asdict(self)


# It gives a sentence on what it did, or raises ApiError.
Work = Callable[[Job], Awaitable[str]]


class Jobs:
    """Owns the running jobs and the latest that have ended. It knows nothing of their work."""

    def __init__(self) -> None:
        self._jobs: dict[str, Job] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}

    def start(self, kind: str, name: str, backend: str | None, work: Work) -> Job:
        """Asking twice for the same thing gives the job that is already running."""
        for job in map(self._jobs.__getitem__, self._tasks):
            if (job.kind, job.name, job.backend) == (kind, name, backend):
                return job
        if len(self._tasks) >= _MOST_RUNNING:
            raise ApiError(429, "busy", f"{_MOST_RUNNING} jobs are running; wait for one to end")
        if len(self._jobs) >= _MOST_KEPT:
            del self._jobs[next(each for each in self._jobs if each not in self._tasks)]
        job = Job(token_hex(8), kind, name, backend)
        self._jobs[job.id] = job
        self._tasks[job.id] = task = spawn(f"the job `{kind}`", _run(job, work))
        task.add_done_callback(lambda _: self._ended(job, task))
        return job

    def _ended(self, job: Job, task: asyncio.Task[None]) -> None:
        del self._tasks[job.id]
        if task.cancelled():
            job.state = "cancelled"
        elif task.exception():
            job.state = "failed"
            job.text = "Turnout ran into a fault of its own, which its log describes"

    def cancel(self, job_id: str) -> None:
        if task := self._tasks.get(job_id):
            task.cancel()

    async def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    def as_json(self) -> list[Json]:
        return [each.as_json() for each in self._jobs.values()]


async def _run(job: Job, work: Work) -> None:
    try:
        job.text = await work(job)
        job.state = "done"
    except ApiError as error:
        job.text = error.message
        job.state = "failed"
