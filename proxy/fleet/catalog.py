"""The models on offer, worked out from the config and from what the backends have reported.

When either of those changes, `resolve` gives a new catalog.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from proxy.chat.repairs.table import with_quirks
from proxy.config.capabilities import PUBLISHED, Capability
from proxy.config.model_settings import ModelBackend, ModelSettings
from proxy.config.repair_names import Repair
from proxy.config.schema import ClientSettings, Config, GpuSettings
from proxy.config.values import name_pattern
from proxy.engines.base import EngineLoad
from proxy.engines.machine_report import Offer
from proxy.fleet.backend import Backend
from proxy.fleet.folder_backends import FolderBackend
from proxy.fleet.health import State
from proxy.fleet.lifecycle import Phase
from proxy.fleet.templates import EngineRenderer, Replies
from proxy.gpus.monitor import GpuMonitor
from proxy.modelfiles.hub_names import HubName

Vocabulary = tuple[str, str, str]
_MLX_MODEL = re.compile(r"mlx_lm\b.*\0--model[\0=]([^\0]+)")
_SENSES = (Capability.VISION, Capability.AUDIO)
_OF_CHATS = (Capability.VISION, Capability.THINKING)
_NOT_RUNNING = (Phase.STOPPED, Phase.STOPPING, Phase.FALLING_ASLEEP, Phase.ASLEEP)


def _smallest(*limits: int | None) -> int | None:
    return min(filter(None, limits), default=None)


def _name_on(backend: Backend, name: str) -> str:
    """What a backend that does not list this model is likely to call it."""
    listed = [each for each, facts in backend.facts.models.items() if not facts.comes_back]
    if backend.lists(name):
        return name
    # mlx-lm would download any other name. It lists its cache, and a folder that it was given.
    if started_with := _MLX_MODEL.search("\0".join(backend.settings.command or ())):
        return started_with[1]
    folders = [each for each in listed if each.startswith("/") and backend.engine.name == "openai"]
    return next((names[0] for names in (listed, folders) if len(names) == 1), name)


class Target:
    """One model on one backend.

    Its attributes are fixed when the catalog is made. Its properties read the backend as it is now.
    """

    def __init__(
        self, config: Config, name: str, limit: int | None, entry: ModelBackend, backend: Backend
    ) -> None:
        self._made_from = (config, name, limit, entry, backend)
        self.engine = engine = backend.engine
        settings = config.backends[entry.backend]
        self.backend = backend
        self.entry = entry
        self.key = (name, backend, entry.model)  # The key is the same in every catalog.
        self.upstream_name = entry.model or _name_on(backend, name)
        self.facts = facts = backend.facts_of(self.upstream_name)
        self.model_key = (self.upstream_name, facts.fingerprint)
        self.served_name = facts.alias_of or self.upstream_name
        # It is empty unless the backend runs each model apart, with slots of its own.
        self.own_server = self.served_name if backend.facts.has_slots_by_model else ""
        self.requests = backend.requests_by_model[self.served_name]
        self.configured_cap = _smallest(entry.context or settings.context, limit)
        self.window = _smallest(entry.context or settings.context, backend.window_with(facts))
        self.cap = _smallest(
            backend.lifecycle.window.after_a_restart or self.window, self.configured_cap
        )
        # Another Turnout counts exactly, so only a lower cap of this one is enforced here.
        self.fits_by_itself = engine.is_turnout and self.cap == facts.window
        self.can_grow = bool(self.window and self.cap and self.window < self.cap)
        self.shares_context = backend.shares_context
        self.vram = entry.vram or settings.vram
        self.min_free_vram = settings.min_free_vram
        self.timeouts = settings.timeouts.over(config.timeouts)
        self._configured_cards = tuple(map(config.card, settings.gpus))
        self._is_on_a_disabled_card = not all(card.enabled for card in self._configured_cards)
        self.template = template = backend.templates.of(self.model_key)
        learned = backend.quirks.get(self.model_key, engine.quirks)
        self.quirks = with_quirks(template.quirks, learned) if template.quirks else learned
        self.surely_lacks = {*engine.lacks, *backend.lacks.get(self.model_key, ())}
        denied = dict.fromkeys(self.surely_lacks, False)
        self.capabilities = {**backend.command.capabilities, **facts.capabilities, **denied}
        # Targets with one dialect are sent the same body, with one shape they give it the same
        # room, and with one vocabulary they count it alike.
        thinking = (
            facts.can_think,
            facts.template_reads_effort,
            template.reads_effort,
            template.frame,
        )
        self.dialect = (engine, self.upstream_name, *thinking, self.quirks)
        self.shape = (*self.dialect, self.cap, self.window, self.shares_context)
        self.vocabulary: Vocabulary = (self.engine.name, self.upstream_name, facts.fingerprint)

    def as_it_is_now(self) -> "Target":
        """Makes it again under the same config, with what its backend has reported since."""
        return Target(*self._made_from)

    @property
    def awaits_examination(self) -> bool:
        """Whether `examined` could give more than this target knows already."""
        if self.template.is_examined or not self.engine.renders_prompts:
            return False
        templates = self.backend.templates
        return templates.is_due(self.model_key) or templates.of(self.model_key).is_examined

    async def examined(self) -> "Target":
        """Returns the target with the facts of its template, if they can be had.

        This may wake its model.
        """
        if not self.awaits_examination:
            return self
        backend = self.backend
        swaps_models = self.engine.window_needs_loading or backend.facts.has_slots_by_model
        renderer = EngineRenderer(
            self.engine,
            backend.peer,
            self.upstream_name,
            self.facts,
            loading_timeout=self.timeouts.first_token,
            may_ask=lambda: not swaps_models or self.requests.taken > 0,
        )
        await backend.templates.examine(self.model_key, renderer)
        is_news = backend.templates.of(self.model_key).is_examined
        return self.as_it_is_now() if is_news else self

    @property
    def size(self) -> int:
        """Returns the bytes of its model's file, or 0 if they are unknown."""
        files = self.backend.command.estimator
        return files.model.size if files else self.facts.size

    @property
    def replies(self) -> Replies:
        return self.backend.templates.replies_of(self.model_key)

    @property
    def offer(self) -> Offer | None:
        """What another Turnout last said of the model."""
        machine = self.backend.facts.machine
        return machine.offers.get(self.upstream_name) if machine else None

    @property
    def via(self) -> tuple[str, ...]:
        """The ids of the Turnouts that a request may reach through it."""
        if (machine := self.backend.facts.machine) is None:
            return ()
        return (machine.turnout, *(self.offer.via if self.offer else ()))

    def leads_to(self, turnouts: Collection[str]) -> bool:
        return any(each in turnouts for each in self.via)

    @property
    def obstacle(self) -> str:
        """Why its machine would probably not serve a request now."""
        backend = self.backend
        if backend.is_away:
            return backend.lifecycle.start_failure if backend.lifecycle.is_unlikely_to_wake else ""
        if offer := self.offer:
            return offer.obstacle
        is_starting = backend.facts.machine and backend.facts.machine.is_starting
        return "it has just started, and does not list the model yet" if is_starting else ""

    @property
    def others_load(self) -> EngineLoad:
        """The requests of callers other than this Turnout."""
        offer = self.offer
        return EngineLoad(offer.running, offer.waiting) if offer else self.backend.others_load

    def free_vram(self, gpus: GpuMonitor) -> int | None:
        if cards := self.cards:
            return gpus.free_on_tightest(cards)
        return offer.free_vram_bytes if (offer := self.offer) else None

    @property
    def slots(self) -> int | None:
        return (
            _smallest(self.facts.slots, self.backend.slots)
            if self.own_server
            else self.backend.slots
        )

    @property
    def in_use(self) -> int:
        """How many requests share its slots."""
        return (self.requests if self.own_server else self.backend.requests).in_use

    @property
    def occupancy(self) -> tuple[int | None, int]:
        """Its slots and how many are taken: the model's own if it has them, or the backend's."""
        backend = self.backend
        if self.facts.slots and backend.has_free_slot:
            return self.facts.slots, self.requests.in_use
        return backend.slots, backend.requests.in_use

    @property
    def has_free_slot(self) -> bool:
        return self.backend.has_free_slot and self.requests.has_room(self.facts.slots)

    def can_continue(self, *, thinking: bool) -> bool:
        if offer := self.offer:
            return offer.continues_thinking if thinking else offer.continues_answers
        keeps_thought = self.engine.continues_thinking and self.template.frame is not None
        is_able = keeps_thought if thinking else self.engine.continues_answers
        return is_able and all(quirk.repair is not Repair.PREFILL for quirk in self.quirks)

    @property
    def cards(self) -> tuple[GpuSettings, ...]:
        placed_on = self.backend.lifecycle.placed_on
        return tuple(placed_on.values()) if placed_on else self._configured_cards

    @property
    def is_loaded(self) -> bool:
        is_up = self.backend.enabled and self.backend.state is State.UP
        return is_up and self.facts.loaded and not self.needs_room

    @property
    def needs_room(self) -> bool:
        """Whether it must be started, or its cards checked, before it can take a request."""
        backend = self.backend
        lifecycle = backend.lifecycle
        if lifecycle.phase in _NOT_RUNNING or self._is_on_a_disabled_card:
            return True
        if backend.settings.wake and backend.is_away:
            return lifecycle.phase is not Phase.WAKING
        if self.facts.loaded:
            return False
        has_a_size = self.vram or (lifecycle.measurements.vram and len(backend.facts.models) == 1)
        return bool(has_a_size and self.cards) and self.upstream_name not in lifecycle.may_load

    def is_outgrown_by(self, tokens: int) -> bool:
        """Whether its server must be started again, with a longer window, to hold so many."""
        plan = self.backend.lifecycle.window
        return bool(plan.after_a_restart and plan.expected and tokens > plan.expected)


