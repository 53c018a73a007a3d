"""One server, as it is right now. The object outlives any reload that keeps the server."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from enum import StrEnum
from typing import NamedTuple

from proxy.chat.repairs.table import Quirks, with_quirks
from proxy.config.capabilities import Capabilities, Capability
from proxy.config.flags import FlagLimits, LlamaFlags, llama_flags, vllm_flag_limits
from proxy.config.repair_names import Repair
from proxy.config.schema import BackendSettings, GpuSettings
from proxy.core.slots import Slots
from proxy.engines.base import Engine, EngineLoad, ModelFacts, ServerFacts
from proxy.engines.detection import ENGINES
from proxy.fleet.health import Health, State
from proxy.fleet.templates import Templates
from proxy.modelfiles.capabilities import expected_capabilities
from proxy.modelfiles.headers import Header, Unusable
from proxy.modelfiles.memory import VramEstimator
from proxy.upstream.client import Pool
from proxy.upstream.peer import Peer

_UNKNOWN_MODEL = ModelFacts()


class Phase(StrEnum):
    """Of the process. A server that Turnout did not start is never taken to be stopped."""

    STOPPED = "stopped"
    STARTING = "starting"
    RUNNING = "running"
    STOPPING = "stopping"
    FAILED = "failed"  # and backing off
    FALLING_ASLEEP = "falling asleep"
    ASLEEP = "asleep"
    WAKING = "waking"


class Trouble(NamedTuple):
    """What an operator should know, though the state does not show it."""

    name: str
    reason: str


_STATE_IN_PHASE = {
    Phase.STOPPED: State.STOPPED,
    Phase.STARTING: State.LOADING,
    Phase.STOPPING: State.STOPPED,
    Phase.FAILED: State.DOWN,
    Phase.FALLING_ASLEEP: State.ASLEEP,
    Phase.WAKING: State.LOADING,
}


class Backend:
    def __init__(
        self,
        name: str,
        settings: BackendSettings,
        http: Pool,
        on_discovery: Callable[[], None] = lambda: None,
    ) -> None:
        self._http = http
        self._on_discovery = on_discovery  # of anything that targets are made from
        self.engine: Engine = ENGINES["openai"]
        self.facts = ServerFacts()
        # What each model has refused, by its name and fingerprint.
        self.quirks: dict[tuple[str, str], Quirks] = {}
        self.lacks: dict[tuple[str, str], set[Capability]] = {}  # likewise
        self.templates = Templates(on_discovery)
        self.health = Health()
        self.others_load = EngineLoad()  # what callers other than Turnout put on it
        self.requests = Slots()
        self.requests_by_model: dict[str, Slots] = defaultdict(Slots)
        self.pool = Slots()  # of tokens, where its slots share one
        self.has_run_out_of_shared_context = False
        self.probe_now = asyncio.Event()
        self.phase = Phase.STOPPED if settings.command else Phase.RUNNING
        self.start_failure = ""
        self.trouble: Trouble | None = None  # until its next start
        self.placed_on: dict[str, GpuSettings] = {}
        self.may_load: set[str] = set()  # models for which room has been found
        self.last_used = 0.0
        self.twins_before = 0  # backends with the same URL, which a cluster must tell apart
        self.stamp = ""  # of its command and files, to which what was learned belongs
        self.load_seconds = self.wake_seconds = 0.0  # the latest
        self.measured_vram = 0  # if that was more than its config says
        self.given_context = 0  # what `{context}` was at its latest start
        self.window_after_a_restart: int | None = None  # if that can be longer than it is now
        self.has_room_to_grow = False  # with no layers on the CPU
        self.outgrown_by, self.outgrown_at = 0, 0.0
        self.flags: LlamaFlags | None = None
        self.estimator: VramEstimator | None = None
        self.expected_capabilities: Capabilities = {}
        self.told = FlagLimits()  # by its command, for as long as it has not said so itself
        self._told_from: object = None
        self.sleep_mark: str | None = None
        self.vram_to_wake: int | None = None  # if it was seen falling asleep
        # It is making way, so requests that arrive after this time wait for its next turn.
        self.closed_since = math.inf
        self.phase_began = self._seconds_starting = 0.0
        self._url = settings.url
        self._server_key: str | None = None
        self.configure(name, settings)

    def configure(self, name: str, settings: BackendSettings) -> None:
        self.name, self.settings, self.removed = name, settings, False
        self.connect_to(self._url, self._server_key)
        self.learn(self.facts, ENGINES.get(settings.engine))

    def read_command(self, headers: Mapping[str, Header | Unusable]) -> None:
        settings = self.settings
        if (source := (settings, [headers.get(path) for path in self._files])) == self._told_from:
            return
        self.flags = flags = llama_flags(settings)
        self._told_from = (source[0], [headers.get(path) for path in self._files])
        self.estimator = VramEstimator.of(flags, headers, on_cards=bool(settings.cards))
        self.told = vllm_flag_limits(settings)
        self.expected_capabilities = expected_capabilities(flags, self.estimator) if flags else {}
        if flags:
            trained = self.estimator.model.trained_window if self.estimator else None
            window = flags.window(trained) if flags.context else None
            self.told = FlagLimits(window, flags.slots)

    @property
    def _files(self) -> list[str]:
        return self.flags.files if self.flags else []

    def offer(
        self, window: int | None, *, is_running: bool = False, needs_a_restart: bool = False
    ) -> None:
        """The longest that it can be started with, where its command leaves that open."""
        longer = window if needs_a_restart else None
        if (window, longer) != (self.told.window, self.window_after_a_restart):
            self.told, self.window_after_a_restart = self.told._replace(window=window), longer
            self._on_discovery()
        if not is_running:
            self.expect_window(window)

    def expect_window(self, window: int | None) -> None:
        """In place of the one that it had when it last ran."""
        models = {name: replace(each, window=window) for name, each in self.facts.models.items()}
        self.learn(replace(self.facts, models=models))

    def outgrow(self, tokens: int) -> None:
        """It takes no more requests until it has been started again with room for these."""
        self.outgrown_by, self.closed_since = max(self.outgrown_by, tokens), -math.inf
        self.outgrown_at = time.monotonic()

    def learn(self, facts: ServerFacts, engine: Engine | None = None) -> None:
        if facts != self.facts or engine not in (None, self.engine):
            self.facts, self.engine = facts, engine or self.engine
            self._on_discovery()

    def connect_to(self, url: str, server_key: str | None) -> None:
        """`server_key` is the one that its running process was started with."""
        self._url, self._server_key = url, server_key
        key = server_key or self.settings.api_key
        self.peer = Peer(self._http, url, key, self.settings.address)

    def peer_without_a_key(self) -> Peer:
        return Peer(self._http, self.peer.url, None)

    def enter(self, phase: Phase) -> None:
        self._seconds_starting = self.seconds_starting
        self.phase, self.phase_began = phase, time.monotonic()

    def forget_facts(self) -> None:
        self.has_run_out_of_shared_context, self.facts = False, ServerFacts()
        self.stamp, self.load_seconds, self.wake_seconds, self.measured_vram = "", 0.0, 0.0, 0
        self.forget_quirks()
        self.given_context, self.window_after_a_restart = 0, None
        self._on_discovery()

    def learn_quirks(self, model: tuple[str, str], quirks: Quirks) -> list[Repair]:
        """Returns the repairs that are new."""
        known = self.quirks.get(model, ())
        if news := [quirk.repair for quirk in quirks if quirk not in (*known, *self.engine.quirks)]:
            self.quirks[model] = with_quirks(known, quirks)
            self._on_discovery()
        return news

    def learn_lacks(self, model: tuple[str, str], lacks: Iterable[Capability]) -> None:
        self.lacks.setdefault(model, set()).update(lacks)
        self._on_discovery()

    def forget_quirks(self) -> None:
        self.templates.forget()
        if self.quirks or self.lacks:
            self.quirks, self.lacks = {}, {}
            self._on_discovery()

    def ran_out_of_shared_context(self) -> None:
        self.has_run_out_of_shared_context = True
        self._on_discovery()

    def remove(self) -> None:
        self.removed = True

    @property
    def enabled(self) -> bool:
        return self.settings.enabled and not self.removed

    @property
    def has_process(self) -> bool:
        """One that Turnout started."""
        return bool(self.settings.command) and self.phase not in (Phase.STOPPED, Phase.FAILED)

    @property
    def card_names(self) -> list[str]:
        return list(self.placed_on or self.settings.gpus)

    @property
    def in_flight(self) -> int:
        return self.requests.taken

    @property
    def slots(self) -> int | None:
        return self.settings.slots or self.facts.slots or self.told.slots

    @property
    def shares_context(self) -> bool:
        return self.settings.shared_context or self.has_run_out_of_shared_context

    @property
    def seconds_starting(self) -> float:
        """Over its whole life, so that a waiting request can leave this time out."""
        is_starting = self.phase in (Phase.STARTING, Phase.WAKING)
        return self._seconds_starting + (time.monotonic() - self.phase_began if is_starting else 0)

    @property
    def state(self) -> State:
        phase, health = self.phase, self.health
        if phase is not Phase.RUNNING and phase is not Phase.ASLEEP:
            return _STATE_IN_PHASE[phase]
        if self.settings.command and (health.is_unreachable or health.has_lost_its_gpu):
            return State.LOADING  # it is about to be started again, so requests may wait
        return State.ASLEEP if phase is Phase.ASLEEP and health.state is State.UP else health.state

    @property
    def state_reason(self) -> str:
        return self.start_failure if self.phase is Phase.FAILED else self.health.reason

    @property
    def evictable_vram(self) -> int:
        """What it would unload by itself, to load another model."""
        return sum(model.vram for model in self.facts.models.values() if model.loaded)

    @property
    def reports_window(self) -> bool:
        tells_once_loaded = self.engine.window_needs_loading or self.facts.has_slots_by_model
        windows = (self.told.window, *(each.window for each in self.facts.models.values()))
        return tells_once_loaded or any(windows)

    @property
    def reports_slots(self) -> bool:
        return self.slots is not None or self.facts.has_slots_by_model

    @property
    def has_free_slot(self) -> bool:
        return self.requests.has_room(self.slots)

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
                self.learn(replace(self.facts, models={**self.facts.models, name: facts}))
