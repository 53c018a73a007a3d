"""Having an idle engine read a conversation as its next turn will send it."""

import asyncio
import secrets
import time
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from proxy.caching.next_turns import NextTurn
from proxy.caching.turn import Turn
from proxy.caching.unread_text import Written, end_of_step, first_unread
from proxy.chat.repairs.messages import said_by
from proxy.core.jsonio import Json
from proxy.core.log import logger
from proxy.core.tasks import spawn
from proxy.engines.base import Reading
from proxy.fleet.backend import Backend
from proxy.fleet.catalog import Target
from proxy.fleet.fleet import Fleet
from proxy.fleet.health import State
from proxy.upstream.peer import PEER_ERRORS

_PAUSE = 0.1  # A client's requests for a title come within this time.
_MOST_WAITING = 4
_LONGEST_WAIT = 600.0
_SECONDS_A_STEP = 0.2
_SHORTEST_STEP, _LONGEST_STEP = 16, 2048  # tokens
_WAIT_FOR_ANOTHERS_STEP = 0.5
# llama.cpp takes another slot for a prompt of which its own slot holds under a tenth.
_MOST_GROWTH = 4
_KEEPS_ANYTHING, _SURELY_KEPT = 0.25, 0.9  # These are chances that a prompt is in the cache.
_USERS_WORDS = f"Zq{secrets.token_hex(8)}"


@dataclass(eq=False, slots=True)
class Job:
    turn: Turn
    next_turn: NextTurn
    thought: str
    answer: str
    written: Written | None  # It is None if the reply took several requests.
    began: float = field(default_factory=time.monotonic)
    is_in_a_step: bool = False

    def last_messages(self) -> tuple[Json, Json]:
        answer = said_by("assistant", self.answer)
        if self.thought and self.next_turn.caller.returns_thoughts:
            answer["reasoning_content"] = self.thought
        return answer, said_by("user", _USERS_WORDS)


