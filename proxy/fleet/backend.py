"""One server, as it is right now. The object outlives any reload that keeps the server."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from proxy.chat.repairs.table import Quirks, with_quirks
from proxy.config.capabilities import Capability
from proxy.config.repair_names import Repair
from proxy.config.schema import BackendSettings
from proxy.core.slots import Slots
from proxy.engines.base import Engine, EngineLoad, ModelFacts, ServerFacts
from proxy.engines.detection import ENGINES
from proxy.fleet.command_facts import CommandFacts
from proxy.fleet.health import Health, State
from proxy.fleet.lifecycle import ABSENT, Lifecycle, Phase, Unmanaged
from proxy.fleet.templates import Templates
from proxy.modelfiles.headers import Header, Unusable
from proxy.upstream.client import Pool
from proxy.upstream.peer import Peer

_UNKNOWN_MODEL = ModelFacts()
_STATE_IN_PHASE = {
    Phase.STOPPED: State.STOPPED,
    Phase.STARTING: State.LOADING,
    Phase.STOPPING: State.STOPPED,
    Phase.FAILED: State.DOWN,
    Phase.FALLING_ASLEEP: State.ASLEEP,
    Phase.WAKING: State.LOADING,
}


class Backend:
    """Owns what one server has reported or shown: its engine, models, refusals and health.

    Nothing that Turnout plans is written into that. Plans and phases belong to hosting, and are
    read through `lifecycle`. Only the scheduler takes and gives back the slots.
    """

    def __init__(
        self,
        name: str,
        settings: BackendSettings,
        http: Pool,
        on_news: Callable[[], None] = lambda: None,
        own_id: str = "",
    ) -> None:
        self._http = http
        self._own_id = own_id  # This is the id of the Turnout that has it.
        self._on_news = on_news  # It is called when anything that targets are made from changes.
        self._url = settings.url
        self._server_key: str | None = None
        self.command = CommandFacts()
        self.lifecycle: Lifecycle = Unmanaged(Phase.STOPPED if settings.command else Phase.RUNNING)

        self.engine: Engine = ENGINES["openai"]
        self.facts = ServerFacts()
        # These hold what each model has refused, by its name and fingerprint.
        self.quirks: dict[tuple[str, str], Quirks] = {}
        self.lacks: dict[tuple[str, str], set[Capability]] = {}
        self.templates = Templates(on_news)
        self.has_run_out_of_shared_context = False
        self.health = Health()
        self.others_load = EngineLoad()  # This comes from callers other than Turnout.
        self.probe_now = asyncio.Event()
        # A machine that falls asleep or loses power closes no connection, so attempts ask to hear.
        self.on_vanishing: set[Callable[[], None]] = set()

        self.requests = Slots()
        self.requests_by_model: dict[str, Slots] = defaultdict(Slots)
        self.readings_ahead = Slots()  # These take no slot from a request.
        self.pool = Slots()  # It counts tokens, where the slots share one pool of them.
        self._last_request = 0.0
        self.configure(name, settings)

    # The config and hosting

    def configure(self, name: str, settings: BackendSettings) -> None:
        self.name = name
        self.settings = settings
        self.removed = False
        self._connect()
        self.learn(self.facts, ENGINES.get(settings.engine))

    def read_command(self, headers: Mapping[str, Header | Unusable]) -> None:
        self.command = self.command.updated(self.settings, headers)

    def remove(self) -> None:
        self.removed = True

    def hand_to(self, owner: Lifecycle) -> None:
        self.lifecycle = owner

    def expect_a_process(self, url: str, server_key: str | None) -> None:
        """A new one is about to listen there, with that key."""
        self._url = url
        self._server_key = server_key
        self.health = Health()
        self._connect()

    def _connect(self) -> None:
        admin_key = self.settings.admin_key
        self.peer = self._peer_with(self._server_key or self.settings.api_key)
        self.admin_peer = self._peer_with(admin_key) if admin_key else None

    def _peer_with(self, key: str | None) -> Peer:
        at = self.settings.address
        hangs_up = self.settings.wake is not None
        return Peer(self._http, self._url, key, at, own_id=self._own_id, hangs_up=hangs_up)

    def peer_without_a_key(self) -> Peer:
        return Peer(self._http, self.peer.url, None)

    # What the server reports

    def learn(self, facts: ServerFacts, engine: Engine | None = None) -> None:
        is_news = facts != self.facts or engine not in (None, self.engine)
        self.facts = facts
        self.engine = engine or self.engine
        if is_news:
            self._on_news()

    def note_vanishing(self) -> None:
        for tell in self.on_vanishing:
            tell()

    def learn_others_load(self, load: EngineLoad) -> None:
        self.others_load = load

    def learn_quirks(self, model: tuple[str, str], quirks: Quirks) -> list[Repair]:
        """Returns the repairs that are new."""
        known = self.quirks.get(model, ())
        if news := [quirk.repair for quirk in quirks if quirk not in (*known, *self.engine.quirks)]:
            self.quirks[model] = with_quirks(known, quirks)
            self._on_news()
        return news

    def learn_lacks(self, model: tuple[str, str], lacks: Iterable[Capability]) -> None:
        self.lacks.setdefault(model, set()).update(lacks)
        self._on_news()

    def ran_out_of_shared_context(self) -> None:
        self.has_run_out_of_shared_context = True
        self._on_news()

    def forget_quirks(self) -> None:
        self.templates.forget()
        if self.quirks or self.lacks:
            self.quirks = {}
            self.lacks = {}
            self._on_news()

    def forget_facts(self) -> None:
        self.facts = ServerFacts()
        self.has_run_out_of_shared_context = False
        self.forget_quirks()
        self._on_news()

    async def prepare(self, model: str) -> None:
        """Learn what only a picked backend may be asked."""
        if name := self.engine.listed_name(model, self.facts):
            known = self.facts.models[name]
            facts = await self.engine.prepare(self.peer, name, known)
            if facts is not known:
                self.learn(replace(self.facts, models={**self.facts.models, name: facts}))

    # How it stands

    def note_use(self, now: float) -> None:
        self._last_request = now

    @property
    def last_used(self) -> float:
        """A server that has had no request since it became ready counts as used then."""
        return max(self._last_request, self.lifecycle.ready_since)

    @property
    def enabled(self) -> bool:
        return self.settings.enabled and not self.removed

    @property
    def phase(self) -> Phase:
        return self.lifecycle.phase

    @property
    def has_process(self) -> bool:
        """Whether a process that Turnout started for it is there."""
        return bool(self.settings.command) and self.phase not in ABSENT

    @property
    def is_away(self) -> bool:
        """Whether its machine is taken to be asleep, and can be woken."""
        return self.settings.wake is not None and self.health.is_silent

    @property
    def is_this_turnout(self) -> bool:
        return self.facts.machine is not None and self.facts.machine.turnout == self._own_id

    @property
    def card_names(self) -> list[str]:
        return list(self.lifecycle.placed_on or self.settings.gpus)

    @property
    def in_flight(self) -> int:
        return self.requests.taken

    @property
    def slots(self) -> int | None:
        return self.settings.slots or self.facts.slots or self.command.limits.slots

    @property
    def has_free_slot(self) -> bool:
        return self.requests.has_room(self.slots)

    @property
    def shares_context(self) -> bool:
        return self.settings.shared_context or self.has_run_out_of_shared_context

    @property
    def state(self) -> State:
        """What its phase and its health together mean for a request."""
        phase = self.lifecycle.phase
        health = self.health
        if phase in _STATE_IN_PHASE:
            return _STATE_IN_PHASE[phase]
        if self.settings.command and (health.is_unreachable or health.has_lost_its_gpu):
            return State.LOADING  # It is about to be started again, so requests may wait.
        if health.state is State.UP:
            return State.ASLEEP if phase is Phase.ASLEEP else State.UP
        return State.ASLEEP if self.is_away else health.state

    @property
    def state_reason(self) -> str:
        return self.lifecycle.start_failure if self.phase is Phase.FAILED else self.health.reason

    @property
    def evictable_vram(self) -> int:
        """What it would unload by itself, to load another model."""
        return sum(model.vram for model in self.facts.models.values() if model.loaded)

    @property
    def reports_window(self) -> bool:
        tells_once_loaded = self.engine.window_needs_loading or self.facts.has_slots_by_model
        return tells_once_loaded or any(
            map(self.window_with, (_UNKNOWN_MODEL, *self.facts.models.values()))
        )

    @property
    def reports_slots(self) -> bool:
        return self.slots is not None or self.facts.has_slots_by_model

    def window_with(self, model: ModelFacts) -> int | None:
        """The reported window counts, unless it is that of a process which has been replaced."""
        plan = self.lifecycle.window
        reported = None if plan.is_newer_than_its_report else model.window
        return reported or plan.expected or self.command.limits.window

    def lists(self, model: str) -> bool:
        return self.engine.listed_name(model, self.facts) is not None

    def facts_of(self, model: str) -> ModelFacts:
        models = self.facts.models
        if name := self.engine.listed_name(model, self.facts):
            return models[name]
        # A server with one model serves it under any name, though a Turnout does not.
        is_the_only_one = len(models) == 1 and not self.engine.is_turnout
        return next(iter(models.values())) if is_the_only_one else _UNKNOWN_MODEL
