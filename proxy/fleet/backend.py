"""One server, as it is right now. The object outlives a reload while its name and URL stay."""

import asyncio
from dataclasses import replace

import httpx

from proxy.config.schema import BackendSettings
from proxy.engines.base import Engine, Load, ModelFacts, ServerFacts
from proxy.engines.detection import ENGINES
from proxy.engines.peer import Peer
from proxy.fleet.health import Health

_UNKNOWN_MODEL = ModelFacts()


class Backend:
    def __init__(self, name: str, settings: BackendSettings, http: httpx.AsyncClient) -> None:
        self.name = name
        self._http = http
        self.engine: Engine = ENGINES["openai"]
        self.facts = ServerFacts()
        self.health = Health()
        self.others_load = Load()  # what callers other than Turnout put on it
        self.in_flight = 0
        self.tokens_in_flight = 0
        self.ran_out_of_shared_context = False
        self.removed = False
        self.probe_now = asyncio.Event()
        self.configure(settings)

    def configure(self, settings: BackendSettings) -> None:
        self.settings = settings
        self.peer = Peer(self._http, settings.url, settings.api_key)
        self.engine = ENGINES.get(settings.engine, self.engine)

    @property
    def enabled(self) -> bool:
        return self.settings.enabled and not self.removed

    @property
    def slots(self) -> int | None:
        return self.settings.slots or self.facts.slots

    @property
    def has_free_slot(self) -> bool:
        slots = self.slots
        return slots is None or self.in_flight < slots

    @property
    def shares_context(self) -> bool:
        return self.settings.shared_context or self.ran_out_of_shared_context

    def lists(self, model: str) -> bool:
        return self.engine.listed_name(model, self.facts) is not None

    def facts_of(self, model: str) -> ModelFacts:
        models = self.facts.models
        if name := self.engine.listed_name(model, self.facts):
            return models[name]
        # A server with one model serves it under any name.
        return next(iter(models.values())) if len(models) == 1 else _UNKNOWN_MODEL

    async def prepare(self, model: str) -> None:
        """Learn what only a picked backend may be asked."""
        if name := self.engine.listed_name(model, self.facts):
            known = self.facts.models[name]
            facts = await self.engine.prepare(self.peer, name, known)
            if facts is not known:
                self.facts = replace(self.facts, models={**self.facts.models, name: facts})
