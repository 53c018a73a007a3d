"""An operator's hand on the servers that Turnout starts: loading, unloading and their logs."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, field
from functools import partial

from proxy.chat.request import Request
from proxy.config.capabilities import Capability
from proxy.config.schema import ClientSettings
from proxy.config.values import did_you_mean
from proxy.core.errors import ApiError
from proxy.core.jsonio import Json
from proxy.fleet.backend import Backend, Phase
from proxy.fleet.catalog import Catalog, Model, Target
from proxy.fleet.fleet import Fleet
from proxy.fleet.health import State
from proxy.hosting.host import Host
from proxy.relay.placing import Placer, no_backend
from proxy.scheduling.scheduler import Scheduler
from proxy.scheduling.waiter import Claim, Need
from proxy.upstream.peer import PEER_ERRORS
from proxy.web.models import find_model

_OPERATOR = "admin"
_NOT_ASKED_FOR = "it was not asked for"
_IN_USE_SECONDS = 300  # For this long after a request, Ollama too keeps a model.
_KEEP_ALIVE_TIMEOUT = 5.0


def _loaded_as(target: Target) -> tuple[str, str]:
    """A server that Turnout starts is stopped whole."""
    return target.backend.name, "" if target.backend.settings.command else target.upstream_name


@dataclass(frozen=True)
class Residency:
    fleet: Fleet
    scheduler: Scheduler
    placer: Placer
    host: Host
    # When each client last used each thing that can be loaded.
    _last_used: dict[tuple[str, str], dict[str, float]] = field(
        default_factory=lambda: defaultdict(dict)
    )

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
            waiter = await self.placer.wait_for_a_lease(claim(self.fleet.catalog))
            if waiter.lease is None:
                telling = {n: why for n, why in waiter.reasons.items() if why != _NOT_ASKED_FOR}
                waiter.reasons = telling or waiter.reasons
                raise no_backend(model, [waiter])
            try:
                await self._have_it_load(target := waiter.lease.target)
            finally:
                self.scheduler.release(waiter.lease)
        target.backend.last_used = time.monotonic()
        if client != _OPERATOR:
            self.note_use(client, target)
        return target

    def note_use(self, client: str, target: Target) -> None:
        self._last_used[_loaded_as(target)][client] = time.monotonic()

    def _is_shared(self, client: str, target: Target) -> bool:
        since = time.monotonic() - _IN_USE_SECONDS
        uses = self._last_used.get(_loaded_as(target), {})
        return any(name != client and moment > since for name, moment in uses.items())

    async def keep_alive(self, request: Request, model: Model, on: Target | None) -> None:
        """No client shortens the stay of a model that another has just used."""
        seconds, targets = request.keep_alive or 0, self.fleet.catalog.latest(model).targets
        loaded = [on] if on and seconds else [each for each in targets if each.is_loaded]
        is_short = seconds < _IN_USE_SECONDS
        shared = [each for each in loaded if is_short and self._is_shared(request.client, each)]
        own = [each for each in loaded if each not in shared]
        await asyncio.gather(*(self._pass_on(request, model, each) for each in own))
        if seconds:
            return
        stopping = self._let_go({each.backend for each in targets} - {t.backend for t in shared})
        if on is None:
            await asyncio.gather(*map(self.host.until_gone, stopping))
            if shared:
                message = f"model {model.name} stays loaded, since another client is using it"
                raise ApiError(409, "model_in_use", message)

    async def _pass_on(self, request: Request, model: Model, target: Target) -> None:
        backend, embeds = target.backend, model.lacks(target, Capability.COMPLETION)
        if backend.settings.pinned:
            return
        try:
            async with asyncio.timeout(_KEEP_ALIVE_TIMEOUT):
                await target.engine.keep_alive(
                    backend.peer, target.upstream_name, request.keep_alive or 0, embeds=embeds
                )
            backend.probe_now.set()
        except (TimeoutError, *PEER_ERRORS):
            self.fleet.hints.give(f"backend {backend.name} did not take a client's `keep_alive`")

    def _let_go(self, backends: set[Backend]) -> list[Backend]:
        """Stop those of them that Turnout started and that nobody is using."""
        awaited = {backend for waiter in self.scheduler.waiting() for backend in waiter.backends}
        unused = [
            backend
            for backend in backends
            if backend.settings.command and self.host.can_unload(backend)
            if not (backend.settings.pinned or backend.in_flight or backend in awaited)
        ]
        for backend in unused:
            self.host.dismiss(backend)
        return unused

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
