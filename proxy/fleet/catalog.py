"""The models on offer: from a public name to the places that can serve it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from proxy.config.schema import (
    BackendTimeouts,
    Config,
    GpuSettings,
    ModelBackend,
    ModelSettings,
)
from proxy.engines.base import ModelFacts
from proxy.fleet.backend import Backend, Phase

Vocabulary = tuple[str, str, str]
_NOT_RUNNING = (Phase.STOPPED, Phase.STOPPING)


def _smallest(*limits: int | None) -> int | None:
    return min(filter(None, limits), default=None)


@dataclass(eq=False)
class Target:
    """One model on one backend. The settings are those of the config that it was made from."""

    route: "Route"
    backend: Backend
    configured_model: str | None
    configured_window: int | None
    configured_cards: tuple[GpuSettings, ...]
    vram: int | None
    min_free_vram: int | None
    timeouts: BackendTimeouts

    def __post_init__(self) -> None:
        self.configured_cap = _smallest(self.configured_window, self.route.settings.context.limit)
        self.backend.followers.add(self)
        self.follow()

    def follow(self) -> None:
        """Work out what requests read, whenever the backend's facts change."""
        backend = self.backend
        self.model: str = self.configured_model or self._unconfigured_model()  # as sent upstream
        self.facts: ModelFacts = backend.facts_of(self.model)
        self.window = _smallest(self.configured_window, self.facts.window)
        self.cap = _smallest(self.window, self.configured_cap)
        # Targets with one dialect are sent the same body, and with one vocabulary count it alike.
        self.dialect = (
            backend.engine,
            self.model,
            self.facts.can_think,
            self.facts.template_reads_effort,
        )
        self.vocabulary: Vocabulary = (backend.engine.name, self.model, self.facts.fingerprint)

    def is_twin_of(self, other: "Target") -> bool:
        """Whether any prompt has the same room on both."""
        return (
            self.dialect == other.dialect
            and self.cap == other.cap
            and self.backend.shares_context == other.backend.shares_context
        )

    def _unconfigured_model(self) -> str:
        listed = self.backend.facts.models
        if len(listed) == 1 and not self.backend.lists(self.route.name):
            return next(iter(listed))
        return self.route.name

    @property
    def cards(self) -> tuple[GpuSettings, ...]:
        return tuple(self.backend.placed_on.values()) or self.configured_cards

    @property
    def needs_room(self) -> bool:
        """Whether it must be started, or its cards checked, before it can take a request."""
        if self.backend.phase in _NOT_RUNNING:
            return True
        if self.facts.loaded:
            return False
        return bool(self.vram and self.cards) and self.model not in self.backend.may_load


@dataclass(eq=False, slots=True)
class Route:
    name: str
    settings: ModelSettings
    targets: list[Target] = field(default_factory=list)
    fallbacks: list["Route"] = field(default_factory=list)

    @property
    def cap(self) -> int | None:
        """Backends that are down or disabled count, since agents remember a smaller figure."""
        return max(filter(None, (target.cap for target in self.targets)), default=None)


def name_pattern(name: str) -> re.Pattern[str]:
    """`*` stands for any text; nothing else is special."""
    return re.compile(".*".join(map(re.escape, name.split("*"))), re.DOTALL)


class Catalog:
    def __init__(self, config: Config, backends: dict[str, Backend]) -> None:
        self.config = config
        self._backends = backends
        self._cards = config.cards()
        # A server that is not running lists nothing, so it is served under its own name.
        used = {entry.backend for model in config.models.values() for entry in model.backends}
        aliased = {alias for model in config.models.values() for alias in model.aliases}
        started = [n for n, s in config.backends.items() if s.command and n not in used | aliased]
        self.routes = {name: self._configured(name) for name in (*config.models, *started)}
        for route in self.routes.values():
            route.fallbacks = list(dict.fromkeys(self._fallbacks(route)))
        aliases = [(a, route) for route in self.routes.values() for a in route.settings.aliases]
        self._patterns = [(name_pattern(alias), route) for alias, route in aliases if "*" in alias]
        self.names = self.routes | {alias: route for alias, route in aliases if "*" not in alias}
        self._discover()

    def find(self, name: str) -> Route | None:
        if route := self.names.get(name) or self.names.get(f"{name}:latest"):
            return route
        return next((route for pattern, route in self._patterns if pattern.fullmatch(name)), None)

    def _configured(self, name: str) -> Route:
        route = Route(name, self.config.settings_for(name))
        entries = route.settings.backends or tuple(
            ModelBackend(backend=b.name)
            for b in self._backends.values()
            if b.lists(name) or (b.name == name and b.settings.command)
        )
        route.targets = [self._target(route, entry) for entry in entries]
        return route

    def _fallbacks(self, route: Route) -> Iterator[Route]:
        for name in route.settings.fallback:
            yield self.routes[name]
            yield from self._fallbacks(self.routes[name])

    def _discover(self) -> None:
        taken = set(self.names)
        for route in self.routes.values():
            for target in route.targets:
                backend = target.backend
                taken.add(backend.engine.listed_name(target.model, backend.facts) or target.model)
        for name, backend in self._backends.items():
            own = self.config.backends[name].discover
            if not (self.config.discover if own is None else own):
                continue
            for model in backend.facts.models:
                if model in taken:
                    continue
                if model not in self.routes:
                    route = Route(model, self.config.settings_for(model))
                    self.routes[model] = self.names[model] = route
                route = self.routes[model]
                route.targets.append(self._target(route, ModelBackend(backend=name)))

    def _target(self, route: Route, entry: ModelBackend) -> Target:
        settings = self.config.backends[entry.backend]
        return Target(
            route,
            self._backends[entry.backend],
            configured_model=entry.model,
            configured_window=entry.context or settings.context,
            configured_cards=tuple(self._cards[name] for name in settings.gpus),
            vram=entry.vram or settings.vram,
            min_free_vram=settings.min_free_vram,
            timeouts=settings.timeouts.over(self.config.timeouts),
        )
