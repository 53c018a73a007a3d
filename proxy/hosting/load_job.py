"""What is to be loaded, and each thing that can be decided about it."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from proxy.config.schema import GpuSettings
from proxy.hosting.snapshot import CardSnapshot, ServerId, ServerSnapshot


class VramNeed(NamedTuple):
    on_each: int | None  # This is for each of its cards, and is None while nothing is known.
    is_firm: bool = True  # Otherwise it is an estimate, and the server may be started into less.
    is_snug: bool = False  # It needs no margin, unless the config sets one.

    def margin_on(self, card: GpuSettings) -> int:
        return 0 if self.is_snug and "margin" not in card.model_fields_set else card.margin


class LoadKind(Enum):
    START = auto()
    WAKE = auto()
    SELF_LOAD = auto()  # A server that runs already is allowed to load the model by itself.
    RESTART = auto()  # A request needs a longer window than the running process has.


@dataclass(frozen=True, slots=True)
class LoadJob:
    """One way to bring a model onto cards."""

    kind: LoadKind
    server: ServerId
    cards: tuple[str, ...]  # It may use any of the cards with these names.
    card_count: int
    need: VramNeed
    can_begin: bool = True  # Otherwise the server is still in the midst of another change.
    group: str | None = None
    model: str = ""
    context: int = 0  # This fills in `{context}`.
    frees_by_itself: int = 0  # The server would unload this much to load the model.
    share_of_a_card: float = 0.0  # vLLM starts only if this share of each card is free.
    failed_on: frozenset[str] = frozenset()  # Its start has failed on the cards with these keys.
    needs_a_clear_card: bool = False
    wants_checking: bool = False
    instead_of_waking: "LoadJob | None" = None


class LoadRequest(NamedTuple):
    """Any one of these jobs will do. The best comes first."""

    jobs: tuple[LoadJob, ...]
    may_evict: bool = True
    may_evict_only: frozenset[ServerId] | None = None


@dataclass(frozen=True, slots=True)
class Begin:
    cards: tuple[CardSnapshot, ...]
    is_crowded: bool = False  # It may not get all that it would take.


@dataclass(frozen=True, slots=True)
class Prepare:
    """The load cannot begin yet. With no fields set, there is only waiting to be done."""

    evict: tuple[ServerId, ...] = ()
    reclaim: tuple[CardSnapshot, ...] = ()  # The idle ComfyUI on each is asked to unload.
    drain: tuple[ServerId, ...] = ()  # These take no new requests, so that they can leave.
    behind: tuple[ServerId, ...] = ()  # These are loading, and must be done first.
    reserves_cards: frozenset[str] = frozenset()
    reserves_group: bool = False

    @property
    def makes_room(self) -> bool:
        return bool(self.evict or self.reclaim)


class ServerTask(Enum):
    """What the job's own server must do first."""

    CHECK_ESTIMATE = auto()
    STOP_FOR_WINDOW = auto()
    BACK_OFF = auto()


@dataclass(frozen=True, slots=True)
class Shortage:
    may_pass: bool = False  # Only ComfyUI is in the way, and it may soon be done.
    margin: int = 0
    rival: ServerSnapshot | None = None  # This one is in its group, and cannot be moved.


LoadAction = Begin | Prepare | ServerTask


class LoadDecision(NamedTuple):
    job: LoadJob
    action: LoadAction


class NothingFits(NamedTuple):
    shortages: Mapping[LoadJob, Shortage]
