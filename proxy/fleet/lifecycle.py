"""The phases of a server, and what the rest of Turnout may see of them.

Each backend's lifecycle is owned by its `ManagedServer` in `hosting/`. Nothing else changes it.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple, Protocol

from proxy.config.schema import GpuSettings


class Phase(StrEnum):
    """A server that Turnout did not start is never taken to be stopped."""

    STOPPED = "stopped"
    STARTING = "starting"
    RUNNING = "running"
    STOPPING = "stopping"
    FAILED = "failed"  # It is tried again after a pause.
    FALLING_ASLEEP = "falling asleep"
    ASLEEP = "asleep"
    WAKING = "waking"


NEXT_PHASES = {
    # It fails with no start if the cards that it has not yet failed on have no room.
    Phase.STOPPED: {Phase.STARTING, Phase.FAILED},
    # It goes back to stopped if the start is called off, or if another card may do better.
    Phase.STARTING: {Phase.RUNNING, Phase.STOPPED, Phase.FAILED, Phase.STOPPING},
    # It goes straight to asleep if someone else has put it, or its machine, to sleep.
    Phase.RUNNING: {Phase.STOPPING, Phase.FALLING_ASLEEP, Phase.ASLEEP},
    Phase.STOPPING: {Phase.STOPPED},
    # After its pause, it goes back to where it was before the start or the waking.
    Phase.FAILED: {Phase.STOPPED, Phase.ASLEEP},
    # It goes back to running if other callers are using it, or if it cannot sleep.
    Phase.FALLING_ASLEEP: {Phase.ASLEEP, Phase.RUNNING},
    Phase.ASLEEP: {Phase.WAKING, Phase.RUNNING, Phase.STOPPING},
    # If waking fails, a server that Turnout started is stopped, and any other has failed.
    # It goes back to asleep if its machine stays away, or if only its machine has woken.
    Phase.WAKING: {Phase.RUNNING, Phase.STOPPING, Phase.FAILED, Phase.ASLEEP},
}
ARRIVING = (Phase.STARTING, Phase.WAKING)
LEAVING = (Phase.STOPPING, Phase.FALLING_ASLEEP)
ABSENT = (Phase.STOPPED, Phase.FAILED)


class StopReason(StrEnum):
    """Why a server is stopped or put to sleep."""

    IDLE = "idle"
    EVICTED = "evicted"
    COMFYUI = "comfyui"
    UNLOADED = "unloaded"
    CONFIG = "config"
    WINDOW = "window"
    EXITED = "exited"
    UNRESPONSIVE = "unresponsive"
    SHUTDOWN = "shutdown"


EVICTIONS = (StopReason.EVICTED, StopReason.COMFYUI)
REASONS_TO_SLEEP = (StopReason.IDLE, *EVICTIONS, StopReason.UNLOADED, StopReason.CONFIG)


class TroubleKind(StrEnum):
    CRASHED = "crashed"
    UNRESPONSIVE = "unresponsive"
    NO_ROOM = "no room"
    NO_MODELS = "no models"
    SHORT_OF_MEMORY = "short of memory"
    CANNOT_SERVE = "cannot serve"
    FAILED_START = "failed to start"
    NO_CARD = "card taken back"


class Trouble(NamedTuple):
    """What an operator should know, though the state does not show it."""

    kind: TroubleKind
    reason: str


class WindowPlan(NamedTuple):
    """What Turnout expects of a window that the server's command leaves open."""

    expected: int | None = None  # This is the window of its process, or else of its next one.
    is_newer_than_its_report: bool = False
    after_a_restart: int | None = None  # This is set only if a restart could give a longer one.
    has_room_to_grow: bool = False  # A longer one would keep every layer on the cards.


class Measurements(NamedTuple):
    """What Turnout has found out by running a server. It is kept in the state folder."""

    stamp: str = ""  # The rest holds only for the command and the files that have this stamp.
    load_seconds: float = 0.0
    wake_seconds: float = 0.0
    vram: int = 0  # This is on each card, and is 0 unless it took more than its config says.
    context: int = 0  # This filled in `{context}` when `vram` was measured.
    sleep_mark: str | None = None  # The engine needs this to tell whether it still sleeps.
    vram_to_wake: int | None = None


class Lifecycle(Protocol):
    """A read-only view. Its methods only bring news, and the owner decides what follows."""

    @property
    def phase(self) -> Phase: ...

    @property
    def phase_began(self) -> float: ...

    @property
    def seconds_starting(self) -> float:
        """This covers its whole life, so that a waiting request can leave the time out."""

    @property
    def ready_since(self) -> float: ...

    @property
    def closed_since(self) -> float:
        """Requests that came after this moment wait for its next turn. It is infinite if open."""

    @property
    def start_failure(self) -> str: ...

    @property
    def is_unlikely_to_wake(self) -> bool:
        """Its machine has lately failed to, so it is tried only when nothing else can serve."""

    @property
    def wake_failed_at(self) -> float:
        """A request that is older than this has waited for its machine in vain."""

    @property
    def trouble(self) -> Trouble | None: ...

    @property
    def placed_on(self) -> Mapping[str, GpuSettings]:
        """The cards of a process that Turnout started, by name."""

    @property
    def may_load(self) -> frozenset[str]:
        """The models that it may now load by itself, since room has been found for them."""

    @property
    def window(self) -> WindowPlan: ...

    @property
    def measurements(self) -> Measurements: ...

    def recall(self, saved: Measurements) -> None: ...

    async def check_sleep(self) -> None:
        """A probe has reached it, and someone else may have put it to sleep or woken it."""

    def note_refused_connection(self) -> None: ...


@dataclass(frozen=True)
class Unmanaged:
    """The lifecycle of a backend that nothing hosts, as in `turnout check`."""

    phase: Phase
    phase_began: float = 0.0
    seconds_starting: float = 0.0
    ready_since: float = 0.0
    closed_since: float = math.inf
    start_failure: str = ""
    is_unlikely_to_wake: bool = False
    wake_failed_at: float = -math.inf
    trouble: Trouble | None = None
    placed_on: Mapping[str, GpuSettings] = field(default_factory=dict)
    may_load: frozenset[str] = frozenset()
    window: WindowPlan = field(default_factory=WindowPlan)
    measurements: Measurements = field(default_factory=Measurements)

    def recall(self, saved: Measurements) -> None:
        return

    async def check_sleep(self) -> None:
        return

    def note_refused_connection(self) -> None:
        return