@dataclass(frozen=True, eq=False)
class Model:
    name: str
    settings: ModelSettings
    targets: tuple[Target, ...]
    fallbacks: tuple["Model", ...] = ()

    @cached_property
    def unlike_targets(self) -> tuple[Target, ...]:
        """Returns one target of each shape."""
        return tuple({target.shape: target for target in self.targets}.values())

    @cached_property
    def positions(self) -> dict[Backend, int]:
        return {target.backend: position for position, target in enumerate(self.targets)}

    @property
    def cap(self) -> int | None:
        """Backends that are down or disabled count, since agents remember a smaller figure."""
        return max(filter(None, (target.cap for target in self.targets)), default=None)

    @property
    def size(self) -> int:
        return max((target.size for target in self.targets), default=0)

    @property
    def file_written(self) -> float | None:
        """Returns when its newest file was written, if Turnout can see any."""
        files = (target.backend.command.estimator for target in self.targets)
        return max((each.model.written / 1e9 for each in files if each), default=None)

    def lacks(self, target: Target, capability: Capability) -> bool:
        """The config's list wins, but does not hide a difference between the backends."""
        is_denied = target.capabilities.get(capability) is False
        given = self.settings.capabilities
        if given is None or capability in target.surely_lacks:
            return is_denied
        if capability in given:
            return is_denied and capability in self._reported
        return is_denied or capability in _SENSES

    @cached_property
    def _reported(self) -> set[Capability]:
        return {each for t in self.targets for each, has in t.capabilities.items() if has}

    @cached_property
    def ever_lacking(self) -> frozenset[Capability]:
        """Returns the capabilities that at least one of its targets lacks."""
        return frozenset(c for c in Capability if any(self.lacks(t, c) for t in self.targets))

    @cached_property
    def capabilities(self) -> list[Capability]:
        """Those that it is known to have. It sees and hears by its fallbacks too."""
        own = self._reported if self.settings.capabilities is None else self.settings.capabilities
        lent = {each for model in self.fallbacks for each in model.capabilities if each in _SENSES}
        return [each for each in PUBLISHED if each in own or each in lent]

    @cached_property
    def usable(self) -> list[Capability]:
        """This is for clients that take an absent capability for a lack, not for unknown."""
        chatting = [t for t in self.targets if not self.lacks(t, Capability.COMPLETION)]
        if self.settings.capabilities is not None or not chatting:
            return self.capabilities
        silent = [t for t in chatting if not (t.facts.capabilities or t.backend.command.flags)]
        likely = {each for t in silent for each in _OF_CHATS if not self.lacks(t, each)}
        makes_up_for_tools = Repair.TOOLS_IN_PROMPT in self.settings.repair
        if makes_up_for_tools or not all(self.lacks(t, Capability.TOOLS) for t in chatting):
            likely.add(Capability.TOOLS)
        return [each for each in PUBLISHED if each in self.capabilities or each in likely]

    def is_open_to(self, client: ClientSettings) -> bool:
        if client.models is None:
            return True
        names = (self.name, self.name.removesuffix(":latest"), *self.settings.aliases)
        return any(name_pattern(each).fullmatch(name) for each in client.models for name in names)


