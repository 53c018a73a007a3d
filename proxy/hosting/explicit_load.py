"""Loading a model with no request for it, as an operator or a client may ask."""

import asyncio
import contextlib
import time
from collections.abc import Container
from dataclasses import dataclass
from functools import partial

from proxy.core.errors import ApiError
from proxy.engines.failures import failure_from
from proxy.fleet.backend import Backend
from proxy.fleet.catalog import Catalog, Model, Target
from proxy.fleet.fleet import Fleet
from proxy.relay.refusals import no_backend, raise_if_too_busy
from proxy.scheduling.claim import Claim, Need, Refusal
from proxy.scheduling.scheduler import Scheduler
from proxy.scheduling.wait import Wait
from proxy.upstream.peer import PEER_ERRORS


@dataclass(frozen=True)
class ModelLoader:
    fleet: Fleet
    scheduler: Scheduler

    async def load(self, client: str, model: Model, on: Container[Backend] | None = None) -> Target:
        """It takes its place in the queue, so that it evicts only what a request would."""
        since = self.scheduler.now()
        wait = Wait(time.monotonic())

        def need_on(target: Target) -> Need:
            return Need(None if on is None or target.backend in on else "it was not asked for")

        def claim(catalog: Catalog) -> Claim:
            latest = catalog.latest(model)
            return Claim(catalog, latest, need_on, claim, wait, since, client, may_fall_back=False)

        for target in model.targets:
            if target.is_loaded and not need_on(target).unsuitable:
                self.scheduler.note_use(target.backend)
                if not target.engine.is_turnout:
                    return target
                with contextlib.suppress(ApiError):  # Its report may be out of date.
                    await self._have_the_machine_load(target)
                    return target
        outcome = await self.scheduler.acquire(claim(self.fleet.catalog))
        if isinstance(outcome, Refusal):
            raise_if_too_busy(outcome)
            asked = {t.backend.name for t in outcome.needs if not need_on(t).unsuitable}
            reasons = {name: why for name, why in outcome.reasons.items() if name in asked}
            raise no_backend(model, [reasons or outcome.reasons])
        try:
            if outcome.target.engine.is_turnout:
                await self._have_the_machine_load(outcome.target)
            else:
                await self._have_it_load(outcome.target)
        finally:
            self.scheduler.release(outcome)
        return outcome.target

    async def _have_the_machine_load(self, target: Target) -> None:
        backend = target.backend
        request = {"model": target.upstream_name, "stream": False}
        try:
            async with asyncio.timeout(target.timeouts.first_token):
                await backend.peer.post("/api/generate", request)
        except (TimeoutError, *PEER_ERRORS) as error:
            failure = failure_from(error, "it did not answer")
            why = self.fleet.secrets.hide(failure.message)
            message = f"backend {backend.name} did not load {target.upstream_name}: {why}"
            if failure.status == 503:
                raise ApiError(503, "no_backend", message) from None
            raise ApiError(502, "backend_failed", message) from None
        finally:
            await self.fleet.probe_afresh(backend)

    async def _have_it_load(self, target: Target) -> None:
        """A server that loads by itself does so for any request, even one that it then refuses."""
        backend = target.backend
        name = target.upstream_name
        chat = {"model": name, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        for ask in (
            partial(backend.prepare, name),
            partial(backend.peer.post, "/v1/chat/completions", chat),
            partial(backend.peer.post, "/v1/embeddings", {"model": name, "input": "Hi"}),
        ):
            if not backend.facts_of(name).loaded:
                with contextlib.suppress(TimeoutError, *PEER_ERRORS):
                    async with asyncio.timeout(target.timeouts.start):
                        await ask()
                await self.fleet.probe_afresh(backend)
        if not backend.facts_of(name).loaded:
            raise ApiError(502, "backend_failed", f"backend {backend.name} did not load {name}")
