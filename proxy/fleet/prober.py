"""Asking one backend, again and again, what it is and how it is."""

import asyncio
from collections.abc import Callable
from dataclasses import replace

from proxy.core.log import logger
from proxy.core.tasks import wait_at_most
from proxy.engines.base import EngineLoad, ServerFacts
from proxy.engines.detection import detect, list_models, makers
from proxy.engines.failures import Cause, failure_from_response
from proxy.fleet.backend import Backend
from proxy.fleet.health import State
from proxy.fleet.lifecycle import Phase
from proxy.upstream.client import OutOfDescriptors, Unreachable, Untrusted, UpstreamError
from proxy.upstream.peer import PEER_ERRORS, BadAnswer

PROBE_TIMEOUT = 10.0
_LOAD_TIMEOUT = 2.0
_FROM_A_GATEWAY = (502, 503, 504)  # A reverse proxy says these of a server that is away.
_MISSES_UNTIL_VANISHED = 2


class Prober:
    """Writes what a server reports into its Backend, and what each probe showed into its Health."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._detected_from: frozenset[str] | None = None
        self._has_metrics = True
        self._misses = 0  # So many probes in a row have had no sign of its machine.

    async def run(self, poll: Callable[[], float], probed: Callable[[Backend], None]) -> None:
        backend = self._backend
        while True:
            backend.probe_now.clear()
            if backend.phase in (Phase.RUNNING, Phase.ASLEEP):
                await self.probe()
            probed(backend)
            await self._pause(poll)

    async def _pause(self, poll: Callable[[], float]) -> None:
        health = self._backend.health
        was_down = health.state is State.DOWN
        await wait_at_most(health.pause_before_probe(poll()), self._backend.probe_now.wait())
        # Requests found it failing, so the probes back off.
        if health.state is State.DOWN and not was_down:
            await asyncio.sleep(health.pause_before_probe(poll()))

    async def probe(self, timeout: float = PROBE_TIMEOUT) -> None:
        try:
            await self._probe(timeout)
        except Exception:  # An answer that nobody foresaw must not end the probing.
            logger.exception("the probe of backend %s failed", self._backend.name)
            self._backend.health.unreachable(
                "its answer to a probe could not be read", has_answered=True
            )

    async def _probe(self, timeout: float) -> None:
        backend = self._backend
        health = self._backend.health
        signs_before = health.signs_of_life
        misses, self._misses = self._misses, 0
        try:
            async with asyncio.timeout(timeout):
                await self._inspect()
                await backend.lifecycle.check_sleep()
        except TimeoutError:
            self._misses = int(health.signs_of_life == signs_before)
            health.probe_was_slow(busy=backend.in_flight > 0 or health.signs_of_life > signs_before)
        except OutOfDescriptors as error:
            logger.warning("backend %s could not be probed: %s", backend.name, error)
        except Untrusted as error:
            health.unreachable(str(error), has_answered=True)
        except Unreachable as error:
            if error.was_refused:
                backend.lifecycle.note_refused_connection()
            elif health.signs_of_life == signs_before:
                self._misses = misses + 1
            health.unreachable(str(error))
            if self._misses >= _MISSES_UNTIL_VANISHED:
                backend.note_vanishing()
        except PEER_ERRORS as error:
            if health.signs_of_life == signs_before:
                self._note_bad_answer(error)
        else:
            health.probe_succeeded()
            await self._read_load()
        if health.state is not State.UP:  # It may come back as another program.
            self._detected_from = None
            self._has_metrics = True

    def _note_bad_answer(self, error: Exception) -> None:
        health = self._backend.health
        if not isinstance(error, BadAnswer):
            health.unreachable(str(error))
        elif failure_from_response(error.status, error.body).cause is Cause.LOADING:
            health.loading()
        elif error.status == 429:
            health.probe_was_slow(busy=True)
        elif error.status in (401, 403):
            health.refused_the_key(f"{error}; check its api_key")
        else:
            health.unreachable(str(error), has_answered=error.status not in _FROM_A_GATEWAY)

    async def _inspect(self) -> None:
        backend = self._backend
        engine = backend.engine
        if engine.listing_ends_replies and backend.facts.models:
            is_unchanged = await engine.is_still_there(backend.peer)
            if backend.in_flight or (is_unchanged and backend.health.state is State.UP):
                return
        listing = await list_models(backend.peer)
        if backend.settings.engine != "auto":
            self._detected_from = None
        elif makers(listing) != self._detected_from:
            engine = await detect(backend.peer, listing)
        unbroken = backend.health.state is State.UP and engine is backend.engine
        facts = await engine.inspect(
            backend.peer, listing, backend.facts if unbroken else ServerFacts()
        )
        if facts.machine and facts.machine.is_starting:  # Its other models are yet to come.
            facts = replace(facts, models=backend.facts.models | facts.models)
        is_detected = backend.settings.engine == "auto"
        backend.learn(facts, engine if is_detected else None)
        self._detected_from = makers(listing) if is_detected else None

    async def _read_load(self) -> None:
        backend = self._backend
        engine = self._backend.engine
        ours = backend.requests.in_use
        ahead = backend.readings_ahead.taken
        load = EngineLoad()
        if engine.load_metrics and self._has_metrics and (ours or not engine.metrics_keep_it_awake):
            try:
                async with asyncio.timeout(_LOAD_TIMEOUT):
                    load = await engine.read_load(backend.peer)
            except BadAnswer:
                self._has_metrics = False
            except (TimeoutError, UpstreamError):
                return
        ours = max(ours, backend.requests.in_use) + max(ahead, backend.readings_ahead.taken)
        others = max(load.running + load.waiting - ours, 0)
        waiting = min(load.waiting, others)
        backend.learn_others_load(EngineLoad(others - waiting, waiting, load.kv_used))