class Catalog:
    def __init__(self, config: Config, models: dict[str, Model], names: dict[str, Model]) -> None:
        self.config = config
        self.models = models
        self.names = names  # They include the aliases.
        aliases = ((alias, model) for model in models.values() for alias in model.settings.aliases)
        self._patterns = [(name_pattern(alias), model) for alias, model in aliases if "*" in alias]

    def find(self, name: str) -> Model | None:
        return self.named(name) or next(
            (model for pattern, model in self._patterns if pattern.fullmatch(name)), None
        )

    def named(self, name: str) -> Model | None:
        """It follows no alias that has a wildcard."""
        names = self.names
        if model := names.get(name) or names.get(f"{name}:latest"):
            return model
        if model := names.get(name.removesuffix(":latest")):  # Ollama's clients add this tag.
            return model
        return self._pulled_as(name)

    def _pulled_as(self, name: str) -> Model | None:
        """Ollama's clients ask for a model by the name under which they pulled it."""
        if (hub_name := HubName.of(name)) is None:
            return None
        models = {
            settings.model.path: model
            for model in reversed(self.models.values())
            for target in model.targets
            if isinstance(settings := target.backend.settings, FolderBackend)
        }
        meant = map(models.__getitem__, hub_name.among(filter(hub_name.holds, models)))
        return max(meant, key=lambda model: model.file_written or 0, default=None)

    def latest(self, model: Model) -> Model:
        """It follows no alias, since that is another model, which a client may not use."""
        if model.name in self.models:
            return self.models[model.name]
        # It is gone, and a server that lists other models now would answer with one of those.
        kept = [
            t
            for t in model.targets
            if not t.backend.facts.models or t.backend.lists(t.upstream_name)
        ]
        return model if len(kept) == len(model.targets) else replace(model, targets=tuple(kept))


