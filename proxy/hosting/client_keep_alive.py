"""What clients may ask about how long a model stays loaded, as with Ollama's `keep_alive`."""

import asyncio
from collections import defaultdict
from collections.abc import Container

from proxy.config.capabilities import Capability
from proxy.core.errors import ApiError
from proxy.core.tasks import spawn
from proxy.fleet.backend import Backend
from proxy.fleet.catalog import Model, Target
from proxy.hosting.explicit_load import ModelLoader
from proxy.hosting.supervisor import Supervisor
from proxy.upstream.peer import PEER_ERRORS

_IN_USE_SECONDS = 300  # For this long after a request, Ollama too keeps a model.
_TIMEOUT = 5.0
_MOST_USERS = 64  # The latest few are enough to tell whether a model is shared.
_LONGEST_DELAY_OF_A_REPLY = 0.2


def _loaded_as(target: Target) -> tuple[str, str]:
    """A server that Turnout starts is stopped whole."""
    return target.backend.name, "" if target.backend.settings.command else target.upstream_name


class KeepAlive:
    """Owns when each client last used each model. None may cut short another's use of one."""

    def __init__(self, loader: ModelLoader, supervisor: Supervisor) -> None:
        self._loader = loader
        self._supervisor = supervisor
        self._fleet = loader.fleet
        self._scheduler = loader.scheduler
        self._last_used: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)

    async def load_for(
        self, client: str, model: Model, on: Container[Backend] | None = None
    ) -> Target:
        self.note_use(client, target := await self._loader.load(client, model, on))
        return target

    def note_use(self, client: str, target: Target) -> None:
        uses = self._last_used[_loaded_as(target)]
        uses.pop(client, None)
        uses[client] = self._scheduler.now()
        if len(uses) > _MOST_USERS:
            del uses[next(iter(uses))]

    async def apply(self, client: str, model: Model, on: Target, seconds: float) -> None:
        """Applies the wish of a client that was served on that target, before its reply ends."""
        if seconds == 0:
            telling = self._unload_own(client, model)[0]
        elif seconds >= _IN_USE_SECONDS or not self._is_shared(client, on):
            telling = [self._tell(model, on, seconds)]
        else:
            return
        if telling:
            await asyncio.wait(telling, timeout=_LONGEST_DELAY_OF_A_REPLY)

    async def unload_for(self, client: str, model: Model) -> None:
        telling, stopping = self._unload_own(client, model)
        await asyncio.gather(*telling, *map(self._supervisor.until_gone, stopping))
        if any(each.is_loaded and self._is_shared(client, each) for each in model.targets):
            message = f"model {model.name} stays loaded, since another client is using it"
            raise ApiError(409, "model_in_use", message)

    def _is_shared(self, client: str, target: Target) -> bool:
        since = self._scheduler.now() - _IN_USE_SECONDS
        uses = self._last_used.get(_loaded_as(target), {})
        # A front that asks in its own name has already looked after its clients.
        others = (name for name in uses if client not in (name, name.partition("\0")[0]))
        return any(uses[name] > since for name in others)

    def _unload_own(
        self, client: str, model: Model
    ) -> tuple[list[asyncio.Task[None]], list[Backend]]:
        """Returns the calls to servers that unload by themselves, and the servers that stop."""
        targets = self._fleet.catalog.latest(model).targets
        own = [each for each in targets if not self._is_shared(client, each)]
        telling = [self._tell(model, each, 0) for each in own if each.is_loaded]
        awaited = {b for waiter in self._scheduler.waiting() for b in waiter.suitable_backends}
        unused = [
            backend
            for backend in {each.backend for each in own}
            if backend.has_process and self._supervisor.can_unload(backend)
            if not (backend.settings.pinned or backend.in_flight or backend in awaited)
        ]
        self._supervisor.unload(unused)
        return telling, unused

    def _tell(self, model: Model, target: Target, seconds: float) -> asyncio.Task[None]:
        return spawn("passing on a keep_alive", self._pass_on(model, target, seconds))

    async def _pass_on(self, model: Model, target: Target, seconds: float) -> None:
        backend = target.backend
        embeds = model.lacks(target, Capability.COMPLETION)
        if backend.settings.pinned:
            return
        try:
            async with asyncio.timeout(_TIMEOUT):
                await target.engine.keep_alive(
                    backend.peer, target.upstream_name, seconds, embeds=embeds
                )
            backend.probe_now.set()
        except (TimeoutError, *PEER_ERRORS):
            self._fleet.hints.give(f"backend {backend.name} did not take a client's `keep_alive`")
