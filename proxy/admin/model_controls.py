"""An operator's hand on the servers that Turnout starts: loading, unloading and their logs."""

import asyncio
import contextlib
import time
from collections.abc import Container
from dataclasses import dataclass
from functools import partial

from proxy.config.schema import ClientSettings
from proxy.config.values import did_you_mean
from proxy.core.errors import ApiError
from proxy.core.jsonio import Json
from proxy.fleet.backend import Backend, Phase
from proxy.fleet.catalog import Catalog, Model, Target
from proxy.fleet.fleet import Fleet
from proxy.fleet.health import State
from proxy.hosting.supervisor import Supervisor
from proxy.relay.acquire import LeaseAcquirer, no_backend
from proxy.scheduling.queue import Claim, Need
from proxy.scheduling.scheduler import Scheduler
from proxy.upstream.peer import PEER_ERRORS
from proxy.web.models import find_model

_OPERATOR = "admin"
_NOT_ASKED_FOR = "it was not asked for"


@dataclass(frozen=True)
class ModelControls:
    fleet: Fleet
    scheduler: Scheduler
    acquirer: LeaseAcquirer
    host: Supervisor

    def _meant_by(self, name: str, *, is_a_backend: bool = False) -> tuple[Model, Backend | None]:
        """A model's name, or else that of one backend, such as one launch mode of a model."""
        catalog, backend = self.fleet.catalog, self.fleet.backends.get(name)
        if backend and (is_a_backend or name not in catalog.names):
            for model in catalog.models.values():
                if backend in model.positions:
                    return model, backend
        return find_model(self.fleet, name, ClientSettings()), None

    async def load(self, name: str, on_backend: str | None) -> Json:
        model, only = self._meant_by(name, is_a_backend=name == on_backend)
        wanted, began = on_backend or (only and only.name), time.monotonic()
        on = [each for each in model.positions if each.name == wanted] if wanted else None
        backend = (await self.load_for(_OPERATOR, model, on)).backend
        cards, seconds = backend.card_names, time.monotonic() - began
        answer = {"model": model.name, "backend": backend.name, "gpus": cards}
        return answer | {"seconds": round(seconds, 2)}

    async def load_for(
        self, client: str, model: Model, on: Container[Backend] | None = None
    ) -> Target:
        """It takes its place in the queue, so that it evicts only what a request would."""
        began = time.monotonic()

        def need_on(target: Target) -> Need:
            return Need(None if on is None or target.backend in on else _NOT_ASKED_FOR)

        def claim(catalog: Catalog) -> Claim:
            latest = catalog.latest(model)
            return Claim(latest, need_on, claim, client, since=began, may_fall_back=False)

        loaded = (each for each in model.targets if each.is_loaded and not need_on(each).unsuitable)
        if (target := next(loaded, None)) is None:
            waiter = await self.acquirer.wait_for_a_lease(claim(self.fleet.catalog))
            if waiter.lease is None:
                telling = {n: why for n, why in waiter.reasons.items() if why != _NOT_ASKED_FOR}
                waiter.reasons = telling or waiter.reasons
                raise no_backend(model, [waiter])
            try:
                await self._have_it_load(target := waiter.lease.target)
            finally:
                self.scheduler.release(waiter.lease)
        target.backend.last_used = time.monotonic()
        return target

    async def _have_it_load(self, target: Target) -> None:
        """A server that loads by itself does so for any request, even one that it then refuses."""
        backend, name = target.backend, target.upstream_name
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

    async def log(self, name: str, after: int) -> Json:
        backends = self.fleet.backends
        model = self.fleet.catalog.names.get(name)
        meant = [backends[name]] if name in backends else list(model.positions) if model else []
        if not meant:
            message = f"no backend is named `{name}`; {did_you_mean(name, backends)}"
            raise ApiError(404, "backend_not_found", message)
        backend = max(meant, key=lambda each: (each.phase is not Phase.STOPPED, each.phase_began))
        if (output := self.host.output_of(backend)) is None:
            message = f"Turnout does not start backend {backend.name}, so it has no log of it"
            raise ApiError(409, "not_hosted", message)
        # A count from before a restart may be ahead of this one.
        count, lines = output.count, output.after(after if after <= output.count else 0)
        hidden = await asyncio.to_thread(list, map(self.fleet.secrets.hide, lines))
        return {"backend": backend.name, "lines": hidden, "next": count}

    async def unload(self, name: str | None, on_backend: str | None) -> Json:
        """With no name, everything that Turnout can stop or put to sleep."""
        backends = list(self.fleet.backends.values())
        if name is not None:
            model, only = self._meant_by(name, is_a_backend=name == on_backend)
            backends = (
                [only] if only else [b for b in model.positions if on_backend in (None, b.name)]
            )
        ours = list(filter(self.host.can_unload, backends))
        if name is not None and not ours:
            message = f"Turnout does not start the servers of {name}, so it cannot unload them"
            raise ApiError(409, "not_hosted", f"{message}. Give the backend a `command` or `sleep`")
        were_there = await asyncio.gather(*map(self.host.unload, ours))
        if staying := [b.name for b in ours if b.state is State.UP and not b.settings.command]:
            raise ApiError(409, "not_unloaded", f"{', '.join(staying)} could not be put to sleep")
        return {"unloaded": [b.name for b, was in zip(ours, were_there, strict=True) if was]}