def resolve(config: Config, backends: Mapping[str, Backend]) -> Catalog:
    """A pure function of the config and of each backend's engine and facts."""
    # A server that is not running lists nothing, so it is served under its own name.
    used = {entry.backend for model in config.models.values() for entry in model.backends}
    used |= {alias for model in config.models.values() for alias in model.aliases}
    started = [name for name, each in config.backends.items() if each.command and name not in used]
    built: dict[str, Model] = {}
    named = {name: _model(config, backends, name, built) for name in (*config.models, *started)}
    aliases = {a: model for model in named.values() for a in model.settings.aliases if "*" not in a}
    unused = _unused_listings(config, backends, named | aliases)
    discovered = {
        name: _model(config, backends, name, built, each) for name, each in unused.items()
    }
    return Catalog(config, named | discovered, named | aliases | discovered)


def _model(
    config: Config,
    backends: Mapping[str, Backend],
    name: str,
    built: dict[str, Model],
    found_on: Sequence[ModelBackend] = (),
) -> Model:
    if name not in built:
        settings = config.settings_for(name)
        entries = (
            found_on
            or settings.backends
            or [
                ModelBackend(backend=each)
                for each, backend in backends.items()
                if (backend.lists(name) and not backend.facts_of(name).comes_back)
                or (each == name and config.backends[each].command)
            ]
        )
        limit = settings.context.limit
        # A folder's backend may be missing.
        present = (each for each in entries if each.backend in backends)
        targets = (Target(config, name, limit, each, backends[each.backend]) for each in present)
        fallbacks = (_model(config, backends, each, built) for each in settings.fallback)
        chain = dict.fromkeys(model for each in fallbacks for model in (each, *each.fallbacks))
        built[name] = Model(name, settings, tuple(targets), tuple(chain))
    return built[name]


def _unused_listings(
    config: Config, backends: Mapping[str, Backend], named: dict[str, Model]
) -> dict[str, list[ModelBackend]]:
    """Each model that a backend lists and no entry uses or names, with the backends that do."""
    taken = set(named)
    found = defaultdict(list)
    for target in (target for model in named.values() for target in model.targets):
        name = target.upstream_name
        taken.add(target.engine.listed_name(name, target.backend.facts) or name)
    for name, backend in backends.items():
        own = config.backends[name].discover
        if config.discover if own is None else own:
            for model, facts in backend.facts.models.items():
                if model not in taken and not facts.comes_back:
                    found[model].append(ModelBackend(backend=name))
    return found