class ReadAhead:
    """Owns the jobs that wait for each backend to be idle, and the one that it is reading.

    It takes no lease and notes no use, so nothing that hosting or admission counts is touched.
    """

    def __init__(self, fleet: Fleet, on_read: Callable[[Target, int], None]) -> None:
        self._fleet = fleet
        self._on_read = on_read
        self._waiting: dict[Backend, deque[Job]] = {}
        self._reading: dict[Backend, tuple[Job, asyncio.Task[bool]]] = {}
        self._workers: dict[Backend, asyncio.Task[None]] = {}
        self._futile_until: dict[object, float] = {}  # These targets kept nothing of a step.
        fleet.subscribe(self._stop_on_those_that_leave)

    @property
    def is_at_rest(self) -> bool:
        return not self._workers

    def add(self, job: Job) -> None:
        backend = job.turn.target.backend
        if job.began < self._futile_until.get(job.turn.target.key, 0):
            return
        if backend not in self._workers:
            self._waiting[backend] = deque(maxlen=_MOST_WAITING)
            self._workers[backend] = spawn("reading ahead", self._work(backend))
        self._waiting[backend].append(job)

    def close(self) -> None:
        for task in (*self._workers.values(), *(task for _, task in self._reading.values())):
            task.cancel()

    async def give_way(self, backend: Backend) -> None:
        """The caller has a lease on the backend, so no further step begins there."""
        for reader, (job, task) in list(self._reading.items()):
            if not _share_hardware(reader, backend):
                continue
            if reader is backend and job.is_in_a_step:
                # The engine finishes its batch anyway, and a busy slot lends its cache to nobody.
                is_own = job.next_turn.has_come
                await asyncio.wait([task], timeout=None if is_own else _WAIT_FOR_ANOTHERS_STEP)
            task.cancel()

    def _stop_on_those_that_leave(self, backends: Collection[Backend]) -> None:
        """A server that is reading would refuse to sleep."""
        for backend in self._waiting.keys() & set(backends):
            if backend.state is not State.UP:
                self._waiting[backend].clear()
                if backend in self._reading:
                    self._reading[backend][1].cancel()

    async def _work(self, backend: Backend) -> None:
        jobs = self._waiting[backend]
        try:
            while jobs:
                await asyncio.sleep(_PAUSE)
                for job in list(jobs)[:1]:
                    is_over = not _is_worth_reading(job) or await self._try(backend, job)
                    if is_over and job in jobs:
                        jobs.remove(job)
        finally:
            del self._waiting[backend], self._workers[backend]

    async def _try(self, backend: Backend, job: Job) -> bool:
        """Returns whether the job is over. Otherwise it has had to give way."""
        if not self._is_idle(backend) or backend.others_load.running:
            return False
        task = spawn("reading ahead", self._read_or_give_up(job))
        self._reading[backend] = job, task
        backend.readings_ahead.take()
        try:
            await asyncio.wait([task])
        finally:
            backend.readings_ahead.give_back()
            del self._reading[backend]
            job.is_in_a_step = False
        return not task.cancelled() and (bool(task.exception()) or task.result())

    def _is_idle(self, backend: Backend) -> bool:
        backends = self._fleet.backends.values() if backend.card_names else [backend]
        return not any(each.requests.in_use and _share_hardware(each, backend) for each in backends)

    def _may_go_on(self, job: Job) -> bool:
        return self._is_idle(job.turn.target.backend) and _is_worth_reading(job)

    async def _read_or_give_up(self, job: Job) -> bool:
        target = job.turn.target
        try:
            async with asyncio.timeout(target.timeouts.first_token):
                return await self._read(job)
        except (TimeoutError, *PEER_ERRORS) as error:
            reason = str(error) or "it took too long"
            logger.debug("backend %s did not read ahead: %s", target.backend.name, reason)
            return True

    async def _read(self, job: Job) -> bool:
        turn = job.turn
        engine = turn.target.engine
        peer = turn.target.backend.peer
        job.next_turn.note_work()
        body = await asyncio.to_thread(turn.body, *job.last_messages())
        asked = await asyncio.to_thread(turn.body)
        if not await engine.has_loaded(peer, turn.target.upstream_name, turn.target.backend.facts):
            return True
        text, words, _ = (await engine.render(peer, body)).rpartition(_USERS_WORDS)
        text = text.rstrip(" ")  # A space would become part of the user's first token.
        start = first_unread(await engine.render(peer, asked), job.written, text)
        if start is None or not words:
            return True
        if engine.reads_in_steps:
            return await self._read_in_steps(job, body, text, max(start, len(turn.read_ahead)))
        if may_go_on := self._may_go_on(job):
            self._note(job, await turn.have_read(body))
        return may_go_on

    async def _read_in_steps(self, job: Job, body: Json, text: str, start: int) -> bool:
        """Such an engine cannot be interrupted within a batch, so it is given little at a time."""
        turn = job.turn
        sure_of = 0  # The engine has just been given so many tokens.
        while start < len(text):
            if not self._may_go_on(job):
                return False
            start = end_of_step(text, start, _length_of_a_step(turn, start))
            job.is_in_a_step = True
            reading = await turn.have_read(body, text[:start])
            keeps_nothing = reading.cached < sure_of / 2
            sure_of = reading.cached + reading.read
            turn.read_ahead = text[:start]
            self._note(job, reading)
            if keeps_nothing:
                self._futile_until[turn.target.key] = time.monotonic() + _LONGEST_WAIT
                break
        return True

    def _note(self, job: Job, reading: Reading) -> None:
        job.turn.held_tokens = reading.cached + reading.read
        job.next_turn.tokens_read += reading.read
        self._on_read(job.turn.target, reading.read)


def _share_hardware(one: Backend, other: Backend) -> bool:
    return one is other or not set(one.card_names).isdisjoint(other.card_names)


def _length_of_a_step(turn: Turn, start: int) -> int:
    """It is in characters."""
    tokens = _SECONDS_A_STEP / turn.sample.stats.speeds.rates.per_prompt_token
    tokens_per_byte = turn.sample.model_stats.tokens_per_byte.value
    longest = min(_LONGEST_STEP, _MOST_GROWTH * start * tokens_per_byte)
    return int(max(min(tokens, longest), _SHORTEST_STEP) / tokens_per_byte)


def _is_worth_reading(job: Job) -> bool:
    next_turn = job.next_turn
    is_expected = next_turn.was_acted_on or next_turn.caller.is_predictable
    is_over = next_turn.has_come or time.monotonic() > job.began + _LONGEST_WAIT
    return is_expected and not is_over and job.turn.target.is_loaded and _harms_nobody(job.turn)


def _harms_nobody(turn: Turn) -> bool:
    """Reading a conversation that has left the cache would push another one out of it."""
    entry = turn.sample.entry
    cache = entry.cache
    if not entry.wanted_until or entry not in cache.entries:
        return False
    depth = cache.entries.index(entry)
    if cache.share_held(depth) < (_SURELY_KEPT if depth else _KEEPS_ANYTHING):
        return False
    # Without slots, the new text takes room beside the old.
    has_slots = turn.target.engine.reads_in_steps
    return has_slots or not cache.at_stake(entry.last_used)[0]
